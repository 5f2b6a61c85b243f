"""Approximations that tools make on purpose and document, with how far each may stray."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from validator.formats.onnx.equivalence.terms import Term, scalar_of
from validator.formats.onnx.graph import traits


class Allowance(NamedTuple):
    tolerance: float
    """As `closeness.distance` measures it."""
    description: str
    originals: frozenset[str]
    """The operators of the source that it stands in for."""

    def covers(self, original: Term) -> bool:
        if self is not _GELU:
            return original.op in self.originals
        before = [original]
        for _ in range(_GELU_DEPTH):
            before = [given for term in before if term.op in _GELU_TAIL for given in term.operands] + before
        return any(term.op in self.originals for term in before)


# The two forms of Gelu differ by at most 5e-4, which is this share of a small activation.
_GELU = Allowance(
    5e-3, "computes Gelu with tanh where the source uses Erf, or the reverse", frozenset({"Gelu", "Erf", "Tanh"})
)
# Spelt out, it ends in x * (1 + curve) * 0.5.
_GELU_TAIL = frozenset({"Add", "Mul", "Div"})
_GELU_DEPTH = 3
# Quark's `SimulateDPU`, which its NPU presets turn on, copies the arithmetic of AMD's accelerators.
_DPU_DIVIDING = traits.AVERAGE_POOLS | traits.SIGMOIDS | {"ReduceMean"}
_DPU_SIGMOID = Allowance(0.5, "stands in for a Sigmoid, as on AMD's DPU", frozenset({"Sigmoid"}))
_DPU_SIGMOID_SETTINGS = {"alpha": float(np.float32(1 / 6)), "beta": 0.5}
_DPU_SLOPE = Allowance(0.02, "has its slope rounded to a multiple of 1/256, as on AMD's DPU", frozenset({"LeakyRelu"}))
_DPU_FACTOR = Allowance(0.04, "applies the rounded factor with which AMD's DPU divides", _DPU_DIVIDING)


def allowance(term: Term, *, from_quark: bool) -> Allowance | None:
    """Return the approximation that a term of the quantized model may be."""
    if term.op == "Gelu":
        return _GELU
    if not from_quark:
        return None
    if term.op == "HardSigmoid" and term.form.attributes == _DPU_SIGMOID_SETTINGS:
        return _DPU_SIGMOID
    if term.op == "LeakyRelu" and float(term.form.attributes["alpha"] * 256).is_integer():
        return _DPU_SLOPE
    follows_division = any(operand.op in _DPU_DIVIDING for operand in term.operands)
    if term.op == "Mul" and follows_division and any(scalar_of(operand) for operand in term.operands):
        return _DPU_FACTOR
    return None
