"""Constants that the graph computes, as weight normalization or a merged adapter does, and optimizers fold."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import numpy as np

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph.constants import MAX_CHAIN, Constant, Constants
from validator.formats.onnx.schemes.site import Undecodable
from validator.tensors.dtypes import FLOAT
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, InMemory, Shape

# These are computed in memory, so larger ones are left alone.
MAX_VALUES = 2**23

_ELEMENTWISE: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Exp": np.exp,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceL2": lambda values, axis, keepdims: np.sqrt(np.sum(values * values, axis, keepdims=keepdims)),
}
OPERATORS = frozenset({*_ELEMENTWISE, *_REDUCTIONS, "Concat", "MatMul", "Gather"})

Plan = tuple[Shape, Callable[..., Array]]


class FoldedConstants(Constants):
    def through(self, node: Node, data: Constant) -> Constant | None:
        if node.domain or node.op not in OPERATORS or not data.is_weight:
            return super().through(node, data)
        inputs = [self.get(value) for value in (node.inputs[:1] if node.op in _REDUCTIONS else node.inputs)]
        terms = [term for term in inputs if term and term.tensor.readable and 0 < term.size <= MAX_VALUES]
        # Counting every link of every term also bounds the work, since shared terms are computed anew.
        links = 1 + sum(term.links for term in terms)
        try:
            plan = self._plan(node, terms) if len(terms) == len(inputs) and links <= MAX_CHAIN else None
        except (ValueError, IndexError):  # shapes or axes that do not fit, which `integrity` reports
            return None
        if plan is None or prod(plan[0]) > MAX_VALUES:
            return None
        shape, compute = plan

        def opened() -> Encoded:
            arrays = [term.array().astype(np.float32 if term.is_weight else np.int64) for term in terms]
            try:
                return Encoded(InMemory(np.asarray(compute(*arrays), np.float32).reshape(shape)), Grid(FLOAT))
            except (ValueError, IndexError) as error:
                raise Undecodable(f"{node.label} cannot be computed: {error}") from None

        parts = {part.stored: part for term in terms if term.is_weight for part in term.parts or (term,)}
        largest = max(parts.values(), key=lambda part: part.tensor.size)
        return Constant(largest.stored, shape, opened, links=links, parts=tuple(parts.values()))

    def _plan(self, node: Node, terms: list[Constant]) -> Plan | None:
        shapes = [term.shape for term in terms]
        first = list(shapes[0])
        if node.op in _ELEMENTWISE:
            function = _ELEMENTWISE[node.op]
            return (np.broadcast_shapes(*shapes), function) if len(terms) == function.nin else None
        if node.op in _REDUCTIONS:
            stated = self.integers(node.input(1)) if node.input(1) else node.integers("axes")
            if not stated:
                return None
            axes, keep = tuple(range(len(first))[axis] for axis in stated), bool(node.integer("keepdims", 1))
            shape = tuple(1 if axis in axes else size for axis, size in enumerate(first) if keep or axis not in axes)
            return shape, lambda values: _REDUCTIONS[node.op](values, axes, keepdims=keep)
        axis = range(len(first))[node.integer("axis", 0)]
        if node.op == "Concat" and sum(term.size for term in terms) <= MAX_VALUES:
            first[axis] = sum(shape[axis] for shape in shapes)
            return tuple(first), lambda *arrays: np.concatenate(arrays, axis)
        if node.op == "Gather" and len(terms) == 2 and not terms[1].is_weight:
            return (*first[:axis], *shapes[1], *first[axis + 1 :]), lambda table, rows: table.take(rows, axis)
        if node.op == "MatMul" and [len(shape) for shape in shapes] == [2, 2]:
            return (first[0], shapes[1][1]), np.matmul
        return None
