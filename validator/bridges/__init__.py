"""The only code that knows two formats: what a converter makes of a source that is stored in another format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from validator.formats import Checks, Format, Quantized, Source


@dataclass(frozen=True, eq=False)
class Bridge(Generic[Quantized, Source]):
    quantized: Format[Quantized]
    source: Format[Source]
    checks: Callable[[], Checks[Quantized, Source]]
    """The steps that look at both models. Those that need no source are left to the quantized model's format."""
