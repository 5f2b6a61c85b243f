"""Finds bounds that only one model has, and that no seeded value reaches.

A Clip at 100 changes nothing in a trial, and much in a model whose activations run into the thousands. So it is with a
window of 4,096 positions, and with the id of a token that a trial does not draw.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from validator.formats.onnx.equivalence.clamps import Clamps
from validator.formats.onnx.equivalence.evaluation.call import NotEvaluated
from validator.formats.onnx.equivalence.evaluation.simulation import Simulation
from validator.formats.onnx.equivalence.outcome import Gap
from validator.formats.onnx.equivalence.terms import FLOAT, INTEGER, Term, scalar_of
from validator.formats.onnx.graph import traits

# A bound beyond this is none. onnxruntime's float16 converters clamp at 1e4 or more, and exporters write int32's end.
_GUARDS = {FLOAT: 1e4, INTEGER: 2**31 - 1}
# An integer that these read moves a position, or wraps it. Whether that matters shows only at lengths beyond it.
_OFFSETTING = traits.SUMS | {"Trilu", "Mod"}
BOUNDING = traits.BOUNDING | _OFFSETTING


def untried_bounds(
    probes: Mapping[Term, Term], expected: Iterable[Term], simulation: Simulation, clamps: Clamps
) -> Iterator[Gap]:
    """Compare the bounds of the terms that were not found by their structure: each with its probe, and the source's."""
    theirs = {term: term for term in expected if term.op in BOUNDING}
    for side, others in ((probes, theirs), (theirs, probes)):
        shared = {_as_compared(term, bound) for term in others for bound in _bounds(term)}
        for term, evaluated in side.items():
            for bound in _bounds(term):
                is_open = _as_compared(term, bound) not in shared and clamps.can_pass(term, bound)
                if is_open and not _was_tried(evaluated, bound, simulation):
                    yield Gap(frozenset({term}), f"only one model has its bound of {bound:g}, which no trial reaches")


def _bounds(term: Term) -> Iterator[float]:
    if term.op == "Relu":
        yield 0.0
    for given in term.operands:
        dtype = given.literal.type.dtype if given.literal else None
        is_bound = dtype == INTEGER or term.op in traits.BOUNDING - {"Equal"}
        if is_bound and dtype in _GUARDS and (bound := scalar_of(given)) is not None and abs(bound) < _GUARDS[dtype]:
            yield bound if dtype == FLOAT else int(bound)


def _as_compared(term: Term, bound: float) -> float:
    """A float may have been rounded to float16, and an offset may be added or subtracted."""
    if isinstance(bound, float):
        return float(np.float16(bound))
    return abs(bound) if term.op in _OFFSETTING else bound


def _was_tried(term: Term, bound: float, simulation: Simulation) -> bool:
    """A term that cannot be evaluated has its gap already. Sizes, and what optimizers fold, have no other values."""
    with suppress(NotEvaluated):
        data = next((given for given in term.operands if given.literal is None), None)
        if data is None or (isinstance(bound, int) and simulation.length not in simulation.type_of(data).shape):
            return True
        if term.op in _OFFSETTING:
            return abs(bound) < simulation.length
        values = simulation.value_of(data)
        return values.size < 2 or bool(
            (values == bound).any() if term.op == "Equal" else values.min() <= bound <= values.max()
        )
    return True
