"""Where each layer sits, in terms that no quantizer or optimizer changes.

The skeleton has a vertex for each matrix product, convolution and recurrence, and for the graph's inputs and
outputs. All else (casts, Q/DQ pairs, activations, norms, reshapes) comes and goes, so it only links vertices.
A vertex is known by hashes of all that leads to it and of all that follows from it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from validator.formats.onnx.file.model import Graph, Node, Value
from validator.formats.onnx.match.layers import HEAVY, KINDS, LINEAR, SCALE_SHIFT, SHAPE_ONLY, Layer, Layers

# Fused attention stands for two matrix products: query by key, and the scores by value.
_ATTENTION = frozenset({"Attention", "MultiHeadAttention", "GroupQueryAttention"})
# A Concat of thousands of branches need not be told apart from another by more than this many of them.
_WIDEST = 64


class Vertex:
    """It also stands for its own result, as a value that the next vertex of a fused node reads."""

    __slots__ = ("after", "before", "layer", "own", "reads")

    def __init__(self, own: int, layer: Layer | None = None, reads: Sequence[Link] = ()) -> None:
        self.own = self.before = self.after = own
        self.layer, self.reads = layer, reads


Link = Value | Vertex | None
Ends = tuple[tuple[Vertex, int], ...]
Reach = tuple[int, Ends]
"""The vertices furthest along that a value comes from, or that it goes to (with the input that it feeds), and how
far along they are."""

NOWHERE: Reach = (-1, ())


def _furthest(reaches: Iterable[Reach]) -> Reach:
    best = NOWHERE
    for reach in reaches:
        if reach[0] > best[0]:
            best = reach
        elif reach[0] == best[0] and reach is not best and len(best[1]) < _WIDEST:
            best = (best[0], tuple(dict.fromkeys(best[1] + reach[1])))
    return best


def _scope(graph: Graph) -> tuple[str, ...]:
    return (*_scope(graph.owner.graph), graph.name) if graph.owner else (graph.name,)


class Skeleton:
    def __init__(self, layers: Layers) -> None:
        self.layers, model = layers, layers.model
        self.vertices: list[Vertex] = []
        self.of_layer: dict[Layer, Vertex] = {}
        self._comes_from: dict[Link, Reach] = {}
        self._goes_to: dict[Link, Reach] = {}
        self._of_node: dict[Node, list[Vertex]] = {}
        self._scopes = {graph: hash(_scope(graph)) for graph in model.graphs}
        for graph in model.graphs:
            for index, value in enumerate(value for value in graph.inputs if value.tensor is None):
                self._comes_from[value] = self._terminal(graph, index)
            if graph.owner is None:
                for index, value in enumerate(graph.outputs):
                    self._goes_to[value] = self._terminal(graph, ~index)
        for node in self.layers.nodes:
            self._forward(node)
        for node in reversed(self.layers.nodes):
            self._backward(node)
        self.places = {
            layer: tuple(known.get(layer.node.output, NOWHERE)[1] for known in (self._comes_from, self._goes_to))
            for layer in self.layers.all
            if layer not in self.of_layer
        }
        """For each layer that is no vertex itself: the ends that it comes from, and those that it goes to."""
        del self._comes_from, self._goes_to, self._of_node

    def _terminal(self, graph: Graph, index: int) -> Reach:
        return 0, ((Vertex(hash((self._scopes[graph], str(index)))), 0),)

    def _vertex(self, node: Node, kind: str, layer: Layer | None, reads: Sequence[Link]) -> Vertex:
        sizes = [(slot, *sorted(operand.shape)) for slot, operand in layer.operands.items()] if layer else []
        vertex, deepest = Vertex(hash((kind, self._scopes[node.graph], *sizes)), layer, reads), 0
        for value in reads:
            depth, ends = self._comes_from.get(value, NOWHERE)
            if ends:
                vertex.before = hash((vertex.before, frozenset([end.before for end, _ in ends])))
                deepest = max(deepest, depth)
        self._comes_from[vertex] = (deepest + 1, ((vertex, 0),))
        self.vertices.append(vertex)
        self._of_node.setdefault(node, []).append(vertex)
        if layer:
            self.of_layer[layer] = vertex
        return vertex

    def _forward(self, node: Node) -> None:
        op, inputs = self.layers.acts_as(node)
        known, kind = self._comes_from, KINDS.get(op, op)
        if kind in HEAVY and not ((layer := self.layers.at(node)) and layer.kind == SCALE_SHIFT):
            reach = known[self._vertex(node, kind, layer, (layer.data,) if layer else inputs[:2])]
        elif op in _ATTENTION:
            parts = self.layers.by_node.get(node, [])
            reads: Sequence[Link] = inputs
            if len(parts) == 3:
                reads = [self._vertex(node, part.kind, part, (part.data,)) for part in parts]
            query, key, value = (*reads, None, None, None)[:3]
            scores = self._vertex(node, LINEAR, None, (query, key or query))
            reach = known[self._vertex(node, LINEAR, None, (scores, value or query))]
        elif op in SHAPE_ONLY:
            return
        elif node in self.layers.plumbing and inputs:
            reach = known.get(inputs[0], NOWHERE)
        else:
            reach = _furthest([known[value] for value in inputs if value in known])
        if node.subgraphs:
            reach = _furthest([reach, *(known.get(v, NOWHERE) for graph in node.subgraphs for v in graph.outputs)])
        for output in node.outputs:
            if output is not None:
                known[output] = reach

    def _backward(self, node: Node) -> None:
        op, inputs = self.layers.acts_as(node)
        known, outputs = self._goes_to, node.outputs
        # Attention also hands on keys and values, which unfused are reached by a shorter way.
        if len(outputs) == 1 or (outputs and op in _ATTENTION):
            reach = known.get(outputs[0], NOWHERE)
        else:
            reach = _furthest([known.get(value, NOWHERE) for value in outputs])
        if vertices := self._of_node.get(node):
            known[vertices[-1]] = reach
            for vertex in reversed(vertices):
                depth, ends = known.get(vertex, NOWHERE)
                vertex.after = hash((vertex.own, frozenset([(end.after, slot) for end, slot in ends])))
                for slot, value in enumerate(vertex.reads):
                    self._feed(value, (max(0, depth) + 1, ((vertex, slot),)))
        elif op not in SHAPE_ONLY:
            for value in inputs[:1] if node in self.layers.plumbing else inputs:
                if value is not None and value.tensor is None:
                    self._feed(value, reach)
            for graph in node.subgraphs:
                for value in graph.outputs:
                    self._feed(value, reach)

    def _feed(self, value: Link, reach: Reach) -> None:
        if value is not None and (earlier := self._goes_to.setdefault(value, reach)) is not reach:
            self._goes_to[value] = _furthest([earlier, reach])
