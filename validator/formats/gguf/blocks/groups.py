"""Sums and extremes of short runs of floats. numpy's own reductions spend most of their time between rows.

Arrays are contiguous float32. Peaks are also found, and in half the time, in float16.
"""

from __future__ import annotations

import numpy as np

from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array

# Values. From this length on, a call of BLAS for each row costs less than a pass that stores all squares.
_LONG_ROW = 128
# Values. Below this length, a call costs more than the work that it does.
_SHORT_ARRAY = 2**14
# Bytes. This is the largest item that numpy moves without a call of memcpy.
_PLANE_RUN = 16


def sum_of_squares(values: Array) -> Array:
    """Add up the squares in each row of a matrix."""
    if values.shape[1] >= _LONG_ROW:
        return np.asarray(np.vecdot(values, values))
    squares = np.square(values)
    if values.shape[1] == 1:
        return np.asarray(squares[:, 0])
    return np.asarray(squares @ np.ones(values.shape[1], np.float32))


def count_per_run(truths: Array, run: int) -> Array:
    """Count the true values in each run of a contiguous array."""
    return np.asarray(np.einsum("ij->i", truths.view(np.uint8).reshape(-1, run), dtype=np.uint16))


def _largest_in_groups(integers: Array, group_size: int) -> Array:
    """Find the maximum of each group of a flat array. The size of a group is a power of two.

    numpy has vector code for the maximum of an array and itself shifted, and for a cast that keeps the first item of
    each 64-bit word. It has none for a strided view.
    """
    largest = integers
    per_word = 8 // integers.itemsize
    while group_size >= per_word and len(largest) >= _SHORT_ARRAY:
        for shift in (1, 2)[: per_word // 2]:
            shifted = np.empty_like(largest)
            np.maximum(largest[:-shift], largest[shift:], out=shifted[:-shift])
            largest = shifted
        largest = largest.view("<u8").astype(integers.dtype)
        group_size //= per_word
    for _ in range(group_size.bit_length() - 1):
        largest = np.maximum(largest[0::2], largest[1::2])
    return largest


def _planes(values: Array, group_size: int) -> Array:
    """Copy the first `_PLANE_RUN` bytes of every group into one row, the next into a second, and so on."""
    runs = values.reshape(-1, group_size).view(f"V{_PLANE_RUN}")
    return runs.T.copy().view(values.dtype)


def peaks(values: Array, group_size: int) -> Array:
    """Find the largest magnitude in each group: float32 [blocks, groups]."""
    # Without their signs, floats order as integers do.
    bits = _planes(values, group_size).view(f"<i{values.itemsize}")
    bits &= np.iinfo(bits.dtype).max
    largest = _largest_in_groups(bits.max(axis=0), _PLANE_RUN // values.itemsize)
    return as_float32(largest.view(values.dtype)).reshape(len(values), values.shape[1] // group_size)


def signed_peaks(values: Array) -> Array:
    """Find each row's value of the largest magnitude, or the first of several: float32 [rows, 1]."""
    # As signed integers the positive floats come last, and as unsigned ones the negative. Either way, by magnitude.
    signed = f"<i{values.itemsize}"
    planes = _planes(values, values.shape[1])
    run = _PLANE_RUN // values.itemsize
    positive = _largest_in_groups(planes.view(signed).max(axis=0), run)
    negative = _largest_in_groups(planes.view(f"<u{values.itemsize}").max(axis=0), run).view(signed)
    negative_size = negative & np.iinfo(signed).max
    # np.where takes four times as long as this, on a condition that is as often true as false.
    found = (negative ^ (positive ^ negative) * (positive > negative_size)).view(values.dtype)
    tied = np.flatnonzero((positive == negative_size) & (negative < 0))
    if len(tied):
        found[tied] = values[tied, np.abs(values[tied]).argmax(axis=1)]
    return as_float32(found)[:, None]


def extremes(values: Array, group_size: int) -> tuple[Array, Array]:
    """Find the lowest and the highest value in each group: two of [blocks, groups]."""
    by_position = np.ascontiguousarray(values.reshape(-1, group_size).T)
    shape = (len(values), values.shape[1] // group_size)
    return by_position.min(axis=0).reshape(shape), by_position.max(axis=0).reshape(shape)
