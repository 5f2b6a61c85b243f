"""Groups findings by cause, and work that was left undone by its reason."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from validator.render.view.layers import LayerNames
from validator.render.view.types import Cause, Occurrence, Sighting, Undone
from validator.report import Finding, ModelReport, Severity, StepName, StepResult, plural, total

# A cause with more findings than this shows its first, and a count.
MAX_UNFOLDED = 3
# Some rules name the tensor in their fix. Past this many fixes, the further findings make one cause.
MAX_CAUSES_PER_RULE = 3
OWN_FIXES = "Each has a fix of its own, which the JSON report gives."
NO_REASON = "no reason was given"


class Located(NamedTuple):
    """A finding, and the model that it is about."""

    finding: Finding
    model: ModelReport
    names: LayerNames


def tally(findings: Iterable[Finding]) -> str:
    """`2 errors, 1 warning`; notes do not count."""
    found = list(findings)
    counts = []
    for severity in (Severity.ERROR, Severity.WARNING):
        if count := total(finding for finding in found if finding.severity is severity):
            counts.append(plural(count, severity.value))
    return ", ".join(counts)


def causes_of(located: Iterable[Located]) -> tuple[Cause, ...]:
    """Group findings by rule and fix, the most serious first."""
    by_rule: dict[tuple[Severity, str, bool], dict[str, list[Located]]] = {}
    for item in sorted(located, key=lambda item: item.finding.severity.rank):
        finding = item.finding
        by_fix = by_rule.setdefault((finding.severity, finding.rule, finding.waived), {})
        fix = finding.hint
        if fix not in by_fix and len(by_fix) >= MAX_CAUSES_PER_RULE:
            fix = OWN_FIXES
        by_fix.setdefault(fix, []).append(item)
    return tuple(_cause(group) for by_fix in by_rule.values() for group in by_fix.values())


def _cause(group: list[Located]) -> Cause:
    first = group[0].finding
    every = tuple(map(_occurrence, group))
    by_model: dict[str, list[Occurrence]] = {}
    for occurrence, item in zip(every, group, strict=True):
        by_model.setdefault("" if item.model.is_placeholder else item.model.quantized, []).append(occurrence)
    alike: dict[tuple[Occurrence, ...], list[str]] = {}
    for path, occurrences in by_model.items():
        shown = tuple(_in_model(each, path) for each in _fold(occurrences))
        alike.setdefault(shown, []).extend(filter(None, [path]))
    return Cause(
        rule=first.rule,
        severity=first.severity,
        waived=first.waived,
        fix=first.hint if all(item.finding.hint == first.hint for item in group) else OWN_FIXES,
        sightings=tuple(Sighting(tuple(paths), shown) for shown, paths in alike.items()),
        every=every,
    )


def _in_model(occurrence: Occurrence, path: str) -> Occurrence:
    is_whole_model = occurrence.place == path and not occurrence.others
    return occurrence._replace(place="", subject="") if is_whole_model else occurrence


def _occurrence(item: Located) -> Occurrence:
    finding, _, names = item
    return Occurrence(
        place=names.place(finding.subject),
        subject=finding.subject,
        message=names.reword(finding.message),
        others=tuple(map(names.place, finding.also)),
        tensor=names.index_of(finding.subject),
    )


def _fold(occurrences: Sequence[Occurrence]) -> tuple[Occurrence, ...]:
    places = [place for occurrence in occurrences for place in (occurrence.place, *occurrence.others)]
    if len(places) <= MAX_UNFOLDED:
        return tuple(occurrences)
    return (occurrences[0]._replace(others=tuple(places[1:])),)


def undone_work(models: Iterable[ModelReport]) -> tuple[Undone, ...]:
    """List what was left undone in the models that did not fail. One that failed is to be checked again anyway."""
    steps: dict[str, dict[str, None]] = {}
    paths: dict[str, dict[str, None]] = {}
    for model in models:
        for step in _undone_steps(model):
            reason = step.reason or NO_REASON
            steps.setdefault(reason, {})[step.step] = None
            paths.setdefault(reason, {})[model.quantized] = None
    return tuple(Undone(reason, tuple(steps[reason]), tuple(paths[reason])) for reason in steps)


def _undone_steps(model: ModelReport) -> list[StepResult]:
    if not model.ok:
        return []
    undone = [step for step in model.steps if step.incomplete]
    weights = model.step(StepName.WEIGHTS)
    if weights is None or not model.weights_not_checked:
        return undone
    if tally(weights.findings):  # a warning gives that reason already
        return [step for step in undone if step.reason != weights.reason]
    return [*undone, weights]
