"""What a model must declare: its IR version, outputs, and the types of its inputs and tensors."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.file.native import pb, text
from validator.formats.onnx.graph.value_types import Dim, ValueType, from_proto
from validator.formats.onnx.graph.versions import INITIALIZERS_APART_SINCE, TYPE_SINCE, stored_types
from validator.report import Finding, Severity
from validator.rules import integrity as rules
from validator.tensors import dtypes
from validator.tensors.lazy import Shape
from validator.tensors.tensor import Tensor

_TYPE_CODES = {*dtypes.BY_CODE, *pb.TensorProto.DataType.values()} - {pb.TensorProto.UNDEFINED}


def check(model: OnnxModel) -> Iterator[Finding]:
    yield from _opsets(model)
    yield from _ir_version(model)
    graph = model.proto.graph
    if not graph.output:
        yield rules.DECLARATION_INVALID.at("graph", "the graph has no output")
    if not graph.name:
        yield rules.DECLARATION_INVALID.at("graph", "the graph has no name", severity=Severity.WARNING)
    yield from _inputs_and_outputs(model)
    yield from _declared_element_types(model)


def _opsets(model: OnnxModel) -> Iterator[Finding]:
    for domain, opset in model.opsets.items():
        if opset < 1:
            message = f"the opset of {domain or 'the default domain'} is {opset}, but must be 1 or more"
            yield rules.DECLARATION_INVALID.at(domain or "ai.onnx", message)


def _ir_version(model: OnnxModel) -> Iterator[Finding]:
    version = model.proto.ir_version
    if version < 1:
        yield rules.DECLARATION_INVALID.at("ir_version", f"the IR version is {version}, but must be 1 or more")
        return
    if version > pb.IR_VERSION:
        yield rules.VERSION_UNKNOWN.at("ir_version", f"the IR version is {version}, but onnx ends at {pb.IR_VERSION}")
    for dtype, name in model.derived(stored_types).items():
        if not _may_be_a_type(model, dtype.code):
            yield rules.DECLARATION_INVALID.at(name, f"{name} has the element type {dtype.code}, which is none")
        elif dtype in TYPE_SINCE and version < (needed := TYPE_SINCE[dtype].ir_version):
            message = f"{name} is {dtype.name}, which came with IR version {needed}, but the model has {version}"
            yield rules.IR_VERSION_TOO_OLD.at(name, message)
    if version < INITIALIZERS_APART_SINCE:
        yield from _first_initializer_apart(model)


def _first_initializer_apart(model: OnnxModel) -> Iterator[Finding]:
    for tensor in model.graph.initializers:
        if not model.graph.values[tensor.name].is_input:
            needs = f"IR version {INITIALIZERS_APART_SINCE}, not {model.proto.ir_version}"
            message = f"{tensor.name} is an initializer but no input, which needs {needs}"
            yield rules.IR_VERSION_TOO_OLD.at(tensor.name, message)
            return


def _may_be_a_type(model: OnnxModel, code: int) -> bool:
    """A model that is newer than the installed onnx may have types that neither it nor we know."""
    if model.proto.ir_version > pb.IR_VERSION:
        return code > 0
    return code in _TYPE_CODES


def _inputs_and_outputs(model: OnnxModel) -> Iterator[Finding]:
    graph = model.proto.graph
    for value, info in zip(model.graph.inputs, graph.input, strict=True):
        if value.tensor:
            yield from _default_value(value.tensor, from_proto(info.type))
        elif info.type.WhichOneof("value") is None:
            yield rules.DECLARATION_INVALID.at(value.name, f"the input {value.name} has no type")
    for info in graph.output:
        if info.type.WhichOneof("value") is None:
            name = text(info.name)
            yield rules.DECLARATION_INVALID.at(name, f"the output {name} has no type", severity=Severity.WARNING)


def _default_value(tensor: Tensor, declared: ValueType) -> Iterator[Finding]:
    """An initializer that is also listed as an input must fit that entry."""
    name = tensor.name
    if declared.dtype not in (None, tensor.dtype):
        message = f"the initializer {name} is {tensor.dtype.name}, but the input of that name is {declared.label}"
        yield rules.TYPE_MISMATCH.at(name, message)
    elif declared.shape is not None and not _fits(tensor.shape, declared.shape):
        message = f"the initializer {name} is {list(tensor.shape)}, but the input of that name {declared.shape_label}"
        yield rules.SHAPE_MISMATCH.at(name, message)


def _fits(shape: Shape, declared: tuple[Dim, ...]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(size == dim for size, dim in zip(shape, declared, strict=True) if isinstance(dim, int))


def _declared_element_types(model: OnnxModel) -> Iterator[Finding]:
    graph = model.proto.graph
    untyped = [info for info in graph.value_info if not info.type.tensor_type.elem_type]
    computed = [info for info in untyped if _is_computed(model, text(info.name))]
    for info in (*graph.input, *graph.output, *computed):
        code = info.type.tensor_type.elem_type
        if info.type.HasField("tensor_type") and not _may_be_a_type(model, code):
            name = text(info.name)
            yield rules.DECLARATION_INVALID.at(name, f"{name} is declared with the element type {code}, which is none")


def _is_computed(model: OnnxModel, name: str) -> bool:
    """onnxruntime overrules the `value_info` of all others: inputs, outputs and constants."""
    value = model.graph.values.get(name)
    if value is None:
        return False
    return not any((value.is_input, value.is_output, value.tensor))
