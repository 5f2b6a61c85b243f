"""Streams a tensor and its source, a chunk at a time, and tallies their blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import lcm

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import compare
from validator.formats.gguf.blocks.layouts import LAYOUTS, Layout
from validator.formats.gguf.evidence.flaws import DEFECTS, Blocks, Flaw, block_flaws, cast_flaws, noisy, power
from validator.formats.gguf.evidence.tally import Example, Tally
from validator.formats.gguf.file.imatrix import Imatrix
from validator.formats.gguf.file.reader import Tensor
from validator.formats.gguf.file.types import F16, TensorType
from validator.formats.gguf.reference.libggml import Libggml, LibraryError
from validator.tensors.lazy import CHUNK, Array

# Fused multiply-add sends a search down another path, to a block with up to 1.25 times the error.
REFERENCE_RATIO = 1.5
# libggml is also asked about this many rows of a chunk that look wrong; if it clears them, about all.
SECOND_OPINIONS = 4
# float32 arithmetic in another order moves a scale by a few units in the last place, before it is stored.
SCALE_WOBBLE = 2.0**-20


@dataclass(frozen=True)
class Plan:
    """How a tensor whose type changed is compared."""

    source: Tensor
    tensor: Tensor
    library: Libggml | None = None
    """Decodes what Python cannot."""
    encoder: str | None = None
    """`python` for every row, or `libggml` for every `stride`th."""
    imatrix: Imatrix | None = None
    stride: int = 1
    steered: bool = False
    """An importance matrix may have shaped its bytes."""
    informed: bool = True
    """As far as the file tells, the reference is given all that its encoder was."""

    @property
    def layout(self) -> Layout | None:
        """None for a float type."""
        return LAYOUTS.get(self.tensor.type.name)

    @property
    def width(self) -> int:
        """A row. One that is longer than a chunk is cut into blocks, which only an importance matrix would notice."""
        row = self.tensor.shape[0]
        return row if row <= CHUNK else lcm(self.source.type.block, self.tensor.type.block)

    @property
    def rows(self) -> int:
        return self.tensor.elements // self.width

    @property
    def matrix_rows(self) -> int:
        return self.tensor.shape[1] if self.imatrix and len(self.tensor.shape) > 2 else self.rows

    def decode(self, kind: TensorType, blocks: Array) -> Array:
        if codecs.can_decode(kind):
            return codecs.decode(kind, blocks)
        assert self.library is not None
        return self.library.decode(kind, blocks)

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The first row and the number of rows. No chunk spans two experts, whose importance differs."""
        while start < stop:
            count = min(CHUNK // self.width, stop - start, self.matrix_rows - start % self.matrix_rows)
            yield start, count
            start += count


def measure(plan: Plan, start: int, stop: int) -> Tally:
    """Tally a range of rows. Raises LibraryError only if the library was needed for decoding."""
    total = Tally()
    with np.errstate(all="ignore"):
        for first, count in plan.chunks(start, stop):
            total.add(_Chunk(plan, first, count).tally())
    return total


def _read(tensor: Tensor, start: int, count: int) -> Array:
    return tensor.blocks(start // tensor.type.block, count // tensor.type.block)


class _Chunk:
    """Arrays have an entry for each block."""

    def __init__(self, plan: Plan, first: int, rows: int) -> None:
        self.plan, self.first, self.rows = plan, first, rows
        self.kind, span = plan.tensor.type, (first * plan.width, rows * plan.width)
        self.per_row = plan.width // self.kind.block
        self.stored = _read(plan.tensor, *span)
        self.source = plan.decode(plan.source.type, _read(plan.source, *span)).reshape(-1, self.kind.block)
        self.decoded = plan.decode(self.kind, self.stored)
        self.signal, self.error = power(self.source), power(self.source - self.decoded)
        self.result = Tally(blocks=len(self.stored))
        self.flaws = np.zeros(len(self.stored), np.uint8)
        self.expected = self.error.copy()
        self.reference = np.empty_like(self.stored)
        self.compared = np.zeros(len(self.stored), np.bool_)
        self.differing = np.zeros(len(self.stored), np.bool_)
        self.baseline = self.error.copy()
        """The squared error of the reference block where there is one, else `expected`."""

    def tally(self) -> Tally:
        plan, finite = self.plan, np.isfinite(self.signal)
        if plan.encoder == "python":
            self._by_python()
        else:
            self._inspect(slice(None))
            self.flaws &= DEFECTS.value  # nothing is exact without a reference
            if plan.encoder == "libggml" and finite.all():  # its encoders abort on NaN
                with contextlib.suppress(LibraryError):  # the step reports it
                    self._by_library()
        result = self.result
        if plan.layout and not finite.all():
            self.flaws[~finite] = 0
            result.unjudged = int(np.count_nonzero(~finite & (self.differing | ~self.compared)))
        counted = slice(None) if finite.all() else finite
        result.signal, result.error, result.expected, result.decoded_power = (
            float(values[counted].sum(dtype=np.float64))
            for values in (self.signal, self.error, self.expected, power(self.decoded))
        )
        if self.differing.any():
            result.worst_differing = self._worst(np.flatnonzero(self.differing))
        if self.flaws.any():
            result.flawed.update({flaws: int(n) for flaws, n in enumerate(np.bincount(self.flaws)) if flaws and n})
            for flaw in Flaw:
                if len(blocks := np.flatnonzero(self.flaws & flaw.value)):
                    result.worst[flaw] = self._worst(blocks)
            lost = np.flatnonzero(self.flaws & (Flaw.ERASED | Flaw.NOISY).value)
            result.lost_columns.update((lost % self.per_row).tolist())
        return result

    def _inspect(self, at: slice | Array) -> None:
        layout, source_type, steered = self.plan.layout, self.plan.source.type, self.plan.steered
        blocks = Blocks(self.stored[at], self.source[at], self.decoded[at])
        if layout is None:
            self.flaws[at] = cast_flaws(self.kind, source_type, blocks.source, blocks.decoded)
            return
        flaws, expected = block_flaws(layout, source_type, steered, blocks)
        flaws[noisy(layout, steered, self.error[at], expected, self.signal[at])] |= Flaw.NOISY.value
        self.flaws[at], self.expected[at], self.baseline[at] = flaws, expected, expected

    def _compare(self, at: slice | Array, reference: Array) -> Array:
        """Record the reference for these blocks, and give the indexes of those that differ from it."""
        differences, positions = compare(self.stored[at], reference)
        self.result.differences = self.result.differences.plus(differences)
        self.result.rows_compared += differences.blocks // self.per_row
        self.reference[at], self.compared[at] = reference, True
        differing: Array = positions if isinstance(at, slice) else at[positions]
        self.differing[differing] = True
        return differing

    def _reference_error(self, at: Array) -> Array:
        residual = self.source[at] - self.plan.decode(self.kind, self.reference[at])
        self.baseline[at] = power(residual)
        self.expected[at] = np.fmax(self.expected[at], self.baseline[at])
        return np.asarray(residual)

    def _by_python(self) -> None:
        """These encoders search nothing: builds differ only in ties."""
        at = self._compare(slice(None), codecs.encode(self.kind, self.source))
        if len(at):
            self._inspect(at)
            self._reference_error(at)
            if self.plan.layout:
                self.flaws[self._other_scale(self.plan.layout, at)] |= Flaw.INEXACT.value
        witnesses = self.signal > 0
        self.result.witnesses = int(np.count_nonzero(witnesses))
        self.result.agreeing = int(np.count_nonzero(witnesses & (self.flaws == 0)))

    def _other_scale(self, layout: Layout, at: Array) -> Array:
        """Those of the blocks whose scale or offset is not the reference's."""

        source_type = self.plan.source.type

        def fields(blocks: Array) -> Array:
            assert layout.scales is not None
            return np.asarray(np.abs(np.hstack([part for part in layout.scales(blocks) if part is not None])))

        def differs(at: Array, reference: Array) -> Array:
            # A subnormal scale moves by a unit if the weight behind it was first rounded to an F16 source.
            apart = np.abs(fields(self.stored[at]) - fields(reference))
            tiny = (fields(reference) < 2.0**F16.min_exponent) & (source_type == F16)
            return np.asarray(at[~(apart <= 2 * layout.underflow * tiny).all(axis=1)])

        at = at[self.error[at] > 0]  # a block that holds its source exactly may do so with any scale
        if len(at):
            at = differs(at, self.reference[at])
        # A scale that is a power of two also jumps where rounding to the source's type reached the next one.
        wobble = SCALE_WOBBLE + (0 if layout.halves else source_type.roundoff)
        # Where most blocks differ nothing is demanded exactly, and two more encodings would be wasted.
        for factor in (1 - wobble, 1 + wobble):
            if 0 < len(at) <= max(len(self.stored) // 2, 8):
                at = differs(at, codecs.encode(self.kind, self.source[at] * np.float32(factor)))
        return at

    def _by_library(self) -> None:
        sampled = np.arange(-self.first % self.plan.stride, self.rows, self.plan.stride)
        doubtful = np.setdiff1d(np.flatnonzero(self.flaws) // self.per_row, sampled)
        self._encode_rows(sampled)
        witnesses = self.compared & (self.signal > 0)
        self.result.witnesses = int(np.count_nonzero(witnesses))
        self.result.agreeing = int(np.count_nonzero(witnesses & ~self.differing))
        self._encode_rows(doubtful[:SECOND_OPINIONS])
        if not self.flaws.reshape(self.rows, -1)[doubtful[:SECOND_OPINIONS]].any():
            self._encode_rows(doubtful[SECOND_OPINIONS:])

    def _encode_rows(self, rows: Array) -> None:
        """A block that libggml reproduces is sound, whatever it looks like."""
        plan, importance = self.plan, None
        if plan.library is None or not len(rows):
            return
        if plan.imatrix:
            importance = plan.imatrix.vector(plan.tensor.name, plan.width, self.first // plan.matrix_rows)
        reference = plan.library.encode(self.kind, self.source.reshape(self.rows, -1)[rows], importance)
        at = self._compare((rows[:, None] * self.per_row + np.arange(self.per_row)).reshape(-1), reference)
        same = self.compared & ~self.differing
        self.flaws[same] = 0
        self.expected[same] = np.fmax(self.expected[same], self.error[same])
        if len(at):
            plain = self.expected[at]
            residual = self._reference_error(at)
            # Where the reference happens to be nearly exact, a ratio to it says nothing.
            worse = ~(self.error[at] <= REFERENCE_RATIO**2 * np.fmax(self.baseline[at], plain / 4))
            # The encoders minimize an error that favours large or important weights, so that must be worse too.
            source = self.source[at]
            emphasis = (
                np.abs(source)
                if importance is None
                else np.sqrt(importance.reshape(self.per_row, -1)[at % self.per_row])
            )
            found = power((source - self.decoded[at]) * emphasis)
            worse &= ~(found <= REFERENCE_RATIO**2 * power(residual * emphasis))
            self.flaws[at[worse]] |= Flaw.INEXACT.value

    def _worst(self, blocks: Array) -> Example:
        ratios = np.where(self.error[blocks] == self.baseline[blocks], 1, self.error[blocks] / self.baseline[blocks])
        ratios[np.isnan(ratios)] = np.inf
        at = int(blocks[ratios.argmax()])
        reference = self.reference[at : at + 1] if self.compared[at] else None
        return Example(
            self.first * self.per_row + at,
            float(np.sqrt(ratios.max())),
            self.source[at].copy(),
            self.decoded[at].copy(),
            self.stored[at].tobytes(),
            None if reference is None else reference.tobytes(),
            None if reference is None else self.plan.decode(self.kind, reference)[0].copy(),
        )
