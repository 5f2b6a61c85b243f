"""A GGUF model's settings, as each version of llama.cpp reads them."""

from __future__ import annotations

from typing import Any

from validator.formats.gguf.file.metadata import Metadata, ValueType
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.tokenizer import TOKENS
from validator.loaders.llama_cpp import Loader, Loading, common_loader, loaders

# A setting has at most an item for each layer or label. Of a longer list only the start is read.
MAX_ITEMS = 2**16


def loadings(model: GgufModel) -> list[Loading]:
    """Read the model as each version that knows its architecture, the newest first. If none does, as any model."""
    metadata = model.metadata
    if metadata is None or not metadata.architecture:
        return []
    versions = loaders(metadata.architecture) or [common_loader()]
    tokens = metadata.length(TOKENS) or metadata.integer(f"{metadata.architecture}.vocab_size")
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    return [Loading(loader, _stored_keys(metadata, loader), shapes, tokens) for loader in versions]


def is_global(loader: Loader, name: str) -> bool:
    return name in loader.keys and loader.keys[name].is_global


def full_name(metadata: Metadata, loader: Loader, name: str) -> str:
    return name if is_global(loader, name) else f"{metadata.architecture}.{name}"


def _stored_keys(metadata: Metadata, loader: Loader) -> dict[str, Any]:
    prefix = f"{metadata.architecture}."
    keys = {key.removeprefix(prefix): _value(metadata, key) for key in metadata if key.startswith(prefix)}
    for name, key in loader.keys.items():
        if key.is_global:
            keys.pop(name, None)
            if name in metadata:
                keys[name] = _value(metadata, name)
    return keys


def _value(metadata: Metadata, key: str) -> Any:
    value = metadata[key]
    if not value.is_array:
        return metadata.text(key) if value.item_type is ValueType.STRING else next(value.items())
    items = (item for _, item in zip(range(MAX_ITEMS), value.items(), strict=False))
    return [item.decode(errors="backslashreplace") if isinstance(item, bytes) else item for item in items]


def shown(value: Any) -> str:
    """Write a key's value for a message."""
    if isinstance(value, list):
        items = ", ".join(map(shown, value[:8]))
        return f"[{items}]" if len(value) <= 8 else f"[{items} and {len(value) - 8:,} more]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6g}"
    return repr(value[:60]) if isinstance(value, str) else str(value)
