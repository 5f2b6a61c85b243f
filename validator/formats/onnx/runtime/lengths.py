"""Shapes that depend on computed values, which sound rounding may therefore change.

A speech model rounds a predicted duration for each phoneme, and its waveform is as long as their sum. One duration
that rounds the other way shifts all that follows. So such a rounding is pinned: every model goes on with the source's
result, and the values before the rounding are compared as one more output.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.walk import dependencies, sorted_nodes
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.runtime.writer import Writer
from validator.tensors.dtypes import DType

# The inputs whose values decide the shape of an operator's outputs.
_SHAPING_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "NonZero", "Unique", "If"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "TopK", "OneHot", "Compress", "Upsample"), (1,)),
    **dict.fromkeys(("Split", "SplitToSequence"), (1,)),
    **dict.fromkeys(("NonMaxSuppression", "Loop"), (0, 1)),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}
_ROUNDINGS = ("Round", "Ceil", "Floor")


class Dependence:
    """Follows what quantization may change through a model. Those of `pinnable` that read such values are pinned."""

    def __init__(self, model: OnnxModel, pinnable: Collection[Node] = ()) -> None:
        self.inexact: set[Value | None] = set(_quantizable(model))
        """The values that quantization may change."""
        self.reshaped_by: dict[Value | None, Node] = {}
        """The values whose shape it may change, each with the node at which that begins."""
        self.pinned: list[Node] = []
        for node in model.derived(sorted_nodes):
            self._visit(node, is_pinnable=node in pinnable)

    def shaping_inputs(self, node: Node) -> list[Value]:
        """Return the inexact values that decide the shape of a node's outputs."""
        shaping = [node.input(slot) for slot in _SHAPING_INPUTS.get(node.op, ())]
        if node.op == "Loop":  # the body's first output says whether to go on
            shaping += [condition for body in node.subgraphs for condition in body.outputs[:1]]
        return [value for value in shaping if value is not None and value in self.inexact]

    def _visit(self, node: Node, *, is_pinnable: bool) -> None:
        outputs = list(filter(None, node.outputs))
        cause = self._cause_of_shape(node)
        if node.op in traits.SHAPE_ONLY:
            if cause is not None:
                self.inexact.update(outputs)
        elif cause is not None:
            self.inexact.update(outputs)
            self.reshaped_by.update(dict.fromkeys(outputs, cause))
        elif not self.inexact.isdisjoint(dependencies(node)):
            if is_pinnable:
                self.pinned.append(node)
            else:
                self.inexact.update(outputs)

    def _cause_of_shape(self, node: Node) -> Node | None:
        shape_givers = node.inputs[:1] if node.op in traits.SCATTERS else dependencies(node)
        for value in shape_givers:
            if value in self.reshaped_by:
                return self.reshaped_by[value]
        if self.shaping_inputs(node):
            return node
        return None


def _quantizable(model: OnnxModel) -> Iterator[Value]:
    """Yield the float inputs and weights. Scalars and vectors are left out: exports compute shapes with those."""
    constants = model.derived(Constants)
    inference = model.derived(Inference)
    for value in model.constants:
        constant = constants.get(value)
        if constant is not None and constant.is_weight and len(constant.shape) > 1:
            yield value
    for value in model.graph.inputs:
        declared = inference.type_of(value)
        if _is_float(declared.dtype) and len(declared.shape or ()) > 1:
            yield value


def _is_float(dtype: DType | None) -> bool:
    return dtype is not None and dtype.is_float


class Pin(NamedTuple):
    """One rounding, as a node of each model."""

    nodes: dict[OnnxModel, Node]

    def before(self, model: OnnxModel) -> str:
        """The name of the values that are rounded."""
        value = self.nodes[model].input(0)
        assert value is not None
        return value.name

    def after(self, model: OnnxModel) -> str:
        value = self.nodes[model].output
        assert value is not None
        return value.name

    def feed_name(self, model: OnnxModel) -> str:
        """The input of a pinned draft that takes the source's result."""
        return f"quantvet:pinned:{self.after(model)}"

    def apply(self, draft: Draft) -> None:
        """Make the readers of the rounding take a new input instead."""
        model = draft.model
        node = self.nodes[model]
        dtype = model.derived(Inference).type_of(node.output).dtype
        assert dtype is not None
        draft.node_proto(node).output[0] = draft.new_name()
        draft.add_input(self.feed_name(model), dtype)
        Writer(draft, draft.proto.graph).op("Identity", self.feed_name(model), output=self.after(model))


def find_pins(source: OnnxModel, quantized: OnnxModel) -> list[Pin]:
    """Find the roundings that decide a shape, and that both models have under one name."""
    twins = {node: twin for node in _shaping_roundings(source) if (twin := _same_rounding(node, quantized))}
    if not twins:
        return []
    return [Pin({source: node, quantized: twins[node]}) for node in Dependence(source, twins).pinned]


def _shaping_roundings(model: OnnxModel) -> Iterator[Node]:
    """Yield the roundings of the main graph that lie between the last weighted layer and a shape."""
    if not any(_rounds(node, model) for node in model.graph.nodes):
        return
    dependence = Dependence(model)
    pending = [value for node in model.nodes for value in dependence.shaping_inputs(node)]
    seen: set[Node] = set()
    while pending:
        node = pending.pop().producer
        if node is None or node in seen or node.op in traits.WEIGHTED:
            continue
        seen.add(node)
        pending += [value for value in filter(None, node.inputs) if value in dependence.inexact]
        if node.graph is model.graph and _rounds(node, model):
            yield node


def _rounds(node: Node, model: OnnxModel) -> bool:
    if node.domain or node.op not in (*_ROUNDINGS, "Cast"):
        return False
    inference = model.derived(Inference)
    result = inference.type_of(node.output).dtype
    if result is None or not _is_float(inference.type_of(node.input(0)).dtype):
        return False
    return node.op in _ROUNDINGS or result.is_integer


def _same_rounding(node: Node, quantized: OnnxModel) -> Node | None:
    assert node.output is not None
    value = quantized.graph.values.get(node.output.name)
    if value is None or value.producer is None:
        return None
    if value.producer.op == node.op and _rounds(value.producer, quantized):
        return value.producer
    return None
