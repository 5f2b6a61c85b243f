"""What matching gives."""

from __future__ import annotations

from dataclasses import dataclass

from validator.formats.safetensors.weight import Weight
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Lazy
from validator.weights.derived import Derived


@dataclass(slots=True, eq=False, kw_only=True)
class Match(Derived):
    """Its values are laid out as the counterpart is. A piece of a fused tensor has the name that the model gives it."""

    source: Weight
    stored: Weight | None
    is_copy: bool = False
    """The source ties this weight to another, and does not store it."""

    @classmethod
    def of(cls, name: str, source: Weight, stored: Weight | None, values: Lazy, *, is_copy: bool = False) -> Match:
        return cls(name, values, (source.tensor,), source=source, stored=stored, is_copy=is_copy)

    @property
    def dtype(self) -> DType:
        return self.source.value_type


@dataclass(frozen=True)
class Matching:
    matches: list[Match]
    added: list[Weight]
    """The model's weights that no weight of the source accounts for."""
    regrouped: frozenset[str]
    """The matches that lack a counterpart only because the model arranges its experts in an unknown way."""
