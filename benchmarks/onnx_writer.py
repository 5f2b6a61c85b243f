"""Write an ONNX file without ever holding a whole tensor, in the bytes that protobuf itself would write."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, ModelProto, TensorProto, helper

MODEL, DATA = "model.onnx", "model.onnx.data"
IR_VERSION, OPSET = 10, 21
SMALLEST_EXTERNAL = 1024  # bytes; the default of onnx.save


@dataclass(frozen=True)
class Graph:
    """A graph under construction. Its initializers wait in `spool`, encoded, until their total length is known."""

    spool: BinaryIO
    data: BinaryIO | None
    nodes: GraphProto = field(default_factory=lambda: GraphProto(name="main"))
    signature: GraphProto = field(default_factory=GraphProto)

    def node(self, name: str, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{name}_output"
        self.nodes.node.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def array(self, name: str, values: np.ndarray) -> str:
        return self.stream(name, values.dtype, values.shape, [values])

    def stream(self, name: str, dtype: DTypeLike, shape: tuple[int, ...], bands: Iterable[np.ndarray]) -> str:
        """Add an initializer whose `bands` follow each other along the first axis."""
        size = prod(shape) * np.dtype(dtype).itemsize
        tensor = TensorProto(name=name, dims=shape, data_type=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        if self.data and size >= SMALLEST_EXTERNAL:
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": DATA, "offset": self.data.tell(), "length": size}.items():
                tensor.external_data.add(key=key, value=str(value))
            target, head, inline = self.data, tensor.SerializeToString(), 0
        else:
            target, inline = self.spool, size
            head = tensor.SerializeToString() + _opening(TensorProto.RAW_DATA_FIELD_NUMBER, size)
        self.spool.write(_opening(GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + inline) + head)
        if (written := sum(target.write(band.tobytes()) for band in bands)) != size:
            raise ValueError(f"{name} has {written} bytes, but its shape takes {size}")
        return name


@contextmanager
def writing(folder: Path, external: bool) -> Iterator[Graph]:
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=folder) as spool:
        if external:
            with (folder / DATA).open("wb") as data:
                yield (graph := Graph(spool, data))
        else:
            yield (graph := Graph(spool, None))
        _assemble(graph, folder / MODEL)


def _assemble(graph: Graph, path: Path) -> None:
    before, after = graph.nodes.SerializeToString(), graph.signature.SerializeToString()
    domains = sorted({node.domain for node in graph.nodes.node})
    opsets = [helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains]
    with path.open("wb") as file:
        file.write(ModelProto(ir_version=IR_VERSION, producer_name="quantvet benchmark").SerializeToString())
        file.write(_opening(ModelProto.GRAPH_FIELD_NUMBER, len(before) + graph.spool.tell() + len(after)) + before)
        graph.spool.seek(0)
        shutil.copyfileobj(graph.spool, file)
        file.write(after + ModelProto(opset_import=opsets).SerializeToString())


def _opening(number: int, length: int) -> bytes:
    """The tag and length of a length-delimited field whose number is below 16."""
    encoded = [number << 3 | 2]
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])
