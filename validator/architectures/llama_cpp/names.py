"""From a checkpoint's tensor names to GGUF's. names.json is generated from the converter's own tables."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

# A multimodal checkpoint wraps its text model. A base model is saved without the prefix that the tables expect.
_WRAPPERS = re.compile(r"(language_model|text_model|thinker)\.")
_PREFIXES = ("", "model.", "transformer.", "gpt_neox.", "backbone.")
_OWN_PREFIX = re.compile(r"^(transformer|model)\.")
_LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]{1,6}(?=\.)")
# One of the tensors that a converter stacks: an expert's matrix, a head's norm in StableLM, a stream's in Gemma 3n.
_STACKED = re.compile(r"(?:(?<=experts)|(?<=projections)|\.norms)\.([0-9]{1,6})(?=\.)")
_SUFFIX = re.compile(r"\.(weight|bias|scale)$")
_RENAMES = (
    (r"(e_score_correction|_proj)_bias$", r"\1.bias"),
    (r"\.dt_bias$", ".dt_proj.bias"),
    (r"\.(expert|router)_bias$", r".\1_bias.bias"),
)
_EXPERT = re.compile(r"\.N\.\w+\.experts\.(\w+)$|\.N\.experts\.(\w+)$")
_EXPERT_KINDS = {
    **dict.fromkeys(("gate_proj", "w1", "gate"), "blk.N.ffn_gate_exps"),
    **dict.fromkeys(("up_proj", "w3", "up"), "blk.N.ffn_up_exps"),
    **dict.fromkeys(("down_proj", "w2", "down"), "blk.N.ffn_down_exps"),
    "gate_up_proj": "blk.N.ffn_gate_up_exps",
}
# A parameter that is no module's weight is given `.weight` all the same, but for these.
_WITHOUT_SUFFIX = re.compile(r"\.ssm_[ad]$")
# The layers for multi-token prediction, where a checkpoint does not number them on from its last layer.
_MTP_LAYER = re.compile(r"(?:model\.)?mtp\.layers\.([0-9]{1,6})\.(.+)")
_MTP_OWN = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
    "embed_tokens": "embed_tokens",
}
_MTP_PART = re.compile(rf"(?:model\.)?mtp\.({'|'.join(_MTP_OWN)})(\.weight)")

Renames = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Place:
    name: str
    """Of the GGUF tensor."""
    position: int | None = None
    """Along its first axis, if it is a stack of several of the checkpoint's tensors."""


@cache
def generated() -> Mapping[str, Any]:
    facts: Mapping[str, Any] = json.loads(files(__package__).joinpath("names.json").read_bytes())
    return facts


def respelt(name: str, renames: Renames, layers: int | None) -> str:
    """Spell a checkpoint's name as the converter does before it looks the name up."""
    name = _WRAPPERS.sub("", name)
    for pattern, replacement in (*renames, *_RENAMES):
        name = re.sub(pattern, replacement, name)
    if layers and (found := _MTP_LAYER.fullmatch(name)):
        return f"model.layers.{layers + int(found[1])}.{found[2]}"
    if layers and (found := _MTP_PART.fullmatch(name)):
        return f"model.layers.{layers}.{_MTP_OWN[found[1]]}{found[2]}"
    return name


def layer_of(name: str) -> int | None:
    """Read the number of a tensor's block, in a name of either kind."""
    number = _LAYER_NUMBER.search(name)
    return int(number[0]) if number else None


def place_of(name: str, architecture: str, places: Mapping[str, str]) -> Place | None:
    """Look up a respelt name. `places` goes before the tables: kinds of GGUF tensor, by how a name ends."""
    position = None
    if stacked := _STACKED.search(name):
        position = int(stacked[1])
        name = name[: stacked.start()] + name[stacked.end() :]
    pattern = _LAYER_NUMBER.sub("N", name, count=1)
    found = _look_up(pattern, architecture, places)
    return Place(found.replace(".N.", f".{layer_of(name)}."), position) if found else None


def _look_up(pattern: str, architecture: str, places: Mapping[str, str]) -> str | None:
    stem = _SUFFIX.sub("", pattern)
    suffix = pattern.removeprefix(stem)
    kind = next((kind for ending, kind in places.items() if f".{stem}".endswith(f".{ending}")), None)
    if kind is None and (expert := _EXPERT.search(stem)):
        kind = _EXPERT_KINDS.get(expert[1] or expert[2])
    if kind is None:
        table = _table(architecture)
        bare = _OWN_PREFIX.sub("", stem)
        kind = next((table[name] for name in (stem, *(prefix + bare for prefix in _PREFIXES)) if name in table), None)
    if kind is None:
        return None
    return kind + (suffix or ("" if _WITHOUT_SUFFIX.search(kind) else ".weight"))


@cache
def _table(architecture: str) -> Mapping[str, str]:
    """For an architecture that is newer than the tables, take Llama's names, which most others share.

    Several roles share a spelling, such as `post_attention_layernorm`. The last that the architecture has takes it.
    """
    facts = generated()
    entry = facts["architectures"].get(architecture) or facts["architectures"]["llama"]
    roles = set(entry["roles"].split())
    in_blocks = {**facts["block_spellings"], **entry.get("block_spellings", {})}
    lines = [line.split() for role, line in (*facts["spellings"].items(), *in_blocks.items()) if role in roles]
    return {name: line[0] for line in lines for name in line[1:]}
