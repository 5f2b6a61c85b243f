"""Opens an ONNX file into an index of its graphs, leaving the weights on disk."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from validator.formats.onnx.file import wire
from validator.formats.onnx.file.external import ExternalData
from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value, domain_name
from validator.formats.onnx.file.native import pb, text
from validator.formats.onnx.file.payloads import TensorReader, checked_name
from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile
from validator.tensors import dtypes
from validator.tensors.tensor import Tensor

Message = TypeVar("Message", pb.ModelProto, pb.GraphProto)
Scopes = tuple[Graph, ...]
"""The graphs whose names are visible, the innermost first."""

# By the offset and the bytes of their magic numbers.
_OTHER_FORMATS = {
    (0, b"PK\x03\x04"): "a zip archive, such as a PyTorch checkpoint",
    (0, b"\x1f\x8b"): "a gzip archive",
    (4, b"ORTM"): "in onnxruntime's own .ort format",
    (4, b"TFL3"): "a TensorFlow Lite model",
}
_Attribute = pb.AttributeProto
PLAIN_ATTRIBUTES: dict[int, Callable[[pb.AttributeProto], Any]] = {
    _Attribute.INT: attrgetter("i"),
    _Attribute.FLOAT: attrgetter("f"),
    _Attribute.STRING: lambda attribute: text(attribute.s),
    _Attribute.INTS: lambda attribute: list(attribute.ints),
    _Attribute.FLOATS: lambda attribute: list(attribute.floats),
    _Attribute.STRINGS: lambda attribute: [text(item) for item in attribute.strings],
}
_NUMERIC_ATTRIBUTES = (_Attribute.INT, _Attribute.FLOAT, _Attribute.INTS, _Attribute.FLOATS)
# The attributes by which a Constant node gives numbers instead of a tensor.
_CONSTANT_TYPES = {
    "value_float": dtypes.FLOAT,
    "value_floats": dtypes.FLOAT,
    "value_int": dtypes.INT64,
    "value_ints": dtypes.INT64,
}
_FIRST_IR_WITH_OPSETS = 3


def read_onnx(file: DataFile, path: Path, workspace: Path) -> OnnxModel:
    """Index a model, or raise ReadError if the file is none."""
    _refuse_other_formats(file)
    data, initializers, spans = wire.strip(file)
    proto = _parse(pb.ModelProto, data)
    del data
    _refuse_incomplete(proto, file)
    model = OnnxModel(proto, path, file, ExternalData(path.parent, workspace))
    try:
        _Indexer(model, spans).index_model(initializers)
    except ReadError:
        model.close()
        raise
    return model


def _refuse_other_formats(file: DataFile) -> None:
    head = file.read(0, min(8, file.size))
    for (offset, magic), what in _OTHER_FORMATS.items():
        if head.startswith(magic, offset):
            raise ReadError(Damage.MALFORMED, f"it is not an ONNX model: it is {what}")


def _parse(message_type: type[Message], data: bytes) -> Message:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise ReadError(Damage.MALFORMED, f"it is not an ONNX model, or nests too deeply: {error}") from None


def _refuse_incomplete(proto: pb.ModelProto, file: DataFile) -> None:
    """A file that is cut between two fields is valid protobuf, and shows it only by what is missing."""
    if not proto.HasField("graph"):
        if not proto.ir_version:
            raise ReadError(Damage.MALFORMED, "it is not an ONNX model: it has no graph")
        raise ReadError(Damage.TRUNCATED, f"the file is truncated: it ends after {file.size:,} bytes, with no graph")
    if proto.ir_version >= _FIRST_IR_WITH_OPSETS and not proto.opset_import:
        raise ReadError(Damage.TRUNCATED, "the file is truncated: the opsets that should follow its graph are missing")


class _Indexer:
    """Fills in a model's lists of graphs, nodes and tensors."""

    def __init__(self, model: OnnxModel, spans: dict[str, wire.Span]) -> None:
        self._model = model
        self._tensor_reader = TensorReader(model.file, model.external, spans)
        self._node_count = 0
        self._operators: dict[tuple[str, str], tuple[str, str]] = {}
        """Each operator and domain as the file spells them, and as two strings that all its nodes share."""

    def index_model(self, initializers: list[bytes]) -> None:
        """`initializers` are those of the main graph. The list is emptied, to free each batch once it is read."""
        initializers.reverse()
        while initializers:
            self._define_initializers(self._model.graph, _parse(pb.GraphProto, initializers.pop()))
        self._index_graph(self._model.graph, outer=())
        for function in self._model.proto.functions:
            name = text(function.name)
            body = Graph(function, f"function {name}", None)
            self._model.functions[domain_name(function.domain), name, text(function.overload)] = body
            self._index_graph(body, outer=())

    def _index_graph(self, graph: Graph, outer: Scopes) -> None:
        proto = graph.proto
        self._node_count += len(proto.node)
        limits.enforce("the nesting of subgraphs", len(outer), limits.MAX_NESTING)
        limits.enforce("the number of nodes", self._node_count, limits.MAX_NODES)
        self._model.graphs.append(graph)
        if isinstance(proto, pb.GraphProto):
            self._define_initializers(graph, proto)
            input_names = [info.name for info in proto.input]
            output_names = [info.name for info in proto.output]
        else:
            input_names = list(proto.input)
            output_names = list(proto.output)
        self._define_inputs(graph, input_names)
        # All definitions come first, since quantizers write nodes before those that they read from.
        self._define_nodes(graph, proto.node)
        scopes = (graph, *outer)
        self._connect_nodes(graph, proto.node, scopes)
        for name in output_names:
            value = self._look_up(name, scopes)
            value.is_output = True
            graph.outputs.append(value)

    def _define_initializers(self, graph: Graph, proto: pb.GraphProto) -> None:
        count = len(self._model.tensors) + len(proto.initializer) + len(proto.sparse_initializer)
        limits.enforce("the number of tensors", count, limits.MAX_TENSORS)
        for tensor_proto in proto.initializer:
            tensor = self._add_tensor(tensor_proto, checked_name(tensor_proto.name))
            value = self._define(tensor.name, graph, None)
            value.tensor = tensor
            graph.initializers.append(tensor)
            self._model.constants.append(value)
        for sparse in proto.sparse_initializer:
            name = checked_name(sparse.values.name)
            self._add_sparse(sparse, name)
            self._define(name, graph, None).is_sparse = True

    def _define_inputs(self, graph: Graph, names: list[str]) -> None:
        for name in map(checked_name, names):
            value = graph.values.setdefault(name, Value(name, graph))
            if value.is_input:
                self._model.redefined.append((value, None))
            value.is_input = True
            graph.inputs.append(value)

    def _define_nodes(self, graph: Graph, protos: Iterable[pb.NodeProto]) -> None:
        for index, proto in enumerate(protos):
            spelt = (proto.op_type, proto.domain)
            if spelt not in self._operators:
                self._operators[spelt] = checked_name(proto.op_type), domain_name(checked_name(proto.domain))
            op, domain = self._operators[spelt]
            node = Node(op, domain, checked_name(proto.name), graph, index)
            node.outputs = tuple([self._define(name, graph, node) if name else None for name in proto.output[:]])
            graph.nodes.append(node)

    def _connect_nodes(self, graph: Graph, protos: Iterable[pb.NodeProto], scopes: Scopes) -> None:
        local = graph.values
        for node, proto in zip(graph.nodes, protos, strict=True):
            inputs = [local.get(name) or self._look_up(name, scopes) if name else None for name in proto.input[:]]
            node.inputs = tuple(inputs)
            for value in node.inputs:
                if value is None:
                    continue
                if value.consumers:
                    value.consumers.append(node)
                else:  # most values have one consumer, and appending would make room for four
                    value.consumers = [node]
            if attributes := proto.attribute:
                node.attributes = self._attributes(node, attributes, scopes)
            self._model.nodes.append(node)

    def _define(self, name: str, graph: Graph, producer: Node | None) -> Value:
        """Create a value. A second definition of a name gets a value of its own, which nothing reads."""
        value = Value(checked_name(name), graph, producer)
        first = graph.values.setdefault(value.name, value)
        if first is not value:
            self._model.redefined.append((first, producer))
        return value

    def _look_up(self, name: str, scopes: Scopes) -> Value:
        """Find the value that a name stands for. One that nothing defines is created, and listed as undefined."""
        name = checked_name(name)
        for graph in scopes:
            if name in graph.values:
                return graph.values[name]
        innermost = scopes[0]
        value = innermost.values[name] = Value(name, innermost)
        self._model.undefined.append(value)
        return value

    def _attributes(self, node: Node, protos: Iterable[pb.AttributeProto], scopes: Scopes) -> dict[str, Any]:
        constant = _constant_output(node)
        attributes = {}
        for proto in protos:
            name = checked_name(proto.name)
            if proto.ref_attr_name:  # its value is up to the caller of a function
                continue
            if constant:
                value = self._constant_attribute(node, constant, proto, scopes)
            elif proto.type in PLAIN_ATTRIBUTES:
                value = PLAIN_ATTRIBUTES[proto.type](proto)
            else:
                value = self._index_messages(node, proto, f"{node.label}.{name}", scopes)
            if value is not None:
                attributes[name] = value
        return attributes

    def _constant_attribute(self, node: Node, output: Value, proto: pb.AttributeProto, scopes: Scopes) -> Any:
        """Read an attribute of a Constant node. The first that holds numbers becomes the tensor of its output."""
        if proto.type not in PLAIN_ATTRIBUTES:
            value: Any = self._index_messages(node, proto, output.name, scopes)
        else:
            value = PLAIN_ATTRIBUTES[proto.type](proto)
        if proto.type in _NUMERIC_ATTRIBUTES and (tensor := numbers_as_tensor(output, text(proto.name), value)):
            value = tensor
            self._model.tensors.append(value)
        if isinstance(value, Tensor) and output.tensor is None:
            output.tensor = value
            self._model.constants.append(output)
        return value

    def _index_messages(self, node: Node, proto: pb.AttributeProto, name: str, scopes: Scopes) -> Tensor | None:
        """Index the graphs and tensors that an attribute holds, and return its single tensor if it has one."""
        for graph_proto in _messages(proto, "g", proto.graphs):
            subgraph = Graph(graph_proto, text(proto.name), node)
            node.subgraphs += (subgraph,)
            self._index_graph(subgraph, scopes)
        for sparse in _messages(proto, "sparse_tensor", proto.sparse_tensors):
            self._add_sparse(sparse, name)
        tensors = [self._add_tensor(tensor, name) for tensor in _messages(proto, "t", proto.tensors)]
        if proto.HasField("t"):
            return tensors[0]
        return None

    def _add_sparse(self, proto: pb.SparseTensorProto, name: str) -> None:
        values = self._add_tensor(proto.values, name)
        indices = self._add_tensor(proto.indices, f"{name}.indices")
        self._model.sparse.append((values, indices))

    def _add_tensor(self, proto: pb.TensorProto, name: str) -> Tensor:
        tensor = self._tensor_reader.read(proto, name)
        self._model.tensors.append(tensor)
        return tensor


def numbers_as_tensor(output: Value, attribute: str, numbers: Any) -> Tensor | None:
    """Return the tensor of a Constant node that gives numbers in its place, as by `value_floats`."""
    dtype = _CONSTANT_TYPES.get(attribute)
    array = np.array(numbers)
    if dtype is None or array.dtype.kind not in "if":
        return None
    with np.errstate(all="ignore"):
        return Tensor(output.name, dtype, array.shape, array.astype(dtype.numpy).tobytes())


def _constant_output(node: Node) -> Value | None:
    if node.op == "Constant" and not node.domain:
        return node.output
    return None


def _messages(attribute: pb.AttributeProto, single_field: str, repeated: Iterable[Any]) -> list[Any]:
    if attribute.HasField(single_field):
        return [getattr(attribute, single_field), *repeated]
    return list(repeated)
