"""What a tensor's tally shows to be wrong with it, if one of llama.cpp's encoders made it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from validator.formats.gguf.checks.weights import wording
from validator.formats.gguf.evidence.flaws import DEFECTS, Flaw
from validator.formats.gguf.evidence.measure import Measurement
from validator.formats.gguf.evidence.plan import Encoder
from validator.formats.gguf.evidence.tally import Example
from validator.weights.causes import Cause
from validator.weights.excuse import Excuse, Grounds
from validator.weights.pair import BlockEvidence

# The share of the sample that the reference must reproduce before the other blocks are held to it too. Another
# encoder, or another importance matrix, leaves about 1% alike. Fused multiply-add changes a few percent.
REPRODUCED_SHARE = 0.95
# The same for libggml's searches without an importance matrix: fused multiply-add changes a third of Q2_K and Q5_K.
SEARCH_REPRODUCED_SHARE = 0.5
# A tensor's L2 error, in units of what plain rounding gives: a whole bit is lost, or two with an importance matrix.
TENSOR_ERROR_RATIO = 2.0
IMATRIX_TENSOR_ERROR_RATIO = 4.0
# A grid of vectors fits some distributions badly, but still keeps this share of their power.
GRID_KEPT_POWER = 0.5

MOVED_CODES = Flaw.FAR | Flaw.NOT_NEAREST
ZERO_IMPORTANCE = Excuse(
    Grounds.NO_IMPORTANCE, "they lie in the same columns of most rows, as where an importance matrix is zero"
)


@dataclass(frozen=True, kw_only=True)
class MeasuredEvidence(BlockEvidence):
    measurement: Measurement
    bad_blocks: int = 0
    worst: Example | None = None
    """The worst bad block, or else the one that differs most from the reference."""

    @property
    def is_faulty(self) -> bool:
        return bool(self.bad_blocks or self.cause)


def evidence_of(measurement: Measurement, *, may_be_tuned: bool) -> MeasuredEvidence:
    """`may_be_tuned`: something other than llama.cpp's encoders may have chosen the file's codes."""
    tensor = measurement.plan.tensor
    tally = measurement.tally
    reproduced = _is_reproduced(measurement)
    counted = DEFECTS | Flaw.OFF_REFERENCE if reproduced else DEFECTS
    flaws = Flaw(sum(flaw for flaw in counted if flaw in tally.worst))
    worst = tally.worst_of(flaws) or tally.worst_differing
    found = MeasuredEvidence(
        measurement=measurement,
        bad_blocks=tally.count(flaws),
        worst=worst,
        worst_value=worst.index * len(worst.source) + worst.furthest if worst else None,
        signal=tally.signal,
        noise=tally.error,
        blocks=tally.blocks,
        reproduced=reproduced,
        exact=tally.equals_reference,
    )
    if flaws and worst:
        description = wording.describe_bad_blocks(tensor, tally, flaws, worst)
        doubt = ZERO_IMPORTANCE if _lost_whole_columns(measurement) else None
        found = replace(found, description=description, hint=_hint(measurement, flaws, worst), doubt=doubt)
        # The judge weighs moved codes as it does in any format. Other flaws it takes as they are.
        if not may_be_tuned and flaws != Flaw.NOT_NEAREST:
            return replace(found, damaged=found.bad_blocks)
        damaged = found.bad_blocks - (moved := tally.count(MOVED_CODES))
        if moved and may_be_tuned and not reproduced:
            # Where a refitted scale could excuse it, a moved code is no defect. It still shows how far tuning reaches.
            moved = tally.count(MOVED_CODES | Flaw.OFF_REFERENCE)
        return replace(found, not_nearest=moved, far=tally.count(Flaw.FAR), damaged=damaged)
    # No single block is demonstrably bad.
    if fault := _too_much_error(measurement) or _wrong_gain(measurement):
        description = fault + wording.figures(tally)
        return replace(found, cause=Cause.UNKNOWN, description=description, hint=wording.QUANTIZE_AGAIN)
    unjudged = f"the source of {tally.unjudged_blocks:,} blocks is not finite" if tally.unjudged_blocks else ""
    description = wording.describe_ruin(tensor.type, tally)
    return replace(found, description=description, hint=wording.GIVE_MORE_BITS, unjudged=unjudged)


def _is_reproduced(measurement: Measurement) -> bool:
    """Tell whether the reference encoder, given this source, is what made the tensor."""
    plan = measurement.plan
    tally = measurement.tally
    if not plan.can_reproduce or not tally.sample_blocks:
        return False
    is_plain_search = plan.encoder is Encoder.LIBGGML and plan.imatrix is None
    needed = SEARCH_REPRODUCED_SHARE if is_plain_search else REPRODUCED_SHARE
    return tally.reproduced_blocks >= needed * tally.sample_blocks


def _hint(measurement: Measurement, flaws: Flaw, worst: Example) -> str:
    plan = measurement.plan
    may_have_had_imatrix = plan.layout is not None and plan.layout.uses_imatrix and not plan.with_imatrix
    if flaws == Flaw.NOISY and may_have_had_imatrix and math.isfinite(worst.error_ratio):
        return f"{wording.QUANTIZE_AGAIN} {wording.PASS_THE_IMATRIX}"
    return wording.QUANTIZE_AGAIN


def _lost_whole_columns(measurement: Measurement) -> bool:
    """An encoder drops the columns that have no importance, from every row of a matrix, and rounds the rest well."""
    plan = measurement.plan
    lost = measurement.tally.lost_columns
    if not plan.with_imatrix or not lost or measurement.tally.count(MOVED_CODES):
        return False
    in_few_columns = len(lost) <= plan.blocks_per_row / 2
    in_most_rows = min(lost.values()) > plan.rows_per_matrix / 2
    return in_few_columns and in_most_rows and plan.rows_per_matrix > 1


def _too_much_error(measurement: Measurement) -> str | None:
    plan = measurement.plan
    tally = measurement.tally
    if plan.layout is None or not tally.sound_error:
        return None
    limit = TENSOR_ERROR_RATIO**2 * tally.sound_error
    if not plan.layout.levels:
        limit = max(limit, (1 - GRID_KEPT_POWER) * tally.signal)
    elif plan.with_imatrix:
        limit = IMATRIX_TENSOR_ERROR_RATIO**2 * tally.sound_error
    if tally.error > limit:
        ratio = math.sqrt(tally.error / tally.sound_error)
        return f"its error is {ratio:.3g} times what {plan.tensor.type.name} causes"
    return None


def _wrong_gain(measurement: Measurement) -> str | None:
    """The order of codes says nothing of their scale. Right scales leave next to no error that one factor removes."""
    layout = measurement.plan.layout
    tally = measurement.tally
    if layout is None or not layout.refits_scale or not tally.decoded_power:
        return None
    product = (tally.signal + tally.decoded_power - tally.error) / 2  # of the source and the decoded values
    gain = product / tally.decoded_power
    if (gain - 1) ** 2 * tally.decoded_power > tally.sound_error:
        return f"its scales are wrong: the source is {gain:.3g} times what it decodes to"
    return None
