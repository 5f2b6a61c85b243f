"""auto-round's own format: GPTQ's or AWQ's tensors, as `packing_format` says, with settings for each layer."""

from __future__ import annotations

from collections.abc import Sequence

from validator.formats.safetensors.config import NameTable, Section, path_pieces
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes.awq import decode_awq
from validator.formats.safetensors.schemes.base import Layer, Method, Parts
from validator.formats.safetensors.schemes.gptq import decode_gptq
from validator.weights.pair import Rounding

FLOAT_BITS = 16


class AutoRound(Method):
    name = "auto-round"

    def __init__(self, config: Section) -> None:
        super().__init__(config)
        self._packing = config.word("packing_format", config.word("backend", "auto_round:auto_gptq"))
        self._layers = config.sections("extra_config")
        self._by_pattern = NameTable.of(self._layers, lambda key: f".*?(?:{key})", f"{config.path}.extra_config")

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        rewrite = "`rotation_config` rotates the weights" if self.config.has("rotation_config") else ""
        return Recipe(Rounding.TUNED, rewrite=rewrite)

    def _settings(self, name: str) -> Section:
        """Find a layer's settings. A key of `extra_config` is its name, a pattern, or a part of its name."""
        if not self._layers:
            return self.config
        by_piece = (self._layers[piece] for piece in path_pieces(name) if piece in self._layers)
        own = self._by_pattern.get(name) or next(by_piece, None)
        return self.config.overlaid(own) if own else self.config

    @property
    def exempt_names(self) -> Sequence[str]:
        return [name for name, own in self._layers.items() if own.integer("bits", 1) >= FLOAT_BITS]

    def is_listed(self, name: str) -> bool:
        return self._settings(name).integer("bits") >= FLOAT_BITS

    def exemption(self, name: str) -> str | None:
        return "the config gives it 16 bits or more" if self.is_listed(name) else None

    def expects_codes(self, name: str) -> bool:
        return not self.is_listed(name)

    def decode(self, parts: Parts) -> Layer:
        settings = self._settings(parts.module.name)
        data_type = settings.word("data_type", "int")
        if not data_type.startswith("int"):
            raise parts.unsupported(f"auto-round's data_type {data_type}")
        if "awq" in self._packing:
            return decode_awq(parts, settings)
        if self._packing == "auto_round" or "gptqmodel" in self._packing:
            return decode_gptq(parts, settings, version=2)
        if "gptq" in self._packing:
            return decode_gptq(parts, settings, version=1)
        raise parts.unsupported(f"the packing_format {self._packing}")
