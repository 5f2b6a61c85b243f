"""Where each layer sits, in terms that no quantizer or optimizer changes.

The skeleton has a vertex for each matrix product, convolution and recurrence, and for the graph's inputs and
outputs. All else (casts, Q/DQ pairs, activations, norms, reshapes) comes and goes, so it only links vertices.
A vertex is known by hashes of all that leads to it and of all that follows from it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from validator.formats.onnx.graph import Graph, Node, OnnxModel, Value
from validator.formats.onnx.layers import HEAVY, KINDS, SCALE_SHIFT, SHAPE_ONLY, Layer, Layers

# Fused attention stands for two matrix products: query by key, and the scores by value.
_ATTENTION = frozenset({"Attention", "MultiHeadAttention", "GroupQueryAttention"})
# A Concat of thousands of branches need not be told apart from another by more than this many of them.
_WIDEST = 64


class Vertex:
    __slots__ = ("after", "before", "layer", "own")

    def __init__(self, own: int, layer: Layer | None = None) -> None:
        self.own = self.before = self.after = own
        self.layer = layer


class Reach(NamedTuple):
    """The vertices furthest along that a value comes from, or that it goes to (with the input that it feeds)."""

    depth: int
    ends: frozenset[tuple[Vertex, int]]


NOWHERE = Reach(-1, frozenset())


def _furthest(reaches: Iterable[Reach]) -> Reach:
    best = NOWHERE
    for reach in reaches:
        if reach.depth > best.depth:
            best = reach
        elif reach.depth == best.depth and reach is not best and len(best.ends) < _WIDEST:
            best = Reach(best.depth, best.ends | reach.ends)
    return best


def _scope(graph: Graph) -> tuple[str, ...]:
    return (*_scope(graph.owner.graph), graph.name) if graph.owner else (graph.name,)


class Skeleton:
    """Get it with `model.derived(Skeleton)`."""

    def __init__(self, model: OnnxModel) -> None:
        self.layers = model.derived(Layers)
        self.vertices: list[Vertex] = []
        self.of_layer: dict[Layer, Vertex] = {}
        self.comes_from: dict[Value | None, Reach] = {}
        self.goes_to: dict[Value | None, Reach] = {}
        self._of_node: dict[Node, list[tuple[Vertex, list[Value | None]]]] = {}
        """For each vertex of a node: its result, then what it reads."""
        self._scopes = {graph: hash(_scope(graph)) for graph in model.graphs}
        for graph in model.graphs:
            for index, value in enumerate(value for value in graph.inputs if value.tensor is None):
                self.comes_from[value] = self._terminal(graph, index)
            if graph.owner is None:
                for index, value in enumerate(graph.outputs):
                    self.goes_to[value] = self._terminal(graph, ~index)
        for node in self.layers.nodes:
            self._forward(node)
        for node in reversed(self.layers.nodes):
            self._backward(node)

    def place(self, layer: Layer) -> tuple[Reach, Reach]:
        """Between which vertices a layer that is none itself lies."""
        return self.comes_from.get(layer.node.output, NOWHERE), self.goes_to.get(layer.node.output, NOWHERE)

    def _terminal(self, graph: Graph, index: int) -> Reach:
        return Reach(0, frozenset([(Vertex(hash((self._scopes[graph], str(index)))), 0)]))

    def _vertex(self, node: Node, kind: str, layer: Layer | None, inputs: list[Value | None]) -> Value:
        """Add a vertex, and return a stand-in for its result."""
        sizes = [(slot, *sorted(operand.shape)) for slot, operand in layer.operands.items()] if layer else []
        vertex = Vertex(hash((kind, self._scopes[node.graph], *sizes)), layer)
        reaches = [self.comes_from.get(value, NOWHERE) for value in inputs]
        feeds = [frozenset([end.before for end, _ in reach.ends]) for reach in reaches if reach.depth >= 0]
        vertex.before = hash((vertex.own, *feeds))
        self.vertices.append(vertex)
        if layer:
            self.of_layer[layer] = vertex
        result = Value("", node.graph)
        self.comes_from[result] = Reach(max([0, *[reach.depth for reach in reaches]]) + 1, frozenset([(vertex, 0)]))
        self._of_node.setdefault(node, []).append((vertex, [result, *inputs]))
        return result

    def _forward(self, node: Node) -> None:
        op, inputs = self.layers.acts_as(node)
        known, layers = self.comes_from, self.layers.by_node.get(node, ())
        if op in SHAPE_ONLY:
            return
        kind, layer = KINDS.get(op, op), layers[0] if layers else None
        if op in _ATTENTION:
            if len(layers) == 3:
                inputs = [self._vertex(node, part.kind, part, [part.data]) for part in layers]
            query, key, value = (*inputs, None, None, None)[:3]
            scores = self._vertex(node, "Linear", None, [query, key or query])
            reach = known[self._vertex(node, "Linear", None, [scores, value or query])]
        elif kind in HEAVY and not (layer and layer.kind == SCALE_SHIFT):
            reach = known[self._vertex(node, kind, layer, [layer.data] if layer else inputs[:2])]
        elif len(inputs) == 1 or node in self.layers.plumbing:
            reach = known.get(inputs[0], NOWHERE) if inputs else NOWHERE
        else:
            reach = _furthest([known[value] for value in inputs if value in known])
        if node.subgraphs:
            reach = _furthest([reach, *(known.get(v, NOWHERE) for graph in node.subgraphs for v in graph.outputs)])
        for output in node.outputs if reach.depth >= 0 else ():
            if output is not None:
                known[output] = reach

    def _backward(self, node: Node) -> None:
        op, inputs = self.layers.acts_as(node)
        known = self.goes_to
        if op in SHAPE_ONLY:
            return
        if node in self._of_node:
            # Attention also hands on keys and values, which unfused are reached by a shorter way.
            outputs = node.outputs[:1] if op in _ATTENTION else node.outputs
            known[self._of_node[node][-1][1][0]] = _furthest([known[value] for value in outputs if value in known])
            for vertex, (result, *reads) in reversed(self._of_node[node]):
                reach = known.get(result, NOWHERE)
                vertex.after = hash((vertex.own, frozenset([(end.after, slot) for end, slot in reach.ends])))
                for slot, value in enumerate(reads):
                    self._feed(value, Reach(max(0, reach.depth) + 1, frozenset([(vertex, slot)])))
            return
        outputs = node.outputs
        reach = (
            known.get(outputs[0], NOWHERE) if len(outputs) == 1 else _furthest([known.get(v, NOWHERE) for v in outputs])
        )
        for value in inputs[:1] if node in self.layers.plumbing else inputs:
            self._feed(value, reach)
        for graph in node.subgraphs:
            for value in graph.outputs:
                self._feed(value, reach)

    def _feed(self, value: Value | None, reach: Reach) -> None:
        if value is not None and value.tensor is None:
            earlier = self.goes_to.get(value)
            self.goes_to[value] = reach if earlier is None else _furthest([earlier, reach])
