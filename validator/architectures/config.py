"""A checkpoint's config.json by meaning: one spelling for each setting, whichever transformers version wrote it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from validator.system.documents import as_object


class Setting(Enum):
    """The hyperparameters that converters copy, each with its spellings in config.json, the preferred one first."""

    LAYERS = ("num_hidden_layers", "n_layers", "n_layer", "num_layers")
    HIDDEN_SIZE = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
    FEED_FORWARD_SIZE = ("intermediate_size", "n_inner", "ffn_dim", "d_ff", "hidden_dim")
    HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
    KV_HEADS = ("num_key_value_heads", "n_kv_heads")
    HEAD_SIZE = ("head_dim", "d_kv")
    CONTEXT_LENGTH = ("max_position_embeddings", "n_ctx", "n_positions")
    VOCABULARY_SIZE = ("vocab_size",)
    NORM_EPSILON = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps")
    EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
    EXPERTS_USED = ("num_experts_per_tok",)
    EXPERT_SIZE = ("moe_intermediate_size",)
    SLIDING_WINDOW = ("sliding_window",)
    ATTENTION_SOFTCAP = ("attn_logit_softcapping",)
    FINAL_SOFTCAP = ("final_logit_softcapping",)


@dataclass(frozen=True)
class Declared:
    """A number in a config, and the key that it stands under."""

    key: str
    value: float

    def __str__(self) -> str:
        return f"{self.key} is {self.value:.8g}"


_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "rope_local_base_freq")


class ModelConfig:
    """The settings of a model's text decoder or encoder. Any key may be absent or hold anything."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        # A multimodal config keeps them under `text_config`; some versions repeat them at the top.
        text = as_object(values.get("text_config"))
        self.text_model_type = str(text.get("model_type", values.get("model_type", "")))
        self.values = {**values, **{key: value for key, value in text.items() if value is not None}}
        self.values.pop("text_config", None)
        if "model_type" in values:
            self.values["model_type"] = values["model_type"]

    @property
    def model_type(self) -> str:
        return str(self.values.get("model_type", ""))

    def declared(self, setting: Setting) -> Declared | None:
        return first_number(self.values, *setting.value)

    def count(self, setting: Setting) -> int | None:
        """Read a setting that must be a positive whole number."""
        declared = self.declared(setting)
        if declared is None or not isinstance(declared.value, int) or declared.value < 1:
            return None
        return declared.value

    @property
    def kv_heads(self) -> int | None:
        return self.count(Setting.KV_HEADS) or self.count(Setting.HEADS)

    @property
    def head_size(self) -> int | None:
        hidden_size = self.count(Setting.HIDDEN_SIZE)
        heads = self.count(Setting.HEADS)
        if declared := self.count(Setting.HEAD_SIZE):
            return declared
        return hidden_size // heads if hidden_size and heads else None

    @cached_property
    def rope(self) -> Mapping[str, Any]:
        """The rotary settings as transformers 5 spells them, with `rope_type` always present.

        Version 4 reads only the top-level keys, and carries `rope_parameters` along unread. So those win.
        """
        nested = as_object(self.values.get("rope_parameters"))
        rope = dict(as_object(nested.get("full_attention", nested)))
        if local := as_object(nested.get("sliding_attention")).get("rope_theta"):
            rope["rope_local_base_freq"] = local
        rope.update(as_object(self.values.get("rope_scaling")))
        for key in ("rope_theta", "partial_rotary_factor", "rope_local_base_freq", "original_max_position_embeddings"):
            if self.values.get(key) is not None:
                rope[key] = self.values[key]
        older_type = rope.pop("type", None)
        rope["rope_type"] = rope.get("rope_type") or older_type or "default"
        if rope["rope_type"] == "su":  # Phi-3's first name for it
            rope["rope_type"] = "longrope"
        if rope.get("partial_rotary_factor") == 1:
            del rope["partial_rotary_factor"]
        return rope

    def canonical(self) -> Mapping[str, Any]:
        values = {key: value for key, value in self.values.items() if key not in _ROPE_KEYS}
        values.pop("original_max_position_embeddings", None)
        scaling = dict(self.rope)
        values["rope_theta"] = scaling.pop("rope_theta", None)
        values["rope_scaling"] = scaling
        if type(values.get("eos_token_id")) is int:
            values["eos_token_id"] = [values["eos_token_id"]]
        return values


def first_number(values: Mapping[str, Any], *keys: str) -> Declared | None:
    for key in keys:
        value = values.get(key)
        # The bound keeps out integers too large for a float.
        if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63:
            return Declared(key, value)
    return None


def token_ids(value: Any) -> list[int]:
    """Read a setting that is one token id, or a list of them."""
    values = value if isinstance(value, list) else [value]
    return [item for item in values if type(item) is int]
