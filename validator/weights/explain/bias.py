"""Bias correction moves every value of a bias, by amounts that depend on the data. What can it not have done?"""

from __future__ import annotations

import numpy as np

from validator.tensors.lazy import CHUNK, Array, whole
from validator.weights.causes import UNDIAGNOSED, Cause, Diagnosis
from validator.weights.correspond import Counterpart, InputGrid, Quantizer, Use
from validator.weights.deviation import Deviation
from validator.weights.excuse import EQUALIZED, RESCALED, Excuse, Grounds
from validator.weights.measure import HALF_STEP, Cells, GridComparison, power
from validator.weights.outcomes import wrong_outcome
from validator.weights.pair import WeightPair
from validator.weights.peers import Peers
from validator.weights.thresholds import MAX_UNANNOUNCED_POWER
from validator.weights.verdict import State, Verdict

# Values. A straight line fits fewer than this by chance.
MIN_LINE_VALUES = 6
# Share of the difference's power that a straight line may leave, to count as its cause. A correction follows the data,
# so a line leaves nearly all of it. Among fewer values the line must fit all but exactly.
LEFT_BY_LINE = 1e-2
LEFT_BY_SHORT_LINE = 1e-6
# Share of the difference's power that an offset must have to be mentioned.
NOTABLE_OFFSET = 1e-2
# Share of the difference's power that sorting both sides may leave, if one is a reordering of the other.
LEFT_BY_SORTING = 1e-4
# Steps. A bias that is scaled with its weight is rounded twice, so a few of its values may be off by this much.
MAX_STRAY_STEPS = 2
# Share of the values that must be far off for a pattern to be looked for.
PATTERN_SHARE = 0.25
# A correction lands exactly on zero, from this many steps away, only by rare chance. So it does not for this share of
# the values, and at least this many.
ZEROED_FROM_STEPS = 100
ZEROED_SHARE = 0.25
MIN_ZEROED = 2
# Power, relative to the bias's own (10 dB). A bias that moved by more was replaced rather than nudged.
GROSS_CHANGE = 0.1
# Values. A shorter bias can match another layer's, or a rearrangement of itself, by chance.
MIN_DIAGNOSED = 16
# Standard deviations. One channel's correction may lie this far out, which matters to a bias of few channels.
CHANCE_SIGMAS = 3

_CORRECTED = Excuse(Grounds.BIAS_CORRECTION, "corrected", proven=True)
_MOVED_FAR = Excuse(Grounds.BIAS_CORRECTION, "bias correction seldom moves a bias by more than its size")
_ONE_OF_FEW = Excuse(Grounds.BIAS_CORRECTION, "most other biases stayed, and bias correction seldom moves one so far")
_BEYOND_ROUNDING = Excuse(Grounds.BIAS_CORRECTION, "it moved by more than its layer's rounding gives cause to correct")
_WITH_ITS_WEIGHT = Excuse(Grounds.REWRITE, "the weight of its layer differs too")


def explain(bias: Counterpart, use: Use, quantizer: Quantizer, peers: Peers) -> Excuse | None:
    """Prove a bias to be corrected if:

    1. its layer's weight or input is quantized;
    2. the weight was tuned or rescaled, or the model was calibrated by a tool that may correct biases;
    3. it moved throughout, and is not zeroed, reordered, a linear function of its source, or another layer's;
    4. it moved by less than its own size, and by less than a tenth of that unless most other biases moved too;
    5. it moved by no more than the rounding of its layer can shift the outputs' means.

    One that breaks 3 is given its fault. So is one that breaks 2, unless it moved only a little. Without 4 or 5 the
    excuse is not proven, and a bias that moved alone beside a plainly rounded weight is wrong.
    """
    if use.weight is None:
        return None
    verdict = bias.verdict
    weight_changed = not use.weight.verdict.exact or use.weight.explanation in RESCALED
    if not use.is_corrigible:
        return _WITH_ITS_WEIGHT if not use.weight.verdict.sound and verdict.state is State.WRONG else None
    pair = bias.pair
    obstacle = "" if weight_changed else _why_not_corrected(quantizer)
    diagnosis = _fault(pair, verdict, weight_changed=weight_changed)
    if diagnosis is None and _has_moved_by(verdict, GROSS_CHANGE) and bias.size >= MIN_DIAGNOSED:
        sought = peers.diagnose(pair, verdict)
        diagnosis = sought if sought.reproduced else None
    has_moved_much = _has_moved_by(verdict, MAX_UNANNOUNCED_POWER)
    moved = peers.biases_moved if has_moved_much else []
    is_one_of_few = sum(moved) < len(moved) / 2
    # Tuning changes the biases of single layers, and so does the absorption of high biases after equalization.
    if is_one_of_few and sum(moved) == 1 and use.weight.verdict.exact and use.weight.explanation != EQUALIZED:
        obstacle = obstacle or "every other bias stayed"
    if diagnosis is None and obstacle and bias.is_certain and has_moved_much:
        diagnosis = Diagnosis(Cause.BIAS_NOT_CORRECTED, f"no bias correction moved it, since {obstacle}")
    if diagnosis:
        bias.fault = wrong_outcome(pair, verdict, diagnosis).finding
        return None
    if obstacle:
        return Excuse(Grounds.BIAS_CORRECTION, f"it moved, though {obstacle}")
    if verdict.sqnr_db is not None and verdict.sqnr_db <= 0:
        return _MOVED_FAR
    if is_one_of_few:
        return _ONE_OF_FEW
    # NNCF takes the mean input for every tap of a kernel, and so also "corrects" a little for the padding.
    grid, error = use.input_grid, verdict.deviation
    if grid and error and (has_moved_much or not grid.is_padded) and error.noise > _most_power(error, use.weight, grid):
        return _BEYOND_ROUNDING
    return _CORRECTED


def _most_power(error: Deviation, weight: Counterpart, grid: InputGrid) -> float:
    """Bound the sum of the squared corrections of a layer's channels.

    A correction undoes dW m + W dm, where m is the mean input and d an error of rounding. Those errors are independent
    of what they multiply, so the powers add up, and no mean lies beyond the input's range. The bias is rounded too.
    """
    as_it_runs = weight.rounded_as_it_runs()
    sqnr_db = as_it_runs[0] if as_it_runs else weight.verdict.sqnr_db
    noise_share = 0.0 if sqnr_db is None else 10 ** (-sqnr_db / 10)
    signal = sum(power(chunk.astype(np.float64)) for chunk in weight.pair.expected.chunks())
    shift = signal * (noise_share * grid.peak**2 + grid.step**2 / 12)
    own_rounding = error.noise * (HALF_STEP / max(error.rms_steps, HALF_STEP)) ** 2
    return shift * (1 + CHANCE_SIGMAS**2 / error.codes.total) + own_rounding


def _why_not_corrected(quantizer: Quantizer) -> str:
    if not quantizer.is_calibrated():
        return "nothing was calibrated"
    return "" if quantizer.corrects_biases else "its quantizer corrects no bias"


def _has_moved_by(verdict: Verdict, share: float) -> bool:
    error = verdict.deviation
    return error is not None and error.noise > share * error.signal


def _fault(pair: WeightPair, verdict: Verdict, *, weight_changed: bool) -> Diagnosis | None:
    """Diagnose a bias, or give None if bias correction can have done this to it."""
    error = verdict.deviation
    if error is None or (verdict.other_scales and not weight_changed):
        return verdict.diagnosis
    size = error.codes.total
    if verdict.local:
        # Beside a tuned or rescaled weight, a few values may move a little and the rest stay within the slack.
        is_small = weight_changed and error.noise < error.signal / size
        return None if is_small or error.max_steps <= MAX_STRAY_STEPS else UNDIAGNOSED
    if not 2 <= size <= CHUNK or error.far.total < int(PATTERN_SHARE * size):
        return None
    comparison = GridComparison(pair)
    cells = comparison.cells(whole(comparison.shape))
    if not np.isfinite(cells.decoded).all():
        return UNDIAGNOSED
    return _zeroed(cells) or _scaled(cells, error) or _reordered(cells, is_uniform=comparison.stored.grid.uniform)


def _zeroed(cells: Cells) -> Diagnosis | None:
    if not cells.decoded.any():
        return Diagnosis(Cause.BIAS_ZEROED)
    zeroed = np.count_nonzero((cells.decoded == 0) & (cells.steps > ZEROED_FROM_STEPS))
    if zeroed >= max(MIN_ZEROED, ZEROED_SHARE * cells.decoded.size):
        return Diagnosis(Cause.BIAS_PARTLY_ZEROED)
    return None


def _scaled(cells: Cells, error: Deviation) -> Diagnosis | None:
    """See whether one straight line accounts for the difference."""
    decoded = cells.decoded.astype(np.float64).ravel()
    expected = cells.expected.astype(np.float64).ravel()
    if decoded.size <= 2:
        return None
    slope = _slope(decoded - decoded.mean(), expected - expected.mean())
    offset = float(decoded.mean() - slope * expected.mean())
    allowed = LEFT_BY_LINE if decoded.size >= MIN_LINE_VALUES else LEFT_BY_SHORT_LINE
    if not power(decoded - slope * expected - offset) < allowed * power(decoded - expected):
        return None
    detail = f"{round(slope, 3):g} times the source's"
    if offset**2 * decoded.size > NOTABLE_OFFSET * error.noise:
        detail += f", plus {offset:.3g}"
    return Diagnosis(Cause.BIAS_SCALED, detail)


def _slope(decoded: Array, expected: Array) -> float:
    return float(np.vdot(decoded, expected) / np.vdot(expected, expected))


def _reordered(cells: Cells, *, is_uniform: bool) -> Diagnosis | None:
    left = np.sort(cells.codes, None) - np.sort(cells.position, None)
    rounding = HALF_STEP if is_uniform else 0.0
    if np.abs(left).max() <= rounding or power(left) < LEFT_BY_SORTING * power(cells.codes - cells.position):
        return Diagnosis(Cause.BIAS_REORDERED)
    return None


def multiple_of_source(pair: WeightPair) -> float | None:
    """Find the one factor by which all of a bias is off, if there is one."""
    if not MIN_LINE_VALUES <= pair.size <= CHUNK:
        return None
    decoded = pair.stored.values().array()
    expected = pair.expected.array()
    ratio = _slope(decoded, expected)
    if power(decoded - ratio * expected) < LEFT_BY_LINE * power(decoded - expected):
        return ratio
    return None
