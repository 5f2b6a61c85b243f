"""The inputs that an ONNX model takes."""

from __future__ import annotations

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.file.native import pb, text
from validator.runners.samples import Input
from validator.tensors import dtypes


def required_inputs(model: OnnxModel) -> list[Input]:
    """Return the inputs that have no initializer to fall back on, and are not optional."""
    inputs = []
    for value, info in zip(model.graph.inputs, model.proto.graph.input, strict=True):
        has_default = value.tensor is not None or value.is_sparse
        if has_default or info.type.HasField("optional_type"):
            continue
        stated = info.type.tensor_type
        shape = tuple(map(_dim, stated.shape.dim)) if stated.HasField("shape") else None
        inputs.append(Input(value.name, dtypes.by_code(stated.elem_type), shape))
    return inputs


def _dim(dim: pb.TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return text(dim.dim_param)
