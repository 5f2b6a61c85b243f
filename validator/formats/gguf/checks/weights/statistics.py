"""The `weights` step's facts and notes about blocks: how many are bad, and how many differ from a reference."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace

from validator.formats.gguf.blocks.differences import Differences, share
from validator.formats.gguf.checks.weights.faults import MeasuredEvidence
from validator.formats.gguf.evidence.plan import Encoder
from validator.formats.gguf.evidence.tally import Example
from validator.report import Finding
from validator.report.facts.weights import BlockCounts, DifferingTensor, WeightsFacts, WorstBlock
from validator.rules import gguf as rules

LISTED_TENSORS = 50


class BlockStatistics:
    """It works from a row for each tensor, so that the parts of a split run add up exactly."""

    def __init__(self, rows: Iterable[DifferingTensor]) -> None:
        self._rows = sorted(rows, key=lambda row: (-row.bad_share, -row.differing_share, row.name))

    def added_to(self, facts: WeightsFacts) -> WeightsFacts:
        rows = self._rows
        total = sum(row.total for row in rows)
        bad = sum(row.bad for row in rows)
        differing = [row for row in rows if row.bad or row.differing][:LISTED_TENSORS]
        listed = [replace(row, compared_bits=None, sound=None) for row in differing]
        return replace(
            facts,
            blocks=_counts(total, bad, _differences(rows)),
            rows=sum(row.rows for row in rows),
            rows_compared=sum(row.rows_compared for row in rows),
            differing_tensors=tuple(rows if facts.part else listed),
        )

    def notes(self) -> Iterator[Finding]:
        sound = [row for row in self._rows if row.sound]
        differences = _differences(sound)
        if differences.differing_blocks:
            yield rules.BLOCKS_DIFFER.at(sound[0].name, f"in the sound tensors, {differences}")
        rows = [row for row in self._rows if row.reference is None]
        if rows:
            types = ", ".join(sorted({row.type for row in rows}))
            tensors = f"{len(rows):,} of {len(self._rows):,} tensors ({types})"
            message = f"{tensors} were decoded and judged with no reference encoder"
            yield rules.REFERENCE_PARTIAL.at(rows[0].name, message)
        rows = [row for row in self._rows if row.reference == Encoder.LIBGGML]
        compared = sum(row.rows_compared for row in rows)
        total = sum(row.rows for row in rows)
        if compared < total:
            message = f"libggml encoded {share(compared, total)} rows; all rows were decoded and judged"
            yield rules.REFERENCE_PARTIAL.at("libggml", message)


def _differences(rows: Iterable[DifferingTensor]) -> Differences:
    each = (Differences(row.compared, row.differing, row.compared_bits or 0, row.differing_bits) for row in rows)
    return sum(each, Differences())


def _counts(total: int, bad: int, differences: Differences) -> BlockCounts:
    return BlockCounts(
        total=total,
        bad=bad,
        bad_share=bad / max(total, 1),
        compared=differences.blocks,
        differing=differences.differing_blocks,
        differing_share=differences.differing_blocks / max(differences.blocks, 1),
        differing_bits=differences.differing_bits,
        differing_bits_share=differences.differing_bits / max(differences.bits, 1),
    )


def row_of(evidence: MeasuredEvidence, *, is_excused: bool) -> DifferingTensor:
    """`is_excused`: the judge has put any fault down to tuning."""
    plan = evidence.measurement.plan
    tally = evidence.measurement.tally
    bad_blocks, worst = (0, tally.worst_differing) if is_excused else (evidence.bad_blocks, evidence.worst)
    return DifferingTensor(
        **asdict(_counts(tally.blocks, bad_blocks, tally.differences)),
        name=plan.tensor.name,
        type=plan.tensor.type.name,
        reference=plan.encoder.value if plan.encoder else None,
        rows=len(plan.rows),
        rows_compared=tally.rows_compared,
        worst_block=_worst_block(worst) if worst else None,
        compared_bits=tally.differences.bits,
        sound=is_excused or not evidence.is_faulty,
    )


def _worst_block(block: Example) -> WorstBlock:
    return WorstBlock(
        index=block.index,
        error_ratio=round(block.error_ratio, 3) if math.isfinite(block.error_ratio) else None,
        stored=block.stored.hex(),
        reference=block.reference.stored.hex() if block.reference else None,
    )
