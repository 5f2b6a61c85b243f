"""Approximations that tools make on purpose and document, with how far each may stray."""

from __future__ import annotations

from typing import NamedTuple

from validator.formats.onnx.equivalence.terms import Term, scalar_of
from validator.formats.onnx.graph import traits


class Allowance(NamedTuple):
    tolerance: float
    """As `closeness.distance` measures it."""
    description: str


# The two forms of Gelu differ by at most 5e-4, which is this share of a small activation.
_GELU = Allowance(5e-3, "computes Gelu with tanh where the source uses Erf, or the reverse")
# Quark's `SimulateDPU`, which its NPU presets turn on, copies the arithmetic of AMD's accelerators.
_DPU_SIGMOID = Allowance(0.5, "stands in for a Sigmoid, as on AMD's DPU")
_DPU_SLOPE = Allowance(0.02, "has its slope rounded to a multiple of 1/256, as on AMD's DPU")
_DPU_FACTOR = Allowance(0.04, "applies the rounded factor with which AMD's DPU divides")
_DPU_DIVIDING = traits.AVERAGE_POOLS | {"ReduceMean", "HardSigmoid"}


def allowance(term: Term, *, from_quark: bool) -> Allowance | None:
    """Return the approximation that a term of the quantized model may be."""
    if term.op == "Gelu":
        return _GELU
    if not from_quark:
        return None
    if term.op == "HardSigmoid":
        return _DPU_SIGMOID
    if term.op == "LeakyRelu" and float(term.form.attributes["alpha"] * 256).is_integer():
        return _DPU_SLOPE
    follows_division = any(operand.op in _DPU_DIVIDING for operand in term.operands)
    if term.op == "Mul" and follows_division and any(scalar_of(operand) for operand in term.operands):
        return _DPU_FACTOR
    return None
