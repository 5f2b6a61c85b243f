"""Looks among a checkpoint's candidates for those that fit a slot, by shape and by a sample of values."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from validator.architectures.config import ModelConfig, Setting
from validator.architectures.families import family_of
from validator.bridges.onnx.candidates import PLUS_ONE, Candidate
from validator.bridges.onnx.slots import Role, Slot
from validator.bridges.samples import MAX_COMPARISONS, MAX_DISTANCE, MIN_VALUES, SampleIndex, read_corner
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.tensors.lazy import Array, Shape, Window

# A model has a table for each of its towers at most.
MAX_POSITION_TABLES = 8
_POSITION_TABLE = re.compile(r"position|pos_emb|wpe")


@dataclass(frozen=True)
class Found:
    candidate: Candidate
    distance: float
    is_unique: bool
    """No other candidate fits too."""

    @property
    def fits(self) -> bool:
        return self.distance < MAX_DISTANCE


class Search:
    def __init__(self, candidates: Sequence[Candidate], config: ModelConfig) -> None:
        self._family = family_of(config)
        self._context = config.count(Setting.CONTEXT_LENGTH)
        self._by_shape: dict[Shape, list[Candidate]] = {}
        for candidate in candidates:
            self._by_shape.setdefault(candidate.values.shape, []).append(candidate)
        self._position_tables = [each for each in candidates if _POSITION_TABLE.search(each.name)][:MAX_POSITION_TABLES]
        self._pools: dict[tuple[Shape, Role], tuple[list[Candidate], SampleIndex]] = {}
        self._comparisons_left = MAX_COMPARISONS
        self.sample = lru_cache(maxsize=4)(_sample)

    def fitting(self, candidates: Iterable[Candidate], slot: Slot) -> list[Candidate]:
        """Keep the candidates that could stand in the slot, laid out as it is."""
        laid_out = (self._laid_out(candidate, slot) for candidate in candidates if self._suits_role(candidate, slot))
        return [candidate for candidate in laid_out if candidate]

    def _laid_out(self, candidate: Candidate, slot: Slot) -> Candidate | None:
        if candidate.shape == slot.shape:
            return candidate
        if len(candidate.shape) != 2 or len(slot.shape) != 2:
            return None
        if candidate.shape[::-1] == slot.shape:
            return _transposed(candidate)
        may_be_cut = _POSITION_TABLE.search(candidate.name) and not slot.is_layer_weight
        return self._positions(candidate, *slot.shape) if may_be_cut else None

    def _positions(self, table: Candidate, rows: int, width: int) -> Candidate | None:
        """An export with a fixed sequence length keeps only the positions that it reaches."""
        if table.shape[0] - 2 == self._context:  # BART and OPT count from 2
            start = 2
        else:  # an image model may add the first row to its class token
            start = int(len(table.sources[0].shape) == 3 and rows == table.shape[0] - 1)
        if width != table.shape[1] or start + rows > table.shape[0]:
            return None
        return replace(table, values=Window(table.values, ((start, start + rows), (0, width))), how="cut")

    def _suits_role(self, candidate: Candidate, slot: Slot) -> bool:
        """Where a norm multiplies by 1 + its weight, the graph either adds the one or has it folded in."""
        if candidate.reader:
            return candidate.reader == slot.layer.kind
        is_offset = candidate.how == PLUS_ONE
        if slot.role is not Role.GAIN:
            return not is_offset
        return is_offset or 0 in self._family.gain_offsets(candidate.name)

    def of_shape(self, slot: Slot) -> list[Candidate]:
        return self._pool(slot)[0]

    def _pool(self, slot: Slot) -> tuple[list[Candidate], SampleIndex]:
        key = (slot.shape, slot.role)
        if key not in self._pools:
            shapes = dict.fromkeys((slot.shape, slot.shape[::-1]))
            same_shape = [candidate for shape in shapes for candidate in self._by_shape.get(shape, ())]
            pool = self.fitting(dict.fromkeys([*same_shape, *self._position_tables]), slot)
            self._pools[key] = (pool, SampleIndex([candidate.values for candidate in pool]))
        return self._pools[key]

    def by_value(self, slot: Slot) -> Found | None:
        """Find the candidate that the slot's values are a rounding of, if any."""
        pool, index = self._pool(slot)
        sample = self.sample(slot) if pool and slot.constant.size >= MIN_VALUES else None
        if sample is None:
            return None
        if found := self._close_match(sample, pool, index):
            return found
        is_square = slot.shape == (slot.shape[0],) * 2
        found = self._close_match(sample.T, pool, index) if is_square else None
        # A bare parameter may be used either way round. A module's weight is judged as it is, and found transposed.
        if found and not found.candidate.name.endswith("weight"):
            return replace(found, candidate=_transposed(found.candidate))
        return found

    def _close_match(self, sample: Array, candidates: Sequence[Candidate], index: SampleIndex) -> Found | None:
        found = self._nearest(sample, candidates, index)
        return found if found and found.fits else None

    def nearest(self, slot: Slot, candidates: Sequence[Candidate]) -> Found | None:
        sample = self.sample(slot) if candidates else None
        if sample is None:
            return None
        return self._nearest(sample, candidates, SampleIndex([candidate.values for candidate in candidates]))

    def distances(self, slot: Slot, candidates: Sequence[Candidate]) -> Array:
        sample = self.sample(slot)
        if sample is None or not self._afford(len(candidates)):
            return np.full(len(candidates), np.inf)
        return SampleIndex([candidate.values for candidate in candidates]).distances(sample)

    def _nearest(self, sample: Array, candidates: Sequence[Candidate], index: SampleIndex) -> Found | None:
        if not self._afford(len(candidates)):
            return None
        distances = index.distances(sample)
        best = int(distances.argmin())
        fitting = int(np.count_nonzero(distances < MAX_DISTANCE))
        return Found(candidates[best], float(distances[best]), is_unique=fitting <= 1)

    def _afford(self, comparisons: int) -> bool:
        self._comparisons_left -= comparisons
        return self._comparisons_left >= 0


def _sample(slot: Slot) -> Array | None:
    if slot.encoded is None:
        return None
    try:
        return read_corner(slot.encoded)
    except DECODE_ERRORS:
        return None


def _transposed(candidate: Candidate) -> Candidate:
    return candidate.viewed(lambda values: values.transposed((1, 0)))
