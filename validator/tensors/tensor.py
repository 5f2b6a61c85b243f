"""A stored tensor: its header, and bounds-checked access to bytes that stay where they are."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from validator.system.errors import ReadError
from validator.system.files import DataFile
from validator.tensors.dtypes import BFLOAT16, DType, value_table
from validator.tensors.lazy import CACHE_LINE, CHUNK, Array, Box, RowMajor, Shape, slices

# Once glibc has seen a block this large freed, it keeps smaller ones for reuse instead of mapping each anew.
np.empty(16 * 2**20, np.uint8)


def aligned_bytes(count: int) -> Array:
    """Reading into a buffer that does not start at a cache line can be four times slower."""
    if count < 2**14:
        return np.empty(count, np.uint8)
    spare = np.empty(count + CACHE_LINE, np.uint8)
    start = -spare.ctypes.data % CACHE_LINE
    return spare[start : start + count]


class Payload(Protocol):
    def octets(self, start: int, stop: int) -> Array:
        """A range of the tensor's bytes, laid out as ONNX's `raw_data` is."""


class FileRange(NamedTuple):
    file: DataFile
    offset: int

    def octets(self, start: int, stop: int) -> Array:
        out = aligned_bytes(stop - start)
        self.file.read_into(self.offset + start, out)
        return out


class Tensor(RowMajor):
    """The payload is the bytes, where they lie, or the error that reading them raises."""

    __slots__ = ("_equals", "dtype", "name", "payload", "size")

    def __init__(self, name: str, dtype: DType, shape: Shape, payload: bytes | Payload | ReadError) -> None:
        self.name, self.dtype, self.shape, self.payload = name, dtype, shape, payload
        self.size = prod(shape)
        self._equals: Tensor | None = None

    def __repr__(self) -> str:
        return f"<{self.name} {self.header}>"

    @property
    def header(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.size)

    @property
    def problem(self) -> ReadError | None:
        return self.payload if isinstance(self.payload, ReadError) else None

    @property
    def readable(self) -> bool:
        return self.dtype.bits > 0 and not isinstance(self.payload, ReadError)

    def octets(self, start: int, stop: int) -> Array:
        payload = self.payload
        if isinstance(payload, bytes):
            return np.frombuffer(payload, np.uint8, stop - start, start)
        if isinstance(payload, ReadError):
            raise ReadError(payload.damage, payload.message, payload.file)
        return payload.octets(start, stop)

    def byte_chunks(self) -> Iterator[Array]:
        size = len(self.payload) if isinstance(self.payload, bytes) else self.nbytes  # strings have no width
        return (self.octets(start, min(start + 4 * CHUNK, size)) for start in range(0, size, 4 * CHUNK))

    def flat(self, start: int, stop: int) -> Array:
        dtype, bits = self.dtype, self.dtype.bits
        if bits < 8:
            fields = self._fields(start, stop)
            if dtype.kind == "int":
                sign = 1 << bits - 1
                return (fields ^ sign).view(np.int8) - np.int8(sign)
            return value_table(dtype)[fields] if dtype.narrow else fields
        octets = self.octets(start * bits // 8, stop * bits // 8)
        if not dtype.narrow:
            return octets.view(dtype.numpy)
        if dtype is BFLOAT16:
            return (octets.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return value_table(dtype).take(octets)

    def _fields(self, start: int, stop: int) -> Array:
        """Sub-byte values are a stream of bits, the first value lowest."""
        bits = self.dtype.bits
        group, width = (4, 3) if bits == 6 else (8 // bits, 1)
        first, last = start // group, -(-stop // group)
        octets = self.octets(first * width, min(last * width, self.nbytes))
        if bits == 6:
            triples = np.pad(octets, (0, -len(octets) % 3)).reshape(-1, 3).astype(np.uint32)
            words = triples[:, 0] | triples[:, 1] << 8 | triples[:, 2] << 16
        else:
            words = octets.astype(f"<u{group}")
        # Move each field to a byte of its own, within a word that has a byte for each.
        mask = 2**bits - 1
        spread = words & mask
        for field in range(1, group):
            spread |= (words & mask << field * bits) << field * (8 - bits)
        fields: Array = spread.view(np.uint8)
        return fields[start - first * group : stop - first * group]

    @property
    def _at_hand(self) -> bool:
        """Small tensors are many, so numpy gets their bytes directly."""
        return isinstance(self.payload, bytes) and not self.dtype.narrow and self.dtype.bits >= 8

    def full(self, box: Box) -> Array:
        return np.asarray(self.array()[slices(box)]) if self._at_hand else self.read(box)

    def array(self) -> Array:
        if self._at_hand:
            return np.ndarray(self.shape, self.dtype.numpy, self.payload)  # type: ignore[arg-type]
        return self.flat(0, self.size).reshape(self.shape) if self.size else np.zeros(0, self.dtype.numpy)

    def reshaped(self, shape: Shape) -> Tensor:
        return self if shape == self.shape else Tensor(self.name, self.dtype, shape, self.payload)

    def viewed(self, dtype: DType, shape: Shape) -> Tensor:
        """The same bytes as another type; the caller has checked that the sizes agree."""
        return Tensor(self.name, dtype, shape, self.payload)

    def same_bytes(self, other: Tensor) -> bool:
        """Of one type and byte for byte equal, wherever each is stored. Shapes are not compared."""
        if self.dtype != other.dtype or self.size != other.size:
            return False
        if isinstance(self.payload, bytes) and isinstance(other.payload, bytes):
            return self.payload == other.payload
        if other._equals is self:  # two steps ask, and reading a large tensor twice would cost as much as all else
            return True
        for ours, theirs in zip(self.byte_chunks(), other.byte_chunks(), strict=True):
            word = np.uint8 if len(ours) % 8 else np.uint64
            if not np.array_equal(ours.view(word), theirs.view(word)):
                return False
        other._equals = self
        return True
