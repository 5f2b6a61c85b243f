"""How the layers of a model attend, as far as its config.json says. The tests hold this against transformers."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from validator.architectures.config import ModelConfig, Setting, first_number
from validator.loaders.transformers import MAX_LAYERS, JsonObject, config_class


class Rotary(Enum):
    """Which dimensions of a head are turned together."""

    NONE = "none"
    HALVES = "halves"
    INTERLEAVED = "interleaved"


_BY_ROTARY = {
    Rotary.NONE: "bert camembert distilbert electra roberta vit xlm-roberta",
    Rotary.HALVES: """
        gemma gemma2 gemma3_text gpt_neox gpt_oss granite granitemoe llama ministral mistral mixtral nemotron olmo olmo2
        olmo3 olmoe phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2
    """,
    Rotary.INTERLEAVED: "cohere cohere2 ernie4_5 glm glm4 helium",
}
ROTARIES = {model_type: rotary for rotary, model_types in _BY_ROTARY.items() for model_type in model_types.split()}
"""The model types whose attention is known."""
_SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Attention:
    scale: float
    """The factor on the scores."""
    softcap: float
    """0 for none."""
    window: int | None
    """How many tokens a query sees, its own included: 0 for all before it, and None if that is not known."""
    rotary: Rotary
    is_causal: bool


def attention_by_layer(config: ModelConfig) -> list[Attention]:
    """Describe each layer of an effective config. The list is empty for a model that is not known."""
    model_type = config.text_model_type
    known = config_class(model_type)
    layers = config.count(Setting.LAYERS)
    if known is None or model_type not in ROTARIES or not config.head_size or not layers or layers > MAX_LAYERS:
        return []
    # A key that the class lacks is one that the model never reads.
    read = {key: config.values.get(key) for key in (*known.defaults, *known.derived)}
    softcap = first_number(read, "attn_logit_softcapping")
    is_causal = ROTARIES[model_type] is not Rotary.NONE or read.get("is_decoder") is True
    return [
        Attention(
            _scale(read, config.head_size),
            softcap.value if softcap else 0,
            _window(read, layer),
            _rotary(model_type, read, layer),
            is_causal,
        )
        for layer in range(layers)
    ]


def _scale(read: JsonObject, head_size: int) -> float:
    if multiplier := first_number(read, "attention_multiplier"):
        return multiplier.value
    width = first_number(read, "query_pre_attn_scalar")
    return float((width.value if width and width.value > 0 else head_size) ** -0.5)


def _window(read: JsonObject, layer: int) -> int | None:
    size = first_number(read, "sliding_window")
    if size is None or read.get("use_sliding_window") is False:
        return 0
    if "layer_types" not in read:
        return int(size.value)
    kind = _of_layer(read, "layer_types", layer)
    if kind is None:
        return None
    return int(size.value) if kind == _SLIDING else 0


def _rotary(model_type: str, read: JsonObject, layer: int) -> Rotary:
    """SmolLM3 lists the layers that turn, despite the key's name. Cohere2 turns only where it has a window."""
    is_left_out = _of_layer(read, "no_rope_layers", layer) == 0
    if is_left_out or (model_type == "cohere2" and _of_layer(read, "layer_types", layer) != _SLIDING):
        return Rotary.NONE
    return ROTARIES[model_type]


def _of_layer(read: JsonObject, key: str, layer: int) -> object:
    listed = read.get(key)
    return listed[layer] if isinstance(listed, list) and layer < len(listed) else None
