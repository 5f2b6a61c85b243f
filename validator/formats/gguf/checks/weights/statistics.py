"""The `weights` step's facts and notes about blocks: how many are bad, and how many differ from a reference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from validator.formats.gguf.blocks.differences import Differences, share
from validator.formats.gguf.checks.weights.stored import MeasuredEvidence
from validator.formats.gguf.evidence.plan import Encoder
from validator.formats.gguf.evidence.tally import Example
from validator.report import Finding
from validator.report.facts.weights import BlockCounts, DifferingTensor, WeightsFacts, WorstBlock
from validator.rules import gguf as rules

LISTED_TENSORS = 50


class BlockStatistics:
    def __init__(self, tensors: Sequence[MeasuredEvidence]) -> None:
        self._tensors = tensors
        self._rows = sorted(map(_row, tensors), key=lambda row: (-row.bad_share, -row.differing_share, row.name))

    def added_to(self, facts: WeightsFacts) -> WeightsFacts:
        rows = self._rows
        total = sum(row.total for row in rows)
        bad = sum(row.bad for row in rows)
        return replace(
            facts,
            blocks=_counts(total, bad, _differences(self._tensors)),
            rows=sum(row.rows for row in rows),
            rows_compared=sum(row.rows_compared for row in rows),
            differing_tensors=tuple(row for row in rows if row.bad or row.differing)[:LISTED_TENSORS],
        )

    def notes(self) -> Iterator[Finding]:
        yield from self._harmless_differences()
        yield from self._without_reference()
        yield from self._sampled()

    def _harmless_differences(self) -> Iterator[Finding]:
        sound = [tensor for tensor in self._tensors if tensor.fault is None]
        differences = _differences(sound)
        if differences.differing_blocks:
            names = {tensor.measurement.plan.tensor.name for tensor in sound}
            most_differing = next(row for row in self._rows if row.name in names)
            yield rules.BLOCKS_DIFFER.at(most_differing.name, f"in the sound tensors, {differences}")

    def _without_reference(self) -> Iterator[Finding]:
        rows = [row for row in self._rows if row.reference is None]
        if rows:
            types = ", ".join(sorted({row.type for row in rows}))
            tensors = f"{len(rows):,} of {len(self._rows):,} tensors ({types})"
            message = f"{tensors} were decoded and judged with no reference encoder"
            yield rules.REFERENCE_PARTIAL.at(rows[0].name, message)

    def _sampled(self) -> Iterator[Finding]:
        rows = [row for row in self._rows if row.reference == Encoder.LIBGGML]
        compared = sum(row.rows_compared for row in rows)
        total = sum(row.rows for row in rows)
        if compared < total:
            message = f"libggml encoded {share(compared, total)} rows; all rows were decoded and judged"
            yield rules.REFERENCE_PARTIAL.at("libggml", message)


def _differences(tensors: Sequence[MeasuredEvidence]) -> Differences:
    return sum((tensor.measurement.tally.differences for tensor in tensors), Differences())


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


def _row(tensor: MeasuredEvidence) -> DifferingTensor:
    plan = tensor.measurement.plan
    tally = tensor.measurement.tally
    bad_blocks = 0
    worst = tally.worst_differing
    if tensor.fault:
        bad_blocks = tensor.fault.bad_blocks
        worst = tensor.fault.worst
    return DifferingTensor(
        **asdict(_counts(tally.blocks, bad_blocks, tally.differences)),
        name=plan.tensor.name,
        type=plan.tensor.type.name,
        reference=plan.encoder.value if plan.encoder else None,
        rows=len(plan.rows),
        rows_compared=tally.rows_compared,
        worst_block=_worst_block(worst) if worst else None,
    )


def _worst_block(block: Example) -> WorstBlock:
    return WorstBlock(
        index=block.index,
        error_ratio=round(block.error_ratio, 3) if math.isfinite(block.error_ratio) else None,
        stored=block.stored.hex(),
        reference=block.reference.stored.hex() if block.reference else None,
    )
