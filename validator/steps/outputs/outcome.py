"""What one comparison concludes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from validator.report import Finding, Severity


@dataclass(frozen=True)
class Outcome:
    findings: tuple[Finding, ...] = ()
    failing: frozenset[str] = frozenset()
    """The outputs that an error among the findings concerns."""

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> Outcome:
        """Gather findings whose subjects are outputs."""
        gathered = tuple(findings)
        return cls(gathered, frozenset(found.subject for found in gathered if found.severity is Severity.ERROR))

    def __add__(self, other: Outcome) -> Outcome:
        return Outcome(self.findings + other.findings, self.failing | other.failing)

    @property
    def first_error(self) -> Finding | None:
        return next((found for found in self.findings if found.severity is Severity.ERROR), None)

    def as_warnings(self) -> Outcome:
        return Outcome(tuple(map(_at_most_a_warning, self.findings)))


def _at_most_a_warning(finding: Finding) -> Finding:
    if finding.severity is Severity.ERROR:
        return replace(finding, severity=Severity.WARNING)
    return finding
