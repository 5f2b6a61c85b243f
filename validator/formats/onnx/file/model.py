"""A thin index over a model's graphs. It describes damaged graphs as they are, and repairs nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from validator.formats.onnx.file.external import ExternalData
from validator.formats.onnx.file.native import pb, text
from validator.system.files import DataFile
from validator.tensors.tensor import Tensor

T = TypeVar("T")
# Shared by all nodes until the reader replaces them.
_NONE: list[Any] = []
_NO_ATTRIBUTES: Mapping[str, Any] = {}


class Value:
    """What a name stands for in its scope. Two subgraphs may use one name, so values compare by identity."""

    __slots__ = ("consumers", "graph", "is_input", "is_output", "is_sparse", "name", "producer", "tensor")

    def __init__(self, name: str, graph: Graph, producer: Node | None = None) -> None:
        self.name, self.graph, self.producer = name, graph, producer
        self.tensor: Tensor | None = None
        """Set for an initializer and for the output of a Constant node."""
        self.consumers: list[Node] = []
        """Once for each input that reads it, nodes of subgraphs included."""
        self.is_input = self.is_output = self.is_sparse = False

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def is_defined(self) -> bool:
        return self.producer is not None or self.tensor is not None or self.is_input or self.is_sparse


class Node:
    """`domain` is empty for the default one. An optional input or output that is left out is None."""

    __slots__ = ("attributes", "domain", "graph", "index", "inputs", "name", "op", "outputs", "subgraphs")

    def __init__(self, op: str, domain: str, name: str, graph: Graph, index: int) -> None:
        self.op, self.domain, self.name, self.graph, self.index = op, domain, name, graph, index
        self.inputs: list[Value | None] = _NONE
        self.outputs: list[Value | None] = _NONE
        self.attributes: Mapping[str, Any] = _NO_ATTRIBUTES
        """Numbers, strings and lists of them; tensors as Tensor. Graphs are in `subgraphs`."""
        self.subgraphs: tuple[Graph, ...] = ()

    @property
    def proto(self) -> pb.NodeProto:
        return self.graph.proto.node[self.index]

    def __repr__(self) -> str:
        return f"<{self.op} {self.label}>"

    @property
    def label(self) -> str:
        """Its name, or for an unnamed node something to find it by."""
        return self.name or (f"{self.op}({self.output.name})" if self.output else f"{self.op}#{self.index}")

    @property
    def output(self) -> Value | None:
        return self.outputs[0] if self.outputs else None

    def input(self, index: int | None) -> Value | None:
        return self.inputs[index] if index is not None and index < len(self.inputs) else None

    def integer(self, name: str, default: int) -> int:
        value = self.attributes.get(name)
        return value if isinstance(value, int) else default

    def number(self, name: str, default: float) -> float:
        value = self.attributes.get(name)
        return value if isinstance(value, float) else default

    def integers(self, name: str) -> list[int] | None:
        value = self.attributes.get(name)
        return value if isinstance(value, list) and all(isinstance(item, int) for item in value) else None


class Graph:
    """The main graph, a subgraph (`owner` holds it in its attribute `name`) or a function's body."""

    __slots__ = ("initializers", "inputs", "name", "nodes", "outputs", "owner", "proto", "values")

    def __init__(self, proto: pb.GraphProto | pb.FunctionProto, name: str, owner: Node | None) -> None:
        self.proto, self.name, self.owner = proto, name, owner
        self.nodes: list[Node] = []
        self.values: dict[str, Value] = {}
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.initializers: list[Tensor] = []

    @property
    def label(self) -> str:
        return f"{self.name} of {self.owner.label}" if self.owner else self.name

    def walk(self) -> Iterator[Node]:
        """Its nodes and those of its subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.walk()


class OnnxModel:
    """An open model. In `proto`, each large or external tensor has a location that starts with `#`, which
    onnx's checker takes for data held elsewhere and does not look for."""

    format = "onnx"

    def __init__(self, proto: pb.ModelProto, path: Path, file: DataFile, external: ExternalData) -> None:
        self.proto, self.path, self.file, self.external = proto, path, file, external
        self.opsets = {
            "" if entry.domain == "ai.onnx" else text(entry.domain): entry.version for entry in proto.opset_import
        }
        self.graph = Graph(proto.graph, "the main graph", None)
        self.graphs: list[Graph] = []
        """The main graph, subgraphs and function bodies."""
        self.nodes: list[Node] = []
        """Those of all graphs, in the file's order; a subgraph's come just before the node that holds it."""
        self.tensors: list[Tensor] = []
        """Every stored tensor: initializers, attributes, and the parts of sparse tensors."""
        self.constants: list[Value] = []
        """Initializers and the outputs of Constant nodes."""
        self.sparse: list[tuple[Tensor, Tensor]] = []
        """The values and the indices of sparse initializers and constants."""
        self.redefined: list[tuple[Value, Node | None]] = []
        """Values defined a second time in one graph, by that node or by another initializer or input."""
        self.undefined: list[Value] = []
        """Values that a node or a graph output reads and nothing defines."""
        self._derived: dict[Callable[..., Any], Any] = {}

    def derived(self, compute: Callable[[OnnxModel], T]) -> T:
        """`compute(self)`, worked out once for all the steps that ask."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        result: T = self._derived[compute]
        return result

    @property
    def data_paths(self) -> list[Path]:
        return self.external.paths

    @property
    def size(self) -> int:
        """Bytes on disk, with external data."""
        files = {file.identity: file.size for file in self.external.files.values() if isinstance(file, DataFile)}
        return self.file.size + sum(files.values())

    @property
    def is_quantized(self) -> bool:
        from validator.formats.onnx.schemes import is_quantized_op

        return any(map(is_quantized_op, self.nodes))

    def close(self) -> None:
        self.file.close()
        self.external.close()


def sorted_nodes(model: OnnxModel) -> list[Node]:
    """All nodes with producers first, whatever the file's order. A cycle is cut where it closes."""
    order: list[Node] = []
    seen: set[Node] = set()
    for root in model.nodes:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, _reads(root))]
        while stack:
            for value in stack[-1][1]:
                if value is not None and value.producer is not None and value.producer not in seen:
                    seen.add(value.producer)
                    stack.append((value.producer, _reads(value.producer)))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def _reads(node: Node) -> Iterator[Value | None]:
    if node.subgraphs:
        return iter([*node.inputs, *(value for subgraph in node.subgraphs for value in subgraph.outputs)])
    return iter(node.inputs)
