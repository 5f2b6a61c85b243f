"""The building blocks of the layouts: fields packed into words, and scales shared by groups of weights."""

from __future__ import annotations

from functools import cache

import numpy as np

from validator.formats.safetensors.schemes.base import Fault, Layer, Parts
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import (
    Array,
    Box,
    InMemory,
    Lazy,
    Mapped,
    Shape,
    Spread,
    Taken,
    Unpacked,
    with_span,
)
from validator.tensors.tensor import Tensor

WORD_BITS = 32
WORDS = (dtypes.INT32, dtypes.UINT32)
TRANSPOSE = (1, 0)
FP8 = (dtypes.FLOAT8E4M3FN, dtypes.FLOAT8E5M2, dtypes.FLOAT8E4M3FNUZ)
EXPONENTS = (dtypes.UINT8, dtypes.FLOAT8E8M0)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def words_for(count: int, bits: int) -> int:
    return ceil_div(count * bits, WORD_BITS)


@cache
def unsigned(bits: int) -> DType:
    """Give the type of unsigned codes of up to eight bits."""
    named = {2: dtypes.UINT2, 4: dtypes.UINT4, 8: dtypes.UINT8}
    return named.get(bits) or DType(0, f"UINT{bits}", bits, "uint", "u1")


@cache
def signed(bits: int) -> DType:
    named = {2: dtypes.INT2, 4: dtypes.INT4, 8: dtypes.INT8}
    return named.get(bits) or DType(0, f"INT{bits}", bits, "int", "i1")


def constant(value: float, shape: Shape) -> Lazy:
    return InMemory(np.array(value, np.float32), shape)


class StraddlingFields(Lazy):
    """Fields of 3, 5, 6 or 7 bits, packed without gaps along an axis of 32-bit words, the first lowest."""

    __slots__ = ("axis", "bits", "words")

    def __init__(self, words: Lazy, bits: int, axis: int, length: int) -> None:
        self.words = words
        self.bits = bits
        self.axis = axis
        self.shape = (*words.shape[:axis], length, *words.shape[axis + 1 :])

    def read(self, box: Box) -> Array:
        start, stop = box[self.axis]
        first_word = start * self.bits // WORD_BITS
        words = self.words.full(with_span(box, self.axis, first_word, words_for(stop, self.bits)))
        words = np.moveaxis(words, self.axis, -1).astype(np.uint32).astype(np.uint64)
        words[..., :-1] |= words[..., 1:] << np.uint64(WORD_BITS)  # each word, with the next above it
        word, shift = np.divmod(np.arange(start, stop) * self.bits, WORD_BITS)
        fields = (words[..., word - first_word] >> shift.astype(np.uint64)).astype(np.uint8)
        return np.moveaxis(fields & np.uint8(2**self.bits - 1), -1, self.axis)

    def _permuted(self, perm: Shape) -> Lazy:
        return StraddlingFields(self.words.transposed(perm), self.bits, perm.index(self.axis), self.shape[self.axis])


def unpacked(words: Lazy, bits: int, *, axis: int, length: int) -> Lazy:
    """Read unsigned fields that fill 32-bit words from the lowest bits up."""
    if 8 % bits:
        return StraddlingFields(words, bits, axis, length)
    return Unpacked(words, WORD_BITS, bits, axis, length)


def _in_plain_order(words: Array) -> Array:
    """Reorder nibbles that hold elements 0, 2, 4, 6, 1, 3, 5, 7: swap the middle bytes, then the middle nibbles."""
    words = words.astype(np.uint32)
    for distance, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        differing = (words ^ (words >> distance)) & mask
        words ^= differing | (differing << distance)
    return words


def nibbles(words: Lazy, *, length: int, interleaved: bool) -> Lazy:
    """Read the 4-bit fields of each row, in plain order or in AWQ's."""
    if interleaved:
        words = Mapped(_in_plain_order, words)
    return unpacked(words, 4, axis=1, length=length)


def fp4_values(packed: Tensor) -> Tensor:
    """View a matrix of bytes or words as E2M1 values, the low nibble first."""
    rows, columns = packed.shape
    return packed.viewed(dtypes.FLOAT4E2M1, (rows, columns * packed.dtype.bits // 4))


def microscaled(parts: Parts, codes: Tensor, scale_part: str, group: Shape, because: str) -> Layer:
    """Decode float codes whose scales are powers of two, each stored as its exponent plus 127 in a byte."""
    exponents = parts.shaped(scale_part, Fault.SCALE, EXPONENTS, group_counts(codes.shape, group), because)
    scale = exponents.viewed(dtypes.FLOAT8E8M0, exponents.shape)
    encoded = Encoded(codes, Grid(codes.dtype), Spread(scale, codes.shape, group), group=group)
    return Layer(encoded, f"MXFP{codes.dtype.bits}", (scale,))


def group_counts(shape: Shape, group: Shape) -> Shape:
    """Give the shape of the scales for a weight of this shape. The last group of an axis may be short."""
    return tuple(ceil_div(size, share) for size, share in zip(shape, group, strict=True))


def row_groups(shape: Shape, size: int | None) -> Shape:
    """Give the group of `size` neighbours in a row, or of the whole row."""
    return 1, min(size or shape[1], shape[1])


def clipped(block: Shape, shape: Shape) -> Shape:
    return tuple(map(min, block, shape))


def scheme_name(kind: str, group: Shape, shape: Shape) -> str:
    if group == shape:
        return f"{kind} per tensor"
    if group == (1, shape[1]):
        return f"{kind} per channel"
    if group[0] == 1:
        return f"{kind} g{group[1]}"
    return f"{kind} in blocks"


class _ByGroupIndex(Lazy):
    """One element for each group, repeated as g_idx says. The index stays on disk, as a model has thousands."""

    __slots__ = ("axis", "index", "per_group")

    def __init__(self, per_group: Lazy, index: Tensor, axis: int) -> None:
        self.per_group = per_group
        self.index = index
        self.axis = axis
        self.shape = (*per_group.shape[:axis], index.size, *per_group.shape[axis + 1 :])

    def read(self, box: Box) -> Array:
        return Taken(self.per_group, self.axis, self.index.array()).read(box)

    def _permuted(self, perm: Shape) -> Lazy:
        return _ByGroupIndex(self.per_group.transposed(perm), self.index, perm.index(self.axis))


def spread(per_group: Lazy, shape: Shape, group: Shape, index: Tensor | None = None) -> Lazy:
    """Give each weight the scale or zero point of its group."""
    if index is not None:
        return _ByGroupIndex(per_group, index, axis=1)
    return Spread(per_group, shape, group)


def group_index(parts: Parts, part: str, *, columns: int, group_size: int, act_order: bool, key: str) -> Tensor | None:
    """Get the g_idx that scatters columns over the groups. None if the groups are runs of neighbours."""
    if part not in parts and not act_order:
        return None
    tensor = parts.shaped(part, Fault.GROUP_INDEX, (dtypes.INT32, dtypes.INT64), (columns,), f"`{key}`")
    index = tensor.array()
    in_order = np.arange(columns) // group_size
    if np.array_equal(index, in_order):
        return None
    if np.all(index == -1) and not act_order:  # compressed-tensors' mark for "not set"
        return None
    if not np.array_equal(np.sort(index), in_order):
        message = (
            f"its values, from {index.min()} to {index.max()}, do not give each of {in_order[-1] + 1} groups "
            f"its {group_size} columns"
        )
        raise parts.error(Fault.GROUP_INDEX, part, message)
    if not act_order:
        message = f"it reorders the columns, but `{key}` does not say so, and loaders then ignore it"
        raise parts.error(Fault.GROUP_INDEX, part, message)
    return tensor


def scaled_floats(codes: Tensor, scale: Tensor, group: Shape) -> Layer:
    """Decode float8 or float4 codes, times a float scale for each group."""
    encoded = Encoded(codes, Grid(codes.dtype), Spread(scale, codes.shape, group), None, scale.dtype, group)
    return Layer(encoded, scheme_name(f"FP{codes.dtype.bits}", group, codes.shape), (scale,))
