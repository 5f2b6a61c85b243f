"""A tensor as codes on a grid: value = (code - zero) * scale."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import FLOAT, DType
from validator.tensors.lazy import Array, Box, Lazy, Mapped, Shape, Spread, permuted
from validator.tensors.tensor import Tensor

# Values. To broadcast a scale over a shorter run of memory, numpy takes longer than to repeat it.
_LONG_RUN = 1024


class Grid(NamedTuple):
    """The values that a code can take: those of a type, or the `levels` of a code book in ascending order."""

    dtype: DType
    levels: tuple[float, ...] = ()

    @property
    def uniform(self) -> bool:
        return self.dtype.is_integer and not self.levels

    @property
    def range(self) -> tuple[float, float]:
        if self.levels:
            return self.levels[0], self.levels[-1]
        return self.dtype.range

    def gap(self, position: Array) -> Array:
        """Give the distance between the two codes around each position."""
        if self.levels:
            gaps: Array = np.diff(self.levels)
            return gaps[np.searchsorted(self.levels[1:-1], position)]
        if self.uniform:
            return np.ones((1,) * position.ndim, np.float32)
        magnitude = np.clip(np.abs(position), 2.0**self.dtype.min_exponent, self.dtype.largest)
        exponent = np.frexp(magnitude)[1] - 1
        spacing: Array = np.ldexp(np.float64(1), exponent - self.dtype.mantissa)
        return spacing

    def nearest(self, position: Array) -> Array:
        """Round to the nearest code, ties to even, saturating."""
        if self.levels:
            levels = np.array(self.levels)
            ties = (levels[1:] + levels[:-1]) / 2
            found: Array = levels[np.searchsorted(ties, position)]
            return found
        position = np.clip(position, *self.range)
        if self.uniform:
            return np.asarray(np.rint(position))
        gap = self.gap(position)
        rounded: Array = np.rint(position / gap) * gap
        return rounded


class Parts(NamedTuple):
    """A box of an `Encoded`. Its scale and zero point broadcast to its codes, whose axes may be split for that."""

    codes: Array
    scale: Array
    zero: Array | None


class Encoded(NamedTuple):
    """Codes, scales and zero points, as arrays of one shape. Without a scale the codes are the values.

    The codes of a float grid or a code book are read as their levels, not as bit patterns or indices.
    """

    codes: Lazy
    grid: Grid
    scale: Lazy | None = None
    zero: Lazy | None = None
    scale_type: DType = FLOAT
    """The narrowest type that the scale passed through."""
    group: Shape = ()
    """How many neighbours along each axis share a scale; empty if that is not known."""

    @staticmethod
    def plain(tensor: Tensor) -> Encoded:
        """Wrap a tensor that is stored as its own values."""
        return Encoded(tensor, Grid(tensor.dtype))

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @property
    def dtype(self) -> DType:
        return self.grid.dtype

    @property
    def is_float(self) -> bool:
        """It holds floats of at least 16 bits, with no scale."""
        return self.scale is None and self.grid.dtype.is_wide_float

    def encoded(self) -> Encoded:
        return self

    def apply(self, change: Callable[[Lazy], Lazy], group: Shape = ()) -> Encoded:
        """Rearrange codes, scales and zero points alike."""
        scale = change(self.scale) if self.scale else None
        zero = change(self.zero) if self.zero else None
        return Encoded(change(self.codes), self.grid, scale, zero, self.scale_type, group)

    def transposed(self, perm: Sequence[int]) -> Encoded:
        group = permuted(self.group, perm) if self.group else ()
        return self.apply(lambda array: array.transposed(perm), group)

    def reshaped(self, shape: Shape) -> Encoded:
        if shape == self.shape:
            return self
        return self.apply(lambda array: array.reshaped(shape), self._group_in(shape))

    def _group_in(self, shape: Shape) -> Shape:
        """The group after a reshape. It stays known if there is one scale, or if only axes of length 1 change."""
        if self.group == self.shape:
            return shape
        if not self.group or _long_axes(shape) != _long_axes(self.shape):
            return ()
        shares = iter(share for share, size in zip(self.group, self.shape, strict=True) if size != 1)
        return tuple(1 if size == 1 else next(shares) for size in shape)

    @property
    def working_type(self) -> type[np.float32] | type[np.float64]:
        """float32 holds every code but those of 32-bit integers and doubles."""
        dtype = self.grid.dtype
        if dtype.bits >= 32 and dtype is not FLOAT:
            return np.float64
        return np.float32

    def parts(self, box: Box) -> Parts:
        """Read a box of a tensor that has scales, if possible without repeating them for each code."""
        assert self.scale is not None
        codes = self.codes.full(box)
        block = _block_to_broadcast(self.scale, box)
        if block is None:
            return Parts(codes, self.scale.read(box), self.zero.read(box) if self.zero else None)
        zero = _read_split(self.zero, box, block) if self.zero else None
        return Parts(_split(codes, block), _read_split(self.scale, box, block), zero)

    def decode(self, box: Box) -> Array:
        scale = self.scale.read(box) if self.scale else None
        zero = self.zero.read(box) if self.zero else None
        return self._decode(self.codes.full(box), scale, zero)

    def _decode(self, codes: Array, scale: Array | None = None, zero: Array | None = None) -> Array:
        values = codes.astype(self.working_type, copy=False)
        if zero is not None:
            values = values - zero.astype(values.dtype)
        if scale is not None:
            values = values * scale
        return values

    def values(self) -> Lazy:
        if self.scale is None:
            return self.codes
        if self.zero is None:
            return Mapped(self._decode, self.codes, self.scale)
        return Mapped(self._decode, self.codes, self.scale, self.zero)


def _block_to_broadcast(scale: Lazy, box: Box) -> Shape | None:
    """Give the block that shares a scale, if the box consists of whole ones and broadcasting over them is quick."""
    if not isinstance(scale, Spread) or not box or 1 < scale.block[-1] < _LONG_RUN:
        return None
    if any(start % share or stop % share for (start, stop), share in zip(box, scale.block, strict=True)):
        return None
    return scale.block


def _read_split(array: Lazy, box: Box, block: Shape) -> Array:
    if isinstance(array, Spread) and array.block == block:
        return _split(array.read_blocks(box), (1,) * len(block))
    return _split(array.read(box), block)


def _split(values: Array, block: Shape) -> Array:
    """Turn each axis into two: the blocks along it, and the place in a block. One of length 1 still broadcasts."""
    shape: list[int] = []
    for size, share in zip(values.shape, block, strict=True):
        shape += (1, 1) if size == 1 else (size // share, share)
    return values.reshape(shape)


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
