"""A GGUF model: its shards, and tensors whose bytes stay on disk."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

from validator.formats.gguf.file.header import VERSIONS, Budget, Header, TensorInfo, read_header
from validator.formats.gguf.file.types import TensorType, by_code, why_unknown
from validator.system import limits
from validator.system.errors import ReadError
from validator.system.files import MAX_OPEN_FILES, DataFile, open_model_file
from validator.tensors.lazy import Array
from validator.tensors.tensor import aligned_bytes

MAX_SHARDS = 10_000
PIECE = 2**20
_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Tensor:
    info: TensorInfo
    header: Header
    inside: str | None = None
    """The earlier tensor whose bytes it overlaps."""

    @property
    def name(self) -> str:
        return self.info.name

    @cached_property
    def type(self) -> TensorType:
        return by_code(self.info.code)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of a row first. ggml drops trailing ones when it writes a file, and so does this."""
        dims = self.info.dims or (1,)
        while len(dims) > 1 and dims[-1] == 1:
            dims = dims[:-1]
        return dims

    @property
    def elements(self) -> int:
        return prod(self.info.dims)

    @property
    def start(self) -> int:
        return self.header.data_start + self.info.offset

    @property
    def ragged(self) -> bool:
        """Its rows are no whole number of blocks."""
        return self.type.known and self.shape[0] % self.type.block != 0

    @property
    def nbytes(self) -> int:
        """0 if the type is unknown."""
        return self.elements // self.type.block * self.type.size if self.type.known else 0

    @property
    def cut_off(self) -> bool:
        return self.elements > 0 and self.start + max(self.nbytes, 1) > self.header.file.size

    @property
    def obstacle(self) -> str | None:
        """Why its bytes cannot be read, if they cannot."""
        if self.cut_off:
            return f"{self.header.file.name} is truncated"
        if self.inside is not None:  # or a small file could have its bytes read once for each of its tensors
            return f"it overlaps {self.inside}"
        if not self.type.known:
            return why_unknown(self.type)
        if self.ragged:
            return f"its rows are no whole number of {self.type.name} blocks"
        return "the file is big-endian" if self.header.big_endian else None

    def blocks(self, first: int, count: int) -> Array:
        """[count, bytes of a block]"""
        size = self.type.size
        out = aligned_bytes(count * size)
        self.header.file.read_into(self.start + first * size, out)
        return out.reshape(count, size)

    def pieces(self) -> Iterator[Array]:
        """All of its blocks, about a mebibyte at a time."""
        total, step = self.elements // self.type.block, PIECE // self.type.size
        return (self.blocks(first, min(step, total - first)) for first in range(0, total, step))

    def locate(self, block: int) -> str:
        row, column = divmod(block * self.type.block, self.shape[0])
        if self.type.block == 1:
            return f"value {block} (row {row}, column {column})"
        return f"block {block} (row {row}, columns {column} to {column + self.type.block - 1})"

    def describe(self) -> str:
        return f"{self.type.name} {list(self.shape)}"


def tensors_of(header: Header) -> list[Tensor]:
    """In the header's order."""
    tensors = [Tensor(info, header) for info in header.tensors]
    end, last = 0, ""
    for index, tensor in sorted(enumerate(tensors), key=lambda item: item[1].start):
        if tensor.elements and tensor.start < end:
            tensors[index] = Tensor(tensor.info, header, last)
        elif not tensor.cut_off and tensor.nbytes:
            end, last = tensor.start + tensor.nbytes, tensor.name
    return tensors


@dataclass(frozen=True)
class Shard:
    path: Path
    content: Header | ReadError


@dataclass(frozen=True)
class GgufModel:
    path: Path
    shards: tuple[Shard, ...]
    """In order, whichever of them `path` names. A model that is not split has one."""
    format = "gguf"

    @cached_property
    def headers(self) -> list[Header]:
        return [shard.content for shard in self.shards if isinstance(shard.content, Header)]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Of tensors that share a name, the first."""
        found: dict[str, Tensor] = {}
        for header in self.headers:
            for tensor in tensors_of(header):
                found.setdefault(tensor.name, tensor)
        return found

    @property
    def metadata(self) -> Header | None:
        """The first shard's header, which holds the model's keys, if it could be read."""
        first = self.shards[0].content
        return first if isinstance(first, Header) and first.version in VERSIONS else None

    @property
    def gap(self) -> str | None:
        """Why `tensors` may lack some, if it may."""
        for shard in self.shards:
            if isinstance(shard.content, ReadError):
                return f"the shard {shard.path.name} cannot be read"
            if shard.content.version not in VERSIONS:
                return f"{shard.path.name} is of GGUF version {shard.content.version}, which is too new to be read"
        if (self.headers[0].integer("split.count") or 0) > len(self.shards):
            return f"the other shards of {self.path.name} cannot be found"
        return None

    @property
    def size(self) -> int:
        return sum(header.file.size for header in self.headers)

    @property
    def data_paths(self) -> list[Path]:
        return [shard.path for shard in self.shards if shard.path != self.path]

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type.is_quantized for tensor in self.tensors.values())

    def close(self) -> None:
        for header in self.headers:
            header.file.close()


def read_gguf(file: DataFile, path: Path, workspace: Path) -> GgufModel:
    """Read the headers. A damaged or absent further shard is recorded, not raised."""
    budget = Budget()
    header = read_header(file, budget)
    named = _SHARD_NAME.fullmatch(path.name)
    if not named or (header.integer("split.count") or 0) < 2 or not 1 <= int(named[2]) <= int(named[3]):
        return GgufModel(path, (Shard(path, header),))
    limits.enforce("the number of shards", int(named[3]), MAX_SHARDS)
    shards: list[Shard] = []
    for number in range(1, int(named[3]) + 1):
        other = path.with_name(f"{named[1]}-{number:05}-of-{named[3]}{named[4]}")
        content = header if number == int(named[2]) else _read_shard(other, workspace, number, budget)
        shards.append(Shard(other, content))
    return GgufModel(path, tuple(shards))


def _read_shard(path: Path, workspace: Path, number: int, budget: Budget) -> Header | ReadError:
    file = None
    try:
        file = open_model_file(path, workspace)
        header = read_header(file, budget)
    except ReadError as error:
        if file is not None:
            file.close()
        return error.with_traceback(None)
    if number > MAX_OPEN_FILES:
        file.close()  # each read opens it anew
    return header
