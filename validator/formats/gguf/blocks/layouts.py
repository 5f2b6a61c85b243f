"""What is known of each quantized type beyond its size: its codes, its scales, and the habits of its encoder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from validator.formats.gguf.blocks import packing
from validator.formats.gguf.blocks.packing import Codes
from validator.tensors.dtypes import FLOAT16
from validator.tensors.lazy import Array

_FLOAT16_EXPONENT = 0x7C00


@dataclass(frozen=True, kw_only=True)
class Layout:
    bits: float
    """The precision of a code, as the bits of a uniform grid that is as fine."""
    group_size: int
    """The number of weights that share a scale."""
    reach: float
    """The largest weight that a block holds, in units of its stored scale."""
    float16_fields: tuple[int, ...] = (0,)
    """The byte offsets of a block's float16 scale and minimum."""
    scale_underflow: float = FLOAT16.underflow
    """The largest error of storing a tiny scale."""
    levels: tuple[int, ...] = ()
    """The values of a code, ascending; empty if a code indexes a grid of vectors."""
    unpack: Callable[[Array], Codes] | None = None
    """None if a code indexes a grid of vectors."""
    sign_changes: int | None = None
    """How many of eight weights may lose their sign: none if signs are stored, one if the eighth is their parity."""
    uses_imatrix: bool = True
    """An importance matrix changes the bytes."""
    refits_scale: bool = False
    """With an importance matrix, the scale is fitted anew after the codes are chosen."""
    rounds_to_stored_scale: bool = False
    """The codes are chosen for the scale as it is stored, not for the scale before its rounding."""
    encoding_cost: int = 1
    """Roughly the time that libggml's encoder takes for a weight, in units of 20 ns."""

    @property
    def underflow_error(self) -> float:
        """The largest error that a subnormal scale causes in a weight."""
        return self.reach * self.scale_underflow

    @property
    def has_offsets(self) -> bool:
        return self.levels[:1] == (0,)

    @property
    def is_uniform(self) -> bool:
        """The levels are consecutive integers."""
        return bool(self.levels) and len(self.levels) == self.levels[-1] - self.levels[0] + 1


def _span(low: int, high: int) -> tuple[int, ...]:
    return tuple(range(low, high + 1))


def _legacy(unpack: Callable[[Array], Codes], bits: int, *, has_minimum: bool) -> Layout:
    """Describe one of the first types, which have a float16 scale for every 32 weights."""
    count = 2**bits
    if has_minimum:
        return Layout(
            bits=bits,
            group_size=32,
            reach=count,
            float16_fields=(0, 2),
            levels=_span(0, count - 1),
            unpack=unpack,
            refits_scale=True,
            encoding_cost=5,
        )
    levels = _span(-count // 2, count // 2 - 1)
    return Layout(bits=bits, group_size=32, reach=count / 2, levels=levels, unpack=unpack, refits_scale=True)


def _k_quant(
    unpack: Callable[[Array], Codes],
    levels: tuple[int, ...],
    *,
    group_size: int,
    largest_group_scale: int,
    float16_fields: tuple[int, ...],
    encoding_cost: int,
) -> Layout:
    """Describe a K type, whose groups have integer scales under one float16 for the block."""
    return Layout(
        bits=len(levels).bit_length() - 1,
        group_size=group_size,
        reach=largest_group_scale * max(-levels[0], levels[-1] + 1),
        float16_fields=float16_fields,
        levels=levels,
        unpack=unpack,
        rounds_to_stored_scale=True,
        encoding_cost=encoding_cost,
    )


def _one_bit(unpack: Callable[[Array], Codes], levels: tuple[int, ...], *, group_size: int, scale_at: int) -> Layout:
    """Describe a binary or ternary type, whose step is as large as its largest weight."""
    return Layout(
        bits=1,
        group_size=group_size,
        reach=1,
        float16_fields=(scale_at,),
        levels=levels,
        unpack=unpack,
        uses_imatrix=False,
    )


def _fp4(unpack: Callable[[Array], Codes], *, group_size: int, scale_underflow: float) -> Layout:
    return Layout(
        bits=3.5,
        group_size=group_size,
        reach=12,
        float16_fields=(),
        scale_underflow=scale_underflow,
        levels=tuple(sorted(set(packing.FP4_LEVELS))),
        unpack=unpack,
        uses_imatrix=False,
        rounds_to_stored_scale=True,
    )


def _iq4(unpack: Callable[[Array], Codes], *, largest_group_scale: int) -> Layout:
    reach = largest_group_scale * 127
    return Layout(bits=4, group_size=32, reach=reach, levels=packing.IQ4_LEVELS, unpack=unpack, encoding_cost=12)


LAYOUTS = {
    "Q8_0": Layout(bits=8, group_size=32, reach=127, levels=_span(-128, 127), unpack=packing.q8_0, uses_imatrix=False),
    "Q4_0": _legacy(packing.q4_0, 4, has_minimum=False),
    "Q4_1": _legacy(packing.q4_1, 4, has_minimum=True),
    "Q5_0": _legacy(packing.q5_0, 5, has_minimum=False),
    "Q5_1": _legacy(packing.q5_1, 5, has_minimum=True),
    "Q1_0": _one_bit(packing.q1_0, (-1, 1), group_size=128, scale_at=0),
    "TQ1_0": _one_bit(packing.tq1_0, (-1, 0, 1), group_size=256, scale_at=52),
    "TQ2_0": _one_bit(packing.tq2_0, (-1, 0, 1), group_size=256, scale_at=64),
    "MXFP4": _fp4(packing.mxfp4, group_size=32, scale_underflow=2.0**-126),
    "NVFP4": _fp4(packing.nvfp4, group_size=16, scale_underflow=2.0**-11),
    "Q2_K": _k_quant(
        packing.q2_k, _span(0, 3), group_size=16, largest_group_scale=15, float16_fields=(80, 82), encoding_cost=4
    ),
    "Q3_K": _k_quant(
        packing.q3_k, _span(-4, 3), group_size=16, largest_group_scale=32, float16_fields=(108,), encoding_cost=1
    ),
    "Q4_K": _k_quant(
        packing.q4_k, _span(0, 15), group_size=32, largest_group_scale=63, float16_fields=(0, 2), encoding_cost=4
    ),
    "Q5_K": _k_quant(
        packing.q5_k, _span(0, 31), group_size=32, largest_group_scale=63, float16_fields=(0, 2), encoding_cost=4
    ),
    "Q6_K": _k_quant(
        packing.q6_k, _span(-32, 31), group_size=16, largest_group_scale=128, float16_fields=(208,), encoding_cost=2
    ),
    "IQ4_NL": _iq4(packing.iq4_nl, largest_group_scale=1),
    "IQ4_XS": _iq4(packing.iq4_xs, largest_group_scale=32),
    # The reach of a grid type is its largest group scale times the largest entry of its grid.
    "IQ3_S": Layout(bits=3, group_size=32, reach=31 * 15, sign_changes=0, encoding_cost=20),
    "IQ3_XXS": Layout(bits=3, group_size=32, reach=7.75 * 62, sign_changes=1, encoding_cost=20),
    "IQ2_S": Layout(bits=2, group_size=16, reach=3.875 * 43, sign_changes=0, encoding_cost=20),
    "IQ2_XS": Layout(bits=2, group_size=16, reach=3.875 * 43, sign_changes=1, encoding_cost=60),
    "IQ2_XXS": Layout(bits=2, group_size=32, reach=3.875 * 43, sign_changes=1, encoding_cost=30),
    "IQ1_S": Layout(bits=1.3, group_size=32, reach=15 * 1.125, encoding_cost=20),
    "IQ1_M": Layout(bits=1.3, group_size=16, reach=15 * 1.125, float16_fields=(), encoding_cost=80),
}


def has_non_finite_scale(type_name: str, blocks: Array) -> Array:
    """Tell for each block whether one of its scales is NaN or infinite."""
    if type_name == "MXFP4":
        return np.asarray(blocks[:, 0] == 0xFF)  # E8M0's NaN
    if type_name == "NVFP4":
        return np.asarray((blocks[:, :4] == 0x7F).any(axis=1))  # E4M3's NaN
    words = blocks.view("<u2")
    if type_name == "IQ1_M":  # the scale is the top nibbles of the last four words, so its exponent is in two of them
        return np.asarray((words[:, -1] & 0x7000 == 0x7000) & (words[:, -2] & 0xC000 == 0xC000))
    found = np.zeros(len(blocks), np.bool_)
    for offset in LAYOUTS[type_name].float16_fields:
        found |= words[:, offset // 2] & _FLOAT16_EXPONENT == _FLOAT16_EXPONENT
    return found
