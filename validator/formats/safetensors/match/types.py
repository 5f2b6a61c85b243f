"""What matching gives."""

from __future__ import annotations

from dataclasses import dataclass

from validator.formats.safetensors.weight import Weight
from validator.tensors.lazy import Lazy


@dataclass(frozen=True, slots=True)
class Match:
    name: str
    """In the source; for a piece of a fused tensor, as the model has it."""
    source: Weight
    stored: Weight | None
    expected: Lazy
    """The source's values, laid out as the counterpart is."""
    is_copy: bool = False
    """The source ties this weight to another, and does not store it."""


@dataclass(frozen=True)
class Matching:
    matches: list[Match]
    added: list[Weight]
    """The model's weights that no weight of the source accounts for."""
    regrouped: frozenset[str]
    """The matches that lack a counterpart only because the model arranges its experts in an unknown way."""
