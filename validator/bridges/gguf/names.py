"""From a checkpoint's tensor names to GGUF's, by the gguf package's tables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

# A multimodal checkpoint wraps its text model. A base model is saved without the prefix that the tables expect.
_WRAPPERS = re.compile(r"(language_model|text_model)\.")
_PREFIXES = ("", "model.", "transformer.", "gpt_neox.", "backbone.")
_LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]{1,6}(?=\.)")
# One of the tensors that a converter stacks: an expert's matrix, or one head's norm in StableLM.
_STACKED = re.compile(r"(?:(?<=\.experts)|\.norms)\.([0-9]{1,6})(?=\.)")
_SUFFIX = re.compile(r"\.(weight|bias)$")
_RENAMES = ((r"^(model\.)?(layers\.[0-9]+)\.block_sparse_moe\.experts\.", r"\2.feed_forward.experts."),)


@dataclass(frozen=True)
class Place:
    name: str
    """Of the GGUF tensor."""
    position: int | None = None
    """Along its first axis, if it is a stack of several of the checkpoint's tensors."""


def unwrapped(name: str, renames: tuple[tuple[str, str], ...]) -> str:
    """Spell a checkpoint's name as the converter does before it looks the name up."""
    name = _WRAPPERS.sub("", name)
    for pattern, replacement in (*_RENAMES, *renames):
        name = re.sub(pattern, replacement, name)
    return name


def place_of(name: str, architecture: str) -> Place | None:
    """Look up an unwrapped name. Raises ImportError without the gguf package."""
    position = None
    if stacked := _STACKED.search(name):
        position = int(stacked[1])
        name = name[: stacked.start()] + name[stacked.end() :]
    suffix = _SUFFIX.search(name)
    stem = _SUFFIX.sub("", name)
    # The tables are asked about layer 0 only, so a config cannot make them large.
    layer = _LAYER_NUMBER.search(stem)
    found = _look_up(_LAYER_NUMBER.sub("0", stem, count=1), architecture)
    if found is None:
        return None
    if layer:
        found = _LAYER_NUMBER.sub(layer[0], found, count=1)
    if suffix:
        found += suffix[0]
    elif found.endswith("_exps"):  # transformers 5 keeps a layer's experts in one parameter without a suffix
        found += ".weight"
    return Place(found, position)


def _look_up(stem: str, architecture: str) -> str | None:
    if stem.endswith("experts.gate_up_proj"):  # the tables list it only for architectures that keep it fused
        return "blk.0.ffn_gate_up_exps"
    table = _table(architecture)
    bare = stem.removeprefix("transformer.")
    return next((table[name] for name in (stem, *(prefix + bare for prefix in _PREFIXES)) if name in table), None)


@cache
def _table(architecture: str) -> Mapping[str, str]:
    """For an architecture that the package does not know, take Llama's names, which most others share."""
    import gguf

    class OwnTables(gguf.TensorNameMap):
        def __init__(self, member: gguf.MODEL_ARCH) -> None:
            # The package writes one architecture's exceptions into this table, which all instances would share.
            self.block_mappings_cfg = dict(self.block_mappings_cfg)
            super().__init__(member, 1)

    by_name = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items() if member in gguf.MODEL_TENSORS}
    names = OwnTables(by_name.get(architecture, gguf.MODEL_ARCH.LLAMA))
    return {source: target for source, (_, target) in names.mapping.items()}
