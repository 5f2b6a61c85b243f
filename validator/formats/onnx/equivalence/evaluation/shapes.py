"""The type of a term's value, worked out before the value so that its size and cost can be bounded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from validator.formats.onnx.equivalence import terms
from validator.formats.onnx.equivalence.evaluation import attention
from validator.formats.onnx.equivalence.evaluation.call import DoesNotFit, NotEvaluated
from validator.formats.onnx.equivalence.evaluation.kernels import BROADCASTING
from validator.formats.onnx.equivalence.terms import BOOL, FLOAT, INTEGER, Form, TensorType
from validator.formats.onnx.file.native import cpp, infer_node_outputs, pb
from validator.formats.onnx.graph import geometry, traits
from validator.formats.onnx.graph.signatures import schema_of
from validator.formats.onnx.graph.value_types import TENSOR_NAMES, ValueType, from_proto, to_proto
from validator.system.limits import MAX_RANK
from validator.tensors import dtypes
from validator.tensors.lazy import Array, Shape

Types = Sequence[TensorType | None]

_CODES = {FLOAT: dtypes.FLOAT.code, INTEGER: dtypes.INT64.code, BOOL: dtypes.BOOL.code}
_SHAPING_INPUTS: Mapping[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "TopK", "OneHot", "Upsample"), (1,)),
    **dict.fromkeys(("Slice", "Resize"), (1, 2, 3, 4)),
    "Pad": (1, 3),
    "STFT": (1, 3),
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
}
# onnx defines these as functions, and infers nothing for them.
_KEEP_TYPE = frozenset({"GroupNormalization", "MeanVarianceNormalization"})
_LOGICAL = traits.COMPARISONS | {"And", "Or", "Xor"}


def shaping_inputs(form: Form) -> tuple[int, ...]:
    """Return the inputs whose values decide the shape of the result."""
    if form.op.startswith("Reduce"):
        return (1,)
    return _SHAPING_INPUTS.get(form.op, ())


def result_type(form: Form, types: Types, values: Mapping[int, Array], slot: int) -> TensorType:
    """Infer an output's type from those of the inputs and from the `values` of the shaping inputs."""
    first = types[0] if types else None
    if first is None:
        raise NotEvaluated(f"{form.op} cannot be evaluated")
    if form.domain:
        return _contrib_type(form, first, types, slot)
    if form.op in BROADCASTING:
        return _broadcast_type(form, [given for given in types if given is not None])
    if form.op in _KEEP_TYPE:
        return first
    if form.op == terms.DYNAMIC_SCALE:
        return TensorType((), FLOAT)
    if form.op == "Reshape" and 1 in values:
        return first._replace(shape=_reshaped(first.shape, values[1].reshape(-1).tolist(), form))
    if form.op in traits.RECURRENCES:  # its lengths must be int32, and no other input bears on the shape
        types = types[:3]
    if form.op == "STFT" and len(first.shape) == 2:  # onnxruntime takes a real signal without its last axis
        types = [first._replace(shape=(*first.shape, 1)), *types[1:]]
    return _inferred(form, types, values, slot)


def _contrib_type(form: Form, first: TensorType, types: Types, slot: int) -> TensorType:
    shape = first.shape
    if form.domain == "com.microsoft":
        if form.op == "MultiHeadAttention" and slot < 3:
            return TensorType(attention.sizes(form, [given and given.shape for given in types]).outputs[slot], FLOAT)
        if form.op == "MatrixTranspose" and len(shape) > 1:
            return first._replace(shape=(*shape[:-2], shape[-1], shape[-2]))
        if form.op == "RotaryEmbedding":
            return first
    raise NotEvaluated(f"the operator {form.domain}.{form.op} is not known")


def _broadcast_type(form: Form, types: Sequence[TensorType]) -> TensorType:
    if "broadcast" in form.attributes:
        raise NotEvaluated("the broadcasting of opset 6 cannot be evaluated")
    try:
        shape = np.broadcast_shapes(*(given.shape for given in types))
    except ValueError:
        shapes = " and ".join(str(list(given.shape)) for given in types)
        unshared = tuple(sorted(set(types[0].shape) ^ set(types[-1].shape)))
        raise DoesNotFit(f"the shapes {shapes} do not broadcast", unshared) from None
    if form.op in _LOGICAL:
        return TensorType(shape, BOOL)
    return TensorType(shape, types[-1 if form.op == "Where" else 0].dtype)


def _reshaped(shape: Shape, wanted: list[int], form: Form) -> Shape:
    sizes = geometry.reshaped(shape, wanted, allow_zero=bool(form.attributes.get("allowzero")))
    if min(sizes, default=0) < 0 or prod(sizes) != prod(shape):
        unshared = tuple(size for size in wanted if size not in shape)
        raise DoesNotFit(f"a tensor of the shape {list(shape)} cannot be reshaped to {wanted}", unshared)
    return sizes


def _inferred(form: Form, types: Types, values: Mapping[int, Array], slot: int) -> TensorType:
    schema = schema_of(form.op, "", form.opset)
    if schema is None:
        raise NotEvaluated(f"the operator {form.op} is not known")
    _check_divisors(form)
    node = node_proto(form, [given is not None for given in types])
    type_protos = {name: _type_proto(given) for name, given in zip(node.input, types, strict=True) if given}
    value_protos = {node.input[index]: _tensor_proto(array) for index, array in values.items()}
    try:
        inferred = infer_node_outputs(schema, node.SerializeToString(), type_protos, value_protos)
    except cpp().shape_inference.InferenceError as error:
        kind, _, complaint = str(error).partition("\n")[0].partition("] ")
        raise (DoesNotFit if "Shape" in kind else NotEvaluated)(complaint.strip(" .")[:200]) from None
    except (cpp().checker.ValidationError, RuntimeError, ValueError, IndexError):
        raise NotEvaluated(f"onnx cannot infer the result of this {form.op}") from None
    found = from_proto(pb.TypeProto.FromString(inferred.get(node.output[slot], b"")))
    shape = tuple(size for size in found.shape or () if isinstance(size, int))
    if found.dtype is None or found.dtype is dtypes.STRING or shape != found.shape:
        raise NotEvaluated(f"onnx cannot infer the result of this {form.op}")
    return TensorType(shape, evaluated_type(found.dtype))


def _check_divisors(form: Form) -> None:
    """onnx's inference divides by these, and a zero would end the process."""
    for name in (
        "strides",
        "dilations",
        "kernel_shape",
        "group",
        "blocksize",
        "num_outputs",
        "q_num_heads",
        "kv_num_heads",
    ):
        entries = np.asarray(form.attributes.get(name, 1))
        if entries.dtype.kind != "i" or not ((entries > 0) & (entries < 2**31)).all():
            raise DoesNotFit(f"its {name} must be positive")


def evaluated_type(dtype: dtypes.DType) -> np.dtype[np.generic]:
    if dtype is dtypes.BOOL:
        return BOOL
    return FLOAT if dtype.is_float else INTEGER


def _type_proto(given: TensorType) -> bytes:
    if len(given.shape) > MAX_RANK:
        raise NotEvaluated(f"a tensor of rank {len(given.shape)} cannot be evaluated")
    return to_proto(ValueType(TENSOR_NAMES[_CODES[given.dtype]], given.shape)).SerializeToString()


def _tensor_proto(array: Array) -> bytes:
    return pb.TensorProto(data_type=_CODES[array.dtype], dims=array.shape, raw_data=array.tobytes()).SerializeToString()


def node_proto(form: Form, given: Sequence[bool]) -> pb.NodeProto:
    """Write a form as a node. `given` says which inputs are not left out."""
    inputs = [f"i{index}" if is_given else "" for index, is_given in enumerate(given)]
    node = pb.NodeProto(op_type=form.op, input=inputs, output=[f"o{index}" for index in range(form.output_count)])
    for name, value in form.attributes.items():
        node.attribute.append(_attribute_proto(name, value))
    return node


def _attribute_proto(name: str, value: Any) -> pb.AttributeProto:
    kinds = pb.AttributeProto
    match value:
        case int():
            return kinds(name=name, type=kinds.INT, i=value)
        case float():
            return kinds(name=name, type=kinds.FLOAT, f=value)
        case str():
            return kinds(name=name, type=kinds.STRING, s=value.encode())
        case [] | [int(), *_]:
            return kinds(name=name, type=kinds.INTS, ints=value)
        case [float(), *_]:
            return kinds(name=name, type=kinds.FLOATS, floats=value)
        case [str(), *_]:
            return kinds(name=name, type=kinds.STRINGS, strings=[item.encode() for item in value])
    raise NotEvaluated(f"the attribute {name} cannot be evaluated")
