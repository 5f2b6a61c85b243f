"""The bit layouts of the block types whose codes are scalars. The structs are those of ggml's `ggml-common.h`.

Each function takes uint8 [blocks, bytes of a block]. numpy is slow on short rows, so runs of bytes are moved as
single items, and shifted eight bytes at a time.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of E2M1, by code. ggml halves the scale to match.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_EACH_BYTE = 0x0101010101010101


class Codes(NamedTuple):
    """Unpacked blocks. A block is one or more groups of weights, and weight = scale * level + offset."""

    levels: Array
    """int8 [blocks, weights of a block]"""
    scales: Array
    """float32 [blocks, groups]"""
    offsets: Array | None = None

    def per_weight(self, per_group: Array) -> Array:
        return repeat_columns(per_group, self.levels.shape[1] // self.scales.shape[1])

    def decode(self, weight_scales: Array | None = None) -> Array:
        """Give the values as float32. A caller that has the scales for each weight already can pass them."""
        values = self.levels.astype(np.float32)
        values *= self.per_weight(self.scales) if weight_scales is None else weight_scales
        if self.offsets is not None:
            values += self.per_weight(self.offsets)
        return values


def repeat_columns(values: Array, times: int) -> Array:
    """Repeat each column of a matrix. This and a plain operation take less time than broadcasting over short rows.

    `np.repeat` holds the interpreter's lock, which stalls the other threads. An assignment releases it.
    """
    rows, width = values.shape
    repeated = np.empty((rows, width, times), values.dtype)
    repeated[...] = values[:, :, None]
    return repeated.reshape(rows, width * times)


def columns(blocks: Array, start: int, stop: int) -> Array:
    """Copy a range of each block's bytes into a contiguous array."""
    return blocks[:, start:stop].view(f"V{stop - start}").copy().view(np.uint8)


def float16_at(blocks: Array, offset: int) -> Array:
    """Read a float16 field as float32 [blocks, 1]."""
    return as_float32(columns(blocks, offset, offset + 2).view("<f2"))


def bit_planes(packed: Array, bits: int, run: int) -> Array:
    """Split contiguous bytes into fields. Each `run` bytes give their lowest fields first, then their next ones."""
    per_byte = 8 // bits
    words = packed.reshape(-1).view(np.uint64)
    mask = (2**bits - 1) * _EACH_BYTE
    planes = np.empty((packed.size // run, per_byte), f"V{run}")
    for plane in range(per_byte):
        fields = words >> plane * bits if plane else words
        planes[:, plane] = (fields & mask).view(planes.dtype)
    return planes.view(np.uint8).reshape(len(packed), packed.shape[1] * per_byte)


def _bit_fields(packed: Array, bits: int) -> Array:
    """Split a few bytes of each block into [blocks, fields of a byte, bytes], the lowest field first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields: Array = packed[:, None] >> shifts[:, None] & 2**bits - 1
    return fields


def _single_bits(blocks: Array, start: int, stop: int) -> Array:
    bits = np.unpackbits(columns(blocks, start, stop).reshape(-1), bitorder="little")
    return bits.reshape(len(blocks), 8 * (stop - start))


def _nibbles(blocks: Array, start: int, stop: int, run: int) -> Array:
    return bit_planes(columns(blocks, start, stop), 4, run)


def _with_high_bits(low: Array, high: Array, shift: int) -> Array:
    return np.asarray(low | high * np.uint8(1 << shift))


def _centred(codes: Array, zero: int) -> Array:
    return codes.view(np.int8) - np.int8(zero)


def look_up(codes: Array, levels: tuple[int, ...]) -> Array:
    table = np.array(levels, np.int8).tobytes().ljust(256, b"\0")
    return np.frombuffer(codes.tobytes().translate(table), np.int8).reshape(codes.shape)


def q8_0(blocks: Array) -> Codes:
    return Codes(columns(blocks, 2, 34).view(np.int8), float16_at(blocks, 0))


def q4_0(blocks: Array) -> Codes:
    return Codes(_centred(_nibbles(blocks, 2, 18, run=16), 8), float16_at(blocks, 0))


def q4_1(blocks: Array) -> Codes:
    return Codes(_nibbles(blocks, 4, 20, run=16).view(np.int8), float16_at(blocks, 0), float16_at(blocks, 2))


def q5_0(blocks: Array) -> Codes:
    codes = _with_high_bits(_nibbles(blocks, 6, 22, run=16), _single_bits(blocks, 2, 6), shift=4)
    return Codes(_centred(codes, 16), float16_at(blocks, 0))


def q5_1(blocks: Array) -> Codes:
    codes = _with_high_bits(_nibbles(blocks, 8, 24, run=16), _single_bits(blocks, 4, 8), shift=4)
    return Codes(codes.view(np.int8), float16_at(blocks, 0), float16_at(blocks, 2))


def q1_0(blocks: Array) -> Codes:
    return Codes(_centred(2 * _single_bits(blocks, 2, 18), 1), float16_at(blocks, 0))


def q2_k(blocks: Array) -> Codes:
    codes = bit_planes(columns(blocks, 16, 80), 2, run=32)
    group_fields = columns(blocks, 0, 16)
    scales = float16_at(blocks, 80) * (group_fields & 15)
    offsets = -float16_at(blocks, 82) * (group_fields >> 4)
    return Codes(codes.view(np.int8), scales, offsets)


def q3_k(blocks: Array) -> Codes:
    low = bit_planes(columns(blocks, 32, 96), 2, run=32)
    high = bit_planes(columns(blocks, 0, 32), 1, run=32)
    scale_low = _nibbles(blocks, 96, 104, run=8)
    scale_high = _bit_fields(blocks[:, 104:108], 2).reshape(-1, 16)
    scales = float16_at(blocks, 108) * _centred(_with_high_bits(scale_low, scale_high, shift=4), 32)
    return Codes(_centred(_with_high_bits(low, high, shift=2), 4), scales)


def _six_bit_scales_and_offsets(blocks: Array) -> tuple[Array, Array]:
    """Unpack the eight scales and minima of Q4_K and Q5_K.

    Bytes 4 to 7 hold the first four scales and 8 to 11 the first four minima, in their low six bits. The last four
    have their low nibbles in bytes 12 to 15, and their two high bits at the top of the earlier bytes.
    """
    scale_words, minimum_words, nibble_words = columns(blocks, 4, 16).view("<u4").T

    def eight_fields(first_four: Array, low_nibbles: Array) -> Array:
        last_four = low_nibbles & 0x0F0F0F0F | first_four >> 2 & 0x30303030
        return np.stack([first_four & 0x3F3F3F3F, last_four], axis=1).view(np.uint8)

    scales = repeat_columns(float16_at(blocks, 0), 8) * eight_fields(scale_words, nibble_words)
    offsets = repeat_columns(-float16_at(blocks, 2), 8) * eight_fields(minimum_words, nibble_words >> 4)
    return scales, offsets


def q4_k(blocks: Array) -> Codes:
    return Codes(_nibbles(blocks, 16, 144, run=32).view(np.int8), *_six_bit_scales_and_offsets(blocks))


def q5_k(blocks: Array) -> Codes:
    high = bit_planes(columns(blocks, 16, 48), 1, run=32)
    codes = _with_high_bits(_nibbles(blocks, 48, 176, run=32), high, shift=4)
    return Codes(codes.view(np.int8), *_six_bit_scales_and_offsets(blocks))


def q6_k(blocks: Array) -> Codes:
    high = bit_planes(columns(blocks, 128, 192), 2, run=32)
    codes = _with_high_bits(_nibbles(blocks, 0, 128, run=64), high, shift=4)
    scales = repeat_columns(float16_at(blocks, 208), 16) * columns(blocks, 192, 208).view(np.int8)
    return Codes(_centred(codes, 32), scales)


def iq4_nl(blocks: Array) -> Codes:
    return Codes(look_up(_nibbles(blocks, 2, 18, run=16), IQ4_LEVELS), float16_at(blocks, 0))


def iq4_xs(blocks: Array) -> Codes:
    scale_low = _bit_fields(blocks[:, 4:8], 4).swapaxes(1, 2).reshape(-1, 8)
    scale_high = _bit_fields(blocks[:, 2:4], 2).swapaxes(1, 2).reshape(-1, 8)
    scales = float16_at(blocks, 0) * _centred(_with_high_bits(scale_low, scale_high, shift=4), 32)
    return Codes(look_up(_nibbles(blocks, 8, 136, run=16), IQ4_LEVELS), scales)


def tq1_0(blocks: Array) -> Codes:
    """A byte is a fraction in base 3. Times 3, its digits move up and the overflow drops the top one."""

    def digits(start: int, stop: int, count: int) -> Array:
        shifted = blocks[:, None, start:stop] * (3 ** np.arange(count, dtype=np.uint8))[:, None]
        return np.asarray((shifted.astype(np.uint16) * 3 >> 8).astype(np.uint8).reshape(-1, count * (stop - start)))

    codes = np.hstack([digits(0, 32, count=5), digits(32, 48, count=5), digits(48, 52, count=4)])
    return Codes(_centred(codes, 1), float16_at(blocks, 52))


def tq2_0(blocks: Array) -> Codes:
    return Codes(_centred(bit_planes(columns(blocks, 0, 64), 2, run=32), 1), float16_at(blocks, 64))


def mxfp4(blocks: Array) -> Codes:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return Codes(look_up(_nibbles(blocks, 1, 17, run=16), FP4_LEVELS), scales)


def nvfp4(blocks: Array) -> Codes:
    from gguf.quants import NVFP4

    scales = NVFP4.ue4m3_to_fp32(blocks[:, :4]).astype(np.float32)
    return Codes(look_up(_nibbles(blocks, 4, 36, run=8), FP4_LEVELS), scales)
