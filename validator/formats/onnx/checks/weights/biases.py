"""Bias correction moves every value of a bias, by amounts that depend on the data. What can it not have done?"""

from __future__ import annotations

import numpy as np

from validator.formats.onnx.match.layers import Layers
from validator.formats.onnx.match.matching import Match
from validator.formats.onnx.match.operands import Operand
from validator.formats.onnx.schemes import operator_of
from validator.formats.onnx.schemes.linear import QUANTIZERS
from validator.formats.onnx.schemes.site import Family
from validator.tensors.lazy import CHUNK, Array, whole
from validator.weights.causes import UNDIAGNOSED, Cause, Diagnosis
from validator.weights.decide import decide
from validator.weights.deviation import Deviation
from validator.weights.measure import HALF_STEP, Cells, GridComparison, power
from validator.weights.pair import WeightPair
from validator.weights.verdict import Verdict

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


def is_calibrated(layers: Layers) -> bool:
    """Whether activations are rounded on fixed ranges. Only then had the quantizer data to correct a bias with."""
    for node in layers.nodes:
        operator = operator_of(node)
        if node.op in QUANTIZERS or (operator and operator.family in (Family.QOPERATOR, Family.BLOCK_FLOAT)):
            return True
    return False


def is_corrigible(match: Match, layers: Layers) -> bool:
    """Only a layer whose weight or input is quantized has an error for its bias to correct."""
    weight = match.target.weight
    if weight and weight.is_quantized:
        return True
    data = match.target.data
    if data is None or data.producer is None or layers.origin(data) is data:
        return False
    return operator_of(data.producer) is not None


def is_added_again(operand: Operand) -> bool:
    """Whether the layer has more biases than its source, and each is the source's."""
    source = operand.source
    match = operand.match
    if match is None or match.folded or not 0 < len(match.source.biases) < len(match.target.biases):
        return False
    values = source.open().values().reshaped((source.size,))
    for bias in match.target.biases:
        if bias.constant.size != source.size:
            return False
        stored = bias.constant.open().reshaped(values.shape)
        if not decide(WeightPair(source.stored.name, values, source.tensor.dtype, stored)).exact:
            return False
    return True


def is_gross(verdict: Verdict) -> bool:
    error = verdict.deviation
    return error is not None and error.noise > GROSS_CHANGE * error.signal


def fault(pair: WeightPair, verdict: Verdict, *, weight_changed: bool) -> Diagnosis | None:
    """Diagnose a bias, or give None if bias correction can have done this to it."""
    error = verdict.deviation
    if error is None:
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
