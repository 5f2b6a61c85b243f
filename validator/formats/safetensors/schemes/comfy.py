"""ComfyUI's scaled FP8: float8 codes in `weight`, times one scale. No config declares it.

The older files have a tensor `scaled_fp8` as their mark, and `scale_weight`. The newer have `weight_scale`, and name
each layer's format in the JSON text of its tensor `comfy_quant`, or in the header's `_quantization_metadata`.
"""

from __future__ import annotations

from validator.formats.safetensors.config import ConfigError
from validator.formats.safetensors.modules import Module
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import Layer, Method, Parts
from validator.formats.safetensors.schemes.groups import Groups, scaled_floats
from validator.tensors.dtypes import FLOAT8E4M3FN, FLOAT8E5M2, UINT8

OLDER_MARK = "scaled_fp8"
LAYER_MARK = "comfy_quant"
METADATA_KEY = "_quantization_metadata"
_FORMATS = {"float8_e4m3fn": FLOAT8E4M3FN, "float8_e5m2": FLOAT8E5M2}


class Comfy(Method):
    name = "ComfyUI"
    needs_config_key = False
    has_own_loader = True
    marks = (OLDER_MARK, LAYER_MARK)

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        return Recipe()

    def is_cast(self, module: Module) -> bool:
        """ComfyUI widens any tensor that it is not told to scale."""
        is_marked = not module.parts.keys().isdisjoint((LAYER_MARK, "scale_weight", "weight_scale"))
        return not is_marked and not self.config.section("layers").has(module.name)

    def _format(self, parts: Parts) -> str | None:
        if LAYER_MARK not in parts:
            layer = self.config.section("layers").values.get(parts.module.name)
            return str(layer.get("format") if isinstance(layer, dict) else layer)[:40] if layer else None
        try:
            return parts.json(LAYER_MARK, "ComfyUI").word("format")
        except ConfigError as error:
            raise parts.invalid(LAYER_MARK, error) from None

    def decode(self, parts: Parts) -> Layer:
        declared = self._format(parts)
        if declared is not None and declared not in _FORMATS:
            raise parts.unsupported(f"ComfyUI's format {declared}")
        types = (_FORMATS[declared], UINT8) if declared else packing.FP8
        codes = parts.matrix("weight", types, "ComfyUI's scaled FP8")
        if declared:
            codes = codes.viewed(_FORMATS[declared], codes.shape)
        part = "scale_weight" if "scale_weight" in parts else "weight_scale"
        has_rows = part in parts and parts.module.parts[part].size == codes.shape[0] > 1
        groups = (Groups.per_row if has_rows else Groups.per_tensor)(codes.shape, "ComfyUI's scaled FP8")
        return scaled_floats(parts, codes, part, groups)
