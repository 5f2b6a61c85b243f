"""How each family of models reads its checkpoint, by config.json's `model_type`."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache

from validator.architectures.config import ModelConfig
from validator.architectures.roles import leaf, parent, serves_another_modality
from validator.loaders.transformers import TEXT, config_class

_NORM = r"norm\.weight$"
_TIES = "tie_word_embeddings"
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
    is_pre_norm: bool = False
    """It does not, although the norms have BART's names."""
    unlinked: tuple[str, ...] = ()
    """Modules that cannot pass a factor on, although their names say so."""
    reads_epsilon: bool = False
    """Every norm is known to take its epsilon from the config."""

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
        return bool(config.values.get(_TIES, self.ties_by_default))

    def norms_feed_residual(self, config: ModelConfig, norms: Container[str]) -> bool:
        """Then none of a block's norms, given by the last parts of their names, can pass a factor to a matrix."""
        values = config.values
        if (
            values.get("do_layer_norm_before") is False
            or values.get("apply_residual_connection_post_layernorm") is True
        ):
            return True
        return self.is_post_norm or ("self_attn_layer_norm" in norms and not self.is_pre_norm)


def _is_in_a_tower(name: str) -> bool:
    """Gemma's projector has a norm of the text model's kind. The tower's own are plain."""
    return serves_another_modality(name) and "mm_soft_emb_norm" not in name


UNKNOWN = Family(is_known=False, ties_by_default=True)

# Where a family of transformers differs from the usual. A test holds the first three to its source code.
_ONE_PLUS = {
    _NORM: "gemma gemma2 gemma3_text recurrent_gemma vaultgemma t5gemma t5gemma2 nemotron minimax_m3_vl_text step3p5",
    r"(?<!linear_attn\.)norm(_embedding|_hidden)?\.weight$": "qwen3_next qwen3_5_text qwen3_5_moe_text",
    r"layernorm\.weight$": "muse_glimmer_text",
}
# These have norms of both kinds, which have not been told apart.
_MIXED_NORMS = "muse_spark_text qwen4_text qwen4_moe_text qwen4_exp_text videoprism videoprism_text_model"
_WITH_CONV1D = "gpt2 openai-gpt imagegpt decision_transformer clvp clvp_decoder"
_POST_NORM = "openai-gpt nomic_bert bert camembert distilbert roberta xlm-roberta"
# BART's names for norms stand before their sections in these, and after the residual sums in all others.
_PRE_NORM_WITH_BARTS_NAMES = (
    "opt whisper mbart m2m_100 nllb-moe pegasus pegasus_x bigbird_pegasus blenderbot xglm biogpt speech_to_text"
)
# Gemma's values pass a norm without a weight, and Kimi's a convolution. The norms have readers outside their sections.
_UNLINKED = {
    "gemma3n_text": ("input_layernorm", "v_proj"),
    "gemma4_text": ("v_proj",),
    "gemma4_unified_text": ("v_proj",),
    "kimi_linear": ("v_proj",),
    "falcon_h1": ("input_layernorm",),
    **dict.fromkeys(("gpt_oss", "minimax_m3_vl_text"), ("up_proj", "gate_up_proj")),  # they clamp it, and add 1
}
_READ_EPSILON = (
    "llama mistral mixtral ministral ministral3 granite granitemoe olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe qwen3 "
    "qwen3_moe qwen3_next qwen3_5_text qwen3_5_moe_text stablelm gpt_neox gptj smollm3 cohere cohere2 gpt_bigcode "
    "starcoder2 bloom falcon mamba falcon_mamba t5 mt5 umt5 bert camembert roberta xlm-roberta gemma gemma2 "
    "gemma3_text recurrent_gemma vaultgemma gpt2 imagegpt decision_transformer openai-gpt nemotron"
)


def family_of(config: ModelConfig) -> Family:
    """Find the family of a model, or of the text model that it wraps."""
    outer = config_class(config.model_type)
    is_left_to_wrapper = outer is not None and config.text_model_type == config.model_type
    inner = outer.parts.get(TEXT) if outer and is_left_to_wrapper else None
    return _family(inner or config.text_model_type, config.model_type)


@lru_cache(maxsize=64)
def _family(model_type: str, wrapper_type: str) -> Family:
    known = config_class(model_type)
    if known is None or model_type in _MIXED_NORMS.split():
        return UNKNOWN
    wrapper = config_class(wrapper_type) or known
    return Family(
        one_plus=next((norms for norms, model_types in _ONE_PLUS.items() if model_type in model_types.split()), None),
        has_conv1d=model_type in _WITH_CONV1D.split(),
        ties_by_default=bool(wrapper.defaults.get(_TIES, known.defaults.get(_TIES, True))),
        is_post_norm=model_type in _POST_NORM.split(),
        unlinked=_UNLINKED.get(model_type, ()),
        reads_epsilon=model_type in _READ_EPSILON.split(),
        is_pre_norm=model_type in _PRE_NORM_WITH_BARTS_NAMES.split(),
    )
