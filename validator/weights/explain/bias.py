"""Bias correction moves every value of a bias, by amounts that depend on the data. What can it not have done?"""

from __future__ import annotations

import numpy as np

from validator.tensors.lazy import Array, boxes, broadcast_index, whole
from validator.weights.causes import Cause, Diagnosis
from validator.weights.correspond import Counterpart, InputGrid, Quantizer, Use
from validator.weights.deviation import Deviation
from validator.weights.excuse import RESCALED, Excuse, Grounds
from validator.weights.measure import HALF_STEP, Cells, GridComparison, power
from validator.weights.outcomes import wrong_outcome
from validator.weights.peers import Peers
from validator.weights.thresholds import MAX_UNANNOUNCED_POWER
from validator.weights.verdict import State, Verdict

# Share of the difference's power that a straight line may leave, to count as its cause. A correction follows the data,
# so a line leaves nearly all of it. Among fewer than so many values the line must fit all but exactly.
LEFT_BY_LINE = 1e-2
LEFT_BY_SHORT_LINE = 1e-6
MIN_LINE_VALUES = 6
# Share of the difference's power that sorting both sides may leave, if one is a reordering of the other.
LEFT_BY_SORTING = 1e-4
# Steps. A bias that is scaled with its weight is rounded twice, so a few of its values may be off by this much.
MAX_STRAY_STEPS = 2
# Share of the values that must be far off for a pattern to be looked for, or zeroed for that to be the pattern.
PATTERN_SHARE = 0.25
# Steps. A correction lands exactly on zero from so far away only by rare chance, and not twice.
ZEROED_FROM_STEPS = 100
# Values. A shorter bias can match another layer's by chance.
MIN_DIAGNOSED = 16
# Standard deviations. One channel's correction may lie this far out, which matters to a bias of few channels.
CHANCE_SIGMAS = 3
# Probability that noise on one bias passes for a correction. A model has up to some hundred.
CHANCE_OF_A_SIGN = 1e-4
# Share of a range's peak by which the means of the inputs differ. In trained models the peak is a rare outlier.
SPREAD_OF_MEANS = 1 / 16
# Ratio. NNCF's fast correction, which errs at padded borders, gives up if a value would move by so many times its size.
MAX_FAST_SHIFT = 2

_CORRECTED = Excuse(Grounds.BIAS_CORRECTION, "corrected", proven=True)
_WITH_ITS_WEIGHT = Excuse(Grounds.REWRITE, "the weight of its layer differs too")


class _Shift:
    """How a bias moved. A correction undoes dW m + W dm, where m is the mean input and d an error of rounding."""

    def __init__(self, bias: Counterpart, weight: Counterpart, grid: InputGrid | None) -> None:
        self.grid, self.inputs = grid, weight.pair.size / bias.pair.size
        self.cells = cells = GridComparison(bias.pair).cells(whole(bias.pair.expected.shape))
        self.response, self.weight_power, self.error_power = _rounding_of(weight, bias.pair.size)
        doubt = bias.pair.uncertainty.array() if bias.pair.uncertainty else 0
        beyond_own_rounding = 1 - HALF_STEP / np.maximum(cells.steps, HALF_STEP)
        self.moved = ((cells.error - cells.error.clip(-doubt, doubt)) * beyond_own_rounding).ravel()
        self.mean = np.nan_to_num(-_slope(self.moved, self.response))

    def unexplained(self, peak: float) -> float:
        """Give the power of the shift that one mean for all inputs leaves, if it lies within this peak."""
        return power(self.moved + np.clip(self.mean, -peak, peak) * self.response)

    def explicable(self, spread: float) -> float:
        """Give the power of a correction for means that differ by this share of the peak, and are each a step off."""
        if self.grid:
            total = self.error_power * (spread * self.grid.peak) ** 2 + self.weight_power * self.grid.step**2
        else:  # with no range to go by, the bias counts as weights, and a step is the root of 12 times their error
            total = 12 * self.error_power * (power(self.cells.expected) / self.weight_power + 1 / self.inputs)
        return float(total * (1 + CHANCE_SIGMAS**2 / self.moved.size))


def explain(bias: Counterpart, use: Use, quantizer: Quantizer, peers: Peers) -> Excuse | None:
    """Prove a bias to be corrected if:

    1. its layer's weight or input is quantized;
    2. the weight was tuned, or the model was calibrated by a tool that may correct biases;
    3. it moved throughout, and is not zeroed, reordered or a linear function of its source;
    4. what one mean input leaves of the shift is within half a step of the inputs, or a step and a tenth of the bias.

    One that breaks 3 is wrong. So is one that breaks 2 or 4 by over a tenth of its size, unless some bias shows that
    the tool did correct, and means as wide as the range would explain it. Damage to another bias cannot show that.
    """
    weight, verdict, error, grid = use.weight, bias.verdict, bias.verdict.deviation, use.input_grid
    if weight is None or error is None:
        return None
    if not (use.is_corrigible and (weight.verdict.sound or weight.verdict.differs)):
        return _WITH_ITS_WEIGHT if not weight.verdict.sound and verdict.state is State.WRONG else None
    is_tuned, is_rescaled = not weight.verdict.exact, weight.explanation in RESCALED
    is_rounded_twice = is_rescaled and error.max_steps <= MAX_STRAY_STEPS
    obstacle = "" if is_tuned or is_rounded_twice else _why_not_corrected(quantizer)
    shift = _Shift(bias, weight, grid)
    cells, left = shift.cells, shift.unexplained(grid.peak if grid and not obstacle else 0)
    tenth, step = MAX_UNANNOUNCED_POWER * error.signal, shift.explicable(SPREAD_OF_MEANS)
    may_be_padding = grid and grid.is_padded and (np.abs(cells.error) < MAX_FAST_SHIFT * np.abs(cells.expected)).all()
    is_proven = not obstacle and left <= max(HALF_STEP**2 * step, tenth if may_be_padding else min(tenth, step))
    reason = f"it moved, though {obstacle}" if obstacle else "it moved by more than its layer's rounding explains"

    diagnosis = _pattern(verdict, error, cells, may_stray=(is_tuned or is_rescaled) and is_proven)
    if not diagnosis and weight.verdict.state is State.WRONG:
        return _WITH_ITS_WEIGHT
    is_gross = not (diagnosis or is_proven) and bias.is_certain and left > tenth
    if is_gross and bias.pair.size >= MIN_DIAGNOSED and (sought := peers.diagnose(bias.pair, verdict)).reproduced:
        diagnosis = sought
    elif is_gross and (obstacle or not (may_be_padding or _may_be_correction(shift, left, peers))):
        diagnosis = Diagnosis(Cause.BIAS_NOT_CORRECTED, reason)
    if diagnosis:
        bias.fault = wrong_outcome(bias.pair, verdict, diagnosis).finding
        return None
    return _CORRECTED if is_proven else Excuse(Grounds.BIAS_CORRECTION, reason)


def _rounding_of(weight: Counterpart, channels: int) -> tuple[Array, float, float]:
    """Give dW 1, by which each output is off if all inputs are 1, and the powers of W and of dW."""
    pair = weight.pair
    outputs = pair.channels.outputs if pair.channels else (1,) * len(pair.expected.shape)
    inputs = tuple(axis for axis, size in enumerate(outputs) if size == 1)
    response, powers = np.zeros(outputs), np.zeros(2)
    for box in boxes(pair.expected.shape):
        values = pair.expected.full(box).astype(np.float64)
        errors = pair.stored.values().full(box) - values
        response[broadcast_index(outputs, box)] += errors.sum(inputs, keepdims=True)
        powers += power(values), power(errors)
    if (as_it_runs := weight.rounded_as_it_runs()) and as_it_runs[0] is not None:
        powers[1] += powers[0] / 10 ** (as_it_runs[0] / 10)
    return response.ravel() if response.size == channels else np.zeros(channels), powers[0], powers[1]


def _may_be_correction(shift: _Shift, left: float, peers: Peers) -> bool:
    return left <= shift.explicable(spread=1) and peers.any_shows(_corrects)


def _corrects(bias: Counterpart) -> bool:
    """Whether a bias moved against its weight's rounding beyond chance, as it does for inputs of a positive mean."""
    weight = bias.use().weight if bias.verdict.deviation else None
    if weight is None or not weight.verdict.sound:
        return False
    shift = _Shift(bias, weight, None)
    left = np.divide(shift.unexplained(np.inf), shift.unexplained(0))
    return bool(shift.mean > 0 and left ** ((bias.pair.size - 1) / 2) < CHANCE_OF_A_SIGN)


def _why_not_corrected(quantizer: Quantizer) -> str:
    if not quantizer.is_calibrated():
        return "nothing was calibrated"
    return "" if quantizer.corrects_biases else "its quantizer corrects no bias"


def _pattern(verdict: Verdict, error: Deviation, cells: Cells, *, may_stray: bool) -> Diagnosis | None:
    """Find what no correction does. Beside a changed weight, a few values may stray by less than a typical one."""
    if error.decodes_to_non_finite or (verdict.other_scales and not may_stray):
        return verdict.diagnosis
    if verdict.local:
        is_small = may_stray and error.noise < error.signal / cells.error.size
        return None if is_small or error.max_steps <= MAX_STRAY_STEPS else verdict.diagnosis
    if error.far.total < int(PATTERN_SHARE * cells.error.size):
        return None
    return _zeroed(cells) or _scaled(cells) or _reordered(cells)


def _zeroed(cells: Cells) -> Diagnosis | None:
    zeroed = np.count_nonzero((cells.decoded == 0) & (cells.steps > ZEROED_FROM_STEPS))
    if not cells.decoded.any():
        return Diagnosis(Cause.BIAS_ZEROED)
    return Diagnosis(Cause.BIAS_PARTLY_ZEROED) if zeroed >= max(2, PATTERN_SHARE * cells.decoded.size) else None


def _scaled(cells: Cells) -> Diagnosis | None:
    """See whether one straight line accounts for the difference."""
    decoded, expected = cells.decoded.astype(np.float64), cells.expected.astype(np.float64)
    slope = _slope(decoded, expected - expected.mean())
    offset = float(decoded.mean() - slope * expected.mean())
    allowed = (LEFT_BY_LINE if decoded.size >= MIN_LINE_VALUES else LEFT_BY_SHORT_LINE) * power(cells.error)
    if decoded.size <= 2 or not power(decoded - slope * expected - offset) < allowed:
        return None
    plus = f", plus {offset:.3g}" if offset**2 * decoded.size > allowed else ""
    return Diagnosis(Cause.BIAS_SCALED, f"{round(slope, 3):g} times the source's{plus}")


def _slope(decoded: Array, expected: Array) -> float:
    return float(np.vdot(decoded, expected) / np.vdot(expected, expected))


def _reordered(cells: Cells) -> Diagnosis | None:
    codes, position = np.sort(cells.codes, None), np.sort(cells.position, None)
    is_sorted_away = power(codes - position) < LEFT_BY_SORTING * power(cells.codes - cells.position)
    return Diagnosis(Cause.BIAS_REORDERED) if is_sorted_away or np.array_equal(codes, np.rint(position)) else None
