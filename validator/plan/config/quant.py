"""The quant config: what the quantizer was told to leave alone."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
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
    "nodes_to_exclude",
    "op_types_to_quantize",
    "max_samples",
    "random_seed",
    "seed",
    "onnx_specific",
)
# A quantizer's own config has many other keys, which are ignored. One this similar to ours (by difflib's ratio) is a
# typo, and ignoring it would silently turn the check off.
TYPO_SIMILARITY = 0.85


def quant_config_file(given: str) -> Path | None:
    """Give the file that `--quant-config` names, or None if it is JSON itself."""
    path = typed_path(given)
    looks_like_json = given.lstrip("\ufeff \t\r\n'").startswith(("{", "["))
    if looks_like_json and not os.path.lexists(path):
        return None
    return path


def load_quant_config(given: str | os.PathLike[str] | Mapping[str, Any], workspace: Path = Path()) -> QuantConfig:
    """Read a JSON string, a JSON file or a mapping."""
    if isinstance(given, Mapping):
        values = {str(key): _as_json_value(value) for key, value in given.items()}
        return parse_quant_config(Table(values, "The quant config"))
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"The quant config must be a mapping, a JSON string or a path, not {type(given).__name__}.")
    path = quant_config_file(given) if isinstance(given, str) else Path(given)
    if path is None:
        return parse_quant_config(parse_json(str(given).lstrip("\ufeff"), "--quant-config"))
    if not os.path.lexists(path):
        raise UsageError(f"The quant config {path.as_posix()} is neither a JSON object nor an existing file.")
    return parse_quant_config(parse_json(read_text(path, workspace), path.as_posix()))


def _as_json_value(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value)
    return value


def parse_quant_config(top: Table) -> QuantConfig:
    levels = _Levels((top, top.table("onnx_specific")))
    for table in levels.tables:
        _refuse_typos(table)
        _refuse_bad_expressions(table)
    tensors = levels.names("exclude", "exclude_initializers")
    nodes = levels.names("nodes_to_exclude")
    for layer in levels.names("exclude_layers"):
        # A plan's layers are modules (`lm_head`), unless they are spelt as exporters spell nodes (`/lm_head/MatMul`).
        if layer.startswith(("/", "^")):
            nodes.append(layer)
        else:
            tensors.append(layer)
    return QuantConfig(
        exclude=tuple(dict.fromkeys(tensors)),
        nodes_to_exclude=tuple(dict.fromkeys(nodes)),
        op_types_to_quantize=tuple(dict.fromkeys(map(str.strip, levels.names("op_types_to_quantize")))),
        max_samples=levels.integer("max_samples", low=1) or QuantConfig.max_samples,
        random_seed=levels.integer("random_seed", "seed"),
    )


def _refuse_typos(table: Table) -> None:
    for key in table.values:
        is_foreign_key = "include" in key  # it is one syllable from `exclude`, and meant
        if key in KEYS or is_foreign_key:
            continue
        if near := nearest(key.replace("-", "_"), KEYS, TYPO_SIMILARITY):
            table.fail(key, f"is not a key of the quant config; did you mean `{near}`?")


def _refuse_bad_expressions(table: Table) -> None:
    for pattern in table.strings("nodes_to_exclude"):
        try:
            node_matcher(pattern)
        except UsageError as error:
            raise UsageError(f"{table.where('nodes_to_exclude')}: {error}") from None


@dataclass(frozen=True)
class _Levels:
    """The top of the config and its `onnx_specific`, read as one."""

    tables: tuple[Table, ...]

    def names(self, *keys: str) -> list[str]:
        return [name for key in keys for table in self.tables for name in table.strings(key)]

    def integer(self, *keys: str, low: float = -math.inf) -> int | None:
        """Read a number that may stand under several keys, as long as they agree."""
        first_key = ""
        first = None
        for key in keys:
            for table in self.tables:
                number = table.integer(key, low)
                if first is None:
                    first_key = key
                    first = number
                elif number not in (None, first):
                    table.fail(key, f"is {number}, but `{first_key}` is also given as {first}; keep one")
        return first
