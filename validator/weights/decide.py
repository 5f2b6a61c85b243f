"""Is this tensor a faithful rounding of the values that it should hold?"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from math import prod

import numpy as np

from validator.tensors.lazy import CHUNK, Shape, boxes
from validator.weights.deviation import Deviation, measure
from validator.weights.measure import Comparison, sqnr

# "A few" of a tensor's values or blocks. Tuning moves values all over a tensor; damage strikes one place.
FEW = 0.1
# Unrelated values correlate at 0 and rounded ones near 1. Even GPTQ at 2 bits stays well on the upper side.
RELATED = 0.5
# Tuning spreads its error evenly, so no block has four times the tensor's RMS error and loses its signal too.
OUTLIER = 4.0
# Half the range of a 4-bit code. The far codes of a tuned tensor average one or two steps at any width.
LEAP = 8.0
# An event that chance would bring about once in this many tries is not chance.
ODDS = 100
OTHER_VALUES = "it was quantized from other values, as from another checkpoint: its scales fit those"


class State(Enum):
    EXACT = auto()
    TUNED = auto()
    DOUBTFUL = auto()
    WRONG = auto()


_SOUND = (State.EXACT, State.TUNED)


@dataclass(slots=True)
class Verdict:
    state: State
    sqnr_db: float | None = None
    max_steps: float | None = None
    deviation: Deviation | None = None
    local: bool = False
    """Most of the tensor is exact, which proves both that it is the right tensor and that the rest is damage."""
    cause: str = ""
    other_scales: bool = False
    """The codes are a rounding of the source, but under other scales than the stored ones."""
    unanchored: bool = False
    """It is close to this source, but nothing in it shows that it was made from this one and no other."""

    @property
    def sound(self) -> bool:
        return self.state in _SOUND


def judge(comparison: Comparison, inputs: Shape = (), fitted: bool = False) -> Verdict:
    """`fitted` says that the expected values hold estimated factors, so that no code need be exactly the nearest."""
    if rounded := comparison.rounded():
        verdict = Verdict(State.EXACT, sqnr(rounded.signal, rounded.noise), rounded.max_steps)
        # Calibration clips a distribution's tails, never its bulk.
        if 2 * rounded.clipped > prod(comparison.found.shape) > 2:
            verdict.state, verdict.cause = State.WRONG, "the scale is far too small: most values lie beyond the range"
        # Fewer bits kept in a wider type clip too, but by one step if the scales span the weights.
        elif rounded.cut > 2 and _scales_fit(comparison, powers=False):
            verdict.state, verdict.cause = (
                State.WRONG,
                "the codes are cut off well inside the range that the scales span",
            )
        return verdict
    found = measure(comparison, inputs)
    verdict = Verdict(State.WRONG, sqnr(found.signal, found.noise), found.max_steps, found)
    verdict.local = _is_local(found, fitted, comparison.found.is_float)
    excess = found.error - found.rounding
    # At least a decibel was lost, and other scales or zero points would win nearly all of it back.
    costly = not fitted and excess > found.rounding / 4
    offset = found.without_offset - found.rounding < excess / 4
    verdict.other_scales = (
        not fitted and (costly or verdict.local) and found.without_scale - found.rounding < excess / 4
    )
    if verdict.other_scales:
        verdict.cause = "the codes are right, but belong to other scales"
    elif costly and offset and excess > found.count / 4:
        # A zero point that is rounded after the codes were chosen is off by half a step at most.
        verdict.cause = "the codes are right, but belong to other zero points"
    elif not verdict.local:
        _judge_spread(verdict, found, comparison, anchored=fitted or offset)
    return verdict


def _is_local(found: Deviation, fitted: bool, floats: bool) -> bool:
    if fitted:
        # The fit is good to a fraction of a step, so among codes that are nearly all the nearest, 2 steps stand out.
        return found.off <= FEW * found.count and found.max_steps > 2
    exact, near = found.blocks - found.off_blocks, found.off_blocks - found.far_blocks
    if found.far:
        # Tuning that moves some codes far moves many more by one, all over the tensor.
        if 2 * found.off < found.count and 2 * found.far > found.off and found.gross:
            return True
        few = found.off_blocks <= FEW * found.blocks or found.off <= max(1, found.count * (FEW if floats else FEW**2))
        few = few or (exact > 0 and 2 * found.lost_blocks > found.far_blocks)
        return few and near <= found.far_blocks and (exact > 0 or 2 * found.off < found.count)
    # Tuned rounding flips the codes nearest to a tie first. These many lie nearer to one than the worst flip does:
    nearer = found.count * 2 * (found.max_steps - 0.5)
    return found.off_blocks <= max(1, found.blocks // ODDS) and found.off * ODDS < nearer


def _judge_spread(verdict: Verdict, found: Deviation, comparison: Comparison, anchored: bool) -> None:
    """Judge an error that is spread over the tensor. The verdict arrives as wrong."""
    if not found.far:
        # Every code is one of the two neighbours: AdaRound, or a converter that cuts off instead of rounding.
        verdict.state = State.TUNED
        return
    # Nothing tunes a cast or a code book.
    if comparison.found.is_float or comparison.found.grid.levels or found.correlation < RELATED:
        if not (comparison.found.is_float or _scales_fit(comparison)) and found.correlation >= RELATED:
            verdict.cause = OTHER_VALUES
        return
    compensated = _starts_exact(found)
    # GPTQ's errors have long tails, so a ruined block only counts if it is blank, or if little else is far off.
    alone = found.lost > max(1, (OUTLIER * found.rms) ** 2) and 2 * found.lost_blocks > found.far_blocks
    alone = alone or (found.gross and found.far <= FEW * found.count and found.far_square_steps >= LEAP**2 * found.far)
    if (alone or found.blank_blocks) and not (compensated and _has_dead_inputs(found)):
        return
    # Choosing between the two neighbours, however it is done, cannot cost more than a step on average.
    if compensated or anchored or _scales_fit(comparison):
        if found.rms <= 1:
            verdict.state = State.TUNED
        elif compensated or found.noise < FEW * found.signal:  # tuning refines a weight, and does not replace it
            verdict.state = State.DOUBTFUL
    elif found.rms <= 1:
        # onnxruntime's GPTQ rounds twice, on two grids: sqrt(2/12) steps, and a little more where it clips.
        verdict.state, verdict.unanchored = State.TUNED if found.rms <= 0.5 else State.DOUBTFUL, True
    else:
        verdict.cause = OTHER_VALUES


def _starts_exact(found: Deviation) -> bool:
    """GPTQ rounds one input channel plainly, and passes its error on to the others."""
    if found.off_by_input is None or found.live_by_input is None:
        return False
    exact = int(np.count_nonzero(~found.off_by_input & found.live_by_input))
    channels = found.off_by_input.size
    by_chance = channels * (1 - found.off / found.count) ** (found.count / channels)
    return 0 < exact <= channels / 2 and by_chance * ODDS < 1


def _has_dead_inputs(found: Deviation) -> bool:
    """GPTQ zeroes the weights of input channels that calibration never saw active."""
    return found.live_by_input is not None and not found.live_by_input.all()


def _scales_fit(comparison: Comparison, powers: bool = True) -> bool:
    """Whether the scales were taken from this source: its extremes then span a whole number of steps.

    Powers of two say nothing about where they came from, and count as fitting only with `powers`.
    """
    found = comparison.found
    if found.scale is None or not found.group or found.grid.dtype.is_float:
        return powers
    counts = tuple(-(-size // share) for size, share in zip(found.shape, found.group, strict=True))
    first = next(boxes(counts, max(1, CHUNK // prod(found.group))))
    region = tuple(
        (0, min(b * share, size)) for (_, b), share, size in zip(first, found.group, found.shape, strict=True)
    )
    shape = tuple(b for _, b in first)
    low, high = np.zeros(shape), np.zeros(shape)
    for box in boxes(tuple(b for _, b in region)):
        scale = found.scale.read(box).astype(np.float64)
        position = comparison.expected.full(box) / scale
        powers = powers and bool((np.frexp(np.abs(scale))[0] == 0.5).all())
        groups = np.ix_(*(np.arange(a, b) // share for (a, b), share in zip(box, found.group, strict=True)))
        np.minimum.at(low, groups, position)
        np.maximum.at(high, groups, position)
    spans = np.stack([high - low, 2 * np.maximum(high, -low)])
    whole = np.abs(spans - np.rint(spans)) <= spans * (comparison.relative + comparison.computing)
    return powers or bool(whole.any(0).mean() > 0.5)
