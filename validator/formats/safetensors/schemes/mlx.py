"""MLX, as mlx-lm writes it. `weight` is [outputs, inputs * bits / 32], packed along the inputs without gaps.

In the affine mode a value is code * `scales` + `biases`. The microscaling modes have exponents in `scales`.
"""

from __future__ import annotations

from validator.formats.safetensors.config import Section
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Method, Parts
from validator.formats.safetensors.schemes.groups import Groups, microscaled, zero_points_of_offsets
from validator.tensors.dtypes import FLOAT8E4M3FN
from validator.tensors.encoded import Grid
from validator.tensors.tensor import Tensor


class Mlx(Method):
    name = "MLX"
    renames_modules = True
    has_own_loader = True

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
        return microscaled(parts, codes, "scales", Groups.in_rows(codes.shape, settings.integer("group_size", 32)))


def _affine(parts: Parts, settings: Section, words: Tensor) -> Layer:
    bits = settings.integer("bits", 4, high=8)
    size = settings.integer("group_size", 64)
    shape = (words.shape[0], words.shape[1] * packing.WORD_BITS // bits)
    groups = Groups.in_rows(shape, size, f"bits {bits} with group_size {size}")
    scales = groups.scales(parts, "scales")
    biases = parts.shaped("biases", Fault.ZERO_POINT, FLOATS, groups.counts, groups.setting)
    codes = packing.unpacked(words, bits, axis=1, length=shape[1])
    zeros = zero_points_of_offsets(scales, biases)
    encoded = groups.encode(codes, Grid(packing.unsigned(bits)), scales, scales.dtype, zeros)
    return Layer(encoded, f"UINT{bits} {groups.label}", (scales, biases))
