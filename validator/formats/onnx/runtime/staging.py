"""The copy of a model that onnxruntime is given.

onnxruntime never sees a location that the file states. Each large tensor points at the bytes that our reader found
and checked, wherever they lie, so nothing is copied, size is no obstacle, and links are already followed.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.file.native import pb, text
from validator.formats.onnx.file.payloads import as_proto
from validator.formats.onnx.graph import traits
from validator.system.errors import Damage, ReadError
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Array, Lazy
from validator.tensors.tensor import FileRange, Tensor

# Shape inference reads shapes and axes from the graph itself, so small tensors have to be in it.
INLINE_BYTES = 1024
# onnxruntime maps the data that we write into memory, and its kernels read whole cache lines.
ALIGNMENT = 64
_EXTERNAL = pb.TensorProto.EXTERNAL
_KINDS = pb.AttributeProto
_PLAIN_KINDS = (_KINDS.INT, _KINDS.FLOAT, _KINDS.STRING, _KINDS.INTS, _KINDS.FLOATS, _KINDS.STRINGS)


class Staged(NamedTuple):
    path: Path
    root: Path
    """The folder that its locations are relative to."""
    size: int
    watched: tuple[str, ...] = ()
    """Inner values that were made outputs."""


class _Placement(NamedTuple):
    """Where the bytes of a tensor lie."""

    proto: pb.TensorProto
    path: Path
    offset: int
    length: int


class Draft:
    """An editable copy of a model. Raises ReadError if the model has data that our reader did not accept."""

    def __init__(self, model: OnnxModel, path: Path, replaced: Mapping[Value, Lazy] | None = None) -> None:
        """`replaced` gives other values for stored float tensors."""
        for tensor in model.tensors:
            if problem := tensor.problem:
                raise ReadError(problem.damage, f"{tensor.name}: {problem.message}", problem.file)
        self.model = model
        self.proto = pb.ModelProto()
        self.proto.CopyFrom(model.proto)
        self.proto.graph.initializer.extend(map(as_proto, model.graph.initializers))
        self.proto.ClearField("training_info")
        self.graphs: dict[Graph, pb.GraphProto | pb.FunctionProto] = {}
        self._path = path
        self._data_path = path.with_suffix(".data")
        self._replaced = {value.tensor: values for value, values in (replaced or {}).items()}
        self._protos: dict[Tensor, pb.TensorProto] = {}
        self._placements: dict[int, _Placement] = {}
        self._sparse = iter(model.sparse)
        self._name_numbers = count()
        self._stage_graph(model.graph, self.proto.graph)
        bodies = [graph for graph in model.graphs if isinstance(graph.proto, pb.FunctionProto)]
        for graph, function in zip(bodies, self.proto.functions, strict=True):
            for default in function.attribute_proto:
                _refuse_unchecked_default(default)
            self._stage_graph(graph, function)

    def new_name(self) -> str:
        return f"quantvet:{next(self._name_numbers)}"

    def node_proto(self, node: Node) -> pb.NodeProto:
        """Return the copy of a node. This holds until nodes of its graph are removed or sorted."""
        return self.graphs[node.graph].node[node.index]

    def add_input(self, name: str, dtype: DType) -> None:
        self.proto.graph.input.add(name=name).type.tensor_type.elem_type = dtype.code

    def add_outputs(self, names: Iterable[str]) -> tuple[str, ...]:
        """Make values of the main graph outputs, and return those that were none before."""
        outputs = {info.name for info in self.proto.graph.output}
        added = tuple(name for name in dict.fromkeys(names) if name not in outputs)
        for name in added:
            self.proto.graph.output.add(name=name)
        return added

    def fill(self, proto: pb.TensorProto, dtype: DType, values: Lazy) -> None:
        """Make `proto` hold the values, as a type of whole bytes."""
        proto.data_type = dtype.code
        proto.dims[:] = values.shape
        chunks = (_as_bytes(np.asarray(chunk), dtype) for chunk in values.chunks())
        self._store(proto, chunks, dtype.nbytes(int(np.prod(values.shape))))

    def overwrite(self, tensor: Tensor, chunks: Iterable[bytes]) -> None:
        """Give a stored tensor other bytes."""
        self._store(self._protos[tensor], chunks, tensor.nbytes)

    def write(self, watch: Iterable[str] = ()) -> Staged:
        """Finish the copy. The values of the main graph named in `watch` become further outputs."""
        paths = {placement.path for placement in self._placements.values()}
        root = Path(os.path.commonpath({self._path.parent, *(path.parent for path in paths)}))
        locations = {path: path.relative_to(root).as_posix() for path in paths}
        for proto, path, offset, length in self._placements.values():
            proto.data_location = _EXTERNAL
            for key, value in (("location", locations[path]), ("offset", offset), ("length", length)):
                proto.external_data.add(key=key, value=str(value))
        watched = self.add_outputs(watch)
        self._path.write_bytes(self.proto.SerializeToString())
        return Staged(self._path, root, self.model.size, watched)

    def _stage_graph(self, graph: Graph, proto: pb.GraphProto | pb.FunctionProto) -> None:
        """Stage the tensors of a graph and its subgraphs. This visits sparse tensors in the reader's order."""
        self.graphs[graph] = proto
        if isinstance(proto, pb.GraphProto):
            for tensor, target in zip(graph.initializers, proto.initializer, strict=True):
                self._stage_tensor(tensor, target)
            self._stage_sparse(proto.sparse_initializer)
        for node, copy in zip(graph.nodes, proto.node, strict=True):
            subgraphs = iter(node.subgraphs)
            for attribute in copy.attribute:
                self._stage_attribute(node, attribute, subgraphs)
            if node.op in traits.RANDOM and not node.domain:
                _seed(copy)

    def _stage_attribute(self, node: Node, attribute: pb.AttributeProto, subgraphs: Iterator[Graph]) -> None:
        held = node.attributes.get(text(attribute.name))
        if attribute.ref_attr_name or attribute.type in _PLAIN_KINDS:
            self._stage_plain_attribute(attribute, held)
            return
        if attribute.HasField("g"):
            self._stage_graph(next(subgraphs), attribute.g)
        for body in attribute.graphs:
            self._stage_graph(next(subgraphs), body)
        if attribute.HasField("sparse_tensor"):
            self._stage_sparse([attribute.sparse_tensor])
        self._stage_sparse(attribute.sparse_tensors)
        _refuse_external(attribute, attribute.tensors)
        if not isinstance(held, Tensor):
            _refuse_external(attribute, [attribute.t])
        elif attribute.HasField("t"):
            self._stage_tensor(held, attribute.t)

    def _stage_plain_attribute(self, attribute: pb.AttributeProto, held: object) -> None:
        for field in ("t", "g", "sparse_tensor", "tensors", "graphs", "sparse_tensors"):  # the reader checked none
            attribute.ClearField(field)
        if isinstance(held, Tensor) and held in self._replaced:  # a Constant's value_float or value_floats
            attribute.CopyFrom(pb.AttributeProto(name="value", type=_KINDS.TENSOR))
            self.fill(attribute.t, held.dtype, self._replaced[held])

    def _stage_sparse(self, protos: Iterable[pb.SparseTensorProto]) -> None:
        for proto in protos:
            for tensor, target in zip(next(self._sparse), (proto.values, proto.indices), strict=True):
                if target.data_location == _EXTERNAL:
                    _clear_data(target)
                    target.raw_data = tensor.octets(0, tensor.nbytes).tobytes()

    def _stage_tensor(self, tensor: Tensor, proto: pb.TensorProto) -> None:
        self._protos[tensor] = proto
        if tensor in self._replaced:
            self.fill(proto, tensor.dtype, self._replaced[tensor])
            return
        if proto.data_location != _EXTERNAL:
            return
        payload = tensor.payload
        on_our_drive = isinstance(payload, FileRange) and payload.file.path.anchor == self._data_path.anchor
        if on_our_drive and tensor.nbytes > INLINE_BYTES:
            assert isinstance(payload, FileRange)
            self._place(_Placement(proto, payload.file.path, payload.offset, tensor.nbytes))
        else:
            self.overwrite(tensor, (chunk.tobytes() for chunk in tensor.byte_chunks()))

    def _store(self, proto: pb.TensorProto, chunks: Iterable[bytes], size: int) -> None:
        if size <= INLINE_BYTES:
            _clear_data(proto)
            proto.raw_data = b"".join(chunks)
            return
        with self._data_path.open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            start = file.tell()
            file.writelines(chunks)
            self._place(_Placement(proto, self._data_path, start, file.tell() - start))

    def _place(self, placement: _Placement) -> None:
        _clear_data(placement.proto)
        self._placements[id(placement.proto)] = placement


def _as_bytes(values: Array, dtype: DType) -> bytes:
    if dtype is dtypes.BFLOAT16:
        import ml_dtypes

        return values.astype(ml_dtypes.bfloat16).tobytes()
    return values.astype(dtype.numpy, copy=False).tobytes()


def _seed(node: pb.NodeProto) -> None:
    """Give a random operator a seed, so that two models draw the same noise."""
    if all(attribute.name != "seed" for attribute in node.attribute):
        node.attribute.add(name="seed", type=_KINDS.FLOAT, f=0)


def _clear_data(proto: pb.TensorProto) -> None:
    proto.CopyFrom(pb.TensorProto(name=proto.name, data_type=proto.data_type, dims=proto.dims))


def _refuse_external(attribute: pb.AttributeProto, unchecked: Iterable[pb.TensorProto]) -> None:
    if any(tensor.data_location == _EXTERNAL for tensor in unchecked):
        raise ReadError(Damage.UNREADABLE, f"the attribute {text(attribute.name)} has unchecked external data")


def _refuse_unchecked_default(default: pb.AttributeProto) -> None:
    """The reader does not look into the defaults of a function's attributes."""
    _refuse_external(
        default, [default.t, *default.tensors, default.sparse_tensor.values, default.sparse_tensor.indices]
    )
    if default.HasField("g") or default.graphs or default.sparse_tensors:
        raise ReadError(Damage.UNREADABLE, f"the default of {text(default.name)} holds unchecked tensors")
