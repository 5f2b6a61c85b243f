"""Arrays that are read a box at a time, so that memory does not grow with their size."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from validator.tensors.dtypes import as_float32

Array = NDArray[Any]
Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A start and a stop for each axis."""

# Elements. As float32, a chunk and the two or three arrays derived from it stay in a core's cache.
CHUNK = 2**18
# Elements of a transposed array that are rearranged at a time.
BAND = 2**22
# Bytes.
CACHE_LINE = 64
PAGE = 4096
# Elements. Skipping fewer than this costs more, in calls, than reading them.
SHORT_STRIDE = 2**13


def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def extent(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(start, stop) for start, stop in box])


def moved(box: Box, origin: Box) -> Box:
    """Translate a box that is measured from the first corner of `origin` into the coordinates of `origin`."""
    return tuple([(start + first, stop + first) for (start, stop), (first, _) in zip(box, origin, strict=True)])


def with_span(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def broadcast_index(shape: Shape, box: Box) -> tuple[slice, ...]:
    """Index the part of an array of this shape that broadcasts to the box."""
    index = [slice(None)] * len(shape)
    for axis, size in enumerate(shape):
        if size != 1:
            index[axis] = slice(*box[axis])
    return tuple(index)


def boxes(shape: Shape, limit: int = CHUNK) -> Iterator[Box]:
    """Cover a shape in row-major order. Each box is one run of memory, cut at a power of two to suit block sizes."""
    size = prod(shape)
    if size == 0:
        return
    if size <= limit:
        yield whole(shape)
        return
    axis = 0
    while prod(shape[axis + 1 :]) > limit:
        axis += 1
    inner = shape[axis + 1 :]
    fitting = limit // prod(inner)
    step = 2 ** (fitting.bit_length() - 1)
    for index in product(*map(range, shape[:axis])):
        outer = [(position, position + 1) for position in index]
        for start in range(0, shape[axis], step):
            yield (*outer, (start, min(start + step, shape[axis])), *whole(inner))


def permuted(values: Sequence[Any], perm: Sequence[int]) -> tuple[Any, ...]:
    return tuple([values[axis] for axis in perm])


def inverse(perm: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


class Lazy:
    """An array that is read on demand. Several threads may read one at the same time."""

    __slots__ = ("shape",)
    shape: Shape

    def read(self, box: Box) -> Array:
        """Read an array of the box's rank that broadcasts to the box. Callers must not write to it."""
        raise NotImplementedError

    def full(self, box: Box) -> Array:
        """Read an array of exactly the box's shape."""
        values = self.read(box)
        size = extent(box)
        if values.shape == size:
            return values
        return np.broadcast_to(values, size)

    def array(self) -> Array:
        """Read all of it at once: for arrays known to be small."""
        return self.full(whole(self.shape))

    def chunks(self) -> Iterator[Array]:
        return (self.full(box) for box in boxes(self.shape))

    def is_all(self, value: float) -> bool:
        return all((chunk == value).all() for chunk in self.chunks())

    def flat(self, start: int, stop: int) -> Array:
        """Read a run of the elements in row-major order, through the smallest box that holds it."""
        box = list(whole(self.shape))
        stride = prod(self.shape)
        offset = 0
        for axis, size in enumerate(self.shape):
            stride //= size
            first = (start - offset) // stride
            last = (stop - 1 - offset) // stride
            box[axis] = (first, last + 1)
            offset += first * stride
            if first != last:
                break
        # A run from one expert into the next would read both of them whole.
        if prod(extent(tuple(box))) > stop - start + CHUNK:
            cut = offset + stride * (1 if start > offset else last - first)
            return np.concatenate([self.flat(start, cut), self.flat(cut, stop)])
        return self.full(tuple(box)).reshape(-1)[start - offset : stop - offset]

    def transposed(self, perm: Sequence[int]) -> Lazy:
        order = tuple(perm)
        if order == tuple(range(len(order))):
            return self
        return self._permuted(order)

    def _permuted(self, perm: Shape) -> Lazy:
        long_axes = [axis for axis in perm if self.shape[axis] != 1]
        if long_axes == sorted(long_axes):  # no element changes its place in memory
            return self.reshaped(permuted(self.shape, perm))
        return Transposed(self, perm)

    def reshaped(self, shape: Shape) -> Lazy:
        if shape == self.shape:
            return self
        return Reshaped(self, shape)


class InMemory(Lazy):
    """An array at hand, broadcast to `shape` if one is given."""

    __slots__ = ("values",)

    def __init__(self, values: Array, shape: Shape | None = None) -> None:
        self.shape = values.shape if shape is None else shape
        if missing := len(self.shape) - values.ndim:
            values = values.reshape((1,) * missing + values.shape)
        self.values = values

    def read(self, box: Box) -> Array:
        if self.values.size == 1:
            return self.values
        return self.values[broadcast_index(self.values.shape, box)]

    def _permuted(self, perm: Shape) -> Lazy:
        return InMemory(self.values.transpose(perm), permuted(self.shape, perm))

    def reshaped(self, shape: Shape) -> Lazy:
        if self.values.size == 1:
            return InMemory(self.values.reshape(()), shape)
        if self.values.shape == self.shape:
            return InMemory(self.values.reshape(shape))
        return super().reshaped(shape)


class RowMajor(Lazy):
    """An array whose subclass reads runs of elements with `flat`."""

    __slots__ = ()

    def read(self, box: Box) -> Array:
        shape = self.shape
        size = extent(box)
        if size == shape:
            return self.flat(0, prod(shape)).reshape(shape)
        if size[1:] == shape[1:]:  # whole rows, as most boxes are
            start, stop = box[0]
            row = prod(shape[1:])
            return self.flat(start * row, stop * row).reshape(size)
        # The box is whole along the axes after this one, so it consists of runs that start here.
        axis = max(index for index in range(len(shape)) if size[index] != shape[index])
        strides = [prod(shape[index + 1 :]) for index in range(axis + 1)]
        first = sum(start * stride for (start, _), stride in zip(box, strides, strict=False))
        run = size[axis] * strides[axis]
        if prod(size[:axis]) == 1:
            return self.flat(first, first + run).reshape(size)
        planes = size[: axis - 1]
        out = np.empty((prod(planes), size[axis - 1], run), self.flat(first, first + 1).dtype)
        for plane, index in zip(out, product(*map(range, planes)), strict=True):
            offset = sum(position * stride for position, stride in zip(index, strides, strict=False))
            self._read_runs(plane, first + offset, strides[axis - 1])
        return out.reshape(size)

    def _read_runs(self, out: Array, first: int, stride: int) -> None:
        """Fill each row of `out` with a run. Runs that lie close together are read in one call, gaps and all."""
        rows, run = out.shape
        batch = 1
        if stride - run <= SHORT_STRIDE:
            batch = max(1, 2 * CHUNK // stride)
        for row in range(0, rows, batch):
            count = min(batch, rows - row)
            start = first + row * stride
            span = np.ascontiguousarray(self.flat(start, start + (count - 1) * stride + run))
            strides = (stride * span.itemsize, span.itemsize)
            out[row : row + count] = np.ndarray((count, run), span.dtype, span, strides=strides)


class Reshaped(RowMajor):
    __slots__ = ("inner",)

    def __init__(self, inner: Lazy, shape: Shape) -> None:
        self.inner = inner
        self.shape = shape

    def flat(self, start: int, stop: int) -> Array:
        return self.inner.flat(start, stop)

    def reshaped(self, shape: Shape) -> Lazy:
        return self.inner.reshaped(shape)


class _Band(NamedTuple):
    box: Box
    values: Array

    def part(self, box: Box) -> Array | None:
        """Cut a box out of the band, or give None if the band does not hold all of it."""
        index = []
        for (start, stop), (first, last) in zip(box, self.box, strict=True):
            if start < first or stop > last:
                return None
            index.append(slice(start - first, stop - first))
        return self.values[tuple(index)]


class _Bands(threading.local):
    """What each thread has read ahead."""

    def __init__(self) -> None:
        self.held: WeakKeyDictionary[ReadAhead, _Band] = WeakKeyDictionary()


_bands = _Bands()


def release_buffers() -> None:
    """Drop what this thread has read ahead. Without it, a list of views would come to hold a band of each."""
    if _bands.held:
        _bands.held.clear()


class ReadAhead(Lazy):
    """Reads up to `band` elements at a time, and keeps them for the boxes that follow."""

    __slots__ = ("__weakref__", "band", "inner")

    def __init__(self, inner: Lazy, band: int) -> None:
        self.inner = inner
        self.band = band
        self.shape = inner.shape

    def read(self, box: Box) -> Array:
        if extent(box) == self.shape:
            return self._load(box)
        held = _bands.held
        if self in held:
            part = held[self].part(box)
            if part is not None:
                return part
            del held[self]  # before the next band is allocated
        grown = self._grown(box)
        values = self._load(grown)
        held[self] = _Band(grown, values)
        return values[slices(whole(extent(box)))]

    def _grown(self, box: Box) -> Box:
        """Extend a box by whole multiples of itself, along the last axes first."""
        for axis in reversed(range(len(box))):
            start, stop = box[axis]
            growth = max(1, self.band // prod(extent(box)))
            box = with_span(box, axis, start, min(self.shape[axis], start + (stop - start) * growth))
        return box

    def _load(self, band: Box) -> Array:
        return self.inner.full(band)

    def _permuted(self, perm: Shape) -> Lazy:
        return ReadAhead(self.inner.transposed(perm), self.band)


class Transposed(ReadAhead):
    __slots__ = ("perm",)

    def __init__(self, inner: Lazy, perm: Shape) -> None:
        super().__init__(inner, BAND)
        self.perm = perm
        self.shape = permuted(inner.shape, perm)

    def _load(self, band: Box) -> Array:
        back = inverse(self.perm)
        stored = permuted(band, back)
        out = None
        for tile in boxes(extent(stored)):
            part = self.inner.full(moved(tile, stored))
            if out is None:
                out = np.empty(extent(band), part.dtype)
            target = out[slices(permuted(tile, self.perm))].transpose(back)
            # A few rows at a time: the rows of a weight lie a power of two apart, and compete for the same cache sets.
            rows = max(CACHE_LINE // part.itemsize, PAGE * len(part) // part.size)
            for start in range(0, len(part), rows):
                target[start : start + rows] = part[start : start + rows]
        assert out is not None
        return out

    def _permuted(self, perm: Shape) -> Lazy:
        return self.inner.transposed(permuted(self.perm, perm))


class Spread(Lazy):
    """Each element of `inner` stands for a block of the given size along each axis; the last may be short."""

    __slots__ = ("_ahead", "block", "inner")

    def __init__(self, inner: Lazy, shape: Shape, block: Shape, ahead: int = CHUNK) -> None:
        """`ahead` elements of `inner` are read at a time."""
        self.inner = inner
        self.shape = shape
        self.block = block
        self._ahead = ReadAhead(inner, ahead)

    def read_blocks(self, box: Box) -> Array:
        """Read one element for each block that a box touches."""
        spans = zip(box, self.block, strict=True)
        values = self._ahead.read(tuple([(start // size, (stop - 1) // size + 1) for (start, stop), size in spans]))
        if values.dtype == np.float16:  # numpy computes slowly with halves, so widen them while they are few
            return as_float32(values)
        return values

    def read(self, box: Box) -> Array:
        values = self.read_blocks(box)
        for axis, size in enumerate(self.block):
            if size > 1 and values.shape[axis] > 1:
                values = np.repeat(values, _repeats(box[axis], size, values.shape[axis]), axis)
        return values

    def _permuted(self, perm: Shape) -> Lazy:
        return Spread(self.inner.transposed(perm), permuted(self.shape, perm), permuted(self.block, perm))


def _repeats(span: tuple[int, int], size: int, blocks: int) -> Array | int:
    """Count the elements that a span has in each block of this size. One number for all is quicker to repeat by."""
    start, stop = span
    if stop - start == size * blocks:
        return size
    counts = np.full(blocks, size)
    counts[0] -= start % size
    counts[-1] -= -stop % size
    return counts


class Unpacked(Lazy):
    """Unsigned fields of `bits` bits, packed along an axis into the inner array's words, the first lowest."""

    __slots__ = ("axis", "bits", "inner", "word")

    def __init__(self, inner: Lazy, word: int, bits: int, axis: int, length: int) -> None:
        """`word` is the number of bits in an element of `inner`, and `length` the number of fields along the axis."""
        self.inner = inner
        self.word = word
        self.bits = bits
        self.axis = axis
        self.shape = (*inner.shape[:axis], length, *inner.shape[axis + 1 :])

    def read(self, box: Box) -> Array:
        axis = self.axis
        start, stop = box[axis]
        per_word = self.word // self.bits
        words = self.inner.full(with_span(box, axis, start // per_word, (stop - 1) // per_word + 1))
        before = words.shape[:axis]
        after = words.shape[axis + 1 :]
        if prod(after) == 1:
            fields = unpack_bytes(self._bytes_in_order(words), self.bits)
        else:
            fields = self._unpack_rows(words.reshape(-1, prod(after)))
        skipped = start % per_word
        index = (*[slice(None)] * axis, slice(skipped, skipped + stop - start))
        return fields.reshape((*before, -1, *after))[index]

    def _bytes_in_order(self, words: Array) -> Array:
        if words.itemsize * 8 != self.word:
            words = words.astype(f"<u{self.word // 8}")
        return np.ascontiguousarray(words).reshape(-1).view(np.uint8)

    def _unpack_rows(self, words: Array) -> Array:
        """Split each row of words into one row for each field."""
        rows, width = words.shape
        # Narrowing casts are vectorized, and a strided copy of the words' bytes is not.
        octets = np.empty((rows, self.word // 8, width), np.uint8)
        np.copyto(octets[:, 0], words, "unsafe")
        for byte in range(1, self.word // 8):
            np.copyto(octets[:, byte], words >> 8 * byte, "unsafe")
        if self.bits == 8:
            return octets
        return unpack_rows(octets.reshape(-1, width), self.bits)

    def _permuted(self, perm: Shape) -> Lazy:
        return Unpacked(self.inner.transposed(perm), self.word, self.bits, perm.index(self.axis), self.shape[self.axis])


def unpack_bytes(octets: Array, bits: int) -> Array:
    """Split each byte of a flat array into fields of 1, 2, 4 or 8 bits, the lowest first."""
    count = 8 // bits
    if count == 1:
        return octets
    # Give each byte a word with one byte for each field, and copy the byte so that each field lands in its own.
    words = octets.astype(f"<u{count}")
    span = count // 2
    while span:
        words |= words << span * (8 - bits)
        words &= sum((2 ** (span * bits) - 1) << 8 * byte for byte in range(0, count, span))
        span //= 2
    return words.view(np.uint8)


def unpack_rows(octets: Array, bits: int) -> Array:
    """Split each byte of a contiguous [rows, width] array into fields: [rows, 8 / bits, width], the lowest first."""
    rows, width = octets.shape
    out = np.empty((rows, 8 // bits, width), np.uint8)
    mask = 2**bits - 1
    source: Any = octets
    target: Any = out
    if width % 8 == 0:  # eight bytes an operation
        source = octets.view(np.uint64)
        target = out.view(np.uint64)
        mask *= 0x0101010101010101
    np.bitwise_and(source, mask, out=target[:, 0])
    for field in range(1, 8 // bits):
        np.bitwise_and(source >> field * bits, mask, out=target[:, field])
    return out


class Mapped(Lazy):
    """An elementwise function of arrays of one shape."""

    __slots__ = ("function", "inputs")

    def __init__(self, function: Callable[..., Array], *inputs: Lazy) -> None:
        self.function = function
        self.inputs = inputs
        self.shape = inputs[0].shape

    def read(self, box: Box) -> Array:
        return np.asarray(self.function(*[array.read(box) for array in self.inputs]))

    def _permuted(self, perm: Shape) -> Lazy:
        return Mapped(self.function, *[array.transposed(perm) for array in self.inputs])

    def reshaped(self, shape: Shape) -> Lazy:
        if shape == self.shape:
            return self
        return Mapped(self.function, *[array.reshaped(shape) for array in self.inputs])


class Window(Lazy):
    """A box of the inner array."""

    __slots__ = ("inner", "origin")

    def __init__(self, inner: Lazy, box: Box) -> None:
        self.inner = inner
        self.origin = box
        self.shape = extent(box)

    def read(self, box: Box) -> Array:
        return self.inner.read(moved(box, self.origin))

    def _permuted(self, perm: Shape) -> Lazy:
        return Window(self.inner.transposed(perm), permuted(self.origin, perm))


class Taken(Lazy):
    """`np.take` along an axis. The caller has checked that every index lies inside the inner array.

    A read spans the least to the greatest index that it needs, so along the first axis of a large array the
    indices should stay near their own position.
    """

    __slots__ = ("axis", "index", "inner")

    def __init__(self, inner: Lazy, axis: int, index: Array) -> None:
        self.inner = inner
        self.axis = axis
        self.index = index
        self.shape = (*inner.shape[:axis], len(index), *inner.shape[axis + 1 :])

    def read(self, box: Box) -> Array:
        index = self.index[slice(*box[self.axis])]
        first = int(index.min())
        values = self.inner.read(with_span(box, self.axis, first, int(index.max()) + 1))
        if values.shape[self.axis] == 1:
            return values
        return values.take(index - first, self.axis)

    def _permuted(self, perm: Shape) -> Lazy:
        return Taken(self.inner.transposed(perm), perm.index(self.axis), self.index)


class Joined(Lazy):
    """`np.concatenate` of arrays whose other axes agree."""

    __slots__ = ("axis", "parts", "starts")

    def __init__(self, parts: Sequence[Lazy], axis: int) -> None:
        self.parts = tuple(parts)
        self.axis = axis
        *self.starts, length = accumulate((part.shape[axis] for part in parts), initial=0)
        self.shape = (*parts[0].shape[:axis], length, *parts[0].shape[axis + 1 :])

    def read(self, box: Box) -> Array:
        start, stop = box[self.axis]
        pieces = []
        for part, offset in zip(self.parts, self.starts, strict=True):
            first = max(start - offset, 0)
            last = min(stop - offset, part.shape[self.axis])
            if first < last:
                pieces.append(part.full(with_span(box, self.axis, first, last)))
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces, self.axis)

    def _permuted(self, perm: Shape) -> Lazy:
        return Joined([part.transposed(perm) for part in self.parts], perm.index(self.axis))
