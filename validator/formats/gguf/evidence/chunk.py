"""Some blocks of a tensor beside their source, and what has been found out about each."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import compare
from validator.formats.gguf.blocks.groups import sum_of_squares
from validator.formats.gguf.evidence.blocks import Blocks
from validator.formats.gguf.evidence.damage import damage_flaws, plain_rounding_error
from validator.formats.gguf.evidence.flaws import LOST, Flaw
from validator.formats.gguf.evidence.plan import Encoder, Plan
from validator.formats.gguf.evidence.rounding import cast_flaws
from validator.formats.gguf.evidence.scan import Scan, scan
from validator.formats.gguf.evidence.tally import Example, ReferenceBlock, Tally
from validator.tensors.lazy import Array


class Batch(NamedTuple):
    """Blocks that are to be inspected: whole rows, or those that a kernel did not clear. Each has a row here."""

    numbers: Array
    """Their places in the tensor."""
    stored: Array
    source: Array
    among: int
    """How many blocks they were picked from."""

    @staticmethod
    def of_rows(plan: Plan, rows: range) -> Batch:
        numbers = np.arange(rows.start * plan.blocks_per_row, rows.stop * plan.blocks_per_row)
        stored = plan.tensor.data.blocks(rows.start * plan.blocks_per_row, len(numbers))
        values = plan.source.flat(rows.start * plan.row_length, rows.stop * plan.row_length)
        return Batch(numbers, stored, values.reshape(len(numbers), -1), len(numbers))


class Chunk:
    """Its arrays have an entry for each block."""

    def __init__(self, plan: Plan, batch: Batch) -> None:
        """Scan the blocks. A Python encoder clears most by their bytes, so those are not screened."""
        self.plan = plan
        self.numbers = batch.numbers
        self.among = batch.among
        self.blocks = Blocks.of(plan.tensor.type, batch.stored, batch.source)
        in_python = plan.encoder is Encoder.PYTHON
        self.scanned = scan(self.blocks, encode=in_python, screen=None if in_python else plan.uncertainty)
        count = len(self.blocks)
        self.tally = Tally(blocks=count)
        self.flaws = np.zeros(count, np.uint8)
        self.error = self.scanned.error
        self.sound_error = self.error.copy()
        """The squared error of plain rounding, or of the reference where that is known and larger."""
        self.baseline_error = self.error.copy()
        """The squared error of the reference where there is one, else of plain rounding."""
        self.reference = self.scanned.reference if in_python else np.empty_like(self.blocks.stored)
        self.is_compared = np.zeros(count, np.bool_)
        self.is_differing = np.zeros(count, np.bool_)

    @property
    def rows(self) -> range:
        """Of a chunk that consists of whole rows."""
        per_row = self.plan.blocks_per_row
        return range(int(self.numbers[0]) // per_row, int(self.numbers[-1]) // per_row + 1)

    @property
    def is_finite(self) -> bool:
        """All of its source is."""
        return math.isfinite(self.scanned.signal)

    def inspect_all(self) -> None:
        """Find the flaws that need no reference, in a chunk that was screened."""
        self._inspect(slice(None), self.blocks, self.scanned)

    def inspect(self, indexes: Array) -> None:
        """Screen some blocks, and find their flaws that need no reference."""
        blocks = self.blocks[indexes]
        self._inspect(indexes, blocks, scan(blocks, screen=self.plan.uncertainty))

    def _inspect(self, where: Array | slice, blocks: Blocks, scanned: Scan) -> None:
        plan = self.plan
        if plan.layout is None:
            self.flaws[where] = cast_flaws(blocks.type.dtype, blocks, plan.uncertainty)
            return
        plain_error = plain_rounding_error(plan.layout, scanned.peaks)
        damage = damage_flaws(plan.layout, blocks, scanned, plain_error, with_imatrix=plan.with_imatrix)
        self.flaws[where] = damage | scanned.flaws
        self.sound_error[where] = plain_error
        self.baseline_error[where] = plain_error

    def compare(self, where: Array | slice) -> Array:
        """Compare blocks with `reference`, and list the blocks that differ."""
        differences, differing = compare(self.blocks.stored[where], self.reference[where])
        if not isinstance(where, slice):
            differing = where[differing]
        self.tally.differences += differences
        self.is_compared[where] = True
        self.is_differing[differing] = True
        return differing

    def measure_reference(self, indexes: Array) -> Blocks:
        """Record the reference's own error in these blocks, and give its blocks."""
        reference = Blocks(self.blocks.type, self.reference, self.blocks.source)[indexes]
        error = scan(reference).error
        self.baseline_error[indexes] = error
        self.sound_error[indexes] = np.fmax(self.sound_error[indexes], error)
        return reference

    def count_sample(self, is_reproduced: Array) -> None:
        """Tally how many of the blocks compared so far the reference reproduces. Any encoder does so for zeros."""
        in_sample = self.is_compared.copy()
        exact = np.flatnonzero(self.error == 0)
        in_sample[exact] &= self.blocks.source[exact].any(axis=1)
        self.tally.sample_blocks = int(np.count_nonzero(in_sample))
        self.tally.reproduced_blocks = int(np.count_nonzero(in_sample & is_reproduced))

    def finish(self) -> Tally:
        """Add up what is known of the blocks."""
        tally = self.tally
        scanned = self.scanned
        sound_error = self.sound_error
        if not self.is_finite:
            is_finite = np.isfinite(sum_of_squares(self.blocks.widen_source()))
            self._excuse(~is_finite)
            scanned = scan(self.blocks[np.flatnonzero(is_finite)])
            sound_error = sound_error[is_finite]
        tally.signal = scanned.signal
        if self.plan.layout and self.plan.layout.refits_scale:
            tally.decoded_power = float(scanned.decoded_power.sum(dtype=np.float64))
        tally.error = float(scanned.error.sum(dtype=np.float64))
        tally.sound_error = float(sound_error.sum(dtype=np.float64))
        if tally.differences.differing_blocks:
            tally.worst_differing = self._worst(np.flatnonzero(self.is_differing))
        if np.count_nonzero(self.flaws):
            self._count_flaws()
        return tally

    def _excuse(self, is_not_finite: Array) -> None:
        """No quantized block can hold NaN or infinity, so it is unjudged unless the reference is the same."""
        if self.plan.layout is None:
            return
        self.flaws[is_not_finite] = 0
        equals_reference = self.is_compared & ~self.is_differing
        self.tally.unjudged_blocks = int(np.count_nonzero(is_not_finite & ~equals_reference))

    def _count_flaws(self) -> None:
        tally = self.tally
        counts = np.bincount(self.flaws)
        for combination in np.flatnonzero(counts[1:]) + 1:
            tally.flawed[Flaw(int(combination))] = int(counts[combination])
        for flaw in Flaw:
            if tally.count(flaw):
                tally.worst[flaw] = self._worst(np.flatnonzero(self.flaws & flaw.value))
        lost = np.flatnonzero(self.flaws & LOST.value)
        tally.lost_columns.update((self.numbers[lost] % self.plan.blocks_per_row).tolist())

    def _worst(self, indexes: Array) -> Example:
        error = self.error[indexes]
        baseline = self.baseline_error[indexes]
        ratios = np.where(error == baseline, 1, error / baseline)
        ratios[np.isnan(ratios)] = np.inf
        worst = int(indexes[ratios.argmax()])
        reference = None
        if self.is_compared[worst]:
            stored = self.reference[worst : worst + 1]
            reference = ReferenceBlock(stored.tobytes(), codecs.decode(self.plan.tensor.type, stored)[0].copy())
        return Example(
            index=int(self.numbers[worst]),
            error_ratio=float(np.sqrt(ratios.max())),
            source=self.blocks.source[worst].astype(np.float32),
            decoded=self.blocks[worst : worst + 1].decode()[0],
            stored=self.blocks.stored[worst].tobytes(),
            reference=reference,
        )
