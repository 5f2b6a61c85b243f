"""Opens both sides of each pair and runs the steps on them. It knows no step or format by name."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from validator import registry
from validator.formats import Checks, Format
from validator.job import Job, Model, Progress, quiet
from validator.report import Finding, ModelReport, Report, StepResult
from validator.rules import reading
from validator.settings import Pair
from validator.severities import settle
from validator.steps import Step
from validator.system.errors import Damage, ReadError


@dataclass(frozen=True)
class Opened:
    format: Format[Any]
    model: Model


def check_pairs(pairs: Sequence[Pair], progress: Progress = quiet, only: Collection[str] | None = None) -> Report:
    """Check each pair with all steps, or `only` some. A source that several pairs share is opened once."""
    steps = [step for step in registry.STEPS if only is None or step.name in only]
    by_source: dict[tuple[Path | None, Path], dict[int, Pair]] = {}
    for index, pair in enumerate(pairs):
        by_source.setdefault((pair.source, pair.settings.workspace), {})[index] = pair

    reports: dict[int, ModelReport] = {}
    for (source_path, workspace), group in by_source.items():
        if reports:
            _free_closed_models(generation=1)
        reports.update(_check_group(source_path, workspace, group, steps, progress))
    return Report(tuple(reports[index] for index in range(len(pairs))))


def _free_closed_models(*, generation: int) -> None:
    """A graph is many objects in cycles. The command turns automatic collection off, so they are collected here."""
    if not gc.isenabled():
        gc.collect(generation)


def _check_group(
    source_path: Path | None, workspace: Path, group: dict[int, Pair], steps: list[Step], progress: Progress
) -> dict[int, ModelReport]:
    if source_path is None:
        return _check_against(None, group, steps, progress)
    with _opened(source_path, workspace) as source:
        return _check_against(source, group, steps, progress)


def _check_against(
    source: Opened | ReadError | None, group: dict[int, Pair], steps: list[Step], progress: Progress
) -> dict[int, ModelReport]:
    reports: dict[int, ModelReport] = {}
    for index, pair in group.items():
        if reports:
            _free_closed_models(generation=0)
        reports[index] = _check_pair(pair, source, steps, progress)
    return reports


def _check_pair(pair: Pair, source: Opened | ReadError | None, steps: list[Step], progress: Progress) -> ModelReport:
    with _opened(pair.quantized, pair.settings.workspace) as quantized:
        obstacles = tuple(_obstacles(pair, quantized, source))
        if isinstance(quantized, ReadError):
            results = [_without_model(step) for step in steps]
        else:
            readable_source = None if isinstance(source, ReadError) else source
            results = _run_steps(pair, quantized, readable_source, steps, progress)
    # The first step is `integrity`, unless a single step was asked for.
    results[0] = replace(results[0], findings=(*obstacles, *results[0].findings))
    source_name = pair.source.as_posix() if pair.source else None
    settled = tuple(settle(result, pair.settings) for result in results)
    return ModelReport(pair.quantized.as_posix(), source_name, settled)


@contextmanager
def _opened(path: Path, workspace: Path) -> Iterator[Opened | ReadError]:
    try:
        format = registry.format_of(path, workspace)
        model = format.open(path, workspace)
    except ReadError as error:
        yield error
    else:
        with closing(model):
            yield Opened(format, model)


def _obstacles(pair: Pair, quantized: Opened | ReadError, source: Opened | ReadError | None) -> Iterator[Finding]:
    """Report what keeps the two sides from being compared at all."""
    if isinstance(quantized, ReadError):
        yield _unreadable(pair.quantized, quantized, "model")
    if pair.source and isinstance(source, ReadError):
        yield _unreadable(pair.source, source, "source")
    if isinstance(quantized, Opened) and isinstance(source, Opened) and _comparisons(quantized, source) is None:
        message = f"the model is {quantized.format.name}, but its source is {source.format.name}"
        yield reading.FORMAT_MISMATCH.at(pair.quantized.as_posix(), message)


def _unreadable(path: Path, error: ReadError, role: str) -> Finding:
    rule = reading.BY_DAMAGE[error.damage]
    if error.damage is Damage.DATA_MISSING:
        rule = reading.FILE_UNREADABLE
    cause = error.message
    if error.file not in ("", path.name):
        cause = f"{error.file}: {cause}"
    return rule.at(path.as_posix(), f"the {role} cannot be read: {cause}")


def _without_model(step: Step) -> StepResult:
    if step is registry.STEPS[0]:
        return StepResult(step.name)
    return StepResult.blocked(step.name, "the model cannot be read")


def _comparisons(quantized: Opened, source: Opened) -> Checks[Any, Any] | None:
    """Find the checks that can read this source beside this model; None if no bridge joins their formats."""
    if source.format is quantized.format:
        return quantized.format.checks()
    bridge = registry.bridge_between(quantized.format, source.format)
    return bridge.checks() if bridge else None


def _run_steps(
    pair: Pair, quantized: Opened, source: Opened | None, steps: list[Step], progress: Progress
) -> list[StepResult]:
    comparisons = _comparisons(quantized, source) if source else None
    results: list[StepResult] = []
    for step in steps:
        progress(f"{pair.quantized.as_posix()}: {step.name}", 0.0)
        job: Job[Model, Model] = Job(pair, quantized.model, None, registry.data_paths_of, tuple(results), progress)
        if skipped := _not_wanted(step, pair, quantized.model):
            results.append(skipped)
        elif source and comparisons and step.name in comparisons:
            results.append(_run_check(step, comparisons, replace(job, source=source.model)))
        elif step.name not in quantized.format.checks():
            results.append(StepResult.not_applicable(step.name, f"it does not apply to {quantized.format.name} files"))
        elif not step.needs_source:
            results.append(_run_check(step, quantized.format.checks(), job))
        elif comparisons:
            results.append(_left_undone(step, pair, f"it needs a source in {quantized.format.name} format"))
        else:
            results.append(_without_source(step, pair))
    return results


def _not_wanted(step: Step, pair: Pair, model: Model) -> StepResult | None:
    if not (step.covers_float_models or pair.claimed or model.is_quantized):
        return StepResult.not_applicable(step.name, "this is a float model, and nothing calls it quantized")
    if step.unless_requested and not step.is_requested(pair.settings):
        return StepResult.not_applicable(step.name, step.unless_requested)
    return None


def _without_source(step: Step, pair: Pair) -> StepResult:
    if pair.source is not None:
        return StepResult.blocked(step.name, "the source cannot be read")
    if pair.reason:
        return _left_undone(step, pair, f"there is no source: {pair.reason}")
    return _left_undone(step, pair, "no source was given")


def _left_undone(step: Step, pair: Pair, reason: str) -> StepResult:
    if step.is_requested(pair.settings):
        return StepResult.blocked(step.name, reason)
    return StepResult.not_applicable(step.name, reason)


def _run_check(step: Step, checks: Checks[Any, Any], job: Job[Model, Model]) -> StepResult:
    import numpy as np

    try:
        with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings on standard error
            return checks[step.name](job)
    except ReadError as error:  # a file changed or failed under us
        finding = reading.BY_DAMAGE[error.damage].at(error.file or job.pair.quantized.as_posix(), error.message)
        return StepResult(step.name, (finding,), reason="a file could not be read", incomplete=True)
