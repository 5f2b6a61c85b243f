"""Boxes of lazy arrays as the kernels read them: in the type in which they are stored, with no scale repeated."""

from __future__ import annotations

import ctypes
from math import prod
from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import BFLOAT16, FLOAT, FLOAT8E4M3FN, FLOAT16, INT8, UINT4, UINT8, UINT16, DType
from validator.tensors.lazy import (
    Array,
    Box,
    Joined,
    Lazy,
    Reshaped,
    Shape,
    Spread,
    Taken,
    Transposed,
    Unpacked,
    Window,
    extent,
    with_span,
)
from validator.tensors.tensor import Tensor

# The types that numpy lacks and a kernel widens, with the integers that hold their bits.
_BIT_PATTERNS = {BFLOAT16: UINT16, FLOAT8E4M3FN: UINT8}
_PLAIN = {np.dtype(dtype.numpy): dtype for dtype in (FLOAT, FLOAT16, INT8, UINT8)}
_WORD_BITS = 32


def address(array: Array) -> ctypes.c_void_p:
    """Point to an array's first element. The caller keeps the array until the kernel has returned."""
    return ctypes.c_void_p(array.__array_interface__["data"][0])


class Unwidened(NamedTuple):
    """An array, and if its elements are bit patterns the float type that they stand for."""

    array: Lazy
    dtype: DType | None = None

    @staticmethod
    def of(array: Lazy) -> Unwidened:
        """Leave bfloat16 and float8 values as their bits, if the array only rearranges those of a file."""
        match array:
            case Tensor(dtype=dtype) if dtype in _BIT_PATTERNS:
                return Unwidened(array.viewed(_BIT_PATTERNS[dtype], array.shape), dtype)
            case Reshaped() | Taken() | Transposed() | Window():
                inner = Unwidened.of(array.inner)
                if inner.dtype:
                    return Unwidened(_around(inner.array, array), inner.dtype)
            case Joined():
                parts = [Unwidened.of(part) for part in array.parts]
                if parts[0].dtype and all(part.dtype is parts[0].dtype for part in parts):
                    return Unwidened(Joined([part.array for part in parts], array.axis), parts[0].dtype)
        return Unwidened(array)

    def typed(self, values: Array) -> tuple[Array, DType]:
        """Give values that were read from it in a type that a kernel takes, and that type."""
        dtype = self.dtype or _PLAIN.get(values.dtype)
        return (values, dtype) if dtype else (values.astype(np.float32), FLOAT)


def _around(inner: Lazy, model: Reshaped | Taken | Transposed | Window) -> Lazy:
    match model:
        case Reshaped():
            return Reshaped(inner, model.shape)
        case Taken():
            return Taken(inner, model.axis, model.index)
        case Transposed():
            return Transposed(inner, model.perm)
        case Window():
            return Window(inner, model.origin)


class Operand(ctypes.Structure):
    """A matrix whose element [(row + rows_skipped) // rows_each, the same for columns] belongs to each value."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("field_bits", ctypes.c_int32),
        *((name, ctypes.c_int64) for name in ("row_bytes", "rows_each", "columns_each")),
        *((name, ctypes.c_int64) for name in ("rows_skipped", "columns_skipped")),
    )


class Matrices(ctypes.Structure):
    """The source, codes, scales and zero points of one box."""

    _fields_ = (("operands", Operand * 4), ("rows", ctypes.c_int64), ("columns", ctypes.c_int64))
    held: list[Array]
    """What the operands point into."""


class _Read(NamedTuple):
    """A box of an array. Along each axis an element stands for `each` values, of which the box skips some."""

    values: Array
    dtype: DType
    each: Shape
    skipped: Shape
    field_bits: int = 0


def read_matrices(arrays: tuple[Unwidened, Unwidened, Unwidened, Unwidened], box: Box) -> Matrices | None:
    """Read a box of the source, codes, scales and zero points. None if no matrix has the box's scales."""
    size = extent(box)
    # The first long axis gives the rows, and those after it are taken as one.
    axis = next((axis for axis, length in enumerate(size[:-1]) if length > 1), max(len(size) - 2, 0))
    rows, columns = (size[axis], prod(size[axis + 1 :])) if len(size) > 1 else (1, size[0])
    matrices = Matrices(rows=rows, columns=columns)
    matrices.held = []
    for slot, array in enumerate(arrays):
        found = _as_matrix(_read(array, box, is_matrix=axis == len(size) - 2), size, axis)
        if found is None:
            return None
        matrices.operands[slot] = _operand(found, rows, columns)
        matrices.held.append(found.values)
    return matrices


def _read(unwidened: Unwidened, box: Box, *, is_matrix: bool) -> _Read:
    array = unwidened.array
    if isinstance(array, Spread):
        skipped = tuple([start % share for (start, _), share in zip(box, array.block, strict=True)])
        return _Read(*unwidened.typed(array.read_blocks(box)), array.block, skipped)
    if isinstance(array, Unpacked) and is_matrix and (packed := _read_packed(array, box)):
        return packed
    return _Read(*unwidened.typed(array.read(box)), (1,) * len(box), (0,) * len(box))


def _read_packed(array: Unpacked, box: Box) -> _Read | None:
    """Leave codes in their words: nibbles along a row, or fields of any width down a column."""
    axis = array.axis
    start, stop = box[axis]
    per_word = array.word // array.bits
    is_along_row = axis == len(box) - 1 and array.bits == 4 and start % per_word == 0
    is_down_column = axis == len(box) - 2 and array.word == _WORD_BITS
    if not (is_along_row or is_down_column):
        return None
    words = array.inner.full(with_span(box, axis, start // per_word, (stop - 1) // per_word + 1))
    if 8 * words.itemsize != array.word:
        words = words.astype(f"<u{array.word // 8}")
    outer = len(box) - 2
    if is_along_row:
        return _Read(np.ascontiguousarray(words).view(np.uint8), UINT4, (1,) * len(box), (0,) * len(box))
    return _Read(words, FLOAT, (*(1,) * outer, per_word, 1), (*(0,) * outer, start % per_word, 0), array.bits)


def _as_matrix(read: _Read, size: Shape, axis: int) -> _Read | None:
    """Drop the axes before `axis`, and join those after it. An axis with one element is given it for all values."""
    values = read.values
    if len(size) == 1:
        read = read._replace(values=values[None], each=(1, *read.each), skipped=(0, *read.skipped))
        return _as_matrix(read, (1, *size), 0)
    rows = (size[axis], 0) if values.shape[axis] == 1 and not read.field_bits else (read.each[axis], read.skipped[axis])
    inner = values.shape[axis + 1 :]
    is_packed = read.dtype is UINT4 or read.field_bits > 0
    if prod(inner) == 1 and not is_packed:
        columns = (prod(size[axis + 1 :]), 0)
    elif len(inner) == 1:
        columns = (read.each[-1], read.skipped[-1])
    elif inner == size[axis + 1 :] and prod(read.each[axis + 1 :]) == 1:
        columns = (1, 0)
    else:
        return None
    values = values.reshape(values.shape[axis], -1)
    dtype = read.dtype
    if columns[0] > 1 and dtype is not FLOAT:  # only floats are repeated
        if dtype in _BIT_PATTERNS:
            return None
        values, dtype = values.astype(np.float32), FLOAT
    if values.strides[1] != values.itemsize:
        values = np.ascontiguousarray(values)
    return _Read(values, dtype, (rows[0], columns[0]), (rows[1], columns[1]), read.field_bits)


def _operand(read: _Read, rows: int, columns: int) -> Operand:
    """Point to a matrix, once it is certain that it has an element for every value."""
    values = read.values
    (rows_each, columns_each), (rows_skipped, columns_skipped) = read.each, read.skipped
    has_rows = values.shape[0] * rows_each >= rows + rows_skipped
    row_bits = values.shape[1] * values.itemsize * 8
    has_columns = row_bits // read.dtype.bits * columns_each >= columns + columns_skipped
    if not (has_rows and has_columns and min(read.each) > 0 <= min(read.skipped)):
        raise ValueError(f"{list(values.shape)} {read.dtype.name} elements do not cover {rows} x {columns} values")
    return Operand(address(values), read.dtype.code, read.field_bits, values.strides[0], *read.each, *read.skipped)
