"""A stored tensor: its header, and bounds-checked access to bytes that stay where they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from ctypes import addressof, c_char
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from validator.system.errors import ReadError
from validator.system.files import DataFile
from validator.tensors.dtypes import BFLOAT16, FLOAT4E2M1, DType, pair_table, value_table, widen_bfloat16, widen_float8
from validator.tensors.lazy import CACHE_LINE, CHUNK, Array, Box, RowMajor, Shape, slices, unpack_bytes

# Bytes. Aligning a smaller buffer costs more than it saves.
ALIGNED_FROM = 2**14
# Bytes that are hashed or compared at a time: a chunk of float32.
BYTE_CHUNK = 4 * CHUNK


def aligned_bytes(count: int) -> Array:
    """Allocate a buffer that starts at a cache line. Reading into another can be four times slower."""
    if count < ALIGNED_FROM:
        return np.empty(count, np.uint8)
    spare = np.empty(count + CACHE_LINE, np.uint8)
    start = -addressof(c_char.from_buffer(spare.data)) % CACHE_LINE  # `spare.ctypes` takes several times as long
    return spare[start : start + count]


class Payload(Protocol):
    def octets(self, start: int, stop: int) -> Array:
        """Read a range of the tensor's bytes: row-major, little-endian, sub-byte values from the lowest bits up."""


class FileRange(NamedTuple):
    file: DataFile
    offset: int

    def octets(self, start: int, stop: int) -> Array:
        out = aligned_bytes(stop - start)
        self.file.read_into(self.offset + start, out)
        return out


class Tensor(RowMajor):
    """A tensor of any format, with its axes in numpy's order: the last one varies fastest.

    The payload is the bytes, where they lie, or the error that reading them raises.
    """

    __slots__ = ("_equals", "dtype", "name", "payload", "size")

    def __init__(self, name: str, dtype: DType, shape: Shape, payload: bytes | Payload | ReadError) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = shape
        self.payload = payload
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
        """Read a range of its bytes."""
        payload = self.payload
        if isinstance(payload, bytes):
            return np.frombuffer(payload, np.uint8, stop - start, start)
        if isinstance(payload, ReadError):
            raise ReadError(payload.damage, payload.message, payload.file)
        return payload.octets(start, stop)

    def byte_chunks(self) -> Iterator[Array]:
        size = len(self.payload) if isinstance(self.payload, bytes) else self.nbytes  # strings have no width
        for start in range(0, size, BYTE_CHUNK):
            yield self.octets(start, min(start + BYTE_CHUNK, size))

    def blocks(self, first: int, count: int) -> Array:
        """Read the bytes of some blocks, one row for each. A plain type has blocks of one value."""
        size = self.dtype.block_bytes
        return self.octets(first * size, (first + count) * size).reshape(count, size)

    def flat(self, start: int, stop: int) -> Array:
        dtype = self.dtype
        if dtype.bits < 8:
            return self._small_values(start, stop)
        if dtype.is_block:
            raise TypeError(f"{self.header} must be read through DecodedBlocks")
        octets = self.octets(start * dtype.bits // 8, stop * dtype.bits // 8)
        if not dtype.narrow:
            return octets.view(dtype.numpy)
        if dtype is BFLOAT16:
            return widen_bfloat16(octets)
        return widen_float8(octets, dtype)

    def _small_values(self, start: int, stop: int) -> Array:
        """Read values of fewer than eight bits, which form a stream of bits with the first value lowest."""
        dtype = self.dtype
        if dtype is FLOAT4E2M1:  # one look-up for both values of a byte
            values: Array = pair_table(dtype).take(self.octets(start // 2, -(-stop // 2))).view(np.float32)
            return values[start % 2 : start % 2 + stop - start]
        fields = self._six_bit_fields(start, stop) if dtype.bits == 6 else self._fields(start, stop)
        if dtype.kind == "int":
            sign = 2 ** (dtype.bits - 1)
            return np.asarray((fields ^ sign).view(np.int8) - np.int8(sign))
        if dtype.narrow:
            return value_table(dtype).take(fields)
        return fields

    def _fields(self, start: int, stop: int) -> Array:
        per_byte = 8 // self.dtype.bits
        fields = unpack_bytes(self.octets(start // per_byte, -(-stop // per_byte)), self.dtype.bits)
        skipped = start % per_byte
        return fields[skipped : skipped + stop - start]

    def _six_bit_fields(self, start: int, stop: int) -> Array:
        """Four values share three bytes."""
        octets = self.octets(start // 4 * 3, min(-(-stop // 4) * 3, self.nbytes))
        triples = np.pad(octets, (0, -len(octets) % 3)).reshape(-1, 3).astype(np.uint32)
        words = triples[:, 0] | triples[:, 1] << 8 | triples[:, 2] << 16
        fields: Array = (words[:, None] >> np.array([0, 6, 12, 18], np.uint32) & 63).astype(np.uint8).reshape(-1)
        skipped = start % 4
        return fields[skipped : skipped + stop - start]

    def _in_place(self) -> Array | None:
        """View bytes in memory as an array, if numpy has the type. Small tensors are many, and this is quickest."""
        dtype = self.dtype
        if not isinstance(self.payload, bytes) or dtype.narrow or dtype.bits < 8 or dtype.block > 1:
            return None
        return np.ndarray(self.shape, dtype.numpy, self.payload)

    def full(self, box: Box) -> Array:
        values = self._in_place()
        if values is None:
            return self.read(box)
        return np.asarray(values[slices(box)])

    def array(self) -> Array:
        values = self._in_place()
        if values is not None:
            return values
        if not self.size:
            return np.zeros(0, self.dtype.numpy)
        return self.flat(0, self.size).reshape(self.shape)

    def reshaped(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        return Tensor(self.name, self.dtype, shape, self.payload)

    def viewed(self, dtype: DType, shape: Shape) -> Tensor:
        """Take the same bytes as another type. The caller has checked that the sizes agree."""
        return Tensor(self.name, dtype, shape, self.payload)

    def same_bytes(self, other: Tensor) -> bool:
        """Whether the two are of one type and equal byte for byte, wherever each is stored. Shapes may differ."""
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


class DecodedBlocks(RowMajor):
    """The values of a tensor of a block type. `decode` turns [blocks, bytes of a block] into their values."""

    __slots__ = ("decode", "tensor")

    def __init__(self, tensor: Tensor, decode: Callable[[Array], Array]) -> None:
        self.tensor = tensor
        self.decode = decode
        self.shape = tensor.shape

    def flat(self, start: int, stop: int) -> Array:
        block = self.tensor.dtype.block
        first, skipped = divmod(start, block)
        count = -(-stop // block) - first
        return self.decode(self.tensor.blocks(first, count)).reshape(-1)[skipped : skipped + stop - start]
