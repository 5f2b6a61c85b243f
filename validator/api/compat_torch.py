"""The four steps under the names, arguments and keys of AMD Quark's result validator for torch checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from validator.api import one_step
from validator.api.one_step import AnyPath, GivenQuantConfig, View, existing, run_step, spelled, view_of
from validator.report import Finding, StepName, StepResult
from validator.rules.auxiliary import CONFIG_CHANGED
from validator.rules.reading import BY_DAMAGE
from validator.settings import Pair, Settings
from validator.severities import settle
from validator.steps.auxiliary.inventory import Origin
from validator.steps.metadata import metadata_result
from validator.steps.side_files.config import config_changes
from validator.system.documents import JsonObject, read_object
from validator.system.errors import ReadError, UsageError

QUANTIZATION_KEY = "quantization_config"
PATTERNS = "initializer_patterns"


def fuzzy(model_path: AnyPath) -> View:
    return view_of(lambda: run_step(StepName.FUZZY, Pair(existing(model_path))), {PATTERNS: ()})


def auxiliary(
    source_model_dir: AnyPath,
    quantized_model_dir: AnyPath,
    ignore: Iterable[str] | None,
    max_examples: int,
    max_hash_bytes: int | None,
) -> View:
    folders = (source_model_dir, quantized_model_dir)
    return one_step.auxiliary(*folders, ignore, max_examples, max_hash_bytes, Origin.SAVED_ANEW)


def config(
    original: AnyPath, quantized: AnyPath, ignore_key_names: Iterable[str] | None, *, replace_default_ignores: bool
) -> View:
    ignored = set(one_step.strings(ignore_key_names))
    if not replace_default_ignores:
        ignored.add(QUANTIZATION_KEY)

    def run() -> StepResult:
        original_path = _config_file(original)
        pair = Pair(_config_file(quantized), original_path)
        try:
            configs = [read_object(path, Path()) for path in (original_path, pair.quantized)]
            findings = list(_config_findings(configs[0], configs[1], ignored))
        except ReadError as error:
            findings = [BY_DAMAGE[error.damage].at(error.file, error.message)]
        return settle(metadata_result(pair, findings), Settings())

    defaults = {
        "original_config_path": spelled(original),
        "quantized_config_path": spelled(quantized),
        "ignored_key_names": sorted(ignored),
        "mismatches": (),
        "mismatch_count": 0,
    }
    return view_of(run, defaults)


def _config_file(given: AnyPath) -> Path:
    path = existing(given)
    if path.is_dir():
        raise UsageError(f"{path.as_posix()} is a folder; name its config.json.")
    return path


def _config_findings(original: JsonObject, quantized: JsonObject, ignored: set[str]) -> Iterator[Finding]:
    for change in config_changes(original, quantized, ignored):
        yield change.finding
    if QUANTIZATION_KEY not in ignored and original.get(QUANTIZATION_KEY) != quantized.get(QUANTIZATION_KEY):
        yield CONFIG_CHANGED.at("config.json", f"{QUANTIZATION_KEY} differs, and is not among the ignored keys")


def md5(source: AnyPath, quantized: AnyPath, quant_config: GivenQuantConfig) -> View:
    return one_step.md5(source, quantized, quant_config, existing)


def get_fuzzy_tensor_names(model_path: AnyPath) -> list[dict[str, Any]]:
    """Step 4: list the patterns of the tensors' names, each with its `dtype_counts`.

    The list has no room for a verdict, so a checkpoint that cannot be read raises ValueError.
    """
    values = fuzzy(model_path).values
    if not values[PATTERNS]:
        raise UsageError(" ".join(values["errors"]) or values["reason"])
    return list(values[PATTERNS])


def check_auxiliary_files_copied(
    source_model_dir: AnyPath,
    quantized_model_dir: AnyPath,
    ignore: Iterable[str] | None = None,
    max_examples: int = 50,
    max_hash_bytes: int | None = None,
) -> dict[str, Any]:
    """Step 1: do the tokenizer and the other side files mean what the source's do?"""
    return auxiliary(source_model_dir, quantized_model_dir, ignore, max_examples, max_hash_bytes).values


def check_config_json_equal_except_quantization(
    original_config_path: AnyPath,
    quantized_config_path: AnyPath,
    ignore_key_names: Iterable[str] | None = None,
    replace_default_ignores: bool = False,
) -> dict[str, Any]:
    """Step 3: do two config.json files mean the same? Keys in `ignore_key_names` are left out at any depth."""
    paths = (original_config_path, quantized_config_path)
    return config(*paths, ignore_key_names, replace_default_ignores=replace_default_ignores).values


def check_non_quantized_tensors_md5_unchanged(
    source_model_dir: AnyPath, output_model_dir: AnyPath, quant_config: GivenQuantConfig
) -> dict[str, Any]:
    """Step 2: are the excluded tensors byte-identical? Without rules, the checkpoint's own ignore list applies."""
    return md5(source_model_dir, output_model_dir, quant_config).values
