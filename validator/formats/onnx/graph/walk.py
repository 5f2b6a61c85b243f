"""Walks over a graph. Each one ends on any input, cycles included.

The short walks take `through`, a set of operators from `traits`, and pass those by their first input. They take a
quantized operator for the float one that it stands for, so QuantizeLinear and DequantizeLinear count as Identity.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.schemes import float_op

# Real chains of casts, reshapes and Q/DQ pairs have a handful of nodes. A short walk gives up after this many.
MAX_HOPS = 32
# Nodes. A search that branches goes no further once it has met this many.
MAX_VISITS = 200


def dependencies(node: Node) -> Sequence[Value | None]:
    """Return the values that a node needs: its inputs, and the outputs of its subgraphs."""
    if not node.subgraphs:
        return node.inputs
    return [*node.inputs, *(value for subgraph in node.subgraphs for value in subgraph.outputs)]


def sorted_nodes(model: OnnxModel) -> list[Node]:
    """Return all nodes with producers first. A cycle is cut where it closes. Use through `model.derived`."""
    order: list[Node] = []
    seen: set[Node | None] = {None}
    for root in model.nodes:
        if root in seen:
            continue
        seen.add(root)
        if _is_ready(root, seen):  # as it is in most files, which are sorted
            order.append(root)
            continue
        stack = [(root, iter(dependencies(root)))]
        while stack:
            node, pending = stack[-1]
            for value in pending:
                if value is not None and (producer := value.producer) not in seen:
                    assert producer is not None
                    seen.add(producer)
                    stack.append((producer, iter(dependencies(producer))))
                    break
            else:
                stack.pop()
                order.append(node)
    return order


def _is_ready(node: Node, seen: set[Node | None]) -> bool:
    for value in dependencies(node):  # noqa: SIM110 - `all` over a generator takes twice as long
        if value is not None and value.producer not in seen:
            return False
    return True


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Return these nodes and all that they depend on."""
    pending = list(nodes)
    seen = set(pending)
    while pending:
        for value in dependencies(pending.pop()):
            if value is not None and value.producer is not None and value.producer not in seen:
                seen.add(value.producer)
                pending.append(value.producer)
    return seen


def readers(node: Node) -> Iterator[Node]:
    return (reader for value in node.outputs if value for reader in value.consumers)


def producers(node: Node) -> Iterator[Node]:
    return (value.producer for value in node.inputs if value and value.producer)


def reached(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Yield these nodes, and then those that steps lead to from them, the nearest first."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for node in found:
        yield node
        if len(found) < MAX_VISITS:
            fresh = [each for each in dict.fromkeys(step(node)) if each not in seen]
            seen.update(fresh)
            found += fresh


def dead_nodes(model: OnnxModel) -> set[Node]:
    """Return the nodes that no output of any graph depends on. Use through `model.derived`."""
    live = ancestors(value.producer for graph in model.graphs for value in graph.outputs if value.producer)
    return {node for node in model.derived(sorted_nodes) if node not in live}


def enclosing_nodes(graph: Graph) -> Iterator[Node]:
    """Yield the If, Loop or Scan that holds a subgraph, then the one that holds that node, and so on."""
    while graph.owner is not None:
        yield graph.owner
        graph = graph.owner.graph


def outermost(graph: Graph) -> Graph:
    """Return the main graph or the function body that a graph lies in."""
    while graph.owner is not None:
        graph = graph.owner.graph
    return graph


def upstream(value: Value | None, through: Container[str]) -> Iterator[Node]:
    """Yield the producer of a value and, while that is one to pass, the producer of its first input."""
    for _ in range(MAX_HOPS):
        if value is None or value.producer is None:
            return
        node = value.producer
        yield node
        if float_op(node) not in through:
            return
        value = node.input(0)


def origin(value: Value, through: Container[str]) -> Value:
    """Return a value as it was before the operators to pass."""
    for node in upstream(value, through):
        if float_op(node) in through:
            value = node.input(0) or value
    return value


def sole_reader(value: Value | None) -> Node | None:
    """Return the node that reads a value, if nothing else does and the value is no graph output."""
    if value is None or value.is_output or len(value.consumers) != 1:
        return None
    return value.consumers[0]


def downstream(value: Value | None, through: Container[str]) -> Iterator[Node]:
    """Yield the sole reader of a value and, while that is one to pass, the sole reader of its output."""
    for _ in range(MAX_HOPS):
        node = sole_reader(value)
        if node is None:
            return
        yield node
        if float_op(node) not in through:
            return
        value = node.output


def final_readers(value: Value, through: Container[str], stop: Container[Node] = ()) -> Iterator[tuple[Node, Value]]:
    """Yield each node that uses a value, with the input that it arrives as. The nodes in `stop` are never passed."""
    pending = [value]
    for _ in range(MAX_HOPS):
        if not pending:
            return
        current = pending.pop()
        for node in current.consumers:
            passes = float_op(node) in through and node.input(0) is current and node not in stop
            if passes and node.output is not None and node.output.consumers:
                pending.append(node.output)
            else:
                yield node, current
