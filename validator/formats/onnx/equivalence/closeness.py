"""How far apart two values are."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import numpy as np

from validator.tensors.lazy import Array

# The error of evaluating a region in float32 in another order, with room for a Softmax to amplify it.
FLOAT32_ERROR = 1e-4
# The spacing of float16 values. No quantized model can show a smaller change, so one does not count as a difference.
NEGLIGIBLE = 2.0**-10
# The largest error among many is this many times their spread.
PEAK_TO_SPREAD = 8
# Converters put -10000 or -65504 for float32's lowest value. Added to a score, each takes it out of a Softmax.
_MASKED = -5000.0
# Values beyond this are masks and bounds, and say nothing about how large the others are.
_ORDINARY = 1e3
_GLANCE = 128


class Mismatch(NamedTuple):
    """The element at which two values of one shape differ most."""

    position: tuple[int, ...]
    found: float
    expected: float


def _errors(found: Array, expected: Array) -> Array:
    """Return each element's error as a share of its own size plus that of a typical element."""
    if expected.dtype.kind != "f":
        return np.where(found == expected, 0.0, inf)
    sizes = np.abs(expected)
    is_ordinary = sizes < _ORDINARY
    typical = sizes.mean(where=is_ordinary, dtype=np.float64) if is_ordinary.any() else 0.0
    errors: Array = np.asarray(np.abs(found - expected) / (sizes + np.float32(typical)))
    if errors.max() <= NEGLIGIBLE:  # no NaN, infinity or mask needs a second look
        return errors
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected)) | (np.maximum(found, expected) < _MASKED)
    return np.where(is_same, 0.0, np.nan_to_num(errors, nan=inf, posinf=inf))


def distance(found: Array, expected: Array) -> float:
    """Return the largest relative error, which is infinite for other shapes, types or integers."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return inf
    if not found.size:
        return 0.0
    return float(_errors(found, expected).max())


def distance_within(found: Array, expected: Array, limit: float) -> float:
    """Return `distance`, or infinity as soon as a few elements show it to be far past the limit."""
    if found.shape == expected.shape and found.size > PEAK_TO_SPREAD * _GLANCE:
        places = np.unravel_index(np.arange(_GLANCE) * (found.size // _GLANCE - 1), found.shape)
        if distance(found[places], expected[places]) > PEAK_TO_SPREAD * limit:
            return inf
    return distance(found, expected)


def is_rearrangement(found: Array, expected: Array, limit: float) -> bool:
    """Tell whether two tensors hold the same values in any shape and order."""
    if found.size != expected.size:
        return False
    if distance_within(found.reshape(-1), expected.reshape(-1), limit) <= limit:
        return True
    return distance(np.sort(found, None), np.sort(expected, None)) <= limit


def worst_element(found: Array, expected: Array) -> Mismatch:
    index = np.unravel_index(_errors(found, expected.astype(found.dtype)).argmax(), found.shape)
    return Mismatch(tuple(map(int, index)), float(found[index]), float(expected[index]))
