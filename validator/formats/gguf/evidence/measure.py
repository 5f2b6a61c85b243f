"""Streams a tensor and its source, a chunk at a time, and tallies their blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from validator.formats.gguf.evidence.chunk import Chunk
from validator.formats.gguf.evidence.clearing import left_to_inspect
from validator.formats.gguf.evidence.flaws import DEFECTS, Flaw
from validator.formats.gguf.evidence.libggml_reference import compare_with_libggml
from validator.formats.gguf.evidence.plan import Encoder, Plan
from validator.formats.gguf.evidence.python_reference import compare_with_python
from validator.formats.gguf.evidence.tally import Tally
from validator.formats.gguf.reference.libggml import LibraryError
from validator.tensors.lazy import Lazy
from validator.weights.workers import in_shares

# Weights on which the possible sources of a tensor are tried. Rounding to BF16 moves dozens of so many 4-bit codes.
PROBE_VALUES = 2**13
# Chunks that one thread takes at a time. The blocks that a kernel leaves of them are inspected together.
SHARE_CHUNKS = 16


@dataclass(frozen=True)
class Measurement:
    plan: Plan
    """With the source that fits best."""
    tally: Tally

    @property
    def flaws_that_count(self) -> Flaw:
        if self.plan.can_reproduce:
            return DEFECTS | Flaw.OFF_REFERENCE
        return DEFECTS

    @property
    def misfit(self) -> int:
        """How many blocks speak against this source: one that is flawed and differs counts twice."""
        flawed = self.tally.count(self.flaws_that_count)
        if self.plan.can_reproduce:
            return flawed + self.tally.differences.differing_blocks
        return flawed


def measure(plan: Plan, other_sources: Sequence[Lazy] = ()) -> Measurement:
    """Measure a tensor against its source, or against that of `other_sources` from which it was evidently made.

    A file does not say through which float types its weights passed. So the sources are tried on a few rows in the
    middle, and again around the worst block if the one chosen leaves flaws. One source holds for the whole tensor.
    """
    plans = [plan, *(replace(plan, source=source) for source in other_sources)]
    chosen = _fitting_best(plans, len(plan.rows) // 2)
    result = _measure_rows(chosen, plan.rows)
    worst = result.tally.worst_of(result.flaws_that_count)
    if worst is None:
        return result
    others = [other for other in plans if other is not chosen]
    second = _fitting_best([chosen, *others], worst.index // plan.blocks_per_row)
    if second is chosen:
        return result
    return min(result, _measure_rows(second, plan.rows), key=lambda measurement: measurement.misfit)


def probe(plan: Plan, first_row: int) -> Measurement:
    """Measure a few rows."""
    rows = plan.rows[first_row : first_row + max(1, PROBE_VALUES // plan.row_length)]
    return _measure_rows(replace(plan, row_stride=1), rows)


def _fitting_best(plans: Sequence[Plan], first_row: int) -> Plan:
    """Choose the first plan, unless another has under half its misfit on the rows from `first_row` on."""
    first, *others = plans
    if not others:
        return first
    best = first
    to_beat = probe(first, first_row).misfit / 2
    for plan in others:
        if to_beat and (found := probe(plan, first_row).misfit) < to_beat:
            best = plan
            to_beat = found
    return best


def _measure_rows(plan: Plan, rows: range) -> Measurement:
    chunks = list(plan.chunks(rows))
    shares = [chunks[start : start + SHARE_CHUNKS] for start in range(0, len(chunks), SHARE_CHUNKS)]
    total = Tally(rows_compared=len(rows) if plan.encoder is Encoder.PYTHON else 0)
    for tally in in_shares(partial(_measure_share, plan), shares):
        total.add(tally)
    return Measurement(plan, total)


def _measure_share(plan: Plan, chunks: Sequence[range]) -> Tally:
    total = Tally()
    for batch in left_to_inspect(plan, chunks, total):
        total.add(_measure_chunk(Chunk(plan, batch)))
    return total


def _measure_chunk(chunk: Chunk) -> Tally:
    plan = chunk.plan
    if plan.encoder is Encoder.PYTHON:
        compare_with_python(chunk)
        return chunk.finish()
    chunk.inspect_all()
    chunk.flaws &= DEFECTS.value  # only libggml can say what is off its reference
    if plan.encoder is Encoder.LIBGGML and plan.library and chunk.is_finite:  # its encoders abort on NaN
        with contextlib.suppress(LibraryError):  # the step reports it
            compare_with_libggml(chunk, plan.library)
    return chunk.finish()
