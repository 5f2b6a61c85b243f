"""What the judge concludes about one tensor, before the rest of the model is taken into account."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from validator.weights.causes import UNDIAGNOSED, Diagnosis
from validator.weights.deviation import Deviation
from validator.weights.excuse import Excuse
from validator.weights.pair import BlockEvidence


class State(Enum):
    IDENTICAL = auto()
    EXACT = auto()
    """Every code is the nearest."""
    TUNED = auto()
    """Not every code is the nearest, but a quantizer that tunes its rounding would choose such codes."""
    DOUBTFUL = auto()
    """It is near its source, in a way that both a sound quantizer and a mistake can bring about."""
    WRONG = auto()
    MISSHAPEN = auto()
    UNREAD = auto()
    """In these two states no values were compared."""


_UNCHANGED = (State.IDENTICAL, State.EXACT)
_SOUND = (*_UNCHANGED, State.TUNED)
_DIFFERING = (State.DOUBTFUL, State.WRONG)


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    sqnr_db: float | None = None
    max_steps: float | None = None
    deviation: Deviation | None = None
    """Measured only if some code is not the nearest."""
    evidence: BlockEvidence | None = None
    """What a tensor that measures itself found."""
    diagnosis: Diagnosis = UNDIAGNOSED
    """The cause, as far as the measurement shows it."""
    doubt: Excuse | None = None
    """Why a tensor that is not sound may yet be right, as far as its own values tell."""
    remark: str = ""
    """Why no values were compared; or, of a sound tensor, how little of its range it uses."""
    local: bool = False
    """Most of the tensor is exact, which proves both that it is the right tensor and that the rest is damage."""
    other_scales: bool = False
    """The codes are a rounding of the source, but under other scales than the stored ones."""
    unanchored: bool = False
    """It is close to this source, but nothing in it shows that it was made from this one and no other."""

    @property
    def sound(self) -> bool:
        return self.state in _SOUND

    @property
    def differs(self) -> bool:
        """Its values were compared, and are not sound."""
        return self.state in _DIFFERING

    @property
    def exact(self) -> bool:
        """It holds the source's values, or their nearest codes."""
        return self.state in _UNCHANGED


IDENTICAL = Verdict(State.IDENTICAL)
