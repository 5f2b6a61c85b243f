"""One step's result as the JSON object that AMD Quark's result validators print. Both of them share this.

These are views of the steps of `check`, and judge nothing themselves. Like Quark's, they report even a wrong call in
the object.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from validator.engine import check_pairs
from validator.plan.config.quant import load_quant_config
from validator.registry import data_paths_of
from validator.report import Finding, Severity, StepName, StepResult, strict_json
from validator.report.facts.auxiliary import AuxiliaryFacts
from validator.report.facts.md5 import Md5Facts
from validator.settings import Pair, QuantConfig, Settings
from validator.severities import settle
from validator.steps.auxiliary.inventory import Origin
from validator.steps.auxiliary.listing import overlap
from validator.steps.auxiliary.step import compare_folders
from validator.system.errors import UsageError
from validator.system.paths import typed_path

AnyPath = str | os.PathLike[str]
GivenQuantConfig = Mapping[str, Any] | AnyPath | None
Locate = Callable[[AnyPath], Path]
"""Turns what was typed into the path of a model, or raises UsageError."""


@dataclass(frozen=True)
class View:
    values: dict[str, Any]
    """`ok`, `errors`, `warnings`, and the step's own keys."""
    wrong_call: bool = False


def view_of(run: Callable[[], StepResult], defaults: Mapping[str, Any]) -> View:
    """Run a step. Scripts index the keys of `defaults`, so even one that was skipped or could not start has them."""
    try:
        result = run()
    except UsageError as error:
        return View(strict_json({"ok": False, "errors": [str(error)], "warnings": [], **defaults}), wrong_call=True)
    verdict = {
        "ok": result.ok is not False,
        "errors": _lines(result.findings, Severity.ERROR),
        "warnings": _lines(result.findings, Severity.WARNING),
    }
    if result.ok is None:
        verdict |= {"skipped": True, "reason": result.reason}
    return View(strict_json({**verdict, **defaults, **result.facts}))


def _lines(findings: Iterable[Finding], severity: Severity) -> list[str]:
    return [_line(finding) for finding in findings if finding.severity is severity]


def _line(finding: Finding) -> str:
    more = f" (and {len(finding.also)} more)" if finding.also else ""
    return f"{finding.rule}: {finding.subject}{more}: {finding.message}"


def spelled(path: AnyPath) -> str:
    return typed_path(path).as_posix()


def existing(given: AnyPath) -> Path:
    path = typed_path(given)
    if not os.fspath(given) or not os.path.lexists(path):
        raise UsageError(f"{path.as_posix() if os.fspath(given) else 'An empty path'} does not exist.")
    return path


def strings(given: Iterable[str] | None) -> tuple[str, ...]:
    """Take one string as a list of one, and not as its characters."""
    if isinstance(given, str):
        return (given,)
    return tuple(given or ())


def run_step(step: StepName, pair: Pair) -> StepResult:
    return check_pairs([pair], only=[step]).models[0].steps[0]


def auxiliary(
    source_model_dir: AnyPath,
    quantized_model_dir: AnyPath,
    ignore: Iterable[str] | None,
    max_examples: int,
    max_hash_bytes: int | None,
    origin: Origin = Origin.COPIED,
) -> View:
    def run() -> StepResult:
        source = _folder(source_model_dir)
        quantized = _folder(quantized_model_dir)
        if min(max_examples, max_hash_bytes or 0) < 0:
            raise UsageError("max_examples and max_hash_bytes cannot be negative.")
        if reason := overlap(source, quantized, named=True):
            return StepResult.not_applicable(StepName.AUXILIARY, reason)
        settings = Settings(ignore=strings(ignore), max_examples=max_examples, max_hash_bytes=max_hash_bytes)
        return settle(compare_folders(source, quantized, settings, data_paths_of, origin=origin), settings)

    folders = {"source_model_dir": spelled(source_model_dir), "quantized_model_dir": spelled(quantized_model_dir)}
    return view_of(run, {**AuxiliaryFacts(), **folders})


def _folder(given: AnyPath) -> Path:
    folder = typed_path(given)
    if not os.fspath(given) or not os.path.isdir(folder):
        raise UsageError(f"{os.fspath(given)!r} is not a folder.")
    return folder


def md5(source: AnyPath, quantized: AnyPath, quant_config: GivenQuantConfig, locate: Locate) -> View:
    def run() -> StepResult:
        config = QuantConfig() if quant_config is None else load_quant_config(quant_config)
        source_path = locate(source)
        return run_step(StepName.MD5, Pair(locate(quantized), source_path, Settings(quant_config=config)))

    return view_of(run, Md5Facts(max_samples=QuantConfig.max_samples))
