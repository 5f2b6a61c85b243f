"""The QOperator family: operators that read and write codes, with a scale and a zero point beside each."""

from __future__ import annotations

from collections.abc import Callable

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.schemes import linear
from validator.formats.onnx.schemes.site import Family, Operator, Site

MS = "com.microsoft"


def reads(node: Node, data: int, scale: int, zero: int, axis: int | None = None) -> list[Site]:
    value = node.input(data)
    return [Site(node, value, node.input(scale), node.input(zero), linear.decode, axis, slot=data)] if value else []


def _triple(node: Node, first: int, axis: int | None = None) -> list[Site]:
    return reads(node, first, first + 1, first + 2, axis)


def _writes(node: Node, first: int) -> list[Site]:
    if node.output is None or node.input(first) is None:  # QGemm without an output scale gives floats
        return []
    return [Site(node, node.output, node.input(first), node.input(first + 1), linear.decode, writes=True)]


def _bias(node: Node, slot: int) -> list[Site]:
    value = node.input(slot)
    if value is None:
        return []
    return [Site(node, value, node.input(4), None, linear.decode, -1, slot=slot, input_scale=node.input(1))]


def _conv(axis: int) -> Callable[[Node], list[Site]]:
    return lambda node: [*_triple(node, 0), *_triple(node, 3, axis), *_bias(node, 8), *_writes(node, 6)]


def _gemm(node: Node) -> list[Site]:
    axis = 0 if node.integer("transB", 0) else 1
    return [*_triple(node, 0), *_triple(node, 3, axis), *_bias(node, 6), *_writes(node, 7)]


def _matmul(node: Node) -> list[Site]:
    return [*_triple(node, 0, -2), *_triple(node, 3, -1), *_writes(node, 6)]


def _unary(node: Node) -> list[Site]:
    return [*_triple(node, 0), *_writes(node, 3)]


def _binary(node: Node) -> list[Site]:
    return [*_triple(node, 0), *_triple(node, 3), *_writes(node, 6)]


def _where(node: Node) -> list[Site]:
    return [*_triple(node, 1), *_triple(node, 4), *_writes(node, 7)]


def _concat(node: Node) -> list[Site]:
    return [*(site for first in range(2, len(node.inputs), 3) for site in _triple(node, first)), *_writes(node, 0)]


_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
OPERATORS = {
    **{(domain, "QLinearConv"): Operator(Family.QOPERATOR, _conv(0), "Conv", (0, 3, 8)) for domain in ("", MS)},
    (MS, "QLinearConvTranspose"): Operator(Family.QOPERATOR, _conv(1), "ConvTranspose", (0, 3, 8)),
    ("", "QLinearMatMul"): Operator(Family.QOPERATOR, _matmul, "MatMul", (0, 3)),
    (MS, "QGemm"): Operator(Family.QOPERATOR, _gemm, "Gemm", (0, 3, 6)),
    **{(MS, f"QLinear{op}"): Operator(Family.QOPERATOR, _binary, op, (0, 3)) for op in ("Add", "Mul")},
    **{(MS, f"QLinear{op}"): Operator(Family.QOPERATOR, _unary, op) for op in _UNARY},
    (MS, "QLinearWhere"): Operator(Family.QOPERATOR, _where, "Where", (0, 1, 4)),
    (MS, "QLinearConcat"): Operator(Family.QOPERATOR, _concat, "Concat", None),
}
