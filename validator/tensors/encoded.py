"""A tensor as codes on a grid: value = (code - zero) * scale."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import FLOAT, DType
from validator.tensors.lazy import Array, Box, Lazy, Mapped, Shape


class Grid(NamedTuple):
    """The values that a code can take: those of a type, or of a code book, in ascending order."""

    dtype: DType
    levels: tuple[float, ...] = ()

    @property
    def uniform(self) -> bool:
        return self.dtype.is_integer and not self.levels

    @property
    def range(self) -> tuple[float, float]:
        return (self.levels[0], self.levels[-1]) if self.levels else self.dtype.range

    def gap(self, position: Array) -> Array:
        """The distance between the two codes around each position."""
        if self.levels:
            gaps: Array = np.diff(self.levels)
            return gaps[np.searchsorted(self.levels[1:-1], position)]
        if self.uniform:
            return np.ones((1,) * position.ndim, np.float32)
        magnitude = np.clip(np.abs(position), 2.0**self.dtype.min_exponent, self.dtype.largest)
        spacing: Array = np.ldexp(np.float64(1), np.frexp(magnitude)[1] - 1 - self.dtype.mantissa)
        return spacing

    def nearest(self, position: Array) -> Array:
        """The nearest code, ties to even, saturating."""
        if self.levels:
            levels = np.array(self.levels)
            found: Array = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, position)]
            return found
        position = np.clip(position, *self.range)
        gap = self.gap(position)
        rounded: Array = np.rint(position / gap) * gap
        return rounded


class Encoded(NamedTuple):
    """The three arrays have one shape. Without a scale the codes are the values."""

    codes: Lazy
    grid: Grid
    scale: Lazy | None = None
    zero: Lazy | None = None
    scale_type: DType = FLOAT
    """The narrowest type that the scale passed through."""
    group: Shape = ()
    """How many neighbours along each axis share a scale; empty if that is not known."""

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @property
    def is_float(self) -> bool:
        return self.scale is None and self.grid.dtype.is_wide_float

    def apply(self, change: Callable[[Lazy], Lazy], group: Shape = ()) -> Encoded:
        scale, zero = self.scale and change(self.scale), self.zero and change(self.zero)
        return Encoded(change(self.codes), self.grid, scale, zero, self.scale_type, group)

    def transposed(self, perm: Sequence[int]) -> Encoded:
        group = tuple(self.group[axis] for axis in perm) if self.group else ()
        return self.apply(lambda array: array.transposed(perm), group)

    def reshaped(self, shape: Shape) -> Encoded:
        if shape == self.shape:
            return self
        group: Shape = ()
        if self.group == self.shape:
            group = shape
        elif self.group and [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            kept = iter(g for g, n in zip(self.group, self.shape, strict=True) if n != 1)
            group = tuple(1 if n == 1 else next(kept) for n in shape)
        return self.apply(lambda array: array.reshaped(shape), group)

    @property
    def working_type(self) -> type[np.float32] | type[np.float64]:
        """float32 holds every code but those of 32-bit integers and doubles."""
        dtype = self.grid.dtype
        return np.float64 if dtype.bits >= 32 and dtype is not FLOAT else np.float32

    def decode(self, box: Box) -> Array:
        parts = (None if array is None else array.read(box) for array in (self.scale, self.zero))
        return self._decode(self.codes.full(box), *parts)

    def _decode(self, codes: Array, scale: Array | None = None, zero: Array | None = None) -> Array:
        values = codes.astype(self.working_type, copy=False)
        if zero is not None:
            values = values - zero.astype(values.dtype)
        return values if scale is None else values * scale

    def values(self) -> Lazy:
        if self.scale is None:
            return self.codes
        return Mapped(self._decode, self.codes, self.scale, *([self.zero] if self.zero else []))
