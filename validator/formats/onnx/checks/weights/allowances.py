"""Differences that sound tools make on purpose, and differences that prove nothing."""

from __future__ import annotations

from validator.formats.onnx.file.model import Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.match.layers import HEAVY, KINDS, Layer, Layers
from validator.formats.onnx.match.matching import Match, Matching
from validator.formats.onnx.match.operands import Operand, Role
from validator.tensors.lazy import boxes
from validator.weights.diagnose import is_clamped
from validator.weights.measure import GridComparison

# exp() of anything below this is 0 in float32, so every such number masks a score equally well.
MASKS_BELOW = -104.0
# Exporters write float32's lowest number, or nearly, where they mean minus infinity.
INFINITE_BELOW = -1e38
# Nodes. How far a search goes through the graph.
MAX_VISITS = 200
# Operators to which a masked score is as good as absent.
_IGNORE_MASKED = ("Softmax", "Attention", "ArgMax", "TopK", "ReduceMax")


def is_mask(comparison: GridComparison, layer: Layer | None) -> bool:
    """Whether all that changed are stand-ins for infinity, which any other large number replaces."""
    if layer and layer.kind in traits.BOUNDING and is_clamped(comparison):
        return True
    all_infinite = True
    for box in boxes(comparison.shape):
        cells = comparison.cells(box)
        changed = cells.steps > 1
        expected = cells.expected[changed]
        if not ((cells.decoded[changed] < MASKS_BELOW) & (expected < MASKS_BELOW)).all():
            return False
        all_infinite &= bool((expected <= INFINITE_BELOW).all())
    return all_infinite or (layer is not None and _feeds_softmax(layer.output))


def _feeds_softmax(value: Value | None) -> bool:
    pending = [value] if value else []
    seen = set(pending)
    for current in pending:
        if len(seen) >= MAX_VISITS:
            break
        for node in current.consumers:
            if node.op.endswith(_IGNORE_MASKED):
                return True
            if node.output and node.output not in seen and node.op not in traits.WEIGHTED:
                seen.add(node.output)
                pending.append(node.output)
    return False


def may_be_transposed(operand: Operand, matching: Matching) -> bool:
    """Whether an elementwise layer gets its input through other Transposes than in the source."""
    match = operand.match
    if match is None or operand.role is Role.WEIGHT:
        return False
    return _transposes_before(matching.source, match.source) != _transposes_before(matching.target, match.target)


def _transposes_before(layers: Layers, layer: Layer) -> list[list[int] | None]:
    perms = []
    value = layer.data
    for _ in range(MAX_VISITS):
        if value is None or value.producer is None:
            break
        op, inputs = layers.acts_as(value.producer)
        if KINDS.get(op, op) in HEAVY:
            break
        if op == "Transpose":
            perms.append(value.producer.integers("perm"))
        value = next((read for read in inputs if read and not layers.constants.get(read)), None)
    return perms


def is_beside_rewrite(match: Match, matching: Matching) -> bool:
    """Whether elementwise arithmetic next to this layer came or went, and may have been merged into its constant."""
    neighbours = _neighbours(matching.target, match.target)
    went = [layer for layer in _neighbours(matching.source, match.source) if not _was_fused(layer, neighbours)]
    return any(layer.kind in traits.ARITHMETIC and layer not in matching.taken for layer in (*went, *neighbours))


def _was_fused(layer: Layer, candidates: list[Layer]) -> bool:
    """Whether a fused normalization holds the layer's constants, which then were not merged into anything else."""
    norms = [norm for norm in candidates if norm.kind in traits.NORMALIZATIONS]
    held = {constant.stored.name for norm in norms for constant in norm.constants}
    return all(constant.stored.name in held for constant in layer.constants)


def _neighbours(layers: Layers, layer: Layer) -> list[Layer]:
    nodes = []
    if before := layers.origin(layer.data):
        nodes.append(before.producer)
    if after := layers.reader(layer.output):
        nodes.append(after[0])
    return [neighbour for node in nodes if (neighbour := layers.at(node))]
