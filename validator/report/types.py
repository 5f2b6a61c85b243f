"""What a check says: rules, findings, and results by step, model and run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, TypeVar

from validator.report.facts.by_step import read_facts
from validator.report.facts.record import Facts
from validator.report.names import MERGE_STEP

SCHEMA = 1
MAX_EVIDENCE = 20

StepFacts = TypeVar("StepFacts", bound=Facts)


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
    waived: bool = False
    """An error that the baseline has too, lowered to a warning by `--fail-on new`."""

    @property
    def count(self) -> int:
        return 1 + len(self.also)

    def to_dict(self) -> dict[str, Any]:
        return {
            "rule": self.rule,
            "severity": self.severity.value,
            "subject": self.subject,
            "message": self.message,
            "hint": self.hint,
            **_present(also=list(self.also), waived=self.waived),
        }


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

    Either comes with a `reason`.
    """

    step: str
    findings: tuple[Finding, ...] = ()
    facts: Mapping[str, Any] = field(default_factory=Facts)
    reason: str | None = None
    skipped: bool = False
    incomplete: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.facts, Facts):
            object.__setattr__(self, "facts", read_facts(self.step, self.facts))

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

    def facts_as(self, kind: type[StepFacts]) -> StepFacts | None:
        """The facts, if they are of this class. A step that did no work has none."""
        return self.facts if isinstance(self.facts, kind) else None

    @property
    def status(self) -> str:
        return {True: "ok", False: "fail", None: "skipped"}[self.ok]

    def to_dict(self) -> dict[str, Any]:
        return {
            "step": str(self.step),
            "status": self.status,
            "ok": self.ok,
            "reason": self.reason,
            **_present(incomplete=self.incomplete, skipped=self.skipped and self.ok is False),
            "findings": [finding.to_dict() for finding in self.findings],
            "facts": strict_json(self.facts),
        }


@dataclass(frozen=True)
class Change:
    name: str
    before: float
    after: float


@dataclass(frozen=True)
class Comparison:
    """A model beside its entry in a baseline report. `model` is that entry's path, None if there is none."""

    model: str | None
    figures: tuple[Change, ...] = ()
    layers: tuple[Change, ...] = ()
    """The SQNR, in dB, of the worst name patterns."""
    new: tuple[Finding, ...] = ()
    mended: tuple[Finding, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "figures": [dict(vars(change)) for change in self.figures],
            "layers": [dict(vars(change)) for change in self.layers],
            "new": [finding.to_dict() for finding in self.new],
            "mended": [finding.to_dict() for finding in self.mended],
        }


@dataclass(frozen=True)
class ModelReport:
    quantized: str
    source: str | None
    steps: tuple[StepResult, ...]
    baseline: Comparison | None = None

    @property
    def ok(self) -> bool:
        return all(step.ok is not False for step in self.steps)

    @property
    def findings(self) -> Iterator[Finding]:
        return (finding for step in self.steps for finding in step.findings)

    def step(self, name: str) -> StepResult | None:
        return next((step for step in self.steps if step.step == name), None)

    def facts(self, kind: type[StepFacts]) -> StepFacts | None:
        """The facts of the step that reports this class, if it did any work."""
        return next((step.facts for step in self.steps if isinstance(step.facts, kind)), None)

    @property
    def incomplete(self) -> bool:
        return any(step.incomplete for step in self.steps)

    @property
    def is_placeholder(self) -> bool:
        """This is no model, but the shards that a merged report lacks."""
        return self.step(MERGE_STEP) is not None

    def to_dict(self) -> dict[str, Any]:
        return {
            "quantized": self.quantized,
            "source": self.source,
            "ok": self.ok,
            "steps": [step.to_dict() for step in self.steps],
            **_present(baseline=self.baseline and self.baseline.to_dict()),
        }


@dataclass(frozen=True)
class Report:
    models: tuple[ModelReport, ...]
    shard: tuple[int, int] | None = None
    """This is part I of N, counted from 1."""

    @property
    def ok(self) -> bool:
        return all(model.ok for model in self.models)

    @property
    def status(self) -> str:
        if not self.ok:
            return "failed"
        return "partial" if any(model.incomplete for model in self.models) else "success"

    def count(self, severity: Severity) -> int:
        return sum(found.count for model in self.models for found in model.findings if found.severity is severity)

    @property
    def summary(self) -> str:
        """The verdict in a line. It quotes nothing from a model."""
        models = [model for model in self.models if not model.is_placeholder]
        failed = sum(not model.ok for model in models)
        if not models:
            text = "no models were checked"
        elif failed:
            text = f"{failed} of {len(models)} models failed"
        else:
            text = f"{len(models)} of {len(models)} models passed"
            if partial := sum(model.incomplete for model in models):
                text += f", {partial} only partly checked"
        if lost := sum(found.count for model in self.models if model.is_placeholder for found in model.findings):
            text = f"{plural(lost, 'shard')} missing; of the rest, {text}"
        return f"{text} (shard {self.shard[0]} of {self.shard[1]})" if self.shard else text

    def to_dict(self) -> dict[str, Any]:
        """The JSON report. `saved.load_report` reads it back whole."""
        return {
            "schema": SCHEMA,
            "ok": self.ok,
            "status": self.status,
            "summary": self.summary,
            "evidence": _first(self._evidence()),
            "next_actions": _first(self._next_actions()),
            **_present(shard=self.shard and {"index": self.shard[0], "count": self.shard[1]}),
            "models": [model.to_dict() for model in self.models],
        }

    def _of(self, severity: Severity) -> Iterator[tuple[ModelReport, list[Finding]]]:
        return ((model, group) for model in self.models for group in by_rule(model.findings, severity))

    def _undone(self) -> Iterator[tuple[ModelReport, StepResult]]:
        return ((model, step) for model in self.models for step in model.steps if step.incomplete)

    def _evidence(self) -> Iterator[str]:
        for severity in (Severity.ERROR, Severity.WARNING):
            for model, group in self._of(severity):
                first, others = group[0], total(group) - 1
                more = f" (and {others} more)" if others else ""
                yield f"{model.quantized}: {severity} {first.rule} at {first.subject}{more}: {first.message}"
        for model, step in self._undone():
            yield f"{model.quantized}: {step.step} is incomplete: {step.reason}"
        for model in self.models:
            if model.ok:
                yield f"{model.quantized}: passed {', '.join(step.step for step in model.steps if step.ok)}"

    def _next_actions(self) -> Iterator[str]:
        for severity in (Severity.ERROR, Severity.WARNING):
            yield from (group[0].hint for _, group in self._of(severity))
        for model, step in self._undone():
            if model.ok:
                yield f"Check again once this no longer holds: {step.reason}."


def by_rule(findings: Iterable[Finding], severity: Severity) -> list[list[Finding]]:
    """The findings of one severity, a list for each rule, in order of first appearance."""
    groups: dict[tuple[str, bool], list[Finding]] = {}
    for finding in findings:
        if finding.severity is severity:
            groups.setdefault((finding.rule, finding.waived), []).append(finding)
    return list(groups.values())


def total(findings: Iterable[Finding]) -> int:
    return sum(finding.count for finding in findings)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def strict_json(value: Any) -> Any:
    """The value in JSON's own types. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return strict_json(value.tolist()) if hasattr(value, "tolist") else value  # numpy's scalars and arrays


def _present(**optional: Any) -> dict[str, Any]:
    return {key: value for key, value in optional.items() if value}


def _first(lines: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(lines))
    rest = len(distinct) - MAX_EVIDENCE
    return distinct[:MAX_EVIDENCE] + ([f"... and {rest} more"] if rest > 0 else [])
