"""Evaluates the small computations by which exporters spell a shape, as far as they do not depend on the input.

A result is a flat float64 vector, with NaN for each size that is known only as the model runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import geometry, operators, traits
from validator.formats.onnx.graph.inference import Inference
from validator.system.limits import MAX_RANK
from validator.tensors import dtypes
from validator.tensors.lazy import Array, Shape
from validator.tensors.tensor import Tensor

# Nodes. Each costs a few Python frames, and real computations of a shape are about twenty deep.
_MAX_DEPTH = 64

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: operators.ELEMENTWISE[op] for op in (*traits.ARITHMETIC, "Sqrt", "Floor", "Ceil")},
    # These two keep an unknown size unknown.
    "Equal": lambda first, second: 1 - np.abs(np.sign(first - second)),
    "Where": lambda condition, first, second: np.select([condition == 1, condition == 0], [first, second], np.nan),
}


class _Unknown(Exception):
    """Not even the length of the result can be told."""


class ShapeArithmetic:
    """`constant_shape` gives the shape of a value that the caller knows to be constant."""

    def __init__(self, model: OnnxModel, constant_shape: Callable[[Value], Shape | None]) -> None:
        self._model = model
        self._constant_shape = constant_shape
        self._results: dict[tuple[Value, Callable[[Value], Array]], Array | None] = {}
        self._depth = 0

    def numbers(self, value: Value | None) -> Array | None:
        """Return the numbers in a value, or None if it is not such a computation."""
        try:
            with np.errstate(all="ignore"):
                return self._numbers(value)
        except _Unknown:
            return None

    def _numbers(self, value: Value | None) -> Array:
        return self._remembered(value, self._evaluate)

    def _shape(self, value: Value | None) -> Array:
        return self._remembered(value, self._infer_shape)

    def _remembered(self, value: Value | None, work_out: Callable[[Value], Array]) -> Array:
        if value is None or self._depth >= _MAX_DEPTH:
            raise _Unknown
        key = (value, work_out)
        if key not in self._results:
            self._results[key] = None  # which also ends a cycle
            self._depth += 1
            try:
                self._results[key] = work_out(value)
            except (ValueError, IndexError, TypeError):  # a node that is invalid, which `integrity` reports
                raise _Unknown from None
            finally:
                self._depth -= 1
        result = self._results[key]
        if result is None or len(result) > MAX_RANK:
            raise _Unknown
        return result

    def _integers(self, value: Value | None) -> list[int]:
        numbers = self._numbers(value)
        if not np.isfinite(numbers).all():
            raise _Unknown
        return [int(number) for number in numbers]

    def _evaluate(self, value: Value) -> Array:
        if value.tensor is not None:
            return _stored_numbers(value)
        node = value.producer
        if node is None or node.domain:
            raise _Unknown
        if node.op in _ELEMENTWISE:
            return self._as_typed(value, _ELEMENTWISE[node.op](*map(self._numbers, node.inputs)))
        if node.op in traits.PASS_THROUGH or self._makes_vector(node):
            return self._as_typed(value, self._numbers(node.input(0)))
        if node.op == "Shape":
            return self._shape(node.input(0))[node.integer("start", 0) : node.integer("end", MAX_RANK)]
        if node.op == "ConstantOfShape":
            return self._filled(node)
        return self._select(node)

    def _makes_vector(self, node: Node) -> bool:
        """Tell whether a change of shape gives a vector or a scalar. The numbers of a matrix are not followed."""
        if node.op == "Reshape":
            return len(self._numbers(node.input(1))) <= 1
        if node.op == "Unsqueeze":
            return len(self._numbers(node.input(0))) == 1
        return node.op == "Squeeze"

    def _select(self, node: Node) -> Array:
        """Evaluate the operators that join or cut vectors."""
        if node.op == "Concat":
            return np.concatenate([self._numbers(value) for value in node.inputs])
        vector = self._numbers(node.input(0))
        if node.op == "Gather":
            return vector[[range(len(vector))[index] for index in self._integers(node.input(1))]]
        if node.op == "Slice" and (box := geometry.slice_box(node, vector.shape, self._integers)):
            return vector[slice(*box[0])]
        raise _Unknown

    def _filled(self, node: Node) -> Array:
        match self._integers(node.input(0)), node.attributes.get("value"):
            case [length], Tensor(size=1, readable=True) as fill if length <= MAX_RANK:
                return np.full(length, fill.array().real.item(), np.float64)
        raise _Unknown

    def _as_typed(self, value: Value, numbers: Array) -> Array:
        """Round as the value's type does: integers towards zero."""
        dtype = self._model.derived(Inference).type_of(value).dtype
        if dtype is None:
            raise _Unknown
        if dtype.is_integer:
            return np.trunc(numbers)
        if dtype is dtypes.FLOAT:
            return numbers.astype(np.float32).astype(np.float64)
        return numbers

    def _infer_shape(self, value: Value) -> Array:
        """Go on where `Inference` stops: behind a Reshape whose shape is computed."""
        shape = self._constant_shape(value)
        if shape is not None:
            return np.array(shape, np.float64)
        dims = self._model.derived(Inference).type_of(value).shape
        if dims is not None:
            return np.array([size if isinstance(size, int) else np.nan for size in dims], np.float64)
        if value.producer is None:
            raise _Unknown
        return self._output_shape(value.producer)

    def _output_shape(self, node: Node) -> Array:
        if node.op in traits.KEEP_SHAPE:
            return self._shape(node.input(0))
        if node.op == "Reshape":
            stated = self._numbers(node.input(1))
            if len(stated) == 1:  # a shape that is flattened, as before an Expand
                return np.array([len(self._numbers(node.input(0)))], np.float64)
            return np.where(stated > 0, stated, np.nan)
        if node.op == "Transpose":
            shape = self._shape(node.input(0))
            return shape[node.integers("perm") or range(len(shape))[::-1]]
        if node.op == "Concat":
            return self._concat_shape(node)
        raise _Unknown

    def _concat_shape(self, node: Node) -> Array:
        """The inputs agree on every other axis, so any one of them tells those."""
        for value in node.inputs:
            try:
                shape = self._shape(value).copy()
            except _Unknown:
                continue
            shape[node.integer("axis", 0)] = np.nan
            return shape
        raise _Unknown


def _stored_numbers(value: Value) -> Array:
    tensor = value.tensor
    assert tensor is not None
    is_short_vector = len(tensor.shape) <= 1 and tensor.size <= MAX_RANK
    if not (is_short_vector and tensor.readable) or tensor.dtype.kind == "other":
        raise _Unknown
    return tensor.array().astype(np.float64).reshape(-1)
