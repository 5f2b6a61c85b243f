"""llama.cpp's plain encoders for the five legacy types, bit for bit (`quantize_row_*_ref` in `ggml-quants.c`).

The gguf package has them too, at five times the cost. Each takes float32 [blocks, 32] and gives uint8 [blocks, bytes
of a block]. The arithmetic is float32 in ggml's order, since another order would move the ties.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from validator.formats.gguf.blocks.groups import extremes, peaks
from validator.formats.gguf.blocks.packing import columns, repeat_columns
from validator.tensors.lazy import Array

BLOCK_VALUES = 32


def _in_steps(values: Array, scales: Array) -> Array:
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    steps = repeat_columns(inverses, BLOCK_VALUES)
    steps *= values
    return steps


def _join(*fields: Array) -> Array:
    """Lay contiguous fields side by side, moving each as one item."""
    items = [field.view(f"V{field.shape[1] * field.itemsize}")[:, 0] for field in fields]
    blocks = np.rec.fromarrays(items)
    return np.asarray(blocks).view(np.uint8).reshape(len(blocks), blocks.itemsize)


def _truncate_and_pack(steps: Array, bits: int) -> list[Array]:
    """Give the fields that hold the codes: any fifth bits, then weights j and j + 16 in the nibbles of byte j."""
    codes = steps.astype(np.uint8).clip(0, 2**bits - 1)
    nibbles = codes & 15
    packed = columns(nibbles, 0, 16) | columns(nibbles, 16, 32) * np.uint8(16)
    if bits == 4:
        return [packed]
    fifth_bits = np.packbits((codes & 16).reshape(-1), bitorder="little").reshape(-1, 4)
    return [fifth_bits, packed]


def _signed_peaks(values: Array) -> Array:
    """Find each block's weight of the largest magnitude, or the first of several."""
    lowest, highest = extremes(values, BLOCK_VALUES)
    found = np.where(highest > -lowest, highest, lowest)
    tied = np.flatnonzero(highest == -lowest)
    found[tied, 0] = values[tied, np.abs(values[tied]).argmax(axis=1)]
    found += np.float32(0)  # ggml starts from +0, and no -0 replaces that
    return found


def _encode_q8_0(values: Array) -> Array:
    scales = peaks(values, BLOCK_VALUES) / np.float32(127)
    steps = _in_steps(values, scales)
    # C's roundf takes ties away from zero: add to the whole part the whole part of twice the fraction.
    whole = np.trunc(steps)
    steps -= whole
    steps += steps
    return _join(scales.astype("<f2"), whole.astype(np.int8) + steps.astype(np.int8))


def _encode_symmetric(values: Array, bits: int) -> Array:
    zero = 2 ** (bits - 1)
    scales = _signed_peaks(values) / np.float32(-zero)
    steps = _in_steps(values, scales)
    steps += np.float32(zero + 0.5)
    return _join(scales.astype("<f2"), *_truncate_and_pack(steps, bits))


def _encode_with_minimum(values: Array, bits: int) -> Array:
    lowest, highest = extremes(values, BLOCK_VALUES)
    scales = (highest - lowest) / np.float32(2**bits - 1)
    steps = _in_steps(values - repeat_columns(lowest, BLOCK_VALUES), scales)
    steps += np.float32(0.5)
    return _join(scales.astype("<f2"), lowest.astype("<f2"), *_truncate_and_pack(steps, bits))


ENCODERS: dict[str, Callable[[Array], Array]] = {
    "Q8_0": _encode_q8_0,
    "Q4_0": partial(_encode_symmetric, bits=4),
    "Q5_0": partial(_encode_symmetric, bits=5),
    "Q4_1": partial(_encode_with_minimum, bits=4),
    "Q5_1": partial(_encode_with_minimum, bits=5),
}
