"""A quantized model with the rounding of its activations taken out, and everything else left as it is.

Beside each tensor of activation codes runs a shadow: the same codes as float32, neither rounded nor cut off. Readers
that we know take the shadow, and fused integer operators give way to the float operators that they stand for. The real
codes are still made for any other reader, so the graph stays well typed.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.file.native import pb
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constants
from validator.formats.onnx.graph.ranges import Clamp, Range, fixed_range
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.formats.onnx.runtime.ranges import Origin, Origins
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.runtime.writer import Writer, sort_nodes
from validator.formats.onnx.schemes import linear, operator_of, sites
from validator.formats.onnx.schemes.site import Family, Operator, Site
from validator.tensors import dtypes
from validator.tensors.dtypes import DType

# Operators that only pick or move codes, and the inputs through which those come.
_CODE_INPUTS: dict[str, Collection[int]] = {
    **dict.fromkeys(traits.KEEP_CODES, (0,)),
    **dict.fromkeys(("Clip", *traits.CONCATS, *traits.EXTREMES), range(2**31)),
    "Pad": (0, 2),
    "Where": (1, 2),
}
_NEVER_ROUND = traits.SHAPE_ONLY | {"QEmbedLayerNormalization"}
# MatMulNBits rounds its input to float16, bfloat16 or int8 above this `accuracy_level`.
_FLOAT32_ACCURACY = 1


class Activation(NamedTuple):
    """An activation of the main graph that is quantized with a fixed range."""

    site: Site
    range: Range
    origin: Origin
    floats: str
    """The value that holds it before it is rounded."""
    steps: str
    """The same, divided by the scale."""


class Unrounded(NamedTuple):
    draft: Draft
    activations: list[Activation]
    is_changed: bool
    still_rounding: list[Node]
    """The nodes that still round an activation, or read a rounded one."""
    may_lack_clamp: bool
    """It may have lost a Relu or a Clip that a range stood in for."""


def unround(draft: Draft, source: OnnxModel | None, only: Collection[Site] | None = None) -> Unrounded:
    """Take the rounding out of a quantized model's draft: everywhere, or at `only` some sites."""
    rewriter = _Rewriter(draft, Origins(source, draft.model), only)
    still_rounding = [node for node in draft.model.derived(sorted_nodes) if not rewriter.rewrite(node)]
    for graph, replaced in rewriter.replaced.items():
        for index in sorted(replaced, reverse=True):
            del draft.graphs[graph].node[index]
        sort_nodes(draft.graphs[graph])
    is_changed = bool(rewriter.replaced)
    return Unrounded(draft, rewriter.activations, is_changed, still_rounding, rewriter.origins.may_hide_clamp)


def _name(value: Value | None) -> str:
    """An input or output that is left out has an empty name."""
    if value is None:
        return ""
    return value.name


def _only_dequantized(codes: Value) -> bool:
    """Whether nothing reads these codes but plain DequantizeLinear nodes."""
    return not codes.is_output and all(_plainly_dequantizes(reader, codes) for reader in codes.consumers)


def _plainly_dequantizes(node: Node, codes: Value) -> bool:
    if node.op not in linear.DEQUANTIZERS or operator_of(node) is None:
        return False
    return node.input(0) is codes and not node.integer("block_size", 0)


def _only_cast(value: Value) -> bool:
    return all(reader.op == "Cast" for reader in value.consumers)


class _Rewriter:
    def __init__(self, draft: Draft, origins: Origins, only: Collection[Site] | None) -> None:
        self.origins = origins
        self.activations: list[Activation] = []
        self.replaced: dict[Graph, list[int]] = {}
        """For each graph that was edited, the indexes of the nodes that others have replaced."""
        self._draft = draft
        self._model = draft.model
        self._only = only
        self._constants = draft.model.derived(Constants)
        self._sites = draft.model.derived(sites)
        self._shadows: dict[Value | None, str] = {}

    def rewrite(self, node: Node) -> bool:
        """Take the rounding out of one node. Return False if it still rounds, or reads rounded values."""
        if self._needs_no_change(node):
            return True
        operator = operator_of(node)
        if operator is not None and node.input(0) is not None:
            return self._rewrite_quantized(node, operator)
        if node.op == "Cast":
            return self._rewrite_cast(node)
        if not any(value in self._shadows for value in node.inputs):
            return not node.is_quantized
        return self._move_shadows(node)

    def _needs_no_change(self, node: Node) -> bool:
        prepares_constant = node in self._constants.absorbed and node.op != "Cast"
        return prepares_constant or node.op in _NEVER_ROUND or not any(node.outputs)

    def _writer(self, node: Node) -> Writer:
        self.replaced.setdefault(node.graph, [])
        return Writer(self._draft, self._draft.graphs[node.graph])

    def _replace(self, node: Node) -> Writer:
        """Mark a node for removal, and return the writer for what takes its place."""
        writer = self._writer(node)
        self.replaced[node.graph].append(node.index)
        return writer

    def _rewrite_quantized(self, node: Node, operator: Operator) -> bool:
        if operator.family in (Family.WEIGHT_ONLY, Family.BLOCK_FLOAT):
            if self._only is None:
                self._rewrite_rangeless(node, operator)
            return True
        node_sites = self._sites.get(node, [])
        is_blocked = any(site.block for site in node_sites)
        if not node_sites or is_blocked or node.integer("channels_last", 0):
            return node.op in linear.DEQUANTIZERS and node.input(0) not in self._shadows
        if node.op in linear.DEQUANTIZERS:
            self._rewrite_dequantizer(node_sites[0])
        elif operator.acts_as == "Identity":
            self._rewrite_quantizer(node_sites[0])
        else:
            return self._unfuse(node, operator)
        return True

    def _rewrite_rangeless(self, node: Node, operator: Operator) -> None:
        """Take out a rounding that has no stored range."""
        if operator.family is Family.BLOCK_FLOAT and node.output is not None:
            self._replace(node).op("Identity", _name(node.input(0)), output=node.output.name)
        elif node.integer("accuracy_level", 0) > _FLOAT32_ACCURACY:
            for attribute in self._writer(node).graph.node[node.index].attribute:
                if attribute.name == "accuracy_level":
                    attribute.i = 0

    def _rewrite_dequantizer(self, site: Site) -> None:
        if site.data in self._shadows and site.node.output is not None:
            writer = self._replace(site.node)
            writer.cast(self._dequantized(writer, site), self._output_type(site), site.node.output.name)

    def _rewrite_quantizer(self, site: Site) -> None:
        node = site.node
        self._add_shadow(self._writer(node), site, _name(node.input(0)))
        is_replaceable = node.op in linear.QUANTIZERS and site.data in self._shadows
        if is_replaceable and _only_dequantized(site.data):
            self._replace(node)

    def _output_type(self, site: Site) -> DType:
        if stated := site.node.integer("output_dtype", 0):
            return dtypes.by_code(stated)
        scale = self._constants.get(site.scale)
        if scale is None or site.node.domain in linear.QUARK_DOMAINS:
            return dtypes.FLOAT
        return scale.tensor.dtype

    def _parameter(self, writer: Writer, value: Value, site: Site, data: str) -> str:
        """Write a scale or a zero point as float32, ready to broadcast over `data`."""
        constant = self._constants.get(value)
        if constant is None:
            return writer.cast(value.name)
        if constant.size == 1:
            return writer.constant(constant.array().reshape(()))
        name = writer.constant(constant.open().values())
        if len(constant.shape) == 1 and site.axis is not None:
            return writer.along_axis(name, data, site.axis)
        return name

    def _float_codes(self, writer: Writer, value: Value) -> str:
        return self._shadows.get(value) or writer.cast(value.name)

    def _less_zero_point(self, writer: Writer, site: Site) -> str:
        codes = self._float_codes(writer, site.data)
        if site.zero_point is None:
            return codes
        return writer.op("Sub", codes, self._parameter(writer, site.zero_point, site, codes))

    def _dequantized(self, writer: Writer, site: Site) -> str:
        if stored := self._constants.decoded(site):
            return writer.constant(stored.open().values())
        result = self._less_zero_point(writer, site)
        for scale in filter(None, (site.scale, site.input_scale)):
            result = writer.op("Mul", result, self._parameter(writer, scale, site, result))
        return result

    def _add_shadow(self, writer: Writer, site: Site, floats: str) -> None:
        """Make the shadow of the codes that a site writes. A scale that is no valid number keeps its effect."""
        if site.scale is None:
            return
        fixed = fixed_range(site, self._model)
        if fixed is None and self._constants.get(site.scale):
            return
        origin = self.origins.of(site, fixed) if fixed else Origin("")
        floats = _clamped(writer, writer.cast(floats), origin.clamp)
        steps = writer.op("Div", floats, self._parameter(writer, site.scale, site, floats))
        codes = steps
        if site.zero_point:
            codes = writer.op("Add", steps, self._parameter(writer, site.zero_point, site, floats))
        if self._only is None or site in self._only:
            self._shadows[site.data] = codes
        if fixed and site.node.graph is self._model.graph:
            self.activations.append(Activation(site, fixed, origin, floats, steps))

    def _move_shadows(self, node: Node) -> bool:
        """Repeat an operator that moves codes on their shadows."""
        code_slots = _CODE_INPUTS.get(node.op, ())
        shadowed_slots = [slot for slot, value in enumerate(node.inputs) if value in self._shadows]
        if node.domain or any(slot not in code_slots for slot in shadowed_slots):
            return False
        writer = self._writer(node)
        inputs = [_name(value) for value in node.inputs]
        for slot, value in enumerate(node.inputs):
            if value is not None and slot in code_slots:
                inputs[slot] = self._float_codes(writer, value)
        moved = node.outputs if node.op == "Split" else node.outputs[:1]
        shadows: dict[Value | None, str] = {value: self._draft.new_name() for value in filter(None, moved)}
        writer.float_form(node, node.op, inputs, list(shadows.values()))
        self._shadows.update(shadows)
        return True

    def _rewrite_cast(self, node: Node) -> bool:
        """A Cast to bfloat16 or float8 and back is how some tools write a rounding."""
        value = node.input(0)
        if value is None or node.output is None:
            return True
        target = dtypes.by_code(node.integer("to", 0))
        is_round_trip = target.narrow and _only_cast(node.output)
        if value in self._shadows and target.is_wide_float:
            self._replace(node).cast(self._shadows[value], target, node.output.name)
        elif is_round_trip and self._only is None:
            self._shadows[node.output] = self._float_codes(self._writer(node), value)
        return value not in self._shadows or target.is_float

    def _unfuse(self, node: Node, operator: Operator) -> bool:
        """Replace a fused integer operator with the float one, on dequantized inputs."""
        try:
            inputs = self._float_inputs(node, operator)
        except DECODE_ERRORS:
            return False
        writer = self._replace(node)
        bias: list[str] = []
        if operator.acts_as == "MatMul":
            bias = inputs[2:]
            inputs = inputs[:2]
        result = self._draft.new_name()
        copy = writer.float_form(node, operator.acts_as, inputs, [result, *map(_name, node.outputs[1:])])
        if node.op == "QGemm":  # its alpha scales the bias too
            copy.attribute.add(name="beta", type=pb.AttributeProto.FLOAT, f=node.number("alpha", 1))
        if bias:
            result = writer.op("Add", result, *bias)
        self._write_output(writer, node, result)
        return True

    def _float_inputs(self, node: Node, operator: Operator) -> list[str]:
        writer = self._writer(node)
        read = {site.slot: site for site in self._sites[node] if not site.writes}
        decode = self._less_zero_point if _sums_codes(node) else self._dequantized
        inputs = []
        for slot in list(read) if operator.operands is None else operator.operands:
            if slot in read:
                inputs.append(decode(writer, read[slot]))
            else:
                inputs.append(_name(node.input(slot)))
        while not inputs[-1]:
            inputs.pop()
        return inputs

    def _write_output(self, writer: Writer, node: Node, result: str) -> None:
        """Make the first output of a fused operator, in its own type, from the float result."""
        output = _name(node.output)
        written = next((site for site in self._sites[node] if site.writes), None)
        if written and written.scale:
            parameters = [value.name for value in (written.scale, written.zero_point) if value]
            writer.op("QuantizeLinear", result, *parameters, output=output)
            self._add_shadow(writer, written, result)
        elif _sums_codes(node):
            writer.cast(writer.op("Floor", writer.op("Add", result, writer.constant(0.5))), dtypes.INT32, output)
            if node.output and _only_cast(node.output):
                self._shadows[node.output] = result
        else:
            writer.op("Identity", result, output=output)


def _sums_codes(node: Node) -> bool:
    """MatMulInteger and ConvInteger work on codes less their zero points. A later Mul has the scales."""
    return node.op.endswith("Integer")


def _clamped(writer: Writer, floats: str, clamp: Clamp) -> str:
    if clamp.low != -math.inf:
        floats = writer.op("Max", floats, writer.constant(clamp.low))
    if clamp.high != math.inf:
        floats = writer.op("Min", floats, writer.constant(clamp.high))
    return floats
