"""The roundings of a quantized model, placed in its source, each with the nodes that a quantizer makes it for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constant, Constants
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.ranges import Range, fixed_range
from validator.formats.onnx.graph.walk import MAX_HOPS, outermost, sorted_nodes
from validator.formats.onnx.match.counterparts import counterparts
from validator.formats.onnx.match.names import node_stem
from validator.formats.onnx.runtime.locate import MERGED_INTO_LAYER
from validator.formats.onnx.runtime.ranges import Origins
from validator.formats.onnx.schemes import float_op, linear, operator_of, sites
from validator.formats.onnx.schemes.site import Family, Site
from validator.tensors.lazy import Lazy

# A quantizer runs these on codes only where their input is quantized for another node's sake.
_FOLLOWERS = traits.KEEP_CODES | MERGED_INTO_LAYER


@dataclass(frozen=True)
class WeightRounding:
    owners: frozenset[Node]
    """It is gone once all of these are excluded."""
    reader: Node
    weights: Mapping[Value, Lazy]
    """The decoded values of stored tensors that `reader` takes."""


@dataclass(frozen=True)
class ActivationRounding:
    owners: frozenset[Node]
    value: Value
    range: Range | None
    """None if it is measured as the model runs."""
    readers: tuple[Node, ...] | None
    """Those that get the rounded values; None for all, the graph's outputs too."""


Rounding = WeightRounding | ActivationRounding


class Roundings:
    """Leaves out what it cannot place: ranges for each channel or in subgraphs, float8, and renamed tensors."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel, decoded: Mapping[Value, Lazy]) -> None:
        self._source = source
        self._quantized = quantized
        self._users: dict[Value, set[Node]] = {}
        """For each stored tensor of the source, the nodes that read it quantized."""
        self._stored_bytes: dict[Value, int] = {}
        for operand in counterparts(source, quantized).operands:
            if operand.match and operand.found and operand.found.is_quantized:
                self._users.setdefault(operand.source.stored, set()).add(operand.match.source.node)
                self._stored_bytes[operand.source.stored] = _quantized_bytes(operand.found, operand.source)
        self.layers = _quantized_layers(source, quantized)
        """The source's nodes that were quantized, each with what it became."""
        self.all: list[Rounding] = [*self._weights(decoded), *self._dynamic(), *self._static()]

    def size_without(self, excluded: set[Node]) -> int:
        """Estimate the quantized model's size with these nodes in float. A shared weight may then be stored twice."""
        size = self._quantized.size
        for stored, users in self._users.items():
            if stored.tensor is not None and not users.isdisjoint(excluded):
                size += stored.tensor.nbytes
                if users <= excluded:
                    size -= self._stored_bytes[stored]
        return size

    def _weights(self, decoded: Mapping[Value, Lazy]) -> Iterator[WeightRounding]:
        prepares_constant = self._source.derived(Constants).absorbed
        owners: dict[Node, set[Node]] = {}
        weights: dict[Node, dict[Value, Lazy]] = {}
        for stored, users in self._users.items():
            for reader in stored.consumers:
                served = users - set(stored.consumers) if reader in prepares_constant else users & {reader}
                if served and stored in decoded and outermost(reader.graph) is self._source.graph:
                    owners.setdefault(reader, set()).update(served)
                    weights.setdefault(reader, {})[stored] = decoded[stored]
        for reader in weights:
            yield WeightRounding(frozenset(owners[reader]), reader, weights[reader])

    def _dynamic(self) -> Iterator[ActivationRounding]:
        constants = self._source.derived(Constants)
        for node, became in self.layers.items():
            operator = operator_of(became)
            if operator is None or operator.family is not Family.DYNAMIC or node.op not in traits.WEIGHTED:
                continue
            for value in dict.fromkeys(filter(None, node.inputs[:2])):
                if not constants.get(value) and outermost(node.graph) is self._source.graph:
                    yield ActivationRounding(frozenset({node}), value, None, (node,))

    def _static(self) -> Iterator[ActivationRounding]:
        ranges = self._fixed_ranges()
        owners: dict[Value | None, frozenset[Node]] = {}
        computed = (value for node in self._source.derived(sorted_nodes) for value in node.outputs)
        for value in filter(None, (*self._source.graph.inputs, *computed)):
            if value not in ranges:
                continue
            site, fixed = ranges[value]
            served = {reader: self._layers_behind(reader, ranges) for reader in value.consumers}
            owners[value] = self._layers_before(value, owners).union(*served.values())
            readers = tuple(reader for reader in served if served[reader]) if _is_also_read_unrounded(site) else None
            if owners[value]:
                yield ActivationRounding(owners[value], value, fixed, readers)

    def _fixed_ranges(self) -> dict[Value, tuple[Site, Range]]:
        origins = Origins(self._source, self._quantized)
        constants = self._quantized.derived(Constants)
        ranges = {}
        for node in self._quantized.graph.nodes:
            for site in self._quantized.derived(sites).get(node, ()):
                fixed = fixed_range(site, self._quantized) if site.writes and not constants.get(site.data) else None
                if fixed and _can_be_simulated(fixed) and (value := origins.of(site, fixed).value):
                    ranges[value] = (site, fixed)
        return ranges

    def _layers_before(self, value: Value, owners: Mapping[Value | None, frozenset[Node]]) -> frozenset[Node]:
        """Return the nodes that keep a value quantized from the side that makes it."""
        node = value.producer
        for _ in range(MAX_HOPS):
            if node is None or node.op not in _FOLLOWERS:
                break
            earlier = node.input(0)
            if earlier in owners:
                return owners[earlier]
            node = earlier.producer if earlier and node.op in MERGED_INTO_LAYER else None
        if node is not None and node in self.layers:
            return frozenset({node})
        return frozenset()

    def _layers_behind(self, reader: Node, rounded: Mapping[Value, object]) -> set[Node]:
        """Return the quantized nodes that get a value through this reader, before it is rounded anew."""
        found = set()
        pending = [reader]
        for _ in range(MAX_HOPS):
            if not pending:
                break
            node = pending.pop()
            if node in self.layers:
                found.add(node)
            elif node.op in _FOLLOWERS and node.output and node.output not in rounded:
                pending += node.output.consumers
        return found


def _can_be_simulated(fixed: Range) -> bool:
    dtype = fixed.grid.dtype
    return dtype.is_integer and dtype.bits in (8, 16) and fixed.scale.size == fixed.zero_point.size == 1


def _is_also_read_unrounded(site: Site) -> bool:
    floats = site.node.input(0)
    if site.node.op not in linear.QUANTIZERS or floats is None:
        return False
    rounding_or_blind = linear.QUANTIZERS | traits.SHAPE_ONLY
    return floats.is_output or any(reader.op not in rounding_or_blind for reader in floats.consumers)


def _quantized_bytes(found: Constant, source: Constant) -> int:
    """Return the bytes of codes and parameters that stand for a source tensor, which may be part of a fused one."""
    assert found.site is not None
    parameters = [value.tensor for value in (found.site.scale, found.site.zero_point) if value and value.tensor]
    stored = found.tensor.nbytes + sum(tensor.nbytes for tensor in parameters)
    return round(stored * min(1, source.size / max(1, found.tensor.size)))


def _quantized_layers(source: OnnxModel, quantized: OnnxModel) -> dict[Node, Node]:
    by_name = {node.name: node for node in source.nodes if node.name}
    matched: dict[Node, list[Node]] = {}
    for match in counterparts(source, quantized).matching.matches.values():
        matched.setdefault(match.target.node, []).append(match.source.node)
    layers = {}
    for node in quantized.nodes:
        if _is_quantized_layer(node, quantized):
            named = by_name.get(node.name) or by_name.get(node_stem(node.name))
            for original in filter(None, matched.get(node, [named])):
                layers[original] = node
    return layers


def _is_quantized_layer(node: Node, model: OnnxModel) -> bool:
    """Whether it is a fused quantized operator, or a float one that a runtime would fuse with its Q/DQ nodes."""
    if operator_of(node):
        return float_op(node) != "Identity"
    constants = model.derived(Constants)
    if node in constants.absorbed:
        return False
    if any(constant.is_quantized for constant in filter(None, map(constants.get, node.inputs))):
        return True
    if node.op in _FOLLOWERS or not _reads_only_dequantized(node, model):
        return False
    readers = node.output.consumers if node.output else []
    return node.op in traits.WEIGHTED or any(reader.op in linear.QUANTIZERS for reader in readers)


def _reads_only_dequantized(node: Node, model: OnnxModel) -> bool:
    """Whether it has float activations among its inputs, and each comes from a DequantizeLinear."""
    constants = model.derived(Constants)
    inference = model.derived(Inference)
    computed = [value for value in filter(None, node.inputs) if not constants.get(value)]
    activations = [value for value in computed if (dtype := inference.type_of(value).dtype) is None or dtype.is_float]
    producers = {value.producer and value.producer.op for value in activations}
    return bool(producers) and producers <= linear.DEQUANTIZERS
