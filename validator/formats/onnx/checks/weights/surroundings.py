"""What the graph around a tensor says about it."""

from __future__ import annotations

from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.walk import upstream
from validator.formats.onnx.match.layers import HEAVY, KINDS, Layer, Layers
from validator.formats.onnx.match.matching import Match, Matching
from validator.formats.onnx.match.operands import Operand, Role
from validator.formats.onnx.schemes import float_op, operator_of, sites
from validator.formats.onnx.schemes.linear import DEQUANTIZERS
from validator.tensors.encoded import Grid
from validator.weights.correspond import InputGrid

# Nodes. How far a search goes through the graph.
MAX_VISITS = 200
# Operators to which a masked score is as good as absent.
_IGNORE_MASKED = ("Softmax", "Attention", "ArgMax", "TopK", "ReduceMax")


def place_of(operand: Operand) -> str:
    """Say where a tensor is used."""
    place = operand.match.source.node.label if operand.match else ""
    readers = operand.source.stored.consumers
    if place and operand.role is Role.BIAS and [node.op for node in readers] == ["Add"]:
        place = f"{readers[0].label}, after {place}"
    if operand.match and _was_fused_into_attention(operand.match):
        place = f"{place}, fused into {operand.match.target.node.label}"
    if transpose := _last_transpose(operand):
        place = f"{place}, through {transpose.label}"
    return place


def _was_fused_into_attention(match: Match) -> bool:
    return float_op(match.target.node) in traits.ATTENTIONS and match.source.node.op not in traits.ATTENTIONS


def _last_transpose(operand: Operand) -> Node | None:
    """Return the Transpose through which the quantized layer reads the tensor. The fault may be in that node."""
    if operand.match is None or operand.found is None or operand.found.view is None:
        return None
    for value in operand.match.target.node.inputs:
        route = list(upstream(value, traits.KEEP_VALUES))
        if any(node.input(0) is operand.found.stored for node in route):
            return next((node for node in route if node.op == "Transpose"), None)
    return None


def has_rounded_operand(layers: Layers, layer: Layer) -> bool:
    """Whether a layer's weight or input is quantized."""
    if layer.weight and layer.weight.is_quantized:
        return True
    data = layer.data
    if data is None or data.producer is None or layers.origin(data) is data:
        return False
    return operator_of(data.producer) is not None


def input_grid(layers: Layers, layer: Layer) -> InputGrid | None:
    """Find the fixed range of integers in which a layer reads its input, if it has one for all channels."""
    listed = layers.model.derived(sites)
    own = (site for site in listed.get(layer.node, ()) if site.data is layer.data)
    route = upstream(layer.data, traits.KEEP_VALUES | traits.MAX_POOLS)
    before = (site for node in route if node.op in DEQUANTIZERS for site in listed.get(node, ()))
    site = next(own, None) or next(before, None)
    if site is None:
        return None
    scale, zero = layers.constants.get(site.scale), layers.constants.get(site.zero_point)
    if not (scale and zero and scale.size == zero.size == 1 and zero.tensor.dtype.is_integer):
        return None
    step = abs(float(scale.array().item()))
    reach = max(abs(end - float(zero.array().item())) for end in Grid(zero.tensor.dtype).range)
    return InputGrid(
        step * reach, step, is_padded=any(layer.node.integers("pads") or ()) or "auto_pad" in layer.node.attributes
    )


def layers_around(layers: Layers, operand: Operand) -> list[Layer]:
    """List the layers that a vector could be folded into: those up to the nearest weights before and after it."""
    start = [operand.match.source.node] if operand.match else list(operand.source.stored.consumers)
    nodes = dict.fromkeys(start)
    for is_forward in (True, False):
        pending = list(start)
        for node in pending:
            layer = layers.at(node)
            if len(pending) >= MAX_VISITS or (layer and layer.weight and node not in start):
                continue
            readers = (reader for value in filter(None, node.outputs) for reader in value.consumers)
            producers = (value.producer for value in filter(None, node.inputs) if value.producer)
            fresh = [each for each in dict.fromkeys(readers if is_forward else producers) if each not in nodes]
            nodes.update(dict.fromkeys(fresh))
            pending += fresh
    return [layer for node in nodes for layer in layers.by_node.get(node, ())]


def feeds_softmax(value: Value | None) -> bool:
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
