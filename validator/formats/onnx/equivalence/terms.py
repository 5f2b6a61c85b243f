"""Terms: the values of a graph as plain float operators applied to other terms."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.tensors.lazy import Lazy, Shape

# Every float type is evaluated as FLOAT, and every integer type as INTEGER.
FLOAT = np.dtype(np.float32)
INTEGER = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)

# Operators of our own. No ONNX operator has a space in its name.
LITERAL = "a constant"
INPUT = "an input"
BODY_INPUT = "an input of a body"
UNDEFINED = "an undefined value"
DYNAMIC_SCALE = "a dynamic scale"

_COMMUTATIVE = frozenset({"Add", "Mul", "And", "Or", "Xor", "Equal", "Sum", "Mean", *traits.EXTREMES})
_TAKES_WEIGHT = traits.MATRIX_PRODUCTS | traits.CONVOLUTIONS


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    """An operator with its attributes, defaults included."""

    op: str
    domain: str
    opset: int
    attributes: Mapping[str, Any]
    output_count: int
    meaning: int
    """Equal for two forms that compute the same from the same inputs, even in different opsets."""

    @property
    def is_commutative(self) -> bool:
        return self.op in _COMMUTATIVE


class TensorType(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


class Literal(NamedTuple):
    name: str
    type: TensorType
    open: Callable[[], Lazy]
    """Raises one of DECODE_ERRORS, as may reading from the result."""
    rounding: Callable[[], float] | None = None
    """Measures the relative error that the storage format has put into the values. None if they are exact."""


@dataclass(slots=True, eq=False, repr=False)
class Term:
    """One output of one operator. Terms compare by identity."""

    form: Form
    inputs: tuple[Term | None, ...]
    slot: int
    """Which output of the operator this is."""
    node: Node | None
    """The node of the file that it stands for, alone or with other terms."""
    index: int
    """Unique in a comparison, and larger than that of each input."""
    in_source: bool
    literal: Literal | None = None

    def __repr__(self) -> str:
        return f"<{self.op} {self.label} #{self.index}>"

    @property
    def op(self) -> str:
        return self.form.op

    @property
    def operands(self) -> list[Term]:
        """The inputs that are not left out."""
        return [term for term in self.inputs if term is not None]

    def input(self, index: int) -> Term | None:
        if index < len(self.inputs):
            return self.inputs[index]
        return None

    @property
    def weight(self) -> Term | None:
        """The constant matrix or kernel, if this is a layer that has one."""
        if self.form.op not in _TAKES_WEIGHT:
            return None
        for term in self.inputs[1::-1]:
            if term is not None and term.literal is not None and len(term.literal.type.shape) > 1:
                return term
        return None

    @property
    def label(self) -> str:
        if self.literal is not None:
            return self.literal.name
        if self.node is not None:
            return self.node.label
        return str(self.form.attributes.get("name", self.op))


def key_of(form: Form, inputs: tuple[Term | None, ...], slot: int) -> Hashable:
    """Return what two terms have in common if they are the same operator on the same inputs."""
    if form.op in _COMMUTATIVE:
        return (form.meaning, slot, *sorted(inputs, key=id))
    return (form.meaning, slot, *inputs)


def cone(roots: Iterable[Term], include: Callable[[Term], bool]) -> list[Term]:
    """Return the terms to `include` that the roots depend on through such terms alone, inputs first."""
    found = {root for root in roots if include(root)}
    pending = list(found)
    while pending:
        for term in pending.pop().inputs:
            if term is not None and term not in found and include(term):
                found.add(term)
                pending.append(term)
    return sorted(found, key=lambda term: term.index)


def scalar_of(term: Term | None) -> float | None:
    """Return the value of a constant of one element."""
    if term is None or term.literal is None or prod(term.literal.type.shape) != 1:
        return None
    try:
        return float(term.literal.open().array().reshape(()))
    except DECODE_ERRORS:
        return None
