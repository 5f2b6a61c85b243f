"""A checkpoint as the float model that it stands for: quantized weights decoded, and an adapter merged.

Every route reads its source through this view, so that none needs to know how the source is stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path

from validator.architectures.config import ModelConfig
from validator.architectures.families import family_of
from validator.architectures.roles import is_token_embedding
from validator.formats.safetensors.adapter import Adapter, NotMergeable
from validator.formats.safetensors.config import shown
from validator.formats.safetensors.dispensable import tied_embedding
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint, read_checkpoint
from validator.formats.safetensors.layout import layout_of
from validator.formats.safetensors.weight import Weight
from validator.system.documents import read_object
from validator.system.errors import Damage, ReadError
from validator.system.files import resolve
from validator.tensors.computed import Computed, Margin
from validator.tensors.dtypes import BFLOAT16
from validator.tensors.tensor import Tensor

# A loader that decodes in bfloat16 rounds the scale, and then the product.
_DECODING = Margin(relative=2 * BFLOAT16.roundoff)
_TOKENIZER = "tokenizer_config.json"


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(Checkpoint):
    stored: Checkpoint
    """As it lies on disk; under an adapter, its base."""
    adapter: Adapter | None = None
    changed: Mapping[str, Tensor] = field(default_factory=dict)
    """The tensors that the adapter changes or adds."""
    obstacle: str | None = None
    """Why the adapter is not merged, so that `tensors` are not the model's."""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By their names in a float checkpoint. One that cannot be decoded has a `problem`."""
        stored = self.stored
        if not stored.is_quantized:
            return {**stored.tensors, **self.changed} if self.changed else stored.tensors
        family = family_of(ModelConfig(stored.config))
        weights = layout_of(stored).weights
        decoded = {name: _as_floats(weight, is_conv1d=family.is_conv1d(name)) for name, weight in weights.items()}
        return {**decoded, **self.changed}

    @cached_property
    def declaration(self) -> object:
        return None

    @cached_property
    def is_quantized(self) -> bool:
        return self.stored.is_quantized

    @property
    def is_decoded(self) -> bool:
        return True

    @property
    def data_paths(self) -> list[Path]:
        own = self.adapter.weights.data_paths if self.adapter else []
        return list(dict.fromkeys([*self.stored.data_paths, *own]))

    @cached_property
    def base(self) -> Source:
        """The model without its adapter."""
        return replace(self, adapter=None, changed={}, obstacle=None)

    def close(self) -> None:
        self.stored.close()
        if self.adapter:
            self.adapter.weights.close()


def float_view(checkpoint: Checkpoint) -> Source:
    """Decode a checkpoint lazily. An adapter in its folder is left aside."""
    shared = {each.name: getattr(checkpoint, each.name) for each in fields(Checkpoint)}
    return Source(**shared, stored=checkpoint)


def _as_floats(weight: Weight, *, is_conv1d: bool) -> Tensor:
    if weight.obstacle:
        problem = weight.tensor.problem or ReadError(Damage.UNREADABLE, weight.obstacle)
        return Tensor(weight.name, weight.tensor.dtype, weight.shape, problem)
    if weight.layer and weight.layer.lacks_shape:
        problem = ReadError(Damage.UNREADABLE, "the file does not record its shape")
        return Tensor(weight.name, weight.tensor.dtype, weight.shape, problem)
    if weight.layer is None:
        return weight.tensor
    values = weight.values.reshaped(weight.float_shape)
    if is_conv1d and len(values.shape) == 2:  # quantizers turn it into a Linear
        values = values.transposed((1, 0))
    return Computed(weight.name, values, _decoding_margin, weight.tensor)


def _decoding_margin() -> Margin:
    return _DECODING


def open_source(path: Path, workspace: Path = Path()) -> Source:
    """Open a checkpoint, a base with an adapter in its folder, or an adapter that names its base.

    A weights file that is named stands for itself, whatever else its folder holds.
    """
    with ExitStack() as on_failure:
        named = read_checkpoint(path, workspace)
        on_failure.callback(named.close)
        source = float_view(named)
        if named.is_adapter or (names.ADAPTER_CONFIG in named.file_names and not names.is_weights(path.name)):
            source = _with_adapter(named, on_failure)
        on_failure.pop_all()
    return source


def _with_adapter(named: Checkpoint, on_failure: ExitStack) -> Source:
    if names.ADAPTER_WEIGHTS not in named.file_names:
        return replace(float_view(named), obstacle=f"the source's adapter has no {names.ADAPTER_WEIGHTS}")
    config = read_object(named.folder / names.ADAPTER_CONFIG, named.workspace)
    if named.is_adapter:
        adapter = Adapter(named, config)
        base = _find_base(adapter)
    else:
        adapter = Adapter(read_checkpoint(named.folder / names.ADAPTER_WEIGHTS, named.workspace), config)
        on_failure.callback(adapter.weights.close)
        base = named
    if base is None:
        obstacle = (
            f"the source is an adapter, and its base {shown(adapter.base_name)} is not beside it, in the workspace or "
            "in the Hub's cache"
        )
        return replace(float_view(named), adapter=adapter, obstacle=obstacle)
    on_failure.callback(base.close)
    return _merged(replace(float_view(base), path=named.path, adapter=adapter), adapter)


def _merged(unmerged: Source, adapter: Adapter) -> Source:
    embedding = tied_embedding(unmerged)
    try:
        changed = adapter.merged(unmerged.tensors, embedding.name if embedding else None)
    except NotMergeable as error:
        return replace(unmerged, obstacle=f"the source's adapter cannot be merged: {error}")
    merged = replace(unmerged, changed=changed, config={**unmerged.config, **_resized(unmerged, changed)})
    own = adapter.weights
    if _TOKENIZER in own.file_names:  # training may have added tokens, or a chat template
        return replace(merged, folder=own.folder, file_names=own.file_names | {names.CONFIG})
    return merged


def _resized(base: Source, changed: Mapping[str, Tensor]) -> dict[str, int]:
    """Give the config's new `vocab_size`, if the adapter brings an embedding of another size."""
    for name, tensor in changed.items():
        is_resized = is_token_embedding(name) and name in base.tensors and tensor.shape != base.tensors[name].shape
        if is_resized and tensor.shape and "vocab_size" in base.config:
            return {"vocab_size": tensor.shape[0]}
    return {}


def _find_base(adapter: Adapter) -> Checkpoint | None:
    for folder in _places_for_base(adapter):
        with suppress(ReadError):
            base = read_checkpoint(folder, adapter.weights.workspace)
            if not base.is_adapter:
                return base
            base.close()
    return None


def _places_for_base(adapter: Adapter) -> Iterator[Path]:
    """The name comes from a file, so it leads only into the workspace or beside the adapter, and never online."""
    folder = adapter.weights.folder
    workspace = adapter.weights.workspace
    yield folder
    name = adapter.base_name.replace("\\", "/").rstrip("/")
    if not name:
        return
    beside = folder.absolute().parent
    for place in (folder / name, workspace / name, beside / name, beside / name.rpartition("/")[2]):
        with suppress(ReadError):
            if names.is_checkpoint(resolve(place, beside, workspace)):
                yield place
    with suppress(ImportError, OSError, ValueError):
        from huggingface_hub import snapshot_download

        revision = adapter.config.values.get("revision")
        pinned = revision if isinstance(revision, str) and ".." not in revision else None
        yield Path(snapshot_download(name, revision=pinned, local_files_only=True, ignore_patterns="*"))
