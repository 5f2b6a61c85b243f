"""Many tiny weights of one form are checked as one array, since for each alone the calls cost more than the work."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from validator.tensors.lazy import CHUNK, Array
from validator.weights.correspond import Counterpart
from validator.weights.measure import HALF_STEP, GridComparison, sqnr
from validator.weights.scales import coarse_below
from validator.weights.screen import nearest_limit
from validator.weights.verdict import State, Verdict

# Weights. Fewer of one form are quicker one by one.
WORTHWHILE = 16
# Values. Beyond this the work outweighs the calls.
MAX_STACKED = 2**14
_EXPONENT_BITS = 0x7F800000


def measure_stacked(pairs: Sequence[Counterpart]) -> None:
    """Give a verdict to those that are exactly rounded, with nothing clipped. The others must take the usual way."""
    groups: dict[Hashable, list[Counterpart]] = {}
    for each in pairs:
        if 0 < each.size <= MAX_STACKED and (form := each.form()):
            groups.setdefault(form, []).append(each)
    for group in groups.values():
        # The first takes the usual way, which shows that the form can be decoded.
        if len(group) >= WORTHWHILE and (group[0].verdict.sound or group[0].has_failed):
            _measure_group(group)


def _measure_group(group: list[Counterpart]) -> None:
    first = group[0]
    comparison = GridComparison(first.pair)
    stored = comparison.stored
    is_float_grid = stored.dtype.is_float and stored.zero is None
    if not (stored.grid.uniform or is_float_grid) or stored.grid.levels or not stored.group or stored.dtype.bits > 16:
        return
    least_sqnr = coarse_below(stored)
    batch_size = max(1, CHUNK // first.size)
    for start in range(1, len(group), batch_size):
        batch = group[start : start + batch_size]
        expected, codes, scales, zeros = first.stacked(batch)
        error = (codes if zeros is None else codes - zeros) * scales - expected
        rows = (part.reshape(len(batch), -1) for part in (expected, error))
        signals, noises = (np.einsum("ij,ij->i", row, row).tolist() for row in rows)
        error /= scales
        if is_float_grid:
            error /= _gaps(comparison, codes - error)
        max_steps = np.abs(error, out=error).reshape(len(batch), -1).max(1).tolist()
        limit = _float_limit(comparison) if is_float_grid else nearest_limit(comparison)
        for each, steps, signal, noise in zip(batch, max_steps, signals, noises, strict=True):
            quality = sqnr(signal, noise)
            if steps <= limit and quality is not None and quality >= least_sqnr:
                each.verdict = Verdict(State.EXACT, quality, HALF_STEP if is_float_grid else steps)


def _gaps(comparison: GridComparison, positions: Array) -> Array:
    """A float grid's step is a fixed share of the power of two below a position, which is its exponent's bits alone."""
    dtype = comparison.stored.dtype
    powers = (positions.view(np.int32) & _EXPONENT_BITS).view(np.float32)
    return np.asarray(np.clip(powers, 2.0**dtype.min_exponent, dtype.largest) * np.float32(2 * dtype.roundoff))


def _float_limit(comparison: GridComparison) -> float:
    """A position is under twice that power, and its slack is a share of it."""
    return HALF_STEP + comparison.relative_slack / comparison.stored.dtype.roundoff
