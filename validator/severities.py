"""Applies the user's severities to what a step found, and folds long runs of one rule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from validator.report import Finding, Severity, StepResult
from validator.report.facts.record import Facts
from validator.settings import Settings
from validator.system.patterns import glob_matcher

# Findings of one rule past this many fold into the last, which keeps only their subjects.
MAX_FINDINGS_PER_RULE = 20


def settle(result: StepResult, settings: Settings) -> StepResult:
    """Apply overrides and `strict`, put errors first, and count the findings that were turned off."""
    severity_of = _severity_rule(settings)
    kept: list[Finding] = []
    ignored: Counter[str] = Counter()
    for finding in result.findings:
        severity = severity_of(finding)
        if severity is None:
            ignored[finding.rule] += 1
        elif settings.strict and severity is Severity.WARNING:
            kept.append(replace(finding, severity=Severity.ERROR))
        else:
            kept.append(replace(finding, severity=severity))
    kept.sort(key=lambda finding: list(Severity).index(finding.severity))
    settled = replace(result, findings=tuple(_fold(kept)))
    if ignored:
        return replace(
            settled, facts=replace(result.facts_as(Facts) or Facts(), ignored_findings=dict(sorted(ignored.items())))
        )
    return settled


def _severity_rule(settings: Settings) -> Callable[[Finding], Severity | None]:
    last_first = [(override, glob_matcher(override.subjects)) for override in reversed(settings.overrides)]

    def severity_of(finding: Finding) -> Severity | None:
        for override, covers in last_first:
            if override.rule in (finding.rule, finding.formerly) and covers(finding.subject):
                return override.severity
        return finding.severity

    return severity_of


def _fold(findings: list[Finding]) -> Iterator[Finding]:
    groups: dict[tuple[Severity, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.severity, finding.rule), []).append(finding)
    for group in groups.values():
        *shown, last = group[:MAX_FINDINGS_PER_RULE]
        yield from shown
        folded = (name for finding in group[MAX_FINDINGS_PER_RULE:] for name in (finding.subject, *finding.also))
        yield replace(last, also=(*last.also, *folded))
