"""Narrowing many candidates to the few that share runs with a model, without fitting the model to each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from validator.formats.sketch import RUN_LENGTH, Run
from validator.tensors.lazy import Array

# Rounding turns the signs of the values nearest to a run's mean, so both signs of this many are looked up.
UNSURE_SIGNS = 5

_BITS = 1 << np.arange(RUN_LENGTH)
_ALL_SIGNS = 2**RUN_LENGTH - 1
_SUBSETS = np.arange(2**UNSURE_SIGNS)[:, None] >> np.arange(UNSURE_SIGNS) & 1


class RunIndex:
    """The runs of several owners, filed by which of their values lie above their mean."""

    def __init__(self, runs_by_owner: Sequence[Sequence[Run]]) -> None:
        directions = _directions([run for runs in runs_by_owner for run in runs])
        owners = np.repeat(np.arange(len(runs_by_owner)), [len(runs) for runs in runs_by_owner])
        keys = _unsigned((directions > 0) @ _BITS)
        order = np.argsort(keys)
        self._keys, self._directions, self._owners = keys[order], directions[order], owners[order]

    def owners_of(self, runs: Sequence[Run], min_correlation: float) -> set[int]:
        """Find the owners that have a run like one of these."""
        found: set[int] = set()
        for direction in _directions(runs):
            unsure = _BITS[np.argsort(np.abs(direction))[:UNSURE_SIGNS]]
            keys = _unsigned((direction > 0) @ _BITS ^ _SUBSETS @ unsure)
            starts, stops = np.searchsorted(self._keys, keys), np.searchsorted(self._keys, keys, "right")
            counts = stops - starts
            near = np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())
            is_alike = np.abs(self._directions[near] @ direction) >= min_correlation
            found.update(self._owners[near[is_alike]].tolist())
        return found


def _directions(runs: Sequence[Run]) -> Array:
    values = np.array([run.values for run in runs]).reshape(-1, RUN_LENGTH)
    centered = values - values.mean(axis=1, keepdims=True)
    directions: Array = centered / np.linalg.norm(centered, axis=1, keepdims=True)
    return directions


def _unsigned(keys: Array) -> Array:
    """File a run and its negative together, since a folded scale may be negative."""
    return np.asarray(np.minimum(keys, keys ^ _ALL_SIGNS))
