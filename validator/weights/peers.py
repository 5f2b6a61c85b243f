"""What the other tensors of a model say about one that is not plainly sound."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Protocol

import numpy as np

from validator.tensors.lazy import boxes, release_buffers
from validator.weights import thresholds
from validator.weights.blocks import BLOCK
from validator.weights.causes import Diagnosis
from validator.weights.diagnose import OtherLayer, diagnose
from validator.weights.pair import WeightPair
from validator.weights.verdict import State, Verdict

# Tensors. Causes are looked for in this many matrices and as many vectors, each beside this many other layers.
MAX_DIAGNOSED = 32
MAX_OTHER_LAYERS = 256
# Weights. "Most weights" are counted among this many, spread evenly over the model. A run that judges a part of the
# model measures the same ones, and so comes to the same conclusion.
SAMPLED_WEIGHTS = 64


class Member(Protocol):
    """One tensor of the model."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def is_weight(self) -> bool:
        """It is the matrix or kernel of a layer."""

    @property
    def has_failed(self) -> bool:
        """It was measured already, and is not sound."""

    @property
    def pair(self) -> WeightPair: ...

    @property
    def verdict(self) -> Verdict:
        """Asking may measure the tensor."""


class Peers:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._diagnosed: Counter[bool] = Counter()

    @cached_property
    def _sample(self) -> list[Member]:
        weights = [member for member in self._members if member.is_weight]
        if len(weights) <= SAMPLED_WEIGHTS:
            return weights
        return [weights[index * len(weights) // SAMPLED_WEIGHTS] for index in range(SAMPLED_WEIGHTS)]

    @cached_property
    def mostly_wrong(self) -> bool:
        verdicts = [member.verdict for member in self._sample]
        wrong = sum(verdict.state is State.WRONG and not verdict.doubt for verdict in verdicts)
        return wrong > max(1, len(verdicts) / 2)

    @cached_property
    def blocks_are_mostly_clean(self) -> bool:
        """Most block tensors have no flaw, so the quantizer that made the file does not tune its rounding."""
        verdicts = [member.verdict for member in self._sample]
        encoded = [verdict for verdict in verdicts if verdict.evidence and verdict.state is not State.IDENTICAL]
        return sum(verdict.exact for verdict in encoded) > len(encoded) / 2

    @cached_property
    def are_rotated(self) -> bool:
        """Most weights differ because a rotation was applied to them all, which we cannot check."""
        if not self.mostly_wrong:
            return False
        return any(_is_rotated(member.pair) for member in self._sample if _is_unrelated(member.verdict))

    @cached_property
    def share_a_checkpoint(self) -> bool:
        """Some trained tensor came through bit for bit."""
        for member in sorted(self._members, key=lambda member: member.size):
            if member.size < BLOCK or member.verdict.state is not State.IDENTICAL:
                continue
            if np.ptp(member.pair.expected.flat(0, BLOCK).astype(np.float64)) > 0:
                return True
        return False

    def diagnose(self, pair: WeightPair, verdict: Verdict) -> Diagnosis:
        """Search for a tensor's cause, unless so many have failed that the search would take too long."""
        self._diagnosed[pair.is_matrix] += 1
        if self._diagnosed[pair.is_matrix] > MAX_DIAGNOSED:
            return verdict.diagnosis
        return diagnose(pair, verdict, self._other_layers(pair))

    def _other_layers(self, pair: WeightPair) -> Iterator[OtherLayer]:
        """List what the other layers of this shape should hold. Those that failed too come first."""
        size = pair.size
        alike = [member for member in self._members if member.size == size > 1 and member.name != pair.name]
        for member in islice(sorted(alike, key=lambda member: not member.has_failed), MAX_OTHER_LAYERS):
            expected = member.pair.expected
            if expected.shape == pair.stored.shape:
                yield OtherLayer(member.name, expected)
                release_buffers()


def _is_unrelated(verdict: Verdict) -> bool:
    return verdict.deviation is not None and verdict.deviation.correlation < thresholds.MIN_CORRELATION


def _is_rotated(pair: WeightPair) -> bool:
    """QuaRot multiplies weights by an orthogonal matrix, which changes every value but keeps the rows' lengths."""
    shape = pair.stored.shape
    if len(shape) != 2:
        return False
    values = pair.stored.values()
    # For the rows and for the columns: their squared lengths as decoded, and as expected.
    lengths = [np.zeros((2, size)) for size in shape]
    for box in boxes(shape):
        squares = np.square([values.full(box), pair.expected.full(box)], dtype=np.float64)
        lengths[0][:, slice(*box[0])] += squares.sum(2)
        lengths[1][:, slice(*box[1])] += squares.sum(1)
    release_buffers()
    for decoded, expected in lengths:
        keeps_each = np.std(decoded - expected) < thresholds.ROTATED_LENGTH_SPREAD * np.std(expected)
        keeps_total = abs(decoded.sum() / expected.sum() - 1) < thresholds.ROTATED_POWER_CHANGE
        if keeps_each and keeps_total:
            return True
    return False
