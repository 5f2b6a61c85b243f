"""The ways in which a node can break its operator's definition."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

_LONGEST_COMPLAINT = 200


class Kind(Enum):
    OPERATOR = auto()
    """The opset has no such operator."""
    RUNTIME_ONLY = auto()
    """The opset has no such operator, but onnxruntime runs it."""
    FORM = auto()
    """Its inputs, outputs or attributes are not those of the operator."""
    TYPE_LACKING = auto()
    """A type needs a later opset."""
    TYPES_DIFFER = auto()
    SHAPES = auto()
    RECURSION = auto()


class Flaw(NamedTuple):
    kind: Kind
    text: str
    slots: tuple[int, ...] = ()
    """The inputs at fault."""


def first_line(error: Exception) -> str:
    """Shorten an error of onnx's to the part that names the fault."""
    line = str(error).partition("\n")[0]
    return line.removeprefix("[ShapeInferenceError] ").strip(" .")[:_LONGEST_COMPLAINT]
