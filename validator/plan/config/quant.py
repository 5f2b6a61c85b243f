"""The quant config: what the quantizer was told to leave alone."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from validator.plan.config.table import Table, nearest
from validator.plan.config.text import parse_json, read_text
from validator.settings import QuantConfig
from validator.system.errors import UsageError
from validator.system.paths import typed_path
from validator.system.patterns import node_matcher

KEYS = (
    "exclude",
    "exclude_initializers",
    "exclude_layers",
    "exclude_layers_name",
    "nodes_to_exclude",
    "op_types_to_quantize",
    "max_samples",
    "random_seed",
    "seed",
    "onnx_specific",
)
# A quantizer's own config has many other keys, which are ignored. One this close to ours is a slip of the pen, and
# ignoring it would silently turn the check off.
_TYPO = 0.85


def quant_config_file(given: str) -> Path | None:
    """The file that `--quant-config` names, unless it is JSON itself."""
    path = typed_path(given)
    return None if given.lstrip("\ufeff \t\r\n'").startswith(("{", "[")) and not os.path.lexists(path) else path


def load_quant_config(given: str | os.PathLike[str] | Mapping[str, Any], workspace: Path = Path()) -> QuantConfig:
    """Read a JSON string, a JSON file or a mapping."""
    if isinstance(given, Mapping):
        listed = {str(key): sorted(value) if isinstance(value, set) else value for key, value in given.items()}
        return parse_quant_config(Table(listed, "The quant config"))
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"The quant config must be a mapping, a JSON string or a path, not {type(given).__name__}.")
    path = quant_config_file(given) if isinstance(given, str) else Path(given)
    if path is None:
        return parse_quant_config(parse_json(str(given).lstrip("\ufeff"), "--quant-config"))
    if not os.path.lexists(path):
        raise UsageError(f"The quant config {path.as_posix()} is neither a JSON object nor an existing file.")
    return parse_quant_config(parse_json(read_text(path, workspace), path.as_posix()))


def parse_quant_config(top: Table) -> QuantConfig:
    tables = (top, top.table("onnx_specific"))
    for table in tables:
        for key in table.values:
            if key not in KEYS and "include" not in key and (near := nearest(key.replace("-", "_"), KEYS, _TYPO)):
                table.fail(key, f"is not a key of the quant config; did you mean `{near}`?")
        for pattern in table.strings("nodes_to_exclude"):
            try:
                node_matcher(pattern)
            except UsageError as error:
                raise UsageError(f"{table.where('nodes_to_exclude')}: {error}") from None

    def names(*keys: str) -> list[str]:
        return [name for key in keys for table in tables for name in table.strings(key)]

    def integer(*keys: str, low: float) -> int | None:
        given = [(table, key, n) for key in keys for table in tables if (n := table.integer(key, low)) is not None]
        for table, key, number in given[1:]:
            if number != given[0][2]:
                table.fail(key, f"is {number}, but `{given[0][1]}` is also given as {given[0][2]}; keep one")
        return given[0][2] if given else None

    # A plan's layers are modules (`lm_head`), unless they are spelt as exporters spell nodes (`/lm_head/MatMul`).
    layers = names("exclude_layers")
    modules = [layer for layer in layers if not layer.startswith(("/", "^"))]
    nodes = [layer for layer in layers if layer.startswith(("/", "^"))]
    return QuantConfig(
        exclude=tuple(dict.fromkeys(names("exclude", "exclude_initializers", "exclude_layers_name") + modules)),
        nodes_to_exclude=tuple(dict.fromkeys(names("nodes_to_exclude") + nodes)),
        op_types_to_quantize=tuple(dict.fromkeys(name.strip() for name in names("op_types_to_quantize"))),
        max_samples=integer("max_samples", low=1) or QuantConfig.max_samples,
        random_seed=integer("random_seed", "seed", low=float("-inf")),
    )
