"""Ranges of activations that do not fit the values, shown to matter by running the model without them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from validator.formats.onnx.checks.outputs import wording
from validator.formats.onnx.checks.outputs.allowance import (
    GROSS,
    RUINED_SHARE,
    is_clearly_worse,
    is_gross,
    negligible_error,
)
from validator.formats.onnx.runtime.bench import Bench, Run
from validator.formats.onnx.runtime.unrounded import unround
from validator.formats.onnx.runtime.variants import MeasuredRange
from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.runners.failures import RunFailure
from validator.runners.metrics import Difference, Differences
from validator.steps.outputs.outcome import Outcome
from validator.steps.outputs.thresholds import (
    MAJORITY,
    MAX_CLIPPED_AT_8_BITS,
    MAX_CLIPPED_VALUES,
    MIN_USED_RANGE,
    NOTICEABLE,
    ONE_BIT,
)

# The share of their power that normal values lose when a tenth of them is cut off, at 1.645 standard deviations.
MAX_CLIPPED_POWER = 0.03
# A few outliers that hold this share of the power leave the layer 10 dB when they are cut off.
OUTLIER_POWER = 0.1
# In a range that is mostly unused, it is suspect if this share of the values round to zero or the next code.
MAX_ERASED_VALUES = 0.1
# What the lowest percentile in use, 99, cuts off. A range that alone cuts off more loses the bulk, and not outliers.
LOWEST_PERCENTILE_SHARE = 0.01
# What the range of least squared error cuts off at eight bits, at most.
LEAST_SQUARES_SHARE = 0.001
# Each costs a run of the model, and only a range that causes most of the error is reported.
MAX_TRIED_ALONE = 3


class _Limit(NamedTuple):
    """The share of so many values that a range may cut off."""

    share: float
    values: int

    def is_exceeded_by(self, clipped: int) -> bool:
        """By three standard deviations. They are taken of the count's root, which is near normal even for a few."""
        deviation = math.sqrt(1 - self.share) / 2
        return math.sqrt(clipped) > math.sqrt(self.share * self.values) + 3 * deviation


class _Effect(NamedTuple):
    """What taking some ranges out does to the worst output that it helps."""

    output: str
    before: Difference
    after: Difference
    fixed_outputs: list[str]
    """Those that get clearly better."""

    @property
    def is_gross(self) -> bool:
        return is_gross(self.before, self.after.error + negligible_error(self.before))


def check_ranges(bench: Bench, measured: Sequence[MeasuredRange], reference: Run) -> Outcome:
    """`reference` is what the model gives if its activations lose nothing."""
    lone = [] if bench.is_generated else _clipping_alone(measured)
    suspects = [each for each in measured if _clips(each) or _erases(each)]
    if not (suspects or lone):
        return Outcome()
    # The rewritten graph with every range left in, since the real one may also lose to kernels that saturate.
    with_all = _differences_without(bench, (), reference)
    wrong = [each for each in suspects if _is_wrong(each, on_generated_inputs=bench.is_generated)]
    removed = _with_their_scales(wrong, measured)
    effect = _effect_of_removing(bench, removed, with_all, reference)
    if effect and effect.fixed_outputs and (effect.is_gross or not bench.is_generated):
        return _errors(wrong, effect, len(removed))
    if not bench.is_generated and any(map(_clips_most, wrong)):
        # The data was another, so the later ranges are off too, and taking out only these mends little.
        overall = _effect_of_removing(bench, measured, with_all, reference)
        if overall and overall.fixed_outputs:
            return _errors(wrong, overall, len(measured))
    if effect:
        return _warning(wrong, effect)
    for each in lone:
        ranges = _with_their_scales([each], measured)
        effect = _effect_of_removing(bench, ranges, with_all, reference)
        if effect and effect.fixed_outputs:
            others = [other for other in measured if all(other is not own for own in ranges)]
            return _errors([each], effect, len(ranges)) if _is_far_too_small(each, others) else _warning([each], effect)
    if len(suspects) > len(wrong):
        effect = _effect_of_removing(bench, suspects, with_all, reference)
        if effect and effect.fixed_outputs:
            return _warning(suspects, effect)
    return Outcome()


def _clipping_alone(measured: Sequence[MeasuredRange]) -> list[MeasuredRange]:
    """Find the ranges that lose far more to their ends than to rounding, and than the model's other ranges do.

    A calibration method trades one for the other alike in every range. The costliest come first.
    """
    fine = sorted(filter(_is_fine, measured), key=_clipping_over_rounding, reverse=True)
    if len(fine) < 3:
        return []
    usual = max(1, _clipping_over_rounding(fine[len(fine) // 2]))
    return [each for each in fine[:MAX_TRIED_ALONE] if _clipping_over_rounding(each) > GROSS * usual]


def _clipping_over_rounding(measured: MeasuredRange) -> float:
    return measured.usage.clipped_power / (measured.usage.count / 12)


def _with_their_scales(ranges: Sequence[MeasuredRange], measured: Sequence[MeasuredRange]) -> list[MeasuredRange]:
    """Add the ranges with the same scale. After a pooling or a reshape, one of those would cut the same values off."""
    scales = {each.activation.site.scale for each in ranges}
    return [each for each in measured if each.activation.site.scale in scales]


def _is_far_too_small(measured: MeasuredRange, others: Sequence[MeasuredRange]) -> bool:
    """Whether it cuts off more than any method does, or more than least squares while no other range comes near."""
    usage = measured.usage
    runner_up = max((each.usage.clipped / each.usage.count for each in others), default=0)
    share = min(LOWEST_PERCENTILE_SHARE, max(LEAST_SQUARES_SHARE, ONE_BIT**2 * runner_up))
    return _Limit(share, usage.count).is_exceeded_by(usage.clipped)


def _clips_most(measured: MeasuredRange) -> bool:
    return _Limit(MAJORITY, measured.usage.count).is_exceeded_by(measured.usage.clipped)


def _clips(measured: MeasuredRange) -> bool:
    usage = measured.usage
    many_values = any(usage.clipped > limit.share * limit.values for limit in _clipping_limits(measured))
    return many_values or usage.clipped_power > OUTLIER_POWER * usage.signal


def _clipping_limits(measured: MeasuredRange) -> list[_Limit]:
    usage = measured.usage
    limits = [_Limit(MAX_CLIPPED_VALUES, usage.count)]
    if _is_fine(measured):
        limits.append(_Limit(MAX_CLIPPED_AT_8_BITS, usage.count + usage.zeros))
    return limits


def _is_fine(measured: MeasuredRange) -> bool:
    grid = measured.activation.range.grid
    return grid.uniform and grid.dtype.bits >= 8


def _erases(measured: MeasuredRange) -> bool:
    usage = measured.usage
    if measured.activation.range.grid.uniform and usage.used_share < MIN_USED_RANGE:
        return usage.near_zero > MAX_ERASED_VALUES * usage.count
    return usage.near_zero > MAJORITY * usage.count


def _is_wrong(measured: MeasuredRange, *, on_generated_inputs: bool) -> bool:
    """Whether no calibration on data like these samples gives this range."""
    usage = measured.usage
    if not _clips(measured):
        erases_most = usage.near_zero > MAJORITY * usage.count
        return erases_most and usage.used_share < MIN_USED_RANGE and not measured.activation.origin.is_bounded
    if on_generated_inputs:
        return _clips_most(measured) and usage.clipped_power > RUINED_SHARE * usage.signal
    tolerated_power = MAX_CLIPPED_POWER * usage.signal
    if _is_fine(measured):  # it has steps to spare, so no method trades its rounding for a far greater loss
        rounding_power = usage.count / 12
        tolerated_power = min(tolerated_power, GROSS * rounding_power)
    clips_too_many = any(limit.is_exceeded_by(usage.clipped) for limit in _clipping_limits(measured))
    return clips_too_many and usage.clipped_power > tolerated_power


def _differences_without(bench: Bench, ranges: Sequence[MeasuredRange], reference: Run) -> Differences:
    sites = {each.activation.site for each in ranges}
    try:
        model = unround(bench.draft(bench.quantized), bench.source, only=sites)
        return bench.differences(reference, bench.run(model.draft.write()))
    except RunFailure:
        return {}


def _effect_of_removing(
    bench: Bench, ranges: Sequence[MeasuredRange], before: Differences, reference: Run
) -> _Effect | None:
    if not ranges or not before:
        return None
    after = _differences_without(bench, ranges, reference)
    fixed = [name for name in after if after[name].count and is_clearly_worse(before[name], than=after[name])]
    helped = [name for name in after if _is_noticeably_worse(before[name], than=after[name])]
    worst = min(fixed or helped, key=lambda name: before[name].sqnr, default=None)
    if worst is None:
        return None
    return _Effect(worst, before[worst], after[worst], fixed)


def _is_noticeably_worse(difference: Difference, than: Difference) -> bool:
    return difference.error > NOTICEABLE * than.error + negligible_error(than)


def _errors(ranges: Sequence[MeasuredRange], effect: _Effect, removed: int) -> Outcome:
    """Each range that is wrong by itself gets a finding. The effect is that of removing so many."""
    first, *others = ranges
    where = f"; the models first diverge at {first.activation.origin.layer}"
    ending = _describe_effect(effect, removed - 1)
    findings = [_finding(first, ending + where, Severity.ERROR)]
    findings += [_finding(each, ending, Severity.ERROR) for each in others]
    return Outcome(tuple(findings), frozenset(effect.fixed_outputs))


def _warning(ranges: Sequence[MeasuredRange], effect: _Effect) -> Outcome:
    """Of the ranges that are only unusual, the worst stands for all."""
    names = [each.activation.origin.name for each in ranges]
    ending = _describe_effect(effect, len(ranges) - 1)
    return Outcome((_finding(max(ranges, key=_harm), ending, Severity.WARNING, related=names),))


def _harm(measured: MeasuredRange) -> tuple[bool, float]:
    usage = measured.usage
    lost_share = max(usage.clipped_power / usage.signal, usage.near_zero / usage.count)
    return not measured.activation.origin.is_bounded, lost_share


def _describe_effect(effect: _Effect, other_ranges: int) -> str:
    before = wording.distance(effect.before)
    after = wording.distance(effect.after)
    text = f"; with its activations rounded, {effect.output} is {before}, and without this range"
    if other_ranges:
        text += f" and {other_ranges} more like it,"
    return f"{text} {after}"


def _finding(measured: MeasuredRange, ending: str, severity: Severity, related: Sequence[str] = ()) -> Finding:
    activation, usage = measured
    fixed = activation.range
    message = (
        f"{activation.site.node.label} has the range {fixed.low:.3g} to {fixed.high:.3g} (scale {fixed.step:.3g}), "
        f"but the values span {usage.lowest * fixed.step:.3g} to {usage.highest * fixed.step:.3g}, and "
    )
    if _clips(measured) or not _erases(measured):
        rule = rules.ACTIVATION_RANGE_CLIPS
        message += f"{100 * usage.clipped / usage.count:.3g}% are cut off"
    else:
        rule = rules.ACTIVATION_RANGE_TOO_WIDE
        percent = 100 * usage.near_zero // usage.count  # rounded down, so that a few outliers never read as none
        message += f"{percent}% are within a step of zero"
    return rule.at(activation.origin.name, message + ending, severity=severity, related=related)
