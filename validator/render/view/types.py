"""The parts of the view. Text is plain and unescaped; an empty string stands for nothing to say."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from validator.report import Severity, plural
from validator.report.facts.weights import TensorRow


class Name(str):
    """Text to be set as code whatever it looks like."""


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


class Standing(IntEnum):
    """How a model or a step did, from the most to the least urgent."""

    FAILED = 0
    INCOMPLETE = 1
    WARNED = 2
    PASSED = 3
    NOT_APPLICABLE = 4


class Occurrence(NamedTuple):
    """A finding as it is shown."""

    place: str
    """The layer, where the subject is a tensor whose layer is known; else the subject."""
    subject: str
    message: str
    others: tuple[str, ...]
    """The further places that this one stands for."""
    tensor: int | None = None
    """Which of its model's tensors the subject is."""

    @property
    def rest(self) -> str:
        """What follows the place, if it stands for others."""
        return f" and {plural(len(self.others), 'more finding')}" if self.others else ""

    @property
    def needs_no_label(self) -> bool:
        """The message opens with the only place, so that a label before it would say the same twice."""
        return not self.place or (not self.others and self.message.startswith(f"{self.place} "))


class Sighting(NamedTuple):
    """A few findings that stand for the rest, and the models of which they are true word for word."""

    models: tuple[str, ...]
    shown: tuple[Occurrence, ...]
    """A finding about a whole model has no place."""


class Cause(NamedTuple):
    """The findings that share a rule and a fix."""

    rule: str
    severity: Severity
    waived: bool
    fix: str
    sightings: tuple[Sighting, ...]
    every: tuple[Occurrence, ...]


class Undone(NamedTuple):
    """Work that applies and was not done, for one reason."""

    reason: str
    steps: tuple[str, ...]
    models: tuple[str, ...]


class StepView(NamedTuple):
    id: str
    title: str
    """What the step makes sure of, in plain words."""
    label: str
    """Its id, after Quark's number if it has one."""
    standing: Standing
    status: str
    figures: tuple[str, ...]
    """What the step looked at, and why it did no more."""
    tally: str
    causes: tuple[Cause, ...]
    tables: tuple[Table, ...]


class WorstLayer(NamedTuple):
    name: str
    sqnr_db: float | None
    among: int
    """How many like-named layers it is the worst of."""
    failed: bool = False


class Advice(NamedTuple):
    """The nodes to leave in float, best first, and what leaving out each and all before it would reach."""

    nodes: tuple[str, ...]
    table: Table


class Measures(NamedTuple):
    """The figures by which variants are compared. Each is None if it was not measured."""

    size_bytes: int | None = None
    source_bytes: int | None = None
    size_share: float | None = None
    """Of the source, less the tensors that this model has no use for."""
    bits_per_weight: float | None = None
    weight_sqnr_db: float | None = None
    weighted_sqnr_db: float | None = None
    without_sqnr: str = ""
    """Why those two are withheld: an average over the other tensors would hide the wrong or unverified ones."""
    is_tuned: bool = False
    """Its codes were chosen on data, or with an importance matrix."""
    output_sqnr_db: float | None = None
    output_cosine: float | None = None
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    kl_standard_error: float | None = None
    perplexity_ratio: float | None = None
    text: str | None = None
    """A digest of the tokens on which those were measured."""


class ModelView(NamedTuple):
    path: str
    source: str | None
    standing: Standing
    verdict: str
    why_unchecked: str
    """Why its weights were not checked, if they were not."""
    unchecked_by_choice: bool
    scheme: str
    measures: Measures
    origin: tuple[str, ...]
    """Sentences on where the pair came from."""
    change: str
    """How it differs from the baseline, in a few words."""
    changes: tuple[str, ...]
    """The same in full, a phrase each. Empty without a baseline."""
    steps: tuple[StepView, ...]
    causes: tuple[Cause, ...]
    worst_layers: tuple[WorstLayer, ...]
    advice: Advice | None
    tensors: tuple[TensorRow, ...]
    beaten_by: str = ""
    """The variant of the same source that is no larger, and better."""


class Family(NamedTuple):
    """The variants of one source; or the models that have none; or the float files."""

    source: str | None
    caption: str
    """What follows the source's name, or stands for it."""
    models: tuple[ModelView, ...]
    table: Table
    """A row for each of `models`. The first column names the model, and the last is its verdict."""

    @property
    def standing(self) -> Standing:
        return min(model.standing for model in self.models)


class ReportView(NamedTuple):
    status: str
    """`success`, `partial` or `failed`."""
    headline: str
    tally: str
    models: tuple[ModelView, ...]
    """In the report's order. What is wrong with a merge is among them, but in no family."""
    families: tuple[Family, ...]
    """The most urgent first."""
    causes: tuple[Cause, ...]
    """Errors, then warnings, over all models."""
    undone: tuple[Undone, ...]
