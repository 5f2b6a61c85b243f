"""A model as the float layers that it stands for, whatever operators a quantizer spelt them with."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import arithmetic
from validator.formats.onnx.graph.constants import MAX_CHAIN, Constant, Constants
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.formats.onnx.schemes import OPERATORS, dynamic, sites
from validator.formats.onnx.schemes.site import Operator, Site
from validator.tensors.lazy import Shape

LINEAR, CONV, CONV_TRANSPOSE, SCALE_SHIFT = "Linear", "Conv", "ConvTranspose", "BatchNormalization"
KINDS = {
    **dict.fromkeys(("MatMul", "Gemm", "FusedMatMul", "FusedGemm"), LINEAR),
    **dict.fromkeys(("Conv", "FusedConv"), CONV),
    "SimplifiedLayerNormalization": "RMSNormalization",
}
HEAVY = frozenset({LINEAR, CONV, CONV_TRANSPOSE, "LSTM", "GRU", "RNN"})
SHAPE_ONLY = frozenset({"Shape", "Size"})
_PLUMBING = frozenset({"Identity", "Cast", "Dropout"})
_REARRANGING = frozenset({"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Slice"})


class Bias(NamedTuple):
    constant: Constant
    factor: float = 1.0


@dataclass(slots=True, eq=False)
class Layer:
    """A node that reads constants, with the Adds that follow a linear one taken in as its biases."""

    node: Node
    kind: str
    operands: dict[int, Constant]
    """By input of the float operator. A Linear weight is [..., K, N] under 1, or [..., N, K] under 0."""
    data: Value | None
    output: Value | None
    biases: list[Bias] = field(default_factory=list)
    gain: float = 1.0
    part: int = 0
    """Which projection of a fused Attention this is."""
    weight: Constant | None = None
    """The matrix or kernel of a layer that has input and output channels."""

    def find_weight(self) -> Constant | None:
        if self.kind == LINEAR and len(self.operands) == 1:
            weight = self.operands.get(1) or self.operands.get(0)
            return weight if weight and len(weight.shape) >= 2 and min(weight.shape) > 0 else None
        weight = self.operands.get(1) if self.kind in (CONV, CONV_TRANSPOSE) else None
        fits = weight and len(weight.shape) >= 3 and min(weight.shape) > 0 and weight.shape[0] % self.groups == 0
        return weight if fits else None

    @property
    def groups(self) -> int:
        return max(1, self.node.integer("group", 1))

    def channel_shapes(self) -> tuple[Shape, Shape, Shape]:
        """The weight's shape with groups set apart, and how its input and output channels broadcast to that."""
        assert self.weight is not None
        shape = self.weight.shape
        if self.kind == LINEAR:
            ones = (1,) * (len(shape) - 2)
            rows, columns = (*ones, shape[-2], 1), (*ones, 1, shape[-1])
            return (shape, rows, columns) if 1 in self.operands else (shape, columns, rows)
        lead = (self.groups,) if self.groups > 1 else ()
        ones, count = (1,) * (len(shape) - 2), shape[0] // self.groups
        first, second = (*lead, count, 1, *ones), (*lead, 1, shape[1], *ones)
        grouped = (*lead, count, *shape[1:])
        return (grouped, first, second) if self.kind == CONV_TRANSPOSE else (grouped, second, first)

    @property
    def channels(self) -> int:
        """How many output channels it has."""
        return prod(self.channel_shapes()[2])

    def spans_channels(self, constant: Constant, inputs: bool = False) -> bool:
        """Whether a constant broadcasts to one value for each output (or input) channel, or to a single one."""
        weight = self.weight
        if weight is None or constant.size == 1:
            return weight is not None
        if self.kind == LINEAR:
            back = 1 if 1 in self.operands else 2
            count = weight.shape[-3 + back if inputs else -back]
        else:
            back = len(weight.shape) - 1
            count = weight.shape[0] if inputs == (self.kind == CONV_TRANSPOSE) else weight.shape[1] * self.groups
        return constant.size == count and len(constant.shape) >= back and constant.shape[-back] == count

    @property
    def constants(self) -> list[Constant]:
        return [*self.operands.values(), *(bias.constant for bias in self.biases)]


class Layers:
    """Get it with `model.derived(Layers)`."""

    def __init__(self, model: OnnxModel, constants: Constants | None = None) -> None:
        self.model, self.constants = model, constants or model.derived(Constants)
        self._sites = model.derived(sites)
        self.nodes = self._live(model)
        """The nodes that an output depends on, producers first, less those that only prepare a constant."""
        self.plumbing: set[Node] = set()
        """Nodes that pass their input on, at most in another type."""
        self.by_node: dict[Node, list[Layer]] = {}
        self.owner: dict[Node, Layer] = {}
        """The layer that took in an Add as its bias."""
        self._acts_as: dict[Node, tuple[str, list[Value | None]]] = {}
        for node in self.nodes:
            self._classify(node)
        for node in self.nodes:
            if node not in self.plumbing and node not in self.owner and (found := self._layers(node)):
                self.by_node[node] = found
        self.all = [layer for found in self.by_node.values() for layer in found]

    def acts_as(self, node: Node) -> tuple[str, list[Value | None]]:
        """The float operator that a node stands for, and its inputs as that operator's."""
        return self._acts_as.get(node) or (node.op, node.inputs)

    def reader(self, value: Value | None) -> tuple[Node, Value] | None:
        """The one node that uses a value, looking past plumbing, and the value that it reads."""
        for _ in range(MAX_CHAIN):
            if value is None or value.is_output:
                break
            readers = value.consumers
            if len(readers) != 1:
                readers = [node for node in readers if node.op not in SHAPE_ONLY]
                if len(readers) != 1:
                    break
            node = readers[0]
            if node not in self.plumbing:
                return node, value
            value = node.output if self.acts_as(node)[1][:1] == [value] else None
        return None

    def origin(self, value: Value | None) -> Value | None:
        """A value before any plumbing."""
        for _ in range(MAX_CHAIN):
            if value is None or value.producer not in self.plumbing or value.producer is None:
                break
            value = next(iter(self.acts_as(value.producer)[1]), None)
        return value

    def at(self, node: Node | None) -> Layer | None:
        found = self.by_node.get(node) if node else None
        return found[0] if found else None

    @property
    def computes_constants(self) -> bool:
        """Whether some arithmetic reads nothing but constants."""
        nodes = (layer.node for layer in self.all if layer.data is None or self.constants.get(layer.data))
        inputs = (self.acts_as(node)[1] for node in nodes if self.acts_as(node)[0] in arithmetic.OPERATORS)
        return any(all(map(self.constants.get, values)) for values in inputs)

    def _live(self, model: OnnxModel) -> list[Node]:
        live: set[Node | None] = {value.producer for graph in model.graphs for value in graph.outputs}
        kept = []
        for node in reversed(model.derived(sorted_nodes)):
            if node in live:
                live.update([value.producer for value in node.inputs if value is not None])
                if node not in self.constants.absorbed and node.op != "Constant":
                    kept.append(node)
        return kept[::-1]

    def _classify(self, node: Node) -> None:
        operator = OPERATORS.get((node.domain, node.op))
        if (operator.acts_as == "Identity") if operator else (node.op in _PLUMBING and not node.domain):
            # One that reads a constant, and that we could not see through, is that constant's layer.
            if self.constants.get(node.input(0)) is None:
                self.plumbing.add(node)
            elif operator:
                self._acts_as[node] = (node.op, node.inputs[:1])
        elif operator:
            self._acts_as[node] = (operator.acts_as, [node.input(slot) for slot in self._slots(node, operator)])
            found = dynamic.rescaling(node) if node.op in ("MatMulInteger", "ConvInteger") else None
            if found and all(site.scale for site in self._sites[node]):
                rescale, factor = found
                self._acts_as[rescale] = ("Identity", [value for value in rescale.inputs if value is not factor])
                self.plumbing.add(rescale)
                product = self.origin(factor)
                if product and product.producer:
                    self.plumbing.add(product.producer)

    def _slots(self, node: Node, operator: Operator) -> list[int | None]:
        if operator.operands is None:
            return [site.slot for site in self._sites[node] if not site.writes]
        return list(operator.operands)

    def _operands(self, node: Node, op: str, inputs: list[Value | None]) -> dict[int, Constant]:
        operands = {}
        own = self._sites.get(node)
        for slot, value in enumerate(inputs):
            constant = self.constants.get(value)
            if constant is None:
                continue
            site = next((site for site in own if site.data is value), None) if own else None
            if op == "Gather" and not slot and not own and not constant.is_weight:
                site = self._site_after(node, constant)
            constant = self.constants.decoded(site, constant) if site else constant
            if constant and (constant.is_weight or (node.domain and not own and node.is_quantized)):
                operands[slot] = constant
        return operands

    def _site_after(self, gather: Node, table: Constant) -> Site | None:
        """Dynamic quantization looks the codes up first, and dequantizes the rows that it found."""
        value = gather.output
        for _ in range(8):
            if value is None or table.tensor.dtype.bits > 16:
                break
            for node in value.consumers:
                for site in self._sites.get(node, ()):
                    if site.data is value and not site.writes:
                        return replace(site, axis=-1, block=0)
            value = next((node.output for node in value.consumers if node.op in _REARRANGING), None)
        return None

    def _layers(self, node: Node) -> list[Layer]:
        op, inputs = self.acts_as(node)
        operands = self._operands(node, op, inputs) if op not in SHAPE_ONLY else None
        if not operands:
            return []
        data = next((value for slot, value in enumerate(inputs) if value is not None and slot not in operands), None)
        if op == "Attention" and node.domain and (projections := self._projections(node, operands, data)):
            return projections
        if op in ("Add", "Mul") and len(operands) == 1:
            operands = {1: next(iter(operands.values()))}
        layer = Layer(node, KINDS.get(op, op), operands, data, node.output)
        if layer.kind == LINEAR:
            layer.gain = node.number("alpha", 1.0)
            for slot, flag in enumerate(("transA", "transB") if node.attributes and node.op != "MatMulBnb4" else ()):
                if slot in operands and node.integer(flag, 0) and (rank := len(operands[slot].shape)) >= 2:
                    operands[slot] = operands[slot].transposed((*range(rank - 2), rank - 1, rank - 2))
        if layer.kind in (LINEAR, CONV, CONV_TRANSPOSE) and 2 in operands:
            # QGemm adds its bias to the integer sums, before alpha is applied.
            layer.biases.append(Bias(operands.pop(2), layer.gain if node.op == "QGemm" else node.number("beta", 1.0)))
        layer.weight = weight = layer.find_weight()
        if weight:
            if layer.kind == CONV and weight.size == layer.groups > 1:
                layer.kind = SCALE_SHIFT  # what Quark makes of a BatchNormalization that it cannot fold
            self._take_biases(layer)
        return [layer]

    def _take_biases(self, layer: Layer) -> None:
        while "activation" not in layer.node.attributes and (found := self.reader(layer.output)):
            node = found[0]
            op, inputs = self.acts_as(node)
            added = list(self._operands(node, op, inputs).values()) if op == "Add" and node not in self.owner else []
            if len(added) != 1 or not layer.spans_channels(added[0]) or (added[0].size == 1 and layer.biases):
                return
            layer.biases.append(Bias(added[0]))
            layer.output = node.output
            self.owner[node] = layer

    @staticmethod
    def _projections(node: Node, operands: dict[int, Constant], data: Value | None) -> list[Layer]:
        """onnxruntime's Attention holds the query, key and value weights side by side."""
        weight, bias = operands.get(1), operands.get(2)
        if weight is None or len(weight.shape) != 2 or len(operands) > 1 + bool(bias):
            return []
        sizes = node.integers("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
        if (
            len(sizes) != 3
            or min(sizes) <= 0
            or sum(sizes) != weight.shape[1]
            or (bias and bias.shape != (sum(sizes),))
        ):
            return []
        layers = []
        for part, (stop, size) in enumerate(zip(accumulate(sizes), sizes, strict=True)):
            span = (stop - size, stop)
            biases = [Bias(bias.window((span,)))] if bias else []
            window = weight.window(((0, weight.shape[0]), span))
            layers.append(Layer(node, LINEAR, {1: window}, data, None, biases, part=part, weight=window))
        return layers
