"""Runs the steps on each pair, and applies skips, severities and folding to what they say."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from validator.formats import Model, open_model
from validator.job import Job, Progress, quiet
from validator.report import Finding, ModelReport, Report, Severity, StepResult
from validator.rules import reading
from validator.settings import Pair, Settings
from validator.steps import STEPS, Step
from validator.system.errors import Damage, ReadError
from validator.system.patterns import glob_matcher

# Findings of one rule past this many fold into the last, which keeps only their subjects.
MAX_FINDINGS_PER_RULE = 20


def check_pairs(pairs: Sequence[Pair], progress: Progress = quiet, only: Collection[str] | None = None) -> Report:
    """Check each pair with all steps, or `only` some. Pairs that share a source are checked together."""
    by_source: dict[tuple[Path | None, Path], list[int]] = {}
    for index, pair in enumerate(pairs):
        by_source.setdefault((pair.source, pair.settings.workspace), []).append(index)
    steps = [step for step in STEPS if only is None or step.name in only]
    reports: dict[int, ModelReport] = {}
    with _collecting_by_hand():
        for indexes in by_source.values():
            if reports:
                gc.collect(1)  # the source before
            reports.update(zip(indexes, _check_group([pairs[i] for i in indexes], steps, progress), strict=True))
    return Report(tuple(reports[index] for index in range(len(pairs))))


@contextmanager
def _collecting_by_hand() -> Iterator[None]:
    """A large graph is millions of objects in cycles. Scanning them while it is open doubles the run time."""
    automatic = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if automatic:
            gc.enable()


def _check_group(pairs: list[Pair], steps: list[Step], progress: Progress) -> Iterator[ModelReport]:
    path = pairs[0].source
    with _opened(path, pairs[0].settings.workspace) if path else nullcontext() as source:
        for index, pair in enumerate(pairs):
            if index:
                gc.collect(0)  # the model before
            yield _check_pair(pair, source, steps, progress)


def _check_pair(pair: Pair, source: Model | ReadError | None, steps: list[Step], progress: Progress) -> ModelReport:
    with _opened(pair.quantized, pair.settings.workspace) as quantized:
        results = tuple(settle(result, pair.settings) for result in _run(pair, quantized, source, steps, progress))
    return ModelReport(pair.quantized.as_posix(), pair.source.as_posix() if pair.source else None, results)


@contextmanager
def _opened(path: Path, workspace: Path) -> Iterator[Model | ReadError]:
    try:
        model = open_model(path, workspace)
    except ReadError as error:
        yield error
    else:
        with closing(model):
            yield model


def _unreadable(path: Path, error: ReadError, role: str) -> Finding:
    rule = reading.FILE_UNREADABLE if error.damage is Damage.DATA_MISSING else reading.BY_DAMAGE[error.damage]
    where = f"{error.file}: " if error.file not in ("", path.name) else ""
    return rule.at(path.as_posix(), f"the {role} cannot be read: {where}{error.message}")


def _run(
    pair: Pair, quantized: Model | ReadError, source: Model | ReadError | None, steps: list[Step], progress: Progress
) -> Iterator[StepResult]:
    unreadable: list[Finding] = []
    if isinstance(quantized, ReadError):
        unreadable.append(_unreadable(pair.quantized, quantized, "model"))
    if pair.source and isinstance(source, ReadError):
        unreadable.append(_unreadable(pair.source, source, "source"))
    usable = None if isinstance(source, ReadError) else source
    if usable and not isinstance(quantized, ReadError) and usable.format != quantized.format:
        message = f"the model is {quantized.format.upper()}, but its source is {usable.format.upper()}"
        unreadable.append(reading.FORMAT_MISMATCH.at(pair.quantized.as_posix(), message))
        usable = None

    earlier: tuple[StepResult, ...] = ()
    for step in steps:
        progress(f"{pair.quantized.as_posix()}: {step.name}", 0.0)
        if isinstance(quantized, ReadError):
            result = (
                StepResult(step.name) if step is STEPS[0] else StepResult.blocked(step.name, "the model cannot be read")
            )
        else:
            result = _run_step(step, Job(pair, quantized, usable, earlier, progress))
        if not earlier:  # `integrity`, unless a single step was asked for
            result = replace(result, findings=(*unreadable, *result.findings))
        earlier = (*earlier, result)
        yield result


def _run_step(step: Step, job: Job[Model]) -> StepResult:
    pair = job.pair
    if step is not STEPS[0] and not pair.claimed and not job.quantized.is_quantized:
        return StepResult.not_applicable(step.name, "this is a float model, and nothing calls it quantized")
    if step.name == "outputs" and not pair.settings.run.enabled:
        return StepResult.not_applicable(step.name, "running the models was not asked for (--run)")
    if step.needs_source and job.source is None:
        if pair.source is not None:
            return StepResult.blocked(step.name, "the source cannot be read")
        reason = f"there is no source: {pair.reason}" if pair.reason else "no source was given"
        # What the user asked for by name is left undone; the rest does not apply without a source.
        wanted = step.name == "outputs" or (step.name == "md5" and pair.settings.quant_config.has_rules)
        return (StepResult.blocked if wanted else StepResult.not_applicable)(step.name, reason)
    import numpy as np

    try:
        with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings on standard error
            return step.run(job)
    except ReadError as error:  # a file changed or failed under us
        finding = reading.BY_DAMAGE[error.damage].at(error.file or pair.quantized.as_posix(), error.message)
        return StepResult(step.name, (finding,), reason="a file could not be read", incomplete=True)


def settle(result: StepResult, settings: Settings) -> StepResult:
    """Apply the user's severities, put errors first, and fold long runs of one rule."""
    overrides = [(override, glob_matcher(override.subjects)) for override in reversed(settings.overrides)]
    kept: list[Finding] = []
    ignored: Counter[str] = Counter()
    for finding in result.findings:
        severity = next(
            (o.severity for o, fits in overrides if o.rule == finding.rule and fits(finding.subject)), finding.severity
        )
        if severity is None:
            ignored[finding.rule] += 1
        else:
            strict = settings.strict and severity is Severity.WARNING
            kept.append(replace(finding, severity=Severity.ERROR if strict else severity))
    kept.sort(key=lambda finding: list(Severity).index(finding.severity))
    facts = {**result.facts, "ignored_findings": dict(sorted(ignored.items()))} if ignored else result.facts
    return replace(result, findings=tuple(_fold(kept)), facts=facts)


def _fold(findings: list[Finding]) -> Iterator[Finding]:
    groups: dict[tuple[Severity, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.severity, finding.rule), []).append(finding)
    for group in groups.values():
        *shown, last = group[:MAX_FINDINGS_PER_RULE]
        yield from shown
        rest = (name for finding in group[MAX_FINDINGS_PER_RULE:] for name in (finding.subject, *finding.also))
        yield replace(last, also=(*last.also, *rest))
