"""llama.cpp's plain encoders, bit for bit (`quantize_row_*_ref` in `ggml-quants.c`).

The five legacy types are encoded here, since the gguf package takes four times as long for them. The arithmetic is
float32 in ggml's order, because another order would move the ties.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np

from validator.formats.gguf.blocks.groups import extremes, peaks, signed_peaks
from validator.formats.gguf.blocks.packing import columns, repeat_columns
from validator.formats.gguf.file.types import BF16, GgmlType
from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array

LEGACY_BLOCK = 32


class Encoding(Protocol):
    """Blocks that are being encoded. Scales and packing take few calls for all of them, and rounding stays in cache."""

    def round(self, where: slice, values: Array) -> None:
        """Choose the codes of some blocks, given their source as float32."""

    def blocks(self) -> Array:
        """Give uint8 [blocks, bytes of a block], once all are rounded."""


def start_encoding(ggml_type: GgmlType, source: Array) -> Encoding:
    """Begin to encode contiguous float16 or float32 [blocks, weights of a block]."""
    match ggml_type.name:
        case "Q8_0":
            return _EightBits(source)
        case "Q4_0" | "Q5_0":
            return _Symmetric(source, bits=int(ggml_type.name[1]))
        case "Q4_1" | "Q5_1":
            return _WithMinimum(source, bits=int(ggml_type.name[1]))
    return _Whole(ggml_type, len(source))


class _Whole:
    """Casts, and the types that the gguf package encodes. It raises NotImplementedError for the K and IQ types."""

    def __init__(self, ggml_type: GgmlType, count: int) -> None:
        self._type = ggml_type
        self._blocks = np.empty((count, ggml_type.block_bytes), np.uint8)

    def round(self, where: slice, values: Array) -> None:
        if self._type.is_float and self._type != BF16:
            self._blocks[where].view(self._type.dtype.numpy)[...] = values
            return
        from gguf import GGMLQuantizationType, quantize

        stored = quantize(values.reshape(1, -1), GGMLQuantizationType(self._type.code))
        self._blocks[where] = stored.view(np.uint8).reshape(-1, self._type.block_bytes)

    def blocks(self) -> Array:
        return self._blocks


class _Legacy:
    def __init__(self, scales: Array) -> None:
        self._scales = scales
        self._inverses = 1 / np.where(scales == 0, np.float32(np.inf), scales)
        self._codes = np.empty((len(scales), LEGACY_BLOCK), np.int8)

    def _in_steps(self, where: slice, values: Array) -> Array:
        steps = repeat_columns(self._inverses[where], LEGACY_BLOCK)
        steps *= values
        return steps


class _EightBits(_Legacy):
    def __init__(self, source: Array) -> None:
        super().__init__(peaks(source, LEGACY_BLOCK) / np.float32(127))

    def round(self, where: slice, values: Array) -> None:
        steps = self._in_steps(where, values)
        # C's roundf takes ties away from zero. Setting the last bit moves a tie that way, and nothing across one.
        bits = steps.view(np.int32)
        bits |= 1
        self._codes[where] = np.rint(steps, out=steps)

    def blocks(self) -> Array:
        return _join(self._scales.astype("<f2"), self._codes)


class _Symmetric(_Legacy):
    def __init__(self, source: Array, bits: int) -> None:
        self._bits = bits
        self._zero = 2 ** (bits - 1)
        # ggml looks for the peak starting from +0, which no -0 replaces.
        super().__init__((signed_peaks(source) + np.float32(0)) / np.float32(-self._zero))

    def round(self, where: slice, values: Array) -> None:
        steps = self._in_steps(where, values)
        steps += np.float32(self._zero + 0.5)
        self._codes[where] = steps

    def blocks(self) -> Array:
        return _join(self._scales.astype("<f2"), *_pack(self._codes, self._bits))


class _WithMinimum(_Legacy):
    def __init__(self, source: Array, bits: int) -> None:
        self._bits = bits
        self._lowest, highest = extremes(as_float32(source), LEGACY_BLOCK)
        super().__init__((highest - self._lowest) / np.float32(2**bits - 1))

    def round(self, where: slice, values: Array) -> None:
        steps = self._in_steps(where, values - repeat_columns(self._lowest[where], LEGACY_BLOCK))
        steps += np.float32(0.5)
        self._codes[where] = steps

    def blocks(self) -> Array:
        return _join(self._scales.astype("<f2"), self._lowest.astype("<f2"), *_pack(self._codes, self._bits))


def _pack(codes: Array, bits: int) -> list[Array]:
    """Give the fields that hold the codes: any fifth bits, then weights j and j + 16 in the nibbles of byte j."""
    codes -= (codes == 2**bits).view(np.int8)  # the negative of a block's peak lies one past the last code
    fields = []
    if bits == 5:
        fields.append(np.packbits((codes > 15).reshape(-1), bitorder="little").reshape(-1, 4))
        codes &= 15
    packed = columns(codes, 16, 32)
    packed *= 16
    packed |= columns(codes, 0, 16)
    return [*fields, packed]


def _join(*fields: Array) -> Array:
    """Lay contiguous fields side by side, moving each as one item."""
    widths = [field.shape[1] * field.itemsize for field in fields]
    blocks = np.empty((len(fields[0]), sum(widths)), np.uint8)
    start = 0
    for field, width in zip(fields, widths, strict=True):
        blocks[:, start : start + width].view(f"V{width}")[...] = field.view(f"V{width}")
        start += width
    return blocks
