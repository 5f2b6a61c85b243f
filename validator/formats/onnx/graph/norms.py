"""Finds the norms that an exporter spelt out: Sqrt(ReduceMean(x squared) + epsilon)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constant, Constants
from validator.formats.onnx.graph.walk import origin


class SpeltNorm(NamedTuple):
    root: Node
    epsilon: Constant
    square: Node | None
    """None if the mean is of something else than a Pow or a product of a value with itself."""


def spelt_norms(model: OnnxModel) -> Iterator[SpeltNorm]:
    for root in model.nodes:
        addition = _maker(root.input(0), "Add") if root.op == "Sqrt" else None
        if addition is None:
            continue
        for first, second in (addition.inputs, addition.inputs[::-1]) if len(addition.inputs) == 2 else ():
            mean = _maker(first, "ReduceMean")
            epsilon = model.derived(Constants).get(second)
            if mean and epsilon and epsilon.size == 1:
                square = _maker(mean.input(0), "Pow", "Mul")
                is_square = square and (square.op == "Pow" or square.input(0) is square.input(1))
                yield SpeltNorm(root, epsilon, square if is_square else None)


def _maker(value: Value | None, *ops: str) -> Node | None:
    node = origin(value, traits.PASS_THROUGH).producer if value else None
    return node if node and node.op in ops else None
