"""A language model's static ranges that do not fit its activations, shown to matter by running it without them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.runners import predictions
from validator.runners.layered import Network, Prediction
from validator.runners.metrics import RangeUsage
from validator.runners.rounding import Rounding
from validator.steps.outputs.language import RUINED_KL, Comparison
from validator.steps.outputs.thresholds import MAJORITY, MAX_CLIPPED_VALUES, MIN_USED_RANGE, NOTICEABLE, ONE_BIT
from validator.steps.outputs.trial import Trial

Key = TypeVar("Key")

# A share of an activation's power, 20 dB. Eight bits lose under a tenth of this, and so does float8.
SUSPECT_LOSS = 0.01


def check_ranges(trial: Trial, network: Network, prediction: Prediction, total: Comparison) -> Iterator[Finding]:
    suspects = {name: usage for name, usage in prediction.usage.items() if _clips(usage) or _erases(usage)}
    if not suspects or not total.is_finite:
        return
    freed = replace(
        network,
        input_roundings=_without(network.input_roundings, suspects),
        cache_roundings=_without(network.cache_roundings, suspects),
    )
    passages = [each.tokens for each in total.source]
    logits = trial.in_transformers(freed, passages, "the model without its doubtful ranges").logits
    before = total.divergence.mean
    after = predictions.divergence(total.source, logits).mean
    if not before > NOTICEABLE * after:
        return

    is_main_loss = before > ONE_BIT * after
    is_ruin = is_main_loss and before >= RUINED_KL
    wrong = [name for name, usage in suspects.items() if _is_wrong(usage) or (is_ruin and _clips(usage))]
    if not (is_main_loss or wrong):
        return
    effect = f"; the KL divergence is {before:.2g} nats, and {after:.2g} without "
    effect += "this range" if len(suspects) == 1 else f"the {len(suspects):,} such ranges"
    severity = Severity.ERROR if is_main_loss and wrong else Severity.WARNING
    for name in wrong or suspects:
        yield _finding(name, suspects[name], effect, severity)


def _without(roundings: Mapping[Key, Rounding], scales: Mapping[str, RangeUsage]) -> dict[Key, Rounding]:
    return {key: each for key, each in roundings.items() if not (each.static and each.static.name in scales)}


def _clips(usage: RangeUsage) -> bool:
    return usage.clipped_power > SUSPECT_LOSS * usage.signal


def _erases(usage: RangeUsage) -> bool:
    return usage.near_zero > MAJORITY * usage.count


def _is_wrong(usage: RangeUsage) -> bool:
    """Whether no calibration on text gives this range."""
    if _clips(usage):
        return usage.clipped > MAX_CLIPPED_VALUES * usage.count
    return usage.used_share < MIN_USED_RANGE


def _finding(name: str, usage: RangeUsage, effect: str, severity: Severity) -> Finding:
    hint = "Calibrate again on text like the model's real input, or let the runtime scale each token (dynamic)."
    if _clips(usage):
        lost = f"{usage.clipped / usage.count:.1%} of the values and {usage.clipped_power / usage.signal:.0%}"
        return rules.ACTIVATION_RANGE_CLIPS.at(
            name, f"its range cuts off {lost} of their power{effect}", hint, severity
        )
    message = (
        f"{usage.near_zero / usage.count:.0%} of the values lie within a step of zero, and together they span "
        f"{usage.used_share:.1%} of its range{effect}"
    )
    return rules.ACTIVATION_RANGE_TOO_WIDE.at(name, message, hint, severity)
