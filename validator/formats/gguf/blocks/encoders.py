"""llama.cpp's plain encoders for the five legacy types, bit for bit (`quantize_row_*_ref` in `ggml-quants.c`).

The gguf package has them too, at three times the cost. Each takes float32 [blocks, 32], and the same values as they
were read, which may be float16. It gives uint8 [blocks, bytes of a block]. The arithmetic is float32 in ggml's order,
since another order would move the ties.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from validator.formats.gguf.blocks.groups import extremes, peaks, signed_peaks
from validator.formats.gguf.blocks.packing import columns, repeat_columns
from validator.tensors.lazy import Array

BLOCK_VALUES = 32


def _in_steps(values: Array, scales: Array) -> Array:
    inverses = 1 / np.where(scales == 0, np.float32(np.inf), scales)
    steps = repeat_columns(inverses, BLOCK_VALUES)
    steps *= values
    return steps


def _join(*fields: Array) -> Array:
    """Lay contiguous fields side by side, moving each as one item."""
    widths = [field.shape[1] * field.itemsize for field in fields]
    blocks = np.empty((len(fields[0]), sum(widths)), np.uint8)
    start = 0
    for field, width in zip(fields, widths, strict=True):
        blocks[:, start : start + width].view(f"V{width}")[...] = field.view(f"V{width}")
        start += width
    return blocks


def _truncate_and_pack(steps: Array, bits: int) -> list[Array]:
    """Give the fields that hold the codes: any fifth bits, then weights j and j + 16 in the nibbles of byte j."""
    codes = steps.astype(np.uint8)
    codes -= codes == 2**bits  # the negative of a block's peak lies one past the last code
    fields = []
    if bits == 5:
        fields.append(np.packbits((codes > 15).reshape(-1), bitorder="little").reshape(-1, 4))
        codes &= 15
    packed = columns(codes, 16, 32)
    packed *= 16
    packed |= columns(codes, 0, 16)
    return [*fields, packed]


def _encode_q8_0(values: Array, as_read: Array) -> Array:
    scales = peaks(as_read, BLOCK_VALUES) / np.float32(127)
    steps = _in_steps(values, scales)
    # C's roundf takes ties away from zero. Setting the last bit moves a tie that way, and carries nothing across one.
    steps.view(np.int32)[...] |= 1
    return _join(scales.astype("<f2"), np.rint(steps, out=steps).astype(np.int8))


def _encode_symmetric(values: Array, as_read: Array, bits: int) -> Array:
    zero = 2 ** (bits - 1)
    # ggml looks for the peak starting from +0, which no -0 replaces.
    scales = (signed_peaks(as_read) + np.float32(0)) / np.float32(-zero)
    steps = _in_steps(values, scales)
    steps += np.float32(zero + 0.5)
    return _join(scales.astype("<f2"), *_truncate_and_pack(steps, bits))


def _encode_with_minimum(values: Array, as_read: Array, bits: int) -> Array:
    lowest, highest = extremes(values, BLOCK_VALUES)
    scales = (highest - lowest) / np.float32(2**bits - 1)
    steps = _in_steps(values - repeat_columns(lowest, BLOCK_VALUES), scales)
    steps += np.float32(0.5)
    return _join(scales.astype("<f2"), lowest.astype("<f2"), *_truncate_and_pack(steps, bits))


ENCODERS: dict[str, Callable[[Array, Array], Array]] = {
    "Q8_0": _encode_q8_0,
    "Q4_0": partial(_encode_symmetric, bits=4),
    "Q5_0": partial(_encode_symmetric, bits=5),
    "Q4_1": partial(_encode_with_minimum, bits=4),
    "Q5_1": partial(_encode_with_minimum, bits=5),
}
