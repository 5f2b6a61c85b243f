"""Finds the few float tensors that deserve a closer look, from their bits and many small tensors at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from validator.tensors import dtypes
from validator.tensors.lazy import Array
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


_FORMATS = {
    dtypes.DOUBLE.code: _Bits("<u8", 2**63 - 1, 0x7FF << 52, 1 << 52),
    dtypes.FLOAT.code: _Bits("<u4", 2**31 - 1, 0xFF << 23, 1 << 23),
    dtypes.BFLOAT16.code: _Bits("<u2", 2**15 - 1, 0xFF << 7, 1 << 7),
    dtypes.FLOAT16.code: _Bits("<u2", 2**15 - 1, 0x1F << 10),
    dtypes.FLOAT8E4M3FN.code: _Bits("u1", 0x7F, 0x7F),
    dtypes.FLOAT8E5M2.code: _Bits("u1", 0x7F, 0x7C),
    dtypes.FLOAT8E8M0.code: _Bits("u1", 0xFF, 0xFF, 0),
    **{dtype.code: _Bits("u1", 0xFF, 0xFF, 0, 0x7F) for dtype in (dtypes.FLOAT8E4M3FNUZ, dtypes.FLOAT8E5M2FNUZ)},
}


def suspects(tensors: Iterable[Tensor], as_scales: bool = False) -> set[Tensor]:
    """Those with a value that is not finite or, `as_scales`, one that is zero or denormal. Each must be readable."""
    found: set[Tensor] = set()
    held: dict[int, list[tuple[Tensor, bytes]]] = {code: [] for code in _FORMATS}
    for tensor in tensors:
        code, payload = tensor.dtype.code, tensor.payload
        if code not in held:
            continue
        if isinstance(payload, bytes):
            held[code].append((tensor, payload))
        elif any(len(_faults(chunk, _FORMATS[code], as_scales)) for chunk in tensor.byte_chunks()):
            found.add(tensor)
    for code, listed in held.items():
        for start in range(0, len(listed), _TENSORS_AT_ONCE):
            found.update(_in_batch(listed[start : start + _TENSORS_AT_ONCE], _FORMATS[code], as_scales))
    return found


def _in_batch(batch: list[tuple[Tensor, bytes]], bits: _Bits, as_scales: bool) -> Iterator[Tensor]:
    faults = _faults(np.frombuffer(b"".join([payload for _, payload in batch]), np.uint8), bits, as_scales)
    if len(faults):
        ends = np.cumsum([tensor.size for tensor, _ in batch])
        yield from (batch[index][0] for index in set(np.searchsorted(ends, faults, "right").tolist()))


def _faults(octets: Array, bits: _Bits, as_scales: bool) -> Array:
    words = octets.view(bits.word)
    magnitudes = (words ^ bits.flip if bits.flip else words) & bits.mask
    floor = bits.smallest if as_scales else 0
    if not len(words) or (magnitudes.max() < bits.infinity and (not floor or magnitudes.min() >= floor)):
        return np.zeros(0, np.intp)
    return np.flatnonzero((magnitudes >= bits.infinity) | (magnitudes < floor))
