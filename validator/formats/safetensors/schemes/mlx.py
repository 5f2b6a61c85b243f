"""MLX, as mlx-lm writes it. `weight` is [outputs, inputs * bits / 32], packed along the inputs without gaps.

In the affine mode a value is code * `scales` + `biases`. The microscaling modes have exponents in `scales`.
"""

from __future__ import annotations

import numpy as np

from validator.formats.safetensors.config import Section
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Method, Parts
from validator.tensors.dtypes import FLOAT8E4M3FN
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Mapped, Spread
from validator.tensors.tensor import Tensor


class Mlx(Method):
    name = "MLX"
    renames_modules = True

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        """mlx-lm's AWQ, GPTQ and DWQ leave no trace in the config."""
        return Recipe()

    def exemption(self, name: str) -> str | None:
        return "the config sets it to false" if self.config.values.get(name) is False else None

    def expects_codes(self, name: str) -> bool:
        """The loader quantizes the modules that have scales, and those with settings of their own."""
        return self.config.has(name)

    def decode(self, parts: Parts) -> Layer:
        settings = self.config
        if isinstance(settings.values.get(parts.module.name), dict):
            settings = settings.section(parts.module.name)
        words = parts.matrix("weight", packing.WORDS, "MLX")
        mode = settings.word("mode", "affine")
        if mode == "affine":
            return _affine(parts, settings, words)
        if mode == "mxfp4":
            codes = packing.fp4_values(words)
        elif mode == "mxfp8":
            codes = words.viewed(FLOAT8E4M3FN, (words.shape[0], 4 * words.shape[1]))
        else:
            raise parts.unsupported(f"MLX's mode {mode}")
        size = settings.integer("group_size", 32)
        return packing.microscaled(parts, codes, "scales", packing.row_groups(codes.shape, size), f"group_size {size}")


def _affine(parts: Parts, settings: Section, words: Tensor) -> Layer:
    bits = settings.integer("bits", 4, high=8)
    size = settings.integer("group_size", 64)
    setting = f"bits {bits} with group_size {size}"
    shape = (words.shape[0], words.shape[1] * packing.WORD_BITS // bits)
    group = packing.row_groups(shape, size)
    counts = packing.group_counts(shape, group)
    scales = parts.shaped("scales", Fault.SCALE, FLOATS, counts, setting)
    biases = parts.shaped("biases", Fault.ZERO_POINT, FLOATS, counts, setting)
    encoded = Encoded(
        packing.unpacked(words, bits, axis=1, length=shape[1]),
        Grid(packing.unsigned(bits)),
        Spread(scales, shape, group),
        Spread(Mapped(_zero_point, scales, biases), shape, group),
        scales.dtype,
        group,
    )
    return Layer(encoded, packing.scheme_name(f"INT{bits}", group, shape), (scales, biases))


def _zero_point(scale: Array, bias: Array) -> Array:
    """Give the position among the codes that stands for zero."""
    zero: Array = np.divide(-bias, scale, dtype=np.float32, out=np.zeros(scale.shape, np.float32), where=scale != 0)
    return zero
