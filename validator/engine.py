"""Opens both sides of each pair and runs the steps on them. It knows no step or format by name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from validator import registry
from validator.formats import Check, Checks, Format
from validator.job import Job, Model, Progress, Shared, quiet
from validator.report import Finding, ModelReport, Report, Severity, StepResult
from validator.rules import reading, sources
from validator.rules.weights import SOURCE_ALREADY_QUANTIZED
from validator.settings import Pair
from validator.severities import settle
from validator.steps import Step
from validator.system.errors import Damage, ReadError
from validator.system.files import STREAMED, DataFile, size_of
from validator.system.garbage import free_closed_models


class Opened(NamedTuple):
    format: Format[Any]
    model: Model
    sizes: Mapping[Path, int]
    """The bytes in each of its files when it was opened."""


Side = Opened | ReadError
OnOpened = Callable[[Path, Collection[Path]], None]
"""Told the files of each model that could be opened."""


def check_pairs(
    pairs: Sequence[Pair],
    progress: Progress = quiet,
    only: Collection[str] | None = None,
    on_opened: OnOpened = lambda model, files: None,
) -> Report:
    """Check each pair with all steps, or `only` some. A source that several pairs share is opened once."""
    steps = [step for step in registry.STEPS if only is None or step.name in only]
    by_source: dict[tuple[Path | None, Path], dict[int, Pair]] = {}
    for index, pair in enumerate(pairs):
        by_source.setdefault((pair.source, pair.settings.workspace), {})[index] = pair

    reports: dict[int, ModelReport] = {}
    for (source_path, workspace), group in by_source.items():
        if reports:
            free_closed_models(survivors=True)
        reports.update(_check_group(source_path, workspace, group, steps, progress, on_opened))
    return Report(tuple(reports[index] for index in range(len(pairs))))


def _check_group(
    source_path: Path | None,
    workspace: Path,
    group: dict[int, Pair],
    steps: list[Step],
    progress: Progress,
    on_opened: OnOpened,
) -> dict[int, ModelReport]:
    if source_path is None:
        return _check_against(None, group, steps, progress, on_opened)
    with _opened(source_path, workspace, on_opened, as_source=True) as source:
        return _check_against(source, group, steps, progress, on_opened)


def _check_against(
    source: Side | None, group: dict[int, Pair], steps: list[Step], progress: Progress, on_opened: OnOpened
) -> dict[int, ModelReport]:
    reports: dict[int, ModelReport] = {}
    with Shared() as shared:
        for index, pair in group.items():
            if reports:
                free_closed_models()
            reports[index] = _check_pair(pair, source, steps, progress, shared, on_opened)
    return reports


def _check_pair(
    pair: Pair, source: Side | None, steps: list[Step], progress: Progress, shared: Shared, on_opened: OnOpened
) -> ModelReport:
    if pair.unavailable:
        results = [StepResult.blocked(step.name, pair.unavailable) for step in steps]
        return _report(pair, results, [sources.PATH_NOT_CHECKED.at(pair.quantized.as_posix(), pair.unavailable)])
    with _opened(pair.quantized, pair.settings.workspace, on_opened) as quantized:
        if isinstance(quantized, ReadError):
            results = [_without_model(step) for step in steps]
        else:
            readable_source = source if isinstance(source, Opened) else None
            results = _Run(pair, quantized, readable_source, progress, shared).results(steps)
        return _report(pair, results, list(_obstacles(pair, quantized, source)))


def _report(pair: Pair, results: list[StepResult], obstacles: list[Finding]) -> ModelReport:
    """Put what concerns the whole pair under the first step, and apply the user's severities."""
    first, *others = results
    first = replace(first, findings=(*pair.findings, *obstacles, *first.findings))
    excused = (
        replace(each, incomplete=False) if each.step in pair.optional_steps else each for each in (first, *others)
    )
    settled = tuple(settle(result, pair.settings) for result in excused)
    source_name = pair.source.as_posix() if pair.source else None
    return ModelReport(pair.quantized.as_posix(), source_name, settled)


@contextmanager
def _opened(path: Path, workspace: Path, on_opened: OnOpened, *, as_source: bool = False) -> Iterator[Side]:
    try:
        format = registry.format_of(path, workspace)
        open_model = format.open_source if as_source and format.open_source else format.open
        model = open_model(path, workspace)
    except ReadError as error:
        yield error
    else:
        with closing(model):
            sizes = _file_sizes(model)
            on_opened(path, sizes)
            if STREAMED:
                from validator.tensors.prefetch import keep_vectors

                keep_vectors(format.tensors(model))
            yield Opened(format, model, sizes)


def _file_sizes(model: Model) -> dict[Path, int]:
    sizes = {}
    for path in (model.path, *model.data_paths):
        with suppress(OSError, ValueError):
            if path.is_file():
                sizes[path] = size_of(path)
    return sizes


def _obstacles(pair: Pair, quantized: Side, source: Side | None) -> Iterator[Finding]:
    """Report what kept the two sides from being compared at all, or makes the comparison void."""
    yield from _read_failures(pair.quantized, quantized, "model")
    if pair.source is None or source is None:
        return
    yield from _read_failures(pair.source, source, "source")
    if isinstance(quantized, Opened) and isinstance(source, Opened) and _comparisons(quantized, source) is None:
        message = f"the model is {quantized.format.name}, but its source is {source.format.name}"
        yield reading.FORMAT_MISMATCH.at(pair.quantized.as_posix(), message)


def _read_failures(path: Path, side: Side, role: str) -> Iterator[Finding]:
    if isinstance(side, ReadError):
        yield _unreadable(path, side, role)
        return
    # A step may pass over a tensor that it cannot read, and a file that shrinks makes whole tensors unreadable.
    sizes_now = _file_sizes(side.model)
    for file, size in side.sizes.items():
        size_now = sizes_now.get(file, 0)
        if size_now < size:
            message = f"a file of the {role} shrank from {size:,} to {size_now:,} bytes while it was being read"
            yield reading.FILE_TRUNCATED.at(file.as_posix(), message, "Check again once nothing writes to it.")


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
        return StepResult(step.name)  # the obstacle will fail it
    return StepResult.blocked(step.name, "the model cannot be read")


def _comparisons(quantized: Opened, source: Opened) -> Checks[Any, Any] | None:
    """Find the checks that can read this source beside this model; None if no bridge joins their formats."""
    if source.format is quantized.format:
        return quantized.format.checks()
    bridge = registry.bridge_between(quantized.format, source.format)
    if bridge is None:
        return None
    return bridge.checks()


@dataclass(frozen=True)
class _Run:
    """The steps on one readable model."""

    pair: Pair
    quantized: Opened
    source: Opened | None
    progress: Progress
    shared: Shared

    @property
    def name(self) -> str:
        return self.pair.quantized.as_posix()

    def results(self, steps: list[Step]) -> list[StepResult]:
        has_nothing_to_prove = not (self.pair.claimed or self.quantized.model.is_quantized)
        results: list[StepResult] = []
        for step in self.in_working_order(steps):
            self.progress(f"{self.name}: {step.name}", 0.0)
            if has_nothing_to_prove and not step.covers_float_models:
                reason = "this is a float model, and nothing calls it quantized"
                results.append(StepResult.not_applicable(step.name, reason))
            else:
                result = self.result_of(step, tuple(results))
                results.append(self.qualified(step, result, has_failed=any(earlier.failed for earlier in results)))
        by_name = {result.step: result for result in results}
        return [by_name[step.name] for step in steps]

    def in_working_order(self, steps: list[Step]) -> list[Step]:
        """Put off the steps that the format can make cheaper with the results of later ones."""
        ordered = {step.name: step for step in steps}
        names = list(ordered)
        for name, later in self.quantized.format.runs_after.items() if self.source else ():
            if name in ordered and later in ordered:
                names.remove(name)
                names.insert(names.index(later) + 1, name)
        return [ordered[name] for name in names]

    def result_of(self, step: Step, earlier: tuple[StepResult, ...]) -> StepResult:
        if step.unless_requested and not step.is_requested(self.pair.settings):
            return StepResult.not_applicable(step.name, step.unless_requested)
        job: Job[Model, Model] = Job(
            self.pair, self.quantized.model, None, registry.data_paths_of, earlier, self.progress, self.shared
        )
        format = self.quantized.format
        comparisons = _comparisons(self.quantized, self.source) if self.source else None
        if self.source and comparisons and step.name in comparisons:
            check = partial(self.source.format.as_source, step.name, comparisons[step.name])
            return _run_check(step, check, replace(job, source=self.source.model))
        if step.name not in format.checks():
            return StepResult.not_applicable(step.name, f"it does not apply to {format.name} files")
        if not step.needs_source:
            return _run_check(step, format.checks()[step.name], job)
        if comparisons:
            return self.left_undone(step, f"it needs a source in {format.name} format")
        return self.without_source(step)

    def without_source(self, step: Step) -> StepResult:
        if self.source is not None:
            return StepResult.blocked(step.name, "the source is of another format")
        if self.pair.source is not None:
            return StepResult.blocked(step.name, "the source cannot be read")
        return self.left_undone(step, "there is no source")

    def left_undone(self, step: Step, reason: str) -> StepResult:
        if step.is_essential or step.is_requested(self.pair.settings):
            return StepResult.blocked(step.name, reason)
        return StepResult.not_applicable(step.name, reason)

    def qualified(self, step: Step, result: StepResult, *, has_failed: bool) -> StepResult:
        """Add what keeps a result from meaning what it seems to: no source, a useless one, or an untested bound."""
        bounds = step.bounds(self.pair.settings)
        if step.is_essential and self.pair.source is None:
            if has_failed and not self.quantized.model.is_quantized:
                return result  # a source would not help a model that was never quantized
            return _with_finding(result, self.source_not_found(bounds))
        if result.skipped and bounds:
            return replace(_with_finding(result, self.bound_not_tested(result, bounds)), incomplete=True)
        if step.is_essential and self.source and self.source.model.is_quantized:
            return self.against_quantized_source(result, self.source, bounds)
        return result

    def bound_not_tested(self, result: StepResult, bounds: list[str]) -> Finding:
        message = f"{' and '.join(bounds)} could not be tested: {result.reason}"
        severity = Severity.ERROR if result.incomplete else Severity.WARNING
        return sources.BOUND_NOT_TESTED.at(self.name, message, severity=severity)

    def source_not_found(self, bounds: list[str]) -> Finding:
        pair = self.pair
        message = f"weights not checked, as there is no source: {pair.reason or 'none was given'}"
        if bounds:
            message += f"; so {' and '.join(bounds)} cannot be met"
        severity = Severity.ERROR if bounds or pair.source_was_named else Severity.WARNING
        return sources.SOURCE_NOT_FOUND.at(self.name, message, pair.source_hint, severity)

    def against_quantized_source(self, result: StepResult, source: Opened, bounds: list[str]) -> StepResult:
        source_name = source.model.path.as_posix()
        if _same_contents(self.quantized, source):
            reason = "the source is this very model, or a copy of it"
            severity = Severity.ERROR if bounds else Severity.WARNING
            finding = sources.SOURCE_IS_THE_MODEL.at(source_name, f"weights not checked: {reason}", severity=severity)
            return replace(StepResult.blocked(result.step, reason), findings=(*result.findings, finding))
        if any(finding.rule == SOURCE_ALREADY_QUANTIZED.id for finding in result.findings):
            return result
        message = "the source holds quantized tensors itself, so those were not compared with float weights"
        return _with_finding(result, SOURCE_ALREADY_QUANTIZED.at(source_name, message))


def _with_finding(result: StepResult, finding: Finding) -> StepResult:
    return replace(result, findings=(*result.findings, finding))


def _same_contents(one: Opened, other: Opened) -> bool:
    """Tell whether two models are the same bytes. Files are read only if their sizes agree, and up to a difference."""
    if list(one.sizes.values()) != list(other.sizes.values()):
        return False
    files = zip(one.sizes, other.sizes, strict=True)
    try:
        return all(_same_file(*both) for both in files)
    except ReadError:
        return False


def _same_file(one: Path, other: Path) -> bool:
    from validator.steps.auxiliary.contents import same_bytes

    first, second = (DataFile(path, path.name, keep_open=False) for path in (one, other))
    return first.identity == second.identity or same_bytes(first, second)


def _run_check(step: Step, check: Check, job: Job[Model, Model]) -> StepResult:
    import numpy as np

    try:
        with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings on standard error
            return check(job)
    except ReadError as error:  # a file changed or failed under us
        finding = reading.BY_DAMAGE[error.damage].at(error.file or job.pair.quantized.as_posix(), error.message)
        return StepResult(step.name, (finding,), reason="a file could not be read", incomplete=True)
