"""A quantized model with the rounding of its activations taken out, and everything else left as it is.

Beside each tensor of activation codes runs a shadow: the same codes as float32, neither rounded nor cut off. Readers
that we know take the shadow, and fused integer operators give way to the float operators that they stand for. The real
codes are still made for any other reader, so the graph stays well typed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.file.native import pb
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constants
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.formats.onnx.runtime.ranges import OPEN, Origin, Origins, Range, fixed_range
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.schemes import linear, operator_of, sites
from validator.formats.onnx.schemes.site import Family, Operator, Site
from validator.tensors import dtypes
from validator.tensors.lazy import Array, InMemory, Lazy

_ALL = range(2**31)
# Operators that only pick or move codes, and the inputs through which those come.
_MOVERS: dict[str, Collection[int]] = {
    **dict.fromkeys(("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Expand", "Tile"), (0,)),
    **dict.fromkeys(("Slice", "Split", "Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth"), (0,)),
    **dict.fromkeys(("MaxPool", "Resize", "Relu", "ReduceMax", "ReduceMin"), (0,)),
    **dict.fromkeys(("Concat", "Clip", "Max", "Min"), _ALL),
    "Pad": (0, 2),
    "Where": (1, 2),
}
_EXACT = ("Shape", "Size", "QEmbedLayerNormalization")
_FLOAT = dtypes.FLOAT.code


class Gauge(NamedTuple):
    """An activation with a fixed range."""

    site: Site
    range: Range
    origin: Origin
    floats: str
    """The value that holds it before it is rounded."""
    steps: str
    """The same, divided by the scale."""


class Unrounded(NamedTuple):
    draft: Draft
    gauges: list[Gauge]
    changed: bool
    left: list[Node]
    """The nodes that still round an activation, or read a rounded one."""
    guessed: bool
    """It may have lost a Relu or a Clip that a range stood in for."""


def unround(model: OnnxModel, source: OnnxModel, path: Path, only: Collection[Site] | None = None) -> Unrounded:
    """Take the rounding out everywhere, or at `only` some sites."""
    rewriter = _Rewriter(model, Origins(source, model), Draft(model, path), only)
    for node in model.derived(sorted_nodes):
        rewriter.visit(node)
    for graph, proto in rewriter.draft.graphs.items():
        for index in sorted(rewriter.dropped.get(graph, ()), reverse=True):
            del proto.node[index]
        if graph in rewriter.dropped:
            _sort(proto)
    return Unrounded(rewriter.draft, rewriter.gauges, bool(rewriter.dropped), rewriter.left, rewriter.origins.guessed)


def _plainly_dequantizes(node: Node, codes: Value) -> bool:
    known = node.op in linear.DEQUANTIZERS and operator_of(node) is not None
    return known and node.input(0) is codes and not node.integer("block_size", 0)


def _sort(proto: pb.GraphProto | pb.FunctionProto) -> None:
    """Put producers first, in place. onnxruntime sorts the main graph itself, but checks the order of other bodies."""
    makers = {name: node for node in proto.node for name in node.output if name}
    rank: dict[int, int] = {}
    nodes, entered = list(proto.node), set()
    stack = nodes[::-1]
    while stack:
        node = stack[-1]
        if id(node) in entered:
            rank.setdefault(id(stack.pop()), len(rank))
        else:
            entered.add(id(node))
            stack += [makers[name] for name in _reads(node) if name in makers and id(makers[name]) not in entered]
    proto.node.sort(key=lambda node: rank[id(node)])


def _reads(node: pb.NodeProto) -> list[str]:
    inner = [name for attribute in node.attribute for child in attribute.g.node for name in _reads(child)]
    return [*node.input, *inner]


class _Writer:
    """Adds nodes to one graph of a draft."""

    def __init__(self, draft: Draft, graph: Graph, numbers: count[int]) -> None:
        self.draft, self.proto, self.numbers = draft, draft.graphs[graph], numbers

    def name(self) -> str:
        return f"quantvet:{next(self.numbers)}"

    def op(self, op: str, *inputs: str, to: str = "", **attributes: int) -> str:
        node = self.proto.node.add(op_type=op, input=inputs, output=[to or self.name()])
        for name, value in attributes.items():
            node.attribute.add(name=name, type=pb.AttributeProto.INT, i=value)
        return node.output[0]

    def cast(self, name: str, code: int = _FLOAT, to: str = "") -> str:
        result = self.op("Cast", name, to=to)
        self.proto.node[-1].attribute.add(name="to", type=pb.AttributeProto.INT, i=code)
        return result

    def constant(self, values: Lazy | Array | float, dtype: dtypes.DType = dtypes.FLOAT) -> str:
        name = self.op("Constant")
        tensor = self.proto.node[-1].attribute.add(name="value", type=pb.AttributeProto.TENSOR).t
        self.draft.fill(tensor, dtype, values if isinstance(values, Lazy) else InMemory(np.asarray(values)))
        return name

    def like(self, node: Node, op: str, inputs: Sequence[str], outputs: Sequence[str]) -> pb.NodeProto:
        """Another operator with a node's attributes, less those that only integer operators have."""
        domain = node.domain if op == "Attention" else ""
        copy = self.proto.node.add(op_type=op, domain=domain, input=inputs, output=outputs)
        copy.attribute.extend(item for item in node.proto.attribute if item.name not in ("channels_last", "opset"))
        return copy

    def along(self, parameter: str, data: str, axis: int) -> str:
        """Shape a vector so that it broadcasts along an axis of `data`, whose rank only the run knows."""
        if axis == -1:
            return parameter
        start, stop, rest = (self.constant(np.array([n]), dtypes.INT64) for n in (axis + 1, 2**31, -1))
        after = self.op("Slice", self.op("Shape", data), start, stop)
        ones = self.cast(self.op("Equal", after, after), dtypes.INT64.code)
        return self.op("Reshape", parameter, self.op("Concat", rest, ones, axis=0))


class _Rewriter:
    def __init__(self, model: OnnxModel, origins: Origins, draft: Draft, only: Collection[Site] | None) -> None:
        self.model, self.origins, self.draft, self.only = model, origins, draft, only
        self.constants, self.sites = model.derived(Constants), model.derived(sites)
        self.shadows: dict[Value, str] = {}
        self.gauges: list[Gauge] = []
        self.left: list[Node] = []
        self.dropped: dict[Graph, list[int]] = {}
        """For each graph that was edited, the nodes that others have replaced."""
        self.numbers = count()

    def edit(self, node: Node, drop: bool = False) -> _Writer:
        self.dropped.setdefault(node.graph, []).extend([node.index] * drop)
        return _Writer(self.draft, node.graph, self.numbers)

    def visit(self, node: Node) -> None:
        operator, found = operator_of(node), self.sites.get(node, [])
        shadowed = any(value in self.shadows for value in node.inputs)
        if (node in self.constants.absorbed and node.op != "Cast") or node.op in _EXACT or not any(node.outputs):
            return
        if operator is not None and node.input(0) is not None:
            done = self.quantized(node, operator, found)
        elif shadowed and node.op in _MOVERS and not node.domain:
            done = self.move(node)
        elif node.op == "Cast":
            done = self.cast(node)
        else:
            done = not shadowed and not node.is_quantized
        if not done:
            self.left.append(node)

    def quantized(self, node: Node, operator: Operator, found: list[Site]) -> bool:
        first, output = node.inputs[0], node.output
        assert first is not None
        if operator.family is Family.WEIGHT_ONLY:
            if node.integer("accuracy_level", 0) > 1 and self.only is None:  # the kernel rounds its input
                for attribute in self.edit(node).proto.node[node.index].attribute:
                    attribute.i = 0 if attribute.name == "accuracy_level" else attribute.i
        elif operator.family is Family.BLOCK_FLOAT:
            if self.only is None and output is not None:
                self.edit(node, drop=True).op("Identity", first.name, to=output.name)
        elif not found or any(site.block for site in found) or node.integer("channels_last", 0):
            return node.op in linear.DEQUANTIZERS and first not in self.shadows
        elif node.op in linear.DEQUANTIZERS:
            if first in self.shadows and output is not None:
                writer = self.edit(node, drop=True)
                writer.cast(self.floats(writer, found[0]), self.float_type(found[0]), output.name)
        elif operator.acts_as == "Identity":
            self.shadow(self.edit(node), found[0], first.name)
            if node.op in linear.QUANTIZERS and output in self.shadows and not output.is_output:
                self.edit(node, drop=all(_plainly_dequantizes(reader, output) for reader in output.consumers))
        else:
            return self.defuse(node, operator, found)
        return True

    def float_type(self, site: Site) -> int:
        scale = None if site.node.domain in linear.QUARK_DOMAINS else self.constants.get(site.scale)
        return site.node.integer("output_dtype", 0) or (scale.tensor.dtype.code if scale else _FLOAT)

    def parameter(self, writer: _Writer, value: Value, site: Site, data: str) -> str:
        """A scale or a zero point as float32, ready to broadcast."""
        constant = self.constants.get(value)
        if constant is None:
            return writer.cast(value.name)
        if constant.size == 1:
            return writer.constant(constant.array().reshape(()))
        name = writer.constant(constant.open().values())
        return writer.along(name, data, site.axis) if len(constant.shape) == 1 and site.axis is not None else name

    def codes(self, writer: _Writer, value: Value) -> str:
        return self.shadows.get(value) or writer.cast(value.name)

    def centred(self, writer: _Writer, site: Site) -> str:
        codes = self.codes(writer, site.data)
        return (
            writer.op("Sub", codes, self.parameter(writer, site.zero_point, site, codes)) if site.zero_point else codes
        )

    def floats(self, writer: _Writer, site: Site) -> str:
        if stored := self.constants.decoded(site):
            return writer.constant(stored.open().values())
        result = self.centred(writer, site)
        for scale in filter(None, (site.scale, site.input_scale)):
            result = writer.op("Mul", result, self.parameter(writer, scale, site, result))
        return result

    def shadow(self, writer: _Writer, site: Site, floats: str) -> None:
        """Make the shadow of the codes that a site writes. A scale that is no valid number keeps its effect."""
        found = fixed_range(site, self.model)
        if site.scale is None or (found is None and self.constants.get(site.scale)):
            return
        origin = self.origins.of(site, found) if found else Origin("")
        floats = writer.cast(floats)
        for op, bound, none in zip(("Max", "Min"), origin.clamp, OPEN, strict=True):
            if bound != none:
                floats = writer.op(op, floats, writer.constant(bound))
        codes = steps = writer.op("Div", floats, self.parameter(writer, site.scale, site, floats))
        if site.zero_point:
            codes = writer.op("Add", steps, self.parameter(writer, site.zero_point, site, floats))
        if self.only is None or site in self.only:
            self.shadows[site.data] = codes
        if found and site.node.graph is self.model.graph:
            self.gauges.append(Gauge(site, found, origin, floats, steps))

    def move(self, node: Node) -> bool:
        writer, slots = self.edit(node), _MOVERS[node.op]
        if any(value in self.shadows and slot not in slots for slot, value in enumerate(node.inputs)):
            return False
        inputs = [
            "" if value is None else self.codes(writer, value) if slot in slots else value.name
            for slot, value in enumerate(node.inputs)
        ]
        moved = [value for value in (node.outputs if node.op == "Split" else node.outputs[:1]) if value]
        self.shadows.update({value: writer.name() for value in moved})
        writer.like(node, node.op, inputs, [self.shadows[value] for value in moved])
        return True

    def cast(self, node: Node) -> bool:
        """A Cast to bfloat16 or float8 and back is how some tools write a rounding."""
        value, output, target = node.input(0), node.output, dtypes.by_code(node.integer("to", 0))
        if value is None or output is None:
            return True
        if value in self.shadows and target.is_wide_float:
            self.edit(node, drop=True).cast(self.shadows[value], target.code, output.name)
        elif target.narrow and self.only is None and all(reader.op == "Cast" for reader in output.consumers):
            self.shadows[output] = self.codes(self.edit(node), value)
        return value not in self.shadows or target.is_float

    def defuse(self, node: Node, operator: Operator, found: list[Site]) -> bool:
        reads = {site.slot: site for site in found if not site.writes}
        written = next((site for site in found if site.writes), None)
        sums = node.op.endswith("Integer")  # of codes less their zero points; a later Mul has the scales
        try:
            writer, inputs = self.edit(node), []
            for slot in list(reads) if operator.operands is None else operator.operands:
                value = node.input(slot)
                if slot in reads:
                    inputs.append(self.centred(writer, reads[slot]) if sums else self.floats(writer, reads[slot]))
                else:
                    inputs.append(value.name if value else "")
        except DECODE_ERRORS:
            return False
        self.edit(node, drop=True)
        while not inputs[-1]:
            inputs.pop()
        names = [value.name if value else "" for value in node.outputs]
        result, bias = writer.name(), inputs[2:] if operator.acts_as == "MatMul" else []
        copy = writer.like(node, operator.acts_as, inputs[: len(inputs) - len(bias)], [result, *names[1:]])
        if node.op == "QGemm":  # its alpha scales the bias too
            copy.attribute.add(name="beta", type=pb.AttributeProto.FLOAT, f=node.number("alpha", 1))
        if bias:
            result = writer.op("Add", result, *bias)
        if written and written.scale:
            zero = [written.zero_point.name] if written.zero_point else []
            writer.op("QuantizeLinear", result, written.scale.name, *zero, to=names[0])
            self.shadow(writer, written, result)
        elif sums:
            writer.cast(writer.op("Floor", writer.op("Add", result, writer.constant(0.5))), dtypes.INT32.code, names[0])
            if node.output and all(reader.op == "Cast" for reader in node.output.consumers):
                self.shadows[node.output] = result
        else:
            writer.op("Identity", result, to=names[0])
        return True
