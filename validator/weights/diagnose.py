"""Finds the cause of a wrong tensor, by undoing each likely mistake on a sample of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import FLOAT, FLOAT16
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import CHUNK, Array, InMemory, Lazy, Mapped, boxes
from validator.weights import scales, thresholds
from validator.weights.causes import Cause, Diagnosis
from validator.weights.hypotheses import usual_mistakes
from validator.weights.measure import GridComparison, power
from validator.weights.pair import Hypothesis, Rounding, Stored, WeightPair
from validator.weights.screen import screen
from validator.weights.verdict import Verdict

# onnxconverter-common clamps to 1e4 by default, and onnxruntime to float16's largest number.
CLAMPS = (1e4, FLOAT16.largest)
# Codes. A run of this many does not recur by chance, even at two bits. A tiny tensor makes do with the shorter one.
SEARCHED_RUN = 32
MIN_SEARCHED_RUN = 4

OtherLayer = tuple[str, Lazy]
"""A name, and the values that the layer should hold."""


def diagnose(pair: WeightPair, verdict: Verdict, others: Iterable[OtherLayer] = ()) -> Diagnosis:
    """Name the cause of a verdict that is not sound. `others` are the source's other weights of this shape."""
    if verdict.deviation is None and verdict.evidence is None:
        return verdict.diagnosis
    with np.errstate(all="ignore"):
        if decodes_to_zero(pair.stored):  # under any scale and in any order, so no hypothesis is worth more
            return Diagnosis(Cause.ZEROED, reproduced=True)
        sample = _Sample(pair)
        if is_clamped(sample.comparison):
            return Diagnosis(Cause.CLAMPED, reproduced=True)
        if not sample.as_stored.is_reproduced and (found := _search(sample, others)):
            return found
        if verdict.other_scales and scales.are_permuted(sample.comparison):
            return Diagnosis(Cause.SCALES_PERMUTED, reproduced=True)
    if verdict.deviation and verdict.deviation.worst and verdict.deviation.worst.all_zero:
        return Diagnosis(Cause.BLOCK_ZEROED, reproduced=True)
    return Diagnosis(Cause.LOCAL_DAMAGE) if verdict.local and not verdict.diagnosis.is_known else verdict.diagnosis


def is_clamped(comparison: GridComparison) -> bool:
    """Whether cutting values off at a float16 converter's limit accounts for all that differs."""
    stored = comparison.stored
    if not stored.is_float or stored.dtype is not FLOAT16 or comparison.pair.kept_its_type:
        return False
    for limit in CLAMPS:
        low, high = (InMemory(np.array(end, np.float32), stored.shape) for end in (-limit, limit))
        if screen(GridComparison(replace(comparison.pair, expected=Mapped(np.clip, comparison.expected, low, high)))):
            return True
    return False


def decodes_to_zero(stored: Stored) -> bool:
    return not any(chunk.any() for chunk in stored.values().chunks())


def evident_fault(pair: WeightPair) -> Diagnosis | None:
    """Find what the model shows by itself, which no excuse covers: a matrix of zeros, NaN or infinity."""
    if pair.is_matrix and decodes_to_zero(pair.stored):
        return Diagnosis(Cause.ZEROED)
    values = pair.stored.values()
    for box in boxes(values.shape):
        is_finite = np.isfinite(values.full(box))
        if not is_finite.all() and (np.isfinite(pair.expected.full(box)) & ~is_finite).any():
            return Diagnosis(Cause.NOT_FINITE)
    return None


def as_codes(stored: Stored) -> Encoded:
    """A tensor that has no codes is taken as float values, which can still be rearranged."""
    return stored.encoded() or Encoded(stored.values(), Grid(FLOAT))


class _Trial(NamedTuple):
    """How one decoding fits one set of expected values, on the sample."""

    noise: float
    is_reproduced: bool
    """Next to no code is beyond its neighbours."""
    is_near: bool
    """It is as near as tuned rounding can leave it."""


class _Sample:
    """The first box of a pair."""

    def __init__(self, pair: WeightPair) -> None:
        self.has_codes = pair.stored.encoded() is not None
        self.kept_its_type = pair.kept_its_type
        self.comparison = GridComparison(replace(pair, stored=as_codes(pair.stored)))
        self.box = next(boxes(pair.stored.shape))
        self.as_stored = self.trial(Hypothesis())

    def trial(self, hypothesis: Hypothesis) -> _Trial:
        pair = self.comparison.pair
        stored = as_codes(hypothesis.stored or pair.stored)
        expected = hypothesis.expected or pair.expected
        # Without the known ends, each trial would read the whole tensor.
        comparison = GridComparison(replace(pair, stored=stored, expected=expected), self.comparison.ends)
        cells = comparison.cells(self.box)
        far = np.count_nonzero(cells.steps > 1)
        # A scale that is far too small clips nearly every value, which leaves no code far but proves nothing.
        is_in_range = np.count_nonzero(cells.clipped) <= thresholds.MAX_CLIPPED_SHARE * cells.steps.size
        if self.has_codes and stored.grid.uniform:
            is_near = power(cells.steps) <= thresholds.TUNED_RMS_STEPS**2 * cells.steps.size
        else:
            is_near = not self.kept_its_type and _are_alike(cells.decoded, cells.expected)
        return _Trial(
            noise=power(cells.error),
            is_reproduced=bool(is_in_range and far <= thresholds.REPRODUCED_FAR_SHARE * cells.steps.size),
            is_near=bool(is_in_range and is_near),
        )

    def best_of(self, hypotheses: Iterable[Hypothesis]) -> Hypothesis | None:
        """Find the first that reproduces the codes or, if rounding may be tuned, the one that helps most."""
        is_nearest = self.has_codes and self.comparison.pair.rounding is Rounding.NEAREST
        best = None
        least_noise = thresholds.REPRODUCED_POWER * self.as_stored.noise
        for hypothesis in hypotheses:
            if any(side and side.shape != self.comparison.shape for side in (hypothesis.stored, hypothesis.expected)):
                continue
            trial = self.trial(hypothesis)
            if trial.is_reproduced:
                return hypothesis
            if trial.is_near and trial.noise < least_noise and not is_nearest:
                best = hypothesis
                least_noise = trial.noise
        return best


def _search(sample: _Sample, others: Iterable[OtherLayer]) -> Diagnosis | None:
    comparison = sample.comparison
    if found := sample.best_of(chain(comparison.pair.hypotheses(), usual_mistakes(comparison.stored))):
        return Diagnosis(found.cause, found.sentence, reproduced=True, own_hint=found.hint)
    if shift := _find_shift(comparison):
        direction = "early" if shift > 0 else "late"
        return Diagnosis(Cause.SHIFTED, f"{abs(shift):,} values {direction}", reproduced=True)
    decoded = comparison.stored.decode(sample.box)
    # A tensor that is still like its own source is like every copy of that, too.
    is_like_its_own = _are_alike(decoded, comparison.expected.full(sample.box))
    for name, expected in others:
        is_alike = not is_like_its_own and _are_alike(decoded, expected.full(sample.box))
        # The codes alone may have been exchanged, and the scales left in place.
        if is_alike or sample.trial(Hypothesis(expected=expected)).is_reproduced:
            return Diagnosis(Cause.OTHER_LAYER, name, reproduced=True)
    return None


def _are_alike(decoded: Array, expected: Array) -> bool:
    if decoded.size < thresholds.SAME_VALUES_COUNT:
        return False
    return bool(np.corrcoef(decoded.ravel(), expected.ravel())[0, 1] > thresholds.SAME_VALUES_CORRELATION)


def _find_shift(comparison: GridComparison) -> int:
    """Count by how many values the right codes are displaced, in either order of storage; 0 if they are not."""
    rank = len(comparison.shape)
    for perm in [(0, 1), (1, 0)] if rank == 2 else [tuple(range(rank))]:
        stored = comparison.stored.transposed(perm)
        pair = WeightPair(comparison.pair.name, comparison.expected.transposed(perm), FLOAT, stored)
        cells = GridComparison(pair, comparison.ends).cells(next(boxes(stored.shape, CHUNK // 2)))
        if shift := _displacement(cells.codes + cells.zero, stored.grid.nearest(cells.position + cells.zero)):
            return shift
    return 0


def _displacement(codes: Array, right_codes: Array) -> int:
    """Look for a run from the middle, or the start, of the stored codes among the right ones."""
    codes = codes.astype(np.float32).ravel()
    # Adding zero turns the -0 that rounding gives into 0, so that equal codes have equal bytes.
    haystack = (right_codes.astype(np.float32).ravel() + 0.0).tobytes()
    length = min(SEARCHED_RUN, len(codes) // 3)
    if length < MIN_SEARCHED_RUN:
        return 0
    for start in (len(codes) // 2 - length // 2, 0):
        run = codes[start : start + length]
        if run.min() == run.max():
            continue
        at, misaligned = divmod(haystack.find(run.tobytes()), run.itemsize)
        if not misaligned and at != start:  # a run that is not found counts as misaligned
            return at - start
    return 0
