"""A model as the float layers that it stands for, whatever operators a quantizer spelt them with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import geometry, traits
from validator.formats.onnx.graph.constants import Constant, Constants
from validator.formats.onnx.graph.walk import MAX_HOPS, dead_nodes, final_readers, sorted_nodes
from validator.formats.onnx.schemes import OPERATORS, dynamic, float_inputs, sites
from validator.formats.onnx.schemes.site import Site
from validator.tensors.lazy import Shape

LINEAR = "Linear"
CONV = "Conv"
CONV_TRANSPOSE = "ConvTranspose"
SCALE_SHIFT = "BatchNormalization"
KINDS = {**traits.UNFUSED, **dict.fromkeys(traits.MATRIX_PRODUCTS, LINEAR)}
"""The kind of layer that an operator makes, where that is not the operator's own name."""
HEAVY = frozenset(KINDS.get(op, op) for op in traits.WEIGHTED)
"""The kinds of the layers that hold a model's weights."""

_BIAS_SLOT = 2
# The widest type in which a table's codes are looked up.
_WIDEST_CODE = 16


class Bias(NamedTuple):
    constant: Constant
    factor: float = 1.0


class ChannelShapes(NamedTuple):
    grouped: Shape
    """The weight's shape, with a convolution's groups on an axis of their own."""
    inputs: Shape
    outputs: Shape
    """The shapes in which a value for each input or output channel broadcasts to `grouped`."""


class FloatNode(NamedTuple):
    """The float operator that a node stands for, and its inputs as that operator's."""

    op: str
    inputs: Sequence[Value | None]


@dataclass(slots=True, eq=False)
class Layer:
    """A node that reads constants, with the Adds that follow a linear one taken in as its biases."""

    node: Node
    kind: str
    operands: dict[int, Constant]
    """By input of the float operator. A Linear weight is [..., K, N] under 1, or [..., N, K] under 0."""
    data: Value | None
    """Its first input that is not constant."""
    output: Value | None
    biases: list[Bias] = field(default_factory=list)
    gain: float = 1.0
    part: int = 0
    """Which projection of a fused Attention this is."""
    weight: Constant | None = None
    """The matrix or kernel of a layer that has input and output channels."""

    @property
    def groups(self) -> int:
        return max(1, self.node.integer("group", 1))

    @property
    def constants(self) -> list[Constant]:
        return [*self.operands.values(), *(bias.constant for bias in self.biases)]

    def channel_shapes(self) -> ChannelShapes:
        assert self.weight is not None
        shape = self.weight.shape
        ones = (1,) * (len(shape) - 2)
        if self.kind == LINEAR:
            rows = (*ones, shape[-2], 1)
            columns = (*ones, 1, shape[-1])
            if 1 in self.operands:
                return ChannelShapes(shape, inputs=rows, outputs=columns)
            return ChannelShapes(shape, inputs=columns, outputs=rows)
        groups = (self.groups,) if self.groups > 1 else ()
        grouped = (*groups, shape[0] // self.groups, *shape[1:])
        first_axis = (*groups, shape[0] // self.groups, 1, *ones)
        second_axis = (*groups, 1, shape[1], *ones)
        if self.kind == CONV_TRANSPOSE:
            return ChannelShapes(grouped, inputs=first_axis, outputs=second_axis)
        return ChannelShapes(grouped, inputs=second_axis, outputs=first_axis)

    @property
    def channels(self) -> int:
        """How many output channels it has."""
        return prod(self.channel_shapes().outputs)

    @property
    def channel_axis(self) -> int:
        """The axis of its input and of its output that holds the channels, counted from the end."""
        assert self.weight is not None
        if self.kind != LINEAR:
            return 1 - len(self.weight.shape)
        if 1 in self.operands:
            return -1
        return -2

    def spans_channels(self, constant: Constant, inputs: bool = False) -> bool:
        """Tell whether a constant broadcasts to one value for each output (or input) channel, or to a single one."""
        if self.weight is None:
            return False
        if constant.size == 1:
            return True
        shapes = self.channel_shapes()
        count = prod(shapes.inputs if inputs else shapes.outputs)
        axis = self.channel_axis
        return len(constant.shape) >= -axis and constant.shape[axis] == constant.size == count


class Layers:
    """Get it with `model.derived(Layers)`."""

    def __init__(self, model: OnnxModel, constants: Constants | None = None) -> None:
        self.model = model
        self.constants = constants or model.derived(Constants)
        left_out = model.derived(dead_nodes) | self.constants.absorbed
        self.nodes = [node for node in model.derived(sorted_nodes) if node not in left_out and node.op != "Constant"]
        """The nodes that an output depends on, producers first, less those that only prepare a constant."""
        self.plumbing: set[Node] = set()
        """Nodes that pass their input on, at most in another type."""
        self.by_node: dict[Node, list[Layer]] = {}
        self.owner: dict[Node, Layer] = {}
        """The layer that took in an Add as its bias."""
        self._sites = model.derived(sites)
        self._float_nodes: dict[Node, FloatNode] = {}
        for node in self.nodes:
            self._classify(node)
        for node in self.nodes:
            if node in self.plumbing or node in self.owner:
                continue
            if layers := self._layers(node):
                self.by_node[node] = layers
        self.all = [layer for layers in self.by_node.values() for layer in layers]

    def acts_as(self, node: Node) -> tuple[str, Sequence[Value | None]]:
        """Return the float operator that a node stands for, and its inputs as that operator's."""
        return self._float_nodes.get(node) or (node.op, node.inputs)

    def at(self, node: Node | None) -> Layer | None:
        """Return a node's layer, or the first of its three."""
        if node is None or node not in self.by_node:
            return None
        return self.by_node[node][0]

    def reader(self, value: Value | None) -> tuple[Node, Value] | None:
        """Return the one node that uses a value, looking past plumbing, and the value that it reads."""
        for _ in range(MAX_HOPS):
            if value is None or value.is_output:
                break
            readers = value.consumers
            if len(readers) != 1:
                readers = [node for node in readers if node.op not in traits.SHAPE_ONLY]
            if len(readers) != 1:
                break
            node = readers[0]
            if node not in self.plumbing:
                return node, value
            if self._passed_on(node) is not value:
                break
            value = node.output
        return None

    def next_layer(self, value: Value | None) -> Layer | None:
        """Return the layer of the one node that uses a value."""
        if found := self.reader(value):
            node, _ = found
            return self.at(node)
        return None

    def origin(self, value: Value | None) -> Value | None:
        """Return a value as it was before any plumbing."""
        for _ in range(MAX_HOPS):
            if value is None or value.producer not in self.plumbing:
                break
            assert value.producer is not None
            value = self._passed_on(value.producer)
        return value

    def _passed_on(self, node: Node) -> Value | None:
        _, inputs = self.acts_as(node)
        return next(iter(inputs), None)

    def _classify(self, node: Node) -> None:
        operator = OPERATORS.get((node.domain, node.op))
        if operator is None:
            if node.op in traits.PASS_THROUGH and not node.domain:
                self._add_plumbing(node)
        elif operator.acts_as == "Identity":
            self._add_plumbing(node)
        else:
            self._float_nodes[node] = FloatNode(operator.acts_as, float_inputs(node))
            if node.op in dynamic.INTEGER_OPS:
                self._add_rescaling(node)

    def _add_plumbing(self, node: Node) -> None:
        """One that reads a constant, and that we could not see through, is that constant's layer instead."""
        if self.constants.is_constant(node.input(0)):
            self._float_nodes[node] = FloatNode(node.op, node.inputs[:1])
        else:
            self.plumbing.add(node)

    def _add_rescaling(self, node: Node) -> None:
        """The two Muls that apply the scales of MatMulInteger or ConvInteger belong to it."""
        rescaling = dynamic.rescaling(node)
        if rescaling is None or not all(site.scale for site in self._sites[node]):
            return
        sums = [value for value in rescaling.mul.inputs if value is not rescaling.factor]
        self._float_nodes[rescaling.mul] = FloatNode("Identity", sums)
        self.plumbing.add(rescaling.mul)
        product = self.origin(rescaling.factor)
        if product and product.producer:
            self.plumbing.add(product.producer)

    def _operands(self, node: Node, inputs: Sequence[Value | None]) -> dict[int, Constant]:
        operands = {}
        for slot, value in enumerate(inputs):
            constant = self.constants.get(value)
            if constant is None:
                continue
            if site := self._site_of(node, value, constant):
                constant = self.constants.decoded(site, constant) or constant
            if constant.is_weight or self._is_unknown_quantized(node):
                operands[slot] = constant
        return operands

    def _is_unknown_quantized(self, node: Node) -> bool:
        """Any of its integer inputs may be a weight."""
        return node not in self._sites and node.is_quantized

    def _site_of(self, node: Node, value: Value | None, constant: Constant) -> Site | None:
        """Find what turns a node's constant input into floats, if that holds codes."""
        if node in self._sites:
            return next((site for site in self._sites[node] if site.data is value), None)
        if node.op == "Gather" and value is node.input(0) and _may_be_codes(constant):
            return self._site_after(node)
        return None

    def _site_after(self, gather: Node) -> Site | None:
        """Dynamic quantization looks the codes up first, and dequantizes the rows that it found."""
        if gather.output is None:
            return None
        for node, rows in final_readers(gather.output, traits.REARRANGING | traits.SLICES, stop=self._sites):
            for site in self._sites.get(node, ()):
                if site.data is rows and not site.writes:
                    return replace(site, axis=-1, block=0)
        return None

    def _layers(self, node: Node) -> list[Layer]:
        op, inputs = self.acts_as(node)
        if op in traits.SHAPE_ONLY:
            return []
        operands = self._operands(node, inputs)
        if not operands:
            return []
        data = _first_variable(inputs, operands)
        if op == "Attention" and node.domain and (projections := _projections(node, operands, data)):
            return projections
        if op in ("Add", "Mul") and len(operands) == 1:  # the order of their inputs means nothing
            operands = {1: operands.popitem()[1]}
        layer = Layer(node, KINDS.get(op, op), operands, data, node.output)
        if layer.kind in (LINEAR, CONV, CONV_TRANSPOSE):
            self._find_weight_and_biases(layer)
        return [layer]

    def _find_weight_and_biases(self, layer: Layer) -> None:
        node = layer.node
        if layer.kind == LINEAR and node.attributes:
            layer.gain = node.number("alpha", 1.0)
            _apply_transposes(layer)
        if _BIAS_SLOT in layer.operands:
            # QGemm adds its bias to the integer sums, before alpha is applied.
            factor = layer.gain if node.op == "QGemm" else node.number("beta", 1.0)
            layer.biases.append(Bias(layer.operands.pop(_BIAS_SLOT), factor))
        layer.weight = _weight_of(layer)
        if layer.weight is None:
            return
        if layer.kind == CONV and layer.weight.size == layer.groups > 1:
            layer.kind = SCALE_SHIFT  # what Quark makes of a BatchNormalization that it cannot fold
        if "activation" not in node.attributes:
            self._take_following_adds(layer)

    def _take_following_adds(self, layer: Layer) -> None:
        while found := self.reader(layer.output):
            node, _ = found
            bias = self._added_constant(node)
            if bias is None or not layer.spans_channels(bias):
                return
            if bias.size == 1 and layer.biases:  # a scalar behind a bias is arithmetic of its own
                return
            layer.biases.append(Bias(bias))
            layer.output = node.output
            self.owner[node] = layer

    def _added_constant(self, node: Node) -> Constant | None:
        op, inputs = self.acts_as(node)
        if op != "Add" or node in self.owner:
            return None
        match list(self._operands(node, inputs).values()):
            case [constant]:
                return constant
        return None


def _may_be_codes(table: Constant) -> bool:
    return not table.is_weight and table.tensor.dtype.bits <= _WIDEST_CODE


def _first_variable(inputs: Sequence[Value | None], operands: dict[int, Constant]) -> Value | None:
    for slot, value in enumerate(inputs):
        if value is not None and slot not in operands:
            return value
    return None


def _apply_transposes(layer: Layer) -> None:
    if layer.node.op == "MatMulBnb4":  # its decoder has done that
        return
    for slot, flag in enumerate(("transA", "transB")):
        matrix = layer.operands.get(slot)
        if matrix is None or len(matrix.shape) < 2 or not layer.node.integer(flag, 0):
            continue
        *batch, rows, columns = range(len(matrix.shape))
        layer.operands[slot] = matrix.transposed((*batch, columns, rows))


def _weight_of(layer: Layer) -> Constant | None:
    """Return a layer's matrix or kernel, if it has one of a shape that the operator can take."""
    match layer.kind == LINEAR, list(layer.operands):
        case True, [0 | 1 as slot]:
            weight = layer.operands[slot]
            fits = len(weight.shape) >= 2
        case False, slots if 1 in slots:
            weight = layer.operands[1]
            fits = len(weight.shape) >= 3 and weight.shape[0] % layer.groups == 0
        case _:
            return None
    if fits and min(weight.shape) > 0:
        return weight
    return None


def _projections(node: Node, operands: dict[int, Constant], data: Value | None) -> list[Layer]:
    """Split onnxruntime's Attention, which holds the query, key and value weights side by side."""
    if list(operands) not in ([1], [1, _BIAS_SLOT]) or len(operands[1].shape) != 2:
        return []
    weight = operands[1]
    bias = operands.get(_BIAS_SLOT)
    columns = weight.shape[1]
    sizes = node.integers("qkv_hidden_sizes") or [columns // 3] * 3
    if len(sizes) != 3 or (bias and bias.shape != (columns,)):
        return []
    layers = []
    for part, box in enumerate(geometry.consecutive_boxes(weight.shape, 1, sizes)):
        projection = weight.window(box)
        layer = Layer(node, LINEAR, {1: projection}, data, None, part=part, weight=projection)
        if bias:
            layer.biases.append(Bias(bias.window(box[1:])))
        layers.append(layer)
    return layers
