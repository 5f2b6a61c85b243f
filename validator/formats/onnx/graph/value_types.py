"""The type and shape of a value, as plain hashable data."""

from __future__ import annotations

from typing import NamedTuple

from validator.formats.onnx.file.native import pb, text
from validator.system.limits import MAX_RANK
from validator.tensors import dtypes

Dim = int | str | None
"""A size, the name of a dynamic axis, or nothing."""


class ValueType(NamedTuple):
    name: str
    """As onnx's schemas spell it: `tensor(float)`, `seq(tensor(int64))`. Empty if it is not known."""
    shape: tuple[Dim, ...] | None = None

    @property
    def dtype(self) -> dtypes.DType | None:
        return _DTYPES.get(self.name)

    @property
    def label(self) -> str:
        return self.dtype.name if self.dtype else self.name or "of no type"

    @property
    def shape_label(self) -> str:
        if self.shape is None:
            return "of unknown rank"
        return f"[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"


UNKNOWN = ValueType("")
TENSOR_NAMES = {code: f"tensor({dtype.name.lower()})" for code, dtype in dtypes.BY_CODE.items()}
_DTYPES = {name: dtypes.BY_CODE[code] for code, name in TENSOR_NAMES.items()}


def type_name(proto: pb.TypeProto) -> str:
    kind = proto.WhichOneof("value")
    if kind == "tensor_type":
        return TENSOR_NAMES.get(proto.tensor_type.elem_type, "")
    if kind == "sparse_tensor_type":
        inner = TENSOR_NAMES.get(proto.sparse_tensor_type.elem_type, "")
        return inner and f"sparse_{inner}"
    if kind == "sequence_type":
        inner = type_name(proto.sequence_type.elem_type)
        return inner and f"seq({inner})"
    if kind == "optional_type":
        inner = type_name(proto.optional_type.elem_type)
        return inner and f"optional({inner})"
    if kind == "map_type":
        inner = type_name(proto.map_type.value_type)
        return inner and f"map({dtypes.by_code(proto.map_type.key_type).name.lower()},{inner})"
    return ""


def from_proto(proto: pb.TypeProto) -> ValueType:
    if not proto.tensor_type.HasField("shape") or len(proto.tensor_type.shape.dim) > MAX_RANK:
        return ValueType(type_name(proto))
    return ValueType(type_name(proto), tuple(map(_dim, proto.tensor_type.shape.dim)))


def _dim(proto: pb.TensorShapeProto.Dimension) -> Dim:
    """Some exporters write -1 for a dynamic axis, and runtimes read it so."""
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    return text(proto.dim_param) or None


def to_proto(tensor: ValueType) -> pb.TypeProto:
    """For a tensor of known type and rank. Axes lose their names."""
    assert tensor.dtype is not None and tensor.shape is not None
    proto = pb.TypeProto()
    proto.tensor_type.elem_type = tensor.dtype.code
    proto.tensor_type.shape.SetInParent()
    for size in tensor.shape:
        proto.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)
    return proto
