"""Judges a tensor by its tally."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from validator.formats.gguf.blocks.differences import Differences, share
from validator.formats.gguf.evidence.flaws import DEFECTS, Flaw
from validator.formats.gguf.evidence.measure import Plan
from validator.formats.gguf.evidence.tally import Example, Tally
from validator.report import Finding
from validator.rules import weights as rules
from validator.weights.ledger import Class
from validator.weights.thresholds import RUINED_DB

# The share of blocks that must agree with the reference before the rest must too. Another encoder, or another
# importance matrix, leaves about 1% alike. Fused multiply-add changes a few percent, or a third in Q2_K and Q5_K.
AGREEMENT, SEARCH_AGREEMENT = 0.95, 0.5
# Tuned rounding moves some codes in nearly every block. Stray codes in fewer blocks than this are damage.
ISOLATED_SHARE = 0.1
# A tensor's L2 error, in units of what plain rounding gives: a whole bit is lost, or two under an importance matrix.
TENSOR_RATIO, STEERED_TENSOR_RATIO = 2.0, 4.0
SHOWN_BYTES = 16

HINT = "Quantize again from this source with llama-quantize, and leave out any step that rewrites the file afterwards."
UNRECORDED = " If it was made with an importance matrix that its metadata does not record, pass that with `--imatrix`."
_CAUSES = {
    Flaw.ERASED: "with a scale of zero",
    Flaw.NOISY: "with far more error than the type causes",
    Flaw.FAR: "with codes that no rounding of the source gives",
    Flaw.STRAY: "with a code that is not the nearest to its source weight",
    Flaw.INEXACT: "further from the reference than builds of one encoder differ",
}


class Verdict(NamedTuple):
    kind: Class
    detail: str = ""
    finding: Finding | None = None
    bad_blocks: int = 0
    worst: Example | None = None


def _reproduced(plan: Plan, tally: Tally) -> bool:
    """The reference encoder, given this source, is what made the tensor."""
    if plan.encoder is None or not plan.informed:
        return False
    needed = SEARCH_AGREEMENT if plan.encoder == "libggml" and plan.imatrix is None else AGREEMENT
    return tally.agreeing >= needed * tally.witnesses > 0


def judge(plan: Plan, tally: Tally, others_clean: bool) -> Verdict:
    """`others_clean` says that most tensors of the file have no stray code, so its quantizer does not tune rounding."""
    name, layout = plan.tensor.name, plan.layout
    counted = DEFECTS | Flaw.INEXACT if _reproduced(plan, tally) else DEFECTS
    if found := [flaw for flaw in Flaw if flaw & counted and tally.count(flaw)]:
        bad, worst = tally.count(counted), tally.worst[found[0]]
        message = f"{_count(plan, tally, bad)} are bad: {_causes(tally, found)}; {_evidence(plan, tally, worst)}"
        if excuse := _excuse(plan, tally, found, others_clean):
            hint = (
                "Check that the source is the model that was quantized, and compare the models with llama-perplexity."
            )
            finding = rules.WEIGHT_UNEXPLAINED.at(name, f"{message}; {excuse}", hint)
            return Verdict(Class.UNVERIFIED, excuse, finding, bad, worst)
        hint = HINT + (UNRECORDED if found == [Flaw.NOISY] and layout and layout.steered and not plan.steered else "")
        return Verdict(Class.WRONG, "", rules.WEIGHT_MISMATCH.at(name, message, hint), bad, worst)
    if cause := _overall(plan, tally):
        return Verdict(Class.WRONG, "", rules.WEIGHT_MISMATCH.at(name, cause, HINT), worst=tally.worst_differing)
    if tally.unjudged:
        return Verdict(Class.UNVERIFIED, f"the source of {tally.unjudged:,} blocks is not finite")
    ruined = None
    if tally.sqnr_db is not None and tally.sqnr_db < RUINED_DB:
        kind = plan.tensor.type.name
        cause = ", which suits only ternary weights" if kind.startswith("TQ") else ""
        hint = "Give this tensor a type with more bits, with llama-quantize's `--tensor-type`."
        message = f"it is faithful {kind}{cause}, but its SQNR is {tally.sqnr_db:.1f} dB"
        ruined = rules.WEIGHT_RUINED.at(name, message, hint)
    return Verdict(Class.QUANTIZED, "", ruined, worst=tally.worst_differing)


def _excuse(plan: Plan, tally: Tally, found: list[Flaw], others_clean: bool) -> str | None:
    """What, other than damage, could have caused these flaws."""
    layout = plan.layout
    one_encoder = layout is not None and not layout.steered and plan.encoder == "python"
    isolated = tally.count(Flaw.STRAY) <= ISOLATED_SHARE * tally.blocks
    if found == [Flaw.STRAY] and not (one_encoder or isolated or others_clean):
        return "a quantizer that tunes its rounding does this, and so does a slightly different checkpoint"
    if plan.steered and not tally.count(Flaw.FAR | Flaw.STRAY) and tally.lost_columns:
        # An encoder drops the columns that have no importance, from every row of a matrix.
        rows = plan.tensor.shape[1] if len(plan.tensor.shape) > 1 else 1
        few = 2 * len(tally.lost_columns) <= tally.blocks // plan.rows
        if few and 2 * min(tally.lost_columns.values()) > rows > 1:
            return "they lie in the same columns of most rows, as where an importance matrix is zero"
    return None


def _overall(plan: Plan, tally: Tally) -> str | None:
    """What is wrong with a tensor of which no single block is demonstrably bad."""
    layout = plan.layout
    if layout is None:
        return None
    limit = (STEERED_TENSOR_RATIO if plan.steered else TENSOR_RATIO) ** 2 * tally.expected
    if not layout.levels:  # a grid of vectors fits some distributions badly, but still keeps half of their power
        limit = max(TENSOR_RATIO**2 * tally.expected, tally.signal / 2)
    if tally.error > limit and tally.expected:
        ratio = (tally.error / tally.expected) ** 0.5
        return f"its error is {ratio:.3g} times what {plan.tensor.type.name} causes{_figures(tally)}"
    if layout.refits and tally.decoded_power:
        # Order says nothing of scale. Fitted or not, scales leave next to no error that one factor would remove.
        gain = (tally.signal + tally.decoded_power - tally.error) / (2 * tally.decoded_power)
        if (gain - 1) ** 2 * tally.decoded_power > tally.expected:
            return f"its scales are wrong: the source is {gain:.3g} times what it decodes to{_figures(tally)}"
    return None


def _count(plan: Plan, tally: Tally, bad: int) -> str:
    return f"{share(bad, tally.blocks)} {plan.tensor.type.name} {'blocks' if plan.layout else 'values'}"


def _causes(tally: Tally, found: list[Flaw]) -> str:
    """Each block under its most serious flaw."""
    firsts = [(flaw, sum(n for flaws, n in tally.flawed.items() if flaws & -flaws == flaw)) for flaw in found]
    return ", ".join(f"{count:,} {_CAUSES[flaw]}" for flaw, count in firsts if count)


def _figures(tally: Tally) -> str:
    compared = f"; {tally.differences}" if tally.differences.blocks else ""
    return compared + (f"; the SQNR is {tally.sqnr_db:.1f} dB" if tally.sqnr_db is not None else "")


def _evidence(plan: Plan, tally: Tally, worst: Example) -> str:
    beside = worst.source if worst.reference_decoded is None else worst.reference_decoded
    with np.errstate(all="ignore"):
        at = int(np.abs(worst.decoded - beside).argmax())
    text = f"the worst is {plan.tensor.locate(worst.number)}"
    if np.isfinite(worst.ratio):
        text += (
            f", with {worst.ratio:.3g} times the error of {'the reference' if worst.reference else 'plain rounding'}"
        )
    text += f": weight {at} is {worst.decoded[at]:.6g} for a source of {worst.source[at]:.6g}"
    if worst.reference is not None:
        start = next((i for i, (a, b) in enumerate(zip(worst.stored, worst.reference, strict=True)) if a != b), 0)
        found, expected = (block[start : start + SHOWN_BYTES].hex() for block in (worst.stored, worst.reference))
        text += f" where the reference has {beside[at]:.6g}, and from byte {start} it reads {found} for {expected}"
    return text + _figures(tally)


def statistics(plan: Plan, tally: Tally, verdict: Verdict) -> dict[str, Any]:
    """A tensor's row in the step's facts."""
    differences, worst = tally.differences, verdict.worst
    return {
        "name": plan.tensor.name,
        "type": plan.tensor.type.name,
        "reference": plan.encoder,
        "rows": plan.rows,
        "rows_compared": tally.rows_compared,
        **block_counts(tally.blocks, verdict.bad_blocks, differences),
        "worst_block": worst
        and {
            "index": worst.number,
            "error_ratio": round(worst.ratio, 3) if np.isfinite(worst.ratio) else None,
            "stored": worst.stored.hex(),
            "reference": worst.reference and worst.reference.hex(),
        },
    }


def block_counts(total: int, bad: int, differences: Differences) -> dict[str, Any]:
    return {
        "total": total,
        "bad": bad,
        "bad_share": bad / max(total, 1),
        "compared": differences.blocks,
        "differing": differences.differing_blocks,
        "differing_share": differences.differing_blocks / max(differences.blocks, 1),
        "differing_bits": differences.differing_bits,
        "differing_bits_share": differences.differing_bits / max(differences.bits, 1),
    }
