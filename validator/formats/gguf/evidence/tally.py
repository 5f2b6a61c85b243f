"""What was measured on a tensor's blocks. The tallies of its chunks add up to that of the tensor."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from validator.formats.gguf.blocks.differences import Differences
from validator.formats.gguf.evidence.flaws import Flaw
from validator.tensors.lazy import Array


@dataclass(frozen=True)
class ReferenceBlock:
    stored: bytes
    decoded: Array


@dataclass(frozen=True)
class Example:
    """One block beside its source and, if there is one, its reference."""

    index: int
    error_ratio: float
    """Its L2 error, in units of the reference block's or else of what plain rounding gives."""
    source: Array
    decoded: Array
    stored: bytes
    reference: ReferenceBlock | None

    @property
    def furthest(self) -> int:
        """Which of its weights lies furthest from the reference's, or else from the source."""
        return int(np.abs(self.decoded - (self.reference.decoded if self.reference else self.source)).argmax())


def _worse(first: Example | None, second: Example) -> Example:
    if first is None or second.error_ratio > first.error_ratio:
        return second
    return first


@dataclass
class Tally:
    blocks: int = 0
    unjudged_blocks: int = 0
    """Those whose source is not finite. They are left out of the sums."""

    # Sums of squares
    signal: float = 0.0
    error: float = 0.0
    decoded_power: float = 0.0
    """Only for a type whose scales may be refitted."""
    sound_error: float = 0.0
    """The error of plain rounding, or of the reference where that is known and larger."""

    flawed: Counter[Flaw] = field(default_factory=Counter)
    """How many blocks have each combination of flaws."""
    worst: dict[Flaw, Example] = field(default_factory=dict)
    """For each single flaw."""
    lost_columns: Counter[int] = field(default_factory=Counter)
    """How many blocks are erased or noisy at each position in a row."""

    differences: Differences = field(default_factory=Differences)
    worst_differing: Example | None = None
    rows_compared: int = 0
    sample_blocks: int = 0
    """The blocks that were compared with the reference, but for those picked for looking wrong and for zeros."""
    reproduced_blocks: int = 0
    """Those of the sample that the reference encoder reproduces."""

    def add(self, other: Tally) -> None:
        self.blocks += other.blocks
        self.unjudged_blocks += other.unjudged_blocks
        self.signal += other.signal
        self.error += other.error
        self.decoded_power += other.decoded_power
        self.sound_error += other.sound_error
        self.flawed.update(other.flawed)
        for flaw, example in other.worst.items():
            self.worst[flaw] = _worse(self.worst.get(flaw), example)
        self.lost_columns.update(other.lost_columns)
        self.differences += other.differences
        if other.worst_differing:
            self.worst_differing = _worse(self.worst_differing, other.worst_differing)
        self.rows_compared += other.rows_compared
        self.sample_blocks += other.sample_blocks
        self.reproduced_blocks += other.reproduced_blocks

    def count(self, flaws: Flaw) -> int:
        """Count the blocks that have any of these flaws."""
        return sum(count for found, count in self.flawed.items() if found & flaws)

    @property
    def equals_reference(self) -> bool:
        return self.differences.blocks == self.blocks and not self.differences.differing_blocks

    @property
    def sqnr_db(self) -> float | None:
        if 0 < self.error < math.inf and 0 < self.signal < math.inf:
            return 10 * math.log10(self.signal / self.error)
        return None

    def worst_of(self, flaws: Flaw) -> Example | None:
        """Pick the worst block among those with the most serious of these flaws."""
        return next((self.worst[flaw] for flaw in flaws if flaw in self.worst), None)
