"""Some rows of a tensor beside their source, and what has been found out about each of their blocks."""

from __future__ import annotations

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import compare
from validator.formats.gguf.blocks.groups import peaks, sum_of_squares
from validator.formats.gguf.evidence.damage import damage_flaws, plain_rounding_error
from validator.formats.gguf.evidence.flaws import LOST, Blocks, Flaw
from validator.formats.gguf.evidence.plan import Plan
from validator.formats.gguf.evidence.rounding import cast_flaws, rounding_flaws
from validator.formats.gguf.evidence.tally import Example, ReferenceBlock, Tally
from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array


def _read_blocks(plan: Plan, rows: range) -> Blocks:
    ggml_type = plan.tensor.type
    stored = plan.tensor.data.blocks(rows.start * plan.blocks_per_row, len(rows) * plan.blocks_per_row)
    values = plan.source.flat(rows.start * plan.row_length, rows.stop * plan.row_length)
    source = np.ascontiguousarray(as_float32(values)).reshape(-1, ggml_type.block_values)
    if plan.layout and plan.layout.unpack:
        codes = plan.layout.unpack(stored)
        decoded = codes.decode()
    else:
        codes = None
        decoded = codecs.decode(ggml_type, stored)
    residual = source - decoded
    return Blocks(stored, codes, source, decoded, residual, sum_of_squares(source), sum_of_squares(residual))


class Chunk:
    """Its arrays have an entry for each block."""

    def __init__(self, plan: Plan, rows: range) -> None:
        self.plan = plan
        self.rows = rows
        self.blocks = _read_blocks(plan, rows)
        count = len(self.blocks)
        self.tally = Tally(blocks=count)
        self.is_finite = np.isfinite(self.blocks.signal)
        self.flaws = np.zeros(count, np.uint8)
        self.sound_error = self.blocks.error.copy()
        """The squared error of plain rounding, or of the reference where that is known and larger."""
        self.baseline_error = self.blocks.error.copy()
        """The squared error of the reference where there is one, else of plain rounding."""
        self.reference = np.empty_like(self.blocks.stored)
        self.is_compared = np.zeros(count, np.bool_)
        self.is_differing = np.zeros(count, np.bool_)

    def inspect(self, indexes: Array | None = None) -> None:
        """Find the flaws that need no reference, in these blocks or in all."""
        plan = self.plan
        blocks = self.blocks
        where: Array | slice = slice(None)
        if indexes is not None:
            blocks = blocks.subset(indexes)
            where = indexes
        if plan.layout is None:
            self.flaws[where] = cast_flaws(plan.tensor.type.dtype, blocks, plan.uncertainty)
            return
        group_peaks = peaks(blocks.source, plan.layout.group_size)
        plain_error = plain_rounding_error(plan.layout, group_peaks)
        flaws = damage_flaws(plan.layout, blocks, group_peaks, plain_error, with_imatrix=plan.with_imatrix)
        if blocks.codes:
            flaws |= rounding_flaws(plan.layout, blocks, blocks.codes, plan.uncertainty)
        self.flaws[where] = flaws
        self.sound_error[where] = plain_error
        self.baseline_error[where] = plain_error

    def compare(self, where: Array | slice, reference: Array) -> Array:
        """Record the reference for whole rows of blocks, and list the blocks that differ from it."""
        differences, differing = compare(self.blocks.stored[where], reference)
        if not isinstance(where, slice):
            differing = where[differing]
        self.tally.differences += differences
        self.tally.rows_compared += differences.blocks // self.plan.blocks_per_row
        self.reference[where] = reference
        self.is_compared[where] = True
        self.is_differing[differing] = True
        return differing

    def measure_reference(self, indexes: Array) -> Array:
        """Record the reference's own error in these blocks, and give its residual."""
        decoded = codecs.decode(self.plan.tensor.type, self.reference.take(indexes, axis=0))
        residual: Array = self.blocks.source.take(indexes, axis=0) - decoded
        error = sum_of_squares(residual)
        self.baseline_error[indexes] = error
        self.sound_error[indexes] = np.fmax(self.sound_error[indexes], error)
        return residual

    def finish(self) -> Tally:
        """Add up what is known of the blocks."""
        tally = self.tally
        counted: Array | slice = slice(None)
        if not self.is_finite.all():
            counted = self.is_finite
            self._excuse_non_finite()
        decoded = self.blocks.decoded[counted].reshape(-1)
        tally.decoded_power = float(decoded.dot(decoded))
        tally.signal = float(self.blocks.signal[counted].sum(dtype=np.float64))
        tally.error = float(self.blocks.error[counted].sum(dtype=np.float64))
        tally.sound_error = float(self.sound_error[counted].sum(dtype=np.float64))
        if tally.differences.differing_blocks:
            tally.worst_differing = self._worst(np.flatnonzero(self.is_differing))
        if np.count_nonzero(self.flaws):
            self._count_flaws()
        return tally

    def _excuse_non_finite(self) -> None:
        """No quantized block can hold NaN or infinity, so it is unjudged unless the reference is the same."""
        if self.plan.layout is None:
            return
        self.flaws[~self.is_finite] = 0
        equals_reference = self.is_compared & ~self.is_differing
        self.tally.unjudged_blocks = int(np.count_nonzero(~self.is_finite & ~equals_reference))

    def _count_flaws(self) -> None:
        tally = self.tally
        counts = np.bincount(self.flaws)
        for combination in np.flatnonzero(counts[1:]) + 1:
            tally.flawed[Flaw(int(combination))] = int(counts[combination])
        for flaw in Flaw:
            if tally.count(flaw):
                tally.worst[flaw] = self._worst(np.flatnonzero(self.flaws & flaw.value))
        lost = np.flatnonzero(self.flaws & LOST.value)
        tally.lost_columns.update((lost % self.plan.blocks_per_row).tolist())

    def _worst(self, indexes: Array) -> Example:
        error = self.blocks.error[indexes]
        baseline = self.baseline_error[indexes]
        ratios = np.where(error == baseline, 1, error / baseline)
        ratios[np.isnan(ratios)] = np.inf
        worst = int(indexes[ratios.argmax()])
        reference = None
        if self.is_compared[worst]:
            stored = self.reference[worst : worst + 1]
            reference = ReferenceBlock(stored.tobytes(), codecs.decode(self.plan.tensor.type, stored)[0].copy())
        return Example(
            index=self.rows.start * self.plan.blocks_per_row + worst,
            error_ratio=float(np.sqrt(ratios.max())),
            source=self.blocks.source[worst].copy(),
            decoded=self.blocks.decoded[worst].copy(),
            stored=self.blocks.stored[worst].tobytes(),
            reference=reference,
        )
