"""Rules, and the findings that they make."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from validator.report import json_v1_writer


class Severity(StrEnum):
    """From the most to the least serious."""

    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"

    @property
    def rank(self) -> int:
        """A sort key that puts errors first."""
        return list(Severity).index(self)


@dataclass(frozen=True)
class Finding:
    """One thing found. Subject and message quote the model, so they are untrusted text."""

    rule: str
    severity: Severity
    subject: str
    message: str
    hint: str
    also: tuple[str, ...] = ()
    """Further subjects of the same rule and severity, folded into this finding."""
    waived: bool = False
    """An error that the baseline has too, lowered to a warning by `--fail-on new`."""
    related: tuple[str, ...] = ()
    """All items of a list that the message shortens to "and 9 more". They do not count as findings."""
    formerly: str | None = field(default=None, compare=False)
    """The rule under which earlier releases reported this. A config that names that rule still reaches it."""

    @property
    def subjects(self) -> tuple[str, ...]:
        return (self.subject, *self.also)

    @property
    def count(self) -> int:
        return 1 + len(self.also)

    def to_dict(self) -> dict[str, Any]:
        return json_v1_writer.finding(self)


@dataclass(frozen=True)
class Rule:
    """A kind of finding. Its texts are its documentation: what breaks, why that matters, how to fix it."""

    id: str
    severity: Severity
    summary: str
    why: str
    fix: str

    def at(
        self,
        subject: str,
        message: str,
        hint: str | None = None,
        severity: Severity | None = None,
        *,
        related: Iterable[str] = (),
    ) -> Finding:
        """Make a finding, with the rule's own fix and severity unless others are given."""
        return Finding(self.id, severity or self.severity, subject, message, hint or self.fix, related=tuple(related))


def by_rule(findings: Iterable[Finding], severity: Severity) -> list[list[Finding]]:
    """Group the findings of one severity by rule, in order of first appearance. Waived ones stay apart."""
    groups: dict[tuple[str, bool], list[Finding]] = {}
    for finding in findings:
        if finding.severity is severity:
            groups.setdefault((finding.rule, finding.waived), []).append(finding)
    return list(groups.values())


def total(findings: Iterable[Finding]) -> int:
    """Count the subjects of these findings, the folded ones too."""
    return sum(finding.count for finding in findings)
