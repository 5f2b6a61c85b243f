"""From what a checkpoint declares to the method that decodes it."""

from __future__ import annotations

from collections.abc import Callable

from validator.formats.safetensors.config import Section
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes.auto_round import AutoRound
from validator.formats.safetensors.schemes.awq import Awq
from validator.formats.safetensors.schemes.base import Layer, Method, Parts
from validator.formats.safetensors.schemes.bitsandbytes import BitsAndBytes
from validator.formats.safetensors.schemes.compressed_tensors import CompressedTensors
from validator.formats.safetensors.schemes.fp8 import Fp8
from validator.formats.safetensors.schemes.gptq import Gptq
from validator.formats.safetensors.schemes.hqq import Hqq
from validator.formats.safetensors.schemes.mlx import Mlx
from validator.formats.safetensors.schemes.modelopt import ModelOpt
from validator.formats.safetensors.schemes.mxfp4 import Mxfp4
from validator.formats.safetensors.schemes.quanto import Quanto
from validator.formats.safetensors.schemes.quark import Quark
from validator.formats.safetensors.schemes.torchao import TorchAo

# By `quant_method`.
METHODS: dict[str, Callable[[Section], Method]] = {
    "auto-round": AutoRound,
    "intel/auto-round": AutoRound,
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "hqq": Hqq,
    "mlx": Mlx,
    "modelopt": ModelOpt,
    "modelopt_fp4": ModelOpt,
    "mxfp4": Mxfp4,
    "mxfp8": Fp8,
    "quanto": Quanto,
    "quark": Quark,
    "torchao": TorchAo,
}


class UnknownMethod(Method):
    """A method without a decoder. Nothing is expected of its tensors."""

    def __init__(self, config: Section, name: str) -> None:
        super().__init__(config)
        self.name = name

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        return Recipe(rewrite=f"the quant_method {self.name} is not known")

    def decode(self, parts: Parts) -> Layer:
        raise parts.unsupported(f"the quant_method {self.name}")


def method_of(config: Section, default: str | None = None) -> Method:
    """Build the method that a config names, or raise ConfigError."""
    if config.has("load_in_4bit") or config.has("load_in_8bit"):
        default = "bitsandbytes"  # which is older than the key
    elif config.has("quant_algo"):
        default = "modelopt"  # which did not always name itself
    name = config.word("quant_method", default)
    if name in METHODS:
        return METHODS[name](config)
    return UnknownMethod(config, name)
