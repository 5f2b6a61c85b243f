"""Names and edges: each value is defined once, before it is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.report import Finding, Severity
from validator.rules import integrity as rules
from validator.tensors.tensor import Tensor

# Finding what a node depends on can take a pass over the graph, so it is done for this many at most.
_MAX_SEARCHES = 20


def check(model: OnnxModel) -> Iterator[Finding]:
    yield from map(_dangling, model.undefined)
    yield from _redefined(model)
    yield from _scopes(model)
    for graph in model.graphs:
        # onnxruntime turns Constant nodes into initializers before it looks at names.
        names = Counter([node.name for node in graph.nodes if node.op != "Constant"])
        for name, count in names.items():
            if count > 1 and name:
                yield rules.DUPLICATE_NODE_NAME.at(name, f"{count} nodes of {graph.label} are named {name}")
    yield from _order(model)


def _dangling(value: Value) -> Finding:
    reader = f"the node {value.consumers[0].label} reads" if value.consumers else f"{value.graph.label} gives out"
    message = f"{reader} {value.name}, which is no input, no initializer and no node's output"
    return rules.DANGLING_INPUT.at(value.name, message)


def _redefined(model: OnnxModel) -> Iterator[Finding]:
    names = {value.name for value, _ in model.redefined}
    copies: dict[tuple[Graph, str], list[Tensor]] = {}
    for value in model.constants if names else ():
        if value.name in names and value.tensor:
            copies.setdefault((value.graph, value.name), []).append(value.tensor)
    seconds: dict[Value, list[Node | None]] = {}
    for value, node in model.redefined:
        seconds.setdefault(value, []).append(node)
    for value, nodes in seconds.items():
        tensors = copies.get((value.graph, value.name), [])
        if len(tensors) == len(nodes) + 1 and all(_equal(tensors[0], other) for other in tensors[1:]):
            message = f"{value.graph.label} stores {value.name} {len(tensors)} times, with the same values"
            yield rules.DUPLICATE_VALUE.at(value.name, message, severity=Severity.WARNING)
        else:
            again = f"the node {nodes[0].label}" if nodes[0] else "a second initializer or input"
            yield rules.DUPLICATE_VALUE.at(value.name, f"{value.name} is defined by {_origin(value)} and by {again}")


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.readable and second.readable and first.shape == second.shape and first.same_bytes(second)


def _origin(value: Value) -> str:
    return f"the node {value.producer.label}" if value.producer else "an initializer" if value.tensor else "an input"


def _owners(graph: Graph) -> Iterator[Node]:
    while graph.owner:
        yield graph.owner
        graph = graph.owner.graph


def _scopes(model: OnnxModel) -> Iterator[Finding]:
    """A subgraph's nodes may not reuse a name that is visible outside, and its outputs must be its own."""
    before: dict[Node, set[Node]] = {}
    for graph in model.graphs:
        for value in graph.outputs:
            if value.graph is not graph and value.is_defined:
                message = f"{graph.label} gives out {value.name}, a value of an outer graph, with no node in between"
                yield rules.DANGLING_INPUT.at(value.name, message, "Pass the value through an Identity node.")
        for owner in _owners(graph):
            for name, inner in graph.values.items():
                outer = owner.graph.values.get(name)
                if not (inner.producer and outer and outer.is_defined):
                    continue
                if outer.producer and outer.producer.index >= owner.index:
                    continue
                if outer.producer and owner not in before and len(before) < _MAX_SEARCHES:
                    before[owner] = _ancestors(owner)
                # onnxruntime objects only if its own order, which need not be the file's, has the outer one first.
                certain = not inner.tensor and (not outer.producer or outer.producer in before.get(owner, ()))
                message = f"{name} is defined by {_origin(outer)} and, in {graph.label}, by {_origin(inner)}"
                yield rules.DUPLICATE_VALUE.at(name, message, severity=None if certain else Severity.WARNING)


def _ancestors(node: Node) -> set[Node]:
    seen, stack = {node}, [node]
    while stack:
        current = stack.pop()
        for value in filter(None, (*current.inputs, *(v for graph in current.subgraphs for v in graph.outputs))):
            if value.producer and value.producer not in seen:
                seen.add(value.producer)
                stack.append(value.producer)
    return seen


def _early_reads(model: OnnxModel) -> Iterator[tuple[Node, Value, Node]]:
    """A node, a value that it or one of its subgraphs reads, and the later node that makes that value."""
    for node in model.nodes:
        for value in node.inputs:
            if value is not None and value.producer is not None:
                reader = node
                while reader.graph is not value.graph and reader.graph.owner:
                    reader = reader.graph.owner
                if value.producer.index >= reader.index:
                    yield reader, value, value.producer


def _order(model: OnnxModel) -> Iterator[Finding]:
    early = list(_early_reads(model))
    if not early:
        return
    position = {node: index for index, node in enumerate(model.derived(sorted_nodes))}
    cycles = [
        rules.GRAPH_CYCLE.at(node.label, f"{node.label} reads {value.name}, which depends on its own output")
        for node in model.nodes
        for value in (*node.inputs, *(value for graph in node.subgraphs for value in graph.outputs))
        if value and value.producer and position[value.producer] >= position[node]
    ]
    yield from cycles
    if not cycles:
        reader, value, producer = early[0]
        others = len({node for node, _, _ in early}) - 1
        message = f"{reader.label} reads {value.name}, but comes before {producer.label}, which makes it"
        yield rules.NODES_NOT_SORTED.at(
            reader.label, message + f"; {others:,} more nodes come too early" * (others > 0)
        )
