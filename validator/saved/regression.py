"""A language model that is further from its source than it was in the baseline."""

from __future__ import annotations

import math

from validator.report import Finding, ModelReport, Severity
from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.weights import WeightsFacts
from validator.rules.outputs import KL_REGRESSED

# Two equally good roundings differ by more than this many standard errors once in 700 times.
STANDARD_ERRORS = 3
# In nats. Between two float files, the order of a CPU's additions alone moves the figure by up to a tenth of this.
SMALLEST_RISE = 1e-5
# A share of the size. Another preset saves more than this, and other metadata less.
SMALLER = 0.99


def kl_regression(model: ModelReport, old: ModelReport) -> Finding | None:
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
