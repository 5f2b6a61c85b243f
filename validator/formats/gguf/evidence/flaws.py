"""What can be wrong with a block, and what the tests for it are given."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntFlag


class Flaw(IntFlag):
    """The most serious first. Arrays of flaws are uint8, with an entry for each block."""

    ERASED = 1
    """It, or a group in it, has no scale, though its source is large enough to be stored."""
    NOISY = 2
    """Its error is far above that of plain rounding, or not finite."""
    FAR = 4
    """A code is not even one of the two that enclose its weight."""
    NOT_NEAREST = 8
    """A code is not the nearest, however the weight that the encoder read may differ from the source's."""
    OFF_REFERENCE = 16
    """It differs from the reference by more than builds do. That counts only if the other blocks reproduce it."""


# The block's values are gone.
LOST = Flaw.ERASED | Flaw.NOISY
# No encoder of llama.cpp writes this, with any importance matrix.
DEFECTS = LOST | Flaw.FAR | Flaw.NOT_NEAREST


@dataclass(frozen=True)
class Uncertainty:
    """How far a weight that the encoder read may lie from the source's: this share of it, or this much."""

    relative: float = 0.0
    absolute: float = 0.0
