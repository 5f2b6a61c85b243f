"""The method `fp8` of transformers, vLLM and SGLang, in which DeepSeek and Qwen publish their models.

With `weight_block_size`, each block has a `weight_scale_inv`, which in spite of its name is a multiplier. Otherwise
there is one `weight_scale`, for the tensor or for each row.
"""

from __future__ import annotations

from collections.abc import Sequence

from validator.formats.safetensors.config import Section
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import (
    FLOATS,
    ActivationFormat,
    Fault,
    Layer,
    Parts,
    SkipListMethod,
    StaticScale,
)
from validator.formats.safetensors.schemes.groups import EXPONENTS, Groups, microscaled, scaled_floats
from validator.tensors.dtypes import FLOAT8E4M3FN


class Fp8(SkipListMethod):
    name = "FP8"

    def __init__(self, config: Section) -> None:
        key = "ignored_layers" if config.has("ignored_layers") else "modules_to_not_convert"
        super().__init__(config, skip_key=key)

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        return Recipe()

    def activation_scales(self, name: str) -> Sequence[StaticScale]:
        if self.config.word("activation_scheme", "dynamic") == "static":
            return [StaticScale(f"{name}.input_scale")]
        return []

    def input_format(self, name: str) -> ActivationFormat:
        if self.activation_scales(name):
            return ActivationFormat(FLOAT8E4M3FN)
        has_blocks = self.config.has("weight_block_size")
        return ActivationFormat(FLOAT8E4M3FN, self.config.block("weight_block_size")[1] if has_blocks else 0)

    def decode(self, parts: Parts) -> Layer:
        codes = parts.matrix("weight", packing.FP8, "quant_method `fp8`")
        part = "weight_scale_inv"
        if self.config.has("weight_block_size"):
            groups = Groups.in_blocks(codes.shape, self.config.block("weight_block_size"), "weight_block_size")
        else:
            part = part if part in parts else "weight_scale"
            setting = "a config without weight_block_size"
            has_one_scale = parts.take(part, Fault.SCALE, FLOATS, setting).size == 1
            groups = (Groups.per_tensor if has_one_scale else Groups.per_row)(codes.shape, setting)
        if part in parts and parts.module.parts[part].dtype in EXPONENTS:
            return microscaled(parts, codes, part, groups)
        return scaled_floats(parts, codes, part, groups)
