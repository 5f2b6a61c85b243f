"""Evaluates a part that is too large on a corner of its tensors, where its operators mean the same at any size."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from validator.formats.onnx.equivalence.evaluation.call import NotEvaluated
from validator.formats.onnx.equivalence.evaluation.simulation import Simulation
from validator.formats.onnx.equivalence.terms import FLOAT, TensorType, Term, cone
from validator.formats.onnx.graph import operators, traits
from validator.tensors.lazy import Array, Shape

# ReduceSum is not among them, since a constant beside it may be the number of its terms.
_ANY_SIZE = frozenset(
    {
        *operators.ELEMENTWISE,
        *traits.KEEP_SHAPE | traits.CHOICES | traits.TRANSPOSES | traits.CONVOLUTIONS | traits.EXTREME_REDUCTIONS,
        *("MatMul", "ArgMax", "ArgMin", "ReduceMean", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
    }
)
# Elements in the largest tensor. A side of an image keeps some tens of pixels, more than any window spans.
_ELEMENTS = 2**18
# How many terms that both models share are computed, so that their values have the sign and bounds of real ones.
_SHARED_TERMS = 16


def small_values(full: Simulation, found: Term, expected: Term) -> tuple[Array, Array]:
    """Return the values of two terms of one shape, with every long axis cut short. Raises NotEvaluated."""
    own = cone([found, expected], lambda term: bool(term.inputs) and term not in full.matched)
    if not all(map(_takes_any_size, own)):
        raise NotEvaluated("it depends on the size of its tensors")
    computed = {*own, *_shared_before([found, expected, *own], full)}
    read = (found, expected, *(given for term in computed for given in term.operands))
    starts = {term: full.type_of(term) for term in read if term not in computed}
    longest = _longest_axis([full.type_of(term).shape for term in (*computed, *starts)])
    corners = {}
    for term, (shape, dtype) in starts.items():
        corners[term] = TensorType(_cut(shape, longest), dtype)
        # A constant that only the quantized model has may differ past the corner.
        if corners[term].shape != shape and (dtype != FLOAT or not term.in_source):
            raise NotEvaluated(f"{term.label} cannot be cut")
    small = full.from_corners(corners)
    values = small.value_of(found), small.value_of(expected)
    if values[0].shape != values[1].shape:
        raise NotEvaluated("it depends on the size of its tensors")
    return values


def _takes_any_size(term: Term) -> bool:
    return term.op in _ANY_SIZE and not term.form.domain


def _shared_before(terms: list[Term], full: Simulation) -> list[Term]:
    pending = list(dict.fromkeys(given for term in terms for given in (term, *term.operands)))
    shared: list[Term] = []
    for term in pending:
        is_light = term.weight is None and _takes_any_size(term)
        if is_light and term in full.matched and term not in shared and len(shared) < _SHARED_TERMS:
            shared.append(term)
            pending += term.operands
    return shared


def _longest_axis(shapes: Sequence[Shape]) -> int:
    longest = _ELEMENTS
    while any(prod(_cut(shape, longest)) > _ELEMENTS for shape in shapes):
        longest //= 2
    return longest


def _cut(shape: Shape, longest: int) -> Shape:
    return tuple(min(length, longest) for length in shape)
