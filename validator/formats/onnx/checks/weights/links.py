"""The links of a graph: follows each layer's channels to all that reads them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.weights.in_graph import InGraph, by_layer
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.graph.ranges import bounds_of
from validator.formats.onnx.graph.walk import dependencies, upstream
from validator.formats.onnx.match.layers import LINEAR, Layer, Layers
from validator.formats.onnx.match.matching import Matching
from validator.formats.onnx.match.operands import Role
from validator.tensors.dtypes import FLOAT
from validator.tensors.lazy import Shape
from validator.weights.correspond import Counterpart
from validator.weights.excuse import EQUALIZED, SMOOTHED
from validator.weights.links import NO_CHANNEL, End, Link, can_be_rescaled

# These certainly compute something else once one input is scaled.
_CHANGED_BY_A_FACTOR = traits.NONLINEAR | traits.SUMS | traits.VARIADIC_SUMS | {"ArgMax", "TopK"}
# Attention mixes its values and keeps their channels. These have them at this input, and their scores come before.
_VALUES_AT = {"MatMul": 1, **dict.fromkeys(traits.ATTENTIONS, 2)}
# Links. DenseNet joins 48 in one activation. More are given up, so that the walk stays linear.
MAX_JOINED = 128


class _Flow(NamedTuple):
    """What is known of an activation's channels."""

    width: int = 0
    links: tuple[tuple[Link, int], ...] = ()
    """Those whose factors it carries, each with the channel at which it starts."""
    axis: int = 0
    """The one that holds them, counted from the end; 0 if that is not known."""
    is_image: bool = False
    """Flattening it repeats each channel's factor."""
    is_lost: bool = False
    """It has passed something that may have changed or moved the factors."""
    may_have_partner: bool = False
    scalars: tuple[float, ...] = ()
    """These two are as in a `Link`."""


def links_of(layers: Layers, matching: Matching | None, pairs: Sequence[Counterpart]) -> list[Link]:
    """`layers` are the source's if there is a `matching` of two graphs, and else the model's own."""
    walk = _Walk(layers, matching, [each for each in pairs if isinstance(each, InGraph)])
    for node in layers.nodes:
        if node not in walk.folded and node not in layers.owner:
            with suppress(*DECODE_ERRORS):  # the tensors that cannot be read say so themselves
                walk.visit(node)
    return [link for link in walk.links if link not in walk.merged]


class _Walk:
    def __init__(self, layers: Layers, matching: Matching | None, pairs: Sequence[InGraph]) -> None:
        self.layers = layers
        self.matching = matching
        self.pairs = by_layer(filter(_is_usable, pairs))
        matches = [each.match for each in pairs if each.match]
        self.folded = {step.node for match in matches for step in match.folded}
        self.smoothings = {match.smoothing for match in matches}
        self.flows: dict[Value | None, _Flow] = {}
        self.links: list[Link] = []
        self.merged: dict[Link, Link] = {}

    def visit(self, node: Node) -> None:
        op, inputs = self.layers.acts_as(node)
        own = self.layers.by_node.get(node, ())
        if weights := self._with_role(own, Role.WEIGHT):
            for weight in weights:
                self._through_weight(weight, inputs)
        elif op not in traits.SHAPE_ONLY:
            flows = [self._flow(value) for value in (dependencies(node) if node.subgraphs else inputs)] or [_Flow()]
            flow = self._through_layer(own[0], op, flows) if own else self._through_operator(node, op, flows)
            for value in node.outputs if flow.is_lost else node.outputs[:1]:
                self._send(value, flow)

    def _with_role(self, layers: Iterable[Layer], role: Role) -> list[InGraph]:
        return [each for layer in layers for each in self.pairs.get(layer, ()) if each.role is role]

    def _flow(self, value: Value | None) -> _Flow:
        flow = self.flows.get(value, _Flow())
        links = ((self._merged_into(link), start) for link, start in flow.links)
        return flow._replace(links=tuple(each for each in links if not each[0].obstacle))

    def _merged_into(self, link: Link) -> Link:
        while link in self.merged:
            link = self.merged[link]
        return link

    def _send(self, value: Value | None, flow: _Flow) -> None:
        if value is None:
            return
        self.flows[value] = flow
        if len(flow.links) > MAX_JOINED:
            _stop(value.name, flow._replace(is_lost=False))
        elif value.is_output and value.graph.owner is None:
            _stop(f"the graph output {value.name}", flow)

    def _produce(self, end: End, biases: Iterable[InGraph], explanation: str) -> _Flow:
        link = Link([end], biases=[End(each, each.pair.expected.shape) for each in biases], explanation=explanation)
        if any(bias.tensor.size != link.size for bias in link.biases):
            link.obstacle = "its bias has no value for each of them"
        self.links.append(link)
        return _Flow(link.size, ((link, 0),))

    def _read(self, reader: InGraph, shape: Shape, axis: int, flow: _Flow, *, divides: bool = True) -> None:
        if flow.axis not in (0, axis):
            _stop(reader.name, flow)
            flow = _Flow()
        repeats, rest = divmod(prod(shape), flow.width or prod(shape) + 1)
        lines_up = not rest and (repeats == 1 or flow.is_image)
        has_partner = flow.may_have_partner
        for link, start in flow.links:
            if lines_up:
                channels = np.arange(prod(shape)) // repeats - start
                channels[(channels < 0) | (channels >= link.size)] = NO_CHANNEL
                link.readers.append(End(reader, shape, None if link.size == prod(shape) else channels, divides))
                continue
            link.doubt = link.doubt or _lost_at(reader.name)
            if reader.verdict.differs and link.producers[0].tensor.verdict.differs:
                link.may_have_partner = has_partner = True
        own = Link([], [End(reader, shape, divides=divides)], may_have_partner=has_partner, scalars=flow.scalars)
        if has_partner or flow.scalars:
            own.doubt = "its input channels were rescaled, and what comes before it may or may not undo that"
        elif flow.links and lines_up:
            return
        else:
            own.obstacle = "nothing before it undoes that"
        self.links.append(own)

    def _through_weight(self, weight: InGraph, inputs: Sequence[Value | None]) -> None:
        match = weight.match
        channels = weight.pair.channels
        assert match is not None and channels is not None
        layer = match.source
        axis = (layer if layer.weight else match.target).channel_axis  # a BatchNormalization may have become a Conv
        arriving = self._flow(layer.data)
        if self.matching:
            route = upstream(match.target.data, traits.COMMUTE_WITH_SCALING | traits.CASTS)
            before = next(filter(None, map(self.matching.target.at, route)), None)
            if before and before not in self.matching.taken and before is not match.smoothing:
                arriving = self._past_spare(before, arriving)
        self._read(weight, channels.inputs, axis, arriving)
        flow = self._produce(End(weight, channels.outputs), self._with_role([layer], Role.BIAS), EQUALIZED)
        flow = flow._replace(axis=axis, is_image=layer.kind != LINEAR)
        # A fused operator may add another activation to its product, or end in a function of it.
        terms = [value for value in inputs[2:] if value and not self.layers.constants.get(value)]
        function = layer.node.attributes.get("activation")
        if layer.output and (terms or function not in (None, "Relu", "LeakyRelu")):
            _stop(layer.node.label, flow, *map(self._flow, terms))
        if self.matching and (after := self.matching.undoing(match)):
            flow = self._past_spare(after, flow)
        if match.result is None and layer.part != _VALUES_AT["Attention"]:  # a projection of fused attention
            _stop(layer.node.label, flow)
        else:
            self._send(match.result or layer.node.output, flow)

    def _through_layer(self, layer: Layer, op: str, flows: list[_Flow]) -> _Flow:
        """Pass a node that reads constants, none of which is a weight that was compared."""
        flow = self._flow(layer.data)
        own = self.pairs.get(layer, [])
        slots = traits.GAIN_INPUTS.get(layer.kind)
        if not own and (slots or layer.weight) and layer not in self.smoothings:
            flow = self._past_spare(layer, flow)
            if flow.may_have_partner:
                return flow
        if op in traits.SUMS and len(flow.links) == 1 and [each.size for each in own] == [flow.links[0][0].size]:
            flow.links[0][0].biases.append(End(own[0], own[0].pair.expected.shape))
            return flow
        if op not in traits.SCALINGS or layer.operands.keys() != {1}:
            flow = self._through_operator(layer.node, op, flows)
        constants = [None if slot is None else layer.operands.get(slot) for slot in slots or (None, None)]
        gain, shift = ([each for each in own if each.read is constant] for constant in constants)
        if not gain or (op in traits.SCALINGS and not gain[0].verdict.differs):
            return flow
        pair = gain[0].pair
        if pair.size == 1:
            return _lost(layer.node.label, flow, float((pair.stored.values().array() / pair.expected.array()).item()))
        if pair.is_matrix:
            return _lost(layer.node.label, flow, has_partner=True) if gain[0].verdict.differs else flow
        shape = pair.expected.shape
        axis = gain[0].read.shape.index(pair.size) - len(gain[0].read.shape) if op in traits.SCALINGS else 0
        if flow.links:
            self._read(gain[0], shape, axis, flow, divides=op != "Div")
        produced = self._produce(End(gain[0], shape, divides=op == "Div"), shift, SMOOTHED)
        return produced._replace(axis=axis, is_image=flow.is_image)

    def _past_spare(self, layer: Layer, flow: _Flow) -> _Flow:
        """Pass a layer that only one model has. Without a second graph, a scalar is just part of the architecture."""
        if any(constant.size != 1 for constant in layer.constants):
            return _lost(layer.node.label, flow, has_partner=True)
        if self.matching and layer.kind in traits.SCALINGS:
            return _lost(layer.node.label, flow, float(layer.constants[0].array().item()))
        return flow

    def _through_operator(self, node: Node, op: str, flows: list[_Flow]) -> _Flow:
        first, *others = flows
        if op == "Clip" and node not in self.layers.plumbing and _has_level(node, self.layers):
            return _lost(node.label, _together(flows))
        if node in self.layers.plumbing or op in traits.COMMUTE_WITH_SCALING | {"Div"}:
            _stop(node.label, *(() if node in self.layers.plumbing else others))
            return _rearranged(node, op, first)
        if op in _VALUES_AT and len(flows) > _VALUES_AT[op] and flows[_VALUES_AT[op]].width:
            _stop(node.label, *flows[: _VALUES_AT[op]])
            return flows[_VALUES_AT[op]]._replace(axis=0)
        widths = [flow.width for flow in flows]
        if op == "Concat" and node.integer("axis", 0) == 1 and all(widths):
            starts = np.cumsum([0, *widths]).tolist()
            links = (
                (link, start + shift) for flow, shift in zip(flows, starts, strict=False) for link, start in flow.links
            )
            return _together(flows)._replace(width=starts[-1], links=tuple(links))
        if op == "Mul" and all(flow.width == max(widths) for flow in flows if flow.links):
            return _together(flows)
        if op in traits.SUMS | traits.VARIADIC_SUMS and all(flow.links for flow in flows):
            return first if self._merge(flows) else _lost(node.label, _together(flows), has_partner=True)
        if op in _CHANGED_BY_A_FACTOR | {"MatMul"}:
            _stop(node.label, *flows)
            return _Flow(max(widths), axis=first.axis, is_image=first.is_image)
        return _lost(node.label, _together(flows)._replace(axis=0))

    def _merge(self, flows: list[_Flow]) -> bool:
        """A sum keeps a factor that all of its terms have."""
        if any(len(flow.links) != 1 or not flow.links[0][0].size == flow.width == flows[0].width for flow in flows):
            return False
        kept, *others = dict.fromkeys(flow.links[0][0] for flow in flows)
        for link in others:
            kept.producers += link.producers
            kept.readers += link.readers
            kept.biases += link.biases
            kept.doubt = kept.doubt or link.doubt
            self.merged[link] = kept
        return True


def _is_usable(each: InGraph) -> bool:
    if each.is_measured and not (each.verdict.sound or each.has_failed):
        return False
    try:
        return can_be_rescaled(each) or each.size == 1
    except DECODE_ERRORS:
        return False


def _has_level(clip: Node, layers: Layers) -> bool:
    """A bound other than zero, as ReLU6's, cuts rescaled channels elsewhere. Whether they reach it takes data."""
    is_computed = any(value and not layers.constants.get(value) for value in clip.inputs[1:])
    return is_computed or any(0 < abs(bound) < FLOAT.largest for bound in bounds_of(clip, layers.model))


def _rearranged(node: Node, op: str, flow: _Flow) -> _Flow:
    """Follow the channels' axis. A reshape is taken to keep their order, as those of attention and flattening do."""
    if op in traits.RESHAPES | traits.SUM_REDUCTIONS | traits.EXTREME_REDUCTIONS:
        return flow._replace(axis=0)
    if op != "Transpose":
        return flow
    perm = node.integers("perm") or []
    if flow.axis and len(perm) + flow.axis in perm:
        return flow._replace(axis=perm.index(len(perm) + flow.axis) - len(perm), is_image=False)
    return _lost(node.label, flow._replace(axis=0)) if flow.is_image or flow.axis else flow  # as in a channel shuffle


def _together(flows: list[_Flow]) -> _Flow:
    """Carry the factors of all of them."""
    return _Flow(
        max(flow.width for flow in flows),
        tuple(each for flow in flows for each in flow.links),
        min(flow.axis for flow in flows),
        any(flow.is_image for flow in flows),
        any(flow.is_lost for flow in flows),
        any(flow.may_have_partner for flow in flows),
        tuple({scalar for flow in flows for scalar in flow.scalars}),
    )


def _stop(place: str, *flows: _Flow) -> None:
    """Note that factors arrive where they certainly change the result."""
    for flow in flows:
        for link, _ in () if flow.is_lost else flow.links:
            link.obstacle = link.obstacle or f"the factors reach {place}, which does not undo them"


def _lost(place: str, flow: _Flow, *scalars: float, has_partner: bool = False) -> _Flow:
    """Note that factors arrive where they cannot be followed for certain."""
    for link, _ in flow.links:
        link.doubt = link.doubt or _lost_at(place)
        link.may_have_partner |= has_partner
        link.scalars += scalars
    links = tuple(dict.fromkeys(flow.links))
    has_partner |= flow.may_have_partner
    return flow._replace(links=links, is_lost=True, may_have_partner=has_partner, scalars=flow.scalars + scalars)


def _lost_at(place: str) -> str:
    return f"its channels were rescaled, and {place} may or may not undo that"
