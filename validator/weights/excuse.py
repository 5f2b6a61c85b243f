"""Why a tensor may differ from its source by more than rounding."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Grounds(Enum):
    RESCALE = auto()
    BIAS_CORRECTION = auto()
    MASK = auto()
    ROTATION = auto()
    RECIPE = auto()
    """The model says that its weights were pruned, trained or rotated."""
    TUNING = auto()
    NO_IMPORTANCE = auto()
    """An importance matrix is zero for some columns."""
    REWRITE = auto()
    """A tool may have computed other values, in a way that cannot be followed."""
    GUESS = auto()
    """The two tensors may not belong together."""


_MAY_ZERO_BLOCKS = (Grounds.RECIPE, Grounds.NO_IMPORTANCE)
_MAY_BE_LOCAL = (*_MAY_ZERO_BLOCKS, Grounds.RESCALE, Grounds.TUNING, Grounds.BIAS_CORRECTION)


class Excuse(NamedTuple):
    """A proven excuse verifies the tensor that it is given to. Any other leaves it unverified."""

    grounds: Grounds
    detail: str
    """A word for the ledger if it is proven, and else a clause that says what is not known."""
    proven: bool = False

    @property
    def may_be_local(self) -> bool:
        """It can change a few values and leave the rest exact, which otherwise proves damage."""
        return self.grounds in _MAY_BE_LOCAL

    @property
    def may_zero_blocks(self) -> bool:
        return self.grounds in _MAY_ZERO_BLOCKS


SMOOTHED = "smoothed"
EQUALIZED = "equalized"
RESCALED = (SMOOTHED, EQUALIZED)
"""The ledger's words for a tensor whose channels were given factors that another layer undoes."""
