"""The four steps under the names, arguments and keys of AMD Quark's result validator for ONNX models."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from validator.api import one_step
from validator.api.one_step import AnyPath, GivenQuantConfig, View, run_step, spelled, view_of
from validator.report import StepName, StepResult
from validator.settings import Pair, Settings
from validator.system.errors import UsageError

# Quark's keys, with the values that they have when the step did no work.
FUZZY_DEFAULTS = {
    "op_type_counts": {},
    "qdq_op_count": 0,
    "quark_custom_op_count": 0,
    "quark_opset_domains": (),
    "quantization_signal": "missing",
    "node_patterns": (),
    "node_patterns_count": 0,
    "node_patterns_mixed_op": 0,
    "initializer_patterns": (),
    "initializer_patterns_count": 0,
    "initializer_patterns_mixed_dtype": 0,
}
METADATA_DEFAULTS = {"mismatches": (), "mismatch_count": 0, "quark_injected_domains": (), "stripped_domains": ()}


def _model_file(given: AnyPath) -> Path:
    if Path(spelled(given)).is_dir():
        raise UsageError(f"{spelled(given)} is a folder, not a model.")
    return one_step.existing(given)


def fuzzy(model_path: AnyPath) -> View:
    def run() -> StepResult:
        return run_step(StepName.FUZZY, Pair(_model_file(model_path)))

    return view_of(run, {"model_path": spelled(model_path), **FUZZY_DEFAULTS})


def metadata(source: AnyPath, quantized: AnyPath, extra_excluded_domains: Iterable[str] | None) -> View:
    def run() -> StepResult:
        settings = Settings(extra_excluded_domains=one_step.strings(extra_excluded_domains))
        source_path = _model_file(source)
        return run_step(StepName.METADATA, Pair(_model_file(quantized), source_path, settings))

    paths = {"source_model_path": spelled(source), "quantized_model_path": spelled(quantized)}
    return view_of(run, {**paths, **METADATA_DEFAULTS})


def md5(source: AnyPath, quantized: AnyPath, quant_config: GivenQuantConfig) -> View:
    return one_step.md5(source, quantized, quant_config, _model_file)


def get_fuzzy_node_op_summary(model_path: AnyPath) -> dict[str, Any]:
    """Step 4: what is in the graph, and did quantization run?"""
    return fuzzy(model_path).values


def check_auxiliary_files_copied(
    source_model_dir: AnyPath,
    quantized_model_dir: AnyPath,
    ignore: Iterable[str] | None = None,
    max_examples: int = 50,
    max_hash_bytes: int | None = None,
) -> dict[str, Any]:
    """Step 1: did the side files come along unchanged? Files above `max_hash_bytes` are compared by size only."""
    return one_step.auxiliary(source_model_dir, quantized_model_dir, ignore, max_examples, max_hash_bytes).values


def check_model_metadata_equal_except_quantization(
    source_model_path: AnyPath, quantized_model_path: AnyPath, extra_excluded_domains: Iterable[str] | None = None
) -> dict[str, Any]:
    """Step 3: are header and signature the same, apart from what quantization requires?"""
    return metadata(source_model_path, quantized_model_path, extra_excluded_domains).values


def check_non_quantized_initializers_md5_unchanged(
    source_model_path: AnyPath, output_model_path: AnyPath, quant_config: GivenQuantConfig
) -> dict[str, Any]:
    """Step 2: are the tensors that were to stay unquantized byte-identical?"""
    return md5(source_model_path, output_model_path, quant_config).values
