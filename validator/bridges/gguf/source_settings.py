"""A checkpoint's settings, in the form in which the table of GGUF keys asks for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from validator.architectures.config import ModelConfig, Setting
from validator.formats.gguf.checks.keys import shown
from validator.loaders.llama_cpp import MAX_LAYERS, Loading
from validator.loaders.transformers import config_class, effective_config
from validator.system.documents import as_object
from validator.tensors.tensor import Tensor

# Where a multimodal config that transformers does not spell with `text_config` keeps its text model.
_TEXT_SECTIONS = ("thinker_config", "llm_config", "lm_config", "language_config")


class NoSetting(Exception):
    """The checkpoint has nothing for this key, so llama.cpp's default should hold."""


class Untraced(Exception):
    """It is not known what this key should be."""


@dataclass(frozen=True)
class AnyOf:
    """Several values are right. None stands for an absent key. The first is the usual one."""

    values: tuple[Any, ...]


class SourceSettings:
    """Each getter takes the spellings of one setting. A dot in a spelling leads into a nested object."""

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], file: Loading) -> None:
        inner = next((as_object(config[name]) for name in _TEXT_SECTIONS if name in config), None)
        self.stated = ModelConfig(inner or config).values
        self.config = ModelConfig(effective_config(inner or config))
        self.has_class = config_class(self.config.text_model_type) is not None
        """transformers knows the model, so what its config lacks the model lacks."""
        self.values = {**self.config.values, **self.config.rope}
        self.tensors = tensors
        self.file = file
        self.consulted: dict[str, Any] = {}

    def every(self, *spellings: str) -> list[Any]:
        found = {}
        for spelling in spellings:
            *parents, name = spelling.split(".")
            values: Mapping[str, Any] = self.values
            for parent in parents:
                values = as_object(values.get(parent))
            if values.get(name) is not None:
                found[spelling] = values[name]
        self.consulted.update(list(found.items())[:1])
        return list(found.values())

    def optional(self, *spellings: str, default: Any = None) -> Any:
        return next(iter(self.every(*spellings)), default)

    def __call__(self, *spellings: str) -> Any:
        """Read a number or a switch."""
        value = self.optional(*spellings)
        if value is None:
            raise NoSetting
        # The bound keeps out integers too large for a float.
        if not isinstance(value, int | float) or not abs(value) < 2**63:
            raise Untraced
        return value

    def items(self, *spellings: str) -> list[Any]:
        value = self.optional(*spellings)
        if value is None:
            raise NoSetting
        if not isinstance(value, list | str):
            raise Untraced
        return list(value[:MAX_LAYERS])

    def tensor_values(self, ending: str) -> list[float]:
        """Read a tensor of one value from each layer."""
        found = [self.tensors.get(f"model.layers.{layer}.{ending}") for layer in range(self.layers)]
        if not all(tensor and tensor.shape in ((), (1,)) for tensor in found):
            raise Untraced
        self.consulted[f"each layer's {ending}"] = "a tensor"
        return [float(tensor.reshaped((1,)).read(((0, 1),)).item()) for tensor in found if tensor]

    @property
    def layers(self) -> int:
        kinds = self.values.get("hybrid_override_pattern") or self.values.get("layers_block_type")
        count = self.optional(
            *Setting.LAYERS.value,
            "num_transformer_layers",
            default=len(kinds) if isinstance(kinds, list | str) else None,
        )
        if not isinstance(count, int) or count > MAX_LAYERS:
            raise Untraced
        return count

    @property
    def predictors(self) -> int:
        """The layers for further tokens that the file counts after the model's own. A converter may leave them out."""
        count = self.file.keys.get("nextn_predict_layers")
        return min(count, MAX_LAYERS) if isinstance(count, int) else 0

    def by_layer(self, values: list[Any], predictor: Any) -> list[Any]:
        return values[: self.layers] + [predictor] * self.predictors

    def layers_where(self, test: Callable[[int], bool], value: Any, other: Any = 0) -> list[Any]:
        return self.by_layer([value if test(layer) else other for layer in range(self.layers)], value)

    @property
    def width(self) -> Any:
        return self(*Setting.HIDDEN_SIZE.value, "model_dim")

    @property
    def heads(self) -> Any:
        return self(*Setting.HEADS.value)

    @property
    def kv_heads(self) -> Any:
        return self(
            *Setting.KV_HEADS.value,
            "multi_query_group_num",
            "num_attention_groups",
            "num_query_groups",
            *Setting.HEADS.value,
        )

    @property
    def head_size(self) -> Any:
        spellings = (*Setting.HEAD_SIZE.value, "attention_head_dim", "hidden_size_per_head")
        return self(*spellings) if self.optional(*spellings) else self.width // self.heads

    @property
    def origin(self) -> str:
        """Name the settings that were asked for since `consulted` was last cleared."""
        parts = [
            f"{name} is {'an object' if isinstance(value, Mapping) else shown(value)}"
            + ("" if name.split(".")[0] in self.stated or name in self.config.rope else " by default")
            for name, value in self.consulted.items()
        ]
        return ", ".join(parts[:4])
