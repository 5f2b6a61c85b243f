"""Arrays that are read a box at a time, so that memory does not grow with their size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A start and a stop for each axis."""

# As float32, a chunk and the two or three arrays derived from it stay in a core's cache.
CHUNK = 2**18
# How many elements of a transposed array are turned around at a time.
BAND = 2**22
CACHE_LINE = 64
# Skipping fewer elements than this costs more, in calls, than reading them.
SHORT_STRIDE = 2**13


def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def extent(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(start, stop) for start, stop in box])


def boxes(shape: Shape, limit: int = CHUNK) -> Iterator[Box]:
    """Cover a shape in row-major order. Each box is one run of memory, cut at a power of two to suit block sizes."""
    size = prod(shape)
    if size <= limit:
        if size:
            yield whole(shape)
        return
    axis, inner = 0, size // shape[0]
    while inner > limit:
        axis += 1
        inner //= shape[axis]
    step = 1 << (limit // inner).bit_length() - 1
    rest = whole(shape[axis + 1 :])
    for index in product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*((i, i + 1) for i in index), (start, min(start + step, shape[axis])), *rest)


class Lazy:
    """`read` returns an array of the box's rank that broadcasts to the box. Callers must not write to it."""

    __slots__ = ("shape",)
    shape: Shape

    def read(self, box: Box) -> Array:
        raise NotImplementedError

    def full(self, box: Box) -> Array:
        values, size = self.read(box), extent(box)
        return values if values.shape == size else np.broadcast_to(values, size)

    def array(self) -> Array:
        """All of it at once: for arrays known to be small."""
        return self.full(whole(self.shape))

    def chunks(self) -> Iterator[Array]:
        return (self.full(box) for box in boxes(self.shape))

    def flat(self, start: int, stop: int) -> Array:
        """A run of the elements in row-major order."""
        box, inner, offset = list(whole(self.shape)), prod(self.shape), 0
        for axis, size in enumerate(self.shape):
            inner //= size
            first, last = (start - offset) // inner, (stop - 1 - offset) // inner
            box[axis] = (first, last + 1)
            offset += first * inner
            if first != last:
                break
        return self.full(tuple(box)).reshape(-1)[start - offset : stop - offset]

    def transposed(self, perm: Sequence[int]) -> Lazy:
        order = tuple(perm)
        return self if order == tuple(range(len(order))) else self._permuted(order)

    def _permuted(self, perm: Shape) -> Lazy:
        moved = [axis for axis in perm if self.shape[axis] != 1]
        return self.reshaped(_pick(self.shape, perm)) if moved == sorted(moved) else Transposed(self, perm)

    def reshaped(self, shape: Shape) -> Lazy:
        return self if shape == self.shape else Reshaped(self, shape)


def _pick(values: Sequence[Any], perm: Sequence[int]) -> tuple[Any, ...]:
    return tuple([values[axis] for axis in perm])


def inverse(perm: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


class InMemory(Lazy):
    """An array at hand, broadcast to `shape` if one is given."""

    __slots__ = ("values",)

    def __init__(self, values: Array, shape: Shape | None = None) -> None:
        self.shape = values.shape if shape is None else shape
        missing = len(self.shape) - values.ndim
        self.values = values.reshape((1,) * missing + values.shape) if missing else values

    def read(self, box: Box) -> Array:
        if self.values.size == 1:
            return self.values
        index = [slice(None) if size == 1 else slice(*span) for size, span in zip(self.values.shape, box, strict=True)]
        return self.values[tuple(index)]

    def _permuted(self, perm: Shape) -> Lazy:
        return InMemory(self.values.transpose(perm), _pick(self.shape, perm))

    def reshaped(self, shape: Shape) -> Lazy:
        if self.values.size == 1:
            return InMemory(self.values.reshape(()), shape)
        return InMemory(self.values.reshape(shape)) if self.values.shape == self.shape else super().reshaped(shape)


class RowMajor(Lazy):
    """An array whose subclass reads runs of elements."""

    __slots__ = ()

    def read(self, box: Box) -> Array:
        shape, size = self.shape, extent(box)
        if size == shape:
            return self.flat(0, prod(shape)).reshape(shape)
        axis = max(i for i in range(len(shape)) if size[i] != shape[i])
        strides = [prod(shape[i + 1 :]) for i in range(axis + 1)]
        first = sum(span[0] * stride for span, stride in zip(box, strides, strict=False))
        run = size[axis] * strides[axis]
        if prod(size[:axis]) == 1:
            return self.flat(first, first + run).reshape(size)
        rows, stride = size[axis - 1], strides[axis - 1]
        batch = max(1, 2 * CHUNK // stride) if stride - run <= SHORT_STRIDE else 1
        out = np.empty((prod(size[: axis - 1]), rows, run), self.flat(first, first + 1).dtype)
        for plane, index in enumerate(product(*map(range, size[: axis - 1]))):
            base = first + sum(i * step for i, step in zip(index, strides, strict=False))
            for row in range(0, rows, batch):
                count, start = min(batch, rows - row), base + row * stride
                span = np.ascontiguousarray(self.flat(start, start + (count - 1) * stride + run))
                out[plane, row : row + count] = np.ndarray(
                    (count, run), span.dtype, span, 0, (stride * span.itemsize, span.itemsize)
                )
        return out.reshape(size)


class Reshaped(RowMajor):
    __slots__ = ("inner",)

    def __init__(self, inner: Lazy, shape: Shape) -> None:
        self.inner, self.shape = inner, shape

    def flat(self, start: int, stop: int) -> Array:
        return self.inner.flat(start, stop)

    def reshaped(self, shape: Shape) -> Lazy:
        return self.inner.reshaped(shape)


class ReadAhead(Lazy):
    """Reads up to `band` elements at a time, and keeps them for the boxes that follow."""

    __slots__ = ("_held", "band", "inner")

    def __init__(self, inner: Lazy, band: int) -> None:
        self.inner, self.band, self.shape = inner, band, inner.shape
        self._held: tuple[Box, Array] | None = None

    def read(self, box: Box) -> Array:
        if self._held is not None:
            index: list[Any] = []
            for (start, stop), (first, last) in zip(box, self._held[0], strict=True):
                if start < first or stop > last:
                    break
                index.append(slice(start - first, stop - first))
            else:
                return self._held[1][(*index, ...)]
        self._held, band = None, list(box)
        for axis in reversed(range(len(band))):
            start, stop = band[axis]
            growth = max(1, self.band // prod(extent(tuple(band))))
            band[axis] = (start, min(self.shape[axis], start + (stop - start) * growth))
        self._held = tuple(band), self._load(tuple(band))
        return self.read(box)

    def _load(self, band: Box) -> Array:
        return self.inner.full(band)

    def _permuted(self, perm: Shape) -> Lazy:
        return ReadAhead(self.inner.transposed(perm), self.band)


class Transposed(ReadAhead):
    __slots__ = ("perm",)

    def __init__(self, inner: Lazy, perm: Shape) -> None:
        super().__init__(inner, BAND)
        self.perm, self.shape = perm, _pick(inner.shape, perm)

    def _load(self, band: Box) -> Array:
        stored, out = _pick(band, inverse(self.perm)), None
        for tile in boxes(extent(stored)):
            part = self.inner.full(tuple([(a + c, b + c) for (a, b), (c, _) in zip(tile, stored, strict=True)]))
            if out is None:
                out = np.empty(extent(band), part.dtype)
            target = out[slices(_pick(tile, self.perm))].transpose(inverse(self.perm))
            # A few rows at a time: the rows of a weight lie a power of two apart, and compete for the same cache sets.
            rows = max(CACHE_LINE // part.itemsize, 4096 * len(part) // part.size)
            for start in range(0, len(part), rows):
                target[start : start + rows] = part[start : start + rows]
        assert out is not None
        return out

    def _permuted(self, perm: Shape) -> Lazy:
        return self.inner.transposed(_pick(self.perm, perm))


class Spread(Lazy):
    """Each element of `inner` stands for a block of the given size along each axis; the last may be short."""

    __slots__ = ("_ahead", "block", "inner")

    def __init__(self, inner: Lazy, shape: Shape, block: Shape) -> None:
        self.inner, self.shape, self.block = inner, shape, block
        self._ahead = ReadAhead(inner, CHUNK)

    def read(self, box: Box) -> Array:
        values = self._ahead.read(
            tuple([(a // n, (b - 1) // n + 1) for (a, b), n in zip(box, self.block, strict=True)])
        )
        for axis, size in enumerate(self.block):
            if size > 1 and values.shape[axis] > 1:
                start, stop = box[axis]
                counts = np.full(values.shape[axis], size)
                counts[0] -= start % size
                counts[-1] -= -stop % size
                values = np.repeat(values, counts, axis)
        return values

    def _permuted(self, perm: Shape) -> Lazy:
        return Spread(self.inner.transposed(perm), _pick(self.shape, perm), _pick(self.block, perm))


class Unpacked(Lazy):
    """Unsigned fields of `bits` bits, packed along an axis into the inner array's words, the first lowest."""

    __slots__ = ("axis", "bits", "inner", "word")

    def __init__(self, inner: Lazy, word: int, bits: int, axis: int, length: int) -> None:
        self.inner, self.word, self.bits, self.axis = inner, word, bits, axis
        self.shape = (*inner.shape[:axis], length, *inner.shape[axis + 1 :])

    def read(self, box: Box) -> Array:
        axis, (start, stop), per = self.axis, box[self.axis], self.word // self.bits
        words = self.inner.full((*box[:axis], (start // per, (stop - 1) // per + 1), *box[axis + 1 :]))
        before, after = words.shape[:axis], words.shape[axis + 1 :]
        rows, width, count = prod(words.shape[: axis + 1]), prod(after), 8 // self.bits
        # Narrowing casts are vectorized, and a strided copy of the words' bytes is not.
        rows_of_words, spread = words.reshape(rows, width), np.empty((rows, self.word // 8, width), np.uint8)
        for byte in range(self.word // 8):
            np.copyto(spread[:, byte], rows_of_words >> 8 * byte if byte else rows_of_words, "unsafe")
        octets = spread.reshape(-1, width)
        fields = octets if count == 1 else unpack_rows(octets, self.bits)
        index = (*[slice(None)] * axis, slice(start % per, start % per + stop - start))
        return fields.reshape((*before, -1, *after))[index]

    def _permuted(self, perm: Shape) -> Lazy:
        return Unpacked(self.inner.transposed(perm), self.word, self.bits, perm.index(self.axis), self.shape[self.axis])


def unpack_rows(octets: Array, bits: int) -> Array:
    """Split each byte of a contiguous [rows, width] array into fields: [rows, 8 / bits, width], the lowest first."""
    count, mask = 8 // bits, 2**bits - 1
    out = np.empty((len(octets), count, octets.shape[1]), np.uint8)
    source: Any = octets
    target: Any = out
    if octets.shape[1] % 8 == 0:  # eight bytes an operation
        source, target, mask = octets.view(np.uint64), out.view(np.uint64), mask * 0x0101010101010101
    for field in range(count):
        np.bitwise_and(source >> field * bits if field else source, mask, out=target[:, field])
    return out


class Mapped(Lazy):
    """An elementwise function of arrays of one shape."""

    __slots__ = ("function", "inputs")

    def __init__(self, function: Callable[..., Array], *inputs: Lazy) -> None:
        self.function, self.inputs, self.shape = function, inputs, inputs[0].shape

    def read(self, box: Box) -> Array:
        return np.asarray(self.function(*[array.read(box) for array in self.inputs]))

    def _permuted(self, perm: Shape) -> Lazy:
        return Mapped(self.function, *[array.transposed(perm) for array in self.inputs])

    def reshaped(self, shape: Shape) -> Lazy:
        return self if shape == self.shape else Mapped(self.function, *[array.reshaped(shape) for array in self.inputs])


class Window(Lazy):
    """A box of the inner array."""

    __slots__ = ("inner", "origin")

    def __init__(self, inner: Lazy, box: Box) -> None:
        self.inner, self.origin, self.shape = inner, box, extent(box)

    def read(self, box: Box) -> Array:
        return self.inner.read(tuple([(a + c, b + c) for (a, b), (c, _) in zip(box, self.origin, strict=True)]))

    def _permuted(self, perm: Shape) -> Lazy:
        return Window(self.inner.transposed(perm), _pick(self.origin, perm))
