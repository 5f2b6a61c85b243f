"""One node against its operator's definition: is it well formed, and what types and shapes come out?

onnx's C++ code sees one small node at a time, never the file's own graph. Its inference functions divide by
attributes and index by ranks, so only those of common operators are called, and only on values screened here.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from math import prod
from typing import NamedTuple

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.file.native import cpp, infer_node_outputs, pb
from validator.formats.onnx.graph import signatures
from validator.formats.onnx.graph.signatures import Signature, parameter_at
from validator.formats.onnx.graph.value_types import TENSOR_NAMES, UNKNOWN, Dim, ValueType, from_proto, to_proto
from validator.tensors import dtypes
from validator.tensors.tensor import Tensor

_CONVOLUTIONS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")
TAKES_INTEGERS = frozenset({"Reshape", "Squeeze", "Unsqueeze", *_REDUCTIONS})
"""Operators whose second input, a short list of integers, decides the shape."""
INFERS_SHAPE = frozenset(
    {
        *_CONVOLUTIONS,
        *TAKES_INTEGERS,
        *("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "Gather", "Concat", "Transpose", "Flatten"),
        *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where"),
        *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
    }
)
_KEEPS_SHAPE = frozenset(
    {
        *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast", "Identity", "Dropout", "Softmax"),
        *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Gelu", "Erf"),
        *("Sqrt", "Exp", "Neg", "Abs", "BatchNormalization", "InstanceNormalization", "LayerNormalization"),
    }
)
_POSITIVE = ("strides", "dilations", "kernel_shape", "group", "blocksize", "num_groups")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# Far below where sums and products of sizes overflow 64 bits in onnx's inference.
_LARGEST_ATTRIBUTE, _LARGEST_SIZE = 2**20, 2**40


class Kind(Enum):
    OPERATOR = auto()
    RUNTIME_ONLY = auto()
    FORM = auto()
    TYPE_LACKING = auto()
    TYPES_DIFFER = auto()
    SHAPES = auto()
    RECURSION = auto()


class Flaw(NamedTuple):
    kind: Kind
    text: str
    slots: tuple[int, ...] = ()
    """The inputs at fault."""


class Outcome(NamedTuple):
    outputs: tuple[ValueType, ...]
    flaw: Flaw | None = None


Inputs = tuple[ValueType | None, ...]


class Form:
    """What all nodes share that have one operator, the same attributes and the same inputs and outputs left out."""

    def __init__(self, node: Node, version: int) -> None:
        self.node, self.version = node, version
        self.signature = signatures.standard_signature(node.op, node.domain, version)
        self.is_standard = self.signature is not None
        self.signature = self.signature or signatures.contrib_signature(node.op, node.domain)
        self._stub = _stub(node) if self.is_standard else b""
        self.flaw = self._standard_flaw() if self.is_standard else self._foreign_flaw()
        self.outcomes: dict[tuple[Inputs, tuple[int, ...] | None], Outcome] = {}

    def _later_opsets(self) -> range:
        return range(max(self.version, 0) + 1, signatures.newest_opsets().get(self.node.domain, 0) + 1)

    def _foreign_flaw(self) -> Flaw | None:
        node, version = self.node, self.version
        if not node.domain and 0 < version <= signatures.RUNTIME_ONLY.get(node.op, 0):
            return Flaw(Kind.RUNTIME_ONLY, f"{node.op} is not in opset {version}; onnxruntime has its own")
        if node.domain in signatures.newest_opsets():
            first = next((v for v in self._later_opsets() if signatures.schema_of(node.op, node.domain, v)), None)
            return Flaw(Kind.OPERATOR, f"opset {version} has no {node.op}{f'; it needs opset {first}' * bool(first)}")
        for slot, parameter in enumerate(self.signature.inputs if self.signature else ()):
            if parameter.required and node.input(slot) is None:
                return Flaw(Kind.FORM, f"{node.op} needs an input {slot}, which is left out")
        return None

    def _standard_flaw(self) -> Flaw | None:
        node = self.node
        if complaint := self._complaint(self.version):
            first = next((version for version in self._later_opsets() if not self._complaint(version)), None)
            remedy = f"; it would be valid in opset {first}" if first else ""
            return Flaw(Kind.FORM, f"it is not a valid {node.op} of opset {self.version}: {complaint}{remedy}")
        for name in _POSITIVE:
            if min(_integers(node, name), default=1) < 1:
                return Flaw(Kind.FORM, f"its attribute {name} is {node.attributes[name]!s:.80}, but must be positive")
        if node.op == "Constant" and len(node.proto.attribute) != 1:
            return Flaw(Kind.FORM, f"it has {len(node.proto.attribute)} values, but must have one")
        if node.op == "Cast" and node.integer("to", 1) < 1:
            return Flaw(Kind.FORM, f"its attribute to is {node.attributes['to']}, which is no type")
        return None

    def _complaint(self, version: int) -> str:
        """What onnx's checker says of the node."""
        checker, domain = cpp().checker, self.node.domain
        context = checker.CheckerContext()
        context.ir_version = pb.IR_VERSION
        context.opset_imports = {domain: min(version, signatures.newest_opsets()[domain])}
        try:
            checker.check_node(self._stub, context, checker.LexicalScopeContext())
        except (checker.ValidationError, ValueError) as error:  # a ValueError if the message is not UTF-8
            return _first_line(error)
        return ""

    def apply(self, inputs: Inputs, integers: tuple[int, ...] | None) -> Outcome:
        node, signature = self.node, self.signature
        unknown = (UNKNOWN,) * len(node.outputs)
        if signature is None or (self.flaw and self.flaw.kind is not Kind.RUNTIME_ONLY):
            return Outcome(unknown, self.flaw)
        bound = self._bind(signature, inputs)
        if isinstance(bound, Flaw):
            return Outcome(unknown, bound)
        names = [self._output_type(signature, slot, bound, inputs) for slot in range(len(unknown))]
        for slot, name in enumerate(names):
            if name and (allowed := parameter_at(signature.outputs, slot).allowed) and name not in allowed:
                return Outcome(unknown, self._lacking(name, slot, is_input=False))
        shape = self._shape(inputs, integers)
        if isinstance(shape, Flaw):
            return Outcome(tuple(map(ValueType, names)), shape)
        return Outcome(tuple(ValueType(name, None if slot else shape) for slot, name in enumerate(names)), self.flaw)

    def _shape(self, inputs: Inputs, integers: tuple[int, ...] | None) -> tuple[Dim, ...] | Flaw | None:
        """That of the first output."""
        node, first = self.node, inputs[0].shape if inputs and inputs[0] else None
        if node.op in _KEEPS_SHAPE:
            return first
        if node.op in ("MatMulNBits", "MatMulBnb4") and first and node.integer("transB", 1):
            k, n = node.integer("K", 0), node.integer("N", 0)
            if isinstance(first[-1], int) and first[-1] != k:
                return Flaw(Kind.SHAPES, f"its last dimension must be K, which is {k}", (0,))
            return (*first[:-1], n if n > 0 else None)
        if node.op not in INFERS_SHAPE or not self.is_standard or not _is_tame(node, inputs, integers):
            return None
        return _channel_flaw(node, inputs) or self._infer(inputs, integers)

    def _bind(self, signature: Signature, inputs: Inputs) -> dict[str, str] | Flaw:
        first: dict[str, tuple[int, str]] = {}
        for slot, found in enumerate(inputs):
            if found is None or not found.name:
                continue
            parameter = parameter_at(signature.inputs, slot)
            if parameter.variable:
                other, name = first.setdefault(parameter.variable, (slot, found.name))
                if name != found.name:
                    return Flaw(Kind.TYPES_DIFFER, f"{self.node.op} needs these to be of one type", (other, slot))
            if parameter.allowed is not None and found.name not in parameter.allowed:
                return self._lacking(found.name, slot, is_input=True)
        return {variable: name for variable, (_, name) in first.items()}

    def _lacking(self, name: str, slot: int, is_input: bool) -> Flaw:
        node, slots = self.node, (slot,) if is_input else ()

        def allowed(signature: Signature | None) -> frozenset[str]:
            parameters = signature[0 if is_input else 1] if signature else ()
            return parameter_at(parameters, slot).allowed or frozenset()

        verb = "take" if is_input else "give"
        for version in self._later_opsets():
            if name in allowed(signatures.standard_signature(node.op, node.domain, version)):
                text = f"{node.op} does not {verb} {ValueType(name).label} in opset {self.version}; it needs {version}"
                return Flaw(Kind.TYPE_LACKING, text, slots)
        choices = sorted(ValueType(choice).label for choice in allowed(self.signature))
        listed = f"{', '.join(choices[:8])}{', ...' * (len(choices) > 8)}"
        text = f"{node.op} does not {verb} {ValueType(name).label} there, only {listed}"
        return Flaw(Kind.TYPES_DIFFER, text, slots)

    def _output_type(self, signature: Signature, slot: int, bound: dict[str, str], inputs: Inputs) -> str:
        node, parameter = self.node, parameter_at(signature.outputs, slot)
        if parameter.variable in bound:
            return bound[parameter.variable]
        if parameter.allowed is not None and len(parameter.allowed) == 1:
            return next(iter(parameter.allowed))
        if slot or node.op == "SequenceEmpty" or any(attribute.ref_attr_name for attribute in node.proto.attribute):
            return ""
        if code := next(filter(None, (node.integer(name, 0) for name in _TYPE_ATTRIBUTES)), 0):
            return TENSOR_NAMES.get(code, "")
        if node.op == "ConstantOfShape":
            value = node.attributes.get("value")
            return TENSOR_NAMES.get((value.dtype if isinstance(value, Tensor) else dtypes.FLOAT).code, "")
        if node.op == "QuantizeLinear" and node.input(2) is None:
            return TENSOR_NAMES[dtypes.UINT8.code]
        like = {"DequantizeLinear": 1, "QGemm": 8 if node.input(8) else 1}.get(node.op, len(inputs))
        return found.name if like < len(inputs) and (found := inputs[like]) else ""

    def _infer(self, inputs: Inputs, integers: tuple[int, ...] | None) -> tuple[Dim, ...] | Flaw | None:
        types = {f"i{slot}": to_proto(found).SerializeToString() for slot, found in enumerate(inputs) if found}
        data = {}
        if integers is not None:
            tensor = pb.TensorProto(data_type=dtypes.INT64.code, dims=[len(integers)], int64_data=integers)
            data["i1"] = tensor.SerializeToString()
        schema = signatures.schema_of(self.node.op, "", self.version)
        assert schema is not None
        # Whatever else it raises says that onnx cannot tell, not that the node is wrong.
        with suppress(cpp().checker.ValidationError, RuntimeError, ValueError, IndexError):
            try:
                inferred = infer_node_outputs(schema, self._stub, types, data)
            except cpp().shape_inference.InferenceError as error:
                slots = tuple(slot for slot, found in enumerate(inputs) if found)
                return Flaw(Kind.SHAPES, _first_line(error), slots[:4])
            return from_proto(pb.TypeProto.FromString(inferred.get("o0", b""))).shape
        return None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].removeprefix("[ShapeInferenceError] ").strip(" .")[:200]


def _integers(node: Node, name: str) -> Sequence[int]:
    value = node.attributes.get(name)
    return [value] if isinstance(value, int) else node.integers(name) or ()


def _is_tame(node: Node, inputs: Inputs, integers: tuple[int, ...] | None) -> bool:
    """Whether onnx's inference can be trusted with the node."""
    if any(found and (found.dtype is None or found.shape is None) for found in inputs):
        return False
    if any(abs(item) > _LARGEST_ATTRIBUTE for name in node.attributes for item in _integers(node, name)):
        return False
    shapes = [found.shape or () if found else () for found in inputs]
    if any(
        abs(prod(n for n in shape if n and isinstance(n, int))) > _LARGEST_SIZE for shape in (*shapes, integers or ())
    ):
        return False
    if node.op in _CONVOLUTIONS and not len(shapes[0]) == len(shapes[_CONVOLUTIONS[node.op]]) > 2:
        return False
    return not any(attribute.ref_attr_name for attribute in node.proto.attribute)


def _channel_flaw(node: Node, inputs: Inputs) -> Flaw | None:
    """onnx's inference does not compare a convolution's channels; its kernel does."""
    slot = _CONVOLUTIONS.get(node.op, 0)
    data, weight = inputs[0], inputs[slot]
    if not (slot and data and data.shape and weight and weight.shape):
        return None
    given, taken = data.shape[1], weight.shape[node.op != "ConvTranspose"]
    groups = 1 if node.op == "ConvTranspose" else node.integer("group", 1)
    if isinstance(given, int) and isinstance(taken, int) and given != taken * groups:
        return Flaw(Kind.SHAPES, f"the weight takes {taken * groups} channels, not {given}", (0, slot))
    return None


def _stub(node: Node) -> bytes:
    """The node with plain names, and with stand-ins for the graphs and tensors that it holds."""
    stub = pb.NodeProto(op_type=node.op, domain=node.domain)
    stub.input.extend(f"i{slot}" if value else "" for slot, value in enumerate(node.inputs))
    stub.output.extend(f"o{slot}" if value else "" for slot, value in enumerate(node.outputs))
    for attribute in node.proto.attribute:
        copy = stub.attribute.add()
        copy.CopyFrom(attribute)
        for name in ("graphs", "tensors", "sparse_tensor", "sparse_tensors"):
            copy.ClearField(name)
        if copy.HasField("g"):
            copy.g.CopyFrom(pb.GraphProto(name="body"))
        if copy.HasField("t"):
            copy.t.CopyFrom(pb.TensorProto(data_type=dtypes.FLOAT.code, float_data=[0]))
    return stub.SerializeToString()
