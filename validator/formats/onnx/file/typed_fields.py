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

# Bytes of varints that are decoded at a time.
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
    """Count a tensor's entries. One holds a value, a packed byte of a 2- or 4-bit type, or half a complex number."""
    if dtype.bits in (2, 4):
        return dtype.nbytes(size)
    if dtype in (dtypes.COMPLEX64, dtypes.COMPLEX128):
        return 2 * size
    return size


def to_octets(entries: Array, dtype: DType) -> Array:
    """Lay entries out as `raw_data`. Integers keep their low bits, which also undoes some writers' sign extension."""
    if entries.dtype.kind == "f":
        return entries.view(np.uint8)
    if dtype.bits == 6:
        bits = np.unpackbits(entries.astype(np.uint8)[:, None], axis=1, count=6, bitorder="little")
        return np.packbits(bits.reshape(-1), bitorder="little")
    return entries.astype(f"<u{max(1, dtype.bits // 8)}").view(np.uint8)


class Varints:
    """A packed field of varints on disk. An index of pages gives access to any range of it."""

    def __init__(self, file: DataFile, offset: int, length: int, dtype: DType) -> None:
        self._bytes = FileRange(file, offset)
        self._dtype = dtype
        self._page_starts = [0]
        """The byte at which each page starts, and at last the field's length."""
        self._first_entries = [0]
        """The index of each page's first entry, and at last the number of entries."""
        start = 0
        while start < length:
            last_bytes = np.flatnonzero(self._bytes.octets(start, min(start + PAGE, length)) < 0x80)
            if not len(last_bytes) or np.diff(last_bytes, prepend=-1).max() > _LONGEST_VARINT:
                raise ReadError(Damage.MALFORMED, f"it is not an ONNX model: a bad varint near byte {offset + start:,}")
            start += int(last_bytes[-1]) + 1
            self._page_starts.append(start)
            self._first_entries.append(len(self) + len(last_bytes))

    def __len__(self) -> int:
        return self._first_entries[-1]

    def octets(self, start: int, stop: int) -> Array:
        # Entries are converted in the smallest groups that fill whole bytes.
        group_entries = 1
        group_bytes = max(1, self._dtype.bits // 8)
        if self._dtype.bits == 6:
            group_entries = 4
            group_bytes = 3
        first = start // group_bytes * group_entries
        end = min(-(-stop // group_bytes) * group_entries, len(self))
        skipped = start % group_bytes
        return to_octets(self._entries(first, end), self._dtype)[skipped : skipped + stop - start]

    def _entries(self, start: int, stop: int) -> Array:
        parts = []
        for page in range(bisect_right(self._first_entries, start) - 1, bisect_right(self._first_entries, stop - 1)):
            first = self._first_entries[page]
            parts.append(self._decode_page(page)[max(0, start - first) : stop - first])
        return np.concatenate(parts)

    def _decode_page(self, page: int) -> Array:
        """Decode a page's varints side by side, seven bits at a time, as far as the type has bits."""
        octets = self._bytes.octets(self._page_starts[page], self._page_starts[page + 1])
        last_bytes = np.flatnonzero(octets < 0x80)
        first_bytes = np.concatenate([[0], last_bytes[:-1] + 1])
        values = np.zeros(len(last_bytes), np.uint64)
        for index in range(-(-max(8, self._dtype.bits) // 7)):
            positions = first_bytes + index
            bits = (octets[np.minimum(positions, last_bytes)] & 0x7F).astype(np.uint64) << np.uint64(7 * index)
            values |= np.where(positions <= last_bytes, bits, np.uint64(0))
        return values
