"""A thin index over a model's graphs. It describes damaged graphs as they are, and repairs nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from validator.formats.onnx.file.external import ExternalData
from validator.formats.onnx.file.native import pb, text
from validator.system.files import DataFile
from validator.tensors.tensor import Tensor

T = TypeVar("T")

# Shared by all nodes until the reader replaces them.
NO_ATTRIBUTES: Mapping[str, Any] = {}

_QUANTIZED_NAME = re.compile(r"^Q[A-Z]|[Qq]uant|Integer|NBits|Bnb4|FpQ4|Float8|FixNeuron|^(MatMul|Gather|MoE)Packed$")


@lru_cache(maxsize=1024)
def _is_quantized_name(op: str) -> bool:
    return _QUANTIZED_NAME.search(op) is not None


def domain_name(spelt: str | bytes) -> str:
    """Return a domain as this index spells it: the default one, which files may call `ai.onnx`, is empty."""
    if spelt == "ai.onnx":
        return ""
    return text(spelt)


def opset_versions(imports: Iterable[pb.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


class Value:
    """What a name stands for in its scope. Two subgraphs may use one name, so values compare by identity."""

    __slots__ = ("consumers", "graph", "is_input", "is_output", "is_sparse", "name", "producer", "tensor")

    def __init__(self, name: str, graph: Graph, producer: Node | None = None) -> None:
        self.name = name
        self.graph = graph
        self.producer = producer
        self.tensor: Tensor | None = None
        """Set for an initializer and for the output of a Constant node."""
        self.consumers: list[Node] = []
        """Once for each input that reads it, nodes of subgraphs included."""
        self.is_input = False
        self.is_output = False
        self.is_sparse = False

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def is_defined(self) -> bool:
        is_stored = self.tensor is not None or self.is_sparse
        return is_stored or self.is_input or self.producer is not None


class Node:
    """`domain` is empty for the default one. An optional input or output that is left out is None."""

    __slots__ = ("attributes", "domain", "graph", "index", "inputs", "name", "op", "outputs", "subgraphs")

    def __init__(self, op: str, domain: str, name: str, graph: Graph, index: int) -> None:
        self.op = op
        self.domain = domain
        self.name = name
        self.graph = graph
        self.index = index
        self.inputs: tuple[Value | None, ...] = ()
        self.outputs: tuple[Value | None, ...] = ()
        self.attributes = NO_ATTRIBUTES
        """Numbers, strings and lists of them; tensors as Tensor. Graphs are in `subgraphs`."""
        self.subgraphs: tuple[Graph, ...] = ()

    def __repr__(self) -> str:
        return f"<{self.op} {self.label}>"

    @property
    def proto(self) -> pb.NodeProto:
        return self.graph.proto.node[self.index]

    @property
    def label(self) -> str:
        """Its name, or for an unnamed node something to find it by."""
        if self.name:
            return self.name
        if self.output:
            return f"{self.op}({self.output.name})"
        return f"{self.op}#{self.index}"

    @property
    def is_quantized(self) -> bool:
        """Whether the operator's name says so. That holds for all that `schemes` decodes, and for many more."""
        return _is_quantized_name(self.op)

    @property
    def output(self) -> Value | None:
        """The first output."""
        if self.outputs:
            return self.outputs[0]
        return None

    def input(self, index: int | None) -> Value | None:
        if index is None or index >= len(self.inputs):
            return None
        return self.inputs[index]

    def integer(self, name: str, default: int) -> int:
        """Return an attribute, or the default if it is missing or of another type."""
        value = self.attributes.get(name)
        if isinstance(value, int):
            return value
        return default

    def number(self, name: str, default: float) -> float:
        value = self.attributes.get(name)
        if isinstance(value, float):
            return value
        return default

    def integers(self, name: str) -> list[int] | None:
        value = self.attributes.get(name)
        if isinstance(value, list) and all(isinstance(item, int) for item in value):
            return value
        return None


class Graph:
    """The main graph, a subgraph (`owner` holds it in its attribute `name`) or a function's body."""

    __slots__ = ("initializers", "inputs", "name", "nodes", "outputs", "owner", "proto", "values")

    def __init__(self, proto: pb.GraphProto | pb.FunctionProto, name: str, owner: Node | None) -> None:
        self.proto = proto
        self.name = name
        self.owner = owner
        self.nodes: list[Node] = []
        self.values: dict[str, Value] = {}
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.initializers: list[Tensor] = []

    @property
    def label(self) -> str:
        if self.owner is None:
            return self.name
        return f"{self.name} of {self.owner.label}"

    def walk(self) -> Iterator[Node]:
        """Yield its nodes and those of its subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.walk()


class OnnxModel:
    """An open model.

    `proto` lacks the initializers of the main graph, which are in `graph.initializers` alone. Each other large or
    external tensor has the location `#` there, which stands for data held elsewhere.
    """

    format = "onnx"

    def __init__(self, proto: pb.ModelProto, path: Path, file: DataFile, external: ExternalData) -> None:
        self.proto = proto
        self.path = path
        self.file = file
        self.external = external
        self.opsets = opset_versions(proto.opset_import)
        self.graph = Graph(proto.graph, "the main graph", None)
        self.graphs: list[Graph] = []
        """The main graph, subgraphs and function bodies."""
        self.functions: dict[tuple[str, str, str], Graph] = {}
        """The body of each function, by domain, name and overload."""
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
        """Return `compute(self)`, worked out once for all the steps that ask."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        result: T = self._derived[compute]
        return result

    def function_of(self, node: Node) -> Graph | None:
        """Return the body of the function that a node calls, if the model defines one."""
        if not self.functions:
            return None
        return self.functions.get((node.domain, node.op, text(node.proto.overload)))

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
        return any(node.is_quantized for node in self.nodes)

    def close(self) -> None:
        self.file.close()
        self.external.close()
