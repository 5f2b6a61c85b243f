"""Many tiny weights of one form are checked as one array, since for each alone the calls cost more than the work."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from validator.tensors.lazy import CHUNK
from validator.weights.correspond import Counterpart
from validator.weights.measure import HALF_STEP, GridComparison, sqnr
from validator.weights.scales import coarse_below
from validator.weights.screen import missed_by, rounding_of
from validator.weights.verdict import State, Verdict

# Weights. Fewer of one form are quicker one by one.
WORTHWHILE = 16
# Values. Beyond this the work outweighs the calls.
MAX_STACKED = 2**14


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
    rounding = rounding_of(comparison)
    if rounding is None or not stored.group:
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
        misses = missed_by(rounding, stored.grid.levels, error, codes).reshape(len(batch), -1).max(1).tolist()
        for each, missed, signal, noise in zip(batch, misses, signals, noises, strict=True):
            quality = sqnr(signal, noise)
            if missed <= rounding.limit and quality is not None and quality >= least_sqnr:
                each.verdict = Verdict(State.EXACT, quality, missed if stored.grid.uniform else HALF_STEP)
