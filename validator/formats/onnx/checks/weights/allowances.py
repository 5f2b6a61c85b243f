"""Differences that sound tools make on purpose, and differences that prove nothing."""

from __future__ import annotations

import numpy as np

from validator.formats.onnx.file.model import Value
from validator.formats.onnx.match.layers import HEAVY, KINDS, Layer, Layers
from validator.formats.onnx.match.matching import Match, Matching
from validator.formats.onnx.match.operands import Operand, Role
from validator.tensors.lazy import boxes
from validator.weights.decide import FEW
from validator.weights.diagnose import is_clamped
from validator.weights.measure import Comparison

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


def was_turned(operand: Operand, pairs: Matching) -> bool:
    """Whether an elementwise layer gets its input through other Transposes than in the source."""
    match = operand.match
    if match is None or operand.role is Role.WEIGHT:
        return False
    return _transposes(pairs.source, match.source) != _transposes(pairs.target, match.target)


def _transposes(layers: Layers, layer: Layer) -> list[list[int] | None]:
    perms, value = [], layer.data
    for _ in range(_MAX_VISITS):
        node = value.producer if value else None
        op, inputs = layers.acts_as(node) if node else ("", [])
        if node is None or KINDS.get(op, op) in HEAVY:
            break
        if op == "Transpose":
            perms.append(node.integers("perm"))
        value = next((read for read in inputs if read and not layers.constants.get(read)), None)
    return perms


def beside_rewrite(match: Match, pairs: Matching) -> bool:
    """Whether elementwise arithmetic next to this layer came or went, and may have been merged into its constant."""
    for layers, layer in ((pairs.source, match.source), (pairs.target, match.target)):
        before, after = layers.origin(layer.data), layers.reader(layer.output)
        for neighbour in (layers.at(before.producer if before else None), layers.at(after[0] if after else None)):
            if neighbour and neighbour not in pairs.taken and neighbour.kind in _ARITHMETIC:
                return True
    return False
