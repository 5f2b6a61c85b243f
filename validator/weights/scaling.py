"""A factor for each channel of a tensor, applied lazily."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from validator.tensors.dtypes import FLOAT16
from validator.tensors.lazy import Array, InMemory, Lazy, Mapped, Shape, boxes
from validator.weights.excuse import SMOOTHED
from validator.weights.measure import finite, power
from validator.weights.pair import WeightPair

# Values. A ratio of powers from this many is good to a tenth of a decibel.
SAMPLE = 2**15


@dataclass(frozen=True, slots=True)
class Scaling:
    """Layers that share a factor share these arrays, since a mixture of experts has tens of thousands of layers."""

    factor: Array
    """In a stack whose experts each have their own: [experts, channels]."""
    tolerance: Array
    """Relative."""
    along_rows: bool = False
    divides: bool = False

    def spread(self, per_channel: Array, shape: Shape) -> Lazy:
        if self.along_rows:
            return InMemory(per_channel[..., None], shape)
        return InMemory(per_channel[..., None, :] if len(shape) > per_channel.ndim else per_channel, shape)


def scaled(values: Lazy, scalings: Sequence[Scaling]) -> Lazy:
    for scaling in scalings:
        operation = np.divide if scaling.divides else np.multiply
        values = Mapped(operation, values, scaling.spread(scaling.factor, values.shape))
    return values


def rescaled(pair: WeightPair, scalings: Sequence[Scaling]) -> WeightPair:
    """Expect the source's values times these factors, as nearly as the factors are known."""
    shape = pair.expected.shape
    expected = scaled(pair.expected, scalings)
    uncertainty: Lazy = Mapped(_share_of, expected, *(each.spread(each.tolerance, shape) for each in scalings))
    if pair.uncertainty:
        uncertainty = Mapped(np.add, uncertainty, scaled(pair.uncertainty, scalings))
    gain = scaled(pair.gain or InMemory(np.ones((), np.float32), shape), scalings)
    return replace(pair.expecting(expected, SMOOTHED), magnitude=expected, uncertainty=uncertainty, gain=gain)


def _share_of(values: Array, *shares: Array) -> Array:
    """A rescaled weight may have passed through float16, which rounds the tiniest by more than any share."""
    return np.asarray(np.abs(values) * sum(share.astype(np.float32) for share in shares) + FLOAT16.underflow)


def decibels_lost(pair: WeightPair) -> float:
    """Say by how much a rescaled weight's SQNR is lower in the source's own scale, in which the layer's result is.

    A large factor on one channel makes that channel nearly all of the stored tensor's signal, and hides that the
    others were rounded to nothing.
    """
    if pair.gain is None:
        return 0.0
    box = next(boxes(pair.stored.shape, SAMPLE))
    expected = pair.expected.full(box).astype(np.float64)
    error = pair.stored.values().full(box) - expected
    gain = pair.gain.read(box)
    as_stored = power(finite(expected)) * power(finite(error / gain))
    as_in_source = power(finite(expected / gain)) * power(finite(error))
    return 10 * math.log10(as_stored / as_in_source) if as_stored > 0 and as_in_source > 0 else 0.0
