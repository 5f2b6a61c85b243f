"""Decides whether one tensor is a faithful rounding of the values that it should hold."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from validator.tensors.encoded import Encoded
from validator.tensors.tensor import Tensor
from validator.weights import thresholds
from validator.weights.causes import Cause, Diagnosis
from validator.weights.deviation import Deviation, measure_deviation
from validator.weights.excuse import Excuse, Grounds
from validator.weights.measure import HALF_STEP, GridComparison, sqnr
from validator.weights.pair import BlockEvidence, BlockStored, Rounding, WeightPair
from validator.weights.scales import ScaleOrigin, scale_origin, with_range_checked
from validator.weights.screen import Rounded, screen
from validator.weights.verdict import IDENTICAL, State, Verdict

MAY_BE_TUNED = Excuse(
    Grounds.TUNING, "it is near its source, but tuning and a slightly different checkpoint would look alike"
)
NOT_AS_PROMISED = Excuse(
    Grounds.TUNING,
    "its quantizer rounds to nearest, so it was made from a slightly different checkpoint, or changed afterwards",
)
SHOWS_NO_TUNING = Excuse(
    Grounds.TUNING, "its codes are further off than rounding leaves them, and nothing in them shows tuning"
)


def decide(pair: WeightPair) -> Verdict:
    """Measure a pair, and give its verdict."""
    stored = pair.stored
    if stored.shape != pair.expected.shape:
        shapes = f"{list(stored.shape)} where the source has {list(pair.expected.shape)}"
        return Verdict(State.MISSHAPEN, remark=f"its counterpart has the shape {shapes}")
    with np.errstate(all="ignore"):
        if not pair.size:
            return IDENTICAL
        if not isinstance(stored, Encoded):
            assert isinstance(stored, BlockStored)
            return _decide_on_blocks(pair, stored.measure(pair))
        if pair.must_be_identical and _is_identical(stored, pair):
            return IDENTICAL
        return decide_on_codes(GridComparison(pair))


def _is_identical(stored: Encoded, pair: WeightPair) -> bool:
    source = pair.expected
    if isinstance(source, Tensor) and isinstance(stored.codes, Tensor) and source.same_bytes(stored.codes):
        return True
    chunks = zip(stored.codes.chunks(), source.chunks(), strict=True)
    return all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in chunks)


def decide_on_codes(comparison: GridComparison) -> Verdict:
    if rounded := screen(comparison):
        verdict = decide_on_nearest(comparison, rounded)
    else:
        verdict = decide_on_deviation(comparison, measure_deviation(comparison))
    return with_range_checked(comparison, verdict) if verdict.sound else verdict


def decide_on_nearest(comparison: GridComparison, rounded: Rounded) -> Verdict:
    """Every code is the nearest, or saturated. That leaves the range to be wrong."""
    verdict = Verdict(State.EXACT, sqnr(rounded.signal, rounded.noise), rounded.max_steps)
    size = comparison.pair.size
    # Of two values, one can be the tail that calibration clipped.
    if size > 2 and rounded.clipped > thresholds.MAX_CLIPPED_SHARE * size:
        return replace(verdict, state=State.WRONG, diagnosis=Diagnosis(Cause.SCALE_TOO_SMALL, "most"))
    if rounded.cut_steps > thresholds.MAX_CUT_STEPS and scale_origin(comparison) is ScaleOrigin.THIS_SOURCE:
        return replace(verdict, state=State.WRONG, diagnosis=Diagnosis(Cause.CUT_OFF))
    return verdict


def decide_on_deviation(comparison: GridComparison, error: Deviation) -> Verdict:
    """Some codes are not the nearest. Tell damage and wrong parameters from tuning."""
    is_fitted = comparison.pair.fitted
    if is_fitted:
        local = _stands_out_from_fit(error)
    else:
        local = _looks_like_local_damage(error, is_float=comparison.stored.is_float)
    wrong = Verdict(State.WRONG, sqnr(error.signal, error.noise), error.max_steps, error, local=local)

    if not is_fitted and _has_other_scales(error, is_local=local):
        return replace(wrong, diagnosis=Diagnosis(Cause.OTHER_SCALES), other_scales=True)
    if not is_fitted and _has_other_zero_points(error):
        return replace(wrong, diagnosis=Diagnosis(Cause.OTHER_ZERO_POINTS))
    if local:
        return wrong
    return _decide_on_spread_error(comparison, error, wrong)


def _is_most(part: float, total: float) -> bool:
    return part > total / 2


def _stands_out_from_fit(error: Deviation) -> bool:
    few_are_off = error.off <= thresholds.FITTED_LOCAL_SHARE * error.codes.total
    return few_are_off and error.max_steps > thresholds.FITTED_LOCAL_STEPS


def _looks_like_local_damage(error: Deviation, *, is_float: bool) -> bool:
    """GPTQ and AdaRound move many codes a little, everywhere. Damage moves a few codes, or moves them far."""
    if not error.far.total:
        return _has_stray_codes(error)
    blocks = error.blocks
    mostly_exact = _is_most(error.codes.total - error.off, error.codes.total)
    if mostly_exact and error.is_gross and _is_most(error.far.total, error.off):
        return True
    # Tuning that moves some codes far moves many more by one.
    if _is_most(blocks.off - blocks.far, blocks.off):
        return False
    has_exact_blocks = blocks.off < blocks.total
    if has_exact_blocks and _is_most(blocks.lost, blocks.far):
        return True
    share = thresholds.LOCAL_FLOAT_SHARE if is_float else thresholds.LOCAL_CODE_SHARE
    few_codes = error.off <= max(1, share * error.codes.total)
    few_blocks = blocks.off <= thresholds.LOCAL_BLOCK_SHARE * blocks.total
    return few_blocks or (few_codes and (has_exact_blocks or mostly_exact))


def _has_stray_codes(error: Deviation) -> bool:
    """Whether a few codes are off by one, and are not those that tuning would have flipped."""
    few_blocks = error.blocks.off <= max(1, thresholds.STRAY_BLOCK_SHARE * error.blocks.total)
    # Positions spread evenly over a step, so this many lie nearer to a tie than that of the worst code does.
    nearer_to_a_tie = error.codes.total * 2 * (error.max_steps - HALF_STEP)
    return few_blocks and nearer_to_a_tie > thresholds.STRAY_ODDS * error.off


def _excess(error: Deviation) -> float:
    """The error's power on the grid, beyond that of plain rounding."""
    return error.grid.error - error.grid.rounding


def _is_costly(error: Deviation) -> bool:
    return _excess(error) > thresholds.COSTLY_EXCESS * error.grid.rounding


def _wins_back(error: Deviation, left: float) -> bool:
    """Whether a refit that leaves an error of this power accounts for the excess."""
    return left - error.grid.rounding < thresholds.LEFT_AFTER_REFIT * _excess(error)


def _has_other_scales(error: Deviation, *, is_local: bool) -> bool:
    return (is_local or _is_costly(error)) and _wins_back(error, error.grid.with_best_scales)


def _has_other_zero_points(error: Deviation) -> bool:
    beyond_rounding = _excess(error) > thresholds.ROUNDED_ZERO_POINT_STEPS**2 * error.codes.total
    return beyond_rounding and _wins_back(error, error.grid.with_best_zero_points)


def _decide_on_spread_error(comparison: GridComparison, error: Deviation, wrong: Verdict) -> Verdict:
    """Decide on an error that is spread over the tensor. `wrong` is the verdict if nothing excuses it."""
    stored = comparison.stored
    if not error.far.total:
        # Every code is one of the two neighbours: AdaRound, or a cast that cuts off instead of rounding.
        if not stored.is_float and _is_held_to_nearest(comparison, error):
            return replace(wrong, state=State.DOUBTFUL, doubt=NOT_AS_PROMISED)
        return replace(wrong, state=State.TUNED)
    if stored.scale is None or error.correlation < thresholds.MIN_CORRELATION:  # nothing tunes a cast
        return wrong
    if error.decodes_to_non_finite:
        return wrong
    if _has_ruined_blocks(error) and not may_have_dropped_inputs(error):
        return wrong
    if _promises_nearest(comparison.pair):
        return _decide_on_broken_promise(comparison, error, wrong)
    return _decide_on_tuning(comparison, error, wrong)


def may_have_dropped_inputs(error: Deviation) -> bool:
    """GPTQ zeroes the weights of input channels that calibration never saw active."""
    return error.inputs is not None and error.inputs.dead > 0 and _starts_exact(error)


def _promises_nearest(pair: WeightPair) -> bool:
    return pair.rounding is Rounding.NEAREST and not pair.fitted


def _is_held_to_nearest(comparison: GridComparison, error: Deviation) -> bool:
    pair = comparison.pair
    if pair.rounding is Rounding.USUALLY_NEAREST:
        return not _is_anchored(comparison, error)
    return _promises_nearest(pair)


def _has_ruined_blocks(error: Deviation) -> bool:
    """GPTQ's errors have long tails, so a ruined block only counts if it is blank, or if little else is far off."""
    if error.blocks.blank:
        return True
    stands_out = error.worst_lost_block > max(1, thresholds.OUTLIER_BLOCK_RATIO * error.rms_steps) ** 2
    if stands_out and _is_most(error.blocks.lost, error.blocks.far):
        return True
    few_are_far = error.far.total <= thresholds.LEAP_SHARE * error.codes.total
    they_leap = error.far.square_steps >= thresholds.LEAP_STEPS**2 * error.far.total
    return few_are_far and they_leap and error.is_gross


def _decide_on_broken_promise(comparison: GridComparison, error: Deviation, wrong: Verdict) -> Verdict:
    """The quantizer rounds to nearest, yet codes all over the tensor are not even neighbours."""
    is_slight = _excess(error) <= thresholds.SLIGHT_DRIFT_POWER * error.grid.rounding
    if is_slight:
        return replace(wrong, state=State.DOUBTFUL, doubt=NOT_AS_PROMISED)
    was_tuned_after_all = _starts_exact(error) or scale_origin(comparison) is ScaleOrigin.THIS_SOURCE
    if not was_tuned_after_all:
        return replace(wrong, diagnosis=Diagnosis(Cause.OTHER_CHECKPOINT))
    if _decide_on_tuning(comparison, error, wrong).state is State.WRONG:
        return wrong
    return replace(wrong, state=State.DOUBTFUL, doubt=NOT_AS_PROMISED)


def _decide_on_tuning(comparison: GridComparison, error: Deviation, wrong: Verdict) -> Verdict:
    """Some codes are far, all over the tensor. Can a quantizer have tuned them from this source?"""
    rounding = comparison.pair.rounding
    rms_steps = _typical_steps(comparison, error)
    is_close = rms_steps <= thresholds.TUNED_RMS_STEPS
    is_compensated = _starts_exact(error)
    is_promised = is_close and rounding is Rounding.TUNED
    if not is_promised and not _is_anchored(comparison, error):
        return _decide_on_unanchored(comparison, error, wrong)
    if comparison.stored.grid.levels and not (is_compensated or is_promised):  # NF4's quantizers round to nearest
        return wrong
    # Whatever a recipe says, only an exact input tells an error that was passed on from plain noise.
    if is_close and (is_compensated or rms_steps <= thresholds.TWICE_ROUNDED_RMS_STEPS):
        return replace(wrong, state=State.TUNED)
    if is_close:
        return replace(wrong, state=State.DOUBTFUL, doubt=SHOWS_NO_TUNING)
    most = thresholds.MAX_FINE_TUNING_POWER if rounding is Rounding.TUNED else thresholds.MAX_UNANNOUNCED_POWER
    if is_compensated or error.noise < most * error.signal:
        return replace(wrong, state=State.DOUBTFUL, doubt=MAY_BE_TUNED)
    return wrong


def _decide_on_unanchored(comparison: GridComparison, error: Deviation, wrong: Verdict) -> Verdict:
    """The scales come from other values than this source's, and nothing else ties the codes to it."""
    from_other_values = replace(wrong, diagnosis=Diagnosis(Cause.OTHER_CHECKPOINT))
    doubtful = replace(wrong, state=State.DOUBTFUL, unanchored=True)
    rms_steps = _typical_steps(comparison, error)
    if comparison.stored.grid.levels or rms_steps > thresholds.TUNED_RMS_STEPS:
        return from_other_values
    if comparison.pair.rounding is Rounding.USUALLY_NEAREST:
        if _excess(error) > thresholds.PRESUMED_DRIFT_POWER * error.grid.rounding:
            return from_other_values
        return replace(doubtful, doubt=NOT_AS_PROMISED)
    if rms_steps <= thresholds.TWICE_ROUNDED_RMS_STEPS:
        return replace(wrong, state=State.TUNED, unanchored=True)
    return replace(doubtful, doubt=MAY_BE_TUNED)


def _typical_steps(comparison: GridComparison, error: Deviation) -> float:
    """The RMS error in steps.

    A float grid's steps shrink towards zero, while the error that tuning passes on does not. There it is taken in
    units of the even step that would round as well as this grid does.
    """
    if comparison.stored.grid.uniform or not error.grid.rounding:
        return error.rms_steps
    return math.sqrt(error.grid.error / (12 * error.grid.rounding))


def _is_anchored(comparison: GridComparison, error: Deviation) -> bool:
    """Whether something in the tensor ties it to this source, or its scales cannot speak against that."""
    if comparison.pair.fitted or _starts_exact(error) or _wins_back(error, error.grid.with_best_zero_points):
        return True
    return scale_origin(comparison) is not ScaleOrigin.ELSEWHERE


def _starts_exact(error: Deviation) -> bool:
    """Whether some input channel is exact beyond chance. GPTQ rounds one plainly, and passes its error on."""
    inputs = error.inputs
    if inputs is None or not inputs.exact or _is_most(inputs.exact, inputs.total):
        return False
    nearest_share = 1 - error.off / error.codes.total
    by_chance = inputs.total * nearest_share ** (error.codes.total / inputs.total)
    return bool(by_chance * thresholds.EXACT_CHANNEL_ODDS < 1)


def _decide_on_blocks(pair: WeightPair, evidence: BlockEvidence) -> Verdict:
    """Decide on a tensor that measured itself."""
    quality = sqnr(evidence.signal, evidence.noise)
    flawed = evidence.damaged + evidence.not_nearest
    if not flawed and evidence.cause is None:
        state = State.IDENTICAL if evidence.identical else State.EXACT
        return Verdict(state, quality, evidence=evidence)

    is_isolated = 0 < flawed <= thresholds.LOCAL_BLOCK_SHARE * evidence.blocks
    wrong = Verdict(
        State.WRONG,
        quality,
        evidence=evidence,
        diagnosis=Diagnosis(evidence.cause or Cause.UNKNOWN),
        doubt=evidence.doubt,
        local=is_isolated,
    )
    may_be_tuned = evidence.not_nearest > 0 and not is_isolated and not evidence.reproduced
    if not may_be_tuned or evidence.doubt:
        return wrong
    if pair.stored.encoded() is not None:
        return _decide_on_codes_of_blocks(pair, wrong)
    if evidence.damaged or evidence.far or evidence.cause is not None:
        return wrong
    return replace(wrong, state=State.DOUBTFUL, doubt=MAY_BE_TUNED)


def _decide_on_codes_of_blocks(pair: WeightPair, wrong: Verdict) -> Verdict:
    """Judge a block tensor that may be tuned throughout as the same codes are judged in any other format."""
    verdict = decide_on_codes(GridComparison(pair))
    # The format found flaws by finer means than the grid has, so they stand unless tuning accounts for them.
    if verdict.exact or verdict.unanchored:
        return wrong
    return replace(verdict, evidence=wrong.evidence)
