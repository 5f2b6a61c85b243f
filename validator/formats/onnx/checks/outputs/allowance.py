"""When an error is too small to matter, and when one error is clearly larger than another. All are sums of squares."""

from __future__ import annotations

import math

from validator.formats.onnx.file.model import OnnxModel
from validator.runners.metrics import Difference
from validator.steps.outputs.thresholds import (
    ONE_BIT,
)
from validator.tensors import dtypes

# A share of the output's own power, 3 dB: from here on the output is as much noise as signal.
RUINED_SHARE = 0.5
# The power ratio of 20 dB. Made-up inputs can cost a sound model a bit or two more than real ones, but not this.
GROSS = 100


def negligible_error(difference: Difference) -> float:
    """Return what rounding the output itself to eight bits would cost, which is step² / 12 a value.

    Every 8-bit format loses this much in its last layer alone, and float16 arithmetic, with three more bits, stays
    under it. Labels have no step: one near tie may fall the other way, and one more for every 255 of them.
    """
    if difference.is_labels:
        return 1 + difference.count / 255
    step = (difference.high - difference.low) / 255
    return difference.count * step**2 / 12


def arithmetic_error(difference: Difference, model: OnnxModel) -> float:
    """Return the error that a model's float arithmetic may cause."""
    if computes_in_half(model):
        return ONE_BIT * negligible_error(difference)
    return negligible_error(difference)


def computes_in_half(model: OnnxModel) -> bool:
    """That rounding is in every operator, and cannot be taken out."""
    return any(tensor.dtype is dtypes.FLOAT16 for tensor in model.tensors)


def chance_factor(difference: Difference) -> float:
    """Return the factor by which one of two equal noises exceeds the other once in a thousand times.

    It follows the tail of the F distribution: a million for one value, 4 for ten, and next to 1 for hundreds.
    """
    return math.pow(1000, 2 / max(1, difference.count))


def is_clearly_worse(difference: Difference, than: Difference) -> bool:
    """By a bit or more, and beyond chance. Both are measured against the same reference."""
    if difference.not_finite > than.not_finite:
        return True
    return difference.error > ONE_BIT * (chance_factor(difference) * than.error + negligible_error(difference))


def is_ruined(difference: Difference) -> bool:
    return difference.error > max(RUINED_SHARE * difference.signal, negligible_error(difference))


def is_gross(difference: Difference, allowed: float) -> bool:
    """Whether an error is too far above the allowed one for any doubt to account for it."""
    if difference.not_finite or difference.error > GROSS * allowed:
        return True
    return is_ruined(difference) and difference.error > ONE_BIT * allowed
