"""Writes layers and fused operators as plain ones.

onnxruntime's are defined in https://github.com/microsoft/onnxruntime/blob/main/docs/ContribOperators.md.
An expansion returns None for a node that it cannot express, which then stays one operator of unknown meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from validator.formats.onnx.equivalence.terms import Term
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constant
from validator.tensors.tensor import Tensor

MICROSOFT = "com.microsoft"
Operand = Term | Constant | None
Outputs = Sequence[Operand] | None

# For each activation that FusedConv or FusedGemm can hold, the attributes that its parameters are.
_ACTIVATIONS: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_ATTENTION_SETTINGS = ("num_heads", "unidirectional", "scale", "mask_filter_value")


class Writer(Protocol):
    """Adds the terms of one node to a view."""

    node: Node
    attributes: Mapping[str, Any]

    def input(self, index: int) -> Operand: ...

    def term(self, op: str, *inputs: Operand, **attributes: Any) -> Term:
        """Apply a standard operator."""

    def as_written(self, op: str, *inputs: Operand) -> Term:
        """Apply a standard operator with those of the node's attributes that it has."""

    def contrib(self, op: str, inputs: Sequence[Operand], attributes: Mapping[str, Any], count: int) -> list[Term]:
        """Apply one of onnxruntime's operators, and return `count` outputs."""

    def constant(self, value: Any) -> Term: ...

    def matched_weight(self, part: int = 0) -> Term | None:
        """Return the source's weight for this layer, if the `weights` step answers for it."""

    def is_bare(self, part: int = 0) -> bool:
        """Tell whether the `weights` step answers for this layer's bias and gain, which are then left out."""


def _number(writer: Writer, name: str, default: float) -> float:
    value = writer.attributes.get(name)
    if isinstance(value, float):
        return value
    return default


def _plus(writer: Writer, data: Operand, addend: Operand) -> Operand:
    if addend is None:
        return data
    return writer.term("Add", data, addend)


def _times(writer: Writer, data: Operand, factor: float) -> Operand:
    if factor == 1 or data is None:
        return data
    return writer.term("Mul", data, writer.constant(factor))


def _rank(operand: Operand) -> int | None:
    if isinstance(operand, Constant):
        return len(operand.shape)
    if operand is not None and operand.literal is not None:
        return len(operand.literal.type.shape)
    return None


def _matrix(writer: Writer, slot: int, flag: str) -> Operand:
    """Return an operand of a matrix product, transposed if the node's flag says so."""
    operand = writer.input(slot)
    other = writer.input(1 - slot)
    is_weight = not isinstance(other, Constant) and (slot == 1 or isinstance(operand, Constant))
    if is_weight and (weight := writer.matched_weight()) is not None:
        return weight
    if not writer.attributes.get(flag) or writer.node.op == "MatMulBnb4":
        return operand
    if isinstance(operand, Constant) and len(operand.shape) == 2:
        return operand.transposed((1, 0))
    return writer.contrib("MatrixTranspose", [operand], {}, 1)[0]


def _matrix_product(writer: Writer) -> Outputs:
    if writer.attributes.get("transBatchA") or writer.attributes.get("transBatchB"):
        return None
    result: Operand = writer.term("MatMul", _matrix(writer, 0, "transA"), _matrix(writer, 1, "transB"))
    if not writer.attributes and writer.input(2) is None:
        return [result]
    if not writer.is_bare():
        alpha = _number(writer, "alpha", 1.0)
        # QGemm adds its bias to the integer sums, before alpha is applied.
        beta = alpha if writer.node.op == "QGemm" else _number(writer, "beta", 1.0)
        result = _plus(writer, _times(writer, result, alpha), _times(writer, writer.input(2), beta))
    parameters = [writer.attributes.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")]
    return _activated(writer, result, [parameter for parameter in parameters if parameter is not None])


def _activated(writer: Writer, data: Operand, parameters: Any) -> Outputs:
    activation = writer.attributes.get("activation")
    if activation is None:
        return [data]
    if not isinstance(activation, str) or not isinstance(parameters, list):
        return None
    if activation == "Clip":
        return [writer.term("Clip", data, *map(writer.constant, parameters[:2]))]
    if activation not in _ACTIVATIONS:
        return None
    return [writer.term(activation, data, **dict(zip(_ACTIVATIONS[activation], parameters, strict=False)))]


def _channels_first(writer: Writer, data: Operand, rank: int) -> Operand:
    if not writer.attributes.get("channels_last"):
        return data
    return writer.term("Transpose", data, perm=[0, rank - 1, *range(1, rank - 1)])


def _channels_back(writer: Writer, data: Operand, rank: int) -> Operand:
    if not writer.attributes.get("channels_last"):
        return data
    return writer.term("Transpose", data, perm=[0, *range(2, rank), 1])


def _convolution(op: str) -> Callable[[Writer], Outputs]:
    def expand(writer: Writer) -> Outputs:
        weight = writer.matched_weight() or writer.input(1)
        rank = _rank(weight)
        if rank is None:
            return None
        result: Operand = writer.as_written(op, _channels_first(writer, writer.input(0), rank), weight)
        if not writer.is_bare():
            result = _plus(writer, result, _per_channel(writer, writer.input(2), rank))
        result = _plus(writer, _channels_back(writer, result, rank), writer.input(3))
        return _activated(writer, result, writer.attributes.get("activation_params", []))

    return expand


def _per_channel(writer: Writer, bias: Operand, rank: int) -> Operand:
    spatial = (1,) * (rank - 2)
    if bias is None:
        return None
    if isinstance(bias, Constant):
        return bias.reshaped((1, bias.size, *spatial))
    return writer.term("Reshape", bias, writer.constant([1, -1, *spatial]))


def _channels_last_pool(op: str) -> Callable[[Writer], Outputs]:
    def expand(writer: Writer) -> Outputs:
        if not writer.attributes.get("channels_last"):
            return None
        kernel = writer.attributes.get("kernel_shape")
        rank = 2 + len(kernel) if isinstance(kernel, list) else 4
        pooled = writer.as_written(op, _channels_first(writer, writer.input(0), rank))
        return [_channels_back(writer, pooled, rank)]

    return expand


def _gelu(approximate: str) -> Callable[[Writer], Outputs]:
    return lambda writer: [
        writer.term("Gelu", _plus(writer, writer.input(0), writer.input(1)), approximate=approximate)
    ]


def _quick_gelu(writer: Writer) -> Outputs:
    gate = writer.term("Sigmoid", _times(writer, writer.input(0), _number(writer, "alpha", 1.702)))
    return [writer.term("Mul", writer.input(0), gate)]


def _bias_add(writer: Writer) -> Outputs:
    return [_plus(writer, _plus(writer, writer.input(0), writer.input(1)), writer.input(2))]


def _rms_normalization(writer: Writer) -> Outputs:
    axis = writer.attributes.get("axis", -1)
    epsilon = _number(writer, "epsilon", 1e-5)
    return [writer.term("RMSNormalization", writer.input(0), writer.input(1), axis=axis, epsilon=epsilon)]


def _skip_normalization(op: str, bias_slot: int) -> Callable[[Writer], Outputs]:
    def expand(writer: Writer) -> Outputs:
        total = _plus(writer, _plus(writer, writer.input(0), writer.input(bias_slot)), writer.input(1))
        parameters = [writer.input(slot) for slot in range(2, bias_slot)]
        epsilon = _number(writer, "epsilon", traits.CONTRIB_EPSILON)
        return [writer.term(op, total, *parameters, epsilon=epsilon), None, None, total]

    return expand


def _embed_normalization(writer: Writer) -> Outputs:
    ids, segment_ids, words, positions, segments, gain, shift, mask, position_ids = map(writer.input, range(9))
    if position_ids is None:
        length = writer.term("Gather", writer.term("Shape", ids), writer.constant(1))
        position_ids = writer.term("Range", writer.constant(0), length, writer.constant(1))
    total: Operand = writer.term("Gather", words, ids)
    if segments is not None:
        total = writer.term("Add", total, writer.term("Gather", segments, segment_ids))
    total = writer.term("Add", total, writer.term("Gather", positions, position_ids))
    epsilon = _number(writer, "epsilon", traits.CONTRIB_EPSILON)
    lengths = None
    if mask is not None:
        lengths = writer.term("ReduceSum", mask, writer.constant([1]), keepdims=0)
    return [writer.term("LayerNormalization", total, gain, shift, epsilon=epsilon), lengths, total]


def _attention(writer: Writer) -> Outputs:
    """Write Attention as its three projections and a MultiHeadAttention."""
    if writer.attributes.get("do_rotary") or writer.attributes.get("past_present_share_buffer"):
        return None
    projections = _projections(writer)
    if projections is None:
        return None
    mask, past, score_bias = map(writer.input, (3, 4, 5))
    cached = [writer.term("Gather", past, writer.constant(index)) for index in (0, 1) if past is not None]
    settings = {name: writer.attributes[name] for name in _ATTENTION_SETTINGS if name in writer.attributes}
    result, *present = writer.contrib(
        "MultiHeadAttention", [*projections, None, mask, score_bias, *cached], settings, 3
    )
    stacked = [writer.term("Unsqueeze", part, writer.constant([0])) for part in present]
    return [result, writer.term("Concat", *stacked, axis=0)]


def _projections(writer: Writer) -> list[Operand] | None:
    weight = writer.input(1)
    bias = writer.input(2)
    if not isinstance(weight, Constant) or len(weight.shape) != 2 or isinstance(bias, Term):
        return None
    rows, columns = weight.shape
    sizes = writer.node.integers("qkv_hidden_sizes") or [columns // 3] * 3
    if len(sizes) != 3 or min(sizes) <= 0 or sum(sizes) != columns or (bias and bias.shape != (columns,)):
        return None
    projections: list[Operand] = []
    for part, (stop, size) in enumerate(zip(accumulate(sizes), sizes, strict=True)):
        span = (stop - size, stop)
        product = writer.term(
            "MatMul", writer.input(0), writer.matched_weight(part) or weight.window(((0, rows), span))
        )
        if bias is None or writer.is_bare(part):
            projections.append(product)
        else:
            projections.append(writer.term("Add", product, bias.window((span,))))
    return projections


def _constant_of_shape(writer: Writer) -> Outputs:
    fill = writer.attributes.get("value")
    if fill is None:
        return [writer.term("Expand", writer.constant(0.0), writer.input(0))]
    if not isinstance(fill, Tensor) or fill.size != 1:
        return None
    return [writer.term("Expand", writer.constant(fill.reshaped(())), writer.input(0))]


def _clip(writer: Writer) -> Outputs:
    """Before opset 11 the bounds were attributes."""
    if not writer.attributes:
        return None
    bounds = (_number(writer, "min", -np.inf), _number(writer, "max", np.inf))
    return [writer.term("Clip", writer.input(0), *map(writer.constant, bounds))]


def _gather(writer: Writer) -> Outputs:
    if "gather_axis" not in writer.attributes:
        return None
    return [writer.term("Gather", writer.input(0), writer.input(1), axis=writer.attributes["gather_axis"])]


EXPANSIONS: Mapping[tuple[str, str], Callable[[Writer], Outputs]] = {
    ("", "MatMul"): _matrix_product,
    ("", "Gemm"): _matrix_product,
    ("", "Conv"): _convolution("Conv"),
    ("", "ConvTranspose"): _convolution("ConvTranspose"),
    ("", "AveragePool"): _channels_last_pool("AveragePool"),
    ("", "GlobalAveragePool"): _channels_last_pool("GlobalAveragePool"),
    ("", "SimplifiedLayerNormalization"): _rms_normalization,
    ("", "ConstantOfShape"): _constant_of_shape,
    ("", "Clip"): _clip,
    ("", "Gather"): _gather,
    (MICROSOFT, "FusedMatMul"): _matrix_product,
    (MICROSOFT, "TransposeMatMul"): _matrix_product,
    (MICROSOFT, "FusedGemm"): _matrix_product,
    (MICROSOFT, "FusedConv"): _convolution("Conv"),
    (MICROSOFT, "Gelu"): _gelu("none"),
    (MICROSOFT, "BiasGelu"): _gelu("none"),
    (MICROSOFT, "FastGelu"): _gelu("tanh"),
    (MICROSOFT, "QuickGelu"): _quick_gelu,
    (MICROSOFT, "BiasAdd"): _bias_add,
    (MICROSOFT, "SkipLayerNormalization"): _skip_normalization("LayerNormalization", bias_slot=4),
    (MICROSOFT, "SkipSimplifiedLayerNormalization"): _skip_normalization("RMSNormalization", bias_slot=3),
    (MICROSOFT, "EmbedLayerNormalization"): _embed_normalization,
    (MICROSOFT, "Attention"): _attention,
}
"""By the domain and name of the float operator."""
