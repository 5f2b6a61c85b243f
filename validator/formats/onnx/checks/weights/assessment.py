"""One operand, measured against its source."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.match.layers import SCALE_SHIFT
from validator.formats.onnx.match.operands import Frame, Operand, Role, ShapeMismatch
from validator.tensors.dtypes import INT32
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import InMemory, Mapped, boxes
from validator.weights.decide import State, Verdict, judge
from validator.weights.measure import Comparison, energy, sqnr


@dataclass(slots=True, eq=False)
class Assessment:
    operand: Operand
    verdict: Verdict | None = None
    """None if nothing could be compared; `reason` then says why."""
    reason: str = ""
    identical: bool = False
    how: str = ""
    """What explains the difference between the two, if something does."""
    proven: bool = False
    """A wrong verdict stands even if the matching is uncertain."""
    doubt: str = ""
    """Why a wrong verdict may yet have an innocent cause."""
    step: float = 0
    """If set, floats that the graph rounds as it runs are measured in steps of this size."""
    rescaled: Comparison | None = None
    """What a wrong verdict was measured against, if that was not the source as it is."""

    @property
    def state(self) -> State | None:
        return self.verdict.state if self.verdict else None

    @property
    def sound(self) -> bool:
        return self.verdict is not None and self.verdict.sound

    def copied_for(self, operand: Operand) -> Assessment:
        return replace(self, operand=operand, verdict=self.verdict and replace(self.verdict))

    def give_up(self, reason: str) -> None:
        self.verdict, self.reason = None, reason

    def compare(self) -> tuple[Frame, Comparison]:
        """Opened anew for each use, since a frame holds on to buffers."""
        frame = self.operand.frame(unrounded=True)
        if step := self.step:
            codes = Mapped(lambda values: values / np.float64(step), frame.found.values())
            frame.found = Encoded(codes, Grid(INT32), InMemory(np.array(step), codes.shape))
        return frame, Comparison(frame.found, frame.expected, self.operand.source.tensor.dtype, frame.magnitude)

    def coarsen(self) -> bool:
        """Allow for tuning of floats that the graph rounds: measure them in the steps that this rounding takes."""
        found = self.operand.found
        if found is None or found.unrounded is None or self.step:
            return False
        # A rounding error is uniform over a step, which makes its mean square a twelfth of the step's square.
        self.step = math.sqrt(12 * _powers(found)[1] / found.size)
        if not 0 < self.step < math.inf:
            self.step = 0
            return False
        frame, comparison = self.compare()
        self.verdict = judge(comparison, frame.inputs, fitted=True)
        return True


MAX_TURNED_RANK = 5
_SAME = Verdict(State.EXACT)


def assess(operand: Operand) -> Assessment:
    result = _assess(operand)
    match = operand.match
    if result.sound or result.verdict is None or match is None or operand.role is not Role.WEIGHT or not match.folded:
        return result
    # A Mul can vanish into the next operator instead. A BatchNormalization has nowhere else to go.
    if all(step.kind != SCALE_SHIFT for step in match.folded) and (plain := _assess(operand.unfolded())).sound:
        return plain
    return result


def assess_turned(result: Assessment) -> Assessment:
    """The same constant with its axes in the order that fits, if one does: a Transpose was pushed into it."""
    source, found = result.operand.source, result.operand.found
    if found is None or found.size != source.size or not len(source.shape) <= len(found.shape) <= MAX_TURNED_RANK:
        return result
    shape = (1,) * (len(found.shape) - len(source.shape)) + source.shape
    for perm in permutations(range(len(shape))):
        if tuple(found.shape[axis] for axis in perm) == shape:
            turned = _assess(replace(result.operand, found=found.transposed(perm)))
            if turned.sound or (turned.verdict and turned.verdict.local):
                turned.how = turned.how or "reshaped"
                return turned
    return result


def _assess(operand: Operand) -> Assessment:
    result, source, found = Assessment(operand, how=operand.how), operand.source, operand.found
    if found is None:
        result.reason = "no counterpart was found"
        return result
    try:
        if not operand.how and _stored_alike(source, found) and source.tensor.same_bytes(found.tensor):
            result.verdict, result.identical = _SAME, True
        else:
            frame, comparison = result.compare()
            if not operand.how and frame.found.is_float and frame.found.grid.dtype is source.tensor.dtype:
                _unconverted(result, frame, comparison)
            else:
                result.verdict = judge(comparison, frame.inputs)
    except ShapeMismatch as error:
        result.reason, result.proven = str(error), found.size == source.size
    except DECODE_ERRORS as error:
        result.reason = f"it cannot be decoded: {error}"
    return result


def _stored_alike(source: Constant, found: Constant) -> bool:
    if not (source.links or found.links):
        return source.shape == found.shape
    floats = found.unrounded or found
    plain = floats.site is None and source.site is None and source.size == source.tensor.size
    return plain and floats.shape == source.shape and floats.perm == source.perm is not None


def _unconverted(result: Assessment, frame: Frame, comparison: Comparison) -> None:
    """A float tensor that kept its type has no excuse to differ in any bit."""
    pairs = zip(frame.found.codes.chunks(), frame.expected.chunks(), strict=True)
    if all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs):
        assert result.operand.found is not None
        moved = result.operand.found.tensor.shape != result.operand.source.tensor.shape
        result.verdict, result.identical = _SAME, True
        result.how = (
            ""
            if not moved
            else "merged"
            if result.operand.found.tensor.size > result.operand.source.size
            else "reshaped"
        )
        return
    result.verdict = judge(Comparison(frame.found, frame.expected, comparison.source_type, exact=True), frame.inputs)


def rounding_cost(found: Constant) -> float | None:
    """The SQNR of floats that the graph quantizes as it runs. Raises one of DECODE_ERRORS."""
    return sqnr(*_powers(found))


def _powers(found: Constant) -> tuple[float, float]:
    assert found.unrounded is not None
    rounded, floats = found.open().values(), found.unrounded.open().values()
    signal = noise = 0.0
    for box in boxes(floats.shape):
        values = floats.full(box).astype(np.float64)
        signal, noise = signal + energy(values), noise + energy(rounded.full(box) - values)
    return signal, noise
