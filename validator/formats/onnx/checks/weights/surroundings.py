"""What the graph around a tensor says about it."""

from __future__ import annotations

from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.ranges import fixed_range
from validator.formats.onnx.graph.walk import producers, reached, readers, upstream
from validator.formats.onnx.match.layers import HEAVY, KINDS, Layer, Layers
from validator.formats.onnx.match.matching import Match, Matching
from validator.formats.onnx.match.operands import Operand, Role
from validator.formats.onnx.schemes import float_op, operator_of, sites
from validator.formats.onnx.schemes.linear import DEQUANTIZERS
from validator.formats.onnx.schemes.producer import Producer, producer_of
from validator.weights.correspond import InputGrid

# Operators to which a masked score is as good as absent.
_IGNORE_MASKED = ("Softmax", "Attention", "ArgMax", "TopK", "ReduceMax")


def place_of(operand: Operand) -> str:
    """Say where a tensor is used."""
    match = operand.match
    if match is None:
        return ""
    place = match.source.node.label
    users = operand.source.stored.consumers
    if operand.role is Role.BIAS and [node.op for node in users] == ["Add"]:
        place = f"{users[0].label}, after {place}"
    if float_op(match.target.node) in traits.ATTENTIONS and match.source.node.op not in traits.ATTENTIONS:
        place += f", fused into {match.target.node.label}"
    if operand.found and operand.found.view and (transpose := _last_transpose(match.target, operand.found.stored)):
        place += f", through {transpose.label}"
    return place


def _last_transpose(layer: Layer, stored: Value) -> Node | None:
    """Return the Transpose through which the quantized layer reads a tensor. The fault may be in that node."""
    routes = (list(upstream(value, traits.KEEP_VALUES)) for value in layer.node.inputs)
    route = next((route for route in routes if any(node.input(0) is stored for node in route)), [])
    return next((node for node in route if node.op == "Transpose"), None)


def has_rounded_operand(layers: Layers, layer: Layer) -> bool:
    """Whether a layer's weight or input is quantized."""
    if layer.weight and layer.weight.is_quantized:
        return True
    data = layer.data
    if data is None or data.producer is None or layers.origin(data) is data:
        return False
    return operator_of(data.producer) is not None


def input_grid(layers: Layers, layer: Layer) -> InputGrid | None:
    """Find the fixed range of integers in which a layer reads its input: the widest, if each channel has its own."""
    listed = layers.model.derived(sites)
    own = (site for site in listed.get(layer.node, ()) if site.data is layer.data)
    route = upstream(layer.data, traits.KEEP_CODES | traits.CASTS | traits.CONCATS)
    before = (site for node in route if node.op in DEQUANTIZERS for site in listed.get(node, ()))
    site = next(own, None) or next(before, None)
    fixed = fixed_range(site, layers.model) if site and site.zero_point else None
    if fixed is None or not fixed.grid.dtype.is_integer:
        return None
    is_padded = any(layer.node.integers("pads") or ()) or "SAME" in str(layer.node.attributes.get("auto_pad"))
    # Quark corrects on the samples themselves, so padding does not mislead it.
    return InputGrid(
        max(-fixed.low, fixed.high), fixed.step, is_padded and producer_of(layers.model) is not Producer.QUARK
    )


def layers_around(layers: Layers, operand: Operand) -> list[Layer]:
    """List the layers that a vector could be folded into: those up to the nearest weights before and after it."""
    start = [operand.match.source.node] if operand.match else list(operand.source.stored.consumers)

    def passes(node: Node) -> bool:
        layer = layers.at(node)
        return not (layer and layer.weight) or node in start

    after = reached(start, lambda node: readers(node) if passes(node) else ())
    before = reached(start, lambda node: producers(node) if passes(node) else ())
    return [layer for node in dict.fromkeys([*after, *before]) for layer in layers.by_node.get(node, ())]


def feeds_softmax(value: Value | None) -> bool:
    nodes = reached(value.consumers if value else (), lambda node: () if node.op in traits.WEIGHTED else readers(node))
    return any(node.op.endswith(_IGNORE_MASKED) for node in nodes)


def may_be_transposed(operand: Operand, matching: Matching) -> bool:
    """Whether an elementwise layer gets its input through other Transposes than in the source."""
    match = operand.match
    if match is None or operand.role is Role.WEIGHT:
        return False
    return _transposes_before(matching.source, match.source) != _transposes_before(matching.target, match.target)


def _transposes_before(layers: Layers, layer: Layer) -> list[list[int] | None]:
    def before(node: Node) -> list[Node]:
        op, inputs = layers.acts_as(node)
        data = next((read for read in inputs if read and not layers.constants.get(read)), None)
        return [data.producer] if data and data.producer and KINDS.get(op, op) not in HEAVY else []

    start = [layer.data.producer] if layer.data and layer.data.producer else []
    return [node.integers("perm") for node in reached(start, before) if node.op == "Transpose"]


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
    before, after = layers.origin(layer.data), layers.reader(layer.output)
    found = (layers.at(before.producer if before else None), layers.at(after[0] if after else None))
    return list(filter(None, found))
