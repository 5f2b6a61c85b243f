"""The method `mxfp4`, in which gpt-oss is published. Only its stacks of experts are quantized.

`gate_up_proj_blocks` is [experts, outputs, groups, 16] with 32 E2M1 values in a group, the low nibble first, and
`gate_up_proj_scales` has each group's exponent. The float model keeps the same stack as [experts, inputs, outputs].
"""

from __future__ import annotations

from dataclasses import replace

from validator.formats.safetensors.config import Section
from validator.formats.safetensors.file.header import describe
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes.base import Fault, Layer, Parts, SkipListMethod
from validator.formats.safetensors.schemes.groups import Groups, microscaled
from validator.tensors.dtypes import FLOAT4E2M1, UINT8

GROUP = 32


class Mxfp4(SkipListMethod):
    name = "MXFP4"
    decodes_stacks = True

    def __init__(self, config: Section) -> None:
        super().__init__(config, skip_key="modules_to_not_convert")

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        return Recipe()

    def expects_codes(self, name: str) -> bool:
        return False

    def decode(self, parts: Parts) -> Layer:
        if not parts.module.is_stack:
            raise parts.unsupported("the quant_method mxfp4 on anything but stacked experts")
        because = "quant_method `mxfp4`"
        blocks = parts.take("blocks", Fault.PACKING, (UINT8,), because)
        if len(blocks.shape) != 4 or blocks.shape[3] != GROUP // 2 or not blocks.size:
            message = f"it is {describe(blocks)}, but {because} needs [experts, outputs, groups, {GROUP // 2}]"
            raise parts.error(Fault.PACKING, "blocks", message)
        experts, outputs, groups, _ = blocks.shape
        codes = blocks.viewed(FLOAT4E2M1, (experts, outputs, groups * GROUP))
        layer = microscaled(parts, codes, "scales", Groups(codes.shape, (1, 1, GROUP), f"g{GROUP}", because))
        return replace(layer, encoded=layer.encoded.transposed((0, 2, 1)))
