"""Says what is wrong with a tensor, and which of the usual causes fits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from math import prod

import numpy as np

from validator.tensors.dtypes import FLOAT16
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import CHUNK, Array, Box, Lazy, Mapped, Shape, boxes
from validator.weights.decide import FEW, Verdict
from validator.weights.deviation import by_block, tiles
from validator.weights.measure import Comparison

# onnxconverter-common clamps to 1e4 by default, and onnxruntime to float16's largest number.
CLAMPS = (1e4, FLOAT16.largest)
# A run of this many codes does not recur by chance, even at two bits.
NEEDLE = 32
PERMUTED = "scales permuted: they are the right scales in the wrong order"
CLAMPED = "clamped to the float16 range"


def describe(verdict: Verdict, comparison: Comparison, stored_shape: Shape, bits: int | None = None) -> str:
    found = verdict.deviation
    if found is None or found.worst is None:
        return "it is not a faithful quantization"
    worst, shape = found.worst, comparison.found.shape
    index = worst.position
    if shape != stored_shape and prod(shape) == prod(stored_shape):
        index = tuple(map(int, np.unravel_index(np.ravel_multi_index(index, shape), stored_shape))) if index else ()
    sample = f"found {_numbers(worst.found)}, expected {_numbers(worst.expected)}"
    if comparison.found.is_float:
        flipped = f" ({bits:,} bit{'s' * (bits != 1)})" if bits else ""
        return f"{found.off:,} of {found.count:,} values differ{flipped}; at {list(index)}: {sample}"
    bad = found.far_blocks or found.off_blocks
    quality = "" if verdict.sqnr_db is None else f", SQNR {verdict.sqnr_db:.1f} dB"
    return (
        f"{bad:,} of {found.blocks:,} blocks ({bad / found.blocks:.1%}) are bad, up to {found.max_steps:.3g} steps "
        f"off where rounding allows 0.5{quality}; the worst is at {list(index)}: {sample}"
    )


def _numbers(values: list[float]) -> str:
    return "[" + ", ".join(f"{value:.8g}" if len(values) == 1 else f"{value:.4g}" for value in values) + "]"


def differing_bits(found: Lazy, expected: Lazy) -> int:
    """Both are arrays of one float type."""
    total = 0
    for ours, theirs in zip(found.chunks(), expected.chunks(), strict=True):
        left, right = (np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in (ours, theirs))
        total += int(np.bitwise_count(left ^ right).sum())
    return total


def diagnose(verdict: Verdict, comparison: Comparison, others: Iterable[tuple[str, Lazy]]) -> str:
    """The cause, or nothing. `others` are the source's other weights in this layout. Causes are tried on a sample."""
    found = verdict.deviation
    if found is None or found.worst is None:
        return verdict.cause
    if is_clamped(comparison):
        return CLAMPED
    box = next(boxes(comparison.found.shape))

    def fits(codes: Encoded, expected: Lazy = comparison.expected) -> bool:
        trial = Comparison(codes, expected, comparison.source_type, comparison.magnitude)
        trial.ends = comparison.ends  # or it would read the whole tensor
        steps = trial.cells(box).steps
        return bool(np.count_nonzero(steps > 1) <= FEW / 10 * steps.size)

    if not fits(comparison.found):
        if cause := next((cause for cause, mended in _mended(comparison.found) if fits(mended)), None):
            return cause
        if shift := _shift(comparison):
            return f"shifted offset: the data lies {abs(shift):,} values {'early' if shift > 0 else 'late'}"
        for name, other in others:
            # Only the codes may have been exchanged, and the scales left in place.
            if fits(comparison.found, other) or _alike(comparison.found.decode(box), other.full(box)):
                return f"it holds another layer's weights, those of {name}"
    if verdict.other_scales and _scales_permuted(comparison):
        return PERMUTED
    if found.worst.all_zero:
        return "the whole tensor decodes to zero" if not found.products[1] else "that block decodes to zero"
    return verdict.cause


def _alike(found: Array, other: Array) -> bool:
    """So close a correlation among this many values is no accident."""
    return found.size >= NEEDLE and bool(np.corrcoef(found.ravel(), other.ravel())[0, 1] > 1 - FEW)


def is_clamped(comparison: Comparison) -> bool:
    """Whether cutting values off at a converter's limit accounts for all that differs."""
    if not comparison.found.is_float or comparison.found.grid.dtype is not FLOAT16:
        return False

    def cut(limit: float) -> Callable[[Array], Array]:
        return lambda values: np.clip(values, -limit, limit)

    clamped = (Mapped(cut(limit), comparison.expected) for limit in CLAMPS)
    return any(comparison.against(values).rounded() for values in clamped)


class _Swapped(Lazy):
    """Each element exchanged with its neighbour along an axis of even length."""

    __slots__ = ("axis", "inner")

    def __init__(self, inner: Lazy, axis: int) -> None:
        self.inner, self.axis, self.shape = inner, axis, inner.shape

    def read(self, box: Box) -> Array:
        start, stop = box[self.axis]
        pairs = self.inner.full((*box[: self.axis], (start & ~1, stop + 1 & ~1), *box[self.axis + 1 :]))
        return pairs.take((np.arange(start, stop) ^ 1) - (start & ~1), self.axis)


def _mended(found: Encoded) -> Iterator[tuple[str, Encoded]]:
    """Each usual cause, with what the tensor would be if that were undone."""
    shape, dtype, codes = found.shape, found.grid.dtype, found.codes
    if dtype.bits == 4:
        swaps: list[Lazy] = [_Swapped(codes, axis) for axis, size in enumerate(shape) if size % 2 == 0]
        if prod(shape) % 2 == 0:
            swaps.append(_Swapped(codes.reshaped((prod(shape),)), 0).reshaped(shape))
        for swapped in swaps:
            yield "nibbles swapped: the first of two values belongs in the low nibble", found._replace(codes=swapped)
    if found.grid.uniform and dtype.bits <= 16:
        half, signed = 2 ** (dtype.bits - 1), dtype.kind == "int"

        def reread(values: Array) -> Array:
            wide = values.astype(np.int32)
            return np.asarray(wide % (2 * half) if signed else (wide + half) % (2 * half) - half)

        cause = "unsigned codes are read as signed" if signed else "signed codes are read as unsigned"
        for zero in (found.zero and Mapped(reread, found.zero), found.zero, None):
            yield cause, found._replace(codes=Mapped(reread, codes), zero=zero)
        flipped = Mapped(lambda values: reread(values) + (-half if signed else half), codes)
        yield "the top bit of every code is flipped, as between signed and unsigned", found._replace(codes=flipped)
    long_axes = sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -shape[axis])
    for first, second in combinations(sorted(long_axes[: 4 if prod(shape) <= CHUNK else 2]), 2):
        perm = list(range(len(shape)))
        perm[first], perm[second] = second, first
        turned = tuple(shape[axis] for axis in perm)
        if turned == shape:
            yield "transposed: its rows and columns are exchanged", found.transposed(perm)
            yield "wrong axis: the scales run along the other one", found.transposed(perm)._replace(codes=codes)
        for other in (codes.reshaped(turned).transposed(perm), codes.transposed(perm).reshaped(shape)):
            yield "transposed: the codes are stored in the other order", found._replace(codes=other)


def _shift(comparison: Comparison) -> int:
    """By how many values the right codes are displaced, in either order of storage; 0 if they are not."""
    rank = len(comparison.found.shape)
    for perm in [(0, 1), (1, 0)] if rank == 2 else [tuple(range(rank))]:
        found, expected = comparison.found.transposed(perm), comparison.expected.transposed(perm)
        box = next(boxes(found.shape, CHUNK // 2))
        trial = Comparison(found, expected)
        trial.ends = comparison.ends
        cells = trial.cells(box)
        right = found.grid.nearest(cells.position + cells.zero).astype(np.float32).ravel() + 0.0
        stored = (cells.codes + cells.zero).astype(np.float32).ravel() + 0.0
        length = min(NEEDLE, len(stored) // 3)
        for start in (len(stored) // 2 - length // 2, 0) if length >= 4 else ():
            needle = stored[start : start + length]
            at = right.tobytes().find(needle.tobytes()) if needle.min() < needle.max() else -1
            if at >= 0 and at % 4 == 0 and at // 4 != start:
                return at // 4 - start
    return 0


def _scales_permuted(comparison: Comparison) -> bool:
    """Work out the scale that each group's codes imply, and see whether those are the stored ones, reordered."""
    found = comparison.found
    if found.scale is None or not found.group or found.group == found.shape or prod(found.group) > CHUNK:
        return False
    if prod(found.shape) > 4 * CHUNK * prod(found.group):  # every scale is held in memory
        return False
    implied, stored, bounds = [], [], []
    for box in tiles(found.shape, found.group):
        cells, scale = comparison.cells(box), np.abs(found.scale.full(box))
        sums = [by_block(part, found.group).ravel() for part in (cells.codes * cells.expected, cells.codes**2)]
        implied.append(np.abs(sums[0] / sums[1]))
        # Rounding errors of 1/sqrt(12) of a step blur each estimate by this share; allow four times that.
        bounds.append(4 / np.sqrt(12 * sums[1]))
        stored.append(by_block(scale, found.group, np.maximum).ravel())
    right, used, bound = (np.concatenate(parts) for parts in (implied, stored, bounds))
    right = np.where(np.isfinite(right), right, used)
    typical = float(np.median(bound))
    misplaced = np.abs(right / used - 1) > bound
    if np.count_nonzero(misplaced) < 2:
        return False
    return bool(np.quantile(np.abs(np.sort(right) / np.sort(used) - 1), 1 - FEW) <= typical) and _gain(right, used)


def _gain(right: Array, used: Array) -> bool:
    """Sorting must take away most of the difference, or any two sets of like scales would pass."""
    return bool(np.abs(np.sort(right) - np.sort(used)).sum() < np.abs(right - used).sum() / 3)
