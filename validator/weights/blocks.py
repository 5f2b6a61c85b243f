"""Cuts a tensor into blocks, and reduces arrays block by block."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from validator.tensors.lazy import CHUNK, Array, Box, Shape, boxes

# Values. Tensors with one scale for a channel or for all are cut into blocks of this size, as block formats are.
BLOCK = 32


def block_shape(shape: Shape, group: Shape) -> Shape:
    """Choose the format's own block, or else a run of about BLOCK values that share a scale."""
    is_blockwise = any(1 < share < size for share, size in zip(group, shape, strict=False))
    if is_blockwise and math.prod(group) <= CHUNK:
        return group
    shared = group or shape
    block = [1] * len(shape)
    room = BLOCK
    for axis in reversed(range(len(shape))):
        block[axis] = max(1, min(shared[axis], shape[axis], room))
        room = math.ceil(room / block[axis])
    return tuple(block)


def block_counts(shape: Shape, block: Shape) -> Shape:
    return tuple([math.ceil(size / share) for size, share in zip(shape, block, strict=True)])


def values_of(blocks: Box, block: Shape, shape: Shape) -> Box:
    """Turn a box that counts blocks into one that counts values."""
    spans = zip(blocks, block, shape, strict=True)
    return tuple([(first * share, min(last * share, size)) for (first, last), share, size in spans])


def tiles(shape: Shape, block: Shape, limit: int = CHUNK // 2) -> Iterator[Box]:
    """Cover a shape with boxes that cut no block. By default they are half a chunk, as many arrays derive from each."""
    for blocks in boxes(block_counts(shape, block), max(1, limit // math.prod(block))):
        yield values_of(blocks, block, shape)


def by_block(values: Array, block: Shape, reduce: np.ufunc = np.add) -> Array:
    """Reduce each block to one value."""
    for axis, share in enumerate(block):
        if share == 1:
            continue
        length = values.shape[axis]
        if length % share == 0 and axis < len(block) - 1:
            split = values.reshape((*values.shape[:axis], -1, share, *values.shape[axis + 1 :]))
            values = reduce.reduce(split, axis + 1)
        else:
            values = reduce.reduceat(values, np.arange(0, length, share), axis)
    return values


def sum_by_block(block: Shape, *factors: Array) -> Array:
    """Sum the product of some arrays over each block. Whole blocks along a single axis take one pass."""
    shape = factors[0].shape
    axes = [axis for axis, share in enumerate(block) if share > 1]
    if len(axes) != 1 or shape[axes[0]] % block[axes[0]]:
        return by_block(functools.reduce(np.multiply, factors), block)
    runs = [each.reshape(-1, block[axes[0]], math.prod(shape[axes[0] + 1 :])) for each in factors]
    sums: Array = np.einsum(",".join(["ibj"] * len(runs)) + "->ij", *runs)
    return sums.reshape(block_counts(shape, block))


def max_by_block(sizes: Array, block: Shape) -> Array:
    """Find each block's largest float. None may be negative: then they order as their bits, which reduce faster."""
    return by_block(sizes.view(f"i{sizes.itemsize}"), block, np.maximum).view(sizes.dtype)
