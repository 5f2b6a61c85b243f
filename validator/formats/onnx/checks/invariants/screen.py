"""Finds the few float tensors that deserve a closer look, from their bits and many small tensors at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from validator.tensors import dtypes
from validator.tensors.lazy import Array, Lazy
from validator.tensors.tensor import Tensor

_TENSORS_AT_ONCE = 1024


class _Bits(NamedTuple):
    """With `flip` toggled and `mask` applied, patterns from `infinity` up are not finite."""

    word: str
    mask: int
    infinity: int
    smallest: int = 1
    """The first pattern that makes a usable scale: the smallest normal number, or for float16 any but zero."""
    flip: int = 0


_SCALE_FORMATS = {
    dtypes.DOUBLE.code: _Bits("<u8", 2**63 - 1, 0x7FF << 52, 1 << 52),
    dtypes.FLOAT.code: _Bits("<u4", 2**31 - 1, 0xFF << 23, 1 << 23),
    dtypes.BFLOAT16.code: _Bits("<u2", 2**15 - 1, 0xFF << 7, 1 << 7),
    dtypes.FLOAT16.code: _Bits("<u2", 2**15 - 1, 0x1F << 10),
    dtypes.FLOAT8E4M3FN.code: _Bits("u1", 0x7F, 0x7F),
    dtypes.FLOAT8E5M2.code: _Bits("u1", 0x7F, 0x7C),
    dtypes.FLOAT8E8M0.code: _Bits("u1", 0xFF, 0xFF, 0),
    **{dtype.code: _Bits("u1", 0xFF, 0xFF, 0, 0x7F) for dtype in (dtypes.FLOAT8E4M3FNUZ, dtypes.FLOAT8E5M2FNUZ)},
}
_VALUE_FORMATS = {code: bits._replace(smallest=0) for code, bits in _SCALE_FORMATS.items()}


class Tally(NamedTuple):
    hits: int = 0
    first: float = 0.0
    position: int = 0
    """Of the first, in row-major order."""


Test = Callable[[Array], Array]
"""Marks the values of interest."""


def is_not_finite(values: Array) -> Array:
    return np.asarray(~np.isfinite(values))


def tally(values: Lazy, test: Test) -> Tally:
    """Count the values that pass a test, and find the first."""
    result = Tally()
    offset = 0
    for chunk in values.chunks():
        hits = np.flatnonzero(test(chunk))
        if len(hits) and not result.hits:
            result = Tally(0, float(chunk.flat[hits[0]]), offset + int(hits[0]))
        result = result._replace(hits=result.hits + len(hits))
        offset += chunk.size
    return result


def suspects(tensors: Iterable[Tensor], *, as_scales: bool = False) -> set[Tensor]:
    """Return those with a value that is not finite or, `as_scales`, is zero or denormal. Each must be readable."""
    formats = _SCALE_FORMATS if as_scales else _VALUE_FORMATS
    found: set[Tensor] = set()
    in_memory: dict[int, dict[Tensor, bytes]] = {code: {} for code in formats}
    for tensor in tensors:
        code = tensor.dtype.code
        if code not in formats:
            continue
        if isinstance(tensor.payload, bytes):
            in_memory[code][tensor] = tensor.payload
        elif any(len(_faults(chunk, formats[code])) for chunk in tensor.byte_chunks()):
            found.add(tensor)
    for code, payloads in in_memory.items():
        found.update(_small_suspects(payloads, formats[code]))
    return found


def _small_suspects(payloads: dict[Tensor, bytes], bits: _Bits) -> Iterator[Tensor]:
    tensors = list(payloads)
    for start in range(0, len(tensors), _TENSORS_AT_ONCE):
        batch = tensors[start : start + _TENSORS_AT_ONCE]
        faults = _faults(np.frombuffer(b"".join(map(payloads.__getitem__, batch)), np.uint8), bits)
        if len(faults):
            ends = np.cumsum([tensor.size for tensor in batch])
            yield from (batch[index] for index in np.unique(np.searchsorted(ends, faults, "right")))


def _faults(octets: Array, bits: _Bits) -> Array:
    """Return the positions of the values that lie outside `smallest` to `infinity`."""
    words = octets.view(bits.word)
    if bits.flip:
        words = words ^ bits.flip
    magnitudes = words & bits.mask
    too_large = magnitudes.max(initial=0) >= bits.infinity
    too_small = bits.smallest > 0 and magnitudes.min(initial=bits.smallest) < bits.smallest
    if too_large or too_small:
        return np.flatnonzero((magnitudes >= bits.infinity) | (magnitudes < bits.smallest))
    return np.zeros(0, np.intp)
