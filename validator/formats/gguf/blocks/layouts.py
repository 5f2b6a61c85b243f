"""What the judge needs to know of each block type and the gguf package does not tell: where its scales lie, and
which values a code can take. The structs are those of ggml's `ggml-common.h`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from validator.formats.gguf.file.types import F16
from validator.tensors.lazy import Array

Scales = Callable[[Array], tuple[Array, Array | None]]
"""Takes blocks, and gives the scale and any offset of each group of weights: weight = scale * level + offset."""


class Layout(NamedTuple):
    bits: float
    """The precision of a code, as the bits of a uniform grid that is as fine."""
    group: int
    """The weights that share a scale."""
    reach: float
    """The largest weight that a block holds, in units of its stored scale."""
    halves: tuple[int, ...] = ()
    """The offsets of the float16 fields in a block."""
    levels: tuple[int, ...] = ()
    """The values of a code, ascending; empty if codes index a grid of vectors."""
    scales: Scales | None = None
    sign_changes: int | None = None
    """How many of eight weights may lose their sign: none if signs are stored, one if the eighth is their parity."""
    steered: bool = True
    """An importance matrix changes the bytes."""
    refits: bool = False
    """With an importance matrix, the scale is fitted anew after the codes are chosen."""
    rerounds: bool = False
    """The codes are chosen for the scale as it is stored, not for the scale before its rounding."""
    underflow: float = F16.underflow
    """The largest error of storing a tiny scale."""
    cost: int = 1
    """Roughly the time that libggml's encoder takes for a weight, in units of 20 ns."""

    @property
    def floor(self) -> float:
        """The largest error that a subnormal scale causes in a weight."""
        return self.reach * self.underflow


def half(blocks: Array, offset: int) -> Array:
    """[blocks, 1]"""
    return blocks[:, offset : offset + 2].view("<f2").astype(np.float32)


def _fields(octets: Array, bits: int) -> Array:
    """[blocks, 8 / bits, bytes]: the fields of each byte, the lowest first."""
    return np.asarray(octets[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & 2**bits - 1)


def _flat(fields: Array) -> Array:
    return fields.reshape(len(fields), -1)


def _single(offset: int) -> Scales:
    return lambda blocks: (half(blocks, offset), None)


def _with_minimum(blocks: Array) -> tuple[Array, Array]:
    return half(blocks, 0), half(blocks, 2)


def _q2_k(blocks: Array) -> tuple[Array, Array]:
    return half(blocks, 80) * (blocks[:, :16] & 15), -half(blocks, 82) * (blocks[:, :16] >> 4)


def _q3_k(blocks: Array) -> tuple[Array, None]:
    codes = _flat(_fields(blocks[:, 96:104], 4)) | _flat(_fields(blocks[:, 104:108], 2)) << 4
    return half(blocks, 108) * (codes.view(np.int8) - 32), None


def _q4_k(blocks: Array) -> tuple[Array, Array]:
    from gguf.quants import Q4_K

    scales, minima = Q4_K.get_scale_min(blocks[:, 4:16])
    return half(blocks, 0) * scales, -half(blocks, 2) * minima


def _q6_k(blocks: Array) -> tuple[Array, None]:
    return half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _iq4_xs(blocks: Array) -> tuple[Array, None]:
    low, high = (_flat(_fields(part, bits).swapaxes(1, 2)) for part, bits in ((blocks[:, 4:8], 4), (blocks[:, 2:4], 2)))
    return half(blocks, 0) * ((low | high << 4).view(np.int8) - 32), None


def _mxfp4(blocks: Array) -> tuple[Array, None]:
    return np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128), None


def _nvfp4(blocks: Array) -> tuple[Array, None]:
    from gguf.quants import NVFP4

    return NVFP4.ue4m3_to_fp32(blocks[:, :4]).astype(np.float32), None


def _span(low: int, high: int) -> tuple[int, ...]:
    return tuple(range(low, high + 1))


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12)

LAYOUTS = {
    "Q4_0": Layout(4, 32, 8, (0,), _span(-8, 7), _single(0), refits=True),
    "Q4_1": Layout(4, 32, 16, (0, 2), _span(0, 15), _with_minimum, refits=True, cost=5),
    "Q5_0": Layout(5, 32, 16, (0,), _span(-16, 15), _single(0), refits=True),
    "Q5_1": Layout(5, 32, 32, (0, 2), _span(0, 31), _with_minimum, refits=True, cost=5),
    "Q8_0": Layout(8, 32, 127, (0,), _span(-128, 127), _single(0), steered=False),
    "Q1_0": Layout(1, 128, 1, (0,), (-1, 1), _single(0), steered=False),
    "TQ1_0": Layout(1, 256, 1, (52,), _span(-1, 1), _single(52), steered=False),
    "TQ2_0": Layout(1, 256, 1, (64,), _span(-1, 1), _single(64), steered=False),
    "MXFP4": Layout(3.5, 32, 12, (), _FP4, _mxfp4, steered=False, rerounds=True, underflow=2.0**-126),
    "NVFP4": Layout(3.5, 16, 12, (), _FP4, _nvfp4, steered=False, rerounds=True, underflow=2.0**-11),
    "Q2_K": Layout(2, 16, 15 * 4, (80, 82), _span(0, 3), _q2_k, rerounds=True, cost=4),
    "Q3_K": Layout(3, 16, 32 * 4, (108,), _span(-4, 3), _q3_k, rerounds=True),
    "Q4_K": Layout(4, 32, 63 * 16, (0, 2), _span(0, 15), _q4_k, rerounds=True, cost=4),
    "Q5_K": Layout(5, 32, 63 * 32, (0, 2), _span(0, 31), _q4_k, rerounds=True, cost=4),
    "Q6_K": Layout(6, 16, 128 * 32, (208,), _span(-32, 31), _q6_k, rerounds=True, cost=2),
    "IQ4_NL": Layout(4, 32, 127, (0,), _IQ4, _single(0), cost=12),
    "IQ4_XS": Layout(4, 32, 32 * 127, (0,), _IQ4, _iq4_xs, cost=12),
    "IQ3_S": Layout(3, 32, 31 * 15, (0,), sign_changes=0, cost=20),
    "IQ3_XXS": Layout(3, 32, 7.75 * 62, (0,), sign_changes=1, cost=20),
    "IQ2_S": Layout(2, 16, 3.875 * 43, (0,), sign_changes=0, cost=20),
    "IQ2_XS": Layout(2, 16, 3.875 * 43, (0,), sign_changes=1, cost=60),
    "IQ2_XXS": Layout(2, 32, 3.875 * 43, (0,), sign_changes=1, cost=30),
    "IQ1_S": Layout(1.3, 32, 15 * 1.125, (0,), cost=20),
    "IQ1_M": Layout(1.3, 16, 15 * 1.125, (), cost=80),
}


def not_finite(name: str, blocks: Array) -> Array:
    """Which blocks have a scale that is NaN or infinite."""
    if name == "MXFP4":
        return np.asarray(blocks[:, 0] == 0xFF)  # E8M0's NaN
    if name == "NVFP4":
        return np.asarray((blocks[:, :4] == 0x7F).any(axis=1))  # E4M3's NaN
    words = blocks.view("<u2")
    if name == "IQ1_M":  # the scale is the top nibbles of the last four words, so its exponent is in two of them
        return np.asarray((words[:, -1] & 0x7000 == 0x7000) & (words[:, -2] & 0xC000 == 0xC000))
    return np.asarray(np.any([words[:, offset // 2] & 0x7C00 == 0x7C00 for offset in LAYOUTS[name].halves], axis=0))
