"""Sets a report beside one of the base branch: what moved, and which findings are new or fixed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import PurePosixPath
from typing import NamedTuple, TypeGuard

from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.record import Facts
from validator.report.facts.weights import WeightsFacts
from validator.report.findings import Finding, Rule, Severity
from validator.report.names import StepName
from validator.report.types import Change, Comparison, ModelReport, Report, StepResult
from validator.rules import reading
from validator.saved.identity import Identities, Identity
from validator.saved.regression import Settle, with_regression, without_regression

# How many folders deep the base branch's checkout may lie.
MAX_PREFIX_DEPTH = 32
_READING_RULES = frozenset(rule.id for rule in vars(reading).values() if isinstance(rule, Rule))

_Pair = tuple[str, str | None]


class _Split(NamedTuple):
    """The subjects of one finding that are in a set, and those that are not. Each side is one finding or none."""

    known: list[Finding]
    unknown: list[Finding]


def against(
    report: Report, baseline: Report, fail_on: str | None = None, settle: Sequence[Settle] | None = None
) -> Report:
    """Compare each model with its entry in the baseline. With `fail_on` "new", old errors become warnings.

    `settle` applies each model's own severities to what the comparison itself finds.
    """
    waive = fail_on == "new"
    old_models = [model for model in baseline.models if not model.is_placeholder]
    counterparts = _Counterparts(old_models, report.models)
    # Two lone models compare whatever their names, but a new model never inherits the faults of another.
    both_alone = len(old_models) == len(report.models) == 1
    fallback = old_models[0] if both_alone and not waive else None

    def compared(index: int, model: ModelReport) -> ModelReport:
        if model.is_placeholder:
            return model
        old = counterparts.of(model) or fallback
        model = _compare(without_regression(model), old and without_regression(old), waive=waive)
        return with_regression(model, old, settle[index] if settle else None) if old else model

    return replace(report, models=tuple(starmap(compared, enumerate(report.models))))


class _Counterparts:
    """Finds a model's entry in the baseline in constant time."""

    def __init__(self, old_models: Sequence[ModelReport], current: Sequence[ModelReport]) -> None:
        self._by_path: dict[str, dict[str | None, ModelReport]] = {}
        self._without_prefix: dict[_Pair, list[ModelReport]] = {}
        current_paths = {model.quantized for model in current}
        for old in old_models:
            self._by_path.setdefault(_normal(old.quantized), {}).setdefault(old.source, old)
            if old.quantized not in current_paths:  # else it is another model, which is still there
                for pair in _pairs_without_prefix(old):
                    self._without_prefix.setdefault(pair, []).append(old)

    def of(self, model: ModelReport) -> ModelReport | None:
        """The entry of the same path, else the only one that has it under a prefix: a checkout in another folder."""
        path = _normal(model.quantized)
        if by_source := self._by_path.get(path):
            return by_source.get(model.source) or next(iter(by_source.values()))
        moved = self._without_prefix.get((path, model.source), [])
        return moved[0] if len(moved) == 1 else None


def _normal(path: str) -> str:
    return PurePosixPath(path).as_posix()


def _pairs_without_prefix(model: ModelReport) -> Iterator[_Pair]:
    """Take one leading folder after another off the model's path and its source's, while they share it."""
    prefix = ""
    for folder in model.quantized.split("/", MAX_PREFIX_DEPTH)[:-1]:
        prefix += f"{folder}/"
        path = _normal(model.quantized.removeprefix(prefix))
        if model.source is None:
            yield path, None
        elif model.source.startswith(prefix):
            yield path, model.source.removeprefix(prefix)


def _compare(model: ModelReport, old: ModelReport | None, *, waive: bool) -> ModelReport:
    steps = tuple(replace(step, findings=tuple(map(_unwaived, step.findings))) for step in model.steps)
    model = replace(model, steps=steps)
    faults = [finding for finding in model.findings if finding.severity is not Severity.NOTE]
    if old is None:
        return replace(model, baseline=Comparison(None, new=tuple(faults)))

    before = _Before(old, model)
    comparison = Comparison(
        model=old.quantized,
        figures=_changes(_figures(old), _figures(model)),
        layers=_changes(_layers(old), _layers(model)),
        new=tuple(new for fault in faults for new in before.split(fault).unknown),
        fixed=tuple(_fixed(model, old)),
    )
    if waive:
        steps = tuple(_waive(model, step, before) for step in steps)
    return replace(model, steps=steps, baseline=comparison)


class _Before:
    """The faults that the baseline has."""

    def __init__(self, old: ModelReport, model: ModelReport) -> None:
        self._identities = Identities(model, old)
        old_identities = Identities(old, model)
        self._errors: set[Identity] = set()
        self._all: set[Identity] = set()
        for finding in old.findings:
            for subject in finding.subjects:
                identities = old_identities.of(finding, subject, finding.rule)
                self._all |= identities
                if _unwaived(finding).severity is Severity.ERROR:
                    self._errors |= identities

    def split(self, finding: Finding) -> _Split:
        """A warning that has become an error is new."""
        known = self._errors if finding.severity is Severity.ERROR else self._all
        rules = list(filter(None, (finding.rule, finding.formerly)))
        return _split(finding, lambda at: any(self._identities.of(finding, at, rule) <= known for rule in rules))


def _unwaived(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.ERROR, waived=False) if finding.waived else finding


def _split(finding: Finding, is_known: Callable[[str], bool]) -> _Split:
    known: list[str] = []
    unknown: list[str] = []
    for subject in finding.subjects:
        side = known if is_known(subject) else unknown
        side.append(subject)
    return _Split(_narrowed(finding, known), _narrowed(finding, unknown))


def _narrowed(finding: Finding, subjects: list[str]) -> list[Finding]:
    """The finding with only these of its subjects."""
    if not subjects:
        return []
    first, *others = subjects
    message = finding.message
    if first != finding.subject:
        message = f"the same kind of fault as at {finding.subject}: {message}"
    return [replace(finding, subject=first, message=message, also=tuple(others))]


def _fixed(model: ModelReport, old: ModelReport) -> Iterator[Finding]:
    """List what a step no longer finds. One that left work undone, or ignores the rule, shows nothing fixed."""
    now, then = Identities(model, old), Identities(old, model)
    still_found = {
        now.place(rule, subject)
        for finding in model.findings
        for rule in filter(None, (finding.rule, finding.formerly))
        for subject in finding.subjects
    }

    def gone(finding: Finding) -> list[Finding]:
        return _split(finding, lambda subject: then.place(finding.rule, subject) in still_found).unknown

    for old_step in old.steps:
        step = model.step(old_step.step)
        if step is None or step.skipped or step.incomplete:
            continue
        ignored = (step.facts_as(Facts) or Facts()).ignored_findings or {}
        for finding in old_step.findings:
            if finding.severity is not Severity.NOTE and finding.rule not in ignored:
                yield from gone(_unwaived(finding))


def _waive(model: ModelReport, step: StepResult, before: _Before) -> StepResult:
    findings: list[Finding] = []
    for finding in step.findings:
        if finding.severity is Severity.ERROR and not _hides_contents(model, step, finding):
            split = before.split(finding)
            findings += split.unknown
            findings += [replace(known, severity=Severity.WARNING, waived=True) for known in split.known]
        else:
            findings.append(finding)
    return replace(step, findings=tuple(sorted(findings, key=lambda finding: finding.severity.rank)))


def _hides_contents(model: ModelReport, step: StepResult, error: Finding) -> bool:
    """The error says that a file cannot be read, so nobody knows whether what it holds is what the baseline saw."""
    if error.rule in _READING_RULES:
        return True
    weights = model.step(StepName.WEIGHTS)
    comparison_failed = model.source is not None and weights is not None and weights.skipped and weights.incomplete
    return comparison_failed and step.step == StepName.INTEGRITY


def _figures(model: ModelReport) -> dict[str, float | None]:
    weights = model.facts(WeightsFacts) or WeightsFacts()
    outputs = model.facts(OutputsFacts) or OutputsFacts()
    return {
        "quantized_bytes": weights.quantized_bytes or None,
        "quantized_fraction": None if weights.float_fraction is None else round(1 - weights.float_fraction, 6),
        "bits_per_weight": weights.bits_per_weight,
        "verified_fraction": weights.verified_fraction,
        "sqnr_db": weights.sqnr_db,
        "worst_sqnr_db": min((sqnr for sqnr in _layers(model).values() if sqnr is not None), default=None),
        "cosine": outputs.cosine,
        "kl_divergence": outputs.kl_divergence,
    }


def _layers(model: ModelReport) -> dict[str, float | None]:
    weights = model.facts(WeightsFacts) or WeightsFacts()
    return {layer.pattern: layer.sqnr_db for layer in weights.worst_layers}


def _changes(before: dict[str, float | None], after: dict[str, float | None]) -> tuple[Change, ...]:
    changes = []
    for name, new in after.items():
        old = before.get(name)
        if _is_finite(old) and _is_finite(new):
            changes.append(Change(name, old, new))
    return tuple(changes)


def _is_finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)
