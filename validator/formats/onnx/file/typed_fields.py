"""Values kept in `int32_data` and its kin, presented as the bytes that `raw_data` would hold."""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Array
from validator.tensors.tensor import FileRange

PAGE = 2**17
_LONGEST_VARINT = 10
_FIELDS = {
    dtypes.FLOAT: "float_data",
    dtypes.COMPLEX64: "float_data",
    dtypes.DOUBLE: "double_data",
    dtypes.COMPLEX128: "double_data",
    dtypes.INT64: "int64_data",
    dtypes.UINT32: "uint64_data",
    dtypes.UINT64: "uint64_data",
}
ENTRY_TYPES = {
    "float_data": "<f4",
    "double_data": "<f8",
    "int32_data": "<i8",
    "int64_data": "<i8",
    "uint64_data": "<u8",
}


def field_of(dtype: DType) -> str:
    return _FIELDS.get(dtype, "int32_data")


def entry_count(dtype: DType, size: int) -> int:
    """An entry holds one value, but a whole packed byte of a 2- or 4-bit type, and half a complex number."""
    if dtype.bits in (2, 4):
        return dtype.nbytes(size)
    return 2 * size if dtype in (dtypes.COMPLEX64, dtypes.COMPLEX128) else size


def to_octets(entries: Array, dtype: DType) -> Array:
    """Integer entries keep their low bits, which also undoes the sign extension that some writers apply."""
    if entries.dtype.kind == "f":
        return entries.view(np.uint8)
    if dtype.bits == 6:
        bits = np.unpackbits(entries.astype(np.uint8)[:, None], axis=1, count=6, bitorder="little")
        return np.packbits(bits.reshape(-1), bitorder="little")
    return entries.astype(f"<u{max(1, dtype.bits // 8)}").view(np.uint8)


class Varints:
    """A packed field of varints on disk. An index of pages gives access to any range of it."""

    def __init__(self, file: DataFile, offset: int, length: int, dtype: DType) -> None:
        self.range, self.dtype = FileRange(file, offset), dtype
        self.starts, self.firsts = [0], [0]
        while self.starts[-1] < length:
            start = self.starts[-1]
            ends = np.flatnonzero(self.range.octets(start, min(start + PAGE, length)) < 0x80)
            if not len(ends) or np.diff(ends, prepend=-1).max() > _LONGEST_VARINT:
                raise ReadError(Damage.MALFORMED, f"it is not an ONNX model: a bad varint near byte {offset + start:,}")
            self.starts.append(start + int(ends[-1]) + 1)
            self.firsts.append(self.firsts[-1] + len(ends))

    def __len__(self) -> int:
        return self.firsts[-1]

    def octets(self, start: int, stop: int) -> Array:
        group, width = (4, 3) if self.dtype.bits == 6 else (1, max(1, self.dtype.bits // 8))
        first, last = start // width * group, min(-(-stop // width) * group, len(self))
        pages = range(bisect_right(self.firsts, first) - 1, bisect_right(self.firsts, last - 1))
        entries = [self._page(page)[max(0, first - self.firsts[page]) : last - self.firsts[page]] for page in pages]
        skip = start % width
        return to_octets(np.concatenate(entries), self.dtype)[skip : skip + stop - start]

    def _page(self, page: int) -> Array:
        octets = self.range.octets(self.starts[page], self.starts[page + 1])
        ends = np.flatnonzero(octets < 0x80)
        starts = np.concatenate([[0], ends[:-1] + 1])
        values = np.zeros(len(ends), np.uint64)
        for index in range(-(-max(8, self.dtype.bits) // 7)):
            part = (octets[np.minimum(starts + index, ends)] & 0x7F).astype(np.uint64) << np.uint64(7 * index)
            values |= np.where(starts + index <= ends, part, np.uint64(0))
        return values
