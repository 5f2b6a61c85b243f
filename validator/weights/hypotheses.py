"""The usual mistakes of packers and converters, each as the tensor would be with that mistake undone."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from math import prod

import numpy as np

from validator.tensors.encoded import Encoded
from validator.tensors.lazy import CHUNK, Array, InMemory, Lazy, Mapped, Taken, permuted
from validator.weights.causes import Cause
from validator.weights.pair import Hypothesis

# The elements that the eight nibbles of a word hold in AWQ's layout.
INTERLEAVED = (0, 2, 4, 6, 1, 3, 5, 7)
_ORDERS = (
    (Cause.NIBBLES_SWAPPED, np.array([1, 0])),
    (Cause.PACK_ORDER, np.array(INTERLEAVED)),
    (Cause.PACK_ORDER, np.argsort(INTERLEAVED)),
)
# Elements. Reordering along an axis takes an index of its length.
MAX_REORDERED_AXIS = 4 * CHUNK
# How many of the longest axes are exchanged with each other. A transposed view of a large tensor is slow to read.
AXES_OF_SMALL = 4
AXES_OF_LARGE = 2


def usual_mistakes(stored: Encoded) -> Iterator[Hypothesis]:
    if stored.dtype.bits == 4:
        yield from _pack_orders(stored)
    if stored.grid.uniform and stored.dtype.bits <= 16:
        yield from _signedness(stored)
    yield from _transpositions(stored)
    if stored.scale is not None:
        inverted = Mapped(lambda scale: 1 / scale.astype(np.float64), stored.scale)
        yield Hypothesis(cause=Cause.INVERTED_SCALE, stored=stored._replace(scale=inverted))
    if stored.scale is not None and stored.grid.uniform:
        yield from _zero_points(stored)


def _reordered(values: Lazy, axis: int, order: Array) -> Lazy:
    """Apply one order to each run of `len(order)` elements along an axis."""
    starts = np.arange(0, values.shape[axis], len(order))
    return Taken(values, axis, (starts[:, None] + order).reshape(-1))


def _pack_orders(stored: Encoded) -> Iterator[Hypothesis]:
    size = prod(stored.shape)
    for cause, order in _ORDERS:
        for axis, length in enumerate(stored.shape):
            if length % len(order) or length > MAX_REORDERED_AXIS:
                continue
            reordered = stored._replace(codes=_reordered(stored.codes, axis, order))
            yield Hypothesis(cause=cause, stored=reordered)
            if stored.zero is not None:  # zero points may be packed along the same axis
                yield Hypothesis(cause=cause, stored=reordered._replace(zero=_reordered(stored.zero, axis, order)))
        words_span_rows = size % len(order) == 0 and stored.shape[-1] % len(order) != 0
        if words_span_rows and size <= MAX_REORDERED_AXIS:
            codes = _reordered(stored.codes.reshaped((size,)), 0, order).reshaped(stored.shape)
            yield Hypothesis(cause=cause, stored=stored._replace(codes=codes))


def _signedness(stored: Encoded) -> Iterator[Hypothesis]:
    half = 2 ** (stored.dtype.bits - 1)
    is_signed = stored.dtype.kind == "int"

    def reread(values: Array) -> Array:
        """Read the same bits with the other signedness."""
        wide = values.astype(np.int32)
        if is_signed:
            return np.asarray(wide % (2 * half))
        return np.asarray((wide + half) % (2 * half) - half)

    cause = Cause.READ_AS_SIGNED if is_signed else Cause.READ_AS_UNSIGNED
    codes = Mapped(reread, stored.codes)
    if stored.zero is not None:
        yield Hypothesis(cause=cause, stored=stored._replace(codes=codes, zero=Mapped(reread, stored.zero)))
        yield Hypothesis(cause=cause, stored=stored._replace(codes=codes))
    yield Hypothesis(cause=cause, stored=stored._replace(codes=codes, zero=None))
    back_into_range = -half if is_signed else half
    flipped = Mapped(lambda values: values + back_into_range, codes)
    yield Hypothesis(cause=Cause.TOP_BIT_FLIPPED, stored=stored._replace(codes=flipped))


def _transpositions(stored: Encoded) -> Iterator[Hypothesis]:
    shape = stored.shape
    long_axes = sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -shape[axis])
    tried = AXES_OF_SMALL if prod(shape) <= CHUNK else AXES_OF_LARGE
    for first, second in combinations(sorted(long_axes[:tried]), 2):
        perm = list(range(len(shape)))
        perm[first] = second
        perm[second] = first
        exchanged = permuted(shape, perm)
        if exchanged == shape:
            transposed = stored.transposed(perm)
            yield Hypothesis(cause=Cause.TRANSPOSED, stored=transposed)
            yield Hypothesis(cause=Cause.WRONG_AXIS, stored=transposed._replace(codes=stored.codes))
        for codes in (stored.codes.reshaped(exchanged).transposed(perm), stored.codes.transposed(perm).reshaped(shape)):
            yield Hypothesis(cause=Cause.CODES_TRANSPOSED, stored=stored._replace(codes=codes))


def _zero_points(stored: Encoded) -> Iterator[Hypothesis]:
    zero = stored.zero or InMemory(np.zeros((), np.float32), stored.shape)
    for offset in (1, -1):
        moved = Mapped(np.add, zero, InMemory(np.array(offset, np.float32), stored.shape))
        yield Hypothesis(cause=Cause.ZERO_POINT_OFF_BY_ONE, stored=stored._replace(zero=moved))
