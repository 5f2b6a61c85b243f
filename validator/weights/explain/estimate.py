"""Estimates the factor by which each row or column of a stored matrix differs from its expected values.

Rounding errors are independent, so an estimate from n weights is sqrt(n) times more precise than one weight is. That
shows a mismatch of a few percent even at four bits, where no single weight would.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import log, sqrt

import numpy as np

from validator.tensors.dtypes import DType
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, Box, Lazy, boxes, release_buffers

ROWS = 0
COLUMNS = 1
# Weights of each channel that an estimate reads. At four bits these give it to half a percent. The judge reads all.
SAMPLE = 512
# Relative standard error. Beyond this an estimate says nothing: the channel is zero, lost in rounding, or garbage.
MAX_ERROR = 0.25
# Standard errors. Half of all sound channels lie within 0.67 of them, so a median of this is no chance.
TYPICAL_SIGMAS = 2.0
# Standard errors. Fewer than one sound channel in a hundred million lies further out.
EXTREME_SIGMAS = 6.0
# Ratio. AWQ's clipping cuts a group's range to half at the least, so it cannot shrink a channel by more.
MAX_CLIPPING = 2.0
# Share of a weight's relative rounding error. Clipping and tuning shrink channels by less, and not at random.
SYSTEMATIC_SHARE = 0.1


@dataclass(frozen=True)
class Estimate:
    """A factor for each channel, as its logarithm."""

    log: Array
    error: Array
    """The standard error; infinite where the weights say nothing."""

    @property
    def known(self) -> Array:
        return np.asarray(np.isfinite(self.error))

    @property
    def is_informative(self) -> bool:
        return bool(np.count_nonzero(self.known) > self.log.size / 2)

    @property
    def is_rescaled(self) -> bool:
        return self.is_informative and self.distance_from_one > TYPICAL_SIGMAS**2

    @property
    def has_extremes(self) -> bool:
        return bool((np.abs(self.log) > EXTREME_SIGMAS * self.error).any())

    def inverse(self) -> Estimate:
        return Estimate(-self.log, self.error)

    def take(self, index: Array) -> Estimate:
        return Estimate(self.log[index], self.error[index])

    def shared_by(self, experts: int) -> Estimate:
        """Pool what the experts of a stack show of factors that they all have. They round alike, so err alike."""
        count = self.log.size // experts
        joint = pooled([self], [np.tile(np.arange(count), experts)], count)
        return Estimate(joint.log, joint.error * sqrt(experts))

    def times(self, other: Estimate) -> Estimate:
        return Estimate(self.log + other.log, np.hypot(self.error, other.error))

    @property
    def distance_from_one(self) -> float:
        """The mean square of the factors' distances from 1, in standard errors. Chance gives 1."""
        sigmas = self.log[self.known] / self.error[self.known]
        return float(np.mean(sigmas**2)) if sigmas.size else 0.0

    def mismatch(self) -> float | None:
        """Give the ratio by which the factors depart from 1, if rounding, clipping and tuning cannot explain it.

        What all channels have in common is left to the judge, who sees it as wrong scales.
        """
        if not self.is_informative:
            return None
        logs = self.log[self.known]
        errors = self.error[self.known]
        spread = np.abs(logs - np.median(logs))
        if np.median(spread / errors) > TYPICAL_SIGMAS:
            return float(np.exp(np.median(spread)))
        extreme = spread[spread > log(MAX_CLIPPING) + EXTREME_SIGMAS * errors]
        return float(np.exp(extreme.max())) if extreme.size else None


def pooled(estimates: list[Estimate], channels: list[Array], count: int) -> Estimate:
    """Combine estimates of the same factors, each weighted by its precision. `channels` says which each one covers."""
    index = np.concatenate(channels)
    precision = np.concatenate([estimate.error**-2.0 for estimate in estimates])
    logs = np.concatenate([estimate.log for estimate in estimates])
    total = np.bincount(index, precision, count)
    return Estimate(np.nan_to_num(np.bincount(index, precision * logs, count) / total), total**-0.5)


def estimate_factors(stored: Encoded, expected: Lazy, source_dtype: DType, *, axis: int) -> Estimate:
    """Fit stored = factor * expected by least squares, with one factor for each of the ROWS or the COLUMNS.

    Each expert of a stack has factors of its own, which are given one expert after the other.
    """
    across = len(stored.shape) - 1 - axis
    sample = [min(size, SAMPLE) if each == across else size for each, size in enumerate(stored.shape)]
    sums = np.zeros((4, *stored.shape[:across], *stored.shape[across + 1 :]))
    for box in boxes(tuple(sample)):
        values = expected.full(box).astype(np.float64)
        decoded = stored.decode(box).astype(np.float64)
        terms = (values * values, values * decoded, decoded * decoded, _rounding_power(stored, box, decoded))
        channels = tuple(slice(*span) for each, span in enumerate(box) if each != across)
        for total, term in zip(sums, terms, strict=True):
            total[channels] += np.broadcast_to(term, values.shape).sum(across)
    release_buffers()
    power, product, decoded_power, rounding = sums.reshape(4, -1)

    factor = product / power
    noise = np.maximum(decoded_power - factor * product, rounding)
    per_weight = np.sqrt(noise / power) / np.abs(factor)
    # The quantizer multiplied and stored in the model's own float type, which is as if it had a slightly other factor.
    is_cast = stored.scale is None and stored.dtype.is_wide_float
    roundoff = max(source_dtype.roundoff, stored.dtype.roundoff if is_cast else 0)
    error = per_weight * np.hypot(sample[across] ** -0.5, SYSTEMATIC_SHARE) + roundoff / 2
    known = (factor > 0) & (error < MAX_ERROR)
    return Estimate(np.log(np.where(known, factor, 1)), np.where(known, error, np.inf))


def _rounding_power(stored: Encoded, box: Box, decoded: Array) -> Array:
    """Give the mean square error of plain rounding, which even a channel that rounds to all zeros has."""
    if stored.scale is None:
        return np.asarray((decoded * stored.dtype.roundoff) ** 2 / 3)
    step = stored.scale.read(box) * stored.grid.gap(stored.codes.full(box))
    return np.asarray(step.astype(np.float64) ** 2 / 12)
