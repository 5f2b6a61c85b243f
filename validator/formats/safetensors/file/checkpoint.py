"""A checkpoint: its config, its shards, and tensors whose bytes stay on disk."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.header import Header, read_header
from validator.system import limits
from validator.system.documents import read_object
from validator.system.errors import Damage, ReadError
from validator.system.files import MAX_OPEN_FILES, SNIFF_BYTES, DataFile, open_model_file, resolve, stand_in
from validator.tensors.tensor import Tensor

# The keys of config.json that declare a quantization: transformers', its older spelling, and MLX's.
DECLARATION_KEYS = ("quantization_config", "compression_config", "quantization")
# Tensors that only a quantized layer has.
_QUANTIZED_ENDINGS = (
    *(".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".absmax", ".SCB"),
    *(".W_q", "._weight_qdata", ".weight._data", ".weight._data._data"),
)


@dataclass(frozen=True)
class Shard:
    name: str
    """Relative to the checkpoint's folder."""
    content: Header | ReadError


@dataclass(frozen=True)
class Index:
    name: str
    weight_map: Mapping[str, str]
    """The shard that each tensor is said to be in."""
    has_metadata: bool
    is_plain_utf8: bool
    """It has no byte order mark."""

    @cached_property
    def shard_names(self) -> list[str]:
        return sorted(set(self.weight_map.values()))


@dataclass(frozen=True, eq=False)
class Checkpoint:
    path: Path
    """As it was named: the folder, or one of its files."""
    folder: Path
    workspace: Path
    file_names: frozenset[str]
    """All that the folder holds."""
    config: Mapping[str, Any]
    """config.json; empty if the folder has none."""
    index: Index | None
    shards: tuple[Shard, ...]

    @cached_property
    def headers(self) -> list[Header]:
        return [shard.content for shard in self.shards if isinstance(shard.content, Header)]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Of tensors that share a name, the last, as loaders have it. Check `Tensor.problem` before reading one."""
        return {name: tensor for header in self.headers for name, tensor in header.tensors.items()}

    @cached_property
    def metadata(self) -> dict[str, str]:
        return {key: text for header in self.headers for key, text in header.metadata.items()}

    @cached_property
    def gap(self) -> str | None:
        """Why `tensors` may lack some, if it may."""
        for shard in self.shards:
            if isinstance(shard.content, ReadError):
                return f"the shard {shard.name} cannot be read: {shard.content.message}"
        return None

    @property
    def size(self) -> int:
        return sum(header.file.size for header in self.headers)

    @property
    def data_paths(self) -> list[Path]:
        """The shards, present or not, their index, config.json and an adapter."""
        parts = [shard.name for shard in self.shards]
        if self.index:
            parts.append(self.index.name)
        if names.ADAPTER_CONFIG in self.file_names:
            parts += [name for name in (names.ADAPTER_CONFIG, names.ADAPTER_WEIGHTS) if name not in parts]
        paths = [self.folder / name for name in (*parts, names.CONFIG)]
        return [path for path in paths if path != self.path]

    @cached_property
    def declaration(self) -> object:
        """What config.json says of the quantization, or None. A multimodal model may say it of its text model."""
        for section in (self.config, self.config.get("text_config")):
            for key in DECLARATION_KEYS:
                if isinstance(section, Mapping) and section.get(key):
                    return section[key]
        return None

    @cached_property
    def is_quantized(self) -> bool:
        return self.declaration is not None or any(map(holds_quantized_data, self.tensors.values()))

    @property
    def is_adapter(self) -> bool:
        return self.shards[0].name == names.ADAPTER_WEIGHTS and names.ADAPTER_CONFIG in self.file_names

    @property
    def is_decoded(self) -> bool:
        """Its `tensors` are float weights, whatever its files hold."""
        return False

    def close(self) -> None:
        for header in self.headers:
            header.file.close()


def holds_quantized_data(tensor: Tensor) -> bool:
    """Tell codes and scales from float weights, and from integer buffers such as `position_ids`."""
    if tensor.name.endswith(_QUANTIZED_ENDINGS):
        return True
    if tensor.dtype.is_float:
        return not tensor.dtype.is_wide_float
    return tensor.dtype.is_integer and tensor.name.endswith((".weight", "_blocks"))


def read_checkpoint(path: Path, workspace: Path = Path()) -> Checkpoint:
    """Open a checkpoint by its folder or one of its files, reading only JSON and headers.

    A damaged or absent shard is recorded in `gap`. A damaged config or index, or no readable shard, raises ReadError.
    """
    folder = path if path.is_dir() else path.parent
    if path != folder and names.is_pickle(path.name):
        raise _pickle_error(path.name)
    file_names = _list_folder(folder, workspace)
    entry = _entry_file(path, folder, file_names)
    config = read_object(folder / names.CONFIG, workspace) if names.CONFIG in file_names else {}

    index_name = entry if names.is_index(entry) else names.index_name(entry)
    index = _read_index(folder / index_name, workspace) if index_name in file_names else None
    shards = _read_shards(_shard_names(entry, index, file_names), folder, workspace)
    return Checkpoint(path, folder, workspace, file_names, config, index, shards)


def _list_folder(folder: Path, workspace: Path) -> frozenset[str]:
    try:
        return frozenset(os.listdir(resolve(folder, folder, workspace)))
    except OSError as error:
        raise ReadError(Damage.UNREADABLE, f"the folder cannot be listed: {error.strerror}") from None


def _entry_file(path: Path, folder: Path, file_names: Collection[str]) -> str:
    if path != folder and path.name != names.CONFIG:
        return path.name
    if entry := names.entry_file(file_names):
        return entry
    pickles = [name for name in sorted(file_names) if names.is_pickle(name) and name != "training_args.bin"]
    if pickles:
        raise _pickle_error(pickles[0])
    raise ReadError(Damage.UNREADABLE, "the folder is not a checkpoint: it holds no .safetensors file")


def _pickle_error(name: str) -> ReadError:
    message = (
        "PyTorch's pickled weights can run code, so they are never loaded. Convert them to safetensors: load the model "
        "in transformers and call `save_pretrained(FOLDER)`, or call `safetensors.torch.save_model`"
    )
    return ReadError(Damage.UNREADABLE, message, name)


def _read_index(path: Path, workspace: Path) -> Index:
    document = read_object(path, workspace)
    weight_map = document.get("weight_map")
    is_table = isinstance(weight_map, dict) and all(isinstance(shard, str) for shard in weight_map.values())
    if not weight_map or not is_table:
        raise ReadError(Damage.MALFORMED, "the index has no weight_map from tensor names to file names", path.name)
    with closing(open_model_file(path, workspace)) as file:
        is_plain_utf8 = json.detect_encoding(file.read(0, min(file.size, 4))) == "utf-8"
    index = Index(path.name, weight_map, isinstance(document.get("metadata"), dict), is_plain_utf8)
    limits.enforce("the number of shards", len(index.shard_names), names.MAX_SHARDS)
    return index


def _shard_names(entry: str, index: Index | None, file_names: Collection[str]) -> list[str]:
    """List the files to load. An index that does not know the entry file is left from an earlier save."""
    if index and entry in (index.name, *index.shard_names):
        return index.shard_names
    if names.is_index(entry):
        raise ReadError(Damage.DATA_MISSING, "the file does not exist", entry)
    return names.numbered_shards(entry, file_names)


def _read_shards(shard_names: list[str], folder: Path, workspace: Path) -> tuple[Shard, ...]:
    shards: list[Shard] = []
    seen: dict[tuple[int, int], str] = {}
    tensor_count = 0
    with ExitStack() as on_failure:
        for name in shard_names:
            try:
                file = _open_shard(name, folder, workspace, keep_open=len(shards) < MAX_OPEN_FILES)
                header = _read_once(file, seen)
            except ReadError as error:
                shards.append(Shard(name, ReadError(error.damage, error.message, name)))
                continue
            on_failure.callback(file.close)
            shards.append(Shard(name, header))
            tensor_count += len(header.tensors)
            limits.enforce("the number of tensors", tensor_count, limits.MAX_TENSORS)
        errors = [shard.content for shard in shards if isinstance(shard.content, ReadError)]
        if len(errors) == len(shards):
            raise errors[0]
        on_failure.pop_all()
    return tuple(shards)


def _open_shard(name: str, folder: Path, workspace: Path, *, keep_open: bool) -> DataFile:
    spelled = PureWindowsPath(name)  # which splits at both kinds of slash, and knows drives
    if spelled.anchor or ".." in spelled.parts:
        raise ReadError(Damage.DATA_OUTSIDE, "the index places it outside the checkpoint's folder")
    if not names.is_weights(name):
        raise ReadError(Damage.MALFORMED, "the index names it as a shard, but it is not a .safetensors file")
    return DataFile(resolve(folder / name, folder, workspace), name, keep_open=keep_open)


def _read_once(file: DataFile, seen: dict[tuple[int, int], str]) -> Header:
    """Read a shard's header, closing the file on failure. Links must not make one file count as thousands."""
    try:
        first_name = seen.setdefault(file.identity, file.name)
        if first_name != file.name:
            raise ReadError(Damage.MALFORMED, f"it is the same file as {first_name}")
        if found := stand_in(file.read(0, min(file.size, SNIFF_BYTES))):
            raise ReadError(*found)
        return read_header(file)
    except ReadError:
        file.close()
        raise
