"""optimum-quanto. quanto_qmap.json gives the types of each quantized module's weights and activations.

Eight-bit codes are `weight._data`, times a `weight._scale` for each row. Smaller ones are `weight._data._data`: each
group is a row, packed in slabs of rows with the first in the lowest bits. A value is code * scale - `weight._shift`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from validator.formats.safetensors.config import Section
from validator.formats.safetensors.file.header import describe
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Method, Parts, StaticScale
from validator.formats.safetensors.schemes.groups import Groups, zero_points_of_offsets
from validator.tensors.dtypes import INT8, UINT8
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Lazy, Mapped

BYTES = "weight._data"
PACKED = "weight._data._data"
SCALE = "weight._scale"
SHIFT = "weight._shift"
# It groups the weights of a row by the largest of these that divides it. A row of any other length is one group.
GROUP_SIZES = (32, 64, 96, 128)
_PACKED_BITS = {"qint2": 2, "qint4": 4}


class Quanto(Method):
    name = "quanto"
    needs_config_key = False

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        return Recipe()

    def _settings(self, name: str) -> Section:
        """transformers' config has one setting for all modules."""
        return self.config if self.config.has("quant_method") else self.config.section(name)

    def exemption(self, name: str) -> str | None:
        return None if self._settings(name) else f"{self.config.path} lacks it"

    def activation_scales(self, name: str) -> Sequence[StaticScale]:
        if self._settings(name).word("activations", "none") == "none":
            return []
        return [StaticScale(f"{name}.input_scale")]

    def decode(self, parts: Parts) -> Layer:
        kind = "q" + self._settings(parts.module.name).word("weights").removeprefix("q")
        because = f"the weight type `{kind}`"
        if kind in _PACKED_BITS:
            return _packed(parts, _PACKED_BITS[kind], because)
        codes = parts.take(BYTES, Fault.PACKING, (INT8,) if kind == "qint8" else packing.FP8, because)
        if len(codes.shape) < 2 or not codes.size:
            raise parts.error(Fault.PACKING, BYTES, f"it is {describe(codes)}, but {because} needs a matrix")
        groups = Groups(codes.shape, (1, *codes.shape[1:]), "per channel", because)
        scales = groups.scales(parts, SCALE)
        scheme = f"{'INT' if kind == 'qint8' else 'FP'}8 {groups.label}"
        return Layer(groups.encode(codes, Grid(codes.dtype), scales, scales.dtype), scheme, (scales,))


def _packed(parts: Parts, bits: int, because: str) -> Layer:
    packed = parts.take(PACKED, Fault.PACKING, (UINT8,), because)
    rows = parts.take(SCALE, Fault.SCALE, FLOATS, because).size
    count = 8 // bits
    if not packed.size or packed.shape[:1] != (packing.ceil_div(rows, count),):
        message = (
            f"it is {describe(packed)}, but {rows:,} groups of {because} need {packing.ceil_div(rows, count):,} rows"
        )
        raise parts.error(Fault.PACKING, PACKED, message)
    length = packed.size // packed.shape[0]
    codes = packing.slabs(packed.reshaped((packed.shape[0], length)), bits, range(count), rows=rows)
    groups = Groups.in_rows(codes.shape, length, because)
    scales = groups.scales(parts, SCALE)
    shifts = parts.shaped(SHIFT, Fault.ZERO_POINT, (*FLOATS, UINT8, INT8), groups.counts, because)
    zeros: Lazy = shifts  # integers are zero points
    if shifts.dtype.is_float:
        zeros = zero_points_of_offsets(scales, Mapped(np.negative, shifts))
    encoded = groups.encode(codes, Grid(packing.unsigned(bits)), scales, scales.dtype, zeros)
    floats = (scales, shifts) if shifts.dtype.is_float else (scales,)
    if len(packed.shape) > 2:  # a convolution's kernel, which was too small to be grouped
        return Layer(encoded.reshaped((rows, *packed.shape[1:])), f"UINT{bits} per channel", floats)
    return Layer(encoded, f"UINT{bits} {groups.label}", floats, lacks_shape=length in GROUP_SIZES)
