"""Names and edges: each value is defined once, before it is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.graph.walk import ancestors, dependencies, enclosing_nodes, sorted_nodes
from validator.report import Finding, Severity
from validator.rules import integrity as rules
from validator.tensors.tensor import Tensor

# Finding what a node depends on can take a pass over the graph, so it is done for this many at most.
_MAX_SEARCHES = 20


def check(model: OnnxModel) -> Iterator[Finding]:
    yield from map(_dangling, model.undefined)
    yield from _redefined(model)
    shadowing = _Shadowing()
    for graph in model.graphs:
        yield from _borrowed_outputs(graph)
        yield from shadowing.check(graph)
    for graph in model.graphs:
        yield from _duplicate_node_names(graph)
    yield from _order(model)


def _dangling(value: Value) -> Finding:
    use = f"{value.graph.label} gives out"
    if value.consumers:
        use = f"the node {value.consumers[0].label} reads"
    message = f"{use} {value.name}, which is no input, no initializer and no node's output"
    return rules.DANGLING_INPUT.at(value.name, message)


def _redefined(model: OnnxModel) -> Iterator[Finding]:
    if not model.redefined:
        return
    later_definitions: dict[Value, list[Node | None]] = {}
    for value, node in model.redefined:
        later_definitions.setdefault(value, []).append(node)
    stored: dict[tuple[Graph, str], list[Tensor]] = {}
    for value in model.constants:
        assert value.tensor is not None
        stored.setdefault((value.graph, value.name), []).append(value.tensor)
    for value, nodes in later_definitions.items():
        yield _defined_again(value, nodes, stored.get((value.graph, value.name), []))


def _defined_again(value: Value, nodes: list[Node | None], tensors: list[Tensor]) -> Finding:
    is_always_stored = len(tensors) == len(nodes) + 1
    if is_always_stored and all(_are_equal(tensors[0], other) for other in tensors[1:]):
        message = f"{value.graph.label} stores {value.name} {len(tensors)} times, with the same values"
        return rules.DUPLICATE_VALUE.at(value.name, message, severity=Severity.WARNING)
    second = "a second initializer or input"
    if nodes[0] is not None:
        second = f"the node {nodes[0].label}"
    return rules.DUPLICATE_VALUE.at(value.name, f"{value.name} is defined by {_definition(value)} and by {second}")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if not (first.readable and second.readable):
        return False
    return first.shape == second.shape and first.same_bytes(second)


def _definition(value: Value) -> str:
    if value.producer:
        return f"the node {value.producer.label}"
    if value.tensor:
        return "an initializer"
    return "an input"


def _borrowed_outputs(graph: Graph) -> Iterator[Finding]:
    for value in graph.outputs:
        if value.graph is not graph and value.is_defined:
            message = f"{graph.label} gives out {value.name}, a value of an outer graph, with no node in between"
            yield rules.DANGLING_INPUT.at(value.name, message, "Pass the value through an Identity node.")


class _Shadowing:
    """A subgraph's nodes may not reuse a name that is visible outside it."""

    def __init__(self) -> None:
        self._ancestors: dict[Node, set[Node]] = {}

    def check(self, graph: Graph) -> Iterator[Finding]:
        for owner in enclosing_nodes(graph):
            for name, inner in graph.values.items():
                outer = owner.graph.values.get(name)
                if inner.producer and outer and _is_visible(outer, owner):
                    yield self._finding(inner, outer, owner)

    def _finding(self, inner: Value, outer: Value, owner: Node) -> Finding:
        again = f"in {inner.graph.label}, by {_definition(inner)}"
        message = f"{inner.name} is defined by {_definition(outer)} and, {again}"
        # onnxruntime objects only if its own order, which need not be the file's, has the outer one first.
        if inner.tensor is None and self._must_come_first(outer, owner):
            return rules.DUPLICATE_VALUE.at(inner.name, message)
        return rules.DUPLICATE_VALUE.at(inner.name, message, severity=Severity.WARNING)

    def _must_come_first(self, value: Value, node: Node) -> bool:
        if value.producer is None:
            return True
        if node not in self._ancestors and len(self._ancestors) < _MAX_SEARCHES:
            self._ancestors[node] = ancestors([node])
        return value.producer in self._ancestors.get(node, ())


def _is_visible(value: Value, node: Node) -> bool:
    if value.producer is None:
        return value.is_defined
    return value.producer.index < node.index


def _duplicate_node_names(graph: Graph) -> Iterator[Finding]:
    # onnxruntime turns Constant nodes into initializers before it looks at names.
    counts = Counter([node.name for node in graph.nodes if node.op != "Constant"])
    for name, count in counts.items():
        if count > 1 and name:
            yield rules.DUPLICATE_NODE_NAME.at(name, f"{count} nodes of {graph.label} are named {name}")


class _EarlyRead(NamedTuple):
    reader: Node
    """In the value's own graph: the node that reads it, or that holds the subgraph that does."""
    value: Value
    producer: Node


def _early_reads(model: OnnxModel) -> Iterator[_EarlyRead]:
    for node in model.nodes:
        for value in node.inputs:
            if value is None or value.producer is None:
                continue
            reader = node
            while reader.graph is not value.graph and reader.graph.owner:
                reader = reader.graph.owner
            if value.producer.index >= reader.index:
                yield _EarlyRead(reader, value, value.producer)


def _order(model: OnnxModel) -> list[Finding]:
    early = list(_early_reads(model))
    if not early:
        return []
    if cycles := list(_cycles(model)):
        return cycles
    first = early[0]
    message = f"{first.reader.label} reads {first.value.name}, but comes before {first.producer.label}, which makes it"
    if others := len({read.reader for read in early}) - 1:
        message += f"; {others:,} more nodes come too early"
    return [rules.NODES_NOT_SORTED.at(first.reader.label, message)]


def _cycles(model: OnnxModel) -> Iterator[Finding]:
    """Report the edges that still point backwards once the nodes are sorted."""
    positions = {node: position for position, node in enumerate(model.derived(sorted_nodes))}
    for node in model.nodes:
        for value in filter(None, dependencies(node)):
            if value.producer and positions[value.producer] >= positions[node]:
                message = f"{node.label} reads {value.name}, which depends on its own output"
                yield rules.GRAPH_CYCLE.at(node.label, message)
