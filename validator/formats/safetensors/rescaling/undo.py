"""Finds the factors that a quantizer moved between layers, and proves that each one cancels.

A norm's factor is the ratio of its two gains. The factor between two matrices is stored nowhere, so it is estimated
from both. Either way one factor goes into the expected values of both sides, and the judge holds every weight to them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from validator.architectures.config import ModelConfig
from validator.formats.safetensors.match.types import Match, Matching
from validator.formats.safetensors.modules import leaf, parent
from validator.formats.safetensors.rescaling.estimate import (
    COLUMNS,
    EXTREME_SIGMAS,
    ROWS,
    TYPICAL_SIGMAS,
    Estimate,
    estimate_factors,
    pooled,
)
from validator.formats.safetensors.rescaling.gains import gain_offsets, gain_ratio, has_changed
from validator.formats.safetensors.rescaling.scaling import Scaling, scaled
from validator.formats.safetensors.rescaling.wiring import LAST_MATRICES, Block, MatrixLink, NormLink, blocks_of
from validator.tensors.lazy import CHUNK
from validator.weights.thresholds import MAX_FACTOR_DOUBT

# Share of the squared distance. Readers follow a norm if its factor explains most of how they differ from the source.
LEFT_IF_FOLLOWED = 0.5
# Readers that are asked whether they follow a norm: all of a dense block, and some of many experts.
MAX_WITNESSES = 16


@dataclass(frozen=True)
class Mismatch:
    """A matrix whose columns do not undo what happened to the layer that feeds it."""

    feeder: str
    ratio: float
    """By how much its channels are off."""
    feeder_changed: bool
    reader_changed: bool


@dataclass
class Rescaling:
    """All by the names of the stored weights."""

    scalings: dict[str, list[Scaling]] = field(default_factory=dict)
    """What the source's values must be multiplied by."""
    norms: dict[str, bool] = field(default_factory=dict)
    """The rescaled norms, and whether all readers of each are known."""
    mismatches: dict[str, Mismatch] = field(default_factory=dict)
    divisors: set[str] = field(default_factory=set)
    """Tensors that the quantizer added to divide an activation by."""


def find_rescaling(matching: Matching, config: ModelConfig, *, declared: bool) -> Rescaling:
    """`declared` says that the recipe has SmoothQuant or AWQ. Without that, a rescaled norm must show it."""
    search = _Search(matching, config)
    blocks = search.blocks()
    for block in blocks:
        for link in block.norm_links():
            search.undo_norm(link, declared=declared)
    if declared or search.found.norms:
        search.undo_scaled_activations()
        for block in blocks:
            for matrix_link in block.matrix_links(config):
                search.undo_matrices(matrix_link)
            for link in block.norm_links():
                search.check_readers(link)
    return search.found


class _Search:
    def __init__(self, matching: Matching, config: ModelConfig) -> None:
        self.config = config
        self.added = matching.added
        self.matches = {match.stored.name: match for match in matching.matches if match.stored and _is_usable(match)}
        self.found = Rescaling()

    def blocks(self) -> list[Block]:
        weights = {name: match for name, match in self.matches.items() if name.endswith(".weight")}
        return blocks_of({parent(name): match.expected.shape for name, match in weights.items()})

    def _scale(self, name: str, scaling: Scaling) -> None:
        match = self.matches.get(name)
        axis = 0 if scaling.along_rows else -1
        if match and match.expected.shape[axis] == len(scaling.factor):
            self.found.scalings.setdefault(name, []).append(scaling)

    def _estimate(self, module: str, axis: int, *, with_scalings: bool = True) -> Estimate:
        """Estimate the factors that remain between a matrix and its source, after those found so far."""
        name = f"{module}.weight"
        match = self.matches[name]
        assert match.stored is not None
        scalings = [each for each in self.found.scalings.get(name, ()) if with_scalings or each.along_rows]
        expected = scaled(match.expected, scalings)
        return estimate_factors(match.stored.encoded, expected, match.source.value_type, axis=axis)

    def undo_norm(self, link: NormLink, *, declared: bool) -> None:
        norm = self.matches[f"{link.norm}.weight"]
        if not link.readers or not has_changed(norm):
            return
        seen = {reader: self._estimate(reader, COLUMNS) for reader in link.readers[:MAX_WITNESSES]}
        scaling = self._best_gain_ratio(link, list(seen.values()))
        if scaling is None:
            return
        followers = [reader for reader, estimate in seen.items() if _follows(estimate, scaling)]
        if not followers and not (declared and link.is_certain):
            return
        self.found.norms[f"{link.norm}.weight"] = link.is_certain
        self._scale(f"{link.norm}.bias", Scaling(scaling.factor, scaling.tolerance, divides=True))
        for reader in link.readers if link.is_certain else followers:
            self._scale(f"{reader}.weight", scaling)

    def _best_gain_ratio(self, link: NormLink, seen: list[Estimate]) -> Scaling | None:
        """Of the ways to read a norm's weight as a gain, take the one that its readers agree with best."""
        offsets = gain_offsets(self.config, has_bias=f"{link.norm}.bias" in self.matches)
        ratios = (gain_ratio(self.matches[f"{link.norm}.weight"], offset, seen[0]) for offset in offsets)
        return min(filter(None, ratios), key=lambda ratio: min(_distance(each, ratio) for each in seen), default=None)

    def undo_scaled_activations(self) -> None:
        """Where GELU stands between two matrices, AutoAWQ divides its result by a tensor `scales` of its own."""
        for added in self.added:
            if leaf(added.name) != "scales" or not added.is_plain or len(added.shape) != 1:
                continue
            owner = parent(parent(added.name))
            for consumer in (f"{owner}.{name}.weight" for name in LAST_MATRICES):
                if consumer in self.matches and self.matches[consumer].expected.shape[1:] == added.shape:
                    tolerance = np.full(added.shape, added.tensor.dtype.roundoff, np.float32)
                    self._scale(consumer, Scaling(added.tensor.array().astype(np.float32), tolerance))
                    self.found.divisors.add(added.name)

    def undo_matrices(self, link: MatrixLink) -> None:
        rows = self._estimate(link.producer, ROWS)
        columns = self._estimate(link.consumer, COLUMNS)
        producer_changed = _is_rescaled(rows.take(link.rows))
        consumer_changed = _is_rescaled(columns)
        if not producer_changed and not consumer_changed:
            return
        if ratio := rows.take(link.rows).times(columns).mismatch():
            mismatch = Mismatch(f"{link.producer}.weight", ratio, producer_changed, consumer_changed)
            self.found.mismatches[f"{link.consumer}.weight"] = mismatch
            witnesses = [rows.take(link.rows)]
        else:
            witnesses = [rows.take(link.rows), columns.inverse()]
        # Rows that do not feed the consumer, as the queries of a fused matrix, keep the factor 1 exactly.
        both = pooled(witnesses, [link.rows] * len(witnesses), len(rows.log))
        factor = np.exp(both.log).astype(np.float32)
        tolerance = np.minimum(EXTREME_SIGMAS * both.error, MAX_FACTOR_DOUBT).astype(np.float16)
        tolerance[~both.known] = 0
        self._scale(f"{link.producer}.weight", Scaling(factor, tolerance, along_rows=True))
        self._scale(f"{link.producer}.bias", Scaling(factor, tolerance))
        if len(link.rows) != len(factor):
            factor = factor[link.rows]
            tolerance = tolerance[link.rows]
        self._scale(f"{link.consumer}.weight", Scaling(factor, tolerance, divides=True))

    def check_readers(self, link: NormLink) -> None:
        """Look for a factor that is left in a norm's readers. Tuned rounding could hide one from the judge."""
        if not link.is_certain:
            return
        norm = f"{link.norm}.weight"
        for reader in link.readers:
            if ratio := self._estimate(reader, COLUMNS).mismatch():
                reader_changed = _is_rescaled(self._estimate(reader, COLUMNS, with_scalings=False))
                norm_changed = has_changed(self.matches[norm])
                self.found.mismatches[f"{reader}.weight"] = Mismatch(norm, ratio, norm_changed, reader_changed)


def _is_usable(match: Match) -> bool:
    stored = match.stored
    if stored is None or stored.obstacle or match.source.obstacle or stored.shape != match.expected.shape:
        return False
    is_float = match.source.value_type.is_wide_float and (stored.layer is not None or stored.tensor.dtype.is_float)
    return is_float and len(stored.shape) in (1, 2) and 0 < min(stored.shape) <= max(stored.shape) <= CHUNK


def _distance(estimate: Estimate, scaling: Scaling) -> float:
    """How far an estimate lies from a factor, in squared standard errors."""
    return Estimate(estimate.log - np.log(scaling.factor), estimate.error).distance_from_one


def _follows(estimate: Estimate, scaling: Scaling) -> bool:
    return estimate.is_informative and _distance(estimate, scaling) < LEFT_IF_FOLLOWED * estimate.distance_from_one


def _is_rescaled(estimate: Estimate) -> bool:
    return estimate.is_informative and estimate.distance_from_one > TYPICAL_SIGMAS**2
