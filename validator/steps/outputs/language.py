"""The verdict on a language model's logits, whichever runner computed them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from validator.report import Finding, Severity, StepResult, plural
from validator.rules import outputs as rules
from validator.runners import predictions
from validator.runners.failures import Blocked
from validator.runners.logits import Logits
from validator.runners.metrics import Difference
from validator.steps.outputs import figures
from validator.steps.outputs.bounds import exceeded_bounds, has_bounds, tolerance_of
from validator.steps.outputs.outcome import Outcome
from validator.steps.outputs.passages import Passages, Prose
from validator.steps.outputs.step import STEP, weights_step_failed
from validator.steps.outputs.trial import Trial

LOGITS = "logits"
# One bit a token, in nats. On text that the source writes, the quantized model then has twice its perplexity.
RUINED_KL = math.log(2)


@dataclass
class Evidence:
    """What a route has found out besides the logits' distance."""

    inputs: str = "default"
    findings: list[Finding] = field(default_factory=list)
    """They stand under the user's bounds too."""
    default_verdict: list[Finding] = field(default_factory=list)
    undone: list[str] = field(default_factory=list)
    sample_count: int | None = None
    """How many of the user's samples were run."""
    runtime_kl: float | None = None
    departure: str | None = None
    """The first block that departs from the source's."""
    not_finite_cause: str = ""


class Comparison:
    """The quantized model's logits against the source's."""

    def __init__(self, trial: Trial, source: Sequence[Logits], quantized: Sequence[Logits]) -> None:
        """Raises Blocked."""
        self.source = source
        self.divergence = predictions.divergence(source, quantized)
        self.difference: Difference = predictions.difference(source, quantized, tolerance_of(trial.job.settings.run))
        if not (self.difference.not_finite or math.isfinite(self.divergence.mean)):
            raise Blocked("the source's own logits are NaN or infinite")

    @property
    def is_finite(self) -> bool:
        return not self.difference.not_finite

    @property
    def is_ruined(self) -> bool:
        return self.divergence.mean >= RUINED_KL


def evidence_on(trial: Trial, prose: Prose, passages: Passages) -> Evidence:
    """Start the evidence of a run on this text."""
    if trial.job.settings.run.inputs and not prose.is_given:
        trial.caveats.append("the inputs are not text, so the default text was used")
    if prose.is_given and passages.sample_count < len(prose.samples):
        trial.caveats.append(f"only the first {passages.sample_count:,} of {len(prose.samples):,} samples were run")
    elif passages.is_cut_short:
        trial.caveats.append(f"the text was cut off after {plural(len(passages.items), 'passage')}")
    return Evidence("given", sample_count=passages.sample_count) if prose.is_given else Evidence("default")


def conclude(trial: Trial, comparison: Comparison, evidence: Evidence) -> StepResult:
    settings = trial.job.settings.run
    default = Outcome.of(evidence.default_verdict)
    default += Outcome.of(_ruin(trial, comparison, evidence))
    outcome = Outcome.of([*_always(trial, comparison, evidence), *evidence.findings])
    outcome += default.as_warnings() if has_bounds(settings) else default
    if outcome.first_error:
        outcome = replace(outcome, failing=frozenset({LOGITS}))

    facts = figures.of_outputs({LOGITS: comparison.difference}, outcome)
    facts = figures.with_divergence(facts, comparison.divergence, [each.tokens for each in comparison.source])
    facts = replace(
        facts,
        inputs=evidence.inputs,
        num_samples=evidence.sample_count or len(comparison.source),
        runtime_kl_divergence=evidence.runtime_kl and figures.rounded(evidence.runtime_kl),
        first_departing_layer=evidence.departure,
        caveats=tuple(trial.caveats),
        runners=dict(sorted(trial.versions.items())),
    )
    undone = "; ".join(evidence.undone) or None
    return StepResult(STEP, outcome.findings, facts, undone, incomplete=undone is not None)


def without_logits(findings: Iterable[Finding], reason: str) -> StepResult:
    """Give the result of a step that ran the model, and could not compare its logits with the source's."""
    outcome = Outcome.of(findings)
    error = outcome.first_error
    facts = figures.not_run(f"{error.subject}: {error.message}" if error else reason)
    return StepResult(STEP, outcome.findings, facts, reason, skipped=error is None, incomplete=True)


def _always(trial: Trial, comparison: Comparison, evidence: Evidence) -> Iterator[Finding]:
    difference = comparison.difference
    if difference.not_finite:
        message = f"{difference.not_finite:,} values are NaN or infinite, but not in the source"
        hint = (
            "Check the scales of the block that is named, and keep a model that was trained in bfloat16 in that type."
        )
        yield rules.OUTPUT_NOT_FINITE.at(LOGITS, message + (evidence.not_finite_cause or _where(evidence)), hint)
    elif exceeded := list(exceeded_bounds(difference, trial.job.settings.run)):
        yield rules.OUTPUT_OUT_OF_BOUNDS.at(LOGITS, "; ".join(exceeded) + _where(evidence))


def _ruin(trial: Trial, comparison: Comparison, evidence: Evidence) -> Iterator[Finding]:
    if not comparison.is_ruined or evidence.default_verdict:
        return
    divergence = comparison.divergence
    message = (
        f"the KL divergence from the source is {divergence.mean:.2f} nats, and both pick the same token at "
        f"{divergence.top1:.0%} of the positions{_where(evidence)}"
    )
    if weights_step_failed(trial.job):
        yield rules.OUTPUT_RUINED.at(LOGITS, message, "Fix what the `weights` step found.", Severity.ERROR)
    else:
        yield rules.OUTPUT_RUINED.at(LOGITS, message, "Give the model more bits. Set `--max-kl` to what you need.")


def _where(evidence: Evidence) -> str:
    return f"; the models first diverge at {evidence.departure}" if evidence.departure else ""
