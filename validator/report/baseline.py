"""Sets a report beside one of the base branch: what moved, and which findings are new or mended."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from validator.report import Change, Comparison, Finding, ModelReport, Report, Severity, StepResult
from validator.report.untyped import counts, facts_of, number, records, text

# A finding is the same one while its rule and subject are; its message holds figures that move.
Key = tuple[str, str]


def against(report: Report, baseline: Report, fail_on: str | None = None) -> Report:
    """With `fail_on` "new", the errors that the baseline has too become warnings marked `waived`."""
    waive = fail_on == "new"
    known = [model for model in baseline.models if not model.is_placeholder]
    # Two lone models compare whatever their names, but a new model never inherits the faults of another.
    lone = known[0] if len(known) == len(report.models) == 1 and not waive else None
    models = (
        model if model.is_placeholder else _compare(model, _counterpart(model, known, report) or lone, waive)
        for model in report.models
    )
    return replace(report, models=tuple(models))


def _counterpart(model: ModelReport, known: list[ModelReport], report: Report) -> ModelReport | None:
    """The entry of the same path, else the only one that has it under a prefix: a checkout in another folder."""
    parts = PurePosixPath(model.quantized).parts
    ending = [old for old in known if PurePosixPath(old.quantized).parts[-len(parts) :] == parts]
    if same := [old for old in ending if len(PurePosixPath(old.quantized).parts) == len(parts)]:
        return next((old for old in same if old.source == model.source), same[0])
    # A model that is still at that longer path, or whose source lacks the prefix, is another model.
    moved = [
        old
        for old in ending
        if all(other.quantized != old.quantized for other in report.models)
        and old.source == (model.source and old.quantized.removesuffix(model.quantized) + model.source)
    ]
    return moved[0] if len(moved) == 1 else None


def _key(model: ModelReport, finding: Finding, subject: str) -> Key:
    return finding.rule, {model.quantized: "\0model", model.source: "\0source"}.get(subject, subject)


def _keys(model: ModelReport, *severities: Severity) -> set[Key]:
    return {
        _key(model, finding, subject)
        for finding in model.findings
        if _original(finding).severity in severities
        for subject in (finding.subject, *finding.also)
    }


def _original(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.ERROR, waived=False) if finding.waived else finding


def _part(finding: Finding, keep: Callable[[str], bool]) -> Iterator[Finding]:
    """The finding, less the subjects folded into it that `keep` refuses."""
    if subjects := [subject for subject in (finding.subject, *finding.also) if keep(subject)]:
        same = subjects[0] == finding.subject
        message = finding.message if same else f"the same kind of fault as at {finding.subject}: {finding.message}"
        yield replace(finding, subject=subjects[0], message=message, also=tuple(subjects[1:]))


def _split(model: ModelReport, finding: Finding, keys: set[Key]) -> tuple[list[Finding], list[Finding]]:
    """The part of a finding that is among `keys`, and the part that is not."""
    among = {subject for subject in (finding.subject, *finding.also) if _key(model, finding, subject) in keys}
    return list(_part(finding, among.__contains__)), list(_part(finding, lambda subject: subject not in among))


def _compare(model: ModelReport, old: ModelReport | None, waive: bool) -> ModelReport:
    steps = [replace(step, findings=tuple(map(_original, step.findings))) for step in model.steps]
    model = replace(model, steps=tuple(steps))
    faults = [finding for finding in model.findings if finding.severity is not Severity.NOTE]
    if old is None:
        return replace(model, baseline=Comparison(None, new=tuple(faults)))
    # A warning that has become an error is new.
    before = {Severity.ERROR: _keys(old, Severity.ERROR), Severity.WARNING: _keys(old, *Severity)}
    new = [part for finding in faults for part in _split(model, finding, before[finding.severity])[1]]
    comparison = Comparison(
        old.quantized,
        _changes(_figures(old), _figures(model)),
        _changes(_layers(old), _layers(model)),
        tuple(new),
        tuple(_mended(model, old)),
    )
    if waive:
        steps = [_waive(model, step, before[Severity.ERROR]) for step in steps]
    return replace(model, steps=tuple(steps), baseline=comparison)


def _mended(model: ModelReport, old: ModelReport) -> Iterator[Finding]:
    """What a step no longer finds. One that did not do all its work, or ignores the rule, shows nothing mended."""
    now = _keys(model, *Severity)
    for step in old.steps:
        current = model.step(step.step)
        if current is None or current.skipped or current.incomplete:
            continue
        ignored = counts(current.facts, "ignored_findings")
        for finding in step.findings:
            if finding.severity is not Severity.NOTE and finding.rule not in ignored:
                yield from _split(old, _original(finding), now)[1]


def _waive(model: ModelReport, step: StepResult, errors: set[Key]) -> StepResult:
    findings: list[Finding] = []
    for finding in step.findings:
        known, new = _split(model, finding, errors) if finding.severity is Severity.ERROR else ([], [finding])
        findings += new + [replace(part, severity=Severity.WARNING, waived=True) for part in known]
    return replace(step, findings=tuple(sorted(findings, key=lambda finding: list(Severity).index(finding.severity))))


def _figures(model: ModelReport) -> dict[str, float | None]:
    facts = facts_of(model, "weights")
    left = number(facts, "float_fraction")
    return {
        "quantized_bytes": number(facts, "quantized_bytes"),
        "quantized_fraction": None if left is None else round(1 - left, 6),
        "bits_per_weight": number(facts, "bits_per_weight"),
        "verified_fraction": number(facts, "verified_fraction"),
        "worst_sqnr_db": min((sqnr for sqnr in _layers(model).values() if sqnr is not None), default=None),
    }


def _layers(model: ModelReport) -> dict[str, float | None]:
    rows = records(facts_of(model, "weights"), "worst_layers")
    return {text(row, "pattern"): number(row, "sqnr_db") for row in rows}


def _changes(before: dict[str, float | None], after: dict[str, float | None]) -> tuple[Change, ...]:
    pairs = ((name, before.get(name), value) for name, value in after.items())
    return tuple(Change(name, old, new) for name, old, new in pairs if old is not None and new is not None)
