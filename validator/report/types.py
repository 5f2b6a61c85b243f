"""The results of a check, by step, model and run. Every verdict is derived from the findings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from validator.report import json_v1_writer, summary
from validator.report.facts.by_step import read_facts
from validator.report.facts.record import Facts, Record, record
from validator.report.findings import Finding, Severity, total
from validator.report.names import MERGE_STEP, StepName

StepFacts = TypeVar("StepFacts", bound=Facts)


@dataclass(frozen=True)
class StepResult:
    step: str
    findings: tuple[Finding, ...] = ()
    facts: Mapping[str, Any] = field(default_factory=Facts)
    reason: str | None = None
    """Why the step was skipped or is incomplete."""
    skipped: bool = False
    """The step judged nothing."""
    incomplete: bool = False
    """Work that applies was left undone, which makes the run `partial`."""

    def __post_init__(self) -> None:
        if not isinstance(self.facts, Facts):
            object.__setattr__(self, "facts", read_facts(self.step, self.facts))

    @classmethod
    def not_applicable(cls, step: str, reason: str) -> StepResult:
        return cls(step, reason=reason, skipped=True)

    @classmethod
    def blocked(cls, step: str, reason: str) -> StepResult:
        """The step applies but could not do its work."""
        return cls(step, reason=reason, skipped=True, incomplete=True)

    @property
    def failed(self) -> bool:
        return any(finding.severity is Severity.ERROR for finding in self.findings)

    @property
    def ok(self) -> bool | None:
        """None if the step was skipped."""
        if self.failed:
            return False
        return None if self.skipped else True

    @property
    def status(self) -> str:
        return {True: "ok", False: "fail", None: "skipped"}[self.ok]

    def facts_as(self, kind: type[StepFacts]) -> StepFacts | None:
        """The facts, if they are of this class. A step that did no work has none."""
        return self.facts if isinstance(self.facts, kind) else None

    def to_dict(self) -> dict[str, Any]:
        return json_v1_writer.step(self)


@dataclass(frozen=True)
class Change:
    name: str
    before: float
    after: float


@dataclass(frozen=True)
class Comparison:
    """A model beside its entry in a baseline report."""

    model: str | None
    """That entry's path; None if the baseline has none."""
    figures: tuple[Change, ...] = ()
    layers: tuple[Change, ...] = ()
    """The SQNR, in dB, of the worst name patterns."""
    new: tuple[Finding, ...] = ()
    fixed: tuple[Finding, ...] = ()


@record
class Origin(Record):
    """Where the two sides of a pair came from, where their paths do not tell."""

    source_found: str | None = None
    """How the source was found, to follow "The source was found": `by its content: ...`."""
    quantized_commit: str | None = None
    """The Hub commit that an `hf://` model was read at."""
    source_commit: str | None = None


class FileIdentity(NamedTuple):
    name: str
    """From the model's folder."""
    size: int
    fingerprint: str
    """A digest of samples of the file, or the start of the one that the Hub lists."""


@dataclass(frozen=True)
class Provenance:
    """What a verdict rests on. None of it depends on where the files lie, or on the time."""

    version: str
    settings: Mapping[str, Any]
    """Those that differ from that version's defaults."""
    quantized_files: tuple[FileIdentity, ...] = ()
    source_files: tuple[FileIdentity, ...] = ()
    contents: str | None = None
    """In a part of a split run, a digest of every byte: the other parts may have judged any of them."""


@dataclass(frozen=True)
class ModelReport:
    quantized: str
    source: str | None
    steps: tuple[StepResult, ...]
    baseline: Comparison | None = None
    origin: Origin = field(default_factory=Origin)
    provenance: Provenance | None = None
    """None in a report of version 0.2.0 or earlier."""

    @property
    def ok(self) -> bool:
        return not any(step.failed for step in self.steps)

    @property
    def incomplete(self) -> bool:
        return any(step.incomplete for step in self.steps)

    @property
    def findings(self) -> Iterator[Finding]:
        return (finding for step in self.steps for finding in step.findings)

    def step(self, name: str) -> StepResult | None:
        return next((step for step in self.steps if step.step == name), None)

    def facts(self, kind: type[StepFacts]) -> StepFacts | None:
        """The facts of the step that reports this class, if it did any work."""
        return next((step.facts for step in self.steps if isinstance(step.facts, kind)), None)

    @property
    def is_placeholder(self) -> bool:
        """This is no model, but what is wrong with the shards of a merged report."""
        return self.step(MERGE_STEP) is not None

    @property
    def is_float(self) -> bool:
        """This is a float model that nothing calls quantized: the only kind to which `fuzzy` does not apply."""
        fuzzy = self.step(StepName.FUZZY)
        return fuzzy is not None and fuzzy.skipped and not fuzzy.incomplete

    @property
    def weights_not_checked(self) -> bool:
        """No weight was compared with a source, and no other failure makes that beside the point."""
        weights = self.step(StepName.WEIGHTS)
        if weights is None or not weights.skipped or self.is_float:
            return False
        return self.ok or weights.failed

    def to_dict(self) -> dict[str, Any]:
        return json_v1_writer.model(self)


@dataclass(frozen=True)
class Report:
    models: tuple[ModelReport, ...]
    shard: tuple[int, int] | None = None
    """This is part I of N, counted from 1."""
    dealt_from: str | None = None
    """For a shard, a digest of how all models were dealt. Shards whose digests differ may each leave a model out."""

    @property
    def ok(self) -> bool:
        return all(model.ok for model in self.models)

    @property
    def status(self) -> str:
        if not self.ok:
            return "failed"
        if any(model.incomplete for model in self.models):
            return "partial"
        return "success"

    def count(self, severity: Severity) -> int:
        return total(found for model in self.models for found in model.findings if found.severity is severity)

    @property
    def summary(self) -> str:
        """The verdict in a line. It quotes nothing from a model."""
        return summary.headline(self)

    def evidence(self) -> Iterator[str]:
        return summary.evidence(self.models)

    def next_actions(self) -> Iterator[str]:
        return summary.next_actions(self.models)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        return json_v1_writer.report(self)
