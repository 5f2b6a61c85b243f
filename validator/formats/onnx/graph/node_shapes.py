"""The shape of one node's first output, or what is wrong with the shapes of its inputs.

onnx's inference functions divide by attributes and index by ranks. So only those of common operators are called, on
one small node at a time, and only with values that are screened here.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.file.native import cpp, infer_node_outputs, pb
from validator.formats.onnx.graph import signatures, traits
from validator.formats.onnx.graph.flaws import Flaw, Kind, first_line
from validator.formats.onnx.graph.value_types import Dim, Inputs, from_proto, to_proto
from validator.tensors import dtypes

Dims = tuple[Dim, ...]

_KERNEL_SLOTS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}
TAKES_INTEGERS = (traits.RESHAPES - {"Flatten"}) | traits.SUM_REDUCTIONS | traits.EXTREME_REDUCTIONS
"""Operators whose second input, a short list of integers, decides the shape."""
INFERS_SHAPE = frozenset().union(
    _KERNEL_SLOTS,
    TAKES_INTEGERS,
    traits.RESHAPES | traits.TRANSPOSES | traits.CONCATS,
    traits.ARITHMETIC | traits.EXTREMES | traits.VARIADIC_SUMS | traits.CHOICES,
    traits.MAX_POOLS | traits.AVERAGE_POOLS,
    ("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "Gather"),
)
"""The operators whose inference in onnx is called. The tests feed each of them absurd attributes and shapes."""
_KEEPS_SHAPE = traits.KEEP_SHAPE | {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}

# Far below where sums and products of sizes overflow 64 bits in onnx's inference.
_LARGEST_ATTRIBUTE = 2**20
_LARGEST_SIZE = 2**40
_MAX_BLAMED_INPUTS = 4


def output_shape(
    node: Node, stub: bytes, version: int, inputs: Inputs, integers: tuple[int, ...] | None
) -> Dims | Flaw | None:
    """Work out the first output's shape; None if it is unknown. Only operators of the standard have a `stub`."""
    if node.op in _KEEPS_SHAPE:
        return _shape_at(inputs, 0)
    if node.op in ("MatMulNBits", "MatMulBnb4"):
        return _weight_only_shape(node, _shape_at(inputs, 0))
    if stub and node.op in INFERS_SHAPE and _is_safe_to_infer(node, inputs, integers):
        return _channel_flaw(node, inputs) or _infer(node, stub, version, inputs, integers)
    return None


def attribute_integers(node: Node, name: str) -> Sequence[int]:
    """Return the integers of an attribute that may hold one or a list."""
    value = node.attributes.get(name)
    if isinstance(value, int):
        return [value]
    return node.integers(name) or ()


def refers_to_caller(node: Node) -> bool:
    """Tell whether a node in a function takes an attribute from the function's caller."""
    return any(attribute.ref_attr_name for attribute in node.proto.attribute)


def _shape_at(inputs: Inputs, slot: int) -> Dims | None:
    if slot < len(inputs) and (found := inputs[slot]):
        return found.shape
    return None


def _weight_only_shape(node: Node, data: Dims | None) -> Dims | Flaw | None:
    if not data or not node.integer("transB", 1):
        return None
    *outer, channels = data
    k = node.integer("K", 0)
    n = node.integer("N", 0)
    if isinstance(channels, int) and channels != k:
        return Flaw(Kind.SHAPES, f"its last dimension must be K, which is {k}", (0,))
    if n <= 0:
        return (*outer, None)
    return (*outer, n)


def _is_safe_to_infer(node: Node, inputs: Inputs, integers: tuple[int, ...] | None) -> bool:
    shapes: list[Dims] = [integers or ()]
    for found in filter(None, inputs):
        if found.dtype is None or found.shape is None:
            return False
        shapes.append(found.shape)
    if max(map(_known_size, shapes)) > _LARGEST_SIZE:
        return False
    return _has_plain_attributes(node) and _ranks_fit(node, inputs)


def _known_size(shape: Dims) -> int:
    return abs(prod(size for size in filter(None, shape) if isinstance(size, int)))


def _has_plain_attributes(node: Node) -> bool:
    numbers = (number for name in node.attributes for number in attribute_integers(node, name))
    return all(abs(number) <= _LARGEST_ATTRIBUTE for number in numbers) and not refers_to_caller(node)


def _ranks_fit(node: Node, inputs: Inputs) -> bool:
    if node.op not in _KERNEL_SLOTS:
        return True
    data_rank, kernel_rank = (len(_shape_at(inputs, slot) or ()) for slot in (0, _KERNEL_SLOTS[node.op]))
    return data_rank == kernel_rank > 2


def _channel_flaw(node: Node, inputs: Inputs) -> Flaw | None:
    """onnx's inference does not compare a convolution's channels; its kernel does."""
    if node.op not in _KERNEL_SLOTS:
        return None
    slot = _KERNEL_SLOTS[node.op]
    match _shape_at(inputs, 0), _shape_at(inputs, slot):
        case (_, int(given), *_), (int(taken), *_) if node.op == "ConvTranspose":
            pass
        case (_, int(given), *_), (_, int(per_group), *_) if node.op != "ConvTranspose":
            taken = per_group * node.integer("group", 1)
        case _:
            return None
    if given == taken:
        return None
    return Flaw(Kind.SHAPES, f"the weight takes {taken} channels, not {given}", (0, slot))


def _infer(
    node: Node, stub: bytes, version: int, inputs: Inputs, integers: tuple[int, ...] | None
) -> Dims | Flaw | None:
    types = {f"i{slot}": to_proto(found).SerializeToString() for slot, found in enumerate(inputs) if found}
    values = {}
    if integers is not None:
        tensor = pb.TensorProto(data_type=dtypes.INT64.code, dims=[len(integers)], int64_data=integers)
        values["i1"] = tensor.SerializeToString()
    try:
        inferred = infer_node_outputs(signatures.schema_of(node.op, "", version), stub, types, values)
    except cpp().shape_inference.InferenceError as error:
        slots = tuple(slot for slot, found in enumerate(inputs) if found)
        return Flaw(Kind.SHAPES, first_line(error), slots[:_MAX_BLAMED_INPUTS])
    except (cpp().checker.ValidationError, RuntimeError, ValueError, IndexError):
        return None  # onnx cannot tell, which does not make the node wrong
    return from_proto(pb.TypeProto.FromString(inferred.get("o0", b""))).shape
