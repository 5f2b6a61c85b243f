"""How much error is nothing, and how much more than another error is more. All errors are sums of squares."""

from __future__ import annotations

import math

from validator.formats.onnx.runtime.metrics import Gap

# One bit of precision. Two sound runs that round differently have errors of the same expected power.
ONE_BIT = 4
# Half the output's own power, 3 dB: from here on the output is as much noise as signal.
RUINED = 0.5
# On made-up inputs a sound model can be off by a bit or two more than on real ones, but not by 20 dB.
GROSS = 100


def negligible(gap: Gap) -> float:
    """What rounding the output itself to eight bits would cost, step² / 12 a value.

    Every 8-bit format loses this much in its last layer alone, and float16 arithmetic, with three more bits, stays
    under it. Labels have no step: one near tie may fall the other way, and one more for every 255 of them.
    """
    if gap.discrete:
        return 1 + gap.count / 255
    return gap.count * ((gap.high - gap.low) / 255) ** 2 / 12


def chance(gap: Gap) -> float:
    """The factor by which one of two equal noises exceeds the other once in a thousand times, over so few values.

    It follows the tail of the F distribution: a million for one value, 4 for ten, and next to 1 for hundreds.
    """
    return math.pow(1000, 2 / max(1, gap.count))


def clearly_worse(gap: Gap, better: Gap) -> bool:
    """By a bit or more, and beyond chance. Both are measured against the same reference."""
    return gap.not_finite > better.not_finite or gap.error > ONE_BIT * (chance(gap) * better.error + negligible(gap))


def is_ruined(gap: Gap) -> bool:
    return gap.error > RUINED * gap.signal and gap.error > negligible(gap)


def is_gross(gap: Gap, allowed: float) -> bool:
    return gap.not_finite > 0 or gap.error > GROSS * allowed or (is_ruined(gap) and gap.error > ONE_BIT * allowed)


def in_db(gap: Gap) -> str:
    if gap.not_finite or (gap.misshapen and not gap.count):
        return "NaN or infinitely far" if gap.not_finite else "of another shape"
    if gap.discrete:
        return f"{gap.top1 or 0:.0%} equal"
    return "exact" if gap.error == 0 else f"{gap.sqnr:.1f} dB"
