"""A GGUF model: one file, or the shards that llama-gguf-split made of it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from validator.formats.gguf.file.cursor import Budget
from validator.formats.gguf.file.header import Header, read_header
from validator.formats.gguf.file.metadata import Metadata
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.file.types import preset_name
from validator.system import limits
from validator.system.errors import ReadError
from validator.system.files import MAX_OPEN_FILES, DataFile, open_model_file

MAX_SHARDS = 10_000
EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
_OUTER_NORMS = ("output_norm.weight", "token_embd_norm.weight", "enc.output_norm.weight")
_SHARD_NAME = re.compile(
    r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL
)


@dataclass(frozen=True)
class Shard:
    path: Path
    content: Header | ReadError


@dataclass(frozen=True)
class GgufModel:
    path: Path
    shards: tuple[Shard, ...]
    """In order, whichever of them `path` names. A model that is not split has one."""

    @cached_property
    def headers(self) -> list[Header]:
        """The headers that could be read. That of `path` is always among them."""
        return [shard.content for shard in self.shards if isinstance(shard.content, Header)]

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """Of tensors that share a name, the first."""
        found: dict[str, TensorInfo] = {}
        for header in self.headers:
            for tensor in header.tensors:
                found.setdefault(tensor.name, tensor)
        return found

    @property
    def metadata(self) -> Metadata | None:
        """The model's keys, which only the first shard holds; None if that cannot be read."""
        first = self.shards[0].content
        if isinstance(first, ReadError) or first.is_too_new:
            return None
        return first.metadata

    @property
    def preset(self) -> str | None:
        """The preset that `general.file_type` names, such as Q4_K_M."""
        if self.metadata is None:
            return None
        return preset_name(self.metadata.integer("general.file_type"))

    @property
    def declared_shard_count(self) -> int:
        return _declared_shard_count(self.headers[0])

    @cached_property
    def gap(self) -> str | None:
        """Why `tensors` may lack some, if it may."""
        for shard in self.shards:
            if isinstance(shard.content, ReadError):
                return f"the shard {shard.path.name} cannot be read"
            if shard.content.is_too_new:
                return f"{shard.path.name} is of GGUF version {shard.content.version}, which is too new to be read"
        if self.declared_shard_count > len(self.shards):
            return f"the other shards of {self.path.name} cannot be found"
        return None

    @property
    def size(self) -> int:
        """The bytes of all files."""
        return sum(header.file.size for header in self.headers)

    @property
    def data_paths(self) -> list[Path]:
        return [shard.path for shard in self.shards if shard.path != self.path]

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type.is_quantized for tensor in self.tensors.values())

    @property
    def is_adapter(self) -> bool:
        """It is a LoRA file, which llama.cpp applies on top of a model."""
        return self.metadata is not None and self.metadata.text("general.type") == "adapter"

    @property
    def is_projector(self) -> bool:
        """It is an mmproj file: a vision or audio tower, and the layers that lead from it into a text model."""
        return self.metadata is not None and self.metadata.architecture == "clip"

    @property
    def is_model(self) -> bool:
        """It is meant to load on its own. llama.cpp pays no heed to `general.type` when it loads a model, so another
        type is believed only of a file that lacks the norm before or after the blocks, which a whole network has.
        """
        if self.metadata is None or self.is_adapter or self.is_projector:
            return False
        is_declared = self.metadata.text("general.type") in (None, "model")
        return is_declared or any(name in self.tensors for name in _OUTER_NORMS)

    def close(self) -> None:
        for header in self.headers:
            header.file.close()


def _declared_shard_count(header: Header) -> int:
    """A file that was never split has no `split.count`, and one that was merged again has 0."""
    return header.metadata.integer("split.count") or 1


def read_gguf(file: DataFile, path: Path, workspace: Path) -> GgufModel:
    """Read the headers of a model. A damaged or absent further shard is recorded, not raised."""
    budget = Budget()
    header = read_header(file, budget)
    named = _SHARD_NAME.fullmatch(path.name)
    is_shard = named and 1 <= int(named["number"]) <= int(named["count"]) and _declared_shard_count(header) > 1
    if named is None or not is_shard:
        return GgufModel(path, (Shard(path, header),))

    count = int(named["count"])
    limits.enforce("the number of shards", count, MAX_SHARDS)
    shards: list[Shard] = []
    for number in range(1, count + 1):
        shard_path = path.with_name(f"{named['stem']}-{number:05}-of-{count:05}{named['suffix']}")
        if shard_path == path:
            shards.append(Shard(path, header))
        else:
            content = _read_shard(shard_path, workspace, budget, keep_open=number <= MAX_OPEN_FILES)
            shards.append(Shard(shard_path, content))
    return GgufModel(path, tuple(shards))


def _read_shard(path: Path, workspace: Path, budget: Budget, *, keep_open: bool) -> Header | ReadError:
    file = None
    try:
        file = open_model_file(path, workspace)
        header = read_header(file, budget)
    except ReadError as error:
        if file is not None:
            file.close()
        return error.with_traceback(None)
    if not keep_open:
        file.close()  # each read opens it anew
    return header
