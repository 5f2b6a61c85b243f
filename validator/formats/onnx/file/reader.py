"""Opens an ONNX file into an index of its graphs, leaving the weights on disk."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from validator.formats.onnx.file import typed_fields, wire
from validator.formats.onnx.file.external import ExternalData
from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value, domain_name
from validator.formats.onnx.file.native import pb, text
from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Shape
from validator.tensors.tensor import FileRange, Payload, Tensor

_Attribute = pb.AttributeProto
_EXTERNAL = pb.TensorProto.EXTERNAL
_OTHER_FORMATS = {
    (0, b"PK\x03\x04"): "a zip archive, such as a PyTorch checkpoint",
    (0, b"\x1f\x8b"): "a gzip archive",
    (4, b"ORTM"): "in onnxruntime's own .ort format",
    (4, b"TFL3"): "a TensorFlow Lite model",
}
_PLAIN_CONSTANTS = {
    "value_float": dtypes.FLOAT,
    "value_floats": dtypes.FLOAT,
    "value_int": dtypes.INT64,
    "value_ints": dtypes.INT64,
}


def read_onnx(file: DataFile, path: Path, workspace: Path) -> OnnxModel:
    head = file.read(0, min(8, file.size))
    for (offset, magic), what in _OTHER_FORMATS.items():
        if head.startswith(magic, offset):
            raise ReadError(Damage.MALFORMED, f"it is not an ONNX model: it is {what}")
    data, spans = wire.strip(file)
    try:
        proto = pb.ModelProto.FromString(data)
    except DecodeError as error:
        raise ReadError(Damage.MALFORMED, f"it is not an ONNX model, or nests too deeply: {error}") from None
    del data
    if not proto.HasField("graph"):
        if proto.ir_version:
            raise ReadError(
                Damage.TRUNCATED, f"the file is truncated: it ends after {file.size:,} bytes, with no graph"
            )
        raise ReadError(Damage.MALFORMED, "it is not an ONNX model: it has no graph")
    if proto.ir_version >= 3 and not proto.opset_import:
        raise ReadError(Damage.TRUNCATED, "the file is truncated: the opsets that should follow its graph are missing")
    model = OnnxModel(proto, path, file, ExternalData(path.parent, workspace))
    try:
        indexer = _Indexer(model, spans)
        indexer.graph(model.graph, ())
        for function in proto.functions:
            body = Graph(function, f"function {text(function.name)}", None)
            model.functions[domain_name(function.domain), text(function.name), text(function.overload)] = body
            indexer.graph(body, ())
    except ReadError:
        model.close()
        raise
    return model


def _checked(name: str | bytes) -> str:
    if len(name) > limits.MAX_NAME_LENGTH:
        limits.enforce("the length of a name", len(name), limits.MAX_NAME_LENGTH)
    return name if isinstance(name, str) else text(name)


class _Indexer:
    def __init__(self, model: OnnxModel, spans: dict[str, wire.Span]) -> None:
        self.model, self.spans = model, spans
        self.node_count = 0
        self.operators: dict[tuple[str, str], tuple[str, str]] = {}
        self.headers: dict[tuple[int, ...], tuple[DType, Shape, int]] = {}
        """For a type code and dimensions: the type, the shape, and the bytes that they take (-1 if absurd)."""

    def graph(self, graph: Graph, outer: tuple[Graph, ...]) -> None:
        model, proto, values = self.model, graph.proto, graph.values
        self.node_count += len(proto.node)
        limits.enforce("the nesting of subgraphs", len(outer), limits.MAX_NESTING)
        limits.enforce("the number of nodes", self.node_count, limits.MAX_NODES)
        model.graphs.append(graph)
        if isinstance(proto, pb.GraphProto):
            self.initializers(graph, proto)
            inputs, outputs = [info.name for info in proto.input], [info.name for info in proto.output]
        else:
            inputs, outputs = list(proto.input), list(proto.output)
        for name in map(_checked, inputs):
            value = values.setdefault(name, Value(name, graph))
            if value.is_input:
                model.redefined.append((value, None))
            value.is_input = True
            graph.inputs.append(value)

        # All definitions first: quantizers write nodes before those that they read from.
        protos = list(proto.node)
        for index, node_proto in enumerate(protos):
            spelt = (node_proto.op_type, node_proto.domain)
            op, domain = self.operators.get(spelt) or self.operator(spelt)
            node = Node(op, domain, _checked(node_proto.name), graph, index)
            node.outputs = [self.define(name, graph, node) if name else None for name in node_proto.output[:]]
            graph.nodes.append(node)
        scopes = (graph, *outer)
        for node, node_proto in zip(graph.nodes, protos, strict=True):
            node.inputs = [
                values.get(name) or self.lookup(name, scopes) if name else None for name in node_proto.input[:]
            ]
            for read in node.inputs:
                if read is not None:
                    read.consumers.append(node)
            if attributes := node_proto.attribute:
                node.attributes = self.attributes(node, attributes, scopes)
            model.nodes.append(node)
        for name in outputs:
            graph.outputs.append(self.lookup(name, scopes))
            graph.outputs[-1].is_output = True

    def operator(self, spelt: tuple[str, str]) -> tuple[str, str]:
        op, domain = map(_checked, spelt)
        return self.operators.setdefault(spelt, (op, "" if domain == "ai.onnx" else domain))

    def initializers(self, graph: Graph, proto: pb.GraphProto) -> None:
        count = len(self.model.tensors) + len(proto.initializer) + len(proto.sparse_initializer)
        limits.enforce("the number of tensors", count, limits.MAX_TENSORS)
        for tensor_proto in proto.initializer:
            tensor = self.tensor(tensor_proto, _checked(tensor_proto.name))
            value = self.define(tensor.name, graph, None)
            value.tensor = tensor
            graph.initializers.append(tensor)
            self.model.constants.append(value)
        for sparse in proto.sparse_initializer:
            self.define(self.sparse(sparse, _checked(sparse.values.name)), graph, None).is_sparse = True

    def define(self, name: str, graph: Graph, producer: Node | None) -> Value:
        """A second definition gets a value of its own, which nothing reads."""
        value = Value(_checked(name), graph, producer)
        first = graph.values.setdefault(value.name, value)
        if first is not value:
            self.model.redefined.append((first, producer))
        return value

    def lookup(self, name: str, scopes: tuple[Graph, ...]) -> Value:
        name = _checked(name)
        for graph in scopes:
            if name in graph.values:
                return graph.values[name]
        value = scopes[0].values[name] = Value(name, scopes[0])
        self.model.undefined.append(value)
        return value

    def attributes(self, node: Node, protos: Iterable[pb.AttributeProto], scopes: tuple[Graph, ...]) -> dict[str, Any]:
        found = {}
        constant = node.output if node.op == "Constant" and not node.domain else None
        for attribute in protos:
            name, kind = _checked(attribute.name), attribute.type
            value: Any = None
            if attribute.ref_attr_name:
                continue
            if kind == _Attribute.INT:
                value = attribute.i
            elif kind == _Attribute.FLOAT:
                value = attribute.f
            elif kind == _Attribute.STRING:
                value = text(attribute.s)
            elif kind == _Attribute.INTS:
                value = list(attribute.ints)
            elif kind == _Attribute.FLOATS:
                value = list(attribute.floats)
            elif kind == _Attribute.STRINGS:
                value = [text(item) for item in attribute.strings]
            else:
                value = self.messages(node, attribute, constant.name if constant else f"{node.label}.{name}", scopes)
            if constant and name in _PLAIN_CONSTANTS and kind in (1, 2, 6, 7):
                with np.errstate(all="ignore"):
                    array = np.array(value).astype(_PLAIN_CONSTANTS[name].numpy)
                value = Tensor(constant.name, _PLAIN_CONSTANTS[name], array.shape, array.tobytes())
                self.model.tensors.append(value)
            if constant and isinstance(value, Tensor) and constant.tensor is None:
                constant.tensor = value
                self.model.constants.append(constant)
            if value is not None:
                found[name] = value
        return found

    def messages(self, node: Node, attribute: pb.AttributeProto, name: str, scopes: tuple[Graph, ...]) -> Tensor | None:
        """Index the graphs and tensors that an attribute holds, and return its single tensor if it has one."""

        def held(single: str, many: Iterable[Any]) -> list[Any]:
            return [*([getattr(attribute, single)] if attribute.HasField(single) else []), *many]

        for proto in held("g", attribute.graphs):
            subgraph = Graph(proto, text(attribute.name), node)
            node.subgraphs += (subgraph,)
            self.graph(subgraph, scopes)
        for sparse in held("sparse_tensor", attribute.sparse_tensors):
            self.sparse(sparse, name)
        tensors = [self.tensor(proto, name) for proto in held("t", attribute.tensors)]
        return tensors[0] if attribute.HasField("t") else None

    def sparse(self, proto: pb.SparseTensorProto, name: str) -> str:
        self.model.sparse.append((self.tensor(proto.values, name), self.tensor(proto.indices, f"{name}.indices")))
        return name

    def tensor(self, proto: pb.TensorProto, name: str) -> Tensor:
        header = (proto.data_type, *proto.dims[:])
        if header not in self.headers:
            dtype, shape = dtypes.by_code(header[0]), header[1:]
            limits.enforce(f"the rank of {name}", len(shape), limits.MAX_RANK)
            self.headers[header] = dtype, shape, dtype.nbytes(prod(shape)) if min(shape, default=1) > 0 else -1
        dtype, shape, nbytes = self.headers[header]
        raw = proto.raw_data
        plain = raw and len(raw) == nbytes and proto.data_location != _EXTERNAL
        payload = raw if plain else self.payload(proto, dtype, shape)
        tensor = Tensor(name, dtype, shape, payload)
        self.model.tensors.append(tensor)
        return tensor

    def payload(self, proto: pb.TensorProto, dtype: DType, shape: tuple[int, ...]) -> bytes | Payload | ReadError:
        span = self.spans.get(proto.doc_string)
        entries = None
        if proto.data_location == _EXTERNAL:
            entries = {text(entry.key): _checked(entry.value) for entry in proto.external_data}
        if span or entries is not None:
            proto.ClearField("doc_string")
            proto.ClearField("external_data")
            proto.data_location = _EXTERNAL
            proto.external_data.add(key="location", value="#")
        size = prod(shape)
        nbytes = dtype.nbytes(size)
        if min(shape, default=0) < 0 or prod(filter(None, shape)) >= 2**60:
            return ReadError(Damage.PAYLOAD_SIZE, f"no tensor can have its shape {list(shape)}")
        if not dtype.bits:
            if entries is not None:
                self.model.external.locate({"location": entries.get("location", "")}, 0)
            return b"".join(len(item).to_bytes(4, "little") + item for item in proto.string_data)
        if entries is not None:
            return self.model.external.locate(entries, nbytes)

        field = typed_fields.field_of(dtype)
        payload: bytes | Payload
        if span and span.field == "raw_data":
            field, found, payload = "raw_data", span.length, FileRange(self.model.file, span.offset)
        elif span and span.field == field and field in ("float_data", "double_data"):
            found = span.length // np.dtype(typed_fields.ENTRY_TYPES[field]).itemsize
            payload = FileRange(self.model.file, span.offset)
        elif span and span.field == field:
            payload = typed_fields.Varints(self.model.file, span.offset, span.length, dtype)
            found = len(payload)
        elif proto.raw_data:
            field, found, payload = "raw_data", len(proto.raw_data), proto.raw_data
        else:
            values = np.array(getattr(proto, field), typed_fields.ENTRY_TYPES[field])
            found, payload = len(values), typed_fields.to_octets(values, dtype).tobytes()
        needed, unit = (nbytes, "bytes") if field == "raw_data" else (typed_fields.entry_count(dtype, size), "entries")
        if found == needed:
            return payload
        message = f"its {field} has {found:,} {unit}, but {dtype.name} {list(shape)} takes {needed:,}"
        if dtype.bits < 8 and found == size:
            message += f": the values are stored one a byte instead of {dtype.bits} bits each"
        return ReadError(Damage.PAYLOAD_SIZE, message)
