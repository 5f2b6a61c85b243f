"""Tensors grouped by the module that owns them, and what a module's name says about it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from validator.tensors.tensor import Tensor

# The parts that hold a quantized weight under a name of their own.
CODE_PARTS = ("qweight", "weight_packed", "W_q", "_weight_qdata", "weight._data", "weight._data._data")

# A parameter that holds all experts of a block, and what a quantizer appends to its name.
_STACK = re.compile(r"(?P<stack>.*\.experts\.(?:gate_up|gate|up|down)_proj)(?:_(?P<part>blocks|\w*scale\w*))?")

_NUMBER_PART = re.compile(r"(?<![^.])[0-9]+(?![^.])")
# transformers 5 holds some modules under other names than it saves them with, and configs use either.
_RESPELLINGS = (
    (re.compile(r"^language_model\.model\."), "model.language_model."),
    (re.compile(r"^language_model\.lm_head"), "lm_head"),
    (re.compile(r"^model\.layers\."), "model.language_model.layers."),
    (re.compile(r"^(?!model\.|lm_head)"), "model."),
)
_WRAPPERS = frozenset({"model", "language_model", "transformer", "vision_model"})
_MIXTRAL_PARTS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    parts: dict[str, Tensor]
    """By what follows the module's name: `weight`, `bias`, `weight_scale`, `weight.absmax`."""
    is_stack: bool = False
    """It is no module, but a quantized parameter with all experts of a block, such as `experts.down_proj`."""
    metadata: str | None = None
    """What the header's metadata says of its weight."""

    def name_of(self, part: str) -> str:
        if not self.is_stack:
            return f"{self.name}.{part}"
        return self.name if part == "weight" else f"{self.name}_{part}"

    @property
    def codes(self) -> Tensor | None:
        """The tensor that holds its weight in quantized form, if it has one."""
        for part in ("blocks",) if self.is_stack else CODE_PARTS:
            if part in self.parts:
                return self.parts[part]
        weight = self.parts.get("weight")
        if weight is None:
            return None
        is_disguised = "weight.absmax" in self.parts  # bitsandbytes can store its bytes as a float type
        if weight.dtype.is_wide_float and not is_disguised:
            return None
        return weight


def split_name(tensor_name: str) -> tuple[str, str]:
    """Split a tensor's name into module and part. bitsandbytes hangs further parts under `weight`."""
    module, weight, rest = tensor_name.partition(".weight.")
    if weight:
        return module, f"weight.{rest}"
    module, _, part = tensor_name.rpartition(".")
    return module, part


def group_by_module(tensors: Iterable[Tensor], metadata: Mapping[str, str]) -> dict[str, Module]:
    modules: dict[str, Module] = {}
    for tensor in tensors:
        name, part = split_name(tensor.name)
        stacked = _STACK.fullmatch(tensor.name) if name.endswith(".experts") else None
        is_stack = bool(stacked and (stacked["part"] or not tensor.dtype.is_wide_float))
        if stacked and is_stack:
            name, part = stacked["stack"], stacked["part"] or "weight"
        if name not in modules:
            modules[name] = Module(name, {}, is_stack, metadata.get(f"{name}.weight"))
        modules[name].parts[part] = tensor
    return modules


def numbers_starred(name: str) -> str:
    """Give the pattern that like tensors share: `layers.3.ln_1` gives `layers.*.ln_1`."""
    return _NUMBER_PART.sub("*", name)


def with_llama_parts(name: str) -> str:
    """Spell the parts of Mixtral's experts as Llama's, as transformers 5 does."""
    if "block_sparse_moe" not in name:
        return name
    return ".".join(_MIXTRAL_PARTS.get(part, part) for part in name.split("."))


def unwrapped(name: str) -> str:
    """Drop the parts of a name that only say which class wraps which. They change with transformers' version."""
    return ".".join(part for part in with_llama_parts(name).split(".") if part not in _WRAPPERS)


def spellings(name: str) -> list[str]:
    """List the names under which a config may know a module, the stored one first."""
    others = [pattern.sub(replacement, name, count=1) for pattern, replacement in _RESPELLINGS]
    return list(dict.fromkeys([name, with_llama_parts(name), *others]))
