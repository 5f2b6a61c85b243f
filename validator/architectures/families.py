"""How each family of models reads its checkpoint, by config.json's `model_type`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from validator.architectures.config import ModelConfig
from validator.architectures.roles import leaf, parent, serves_another_modality

_NORM = r"norm\.weight$"
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")


@dataclass(frozen=True, kw_only=True)
class Family:
    is_known: bool = True
    one_plus: str | None = None
    """A regular expression for the weights w of the norms whose gain is 1 + w."""
    has_conv1d: bool = False
    """Its projections are transformers' Conv1D, whose weight is [inputs, outputs]."""
    ties_by_default: bool = False
    """What holds where config.json has no `tie_word_embeddings`."""
    is_post_norm: bool = False
    """A norm follows each residual sum, so the next sum reads it too."""

    def gain_offsets(self, tensor_name: str) -> tuple[float, ...]:
        """List what may be added to a norm's weight to give its gain. There is one answer if the family is known."""
        if not self.is_known:
            return (0.0, 1.0)
        is_one_plus = self.one_plus and re.search(self.one_plus, tensor_name)
        return (1.0,) if is_one_plus and not _is_in_a_tower(tensor_name) else (0.0,)

    def is_conv1d(self, tensor_name: str) -> bool:
        return self.has_conv1d and leaf(tensor_name) == "weight" and leaf(parent(tensor_name)) in _CONV1D

    def ties_head(self, config: ModelConfig) -> bool:
        """transformers ties the head to the embedding by the config, whatever the checkpoint stores for it."""
        return bool(config.values.get("tie_word_embeddings", self.ties_by_default))

    def norms_feed_residual(self, config: ModelConfig) -> bool:
        """Then no norm can pass a factor to the matrices that read it."""
        values = config.values
        by_setting = values.get("do_layer_norm_before") is False
        return self.is_post_norm or by_setting or values.get("apply_residual_connection_post_layernorm") is True


def _is_in_a_tower(name: str) -> bool:
    """Gemma's projector has a norm of the text model's kind. The tower's own are plain."""
    return serves_another_modality(name) and "mm_soft_emb_norm" not in name


UNKNOWN = Family(is_known=False, ties_by_default=True)

_GEMMA = Family(one_plus=_NORM, ties_by_default=True)
_GPT2 = Family(has_conv1d=True, ties_by_default=True)
_QWEN3_NEXT = Family(one_plus=r"(?<!linear_attn\.)norm\.weight$")
_GROUPS = (
    (Family(), "llama mistral mixtral ministral ministral3 granite granitemoe olmo olmo2 olmo3 olmoe phi phi3"),
    (Family(), "qwen2 qwen2_moe qwen3 qwen3_moe stablelm gpt_neox gptj"),
    (Family(ties_by_default=True), "smollm3 cohere cohere2 gpt_bigcode starcoder2 bloom falcon mamba falcon_mamba"),
    (Family(ties_by_default=True), "t5 mt5 umt5 opt whisper"),
    (Family(ties_by_default=True, is_post_norm=True), "bert camembert distilbert roberta xlm-roberta bart marian"),
    (_GEMMA, "gemma gemma2 gemma3 gemma3_text recurrent_gemma vaultgemma"),
    (_GPT2, "gpt2 imagegpt decision_transformer"),
    (Family(has_conv1d=True, ties_by_default=True, is_post_norm=True), "openai-gpt"),
    (_QWEN3_NEXT, "qwen3_next qwen3_5_text qwen3_5_moe_text"),
    (Family(one_plus=_NORM), "nemotron"),
)
_FAMILIES = {model_type: family for family, model_types in _GROUPS for model_type in model_types.split()}


def family_of(config: ModelConfig) -> Family:
    """Find the family of a model, or of the text model that it wraps."""
    return _FAMILIES.get(config.text_model_type) or _FAMILIES.get(config.model_type, UNKNOWN)
