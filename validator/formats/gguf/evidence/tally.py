"""What was measured on a tensor's blocks. Tallies of parts add up, so parts can go to different threads."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from validator.formats.gguf.blocks.differences import Differences
from validator.formats.gguf.evidence.flaws import Flaw
from validator.tensors.lazy import Array


class Example(NamedTuple):
    """One block beside its source and, if there is one, its reference."""

    number: int
    ratio: float
    """Its L2 error, in units of the reference block's or else of what plain rounding gives."""
    source: Array
    decoded: Array
    stored: bytes
    reference: bytes | None
    reference_decoded: Array | None


def _worse(first: Example | None, second: Example | None) -> Example | None:
    return second if first is None or (second is not None and second.ratio > first.ratio) else first


@dataclass
class Tally:
    blocks: int = 0
    signal: float = 0.0
    error: float = 0.0
    decoded_power: float = 0.0
    expected: float = 0.0
    """The squared error of the reference where it is known and larger, else of plain rounding."""
    unjudged: int = 0
    """Blocks whose source is not finite."""
    flawed: Counter[int] = field(default_factory=Counter)
    """How many blocks have each combination of flaws."""
    worst: dict[Flaw, Example] = field(default_factory=dict)
    lost_columns: Counter[int] = field(default_factory=Counter)
    """How many blocks are erased or noisy at each position in a row."""
    differences: Differences = field(default_factory=Differences)
    worst_differing: Example | None = None
    rows_compared: int = 0
    witnesses: int = 0
    """The compared blocks that were not picked for looking wrong, and whose source is not all zero."""
    agreeing: int = 0
    """Those of them that reproduce the reference."""

    def add(self, other: Tally) -> None:
        self.blocks += other.blocks
        self.signal += other.signal
        self.error += other.error
        self.decoded_power += other.decoded_power
        self.expected += other.expected
        self.unjudged += other.unjudged
        self.flawed += other.flawed
        self.lost_columns += other.lost_columns
        self.differences = self.differences.plus(other.differences)
        self.worst_differing = _worse(self.worst_differing, other.worst_differing)
        self.rows_compared += other.rows_compared
        self.witnesses += other.witnesses
        self.agreeing += other.agreeing
        for flaw, example in other.worst.items():
            self.worst[flaw] = _worse(self.worst.get(flaw), example) or example

    def count(self, flaws: Flaw) -> int:
        """The blocks that have any of these."""
        return sum(count for found, count in self.flawed.items() if found & flaws)

    @property
    def sqnr_db(self) -> float | None:
        return (
            10 * math.log10(self.signal / self.error)
            if 0 < self.error < math.inf and 0 < self.signal < math.inf
            else None
        )
