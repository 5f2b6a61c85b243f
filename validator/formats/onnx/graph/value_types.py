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
    def fixed_shape(self) -> tuple[int, ...] | None:
        """The shape, if every axis has a known size."""
        if self.shape is None:
            return None
        sizes = tuple(size for size in self.shape if isinstance(size, int))
        if len(sizes) < len(self.shape):
            return None
        return sizes

    @property
    def label(self) -> str:
        if self.dtype:
            return self.dtype.name
        return self.name or "of no type"

    @property
    def shape_label(self) -> str:
        if self.shape is None:
            return "of unknown rank"
        return f"[{', '.join(map(_dim_label, self.shape))}]"


Inputs = tuple[ValueType | None, ...]
"""The types of a node's inputs, with None for one that is left out."""

UNKNOWN = ValueType("")
TENSOR_NAMES = {code: f"tensor({dtype.name.lower()})" for code, dtype in dtypes.BY_CODE.items()}
_DTYPES = {name: dtypes.BY_CODE[code] for code, name in TENSOR_NAMES.items()}


def _dim_label(dim: Dim) -> str:
    if dim is None:
        return "?"
    return str(dim)


def type_name(proto: pb.TypeProto) -> str:
    """Spell a type as onnx's schemas do. The name is empty if the type, or that of its elements, is unknown."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            return TENSOR_NAMES.get(proto.tensor_type.elem_type, "")
        case "sparse_tensor_type":
            return _around("sparse_{}", TENSOR_NAMES.get(proto.sparse_tensor_type.elem_type, ""))
        case "sequence_type":
            return _around("seq({})", type_name(proto.sequence_type.elem_type))
        case "optional_type":
            return _around("optional({})", type_name(proto.optional_type.elem_type))
        case "map_type":
            key = dtypes.by_code(proto.map_type.key_type).name.lower()
            return _around(f"map({key},{{}})", type_name(proto.map_type.value_type))
    return ""


def _around(template: str, element: str) -> str:
    if not element:
        return ""
    return template.format(element)


def from_proto(proto: pb.TypeProto) -> ValueType:
    tensor = proto.tensor_type
    if not tensor.HasField("shape") or len(tensor.shape.dim) > MAX_RANK:
        return ValueType(type_name(proto))
    return ValueType(type_name(proto), tuple(map(_dim, tensor.shape.dim)))


def _dim(proto: pb.TensorShapeProto.Dimension) -> Dim:
    if not proto.HasField("dim_value"):
        return text(proto.dim_param) or None
    if proto.dim_value < 0:  # some exporters write -1 for a dynamic axis, and runtimes read it so
        return None
    return proto.dim_value


def to_proto(tensor: ValueType) -> pb.TypeProto:
    """Convert a tensor's type, which must be known, as must its rank. Axes lose their names."""
    assert tensor.dtype is not None
    assert tensor.shape is not None
    proto = pb.TypeProto()
    proto.tensor_type.elem_type = tensor.dtype.code
    proto.tensor_type.shape.SetInParent()
    for size in tensor.shape:
        dim = proto.tensor_type.shape.dim.add()
        if isinstance(size, int):
            dim.dim_value = size
    return proto
