"""What the names of a folder's files say about the checkpoint in it. Nothing here opens a file or needs numpy."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from validator.system import limits

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
WEIGHTS_SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
MAX_SHARDS = 10_000

# What transformers and diffusers look for, in their order.
_STANDARD_NAMES = (
    WEIGHTS,
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
)
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6})(?P<suffix>\.safetensors)", re.I)


def is_weights(name: str) -> bool:
    return name.lower().endswith(WEIGHTS_SUFFIX) and not name.startswith("._")  # macOS adds ._NAME to archives


def is_index(name: str) -> bool:
    return name.lower().endswith(INDEX_SUFFIX) and not name.startswith("._")


def is_consolidated(name: str) -> bool:
    """Tell the weights of Mistral's own format."""
    return name.startswith("consolidated") and name.endswith(WEIGHTS_SUFFIX)


def is_pickle(name: str) -> bool:
    return name.lower().endswith(PICKLE_SUFFIXES)


def holds_checkpoint(names: Collection[str]) -> bool:
    """Tell whether a folder with these files is a checkpoint, even one that has lost its shards."""
    return CONFIG in names and any(is_weights(name) or is_index(name) for name in names)


def is_checkpoint(folder: Path) -> bool:
    try:
        return holds_checkpoint(os.listdir(folder))
    except (OSError, ValueError):
        return False


def entry_file(names: Collection[str]) -> str | None:
    """Choose the file that a loader starts from: a weights file or an index. None if there is neither."""
    for standard in _STANDARD_NAMES:
        if standard in names:
            return standard
    # The shortest name is the plain one: `x.safetensors` before `x.fp16.safetensors`.
    ordered = sorted(names, key=lambda name: (name == ADAPTER_WEIGHTS, len(name), name))
    candidates = [*filter(is_index, ordered), *filter(is_weights, ordered)]
    return next(iter(candidates), None)


def index_name(weights: str) -> str:
    """Name the index that belongs to a weights file: `model-00001-of-00002.safetensors` has `model`'s."""
    if shard := _SHARD.fullmatch(weights):
        return shard["stem"] + INDEX_SUFFIX
    return weights[: -len(WEIGHTS_SUFFIX)] + INDEX_SUFFIX


def numbered_shards(weights: str, names: Collection[str]) -> list[str]:
    """List all shards that a name like `model-00001-of-00002.safetensors` implies, present or not."""
    shard = _SHARD.fullmatch(weights)
    if not shard:
        return [weights]
    count = int(shard["count"])
    limits.enforce("the number of shards", count, MAX_SHARDS)

    def name_of(number: int) -> str:
        return f"{shard['stem']}-{number:0{len(shard['number'])}}-of-{shard['count']}{shard['suffix']}"

    counts_from_zero = name_of(0) in names
    numbers = range(count) if counts_from_zero else range(1, count + 1)
    return sorted({weights, *map(name_of, numbers)})
