"""Constants that the graph computes, and that optimizers fold.

Weight normalization, a merged adapter and a position table that is resized for the input are such.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel
from validator.formats.onnx.graph import geometry, operators, resize, traits
from validator.formats.onnx.graph.constants import MAX_LINKS, Constant, Constants
from validator.formats.onnx.schemes.site import Undecodable
from validator.tensors.dtypes import FLOAT
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, InMemory, Shape

# These are computed in memory, so larger ones are left alone.
MAX_VALUES = 2**23

# The arithmetic that exporters leave on weights, with its number of terms.
_ELEMENTWISE = {
    **dict.fromkeys(traits.ARITHMETIC, 2),
    **dict.fromkeys(("Neg", "Abs", "Exp", "Log", "Sqrt", "Tanh", "Reciprocal"), 1),
}
ONE_TERM = frozenset({*traits.SUM_REDUCTIONS, "Expand", "Tile", "Resize"})
"""Their other inputs give axes or sizes."""
OPERATORS = ONE_TERM | {*_ELEMENTWISE, "Concat", "MatMul", "Gather"}


class _Plan(NamedTuple):
    shape: Shape
    compute: Callable[..., Array]
    """Takes an array for each term."""


class FoldedConstants(Constants):
    """The constants that an optimizer would leave, had it folded every operator but those to `keep`.

    Nothing is computed until a constant is opened.
    """

    def __init__(self, model: OnnxModel, keep: Container[str] = ()) -> None:
        self._keep = keep
        self.folded_ops: set[str] = set()
        super().__init__(model)

    def _outputs(self, node: Node, data: Constant) -> Sequence[Constant | None]:
        if node.domain or node.op not in OPERATORS or not data.is_weight:
            return super()._outputs(node, data)
        if node.op in self._keep:
            return []
        folded = self._fold(node)
        if folded is not None:
            self.folded_ops.add(node.op)
        return [folded]

    def _fold(self, node: Node) -> Constant | None:
        terms = self._terms(node)
        # Counting every link of every term also bounds the work, since shared terms are computed anew.
        links = 1 + sum(term.links for term in terms)
        if not terms or links > MAX_LINKS:
            return None
        try:
            plan = self._plan(node, terms)
        except (ValueError, IndexError):  # shapes or axes that do not fit, which `integrity` reports
            return None
        if plan is None or not 0 < prod(plan.shape) <= MAX_VALUES:
            return None
        if node.op == "Expand" and prod(plan.shape) == terms[0].size:
            return terms[0].reshaped(plan.shape)
        return _computed(node, plan, terms, links)

    def _terms(self, node: Node) -> list[Constant]:
        """Return the constants that a node computes with, or none unless all can be read into memory."""
        values = node.inputs[:1] if node.op in ONE_TERM else node.inputs
        terms = []
        for term in map(self.get, values):
            if term is None or not term.tensor.readable or not 0 < term.size <= MAX_VALUES:
                return []
            terms.append(term)
        return terms

    def _plan(self, node: Node, terms: list[Constant]) -> _Plan | None:
        shapes = [term.shape for term in terms]
        if node.op in ONE_TERM:
            return self._plan_one_term(node, shapes[0])
        if len(terms) == _ELEMENTWISE.get(node.op):
            return _Plan(np.broadcast_shapes(*shapes), operators.ELEMENTWISE[node.op])
        match node.op, shapes:
            case "Concat", _:
                return _plan_concat(shapes, node.integer("axis", 0))
            case "Gather", [table, indices] if not terms[1].is_weight:
                axis = range(len(table))[node.integer("axis", 0)]
                return _Plan((*table[:axis], *indices, *table[axis + 1 :]), partial(np.take, axis=axis))
            case "MatMul", [(rows, _), (_, columns)]:
                return _Plan((rows, columns), np.matmul)
        return None

    def _plan_one_term(self, node: Node, shape: Shape) -> _Plan | None:
        if node.op == "Resize":
            return self._plan_resize(node, shape)
        stated = geometry.stated_integers(node, 1, "axes", self.integers)
        if not stated:
            return None
        if node.op == "Expand":
            expanded = np.broadcast_shapes(shape, tuple(stated))
            return _Plan(expanded, partial(np.broadcast_to, shape=expanded))
        if node.op == "Tile":
            tiled = tuple(size * max(0, count) for size, count in zip(shape, stated, strict=True))
            return _Plan(tiled, partial(np.tile, reps=stated))
        axes = tuple(range(len(shape))[axis] for axis in stated)
        reduced = _reduced(shape, axes, keep_axes=bool(node.integer("keepdims", 1)))
        return _Plan(reduced, lambda values: operators.REDUCTIONS[node.op](values, axes))

    def _plan_resize(self, node: Node, shape: Shape) -> _Plan | None:
        scales = self._shape_arithmetic.numbers(node.input(2))
        resizing = resize.plan(node, shape, scales, self.integers(node.input(3)))
        if resizing is None:
            return None
        return _Plan(resizing.shape, resizing.apply)


def _plan_concat(shapes: list[Shape], axis: int) -> _Plan | None:
    if sum(map(prod, shapes)) > MAX_VALUES:
        return None
    joined = list(shapes[0])
    joined[axis] = sum(shape[axis] for shape in shapes)
    return _Plan(tuple(joined), lambda *arrays: np.concatenate(arrays, axis))


def _reduced(shape: Shape, axes: Sequence[int], *, keep_axes: bool) -> Shape:
    if keep_axes:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _computed(node: Node, plan: _Plan, terms: list[Constant], links: int) -> Constant:
    def compute() -> Encoded:
        arrays = [_working_array(term) for term in terms]
        try:
            values = np.asarray(plan.compute(*arrays), np.float32).reshape(plan.shape)
        except (ValueError, IndexError) as error:
            raise Undecodable(f"{node.label} cannot be computed: {error}") from None
        return Encoded(InMemory(values), Grid(FLOAT))

    parts = {part.stored: part for term in terms if term.is_weight for part in term.terms}
    largest = max(parts.values(), key=lambda part: part.tensor.size)
    return Constant(largest.stored, plan.shape, compute, links=links, parts=tuple(parts.values()))


def _working_array(term: Constant) -> Array:
    if term.is_weight:
        return term.array().astype(np.float32)
    return term.array().astype(np.int64)
