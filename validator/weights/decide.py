"""Decides whether one tensor is a faithful rounding of the values that it should hold."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from validator.tensors.encoded import Encoded
from validator.tensors.tensor import Tensor
from validator.weights import thresholds
from validator.weights.causes import Cause, Diagnosis
from validator.weights.deviation import Deviation, measure_deviation
from validator.weights.excuse import Excuse, Grounds
from validator.weights.measure import HALF_STEP, GridComparison, sqnr
from validator.weights.pair import BlockEvidence, BlockStored, Rounding, WeightPair
from validator.weights.scales import ScaleOrigin, has_shifted_channel, scale_origin, with_range_checked
from validator.weights.screen import screen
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
SHIFTED_CHANNEL = Excuse(Grounds.TUNING, "it looks tuned, but a whole row or column of it grew, shrank or changed sign")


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
        return _decide_on_codes(pair)


def _is_identical(stored: Encoded, pair: WeightPair) -> bool:
    source = pair.expected
    if isinstance(source, Tensor) and isinstance(stored.codes, Tensor) and source.same_bytes(stored.codes):
        return True
    chunks = zip(stored.codes.chunks(), source.chunks(), strict=True)
    return all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in chunks)


def _decide_on_codes(pair: WeightPair) -> Verdict:
    comparison = GridComparison(pair)
    rounded = screen(comparison)
    if rounded is None:
        verdict = decide_on_deviation(comparison, measure_deviation(comparison))
        return with_range_checked(comparison, verdict) if verdict.sound else verdict
    # Every code is the nearest, or saturated. That leaves the range to be wrong.
    verdict = Verdict(State.EXACT, sqnr(rounded.signal, rounded.noise), rounded.max_steps)
    # Of two values, one can be the tail that calibration clipped.
    if pair.size > 2 and rounded.clipped > thresholds.MAX_CLIPPED_SHARE * pair.size:
        return replace(verdict, state=State.WRONG, diagnosis=Diagnosis(Cause.SCALE_TOO_SMALL, "most"))
    if rounded.cut_steps > thresholds.MAX_CUT_STEPS and scale_origin(comparison) is ScaleOrigin.THIS_SOURCE:
        return replace(verdict, state=State.WRONG, diagnosis=Diagnosis(Cause.CUT_OFF))
    return with_range_checked(comparison, verdict)


def decide_on_deviation(comparison: GridComparison, error: Deviation) -> Verdict:
    """Some codes are not the nearest. Tell damage and wrong parameters from tuning."""
    stored = comparison.stored
    grid = error.grid
    pair = comparison.pair
    # Factors that were estimated can put a value on the other side of a tie.
    is_misestimated = error.has_stray_codes and pair.gain is not None and pair.uncertainty is not None
    local = not is_misestimated and _is_local_damage(error, is_float=stored.is_float)
    wrong = Verdict(State.WRONG, sqnr(error.signal, error.noise), error.max_steps, error, local=local)

    is_costly = grid.excess > thresholds.COSTLY_EXCESS * grid.rounding
    if (local or is_costly) and grid.is_mended_by(grid.with_best_scales):
        return replace(wrong, diagnosis=Diagnosis(Cause.OTHER_SCALES), other_scales=True)
    beyond_a_rounded_zero_point = grid.excess > thresholds.ROUNDED_ZERO_POINT_STEPS**2 * error.codes.total
    if beyond_a_rounded_zero_point and grid.is_mended_by(grid.with_best_zero_points):
        return replace(wrong, diagnosis=Diagnosis(Cause.OTHER_ZERO_POINTS))
    if local:
        return wrong

    if not error.far.total:
        # Every code is one of the two neighbours: AdaRound, or a cast that cuts off instead of rounding.
        is_presumed = pair.rounding is Rounding.USUALLY_NEAREST and not _is_anchored(comparison, error)
        if (pair.rounding is Rounding.NEAREST or is_presumed) and not (stored.is_float or is_misestimated):
            return replace(wrong, state=State.DOUBTFUL, doubt=NOT_AS_PROMISED)
        return replace(wrong, state=State.TUNED)
    # Nothing tunes a cast.
    if stored.scale is None or error.correlation < thresholds.MIN_CORRELATION or error.decodes_to_non_finite:
        return wrong
    # GPTQ zeroes the weights of input channels that calibration never saw active.
    if _has_ruined_blocks(error) and not (error.inputs and error.inputs.dead and _starts_exact(error)):
        return wrong
    verdict = _decide_on_tuning(comparison, error, wrong)
    if verdict.sound and has_shifted_channel(comparison):
        return replace(wrong, state=State.DOUBTFUL, doubt=SHIFTED_CHANNEL)
    return verdict


def _is_most(part: float, total: float) -> bool:
    return part > total / 2


def _is_local_damage(error: Deviation, *, is_float: bool) -> bool:
    """GPTQ and AdaRound move many codes a little, everywhere. Damage moves a few codes, or moves them far."""
    blocks = error.blocks
    if not error.far.total:
        # Tuning flips the codes nearest to a tie. Positions spread evenly, so this many are nearer than the worst one.
        nearer_to_a_tie = error.codes.total * 2 * (error.max_steps - HALF_STEP)
        return error.has_stray_codes and nearer_to_a_tie > thresholds.STRAY_ODDS * error.off
    mostly_exact = _is_most(error.codes.total - error.off, error.codes.total)
    if (mostly_exact and error.is_gross and _is_most(error.far.total, error.off)) or _exact_inputs(error) > 1 / 2:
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


def _decide_on_tuning(comparison: GridComparison, error: Deviation, wrong: Verdict) -> Verdict:
    """Some codes are far, all over the tensor. Can a quantizer have tuned them from this source?"""
    promise = comparison.pair.rounding
    grid = error.grid
    rms_steps = error.rms_steps
    if not comparison.stored.grid.uniform and grid.rounding:
        # A float grid's steps shrink towards zero, while the error that tuning passes on does not. So that is taken
        # in units of the even step that would round as well as this grid does.
        rms_steps = math.sqrt(grid.error / (12 * grid.rounding))
    is_close = rms_steps <= thresholds.TUNED_RMS_STEPS
    may_be_rounded_twice = rms_steps <= thresholds.TWICE_ROUNDED_RMS_STEPS
    is_promised = is_close and promise is Rounding.TUNED
    is_code_book = bool(comparison.stored.grid.levels)  # NF4's quantizers round to nearest
    tuned = replace(wrong, state=State.TUNED)
    doubtful = partial(replace, wrong, state=State.DOUBTFUL)

    if promise is Rounding.NEAREST and grid.excess <= thresholds.SLIGHT_DRIFT_POWER * grid.rounding:
        return doubtful(doubt=NOT_AS_PROMISED)
    if not is_promised and not _is_anchored(comparison, error):
        is_presumed = promise is Rounding.USUALLY_NEAREST
        has_drifted = is_presumed and grid.excess > thresholds.PRESUMED_DRIFT_POWER * grid.rounding
        if promise is Rounding.NEAREST or has_drifted or is_code_book or not is_close:
            return replace(wrong, diagnosis=Diagnosis(Cause.OTHER_CHECKPOINT))
        if may_be_rounded_twice and not is_presumed:
            return replace(tuned, unanchored=True)
        return doubtful(doubt=NOT_AS_PROMISED if is_presumed else MAY_BE_TUNED, unanchored=True)

    # Whatever a recipe says, only an exact input tells an error that was passed on from plain noise.
    is_compensated = _starts_exact(error)
    most = thresholds.MAX_FINE_TUNING_POWER if promise is Rounding.TUNED else thresholds.MAX_UNANNOUNCED_POWER
    may_be_trained = is_promised if is_code_book else is_close or error.noise < most * error.signal
    if not (is_compensated or may_be_trained):
        return wrong
    if promise is Rounding.NEAREST:
        return doubtful(doubt=NOT_AS_PROMISED)
    if may_be_rounded_twice or (is_close and is_compensated):
        return tuned
    return doubtful(doubt=SHOWS_NO_TUNING if is_close else MAY_BE_TUNED)


def _is_anchored(comparison: GridComparison, error: Deviation) -> bool:
    """Whether something in the tensor ties it to this source. Unless rounding to nearest is promised, it is enough
    that its scales cannot speak against that."""
    if _starts_exact(error):
        return True
    if comparison.pair.rounding is Rounding.NEAREST:
        return scale_origin(comparison) is ScaleOrigin.THIS_SOURCE
    has_other_zero_points = error.grid.is_mended_by(error.grid.with_best_zero_points)
    return has_other_zero_points or scale_origin(comparison) is not ScaleOrigin.ELSEWHERE


def _starts_exact(error: Deviation) -> bool:
    """Whether some input channel is exact beyond chance. GPTQ rounds one plainly, and passes its error on."""
    return 0 < _exact_inputs(error) <= 1 / 2


def _exact_inputs(error: Deviation) -> float:
    """Give the share of the input channels that are exact, or 0 if chance could have left one so."""
    if (inputs := error.inputs) is None:
        return 0
    by_chance = inputs.total * (1 - error.off / error.codes.total) ** (error.codes.total / inputs.total)
    return inputs.exact / inputs.total if by_chance * thresholds.EXACT_CHANNEL_ODDS < 1 else 0


def _decide_on_blocks(pair: WeightPair, evidence: BlockEvidence) -> Verdict:
    """Decide on a tensor that measured itself."""
    quality = sqnr(evidence.signal, evidence.noise)
    flawed = evidence.damaged + evidence.not_nearest
    if not flawed and evidence.cause is None:
        state = State.IDENTICAL if evidence.identical else State.EXACT
        return Verdict(state, quality, evidence=evidence)

    is_local = 0 < flawed <= thresholds.LOCAL_BLOCK_SHARE * evidence.blocks
    diagnosis = Diagnosis(evidence.cause or Cause.UNKNOWN)
    wrong = Verdict(State.WRONG, quality, evidence=evidence, diagnosis=diagnosis, doubt=evidence.doubt, local=is_local)
    if not evidence.not_nearest or is_local or evidence.reproduced or evidence.doubt:
        return wrong
    # It may be tuned throughout, so it is judged as the same codes are in any other format.
    if pair.stored.encoded() is not None:
        verdict = _decide_on_codes(pair)
        # The format found flaws by finer means than the grid has, so they stand unless tuning accounts for them.
        return wrong if verdict.exact or verdict.unanchored else replace(verdict, evidence=evidence)
    if evidence.damaged or evidence.far or evidence.cause is not None:
        return wrong
    return replace(wrong, state=State.DOUBTFUL, doubt=MAY_BE_TUNED)
