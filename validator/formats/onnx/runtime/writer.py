"""Adds nodes to a graph of a draft."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.file.native import pb
from validator.formats.onnx.runtime.staging import Draft
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Array, InMemory, Lazy

_INTEGER_ONLY_ATTRIBUTES = ("channels_last", "opset")


class Writer:
    """Each method appends to the graph, and returns the name of the value that it made."""

    def __init__(self, draft: Draft, graph: pb.GraphProto | pb.FunctionProto) -> None:
        self.draft = draft
        self.graph = graph

    def op(self, op: str, *inputs: str, output: str = "", domain: str = "", **attributes: int) -> str:
        output = output or self.draft.new_name()
        node = self.graph.node.add(op_type=op, domain=domain, input=inputs, output=[output])
        for name, value in attributes.items():
            node.attribute.add(name=name, type=pb.AttributeProto.INT, i=value)
        return output

    def cast(self, value: str, dtype: DType = dtypes.FLOAT, output: str = "") -> str:
        return self.op("Cast", value, output=output, to=dtype.code)

    def constant(self, values: Lazy | Array | float, dtype: DType = dtypes.FLOAT) -> str:
        if not isinstance(values, Lazy):
            values = InMemory(np.asarray(values))
        name = self.op("Constant")
        attribute = self.graph.node[-1].attribute.add(name="value", type=pb.AttributeProto.TENSOR)
        self.draft.fill(attribute.t, dtype, values)
        return name

    def along_axis(self, vector: str, data: str, axis: int) -> str:
        """Shape a vector so that it broadcasts along an axis of `data`, whose rank only the run knows."""
        if axis == -1:
            return vector
        later_axes = self.op("Slice", self.op("Shape", data), self._integer(axis + 1), self._integer(2**31))
        ones = self.cast(self.op("Equal", later_axes, later_axes), dtypes.INT64)
        return self.op("Reshape", vector, self.op("Concat", self._integer(-1), ones, axis=0))

    def float_form(self, node: Node, op: str, inputs: Sequence[str], outputs: Sequence[str]) -> pb.NodeProto:
        """Add a float operator with a node's attributes, and return it."""
        copy = self.graph.node.add(op_type=op, input=inputs, output=outputs)
        if op == "Attention":  # QAttention stands for onnxruntime's, not for the standard one
            copy.domain = node.domain
        copy.attribute.extend(item for item in node.proto.attribute if item.name not in _INTEGER_ONLY_ATTRIBUTES)
        return copy

    def _integer(self, value: int) -> str:
        return self.constant(np.array([value]), dtypes.INT64)


def sort_nodes(graph: pb.GraphProto | pb.FunctionProto) -> None:
    """Put producers first, in place. onnxruntime sorts the main graph itself, but checks the order of other bodies."""
    nodes = list(graph.node)
    producers = {name: node for node in nodes for name in node.output if name}
    positions: dict[int, int] = {}
    entered: set[int] = set()
    stack = nodes[::-1]
    while stack:
        node = stack[-1]
        if id(node) in entered:
            positions.setdefault(id(stack.pop()), len(positions))
        else:
            entered.add(id(node))
            needed = [producers[name] for name in _names_read(node) if name in producers]
            stack += [producer for producer in needed if id(producer) not in entered]
    graph.node.sort(key=lambda node: positions[id(node)])


def _names_read(node: pb.NodeProto) -> list[str]:
    inner = [name for attribute in node.attribute for child in attribute.g.node for name in _names_read(child)]
    return [*node.input, *inner]
