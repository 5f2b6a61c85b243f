"""NVIDIA ModelOpt's export for vLLM, SGLang and TensorRT-LLM. `weight` keeps its name and its [outputs, inputs].

config.json has its settings side by side, and the older hf_quant_config.json has them under `quantization`.
"""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import translate

from validator.architectures.roles import serves_another_modality
from validator.formats.safetensors.config import MAX_EXPRESSIONS, Section, expression_matcher
from validator.formats.safetensors.modules import spellings
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import ActivationFormat, Layer, Method, Parts, StaticScale
from validator.formats.safetensors.schemes.groups import Groups, microscaled, nvfp4, scaled_floats
from validator.tensors.dtypes import FLOAT4E2M1, FLOAT8E4M3FN, FLOAT8E8M0, UINT8

MIXED = "mixed_precision"
_STATIC_INPUTS = ("fp8", "nvfp4")
_INPUT_FORMATS = {
    "fp8": ActivationFormat(FLOAT8E4M3FN),
    "fp8_per_channel_per_token": ActivationFormat(FLOAT8E4M3FN, 0),
    "mxfp8": ActivationFormat(FLOAT8E4M3FN, 32, FLOAT8E8M0),
    "nvfp4": ActivationFormat(FLOAT4E2M1, 16, FLOAT8E4M3FN),
}
_FP8_BLOCK = (128, 128)


class ModelOpt(Method):
    name = "ModelOpt"
    covers_every_linear = True
    needs_config_key = False

    def __init__(self, config: Section) -> None:
        super().__init__(config.section("quantization") or config)
        key = "exclude_modules" if self.config.has("exclude_modules") else "ignore"
        self._excluded = self.config.texts(key)
        self._excluded_names = frozenset(self._excluded)
        globs = [translate(entry) for entry in self._excluded if not set(entry).isdisjoint("*?[")]
        self._excluded_by_glob = expression_matcher(globs, f"{self.config.path}.{key}")
        self._algorithm = self.config.word("quant_algo")
        self._layers = self.config.sections("quantized_layers")

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        algorithms = {self._algorithm, *(layer.word("quant_algo", "") for layer in self._layers.values())}
        moving = sorted(each for each in algorithms if "awq" in each or "sq" in each or "svd" in each)
        return Recipe(rewrite=f"{moving[0].upper()} moves factors between layers" if moving else "")

    @property
    def exempt_names(self) -> Sequence[str]:
        return self._excluded

    def is_listed(self, name: str) -> bool:
        return name in self._excluded_names or self._excluded_by_glob(name)

    def _settings(self, name: str) -> Section | None:
        """Under mixed precision each layer has its own, and the experts of a block may share theirs."""
        if self._algorithm != MIXED:
            return self.config
        block, experts, _ = name.partition(".experts.")
        keys = [*spellings(name), *(spellings(f"{block}.experts") if experts else ())]
        return next(filter(None, map(self._layers.get, keys)), None)

    def exemption(self, name: str) -> str | None:
        if self.is_listed(name):
            return "the config excludes it"
        return None if self._settings(name) else "`quantized_layers` lacks it"

    def expects_codes(self, name: str) -> bool:
        """vLLM looks for an entry anywhere in the name, and by itself leaves a vision tower and `mtp.fc` float."""
        if serves_another_modality(name) or name.endswith("mtp.fc") or self.exemption(name):
            return False
        return not any(entry in name for entry in self._excluded[:MAX_EXPRESSIONS])

    def activation_scales(self, name: str) -> Sequence[StaticScale]:
        settings = self._settings(name)
        groups = self.config.sections("config_groups").values() if settings is self.config else ()
        is_weight_only = bool(groups) and not any(group.has("input_activations") for group in groups)
        if settings and settings.word("quant_algo") in _STATIC_INPUTS and not is_weight_only:
            return [StaticScale(f"{name}.input_scale")]
        return []

    def input_format(self, name: str) -> ActivationFormat | None:
        algorithm = (self._settings(name) or self.config).word("quant_algo")
        if algorithm in _STATIC_INPUTS and not self.activation_scales(name):
            return None
        return _INPUT_FORMATS.get(algorithm)

    def decode(self, parts: Parts) -> Layer:
        settings = self._settings(parts.module.name) or self.config
        algorithm = settings.word("quant_algo")
        because = f"quant_algo `{algorithm.upper()}`"
        if "pre_quant_scale" in parts:
            raise parts.unsupported("ModelOpt's layers with a pre_quant_scale")
        if algorithm in ("nvfp4", "w4a16_nvfp4"):
            codes = packing.fp4_values(parts.matrix("weight", (UINT8,), because))
            groups = Groups.in_rows(codes.shape, settings.integer("group_size", 16))
            return nvfp4(parts, codes, groups, "weight_scale_2", divides=False)
        if algorithm not in ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8"):
            raise parts.unsupported(f"ModelOpt's {because}")
        codes = parts.matrix("weight", packing.FP8, because)
        if algorithm == "mxfp8":
            return microscaled(parts, codes, "weight_scale", Groups.in_rows(codes.shape, 32, because))
        if algorithm == "fp8_pb_wo":
            groups = Groups.in_blocks(codes.shape, _FP8_BLOCK, f"{because}, with blocks of")
        else:
            groups = (Groups.per_tensor if algorithm == "fp8" else Groups.per_row)(codes.shape, because)
        return scaled_floats(parts, codes, "weight_scale", groups)
