"""Which setting of config.json each GGUF key is copied from."""

from __future__ import annotations

from collections.abc import Iterator

from validator.architectures.config import Declared, ModelConfig, Setting, first_number
from validator.bridges.gguf.transforms import reserved_positions
from validator.bridges.rope import rotary_size

# Each key, less the architecture's name, with the spellings of its setting.
_COPIED = {
    "block_count": Setting.LAYERS.value,
    "decoder_block_count": ("num_decoder_layers",),
    "embedding_length": Setting.HIDDEN_SIZE.value,
    "feed_forward_length": Setting.FEED_FORWARD_SIZE.value,
    "vocab_size": Setting.VOCABULARY_SIZE.value,
    "attention.head_count": Setting.HEADS.value,
    "attention.head_count_kv": Setting.KV_HEADS.value,
    "attention.key_length": Setting.HEAD_SIZE.value,
    "attention.value_length": Setting.HEAD_SIZE.value,
    "attention.layer_norm_epsilon": Setting.NORM_EPSILON.value,
    "attention.layer_norm_rms_epsilon": Setting.NORM_EPSILON.value,
    "attention.sliding_window": Setting.SLIDING_WINDOW.value,
    "attention.relative_buckets_count": ("relative_attention_num_buckets",),
    "attention.clamp_kqv": ("clip_qkv",),
    "attention.scale": ("attention_multiplier",),
    "attn_logit_softcapping": Setting.ATTENTION_SOFTCAP.value,
    "final_logit_softcapping": Setting.FINAL_SOFTCAP.value,
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logit_scale", "logits_scaling"),
    "expert_count": Setting.EXPERTS.value,
    "expert_used_count": Setting.EXPERTS_USED.value,
    "expert_feed_forward_length": Setting.EXPERT_SIZE.value,
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "ssm.conv_kernel": ("conv_kernel", "d_conv"),
    "ssm.state_size": ("state_size", "d_state"),
    "ssm.time_step_rank": ("time_step_rank", "dt_rank"),
    "rope.freq_base": ("rope_theta", "rotary_emb_base"),
    "rope.freq_base_swa": ("rope_local_base_freq",),
    "rope.scaling.factor": ("factor",),
    "rope.scaling.original_context_length": ("original_max_position_embeddings",),
}


def expected_numbers(config: ModelConfig) -> Iterator[tuple[str, list[Declared]]]:
    """Yield each key with the values that it may have. A config that spells a setting twice allows either value."""
    values = {**config.values, **config.rope}
    for key, spellings in _COPIED.items():
        declared = (first_number(values, spelling) for spelling in spellings)
        yield key, [found for found in declared if found]
    lengths = (first_number(values, spelling) for spelling in Setting.CONTEXT_LENGTH.value)
    yield "context_length", [_less_reserved(length, config) for length in lengths if length]
    if size := rotary_size(config):
        yield "rope.dimension_count", [Declared("the rotated part of a head", size)]


def _less_reserved(length: Declared, config: ModelConfig) -> Declared:
    if reserved := reserved_positions(config):
        return Declared(f"{length.key} less {reserved} reserved positions", length.value - reserved)
    return length
