"""Bias correction moves every value of a bias, by amounts that depend on the data. What can it not have done?"""

from __future__ import annotations

from math import prod

import numpy as np

from validator.formats.onnx.match.layers import Layers
from validator.formats.onnx.match.matching import Match
from validator.formats.onnx.match.operands import Operand
from validator.formats.onnx.schemes import operator_of
from validator.formats.onnx.schemes.linear import QUANTIZERS
from validator.formats.onnx.schemes.site import Family
from validator.tensors.lazy import CHUNK, Array, whole
from validator.weights.decide import ODDS, Verdict
from validator.weights.measure import Comparison, energy

# A straight line fits fewer values than this by chance.
ENOUGH = 6


def is_calibrated(layers: Layers) -> bool:
    """Whether activations are rounded on fixed ranges. Only then had the quantizer data to correct a bias with."""
    families = {operator.family for node in layers.nodes if (operator := operator_of(node))}
    return bool(families & {Family.QOPERATOR, Family.BLOCK_FLOAT}) or any(
        node.op in QUANTIZERS for node in layers.nodes
    )


def is_corrigible(match: Match, layers: Layers) -> bool:
    """Only a layer whose weight or input is quantized has an error for its bias to correct."""
    weight, data = match.target.weight, match.target.data
    rounded = layers.origin(data) is not data and data and data.producer and operator_of(data.producer)
    return bool(rounded or (weight and weight.is_quantized))


def is_added_again(operand: Operand) -> bool:
    """Whether the layer has more biases than its source, and each is the source's."""
    source, match = operand.source, operand.match
    if match is None or match.folded or not 0 < len(match.source.biases) < len(match.target.biases):
        return False
    values = source.open().values().reshaped((source.size,))
    return all(
        bias.constant.size == source.size
        and Comparison(bias.constant.open().reshaped(values.shape), values, source.tensor.dtype).rounded()
        for bias in match.target.biases
    )


def fault(verdict: Verdict, comparison: Comparison, tuned: bool) -> str | None:
    """The cause (empty if it has no name), or None if bias correction can have done this."""
    deviation = verdict.deviation
    if deviation is None:
        return ""
    if verdict.local:
        # Beside a tuned or rescaled weight, a few values may move a little and the rest stay within the slack.
        small = tuned and deviation.noise * deviation.count < deviation.signal
        return None if small or deviation.max_steps <= 2 else ""
    if not 2 <= deviation.count <= CHUNK or 2 * deviation.far < deviation.count // 2:
        return None
    cells = comparison.cells(whole(comparison.found.shape))
    if not np.isfinite(cells.found).all():
        return ""
    if not cells.found.any():
        return "the bias is all zero"
    if 4 * np.count_nonzero((cells.found == 0) & (cells.steps > ODDS)) >= max(8, deviation.count):
        return "part of the bias is zeroed"
    if line := _line(cells.found, cells.expected):
        slope, offset = line
        plus = f", plus {offset:.3g}" if (offset * deviation.count**0.5) ** 2 * ODDS > deviation.noise else ""
        return f"it is {round(slope, 3):g} times the source's{plus}"
    ours, theirs = np.sort(cells.codes, None), np.sort(cells.position, None)
    if energy(ours - theirs) * ODDS**2 < energy(cells.codes - cells.position) or np.abs(ours - theirs).max() <= (
        0.5 * comparison.found.grid.uniform
    ):
        return "its values are the source's in another order"
    return None


def _line(found: Array, expected: Array) -> tuple[float, float] | None:
    """Slope and offset, if one straight line accounts for the difference. A correction follows the data instead."""
    found, expected = found.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    ours, theirs = found - found.mean(), expected - expected.mean()
    slope = float(ours.dot(theirs) / theirs.dot(theirs))
    rest, moved = energy(ours - slope * theirs), energy(found - expected)
    straight = rest * ODDS ** (1 if found.size >= ENOUGH else 3) < moved and found.size > 2
    return (slope, float(found.mean() - slope * expected.mean())) if straight else None


def multiple_of_source(comparison: Comparison) -> float | None:
    """The one factor by which all of a bias is off, if any."""
    if not ENOUGH <= prod(comparison.found.shape) <= CHUNK:
        return None
    found, expected = comparison.found.values().array(), comparison.expected.array()
    ratio = float(np.vdot(found, expected) / np.vdot(expected, expected))
    return ratio if energy(found - ratio * expected) * ODDS < energy(found - expected) else None
