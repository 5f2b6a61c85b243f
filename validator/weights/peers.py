"""What the other tensors of a model say about one that is not plainly sound."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from validator.tensors.lazy import release_buffers
from validator.weights.blocks import BLOCK
from validator.weights.causes import Diagnosis
from validator.weights.correspond import Counterpart
from validator.weights.diagnose import OtherLayer, diagnose
from validator.weights.pair import WeightPair
from validator.weights.verdict import State, Verdict

# Tensors. Causes are looked for in this many matrices and as many vectors, each beside this many other layers.
MAX_DIAGNOSED = 32
MAX_OTHER_LAYERS = 256
# Weights. "Most weights" are counted among this many, spread evenly over the model. A run that judges a part of the
# model measures the same ones, and so comes to the same conclusion.
SAMPLED_WEIGHTS = 64


class Peers:
    def __init__(self, members: Sequence[Counterpart]) -> None:
        self._members = members
        self._diagnosed: Counter[bool] = Counter()
        self._shown: dict[Callable[[Counterpart], bool], bool] = {}

    @cached_property
    def sample(self) -> list[Counterpart]:
        weights = [member for member in self._members if member.is_weight]
        if len(weights) <= SAMPLED_WEIGHTS:
            return weights
        return [weights[index * len(weights) // SAMPLED_WEIGHTS] for index in range(SAMPLED_WEIGHTS)]

    @cached_property
    def mostly_wrong(self) -> bool:
        verdicts = [member.verdict for member in self.sample]
        wrong = sum(verdict.state is State.WRONG and not verdict.doubt for verdict in verdicts)
        return wrong > max(1, len(verdicts) / 2)

    @cached_property
    def blocks_are_mostly_clean(self) -> bool:
        """Most block tensors have no flaw, so the quantizer that made the file does not tune its rounding."""
        verdicts = [member.verdict for member in self.sample]
        encoded = [verdict for verdict in verdicts if verdict.evidence and verdict.state is not State.IDENTICAL]
        return sum(verdict.exact for verdict in encoded) > len(encoded) / 2

    def any_shows(self, evidence: Callable[[Counterpart], bool]) -> bool:
        """Whether some bias, or other vector, gives this evidence. It is sought once."""
        if evidence not in self._shown:
            self._shown[evidence] = any(evidence(member) for member in self._members if not member.is_matrix)
        return self._shown[evidence]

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
            if member.is_measured and not (member.verdict.sound or member.has_failed):
                continue  # it cannot be laid out
            expected = member.pair.expected
            if expected.shape == pair.stored.shape:
                yield member.name, expected
                release_buffers()
