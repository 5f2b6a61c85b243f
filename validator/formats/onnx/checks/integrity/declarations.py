"""What a model must declare: its IR version, outputs, and the types of its inputs and tensors."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.file.native import pb, text
from validator.formats.onnx.graph.value_types import ValueType, from_proto
from validator.formats.onnx.graph.versions import TYPE_SINCE, stored_types
from validator.report import Finding, Severity
from validator.rules import integrity as rules
from validator.tensors import dtypes
from validator.tensors.tensor import Tensor


def check(model: OnnxModel) -> Iterator[Finding]:
    yield from _versions(model)
    graph = model.proto.graph
    if not graph.output:
        yield rules.DECLARATION_INVALID.at("graph", "the graph has no output")
    if not graph.name:
        yield rules.DECLARATION_INVALID.at("graph", "the graph has no name", severity=Severity.WARNING)
    for value, info in zip(model.graph.inputs, graph.input, strict=True):
        if value.tensor:
            yield from _default_value(value.tensor, from_proto(info.type))
        elif info.type.WhichOneof("value") is None:
            yield rules.DECLARATION_INVALID.at(value.name, f"the input {value.name} has no type")
    for info in graph.output:
        if info.type.WhichOneof("value") is None:
            name = text(info.name)
            yield rules.DECLARATION_INVALID.at(name, f"the output {name} has no type", severity=Severity.WARNING)
    # onnxruntime overrules `value_info` for inputs, outputs and constants.
    computed = [
        info
        for info in graph.value_info
        if not info.type.tensor_type.elem_type
        and (named := model.graph.values.get(text(info.name)))
        and not (named.is_input or named.is_output or named.tensor)
    ]
    for info in (*graph.input, *graph.output, *computed):
        if info.type.HasField("tensor_type") and _is_no_type(model, code := info.type.tensor_type.elem_type):
            name = text(info.name)
            yield rules.DECLARATION_INVALID.at(name, f"{name} is declared with the element type {code}, which is none")


def _is_no_type(model: OnnxModel, code: int) -> bool:
    return code <= 0 or (
        code not in dtypes.BY_CODE and code not in pb.TensorProto.DataType.values() and not _new(model)
    )


def _new(model: OnnxModel) -> bool:
    return model.proto.ir_version > pb.IR_VERSION


def _versions(model: OnnxModel) -> Iterator[Finding]:
    for domain, opset in model.opsets.items():
        if opset < 1:
            message = f"the opset of {domain or 'the default domain'} is {opset}, but must be 1 or more"
            yield rules.DECLARATION_INVALID.at(domain or "ai.onnx", message)
    version = model.proto.ir_version
    if version < 1:
        yield rules.DECLARATION_INVALID.at("ir_version", f"the IR version is {version}, but must be 1 or more")
        return
    if _new(model):
        yield rules.VERSION_UNKNOWN.at("ir_version", f"the IR version is {version}, but onnx ends at {pb.IR_VERSION}")
    for dtype, name in model.derived(stored_types).items():
        if _is_no_type(model, dtype.code):
            yield rules.DECLARATION_INVALID.at(name, f"{name} has the element type {dtype.code}, which is none")
        elif dtype in TYPE_SINCE and version < (needed := TYPE_SINCE[dtype].ir_version):
            message = f"{name} is {dtype.name}, which came with IR version {needed}, but the model has {version}"
            yield rules.IR_VERSION_TOO_OLD.at(name, message)
    if version < 4:
        for tensor in model.graph.initializers:
            if not model.graph.values[tensor.name].is_input:
                message = f"{tensor.name} is an initializer but no input, which needs IR version 4, not {version}"
                yield rules.IR_VERSION_TOO_OLD.at(tensor.name, message)
                break


def _default_value(tensor: Tensor, declared: ValueType) -> Iterator[Finding]:
    """An initializer that is also listed as an input must fit that entry."""
    name, shape = tensor.name, declared.shape
    if declared.dtype and declared.dtype != tensor.dtype:
        message = f"the initializer {name} is {tensor.dtype.name}, but the input of that name is {declared.label}"
        yield rules.TYPE_MISMATCH.at(name, message)
    elif shape is not None and (
        len(shape) != len(tensor.shape)
        or any(isinstance(dim, int) and dim != size for dim, size in zip(shape, tensor.shape, strict=True))
    ):
        message = f"the initializer {name} is {list(tensor.shape)}, but the input of that name {declared.shape_label}"
        yield rules.SHAPE_MISMATCH.at(name, message)
