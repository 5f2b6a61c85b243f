"""The divergence of a runtime from a twin that has the same weights. Rounded weights do not enter it, and faults do."""

from __future__ import annotations

from collections.abc import Sequence

from validator.report import Finding
from validator.rules import outputs as rules
from validator.runners import predictions
from validator.runners.divergence import Divergence
from validator.runners.logits import Logits
from validator.steps.outputs.language import LOGITS
from validator.tensors.dtypes import BFLOAT16


def is_negligible(runtime: Divergence, twin: Sequence[Logits]) -> bool:
    """Whether it is less than one rounding to bfloat16 costs, on average, in the logits alone."""
    return runtime.upper_quartile <= predictions.cost_of_scaling(twin, BFLOAT16.roundoff / 2).upper_quartile


def diverges(runtime: Divergence, twin: str, hint: str, floor: str = "") -> Finding:
    message = f"llama.cpp's logits have a KL divergence of {runtime.mean:.2g} nats from those of {twin}{floor}"
    return rules.OUTPUT_DIVERGES.at(LOGITS, message, hint)
