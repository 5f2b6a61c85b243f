"""Codes of a few bits each, packed into words."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, partial

import numpy as np

from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import (
    Array,
    Box,
    Joined,
    Lazy,
    Mapped,
    Shape,
    Unpacked,
    Window,
    with_span,
)
from validator.tensors.tensor import Tensor

WORD_BITS = 32
WORDS = (dtypes.INT32, dtypes.UINT32)
TRANSPOSE = (1, 0)
FP8 = (dtypes.FLOAT8E4M3FN, dtypes.FLOAT8E5M2, dtypes.FLOAT8E4M3FNUZ)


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


def unpacked(words: Lazy, bits: int, *, axis: int, length: int, word_bits: int = WORD_BITS) -> Lazy:
    """Read unsigned fields that fill words from the lowest bits up. Only 32-bit words may be straddled."""
    if 8 % bits:
        return StraddlingFields(words, bits, axis, length)
    return Unpacked(words, word_bits, bits, axis, length)


def _field(words: Array, *, shift: int, bits: int) -> Array:
    fields: Array = (words >> shift).astype(np.uint8) & np.uint8(2**bits - 1)
    return fields


def slabs(words: Lazy, bits: int, positions: Iterable[int], *, rows: int) -> Lazy:
    """Read a matrix that was cut into slabs of rows, each in one field of the words. The last may be padded."""
    fields = Joined([Mapped(partial(_field, shift=position * bits, bits=bits), words) for position in positions], 0)
    return Window(fields, ((0, rows), (0, words.shape[1])))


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
