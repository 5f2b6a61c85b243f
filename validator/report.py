"""What a check says: rules, findings, and results by step, model and run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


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

    @property
    def count(self) -> int:
        return 1 + len(self.also)


@dataclass(frozen=True)
class Rule:
    """A kind of finding. Its texts are its documentation: what breaks, why that matters, how to mend it."""

    id: str
    severity: Severity
    summary: str
    why: str
    fix: str

    def at(self, subject: str, message: str, hint: str | None = None, severity: Severity | None = None) -> Finding:
        return Finding(self.id, severity or self.severity, subject, message, hint or self.fix)


@dataclass(frozen=True)
class StepResult:
    """`skipped` says that the step judged nothing, `incomplete` that work which applies was left undone.

    Either comes with a `reason`. Facts are JSON values.
    """

    step: str
    findings: tuple[Finding, ...] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    reason: str | None = None
    skipped: bool = False
    incomplete: bool = False

    @classmethod
    def not_applicable(cls, step: str, reason: str) -> StepResult:
        return cls(step, reason=reason, skipped=True)

    @classmethod
    def blocked(cls, step: str, reason: str) -> StepResult:
        """The step applies but could not do its work, which makes the run `partial`."""
        return cls(step, reason=reason, skipped=True, incomplete=True)

    @property
    def ok(self) -> bool | None:
        if any(finding.severity is Severity.ERROR for finding in self.findings):
            return False
        return None if self.skipped else True

    @property
    def status(self) -> str:
        return {True: "ok", False: "fail", None: "skipped"}[self.ok]


@dataclass(frozen=True)
class ModelReport:
    quantized: str
    source: str | None
    steps: tuple[StepResult, ...]

    @property
    def ok(self) -> bool:
        return all(step.ok is not False for step in self.steps)

    @property
    def findings(self) -> Iterator[Finding]:
        return (finding for step in self.steps for finding in step.findings)

    def step(self, name: str) -> StepResult | None:
        return next((step for step in self.steps if step.step == name), None)


@dataclass(frozen=True)
class Report:
    models: tuple[ModelReport, ...]

    @property
    def ok(self) -> bool:
        return all(model.ok for model in self.models)

    @property
    def status(self) -> str:
        if not self.ok:
            return "failed"
        return "partial" if any(step.incomplete for model in self.models for step in model.steps) else "success"

    def count(self, severity: Severity) -> int:
        return sum(found.count for model in self.models for found in model.findings if found.severity is severity)
