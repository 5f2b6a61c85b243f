"""Finds bounds that only one model has, and that no seeded value reaches.

A Clip at 100 changes nothing in a trial, and much in a model whose activations run into the thousands.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from validator.formats.onnx.equivalence.clamps import Clamps
from validator.formats.onnx.equivalence.evaluation.call import NotEvaluated
from validator.formats.onnx.equivalence.evaluation.simulation import Simulation
from validator.formats.onnx.equivalence.outcome import Gap
from validator.formats.onnx.equivalence.terms import FLOAT, Term, scalar_of
from validator.formats.onnx.graph import traits

# onnxruntime's float16 converters clamp at this or more, and no float16 model has room for values far beyond it.
_GUARD = 1e4
BOUNDING = traits.BOUNDING - {"Equal"}


def untried_bounds(
    probes: Mapping[Term, Term], expected: Iterable[Term], simulation: Simulation, clamps: Clamps
) -> Iterator[Gap]:
    """Compare the bounds of the terms that were not found by their structure: each with its probe, and the source's."""
    theirs = {term: term for term in expected if term.op in BOUNDING}
    for side, others in ((probes, theirs), (theirs, probes)):
        shared = {np.float16(bound) for term in others for bound in _bounds(term)}
        for term, evaluated in side.items():
            for bound in _bounds(term):
                is_open = np.float16(bound) not in shared and clamps.can_pass(term, bound)
                if is_open and not _was_tried(evaluated, bound, simulation):
                    yield Gap(frozenset({term}), f"only one model has its bound of {bound:g}, which no trial reaches")


def _bounds(term: Term) -> list[float]:
    scalars = (scalar_of(given) for given in term.operands if given.literal and given.literal.type.dtype == FLOAT)
    return [0.0] if term.op == "Relu" else [bound for bound in scalars if bound is not None and abs(bound) < _GUARD]


def _was_tried(term: Term, bound: float, simulation: Simulation) -> bool:
    """A term that cannot be evaluated has its gap already, and one of constants or sizes has no other values."""
    with suppress(NotEvaluated):
        for given in term.operands:
            if given.literal is None and (values := simulation.value_of(given)).size > 1:
                return bool(values.min() <= bound <= values.max())
    return True
