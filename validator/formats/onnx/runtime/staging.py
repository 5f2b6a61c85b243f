"""The copy of a model that onnxruntime is given.

onnxruntime never sees a location that the file states. Each large tensor points at the bytes that our reader found
and checked, wherever they lie, so nothing is copied, size is no obstacle, and links are already followed.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.file.native import pb, text
from validator.system.errors import Damage, ReadError
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Array, Lazy
from validator.tensors.tensor import FileRange, Tensor

# Shape inference reads shapes and axes from the graph itself, so small tensors have to be in it.
INLINE_BYTES = 1024
# onnxruntime maps the data that we write into memory, and its kernels read whole cache lines.
ALIGNMENT = 64
# These get a seed, so that two models draw the same noise.
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_EXTERNAL = pb.TensorProto.EXTERNAL


class Staged(NamedTuple):
    path: Path
    root: Path
    """The folder that its locations are relative to."""
    size: int
    watched: tuple[str, ...] = ()
    """Inner values that were made outputs."""


def _octets(values: Array, dtype: DType) -> bytes:
    if dtype is dtypes.BFLOAT16:
        import ml_dtypes

        return values.astype(ml_dtypes.bfloat16).tobytes()
    return values.astype(dtype.numpy).tobytes()


class Draft:
    """An editable copy of a model. `replaced` gives other values for stored float tensors."""

    def __init__(self, model: OnnxModel, path: Path, replaced: Mapping[Value, Lazy] | None = None) -> None:
        for tensor in model.tensors:
            if problem := tensor.problem:
                raise ReadError(problem.damage, f"{tensor.name}: {problem.message}", problem.file)
        self.proto = pb.ModelProto()
        self.proto.CopyFrom(model.proto)
        self.proto.ClearField("training_info")
        self.graphs: dict[Graph, pb.GraphProto | pb.FunctionProto] = {}
        self._model, self._path, self._data = model, path, path.with_suffix(".data")
        self._replaced = {value.tensor: values for value, values in (replaced or {}).items()}
        self._placed: list[tuple[pb.TensorProto, Path, int, int]] = []
        self._sparse = iter(model.sparse)
        self._graph(model.graph, self.proto.graph)
        bodies = [graph for graph in model.graphs if isinstance(graph.proto, pb.FunctionProto)]
        for graph, function in zip(bodies, self.proto.functions, strict=True):
            for default in function.attribute_proto:
                _refuse_unchecked(default, [default.t, default.sparse_tensor.values, default.sparse_tensor.indices])
                if default.HasField("g") or default.graphs or default.sparse_tensors:
                    raise ReadError(Damage.UNREADABLE, f"the default of {text(default.name)} holds unchecked tensors")
            self._graph(graph, function)

    def _graph(self, graph: Graph, proto: pb.GraphProto | pb.FunctionProto) -> None:
        """This visits sparse tensors in the reader's order."""
        self.graphs[graph] = proto
        if isinstance(proto, pb.GraphProto):
            for tensor, target in zip(graph.initializers, proto.initializer, strict=True):
                self._tensor(tensor, target)
            self._sparse_tensors(proto.sparse_initializer)
        for node, copy in zip(graph.nodes, proto.node, strict=True):
            subgraphs = iter(node.subgraphs)
            for attribute in copy.attribute:
                self._attribute(node, attribute, subgraphs)
            if node.op in _RANDOM and not node.domain and all(item.name != "seed" for item in copy.attribute):
                copy.attribute.add(name="seed", type=pb.AttributeProto.FLOAT, f=0)

    def _attribute(self, node: Node, attribute: pb.AttributeProto, subgraphs: Iterator[Graph]) -> None:
        kinds = pb.AttributeProto
        plain = (kinds.INT, kinds.FLOAT, kinds.STRING, kinds.INTS, kinds.FLOATS, kinds.STRINGS)
        tensor = node.attributes.get(text(attribute.name))
        if attribute.ref_attr_name or attribute.type in plain:  # the reader looked at none of these fields
            for field in ("t", "g", "sparse_tensor", "tensors", "graphs", "sparse_tensors"):
                attribute.ClearField(field)
            if isinstance(tensor, Tensor) and tensor in self._replaced:  # a Constant's value_float or value_floats
                attribute.CopyFrom(kinds(name="value", type=kinds.TENSOR))
                self.fill(attribute.t, tensor.dtype, self._replaced[tensor])
            return
        for body in [attribute.g] * attribute.HasField("g") + list(attribute.graphs):
            self._graph(next(subgraphs), body)
        self._sparse_tensors([attribute.sparse_tensor] * attribute.HasField("sparse_tensor"))
        self._sparse_tensors(attribute.sparse_tensors)
        if attribute.HasField("t") and isinstance(tensor, Tensor):
            self._tensor(tensor, attribute.t)
        _refuse_unchecked(attribute, [] if isinstance(tensor, Tensor) else [attribute.t])

    def _sparse_tensors(self, protos: Iterable[pb.SparseTensorProto]) -> None:
        for proto in protos:
            for tensor, target in zip(next(self._sparse), (proto.values, proto.indices), strict=True):
                self._tensor(tensor, target, inline=True)

    def _tensor(self, tensor: Tensor, proto: pb.TensorProto, inline: bool = False) -> None:
        payload = tensor.payload
        if tensor in self._replaced:
            self.fill(proto, tensor.dtype, self._replaced[tensor])
        elif proto.data_location != _EXTERNAL:
            return
        elif inline or tensor.nbytes <= INLINE_BYTES:
            _empty(proto)
            proto.raw_data = tensor.octets(0, tensor.nbytes).tobytes()
        elif isinstance(payload, FileRange) and payload.file.path.anchor == self._data.anchor:  # the same drive
            self._place(proto, payload.file.path, payload.offset, tensor.nbytes)
        else:
            self._append(proto, (chunk.tobytes() for chunk in tensor.byte_chunks()))

    def fill(self, proto: pb.TensorProto, dtype: DType, values: Lazy) -> None:
        """Make `proto` hold the values, as a float type of 16 bits or more."""
        proto.data_type = dtype.code
        proto.dims[:] = values.shape
        chunks = (_octets(np.asarray(chunk), dtype) for chunk in values.chunks())
        if dtype.nbytes(int(np.prod(values.shape))) > INLINE_BYTES:
            self._append(proto, chunks)
        else:
            _empty(proto)
            proto.raw_data = b"".join(chunks)

    def _append(self, proto: pb.TensorProto, chunks: Iterable[bytes]) -> None:
        with self._data.open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            start = file.tell()
            file.writelines(chunks)
            self._place(proto, self._data, start, file.tell() - start)

    def _place(self, proto: pb.TensorProto, path: Path, offset: int, length: int) -> None:
        _empty(proto)
        self._placed.append((proto, path, offset, length))

    def write(self, watch: Iterable[str] = ()) -> Staged:
        """Finish the copy. The values of the main graph named in `watch` become further outputs."""
        root = Path(os.path.commonpath({self._path.parent, *(path.parent for _, path, _, _ in self._placed)}))
        locations = {path: path.relative_to(root).as_posix() for path in {path for _, path, _, _ in self._placed}}
        for proto, path, offset, length in self._placed:
            proto.data_location = _EXTERNAL
            for key, value in (("location", locations[path]), ("offset", offset), ("length", length)):
                proto.external_data.add(key=key, value=str(value))
        outputs = {info.name for info in self.proto.graph.output}
        watched = tuple(name for name in dict.fromkeys(watch) if name not in outputs)
        for name in watched:
            self.proto.graph.output.add(name=name)
        self._path.write_bytes(self.proto.SerializeToString())
        return Staged(self._path, root, self._model.size, watched)


def _empty(proto: pb.TensorProto) -> None:
    proto.CopyFrom(pb.TensorProto(name=proto.name, data_type=proto.data_type, dims=proto.dims))


def _refuse_unchecked(attribute: pb.AttributeProto, tensors: list[pb.TensorProto]) -> None:
    if any(tensor.data_location == _EXTERNAL for tensor in (*tensors, *attribute.tensors)):
        raise ReadError(Damage.UNREADABLE, f"the attribute {text(attribute.name)} has unchecked external data")
