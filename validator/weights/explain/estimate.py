"""Estimates the factor by which each channel of a stored tensor differs from its expected values.

Rounding errors are independent, so an estimate from n weights is sqrt(n) times more precise than one weight is. That
shows a mismatch of a few percent even at four bits, where no single weight would.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import log, prod
from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import BFLOAT16, FLOAT16
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Box, Shape, boxes, broadcast_index, release_buffers
from validator.weights.diagnose import as_codes
from validator.weights.measure import finite
from validator.weights.pair import WeightPair
from validator.weights.scaling import Scaling, scaled, tolerance_of
from validator.weights.thresholds import EXTREME_SIGMAS, RECOMPUTING_ERROR

# Weights of each channel that an estimate reads. At four bits these give it to half a percent. The judge reads all.
SAMPLE = 512
# Relative standard error. Beyond this an estimate says nothing: the channel is zero, lost in rounding, or garbage.
MAX_ERROR = 0.25
# Standard errors. Half of all sound channels lie within 0.67 of them, so a median of this is no chance.
TYPICAL_SIGMAS = 2.0
# Share of the squared distance. A reader follows factors that explain most of how it differs from the source.
LEFT_IF_FOLLOWED = 0.5
# Ratio. AWQ's clipping cuts a group's range to half at the least, so it cannot shrink a channel by more.
MAX_CLIPPING = 2.0
# Share of a weight's relative rounding error. Clipping and tuning shrink channels by less, and not at random.
SYSTEMATIC_SHARE = 0.1
# Of fitting the two sides of a weight in turn. Every two gain about a digit, and float32 has seven.
MAX_TURNS = 20
# The weight in a fit of a value whose other factor is not known, and the error that stands for such a guess.
LAST_RESORT = 1e-15
GUESSED = 1e3
# A channel of zeros takes any factor. This one is as good as infinite, and still fits float32.
MAX_LOG = 60


class Estimate(NamedTuple):
    """A factor for each channel, as its logarithm."""

    log: Array
    error: Array
    """The standard error. Where it is infinite the channel rounded to zeros, and the factor is only a bound."""

    @staticmethod
    def unknown(count: int) -> Estimate:
        return Estimate(np.zeros(count), np.full(count, np.inf))

    @property
    def known(self) -> Array:
        return np.asarray(self.error < MAX_ERROR)

    @property
    def is_informative(self) -> bool:
        return bool(np.count_nonzero(self.known) > self.log.size / 2)

    @property
    def distance(self) -> float:
        """The sum of the squares of the factors' distances from 1, in standard errors. Chance gives 1 for each."""
        return float(np.sum((self.log / self.error) ** 2))

    @property
    def is_rescaled(self) -> bool:
        return self.is_informative and self.distance > TYPICAL_SIGMAS**2 * int(self.known.sum())

    def take(self, index: Array) -> Estimate:
        return Estimate(self.log[index], self.error[index])

    def over(self, other: Estimate) -> Estimate:
        return Estimate(self.log - other.log, np.hypot(self.error, other.error))

    def follows(self, other: Estimate, sigmas: float = EXTREME_SIGMAS) -> bool:
        """Whether the factors of the more precise of the two explain the other, by so much more than no factors do."""
        left = self.over(other)
        coarser = max(self, other, key=lambda each: np.median(each.error))
        without = Estimate(coarser.log, left.error).distance
        chance = float(np.count_nonzero(left.known))
        explains = left.distance < max(LEFT_IF_FOLLOWED * without, chance)
        return explains and without - left.distance > sigmas**2

    def improved(self, other: Estimate, channels: Array, divides: bool) -> Estimate:
        """Take each factor from what shows it best. If nothing shows it well, keep it within the other's bounds."""
        places = np.append(np.arange(self.log.size), channels)
        both = Estimate(np.append(self.log, other.log), np.append(self.error, other.error))
        order = np.lexsort((both.error, places))
        best = both.take(order[np.unique(places[order], return_index=True)[1]])
        bounds = np.isinf(other.error) & ~best.known[channels]
        (np.maximum if divides else np.minimum).at(best.log, channels[bounds], other.log[bounds])
        return best

    def nearest_to(self, other: Estimate, channels: Array) -> Estimate:
        """Give the factors within this estimate's tolerance that come nearest to the other's, as if they were exact."""
        logs = self.log.copy()
        reach = np.where(self.known, EXTREME_SIGMAS * self.error, np.inf)[channels]
        logs[channels] += np.clip(other.log - logs[channels], -reach, reach)
        return Estimate(logs, np.zeros_like(logs))

    def mismatch(self, growth: int = 0) -> float | None:
        """Give the ratio by which the factors depart from 1, if rounding, clipping and tuning cannot explain it.

        What all channels have in common is left to the judge, who sees it as wrong scales. Clipping only shrinks, so
        a logarithm with the sign of `growth` gets just twice the usual errors, which a few weights may understate.
        """
        if not self.is_informative:
            return None
        logs, errors = self.take(self.known)
        spread = np.abs(logs - np.median(logs))
        if np.median(spread / errors) > TYPICAL_SIGMAS:
            return float(np.exp(np.median(spread)))
        chance = EXTREME_SIGMAS * errors
        extreme = spread[spread > chance + np.fmin(log(MAX_CLIPPING), np.where(growth * logs > chance, chance, np.inf))]
        return float(np.exp(extreme.max())) if extreme.size else None

    def scaling(self, shape: Shape = (-1,)) -> Scaling:
        logs, errors = self.log.reshape(shape), self.error.reshape(shape)
        return Scaling(np.exp(logs).astype(np.float32), np.expm1(EXTREME_SIGMAS * errors).astype(np.float16))


def as_computed(pair: WeightPair) -> Encoded:
    """GGUF widens a norm, and its values still show the type in which a factor was applied."""
    stored = as_codes(pair.stored)
    if pair.is_matrix or not stored.is_float:
        return stored
    values = stored.codes.array().astype(np.float64)
    grids = (Grid(half) for half in (BFLOAT16, FLOAT16))
    return stored._replace(grid=next((grid for grid in grids if (grid.nearest(values) == values).all()), stored.grid))


def estimate_factors(pair: WeightPair, shape: Shape, others: Sequence[Scaling] = (), offset: float = 0) -> Estimate:
    """Fit stored = factor * expected by least squares, with the factors laid out in `shape`.

    `others` are those that the tensor has along its other side, and `offset` is added to both sides first.
    """
    stored = as_computed(pair)
    axes = list(range(len(shape)))
    kept = [axis for axis in axes if shape[axis] > 1]
    sample = tuple(size if axis in kept else min(size, SAMPLE) for axis, size in enumerate(stored.shape))
    expected = scaled(pair.expected, others)
    sums = np.zeros((5, *shape))
    for box in boxes(sample):
        decoded = stored.decode(box)
        unit, step = _unit_and_step(stored, box, decoded)
        doubt = np.zeros((1,) * len(shape))
        if others:
            doubt = np.fmin(np.log1p(tolerance_of(others, pair).read(box)) / EXTREME_SIGMAS, GUESSED)
        weight = finite(np.where(doubt < MAX_ERROR, 1, LAST_RESORT) / unit)
        values, decoded = (
            finite(weight * (each + np.float64(offset) if offset else each)) for each in (expected.full(box), decoded)
        )
        step = np.broadcast_to(finite(weight * step), values.shape)
        terms = ((values, values), (values, decoded), (decoded, decoded), (step, step), (values * doubt, values))
        for total, (left, right) in zip(sums, terms, strict=True):
            part = total[broadcast_index(shape, box)]
            part += np.einsum(left, axes, right, axes, kept).reshape(part.shape)
    release_buffers()
    power, product, decoded_power, rounding, doubt = sums.reshape(5, -1)

    rounding /= 12  # an error that is uniform over a step has that share of its square
    factor = product / power
    per_weight = np.sqrt(np.maximum(decoded_power - factor * product, rounding) / power) / np.abs(factor)
    # The quantizer multiplied and stored in the model's own float type, which is as if it had a slightly other factor.
    roundoff = max(pair.source_dtype.roundoff, stored.dtype.roundoff if stored.is_float else 0, RECOMPUTING_ERROR)
    # IQ1 to IQ3 have no zero, and so enlarge a channel that is left with little but its signs, whose error is 0.76.
    systematic = SYSTEMATIC_SHARE if pair.stored.encoded() else np.maximum(SYSTEMATIC_SHARE, per_weight / 2)
    error = per_weight * np.hypot((prod(sample) / prod(shape)) ** -0.5, systematic) + roundoff / 2
    is_shown = (factor > 0) & (error < 1)  # or else it cannot be told from zero
    error = np.hypot(error, doubt / power)  # along a chain of layers, errors add up
    logs = np.log(np.where(is_shown, factor, np.sqrt(rounding / power)))
    return Estimate(np.fmin(logs, MAX_LOG), np.where(is_shown, error, np.inf))


def both_sides(pair: WeightPair) -> list[Scaling]:
    """Fit factors to a weight's inputs and outputs in turn. Give none unless they vary by more than rounding."""
    assert pair.channels is not None
    fitted: dict[int, Scaling] = {}
    varies = False
    for turn in range(MAX_TURNS):
        side = turn % 2
        shape = pair.channels[side]
        logs, errors = estimate_factors(pair, shape, [fitted[1 - side]] if turn else ())
        logs[np.isinf(errors)] = 0
        varies |= bool((np.abs(logs - np.median(logs)) > EXTREME_SIGMAS * errors).any())
        last = fitted.get(side)
        fitted[side] = Scaling(np.exp(logs).astype(np.float32).reshape(shape), np.zeros(()))
        if last and (np.abs(np.log(last.factor).ravel() - logs) < SYSTEMATIC_SHARE * errors).all():
            break
    return list(fitted.values()) if varies else []


def _unit_and_step(stored: Encoded, box: Box, decoded: Array) -> tuple[Array | float, Array]:
    """Give the unit in which each value counts in a fit, and the step by which it was rounded."""
    if stored.scale is None:  # a float's step follows its size, and in that unit the smallest would decide
        return 1.0, 2 * np.maximum(np.abs(decoded.astype(np.float64)) * stored.dtype.roundoff, stored.dtype.underflow)
    scale = stored.scale.read(box)
    return scale, scale if stored.grid.uniform else scale * stored.grid.gap(stored.codes.full(box))
