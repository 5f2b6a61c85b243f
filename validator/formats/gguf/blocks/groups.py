"""Sums and extremes of short runs of float32 values. numpy's own reductions spend most of their time between rows."""

from __future__ import annotations

import numpy as np

from validator.tensors.lazy import Array


def sum_of_squares(values: Array) -> Array:
    """Add up the squares in each row of a matrix."""
    squares = np.square(values)
    if values.shape[1] == 1:
        return np.asarray(squares[:, 0])
    return np.asarray(squares @ np.ones(values.shape[1], np.float32))


def count_per_run(truths: Array, run: int) -> Array:
    """Count the true values in each run of a contiguous array."""
    return np.asarray(np.einsum("ij->i", truths.view(np.uint8).reshape(-1, run), dtype=np.uint16))


def peaks(values: Array, group_size: int) -> Array:
    """Find the largest magnitude in each group, whose size is a power of two: [blocks, groups]."""
    # Floats without their sign order as integers, which compare faster.
    largest = values.reshape(-1).view(np.int32) & 0x7FFFFFFF
    for _ in range(group_size.bit_length() - 1):
        largest = np.maximum(largest[0::2], largest[1::2])
    return np.asarray(largest.view(np.float32).reshape(len(values), values.shape[1] // group_size))


def extremes(values: Array, group_size: int) -> tuple[Array, Array]:
    """Find the lowest and the highest value in each group: two of [blocks, groups]."""
    by_position = np.ascontiguousarray(values.reshape(-1, group_size).T)
    shape = (len(values), values.shape[1] // group_size)
    return by_position.min(axis=0).reshape(shape), by_position.max(axis=0).reshape(shape)
