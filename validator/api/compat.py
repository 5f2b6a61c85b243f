"""One step at a time, under the names, arguments and keys of AMD Quark's result validator.

These are views of the steps of `check`, and judge nothing themselves. Like Quark's, the four functions report even a
wrong call in what they return.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from validator.engine import check_pairs
from validator.plan.config.quant import load_quant_config
from validator.registry import data_paths_of
from validator.report import Finding, Severity, StepResult, strict_json
from validator.settings import Pair, Settings
from validator.severities import settle
from validator.steps.auxiliary.listing import overlap
from validator.steps.auxiliary.step import compare_folders
from validator.system.errors import UsageError
from validator.system.paths import typed_path

AnyPath = str | os.PathLike[str]


def _blank(counts: str, lists: str, **others: Any) -> dict[str, Any]:
    return {**dict.fromkeys(counts.split(), 0), **dict.fromkeys(lists.split(), ()), **others}


# Scripts index these keys, so a step that was skipped or could not start still has them all.
BLANK_FACTS = {
    "fuzzy": _blank(
        "qdq_op_count quark_custom_op_count node_patterns_count initializer_patterns_count",
        "quark_opset_domains node_patterns node_patterns_mixed_op initializer_patterns "
        "initializer_patterns_mixed_dtype",
        op_type_counts={},
        quantization_signal="missing",
    ),
    "auxiliary": _blank(
        "source_auxiliary_file_count output_auxiliary_file_count missing_file_count mismatched_file_count "
        "extra_file_count",
        "ignored_patterns source_auxiliary_dirs missing_dirs missing_files mismatched_files extra_files "
        "hash_skipped_files",
    ),
    "metadata": _blank("mismatch_count", "mismatches quark_injected_domains stripped_domains"),
    "md5": _blank(
        "candidate_count checked_count",
        "exclude_patterns matched_samples mismatches external_data_missing",
        sampled=False,
        max_samples=Settings.quant_config.max_samples,
        random_seed=None,
    ),
}


class View(NamedTuple):
    values: dict[str, Any]
    wrong_call: bool = False


def _view(step: str, run: Callable[[], StepResult], **paths: AnyPath) -> View:
    known = {key: typed_path(path).as_posix() for key, path in paths.items()} | BLANK_FACTS[step]
    try:
        result = run()
    except UsageError as error:
        return View(strict_json({"ok": False, "errors": [str(error)], "warnings": [], **known}), wrong_call=True)
    values = {
        "ok": result.ok is not False,
        "errors": [_line(found) for found in result.findings if found.severity is Severity.ERROR],
        "warnings": [_line(found) for found in result.findings if found.severity is Severity.WARNING],
        **({"skipped": True, "reason": result.reason} if result.ok is None else {}),
    }
    return View(strict_json({**values, **known, **result.facts}))


def _line(finding: Finding) -> str:
    more = f" (and {len(finding.also)} more)" if finding.also else ""
    return f"{finding.rule}: {finding.subject}{more}: {finding.message}"


def _one_step(step: str, quantized: AnyPath, source: AnyPath | None, settings: Settings) -> StepResult:
    for path in (typed_path(given) for given in (source, quantized) if given is not None):
        if os.path.isdir(path) or not os.path.lexists(path):
            raise UsageError(f"{path.as_posix()} {'is a folder, not a model' if path.is_dir() else 'does not exist'}.")
    pair = Pair(typed_path(quantized), None if source is None else typed_path(source), settings)
    return check_pairs([pair], only=[step]).models[0].steps[0]


def _strings(given: Iterable[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def fuzzy(model_path: AnyPath) -> View:
    return _view("fuzzy", lambda: _one_step("fuzzy", model_path, None, Settings()), model_path=model_path)


def auxiliary(
    source_model_dir: AnyPath,
    quantized_model_dir: AnyPath,
    ignore: Iterable[str] | None,
    max_examples: int,
    max_hash_bytes: int | None,
) -> View:
    def run() -> StepResult:
        source, quantized = typed_path(source_model_dir), typed_path(quantized_model_dir)
        for given, folder in ((source_model_dir, source), (quantized_model_dir, quantized)):
            if not os.fspath(given) or not os.path.isdir(folder):
                raise UsageError(f"{os.fspath(given)!r} is not a folder.")
        if min(max_examples, max_hash_bytes or 0) < 0:
            raise UsageError("max_examples and max_hash_bytes cannot be negative.")
        if reason := overlap(source, quantized, named=True):
            return StepResult.not_applicable("auxiliary", reason)
        settings = Settings(ignore=_strings(ignore), max_examples=max_examples, max_hash_bytes=max_hash_bytes)
        return settle(compare_folders(source, quantized, settings, data_paths_of), settings)

    return _view("auxiliary", run, source_model_dir=source_model_dir, quantized_model_dir=quantized_model_dir)


def metadata(source: AnyPath, quantized: AnyPath, extra_excluded_domains: Iterable[str] | None) -> View:
    def run() -> StepResult:
        settings = Settings(extra_excluded_domains=_strings(extra_excluded_domains))
        return _one_step("metadata", quantized, source, settings)

    return _view("metadata", run, source_model_path=source, quantized_model_path=quantized)


def md5(source: AnyPath, quantized: AnyPath, quant_config: Mapping[str, Any] | AnyPath | None) -> View:
    def run() -> StepResult:
        config = load_quant_config({} if quant_config is None else quant_config, Path())
        return _one_step("md5", quantized, source, Settings(quant_config=config))

    return _view("md5", run)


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
    return auxiliary(source_model_dir, quantized_model_dir, ignore, max_examples, max_hash_bytes).values


def check_model_metadata_equal_except_quantization(
    source_model_path: AnyPath, quantized_model_path: AnyPath, extra_excluded_domains: Iterable[str] | None = None
) -> dict[str, Any]:
    """Step 3: are header and signature the same, apart from what quantization requires?"""
    return metadata(source_model_path, quantized_model_path, extra_excluded_domains).values


def check_non_quantized_initializers_md5_unchanged(
    source_model_path: AnyPath, output_model_path: AnyPath, quant_config: Mapping[str, Any] | AnyPath | None
) -> dict[str, Any]:
    """Step 2: are the tensors that were to stay unquantized byte-identical?"""
    return md5(source_model_path, output_model_path, quant_config).values
