"""A factor for each channel of a tensor, applied lazily."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import FLOAT16
from validator.tensors.lazy import Array, InMemory, Lazy, Mapped, boxes
from validator.weights.excuse import SMOOTHED
from validator.weights.measure import finite, power
from validator.weights.pair import WeightPair

# Relative error. However little is known of a factor, a value that was zeroed or negated must stand out.
MAX_FACTOR_DOUBT = 0.5
# Values. A ratio of powers from this many is good to a tenth of a decibel.
SAMPLE = 2**15


class Scaling(NamedTuple):
    """Both arrays broadcast to the tensor. Layers share them, as a mixture of experts has tens of thousands."""

    factor: Array
    tolerance: Array
    """Relative; infinite where nothing shows the factor."""
    divides: bool = False


def scaled(values: Lazy, scalings: Sequence[Scaling]) -> Lazy:
    for scaling in scalings:
        values = Mapped(np.divide if scaling.divides else np.multiply, values, InMemory(scaling.factor, values.shape))
    return values


def tolerance_of(scalings: Sequence[Scaling], pair: WeightPair) -> Lazy:
    shares = (InMemory(each.tolerance, pair.expected.shape) for each in scalings)
    return Mapped(lambda *parts: np.asarray(sum(part.astype(np.float32) for part in parts)), *shares)


def rescaled(
    pair: WeightPair, scalings: Sequence[Scaling], explanation: str = SMOOTHED, offset: float = 0
) -> WeightPair:
    """Expect the source's values times these factors, as nearly as the factors are known.

    A norm whose gain is its weight plus an `offset` takes the factors on that sum.
    """
    shape = pair.expected.shape
    expected = magnitude = scaled(
        Mapped(lambda weight: weight + np.float64(offset), pair.expected) if offset else pair.expected, scalings
    )
    codes = pair.stored.encoded()
    step = codes.scale if codes and codes.scale and codes.grid.uniform else InMemory(np.zeros((), np.float32), shape)
    uncertainty: Lazy = Mapped(_margin, expected, tolerance_of(scalings, pair), step)
    if pair.uncertainty:
        uncertainty = Mapped(np.add, uncertainty, scaled(pair.uncertainty, scalings))
    if offset:
        magnitude = Mapped(lambda gain: np.abs(gain) + offset, expected)
        expected = Mapped(lambda gain: gain - offset, expected)
    elif pair.magnitude not in (None, pair.expected):
        magnitude = scaled(pair.magnitude, scalings)
    gain = scaled(pair.gain or InMemory(np.ones((), np.float32), shape), scalings)
    return replace(pair.expecting(expected, explanation), magnitude=magnitude, uncertainty=uncertainty, gain=gain)


def _margin(values: Array, tolerance: Array, step: Array) -> Array:
    """A channel that is all but lost in rounding hardly shows its factor, so its codes may be a step further off.

    A rescaled weight may also have passed through float16, which rounds the tiniest by more than any share.
    """
    most = MAX_FACTOR_DOUBT * np.abs(values) + np.abs(step)
    return np.asarray(np.fmin(np.abs(values) * tolerance, most) + FLOAT16.underflow)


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
