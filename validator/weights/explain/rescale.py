"""SmoothQuant and AWQ move a factor for each channel from one layer into the next. Links by name prove that it cancels.

A norm's factor is the ratio of its two gains. The factor between two matrices is stored nowhere, so it is estimated
from both. Either way one factor goes into the expected values of both sides, and the judge holds every weight to them.
Where there is a graph, `Correspondence.trace` does this work.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from validator.rules.safetensors import RESCALING_MISMATCH
from validator.tensors.dtypes import BFLOAT16, FLOAT16
from validator.tensors.encoded import Grid
from validator.tensors.lazy import CHUNK
from validator.weights.correspond import Correspondence, Counterpart
from validator.weights.diagnose import as_codes
from validator.weights.excuse import SMOOTHED, Excuse, Grounds
from validator.weights.explain.estimate import COLUMNS, EXTREME_SIGMAS, ROWS, Estimate, estimate_factors, pooled
from validator.weights.pair import WeightPair
from validator.weights.scaling import Scaling, rescaled, scaled
from validator.weights.thresholds import MAX_FACTOR_DOUBT

if TYPE_CHECKING:
    from validator.architectures.links import Link

# Share of the squared distance. Readers follow a norm if its factor explains most of how they differ from the source.
LEFT_IF_FOLLOWED = 0.5
# Readers that are asked whether they follow a norm: all of a dense block, and some of many experts.
MAX_WITNESSES = 16
# Roundings in the model's float type on the way to a rescaled gain: adding 1, the factor itself, and the quotient.
GAIN_ROUNDINGS = 3
# Gains below float16's smallest normal number may vanish when they are divided.
NEGLIGIBLE_GAIN = 2.0**FLOAT16.min_exponent

_PROVEN = Excuse(Grounds.RESCALE, SMOOTHED, proven=True)
_READERS_UNKNOWN = Excuse(
    Grounds.RESCALE,
    "it was rescaled along with some matrices, but which ones read it is not known for this architecture",
)


def explain(found: Correspondence) -> None:
    """Prove a rescale along a link, if:

    1. the factors are positive;
    2. the producer, its bias and every reader are sound under one and the same factor for each channel;
    3. the link is certain. If it is not, a norm that some matrices follow is excused without proof.

    Factors that do not cancel along a certain link are an error. They are sought only if the recipe has a rescale or
    a norm shows one; otherwise the tensor that differs is plainly wrong.
    """
    if found.links is None:
        return
    is_declared = found.quantizer.rescales
    if not is_declared and not any(each.verdict.differs for each in found.pairs if not each.is_matrix):
        return
    search = _Search(found)
    shown = [search.undo_norm(link, is_declared=is_declared) for link in search.links if link.rows is None]
    if is_declared or any(shown):
        for link in search.links:
            if link.rows is not None:
                search.undo_matrices(link, is_expected=True)
        for link in search.links:
            if link.rows is None and link.is_certain:
                search.check_readers(link)
    search.apply()


def explain_failed_matrices(found: Correspondence) -> None:
    """Prove a rescale between two matrices that nothing announced, by the same rules."""
    if found.links is None or any(each.explanation == SMOOTHED for each in found.pairs):
        return
    search = _Search(found)
    for link in search.links:
        ends = [search.modules[module] for module in (link.producer, *link.readers)]
        if link.rows is not None and any(each.has_failed for each in ends):
            search.undo_matrices(link, is_expected=False)
    search.apply()


class _Search:
    def __init__(self, found: Correspondence) -> None:
        assert found.links is not None
        self.found = found
        self.usable = {each.name: each for each in found.pairs if _is_usable(each.pair)}
        self.modules = {
            name.removesuffix(".weight"): each
            for name, each in self.usable.items()
            if name.endswith(".weight") or (".experts." in name and len(each.pair.stored.shape) == 3)
        }
        """The weight of each module. A checkpoint's fused experts are bare parameters."""
        self.links = found.links({module: each.pair.stored.shape for module, each in self.modules.items()})
        self.transposed = {module for link in self.links for module in link.transposed}
        self.scalings: dict[Counterpart, list[Scaling]] = {}

    def apply(self) -> None:
        for each, scalings in self.scalings.items():
            each.hold_to(rescaled(each.pair, scalings))

    def _scale(self, module: str, scaling: Scaling) -> None:
        if module in self.transposed:
            scaling = replace(scaling, along_rows=not scaling.along_rows)
        self.scalings.setdefault(self.modules[module], []).append(scaling)

    def _scale_bias(self, module: str, scaling: Scaling) -> None:
        bias = self.usable.get(f"{module}.bias")
        if bias and bias.pair.expected.shape == scaling.factor.shape:
            self.scalings.setdefault(bias, []).append(scaling)

    def _estimate(self, module: str, axis: int, *, with_scalings: bool = True) -> Estimate:
        """Estimate the factors that remain between a matrix and its source, after those found so far."""
        each = self.modules[module]
        pair = each.pair
        is_transposed = module in self.transposed
        scalings = [own for own in self.scalings.get(each, ()) if with_scalings or own.along_rows != is_transposed]
        expected = scaled(pair.expected, scalings)
        return estimate_factors(
            as_codes(pair.stored), expected, pair.source_dtype, axis=1 - axis if is_transposed else axis
        )

    def _estimate_inputs(self, module: str, *, with_scalings: bool = True) -> Estimate:
        """The same for the reader of a norm. All experts of a stack read the same channels."""
        estimate = self._estimate(module, COLUMNS, with_scalings=with_scalings)
        experts = prod(self.modules[module].pair.stored.shape[:-2])
        return estimate.shared_by(experts) if experts > 1 else estimate

    def undo_norm(self, link: Link, *, is_declared: bool) -> bool:
        """Tell whether the norm was rescaled."""
        norm = self.modules[link.producer]
        if not link.readers or norm.verdict.sound:
            return False
        seen = {reader: self._estimate_inputs(reader) for reader in link.readers[:MAX_WITNESSES]}
        # Of the ways to read the norm's weight as a gain, take the one that its readers agree with best.
        ratios = _gain_ratios(norm.pair, self.found.gain_offsets(norm.name), seen[link.readers[0]])
        scaling = min(ratios, key=lambda ratio: min(_distance(each, ratio) for each in seen.values()), default=None)
        if scaling is None:
            return False
        followers = [reader for reader, estimate in seen.items() if _follows(estimate, scaling)]
        if norm.verdict.local:  # by a few channels, a reader can seem to follow by chance
            followers = [reader for reader in followers if seen[reader].has_extremes]
        if not followers and not (is_declared and link.is_certain):
            return False
        norm.excuse = _PROVEN if link.is_certain else _READERS_UNKNOWN
        self._scale_bias(link.producer, replace(scaling, divides=True))
        for reader in link.readers if link.is_certain else followers:
            self._scale(reader, scaling)
        return True

    def undo_matrices(self, link: Link, *, is_expected: bool) -> None:
        assert link.rows is not None
        [reader] = link.readers
        columns = self._estimate(reader, COLUMNS)
        if not (is_expected or columns.is_rescaled):  # the producer's rows take longer to read
            return
        rows = self._estimate(link.producer, ROWS)
        feeding = rows.take(link.rows)
        if not (feeding.is_rescaled or columns.is_rescaled):
            return
        left = feeding.times(columns)
        ratio = left.mismatch()
        if not is_expected and (ratio or left.is_rescaled or not feeding.is_rescaled):
            return
        if ratio:
            self._refute(link.producer, reader, ratio, feeding.is_rescaled, columns.is_rescaled)
        witnesses = [feeding] if ratio else [feeding, columns.inverse()]
        # Rows that do not feed the reader, as the queries of a fused matrix, keep the factor 1 exactly.
        both = pooled(witnesses, [link.rows] * len(witnesses), len(rows.log))
        factor = np.exp(both.log).astype(np.float32)
        tolerance = np.minimum(EXTREME_SIGMAS * both.error, MAX_FACTOR_DOUBT).astype(np.float16)
        tolerance[~both.known] = 0
        by_expert = (*self.modules[reader].pair.stored.shape[:-2], -1)
        own = Scaling(factor.reshape(by_expert), tolerance.reshape(by_expert))
        self._scale(link.producer, replace(own, along_rows=True))
        self._scale_bias(link.producer, own)
        if not np.array_equal(link.rows, np.arange(len(factor))):
            factor = factor[link.rows]
            tolerance = tolerance[link.rows]
        self._scale(reader, Scaling(factor.reshape(by_expert), tolerance.reshape(by_expert), divides=True))

    def check_readers(self, link: Link) -> None:
        """Look for a factor that is left in a norm's readers. Tuned rounding could hide one from the judge."""
        norm = self.modules[link.producer]
        for reader in link.readers:
            if ratio := self._estimate_inputs(reader).mismatch():
                reader_changed = self._estimate_inputs(reader, with_scalings=False).is_rescaled
                self._refute(link.producer, reader, ratio, norm.verdict.differs, reader_changed)

    def _refute(self, producer: str, reader: str, ratio: float, producer_changed: bool, reader_changed: bool) -> None:
        feeder = f"{self.modules[producer].name}, which feeds it,"
        if not producer_changed:
            cause = f"its columns were rescaled, but {feeder} has the source's values"
        elif not reader_changed:
            cause = f"{feeder} was rescaled, but its own columns were not"
        else:
            cause = f"its columns and {feeder} were rescaled by different factors"
        each = self.modules[reader]
        each.fault = RESCALING_MISMATCH.at(each.name, f"{cause}; that leaves channels off by a factor of {ratio:.3g}")


def _is_usable(pair: WeightPair) -> bool:
    shape = pair.stored.shape
    holds_weights = not pair.source_dtype.is_integer
    return holds_weights and shape == pair.expected.shape and bool(shape) and 0 < min(shape) <= max(shape) <= CHUNK


def _gain_ratios(norm: WeightPair, offsets: tuple[float, ...], witness: Estimate) -> Iterator[Scaling]:
    """For each offset, yield the factor by which a norm's readers must make up for its new gain, if any can."""
    stored = norm.stored.values().array().astype(np.float64)
    # GGUF widens a norm, and its values still show the type in which the factor was applied.
    dtype = next((half for half in (BFLOAT16, FLOAT16) if (Grid(half).nearest(stored) == stored).all()), None)
    dtype = dtype or norm.stored.dtype
    roundoff = max(dtype.roundoff, norm.source_dtype.roundoff)
    for offset in offsets:
        before = norm.expected.array().astype(np.float64) + offset
        after = stored + offset
        tolerance = GAIN_ROUNDINGS * roundoff + (np.abs(stored) * dtype.roundoff + dtype.underflow) / np.abs(after)
        # A channel without gain is silent, so any factor will do for it. Take the one that a reader shows.
        is_silent = (after == 0) & (np.abs(before) < NEGLIGIBLE_GAIN)
        factor = np.where(is_silent, np.exp(witness.log), before / after)
        if np.all(np.isfinite(factor) & (factor > 0)):
            yield Scaling(factor.astype(np.float32), np.fmin(tolerance, MAX_FACTOR_DOUBT).astype(np.float32))


def _distance(estimate: Estimate, scaling: Scaling) -> float:
    """How far an estimate lies from a factor, in squared standard errors."""
    return Estimate(estimate.log - np.log(scaling.factor), estimate.error).distance_from_one


def _follows(estimate: Estimate, scaling: Scaling) -> bool:
    return estimate.is_informative and _distance(estimate, scaling) < LEFT_IF_FOLLOWED * estimate.distance_from_one
