"""One operand, measured against its source."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.graph.walk import upstream
from validator.formats.onnx.match.layers import SCALE_SHIFT
from validator.formats.onnx.match.matching import Match
from validator.formats.onnx.match.operands import Operand, Role, ShapeMismatch
from validator.formats.onnx.schemes import float_op
from validator.tensors.dtypes import INT32
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import InMemory, Mapped, boxes, permuted, release_buffers
from validator.weights.decide import decide
from validator.weights.measure import power
from validator.weights.pair import Certainty, Channels, Label, Rounding, WeightPair
from validator.weights.verdict import IDENTICAL, State, Verdict

# Every order of a constant's axes is tried up to this rank.
MAX_TRANSPOSED_RANK = 5


@dataclass(frozen=True, slots=True, eq=False)
class Unmeasured:
    """An operand that could not be compared."""

    operand: Operand
    reason: str
    is_misshapen: bool = False
    """Its counterpart has the right number of values in another shape."""


@dataclass(frozen=True, slots=True, eq=False)
class Measured:
    operand: Operand
    verdict: Verdict
    explanation: str = ""
    """Why it differs from the source by more than rounding, such as `folded`."""
    rounding: Rounding = Rounding.UNKNOWN
    adjusted: WeightPair | None = None
    """What the verdict was reached on, if that was not the operand's own pair."""

    @property
    def pair(self) -> WeightPair:
        return self.adjusted or pair_of(self.operand, self.rounding)

    @property
    def name(self) -> str:
        return self.operand.source.stored.name

    @property
    def size(self) -> int:
        return self.operand.source.size

    @property
    def is_weight(self) -> bool:
        return self.operand.role is Role.WEIGHT

    @property
    def has_failed(self) -> bool:
        return not self.verdict.sound


Assessment = Measured | Unmeasured


def pair_of(operand: Operand, rounding: Rounding = Rounding.UNKNOWN) -> WeightPair:
    """Lay an operand out for the judge. Floats that the graph quantizes as it runs are taken as they are stored.

    Raises one of DECODE_ERRORS.
    """
    frame = operand.frame(unrounded=True)
    match = operand.match
    return WeightPair(
        operand.source.stored.name,
        frame.expected,
        operand.source.tensor.dtype,
        frame.found,
        channels=Channels(frame.inputs, frame.outputs) if operand.role is Role.WEIGHT else None,
        match=Certainty.CERTAIN if match and match.certain else Certainty.GUESSED,
        rounding=rounding,
        explanation=operand.how,
        magnitude=frame.magnitude,
        label=label_of(operand),
    )


def label_of(operand: Operand) -> Label:
    stored_name = operand.found.stored.name if operand.found else ""
    place = operand.match.source.node.label if operand.match else ""
    readers = operand.source.stored.consumers
    if place and operand.role is Role.BIAS and [node.op for node in readers] == ["Add"]:
        place = f"{readers[0].label}, after {place}"
    if operand.match and _was_fused_into_attention(operand.match):
        place = f"{place}, fused into {operand.match.target.node.label}"
    if transpose := _last_transpose(operand):
        place = f"{place}, through {transpose.label}"
    return Label(stored_name=stored_name, place=place)


def _was_fused_into_attention(match: Match) -> bool:
    return float_op(match.target.node) in traits.ATTENTIONS and match.source.node.op not in traits.ATTENTIONS


def _last_transpose(operand: Operand) -> Node | None:
    """Return the Transpose through which the quantized layer reads the tensor. The fault may be in that node."""
    if operand.match is None or operand.found is None or operand.found.view is None:
        return None
    for value in operand.match.target.node.inputs:
        route = list(upstream(value, traits.KEEP_VALUES))
        if any(node.input(0) is operand.found.stored for node in route):
            return next((node for node in route if node.op == "Transpose"), None)
    return None


def assess(operand: Operand, rounding: Rounding) -> Assessment:
    result = _assess(operand, rounding)
    if isinstance(result, Measured) and result.has_failed and _may_have_folded_elsewhere(operand):
        unfolded = _assess(operand.unfolded(), rounding)
        if isinstance(unfolded, Measured) and unfolded.verdict.sound:
            return unfolded
    return result


def _may_have_folded_elsewhere(operand: Operand) -> bool:
    """A Mul can vanish into the next operator instead. A BatchNormalization has nowhere else to go."""
    if operand.role is not Role.WEIGHT or operand.match is None or not operand.match.folded:
        return False
    return all(step.kind != SCALE_SHIFT for step in operand.match.folded)


def assess_transposed(operand: Operand) -> Measured | None:
    """Measure a constant with its axes in the order that fits, if one does: a Transpose was pushed into it."""
    source = operand.source
    found = operand.found
    if found is None or found.size != source.size:
        return None
    if not len(source.shape) <= len(found.shape) <= MAX_TRANSPOSED_RANK:
        return None
    shape = (1,) * (len(found.shape) - len(source.shape)) + source.shape
    for perm in permutations(range(len(shape))):
        if permuted(found.shape, perm) != shape:
            continue
        result = _assess(replace(operand, found=found.transposed(perm)), Rounding.UNKNOWN)
        if isinstance(result, Measured) and (result.verdict.sound or result.verdict.local):
            return replace(result, explanation=result.explanation or "reshaped")
    return None


def _assess(operand: Operand, rounding: Rounding) -> Assessment:
    source = operand.source
    found = operand.found
    if found is None:
        return Unmeasured(operand, "no counterpart was found")
    try:
        if not operand.how and _stored_alike(source, found) and source.tensor.same_bytes(found.tensor):
            return Measured(operand, IDENTICAL)
        verdict = decide(pair_of(operand, rounding))
    except ShapeMismatch as error:
        return Unmeasured(operand, str(error), is_misshapen=found.size == source.size)
    except DECODE_ERRORS as error:
        return Unmeasured(operand, f"it cannot be decoded: {error}")
    finally:
        release_buffers()
    if verdict.state is State.IDENTICAL:
        return Measured(operand, verdict, operand.how or _how_it_moved(source, found))
    return Measured(operand, verdict, operand.how, rounding)


def _stored_alike(source: Constant, found: Constant) -> bool:
    """Whether the two stored tensors reach the layer in the same layout, so that their bytes can be compared."""
    if not (source.links or found.links):
        return source.shape == found.shape
    floats = found.unrounded or found
    if floats.is_quantized or source.is_quantized or source.size != source.tensor.size:
        return False
    return source.perm is not None and (floats.shape, floats.perm) == (source.shape, source.perm)


def _how_it_moved(source: Constant, found: Constant) -> str:
    if found.tensor.shape == source.tensor.shape:
        return ""
    return "merged" if found.tensor.size > source.size else "reshaped"


def coarsened(result: Measured) -> Measured | None:
    """Measure floats that the graph rounds as it runs in the steps of that rounding, to allow for their tuning."""
    found = result.operand.found
    if found is None or found.unrounded is None:
        return None
    # A rounding error is uniform over a step, which makes its mean square a twelfth of the step's square.
    step = np.float64(math.sqrt(12 * rounding_powers(found)[1] / found.size))
    if not 0 < step < math.inf:
        return None
    pair = pair_of(result.operand)
    codes = Mapped(lambda values: values / step, pair.stored.values())
    pair = replace(pair, stored=Encoded(codes, Grid(INT32), InMemory(np.array(step), codes.shape)), fitted=True)
    return replace(result, verdict=decide(pair), adjusted=pair)


def rounding_powers(found: Constant) -> tuple[float, float]:
    """Give the powers of floats that the graph quantizes as it runs, and of the error of doing so.

    Raises one of DECODE_ERRORS.
    """
    assert found.unrounded is not None
    rounded = found.open().values()
    floats = found.unrounded.open().values()
    signal = noise = 0.0
    for box in boxes(floats.shape):
        values = floats.full(box).astype(np.float64)
        signal += power(values)
        noise += power(rounded.full(box) - values)
    return signal, noise
