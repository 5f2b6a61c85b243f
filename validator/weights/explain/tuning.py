"""Some models store their weights as floats and round them as they run. AdaRound and AdaQuant tune those floats."""

from __future__ import annotations

from validator.weights.correspond import Counterpart
from validator.weights.decide import decide
from validator.weights.excuse import RESCALED
from validator.weights.verdict import State


def explain(each: Counterpart) -> bool:
    """Judge such a weight as if it were codes, if it changed throughout for no known cause. Tell if it is sound."""
    # The slack of estimated factors hides the smaller changes, which makes the others look local.
    is_local = each.verdict.local and each.explanation not in RESCALED
    if each.is_weight and not (is_local or each.verdict.diagnosis.is_known) and (pair := each.in_steps()):
        verdict = decide(pair)
        if verdict.state is not State.WRONG:
            each.hold_to(pair, verdict)
    return each.verdict.sound
