"""Tells streamed files which of their tensors are about to be read, so that no read waits for a round trip."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

from validator.system.streaming import Span
from validator.tensors.lazy import Lazy, Window
from validator.tensors.tensor import FileRange, Tensor

# Bytes. A float32 vector with a value for each channel of the widest layers.
MAX_VECTOR_BYTES = 2**18


def keep_vectors(tensors: Iterable[Tensor]) -> None:
    """Fetch a model's norms, biases and scales of channels at once. Several steps read them, in no order."""
    vectors = (each for each in tensors if each.size == max(each.shape, default=1) and each.nbytes <= MAX_VECTOR_BYTES)
    spans = [span for vector in vectors for span in _spans(vector)]
    if spans:
        spans[0].file.streams.keep(spans)


def in_this_order(groups: Iterable[Iterable[Lazy]]) -> AbstractContextManager[None]:
    """Fetch ahead of a reader who takes one group of arrays after another."""
    spans = [[span for array in group for span in _spans(array)] for group in groups]
    first = next((group[0] for group in spans if group), None)
    return nullcontext() if first is None else first.file.streams.expecting(spans)


def _spans(array: object) -> Iterator[Span]:
    """Find the stored bytes behind an array. One that is missed is only fetched later."""
    if isinstance(array, Tensor):
        if isinstance(array.payload, FileRange) and array.payload.file.remote and array.nbytes:
            yield Span(array.payload.file.remote, array.payload.offset, array.payload.offset + array.nbytes)
    elif isinstance(array, Window) and isinstance(array.inner, Tensor) and array.inner.size and array.shape:
        (first, last), rows = array.origin[0], array.inner.shape[0]
        for file, start, stop in _spans(array.inner):
            yield Span(file, start + (stop - start) * first // rows, start + (stop - start) * last // rows)
    elif isinstance(array, tuple | list):
        for part in array:
            yield from _spans(part)
    elif isinstance(array, Lazy):
        slots = (name for kind in type(array).__mro__ for name in getattr(kind, "__slots__", ()))
        yield from _spans([getattr(array, name, None) for name in (*slots, *getattr(array, "__dict__", ()))])
