"""Finds a tensor among others of its shape by a few of its values. A match only says what to judge it against."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from validator.tensors.dtypes import FLOAT
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Box, Lazy, Shape, Transposed, inverse, permuted, release_buffers

# Rows and columns of a sample. Over 32 x 32 values, unrelated tensors lie at a distance of 2 or more, give or take 0.1.
SAMPLE_SIDE = 32
# The squared error of a sample over its variance. Two-bit rounding stays under 0.4, and unrelated values are near 2.
MAX_DISTANCE = 0.5
# The relative error that passing through float16 or bfloat16 can add, squared: (2^-8)^2.
HALF_PRECISION_NOISE = 2.0**-16
# Fewer values than this resemble some tensor by chance.
MIN_VALUES = 8
# Samples compared in one model: about ten seconds' work, and enough for 2,800 anonymous tensors of one shape.
MAX_COMPARISONS = 2**23


def squeezed(shape: Shape) -> Shape:
    """Drop the axes of length one, which converters add and remove freely."""
    return tuple(size for size in shape if size != 1) or (1,)


def corner(shape: Shape) -> Box:
    """Pick the first rows of the first matrix, or the start of a vector."""
    if len(shape) == 1:
        return ((0, min(shape[0], SAMPLE_SIDE**2)),)
    return tuple((0, min(size, SAMPLE_SIDE if axis < 2 else 3)) for axis, size in enumerate(shape))


def read_corner(encoded: Encoded) -> Array:
    """Decode the sample of a tensor. A transposed one is read in its stored order, which spares its read-ahead."""
    box = corner(encoded.shape)
    perm = encoded.codes.perm if isinstance(encoded.codes, Transposed) else tuple(range(len(box)))
    back = inverse(perm)
    sample = encoded.transposed(back).values().full(permuted(box, back)).transpose(perm).astype(np.float32)
    release_buffers()
    return sample


def sample_of(values: Lazy) -> Array:
    return read_corner(Encoded(values, Grid(FLOAT)))


class SampleIndex:
    """The samples of arrays of one shape, read when they are first needed."""

    def __init__(self, arrays: Sequence[Lazy]) -> None:
        self._arrays = arrays

    @cached_property
    def _samples(self) -> Array:
        return np.stack([sample_of(array).reshape(-1) for array in self._arrays])

    @cached_property
    def _spread(self) -> Array:
        """A gain lies near one everywhere, so only its variation tells it from another."""
        spread: Array = self._samples.var(axis=1) + HALF_PRECISION_NOISE * np.square(self._samples).mean(axis=1)
        return np.maximum(spread, np.finfo(np.float32).tiny)

    def distances(self, sample: Array) -> Array:
        """Measure a sample against each array. NaN counts as infinitely far."""
        errors = np.square(self._samples - sample.astype(np.float32).reshape(-1)).mean(axis=1)
        distances: Array = np.nan_to_num(errors / self._spread, nan=np.inf, posinf=np.inf)
        return distances
