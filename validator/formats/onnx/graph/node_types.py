"""One node against its operator's definition: is it well formed, and what types come out?

onnx's C++ code sees one small node at a time, never the file's own graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.file.native import cpp, pb
from validator.formats.onnx.graph import signatures
from validator.formats.onnx.graph.flaws import Flaw, Kind, first_line
from validator.formats.onnx.graph.node_shapes import attribute_integers, output_shape, refers_to_caller
from validator.formats.onnx.graph.signatures import Parameter, Signature, parameter_at
from validator.formats.onnx.graph.value_types import TENSOR_NAMES, UNKNOWN, Inputs, ValueType
from validator.tensors import dtypes
from validator.tensors.tensor import Tensor

_POSITIVE_ATTRIBUTES = ("strides", "dilations", "kernel_shape", "group", "blocksize", "num_groups")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_QGEMM_OUTPUT_ZERO_POINT = 8
_MAX_LISTED_TYPES = 8


class Outcome(NamedTuple):
    outputs: tuple[ValueType, ...]
    flaw: Flaw | None = None


class NodeForm:
    """What all nodes share that have one operator, the same attributes and the same inputs and outputs left out."""

    def __init__(self, node: Node, version: int) -> None:
        self._node = node
        self._version = version
        self._outcomes: dict[tuple[Inputs, tuple[int, ...] | None], Outcome] = {}
        self._signature = signatures.standard_signature(node.op, node.domain, version)
        if self._signature is not None:
            self._stub = _stub(node)
            self._flaw = self._checker_flaw() or _attribute_flaw(node)
        else:
            self._signature = signatures.contrib_signature(node.op, node.domain)
            self._stub = b""
            self._flaw = self._nonstandard_flaw()
        self.is_unknown = self._signature is None and self._flaw is None
        """We have no definition of the operator."""

    def outcome(self, inputs: Inputs, integers: tuple[int, ...] | None = None) -> Outcome:
        """Return the outputs' types for these inputs. `integers` are the values of a shape or axes input."""
        case = (inputs, integers)
        outcome = self._outcomes.get(case)
        if outcome is None:
            outcome = self._outcomes[case] = self._apply(inputs, integers)
        return outcome

    def _later_opsets(self) -> range:
        newest = signatures.newest_opsets().get(self._node.domain, 0)
        return range(max(self._version, 0) + 1, newest + 1)

    def _nonstandard_flaw(self) -> Flaw | None:
        node = self._node
        if not node.domain and 0 < self._version <= signatures.RUNTIME_ONLY.get(node.op, 0):
            return Flaw(Kind.RUNTIME_ONLY, f"{node.op} is not in opset {self._version}; onnxruntime has its own")
        if node.domain in signatures.newest_opsets():
            return self._missing_operator()
        if self._signature is None:
            return None
        for slot, parameter in enumerate(self._signature.inputs):
            if parameter.required and node.input(slot) is None:
                return Flaw(Kind.FORM, f"{node.op} needs an input {slot}, which is left out")
        return None

    def _missing_operator(self) -> Flaw:
        node = self._node
        text = f"opset {self._version} has no {node.op}"
        for version in self._later_opsets():
            if signatures.schema_of(node.op, node.domain, version):
                return Flaw(Kind.OPERATOR, f"{text}; it needs opset {version}")
        return Flaw(Kind.OPERATOR, text)

    def _checker_flaw(self) -> Flaw | None:
        complaint = self._complaint(self._version)
        if not complaint:
            return None
        text = f"it is not a valid {self._node.op} of opset {self._version}: {complaint}"
        for version in self._later_opsets():
            if not self._complaint(version):
                return Flaw(Kind.FORM, f"{text}; it would be valid in opset {version}")
        return Flaw(Kind.FORM, text)

    def _complaint(self, version: int) -> str:
        """Return what onnx's checker says of the node in an opset, or nothing."""
        checker = cpp().checker
        domain = self._node.domain
        context = checker.CheckerContext()
        context.ir_version = pb.IR_VERSION
        context.opset_imports = {domain: min(version, signatures.newest_opsets()[domain])}
        try:
            checker.check_node(self._stub, context, checker.LexicalScopeContext())
        except (checker.ValidationError, ValueError) as error:  # a ValueError if the message is not UTF-8
            return first_line(error)
        return ""

    def _apply(self, inputs: Inputs, integers: tuple[int, ...] | None) -> Outcome:
        signature = self._signature
        unknown = (UNKNOWN,) * len(self._node.outputs)
        is_invalid = self._flaw is not None and self._flaw.kind is not Kind.RUNTIME_ONLY
        if signature is None or is_invalid:
            return Outcome(unknown, self._flaw)
        names = self._output_types(signature, inputs)
        if isinstance(names, Flaw):
            return Outcome(unknown, names)
        outputs = [ValueType(name) for name in names]
        shape = output_shape(self._node, self._stub, self._version, inputs, integers)
        if isinstance(shape, Flaw):
            return Outcome(tuple(outputs), shape)
        if outputs:
            outputs[0] = ValueType(names[0], shape)
        return Outcome(tuple(outputs), self._flaw)

    def _output_types(self, signature: Signature, inputs: Inputs) -> list[str] | Flaw:
        variables = self._bind_variables(signature, inputs)
        if isinstance(variables, Flaw):
            return variables
        names = []
        for slot in range(len(self._node.outputs)):
            parameter = parameter_at(signature.outputs, slot)
            name = _type_by_signature(parameter, variables)
            if not name and slot == 0:
                name = _type_by_node(self._node, inputs)
            if name and not parameter.admits(name):
                return self._type_refused(name, slot, is_input=False)
            names.append(name)
        return names

    def _bind_variables(self, signature: Signature, inputs: Inputs) -> dict[str, str] | Flaw:
        """Give each type variable of the signature the type of the inputs that it stands for."""
        variables: dict[str, str] = {}
        first_slots: dict[str, int] = {}
        for slot, found in enumerate(inputs):
            if found is None or not found.name:
                continue
            parameter = parameter_at(signature.inputs, slot)
            if parameter.variable:
                first_slot = first_slots.setdefault(parameter.variable, slot)
                if variables.setdefault(parameter.variable, found.name) != found.name:
                    return Flaw(Kind.TYPES_DIFFER, f"{self._node.op} needs these to be of one type", (first_slot, slot))
            if not parameter.admits(found.name):
                return self._type_refused(found.name, slot, is_input=True)
        return variables

    def _type_refused(self, name: str, slot: int, *, is_input: bool) -> Flaw:
        node = self._node
        refusal = f"{node.op} does not give {ValueType(name).label}"
        slots: tuple[int, ...] = ()
        if is_input:
            refusal = f"{node.op} does not take {ValueType(name).label}"
            slots = (slot,)
        for version in self._later_opsets():
            later = signatures.standard_signature(node.op, node.domain, version)
            if name in _allowed_types(later, slot, is_input=is_input):
                return Flaw(Kind.TYPE_LACKING, f"{refusal} in opset {self._version}; it needs {version}", slots)
        labels = sorted(ValueType(choice).label for choice in _allowed_types(self._signature, slot, is_input=is_input))
        if len(labels) > _MAX_LISTED_TYPES:
            labels[_MAX_LISTED_TYPES:] = ["..."]
        return Flaw(Kind.TYPES_DIFFER, f"{refusal} there, only {', '.join(labels)}", slots)


def _allowed_types(signature: Signature | None, slot: int, *, is_input: bool) -> frozenset[str]:
    if signature is None:
        return frozenset()
    parameters = signature.inputs if is_input else signature.outputs
    return parameter_at(parameters, slot).allowed or frozenset()


def _attribute_flaw(node: Node) -> Flaw | None:
    """Find what onnx's checker lets through and runtimes refuse."""
    for name in _POSITIVE_ATTRIBUTES:
        if min(attribute_integers(node, name), default=1) < 1:
            return Flaw(Kind.FORM, f"its attribute {name} is {node.attributes[name]!s:.80}, but must be positive")
    if node.op == "Constant" and len(node.proto.attribute) != 1:
        return Flaw(Kind.FORM, f"it has {len(node.proto.attribute)} values, but must have one")
    if node.op == "Cast" and node.integer("to", 1) < 1:
        return Flaw(Kind.FORM, f"its attribute to is {node.attributes['to']}, which is no type")
    return None


def _type_by_signature(parameter: Parameter, variables: dict[str, str]) -> str:
    if parameter.variable in variables:
        return variables[parameter.variable]
    if parameter.allowed is not None and len(parameter.allowed) == 1:
        return next(iter(parameter.allowed))
    return ""


def _type_by_node(node: Node, inputs: Inputs) -> str:
    """Return the first output's type where an attribute, or a rule of the operator's own, decides it."""
    if node.op == "SequenceEmpty" or refers_to_caller(node):
        return ""
    for name in _TYPE_ATTRIBUTES:
        if code := node.integer(name, 0):
            return TENSOR_NAMES.get(code, "")
    match node.op, node.attributes.get("value"):
        case "ConstantOfShape", Tensor(dtype=dtype):
            return TENSOR_NAMES.get(dtype.code, "")
        case "ConstantOfShape", _:
            return TENSOR_NAMES[dtypes.FLOAT.code]
        case "QuantizeLinear", _ if node.input(2) is None:
            return TENSOR_NAMES[dtypes.UINT8.code]
    return _type_like_input(node, inputs)


def _type_like_input(node: Node, inputs: Inputs) -> str:
    """DequantizeLinear gives the type of its scale. So does QGemm, unless it has a zero point for its output."""
    if node.op not in ("DequantizeLinear", "QGemm"):
        return ""
    slot = 1
    if node.op == "QGemm" and node.input(_QGEMM_OUTPUT_ZERO_POINT):
        slot = _QGEMM_OUTPUT_ZERO_POINT
    if slot < len(inputs) and (found := inputs[slot]):
        return found.name
    return ""


def _stub(node: Node) -> bytes:
    """Serialize the node with plain names, and with stand-ins for the graphs and tensors that it holds."""
    stub = pb.NodeProto(
        op_type=node.op,
        domain=node.domain,
        input=_plain_names("i", node.inputs),
        output=_plain_names("o", node.outputs),
    )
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


def _plain_names(prefix: str, values: Sequence[Value | None]) -> list[str]:
    return [f"{prefix}{slot}" if value else "" for slot, value in enumerate(values)]
