"""The method `fp8` of transformers, vLLM and SGLang, in which DeepSeek and Qwen publish their models.

With `weight_block_size`, each block has a `weight_scale_inv`, which in spite of its name is a multiplier. Otherwise
there is one `weight_scale`, for the tensor or for each row. DeepSeek V4 keeps its experts in MXFP4 under this method.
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
from validator.tensors.dtypes import FLOAT8E4M3FN, INT8, UINT8
from validator.tensors.tensor import Tensor

# The names that transformers takes for a scale.
_SCALES = ("weight_scale_inv", "scale", "qscale_weight", "scale_inv")
_DEFAULT_BLOCK = (128, 128)
_FP4_GROUP = 32


class Fp8(SkipListMethod):
    name = "FP8"
    decodes_stacks = True

    def __init__(self, config: Section) -> None:
        key = "ignored_layers" if config.has("ignored_layers") else "modules_to_not_convert"
        super().__init__(config, skip_key=key)

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        return Recipe()

    @property
    def builds_by_config(self) -> bool:
        return True

    def activation_scales(self, name: str) -> Sequence[StaticScale]:
        if self.config.word("activation_scheme", "dynamic") == "static":
            return [StaticScale(f"{name}.input_scale", alias=f"{name}.activation_scale")]
        return []

    def input_format(self, name: str) -> ActivationFormat:
        if self.activation_scales(name):
            return ActivationFormat(FLOAT8E4M3FN)
        has_blocks = self.config.has("weight_block_size")
        return ActivationFormat(FLOAT8E4M3FN, self.config.block("weight_block_size")[1] if has_blocks else 0)

    def decode(self, parts: Parts) -> Layer:
        has_blocks = self.config.has("weight_block_size")
        part = next((each for each in _SCALES if each in parts), _SCALES[0] if has_blocks else "weight_scale")
        has_exponents = part in parts and parts.module.parts[part].dtype in EXPONENTS
        because = "quant_method `fp8`"
        stored = parts.module.codes
        if has_exponents and ".experts." in parts.module.name and stored and stored.dtype.is_integer:
            if parts.module.is_stack:
                raise parts.unsupported("stacked experts in FP4")
            codes = packing.fp4_values(parts.matrix("weight", (INT8, UINT8), because))
            return microscaled(parts, codes, part, Groups.in_rows(codes.shape, _FP4_GROUP, "an expert in FP4"))
        codes = parts.matrix("weight", packing.FP8, because)
        if parts.module.is_stack:
            codes = parts.used["weight"]
        groups = self._groups(parts, codes, part)
        return (microscaled if has_exponents else scaled_floats)(parts, codes, part, groups)

    def _groups(self, parts: Parts, codes: Tensor, part: str) -> Groups:
        if self.config.has("weight_block_size"):
            return Groups.in_blocks(codes.shape, self.config.block("weight_block_size"), "weight_block_size")
        setting = "a config without weight_block_size"
        count = parts.take(part, Fault.SCALE, (*FLOATS, *EXPONENTS), setting).size
        per_matrix = Groups.in_blocks(codes.shape, codes.shape[-2:], setting)
        by_default = Groups.in_blocks(codes.shape, _DEFAULT_BLOCK, "the default weight_block_size")
        if count == per_matrix.count:
            return Groups(codes.shape, per_matrix.size, "per tensor", setting)
        if "weight_block_size" not in self.config.values and part in _SCALES and count == by_default.count:
            return by_default
        if parts.module.is_stack:
            raise parts.unsupported("stacked experts with a scale for each channel")
        return Groups.per_row(codes.shape, setting)
