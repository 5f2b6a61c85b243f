"""What a header says of one tensor, and the way from there to its bytes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from validator.formats.gguf.file.types import GgmlType, why_unknown
from validator.system.files import DataFile
from validator.tensors.lazy import Array, Shape
from validator.tensors.tensor import FileRange, Tensor

BLOCK_CHUNK_BYTES = 2**20


def without_leading_ones(shape: Shape) -> Shape:
    """Give a shape as ggml writes it, which does not tell [1, n] from [n]."""
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape or (1,)


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: GgmlType
    shape: Shape
    """In numpy's order, which is the reverse of the header's, and without leading ones."""
    declared_rank: int
    file: DataFile
    offset: int
    """From the start of the file's data section."""
    start: int
    """From the start of the file."""
    is_big_endian: bool
    overlaps: str | None = None
    """The earlier tensor in whose bytes this one starts."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def row_length(self) -> int:
        return self.shape[-1]

    @property
    def block_count(self) -> int:
        return self.size // self.type.block_values

    @property
    def nbytes(self) -> int:
        """0 if the type is unknown."""
        return self.type.dtype.nbytes(self.size)

    @property
    def has_partial_blocks(self) -> bool:
        return self.row_length % self.type.block_values != 0

    @property
    def is_truncated(self) -> bool:
        return self.size > 0 and self.start + max(self.nbytes, 1) > self.file.size

    @property
    def obstacle(self) -> str | None:
        """Why its bytes cannot be read, if they cannot."""
        if self.is_truncated:
            return f"{self.file.name} is truncated"
        if self.overlaps is not None:  # or a small file could have its bytes read once for each of its tensors
            return f"it overlaps {self.overlaps}"
        if not self.type.is_known:
            return why_unknown(self.type)
        if self.has_partial_blocks:
            return f"its rows are no whole number of {self.type.name} blocks"
        if self.is_big_endian:
            return "the file is big-endian"
        return None

    @property
    def data(self) -> Tensor:
        """Ask for `obstacle` before reading it."""
        return Tensor(self.name, self.type.dtype, self.shape, FileRange(self.file, self.start))

    def block_chunks(self) -> Iterator[Array]:
        """Read all blocks, about a mebibyte at a time."""
        total = self.block_count
        step = BLOCK_CHUNK_BYTES // self.type.block_bytes
        for first in range(0, total, step):
            yield self.data.blocks(first, min(step, total - first))

    def locate(self, block: int) -> str:
        row, column = divmod(block * self.type.block_values, self.row_length)
        place = f"row {row}"
        if len(self.shape) > 2 and "_exps." in self.name:
            place = "expert {}, row {}".format(*divmod(row, self.shape[-2]))
        if not self.type.is_quantized:
            return f"value {block} ({place}, column {column})"
        return f"block {block} ({place}, columns {column} to {column + self.type.block_values - 1})"

    def describe(self) -> str:
        return f"{self.type.name} {list(self.shape)}"
