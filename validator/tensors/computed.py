"""A float tensor that no file holds: the decoding of a quantized weight, or a weight with an adapter merged in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import FLOAT, as_float32
from validator.tensors.lazy import Array, Box, Lazy, Mapped, Shape
from validator.tensors.tensor import Tensor


class Margin(NamedTuple):
    """How far another program's result may lie from ours, if it computes in half precision: a share, and an amount."""

    relative: float = 0.0
    absolute: float = 0.0

    def around(self, values: Lazy) -> Lazy:
        """Give the margin of each value."""
        return Mapped(lambda part: np.abs(part) * np.float32(self.relative) + np.float32(self.absolute), values)


class _Float32Bytes(NamedTuple):
    values: Lazy

    def octets(self, start: int, stop: int) -> Array:
        first, skipped = divmod(start, 4)
        run = as_float32(self.values.flat(first, -(-stop // 4)))
        return np.ascontiguousarray(run).view(np.uint8)[skipped : skipped + stop - start]


class Computed(Tensor):
    """It reads as a stored float32 tensor does, bytes included, and is worked out a box at a time."""

    __slots__ = ("_margin", "codes", "values")

    def __init__(self, name: str, values: Lazy, margin: Callable[[], Margin], codes: Tensor | None = None) -> None:
        """`codes` is the stored tensor that it decodes, if it does no more than that."""
        super().__init__(name, FLOAT, values.shape, _Float32Bytes(values))
        self.values = values
        self.codes = codes
        self._margin = margin

    @property
    def margin(self) -> Margin:
        return self._margin()

    def read(self, box: Box) -> Array:
        return as_float32(self.values.full(box))

    def flat(self, start: int, stop: int) -> Array:
        return as_float32(self.values.flat(start, stop))

    def reshaped(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        return Computed(self.name, self.values.reshaped(shape), self._margin, self.codes)

    def _permuted(self, perm: Shape) -> Lazy:
        """A decoding that transposes its codes is undone for free."""
        return Mapped(as_float32, self.values.transposed(perm))


def margin_of(sources: Iterable[Lazy]) -> Margin | None:
    """Give the widest margin among some tensors, or None if all are stored as they are."""
    margins = [source.margin for source in sources if isinstance(source, Computed)]
    if not margins:
        return None
    return Margin(max(each.relative for each in margins), max(each.absolute for each in margins))
