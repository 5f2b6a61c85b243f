"""Differences that sound tools make on purpose, and differences that prove nothing."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

import numpy as np

from validator.formats.onnx.graph import Value
from validator.formats.onnx.layers import Layer
from validator.formats.onnx.matching import Match, Matching
from validator.metrics.rounding import Comparison, energy
from validator.steps.weights.diagnosis import is_clamped
from validator.steps.weights.judge import FEW, ODDS, Verdict
from validator.tensors.lazy import CHUNK, Lazy, boxes

# exp() of anything below this is 0 in float32, so every such number masks a score equally well.
MASKS = -104.0
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Pow"})
_BOUNDS = frozenset({"Clip", "Max", "Min", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"})
_NORMALIZES = ("Softmax", "Attention", "ArgMax", "TopK", "ReduceMax")
_MAX_VISITS = 200


def is_mask(comparison: Comparison, layer: Layer | None) -> bool:
    """Whether all that changed are stand-ins for infinity, which any other large number replaces."""
    if layer and layer.kind in _BOUNDS and is_clamped(comparison):
        return True
    sentinel = True
    for box in boxes(comparison.found.shape):
        cells = comparison.cells(box)
        found, expected = cells.found[cells.steps > 1], cells.expected[cells.steps > 1]
        if not ((found < MASKS) & (expected < MASKS)).all():
            return False
        sentinel = sentinel and bool((expected <= -1e38).all())
    return sentinel or (layer is not None and _feeds_softmax(layer.output))


def _feeds_softmax(value: Value | None) -> bool:
    pending, seen = [value], {value}
    for current in pending:
        for node in current.consumers if current and len(seen) < _MAX_VISITS else ():
            if node.op.endswith(_NORMALIZES):
                return True
            if node.output not in seen and node.op not in ("MatMul", "Gemm", "Conv"):
                seen.add(node.output)
                pending.append(node.output)
    return False


def bias_fault(verdict: Verdict, comparison: Comparison, others: Iterable[tuple[str, Lazy]], tuned: bool) -> str | None:
    """Bias correction moves every value, by amounts that depend on the data. Name what it cannot have done."""
    deviation = verdict.deviation
    if deviation is None:
        return ""
    if verdict.local:
        # Beside a tuned or rescaled weight, a few values may move a little and the rest stay within the slack.
        small = tuned and deviation.noise * deviation.count < deviation.signal
        return None if small or deviation.max_steps <= 2 else ""
    if deviation.count > CHUNK or deviation.count < 2:
        return None
    found, expected = comparison.found.values().array(), comparison.expected.array()
    if not np.isfinite(found).all():
        return ""
    if not found.any():
        return "the bias is all zero" if deviation.far > deviation.count / 2 else None
    if (ratio := multiple_of_source(comparison)) is not None:
        return f"it is {ratio:.3g} times the source's"
    if deviation.far > deviation.count / 2:
        for name, other in others:
            if comparison.against(other).rounded():
                return f"it holds another layer's bias, {name}"
        if comparison.found.is_float and np.array_equal(np.sort(found, None), np.sort(expected, None)):
            return "its values are the source's in another order"
    return None


def multiple_of_source(comparison: Comparison) -> float | None:
    """The one number by which all of a bias is off, if any. A correction follows the data, and is never that."""
    if not 8 <= prod(comparison.found.shape) <= CHUNK:
        return None
    found, expected = comparison.found.values().array(), comparison.expected.array()
    ratio = float(np.vdot(found, expected) / np.vdot(expected, expected))
    return (
        ratio if energy(found - ratio * expected) * ODDS < energy(found - expected) and abs(ratio - 1) > FEW else None
    )


def is_rotated(comparison: Comparison) -> bool:
    """QuaRot multiplies weights by an orthogonal matrix, which changes every value but keeps the rows' lengths."""
    shape = comparison.found.shape
    if len(shape) != 2:
        return False
    lengths = [np.zeros((2, size)) for size in shape]
    for box in boxes(shape):
        squares = np.square([comparison.found.decode(box), comparison.expected.full(box)], dtype=np.float64)
        for axis, (start, stop) in enumerate(box):
            lengths[axis][:, start:stop] += squares.sum(2 - axis)
    # Unrelated rows would differ by as much as the rows do among themselves.
    return any(
        np.std(found - expected) < np.std(expected) / 3 and abs(found.sum() / expected.sum() - 1) < FEW
        for found, expected in lengths
    )


def is_corrigible(match: Match, pairs: Matching) -> bool:
    """Only a layer whose weight or input is quantized has an error for its bias to correct."""
    weight, data = match.target.weight, match.target.data
    return bool(weight and weight.is_quantized) or (pairs.target.origin(data) is not data and not _only_cast(data))


def _only_cast(value: Value | None) -> bool:
    return value is not None and value.producer is not None and value.producer.op in ("Cast", "Identity", "Dropout")


def beside_rewrite(match: Match, pairs: Matching) -> bool:
    """Whether elementwise arithmetic next to this layer came or went, and may have been merged into its constant."""
    for layers, layer in ((pairs.source, match.source), (pairs.target, match.target)):
        before, after = layers.origin(layer.data), layers.reader(layer.output)
        for neighbour in (layers.at(before.producer if before else None), layers.at(after[0] if after else None)):
            if neighbour and neighbour not in pairs.taken and neighbour.kind in _ARITHMETIC:
                return True
    return False
