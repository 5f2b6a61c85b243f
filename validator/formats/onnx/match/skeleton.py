"""Where each layer sits, in terms that no quantizer or optimizer changes.

The skeleton has a vertex for each matrix product, convolution and recurrence, and for the graph's inputs and
outputs. All else (casts, Q/DQ pairs, activations, norms, reshapes) comes and goes, so it only links vertices.
A vertex is known by hashes of all that leads to it and of all that follows from it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from validator.formats.onnx.file.model import Graph, Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.match.layers import HEAVY, KINDS, LINEAR, SCALE_SHIFT, Layer, Layers

# Vertices. A sum or Concat of thousands of branches is told from another by this many, which keeps the cost linear.
_WIDEST = 64


class Vertex:
    """It also stands for its own result, as a value that the next vertex of a fused node reads."""

    __slots__ = ("after", "before", "layer", "own", "reads")

    def __init__(self, own: int, layer: Layer | None = None, reads: Sequence[Link] = ()) -> None:
        self.own = own
        """A hash of its kind, the shape of its weight and the graph that it is in."""
        self.before = own
        self.after = own
        self.layer = layer
        self.reads = reads

    @property
    def place(self) -> tuple[int, int]:
        return self.before, self.after


Link = Value | Vertex | None
Ends = tuple[tuple[Vertex, int], ...]
"""Vertices, each with the input that a value feeds; or with 0 if the value comes from it."""
Reach = tuple[int, Ends]
"""The deepest vertices that a value comes from, or goes to, after their depth. There is one for each value, so it is a
plain tuple."""

_NOWHERE: Reach = (-1, ())


class Neighbours(NamedTuple):
    """The place of a layer that is no vertex itself."""

    before: Ends
    after: Ends


class Skeleton:
    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        builder = _Builder(layers)
        self.vertices = builder.vertices
        self.of_layer = {vertex.layer: vertex for vertex in self.vertices if vertex.layer}
        self.neighbours = {layer: builder.neighbours(layer) for layer in layers.all if layer not in self.of_layer}


class _Builder:
    """Goes through the nodes forwards to find what leads to each value, then backwards for what follows."""

    def __init__(self, layers: Layers) -> None:
        self.vertices: list[Vertex] = []
        self._layers = layers
        self._comes_from: dict[Link, Reach] = {}
        self._goes_to: dict[Link, Reach] = {}
        self._of_node: dict[Node, list[Vertex]] = {}
        self._scopes = {graph: hash(_scope(graph)) for graph in layers.model.graphs}
        for graph in layers.model.graphs:
            self._add_terminals(graph)
        for node in layers.nodes:
            self._forward(node)
        for node in reversed(layers.nodes):
            self._backward(node)

    def neighbours(self, layer: Layer) -> Neighbours:
        _, before = self._comes_from.get(layer.node.output, _NOWHERE)
        _, after = self._goes_to.get(layer.node.output, _NOWHERE)
        return Neighbours(before, after)

    def _add_terminals(self, graph: Graph) -> None:
        def terminal(side: str, index: int) -> Reach:
            return 0, ((Vertex(hash((self._scopes[graph], side, index))), 0),)

        for index, value in enumerate(value for value in graph.inputs if value.tensor is None):
            self._comes_from[value] = terminal("input", index)
        if graph.owner is None:
            for index, value in enumerate(graph.outputs):
                self._goes_to[value] = terminal("output", index)

    def _add_vertex(self, node: Node, kind: str, layer: Layer | None, reads: Sequence[Link]) -> Vertex:
        shapes = []
        if layer is not None:
            shapes = [(slot, *sorted(operand.shape)) for slot, operand in layer.operands.items()]
        vertex = Vertex(hash((kind, self._scopes[node.graph], *shapes)), layer, reads)
        deepest = 0
        for value in reads:
            depth, ends = self._comes_from.get(value, _NOWHERE)
            if ends:
                vertex.before = hash((vertex.before, frozenset([end.before for end, _ in ends])))
                deepest = max(deepest, depth)
        self._comes_from[vertex] = (deepest + 1, ((vertex, 0),))
        self.vertices.append(vertex)
        self._of_node.setdefault(node, []).append(vertex)
        return vertex

    def _add_attention(self, node: Node, inputs: Sequence[Link]) -> Vertex:
        """Fused attention stands for two matrix products, query by key and the scores by value, and for projections."""
        projections = self._layers.by_node.get(node, [])
        if len(projections) == 3:
            inputs = [self._add_vertex(node, layer.kind, layer, (layer.data,)) for layer in projections]
        query, key, value, *_ = [*inputs, None, None, None]
        scores = self._add_vertex(node, LINEAR, None, (query, key or query))
        return self._add_vertex(node, LINEAR, None, (scores, value or query))

    def _last_vertex(self, node: Node, op: str, inputs: Sequence[Link]) -> Vertex | None:
        """Add a node's vertices, if it has any, and return the one that gives its result."""
        if op in traits.ATTENTIONS:
            return self._add_attention(node, inputs)
        kind = KINDS.get(op, op)
        if kind not in HEAVY:
            return None
        layer = self._layers.at(node)
        if layer is None:
            return self._add_vertex(node, kind, None, inputs[:2])
        if layer.kind == SCALE_SHIFT:
            return None
        return self._add_vertex(node, kind, layer, (layer.data,))

    def _forward(self, node: Node) -> None:
        op, inputs = self._layers.acts_as(node)
        known = self._comes_from
        if op in traits.SHAPE_ONLY:
            return
        if node in self._layers.plumbing and inputs:
            reach = known.get(inputs[0], _NOWHERE)
        elif vertex := self._last_vertex(node, op, inputs):
            reach = known[vertex]
        else:
            reach = _deepest([known[value] for value in inputs if value in known])
        for graph in node.subgraphs:
            reach = _deepest([reach, *(known.get(value, _NOWHERE) for value in graph.outputs)])
        for output in node.outputs:
            if output is not None:
                known[output] = reach

    def _backward(self, node: Node) -> None:
        op, inputs = self._layers.acts_as(node)
        if op in traits.SHAPE_ONLY:
            return
        # Attention also hands on keys and values, which unfused are reached by a shorter way.
        if len(node.outputs) == 1 or op in traits.ATTENTIONS:
            reach = self._goes_to.get(node.output, _NOWHERE)
        else:
            reach = _deepest([self._goes_to.get(value, _NOWHERE) for value in node.outputs])
        if node in self._of_node:
            self._hash_what_follows(self._of_node[node], reach)
            return
        if node in self._layers.plumbing:
            inputs = inputs[:1]
        for graph in node.subgraphs:
            inputs = [*inputs, *graph.outputs]
        for value in inputs:
            if value is not None and value.tensor is None:
                self._feed(value, reach)

    def _hash_what_follows(self, vertices: list[Vertex], reach: Reach) -> None:
        self._goes_to[vertices[-1]] = reach
        for vertex in reversed(vertices):
            depth, ends = self._goes_to.get(vertex, _NOWHERE)
            vertex.after = hash((vertex.own, frozenset([(end.after, slot) for end, slot in ends])))
            for slot, value in enumerate(vertex.reads):
                if value is not None:
                    self._feed(value, (max(0, depth) + 1, ((vertex, slot),)))

    def _feed(self, value: Link, reach: Reach) -> None:
        earlier = self._goes_to.setdefault(value, reach)
        if earlier is not reach:
            self._goes_to[value] = _deepest([earlier, reach])


def _deepest(reaches: Iterable[Reach]) -> Reach:
    best = _NOWHERE
    for reach in reaches:
        depth, ends = reach
        best_depth, best_ends = best
        if depth > best_depth:
            best = reach
        elif depth == best_depth and reach is not best and len(best_ends) < _WIDEST:
            best = (depth, tuple(dict.fromkeys(best_ends + ends))[:_WIDEST])
    return best


def _scope(graph: Graph) -> tuple[str, ...]:
    if graph.owner is None:
        return (graph.name,)
    return (*_scope(graph.owner.graph), graph.name)
