"""The QOperator family: operators that read and write codes, with a scale and a zero point beside each."""

from __future__ import annotations

from functools import partial

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.schemes import linear
from validator.formats.onnx.schemes.site import MICROSOFT, Family, Operator, Site

# Where a layer has the scales of its input and its weight.
_INPUT_SCALE = 1
_WEIGHT_SCALE = 4


def _input(node: Node, slot: int, axis: int | None = None) -> list[Site]:
    """The scale and the zero point follow the codes."""
    return linear.input_site(node, slot, slot + 1, slot + 2, axis)


def _output(node: Node, scale_slot: int) -> list[Site]:
    scale = node.input(scale_slot)
    if node.output is None or scale is None:  # QGemm without an output scale gives floats
        return []
    return [Site(node, node.output, scale, node.input(scale_slot + 1), linear.decode, writes=True)]


def _bias(node: Node, slot: int) -> list[Site]:
    codes = node.input(slot)
    if codes is None:
        return []
    scale = node.input(_WEIGHT_SCALE)
    return [Site(node, codes, scale, None, linear.decode, axis=-1, slot=slot, input_scale=node.input(_INPUT_SCALE))]


def _conv(node: Node, channel_axis: int) -> list[Site]:
    return [*_input(node, 0), *_input(node, 3, channel_axis), *_bias(node, 8), *_output(node, 6)]


def _gemm(node: Node) -> list[Site]:
    channel_axis = 0 if node.integer("transB", 0) else 1
    return [*_input(node, 0), *_input(node, 3, channel_axis), *_bias(node, 6), *_output(node, 7)]


def _matmul(node: Node) -> list[Site]:
    return [*_input(node, 0, axis=-2), *_input(node, 3, axis=-1), *_output(node, 6)]


def _unary(node: Node) -> list[Site]:
    return [*_input(node, 0), *_output(node, 3)]


def _binary(node: Node) -> list[Site]:
    return [*_input(node, 0), *_input(node, 3), *_output(node, 6)]


def _where(node: Node) -> list[Site]:
    return [*_input(node, 1), *_input(node, 4), *_output(node, 7)]


def _concat(node: Node) -> list[Site]:
    inputs = [site for slot in range(2, len(node.inputs), 3) for site in _input(node, slot)]
    return [*inputs, *_output(node, 0)]


_operator = partial(Operator, Family.QOPERATOR)
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
_CONV = _operator(partial(_conv, channel_axis=0), "Conv", (0, 3, 8))
OPERATORS = {
    ("", "QLinearConv"): _CONV,
    (MICROSOFT, "QLinearConv"): _CONV,
    (MICROSOFT, "QLinearConvTranspose"): _operator(partial(_conv, channel_axis=1), "ConvTranspose", (0, 3, 8)),
    ("", "QLinearMatMul"): _operator(_matmul, "MatMul", (0, 3)),
    (MICROSOFT, "QGemm"): _operator(_gemm, "Gemm", (0, 3, 6)),
    (MICROSOFT, "QLinearAdd"): _operator(_binary, "Add", (0, 3)),
    (MICROSOFT, "QLinearMul"): _operator(_binary, "Mul", (0, 3)),
    **{(MICROSOFT, f"QLinear{op}"): _operator(_unary, op) for op in _UNARY},
    (MICROSOFT, "QLinearWhere"): _operator(_where, "Where", (0, 1, 4)),
    (MICROSOFT, "QLinearConcat"): _operator(_concat, "Concat", None),
}
