"""What a kernel is given, and the ways in which an evaluation ends without a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from validator.formats.onnx.equivalence.terms import Form, Term
from validator.tensors.lazy import Array, Shape


class NotEvaluated(Exception):
    """A term has no value here, which says nothing against the model. The message says why."""

    term: Term | None = None
    """Where it began."""


class TooLargeToEvaluate(NotEvaluated):
    """It may be evaluated at a smaller size."""


class DoesNotFit(NotEvaluated):
    """A node cannot run on these inputs in any runtime."""

    def __init__(self, message: str, sizes: Shape = ()) -> None:
        super().__init__(message)
        self.sizes = sizes
        """The lengths of axes that the node has on one side and not on the other."""


@dataclass(frozen=True, slots=True)
class Call:
    form: Form
    inputs: Sequence[Array | None]
    slot: int
    shape: Shape
    """Of the result."""

    def __getitem__(self, index: int) -> Array:
        """Return an input that the operator requires."""
        array = self.optional(index)
        if array is None:
            raise NotEvaluated(f"input {index} of {self.form.op} is missing")
        return array

    def optional(self, index: int) -> Array | None:
        if index < len(self.inputs):
            return self.inputs[index]
        return None

    @property
    def arrays(self) -> list[Array]:
        return [array for array in self.inputs if array is not None]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.form.attributes.get(name, default)

    def setting(self, name: str, index: int) -> Any:
        """Return a list that older opsets give as an attribute and newer ones as an input, or None."""
        array = self.optional(index)
        if array is None:
            return self.attribute(name)
        return array.reshape(-1).tolist()


Kernel = Callable[[Call], Array]
