"""A language model that is further from its source than it was in the baseline."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from validator.report import Finding, ModelReport, Severity, StepName, StepResult
from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.weights import WeightsFacts
from validator.rules.outputs import KL_REGRESSED

# Two equally good roundings differ by more than this many standard errors once in 700 times.
STANDARD_ERRORS = 3
# In nats. Between two float files, the order of a CPU's additions alone moves the figure by up to a tenth of this.
SMALLEST_RISE = 1e-5
# A share of the size. Another preset saves more than this, and other metadata less.
SMALLER = 0.99


Settle = Callable[[StepResult], StepResult]


def without_regression(model: ModelReport) -> ModelReport:
    """Drop what an earlier comparison added, which says nothing about another baseline."""
    steps = (
        replace(step, findings=tuple(each for each in step.findings if each.rule != KL_REGRESSED.id))
        for step in model.steps
    )
    return replace(model, steps=tuple(steps))


def with_regression(model: ModelReport, old: ModelReport, settle: Settle | None) -> ModelReport:
    """Add a rise of the KL divergence to the `outputs` step of a compared model, and to its new findings."""
    finding = _regression(model, old)
    if finding is None or model.baseline is None:
        return model
    added = settle(StepResult(StepName.OUTPUTS, (finding,))).findings if settle else (finding,)
    steps = (
        replace(step, findings=tuple(sorted((*step.findings, *added), key=lambda each: each.severity.rank)))
        if step.step == StepName.OUTPUTS
        else step
        for step in model.steps
    )
    return replace(model, steps=tuple(steps), baseline=replace(model.baseline, new=(*model.baseline.new, *added)))


def _regression(model: ModelReport, old: ModelReport) -> Finding | None:
    """Report a rise beyond chance on the same tokens. It is a warning if there is a reason for it."""
    before, after = (each.facts(OutputsFacts) or OutputsFacts() for each in (old, model))
    if before.kl_divergence is None or after.kl_divergence is None:
        return None
    if after.tokens_digest is None or after.tokens_digest != before.tokens_digest:
        return None
    chance = STANDARD_ERRORS * math.hypot(before.kl_standard_error or 0, after.kl_standard_error or 0)
    if not after.kl_divergence - before.kl_divergence > max(chance, SMALLEST_RISE):
        return None

    message = f"its KL divergence from the source rose from {before.kl_divergence:g} to {after.kl_divergence:g} nats"
    old_size, size = ((each.facts(WeightsFacts) or WeightsFacts()).quantized_bytes for each in (old, model))
    if size and old_size and size < SMALLER * old_size:
        message += f", and the model is {1 - size / old_size:.0%} smaller"
    elif after.runners != before.runners:
        message += ", but other versions ran the baseline"
    else:
        return KL_REGRESSED.at(model.quantized, f"{message}, and the model is no smaller")
    return KL_REGRESSED.at(model.quantized, message, severity=Severity.WARNING)
