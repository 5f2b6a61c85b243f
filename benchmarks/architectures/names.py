"""Writes names.json: the converter's tables of names, and which architectures it only renames."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.architectures import converter
from validator.architectures.llama_cpp import names

FILE = Path(names.__file__).with_suffix(".json")
_METHODS_THAT_MAKE_TENSORS = ("modify_tensors", "generate_extra_tensors", "index_tensors", "get_tensors")


def write(pairs: dict[Path, dict[str, Any]]) -> None:
    """Call this after `converter.load`."""
    import gguf

    def spellings(table: dict[Any, tuple[str, ...]]) -> dict[str, str]:
        """For each role: the name in GGUF, and then those in checkpoints."""
        lines = {role.name.lower(): (gguf.TENSOR_NAMES[role], *sources) for role, sources in table.items()}
        return {role: " ".join(dict.fromkeys(line)).replace("{bid}", "N") for role, line in lines.items()}

    tables = gguf.TensorNameMap
    entries: dict[str, dict[str, Any]] = {}
    for member, tensors in gguf.MODEL_TENSORS.items():
        roles = dict.fromkeys(role.name.lower() for role in tensors)
        entry = entries[gguf.MODEL_ARCH_NAMES[member]] = {"roles": " ".join(roles)}
        if member in tables.arch_block_mappings_cfg:
            entry["block_spellings"] = spellings(tables.arch_block_mappings_cfg[member])
    facts = {
        "converter": converter.version(),
        "spellings": spellings(tables.mappings_cfg),
        "block_spellings": spellings(tables.block_mappings_cfg),
        "architectures": dict(sorted(entries.items())),
    }
    _save(facts)  # the comparison below reads the tables
    for name, entry in entries.items():
        own = [folder for folder, record in pairs.items() if record.get("architecture") == name]
        model_types = {json.loads((folder / "source/config.json").read_text())["model_type"] for folder in own}
        if model_types:
            entry["model_types"] = " ".join(sorted(model_types))
        if all(_is_only_renamed(folder, name) for folder in own) if own else _has_no_code_for_tensors(name):
            entry["only_renamed"] = True
    _save(facts)


def _save(facts: dict[str, Any]) -> None:
    FILE.write_text(json.dumps(facts, indent=1) + "\n")
    names.generated.cache_clear()


def _has_no_code_for_tensors(architecture: str) -> bool:
    """Without a pair, go by the converter's classes: none may override a method that makes tensors."""
    import conversion
    import gguf

    models = converter.text_models().values()
    classes = [each for each in models if gguf.MODEL_ARCH_NAMES[each.model_arch] == architecture]
    methods = (*_METHODS_THAT_MAKE_TENSORS, "filter_tensors")
    return bool(classes) and all(
        _function(each, method) is _function(conversion.TextModel, method) for each in classes for method in methods
    )


def _function(owner: type, method: str) -> Any:
    found = getattr(owner, method)
    return getattr(found, "__func__", found)


def _is_only_renamed(folder: Path, architecture: str) -> bool:
    """Tell whether names and stacking alone give every tensor of the converter's F32 file, to the bit."""
    import gguf

    from benchmarks.architectures.checks import open_pair
    from validator.architectures.config import ModelConfig
    from validator.architectures.llama_cpp.catalogue import Architecture
    from validator.bridges.gguf.converter.conversion import Conversion, convert
    from validator.bridges.parameters import parameters

    checkpoint, _ = open_pair(folder)
    stored = {each.name: each.data for each in gguf.GGUFReader(folder / "F32.gguf").tensors}
    stored = {name: values for name, values in stored.items() if not name.startswith("rope_")}
    conversion = Conversion(ModelConfig(checkpoint.config), is_known=True)
    shapes = {name: values.shape for name, values in stored.items()}
    convert(conversion, parameters(checkpoint).values(), architecture, Architecture(), shapes)
    made = {name: converted.values.array().squeeze() for name, converted in conversion.tensors.items()}
    if conversion.unplaced or made.keys() != stored.keys():
        return False
    return all(np.array_equal(made[name], values.squeeze()) for name, values in stored.items())
