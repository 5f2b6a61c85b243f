"""What a stored tensor should hold, and how that is made of the source's tensors. Every route says it in this form."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np

from validator.tensors.computed import margin_of
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Lazy, Mapped, Shape
from validator.tensors.tensor import Tensor
from validator.weights.excuse import SMOOTHED
from validator.weights.pair import Hypothesis, Stored, WeightPair


@dataclass(slots=True, eq=False)
class Derived:
    name: str
    """In the source. If no one tensor there holds the values, the name that it would have."""
    values: Lazy
    sources: tuple[Tensor, ...]
    how: str = ""
    """The ledger's word for what was done to the sources, such as `merged`, `split` or `folded`. Empty for a copy."""
    magnitude: Lazy | None = None
    """If the values were computed: the size of the terms, which bounds the error of computing them."""
    mistakes: Callable[[], Iterable[Hypothesis]] = tuple
    """Wrong ways to make the values. One that fits a failed tensor is named as the cause."""
    gain: Lazy | None = None
    """What smoothing multiplied each value by."""

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def size(self) -> int:
        return prod(self.values.shape)

    @property
    def dtype(self) -> DType:
        return self.sources[0].dtype

    @property
    def nbytes(self) -> int:
        """Count what it takes in the source. Parts of a tensor share its bytes, and a fold or a cut has them all."""
        whole = sum(source.nbytes for source in self.sources)
        size = sum(source.size for source in self.sources)
        return whole if size <= self.size or self.how in ("folded", "cut") else whole * self.size // size

    def viewed(self, view: Callable[[Lazy], Lazy]) -> Self:
        """Lay the values out in another way, and with them all that has their shape."""

        def mistakes() -> Iterable[Hypothesis]:
            return (replace(each, expected=each.expected and view(each.expected)) for each in self.mistakes())

        magnitude, gain = (each and view(each) for each in (self.magnitude, self.gain))
        return replace(self, values=view(self.values), magnitude=magnitude, mistakes=mistakes, gain=gain)

    def reshaped(self, shape: Shape) -> Self:
        return self if shape == self.shape else self.viewed(lambda values: values.reshaped(shape))

    def times(self, factors: Lazy, how: str) -> Self:
        values = Mapped(np.multiply, self.values, factors)
        return replace(self, values=values, how=how, magnitude=values, gain=factors if how == SMOOTHED else None)

    def beside(self, stored: Stored, **particulars: Any) -> WeightPair:
        """Pair it with what the model holds. `particulars` are further fields of the pair, or better ones."""
        # A source that was decoded or merged may have reached the quantizer rounded to half precision.
        margin = margin_of(self.sources)
        fields: dict[str, Any] = {
            "name": self.name,
            "source_dtype": self.dtype,
            "source_bytes": self.nbytes,
            "uncertainty": margin and margin.around(self.values),
            "hypotheses": self.mistakes,
            "explanation": self.how,
            "magnitude": self.magnitude,
            "gain": self.gain,
        }
        return WeightPair(expected=self.values, stored=stored, **fields | particulars)
