"""The scale that llama.cpp gives a block of a K type without an importance matrix, which tells whether one was used.

Its encoder tries some grids for each group, fits a scale to each by weighted least squares, and keeps the best.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from validator.tensors.lazy import Array


def _with_minimum(source: Array, *, top: int, first_shift: float, trials: int) -> Array:
    """Q4_K and Q5_K: codes from 0 to `top`, and group scales of six bits. A grid spans `top` steps and a shift."""
    groups = source.reshape(-1, 32).astype(np.float64)
    emphasis = np.sqrt(np.mean(groups**2, axis=1, keepdims=True)) + np.abs(groups)

    def mean(values: Array) -> Array:
        return np.asarray(np.sum(emphasis * values, axis=1, keepdims=True) / emphasis.sum(axis=1, keepdims=True))

    def codes_for(steps: float, low: Array) -> Array:
        return np.asarray(np.rint((groups - low) * steps / (high - low)).clip(0, top))

    high = groups.max(axis=1, keepdims=True)
    low = groups.min(axis=1, keepdims=True, initial=0)
    scale = (high - low) / top
    least = mean((scale * codes_for(top, low) + low - groups) ** 2)
    for trial in range(trials):
        codes = codes_for(top + first_shift + trial / 10, low)
        slope = (mean(codes * groups) - mean(codes) * mean(groups)) / (mean(codes**2) - mean(codes) ** 2)
        offset = np.minimum(mean(groups) - slope * mean(codes), 0)
        slope = np.where(offset < 0, slope, mean(codes * groups) / mean(codes**2))
        error = mean((slope * codes + offset - groups) ** 2)
        least, scale, low = np.where(error < least, (error, slope, offset), (least, scale, low))
    return np.asarray(scale.reshape(len(source), -1).max(axis=1) / 63)


def _six_bits(source: Array) -> Array:
    """Q6_K: each grid puts a group's peak near -32, and the group scale of the largest size becomes -128."""
    groups = source.reshape(-1, 1, 16).astype(np.float64)
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=2, keepdims=True), axis=2)
    codes = np.rint(groups / peaks * -(32 + np.arange(-9, 10)[:, None] / 10)).clip(-32, 31)
    products = np.sum(groups**3 * codes, axis=2)
    slopes = products / np.sum(groups**2 * codes**2, axis=2)
    scales = np.take_along_axis(slopes, (slopes * products).argmax(axis=1, keepdims=True), axis=1)
    return np.asarray(np.abs(scales).reshape(len(source), -1).max(axis=1) / 128)


# Given [blocks, weights], each gives the size of every block's first float16 field.
PLAIN_SCALES: dict[str, Callable[[Array], Array]] = {
    "Q4_K": partial(_with_minimum, top=15, first_shift=-1, trials=21),
    "Q5_K": partial(_with_minimum, top=31, first_shift=-0.5, trials=16),
    "Q6_K": _six_bits,
}
