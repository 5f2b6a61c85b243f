"""What each GGUF key should be, given the checkpoint's effective config.

Keys are named without the architecture in front. A rule is the spellings of the setting that is copied, or a function.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from validator.architectures.config import Setting
from validator.bridges.gguf import key_rules as rules
from validator.bridges.gguf.key_rules import Rule
from validator.bridges.gguf.source_settings import AnyOf, NoSetting, SourceSettings, Untraced


def expected(architecture: str, name: str, source: SourceSettings) -> AnyOf:
    """Give the right values of a key, or raise NoSetting or Untraced."""
    special = BY_ARCHITECTURE.get(architecture, {})
    if special is _DEEPSEEK2 and "blk.0.attn_kv_b.weight" in source.file.tensors:
        special = _EARLY_DEEPSEEK2
    if name.startswith("expert_") and not any("_exps." in tensor for tensor in source.file.tensors):
        return AnyOf((source.file.keys.get(name),))  # a dense model of a class that may have experts
    rule = special.get(name) or GENERAL.get(name, rules.untraced)
    try:
        # A config that spells a setting twice allows either value.
        value = AnyOf(tuple(source.every(*rule))) if isinstance(rule, tuple) else rule(source)
    except (ArithmeticError, LookupError, TypeError, ValueError):  # a setting of another type than any real config has
        raise Untraced from None
    values = value.values if isinstance(value, AnyOf) else (value,)
    if not values:
        raise NoSetting
    if not all(_is_storable(each) for value in values for each in (value if isinstance(value, list) else [value])):
        raise Untraced
    return AnyOf(values)


def _is_storable(value: Any) -> bool:
    return value is None or isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63)


_EPSILON = (*Setting.NORM_EPSILON.value, "layernorm_epsilon")
GENERAL: dict[str, Rule] = {
    "block_count": lambda source: source.layers + source.predictors,
    "nextn_predict_layers": rules.predictors,
    "decoder_block_count": ("num_decoder_layers", "num_layers"),
    "decoder_start_token_id": ("decoder_start_token_id",),
    "context_length": rules.context,
    "embedding_length": lambda source: source.width,
    "embedding_length_out": rules.fixed(None),
    "embedding_length_per_layer_input": lambda source: source.optional("hidden_size_per_layer_input", default=0),
    "feed_forward_length": rules.feed_forward,
    "vocab_size": Setting.VOCABULARY_SIZE.value,
    "tokenizer.ggml.token_type_count": rules.as_stored("tokenizer.ggml.token_type_count"),  # only a tensor needs it
    "hidden_activation": ("hidden_activation",),
    "use_parallel_residual": ("use_parallel_residual",),
    "swin_norm": ("swin_norm",),
    "num_loops": ("num_loops",),
    "skip_loop_final_norm": ("skip_loop_final_norm",),
    "n_deepstack_layers": rules.deepstack_layers,
    "classifier.output_labels": rules.labels,
    "classifier.pooling_type": lambda source: AnyOf(
        ({"mean": 1, "cls": 2}.get(source.optional("classifier_pooling")),)
    ),
    # Attention
    "attention.causal": rules.causal,
    "attention.head_count": lambda source: source.optional("num_attention_heads_per_layer") or source.heads,
    "attention.head_count_kv": lambda source: source.kv_heads,
    "attention.key_length": lambda source: source.head_size,
    "attention.value_length": lambda source: source.optional("v_head_dim") or source.head_size,
    "attention.key_length_swa": rules.fixed(None),
    "attention.value_length_swa": rules.fixed(None),
    "attention.layer_norm_epsilon": _EPSILON,
    "attention.layer_norm_rms_epsilon": _EPSILON,
    "attention.sliding_window": rules.window,
    "attention.sliding_window_pattern": rules.layers_of("sliding_attention"),
    "attention.recurrent_layers": rules.layers_of("linear_attention"),
    "full_attention_interval": ("full_attention_interval",),
    "attention.rope_pattern": lambda source: source.items("no_rope_layers"),
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "attention.relative_buckets_count": ("relative_attention_num_buckets",),
    "attention.clamp_kqv": ("clip_qkv", "attn_config.clip_qkv"),
    "attention.scale": ("attention_multiplier",),
    "attention.value_scale": ("attention_value_scale",),
    "attention.temperature_scale": ("llama_4_scaling_beta", "llama_4_scaling.beta"),
    "attention.temperature_length": lambda source: (
        source("llama_4_scaling_beta") and source("original_max_position_embeddings")
    ),
    "attention.q_lora_rank": ("q_lora_rank",),
    "attention.kv_lora_rank": ("kv_lora_rank",),
    "attention.key_length_mla": lambda source: source("qk_nope_head_dim") + source("qk_rope_head_dim"),
    "attention.value_length_mla": ("v_head_dim",),
    "attention.indexer.head_count": ("index_n_heads", "indexer_n_heads"),
    "attention.indexer.key_length": ("index_head_dim", "indexer_head_dim"),
    "attention.indexer.top_k": ("index_topk", "indexer_budget"),
    "attention.indexer.types": lambda source: [kind == "full" for kind in source.items("indexer_types")],
    # Scales
    "attn_logit_softcapping": Setting.ATTENTION_SOFTCAP.value,
    "final_logit_softcapping": Setting.FINAL_SOFTCAP.value,
    "embedding_scale": ("embedding_multiplier", "scale_emb", "embedding_scale"),
    "residual_scale": ("residual_multiplier", "layernorm_full_attention_alpha", "full_attn_alpha_factor"),
    "logit_scale": ("logit_scale", "logits_scaling", "output_multiplier"),
    "swiglu_clamp_exp": rules.each_layer("swiglu_limit"),
    "swiglu_clamp_shexp": rules.each_layer("swiglu_limit"),
    # Rotary positions
    "rope.dimension_count": rules.rotated,
    "rope.dimension_count_swa": rules.fixed(None),
    "rope.dimension_sections": rules.sections,
    "rope.freq_base": ("rope_theta", "rotary_emb_base", "attn_config.rope_theta", "rope_freq_constant"),
    "rope.freq_base_swa": lambda source: source("rope_local_base_freq", "swa_rope_theta", "rope_theta"),
    "rope.scale_linear": rules.fixed(None),
    "rope.scaling.type": rules.scaling_type,
    "rope.scaling.factor": rules.if_scaled("factor"),
    "rope.scaling.original_context_length": ("original_max_position_embeddings",),
    "rope.scaling.attn_factor": rules.fixed(None),
    "rope.scaling.alpha": rules.fixed(None),
    "rope.scaling.finetuned": rules.fixed(None),
    "rope.scaling.yarn_beta_fast": ("beta_fast",),
    "rope.scaling.yarn_beta_slow": ("beta_slow",),
    "rope.scaling.yarn_log_multiplier": lambda source: 0.1 * source("mscale_all_dim"),
    # Experts
    "expert_count": (*Setting.EXPERTS.value, "moe_num_experts", "ffn_config.moe_num_experts"),
    "expert_used_count": (
        *(*Setting.EXPERTS_USED.value, "num_experts_per_token", "top_k_experts"),
        *("moe_k", "moe_top_k", "ffn_config.moe_top_k"),
    ),
    "expert_feed_forward_length": lambda source: source(
        "moe_intermediate_size", "expert_intermediate_size", "intermediate_size"
    ),
    "expert_shared_count": rules.SHARED_EXPERTS,
    "expert_shared_feed_forward_length": rules.shared_size,
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_gating_func": rules.gating(),
    "expert_weights_norm": ("norm_topk_prob", "route_norm", "moe_renormalize", "norm_expert_weight"),
    "expert_weights_scale": (
        *("routed_scaling_factor", "route_scale", "router_scaling_factor"),
        *("moe_routed_scaling_factor", "moe_router_scaling_factor"),
    ),
    "leading_dense_block_count": rules.dense_layers,
    "interleave_moe_layer_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "moe_every_n_layers": ("moe_every_n_layers",),
    "moe_latent_size": ("moe_latent_size",),
    # State spaces, convolutions and linear attention
    "ssm.conv_kernel": ("conv_kernel", "d_conv", "mamba_d_conv", "linear_conv_kernel_dim", "short_conv_kernel_size"),
    "ssm.state_size": ("state_size", "d_state", "mamba_d_state", "ssm_state_size", "linear_key_head_dim"),
    "ssm.group_count": ("n_groups", "mamba_n_groups", "mamba_num_groups", "linear_num_key_heads"),
    "ssm.time_step_rank": ("mamba_n_heads", "mamba_num_heads", "num_heads", "linear_num_value_heads"),
    "ssm.inner_size": rules.ssm_width,
    "ssm.dt_b_c_rms": lambda source: source.config.model_type == "falcon_mamba",
    "shortconv.l_cache": ("conv_L_cache",),
    "hyper_connection.count": ("hc_mult", "hc_count"),
    "hyper_connection.magnitude": ("hc_magnitude",),
    "hyper_connection.epsilon": ("hc_eps",),
    "hyper_connection.sinkhorn_iterations": ("hc_sinkhorn_iters",),
    **{f"xielu.{name}": rules.from_tensors(f"mlp.act_fn.{name}") for name in ("alpha_n", "alpha_p", "beta", "eps")},
}

_ENCODER: dict[str, Rule] = {"attention.causal": rules.fixed(False)}
_ANY_CONTEXT: dict[str, Rule] = {"context_length": rules.as_stored("context_length")}
_SIGMOID: dict[str, Rule] = {"expert_gating_func": rules.gating("sigmoid")}
# Latent attention is stored as one shared head of keys and values, with the real heads' sizes beside it.
_LATENT: dict[str, Rule] = {
    "attention.head_count_kv": rules.fixed(1),
    "attention.key_length": lambda source: source("kv_lora_rank") + source("qk_rope_head_dim"),
    "attention.value_length": ("kv_lora_rank",),
}
_UNSHARED_LATENT: dict[str, Rule] = {
    "attention.key_length": GENERAL["attention.key_length_mla"],
    "attention.value_length": lambda source: AnyOf((source("v_head_dim"), None)),
}
_SOFTMAX_ROUTERS = ("deepseek_v2", "mistral4", "youtu")
_DEEPSEEK2: dict[str, Rule] = {
    **_LATENT,
    "expert_gating_func": lambda source: rules.GATING[
        source.optional("scoring_func")
        or ("softmax" if source.config.text_model_type in _SOFTMAX_ROUTERS else "sigmoid")
    ],
    "leading_dense_block_count": lambda source: (
        rules.dense_layers(source) if source.optional(*Setting.EXPERTS.value) else source.layers
    ),
    "expert_shared_count": lambda source: source.optional(*rules.SHARED_EXPERTS, default=0),
}
# Earlier converters gave each head its own keys and values. llama.cpp still reads such files.
_EARLY_DEEPSEEK2: dict[str, Rule] = {
    **_DEEPSEEK2,
    **_UNSHARED_LATENT,
    "attention.head_count_kv": lambda source: source.heads,
    **dict.fromkeys(("attention.key_length_mla", "attention.value_length_mla"), rules.fixed(None)),
}
_MAMBA: dict[str, Rule] = {
    **_ANY_CONTEXT,
    **dict.fromkeys(("feed_forward_length", "attention.head_count", "attention.head_count_kv"), rules.fixed(0)),
    **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), rules.fixed(None)),
}
_HYBRID: dict[str, Rule] = {"attention.head_count_kv": rules.attention_layers}
_NEMOTRON_H: dict[str, Rule] = {
    **_HYBRID,
    **_ANY_CONTEXT,
    "feed_forward_length": rules.nemotron_feed_forward,
    "ssm.inner_size": lambda source: source("mamba_num_heads") * source("mamba_head_dim"),
    "rope.dimension_count": rules.as_stored("rope.dimension_count"),  # it has no positions
}
_GATED_DELTA: dict[str, Rule] = {
    "ssm.inner_size": lambda source: source("linear_value_head_dim") * source("linear_num_value_heads"),
    # transformers' rotary module has these sections where the config has none.
    "rope.dimension_sections": lambda source: (
        rules.sections(source) if source.optional("mrope_section") else [11, 11, 10, 0]
    ),
}
_PHI3: dict[str, Rule] = {"rope.scaling.attn_factor": rules.longrope_gain}
_HUNYUAN: dict[str, Rule] = {
    "context_length": lambda source: AnyOf((source(*rules.CONTEXT), 256 * 1024)),
    "rope.freq_base": rules.hunyuan_base,
    "rope.scaling.alpha": lambda source: AnyOf((None, *source.every("alpha"))),
}
_T5: dict[str, Rule] = {"attention.head_count_kv": lambda source: source.heads}
_LFM2: dict[str, Rule] = {**_HYBRID, "feed_forward_length": rules.untraced, **_SIGMOID}
_GEMMA4_HEAD = rules.gemma4_full("head_dim", "global_head_dim")

# By the value of `general.architecture`: where its converter departs from `GENERAL`.
BY_ARCHITECTURE: dict[str, dict[str, Rule]] = {
    **dict.fromkeys(("eurobert", "jina-bert-v2", "jina-bert-v3", "gemma-embedding"), _ENCODER),
    **dict.fromkeys(("dream", "llada", "llada-moe", "rnd1", "nomic-bert", "nomic-bert-moe"), _ENCODER),
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa", "mistral4", "hy_v4"), _DEEPSEEK2),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _GATED_DELTA),
    **dict.fromkeys(("afmoe", "dots1", "exaone-moe", "glm4moe", "minimax-m2"), _SIGMOID),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON_H),
    **dict.fromkeys(("hunyuan-dense", "hunyuan_vl"), _HUNYUAN),
    **dict.fromkeys(("minicpm3", "plm"), _UNSHARED_LATENT),
    **dict.fromkeys(("phi3", "phimoe"), _PHI3),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    "bert": {**_ENCODER, "attention.layer_norm_epsilon": lambda source: source.optional(*_EPSILON, default=1e-12)},
    "bloom": _ANY_CONTEXT,
    "chatglm": {
        "context_length": lambda source: AnyOf((*source.every(*rules.CONTEXT), source.width)),
        "rope.dimension_count": lambda source: int(
            source.head_size * source.optional("partial_rotary_factor", default=0.5)
        ),
        "rope.freq_base": lambda source: (
            source.optional("rope_theta") or 10_000 * source.optional("rope_ratio", default=1)
        ),
    },
    "cohere2moe": {
        **_SIGMOID,
        "feed_forward_length": rules.untraced,
        "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    },
    "deepseek4": {
        "embedding_length_out": lambda source: source.width * source("hc_mult"),
        "attention.output_group_count": ("o_groups",),
        "attention.output_lora_rank": ("o_lora_rank",),
        "attention.compress_ratios": ("compress_ratios",),
        "attention.compress_rope_freq_base": ("compress_rope_theta",),
        "hash_layer_count": ("num_hash_layers",),
    },
    "command-r": {"context_length": ("model_max_length", *rules.CONTEXT)},
    "dbrx": {
        "feed_forward_length": ("ffn_config.ffn_hidden_size",),
        "attention.head_count_kv": ("attn_config.kv_n_heads",),
        "attention.layer_norm_epsilon": rules.fixed(1e-5),
        "rope.freq_base": ("attn_config.rope_theta", "rope_theta"),
    },
    "falcon": {
        **_ANY_CONTEXT,
        "attention.head_count_kv": lambda source: (
            1
            if source.optional("multi_query") and not source.optional("new_decoder_architecture")
            else source("num_kv_heads", "n_head_kv", *Setting.HEADS.value)
        ),
    },
    "gemma4": {
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), _GEMMA4_HEAD),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), ("head_dim",)),
        "rope.dimension_count_swa": rules.sliding_rotated,
        "attention.head_count_kv": rules.gemma4_kv_heads,
        "feed_forward_length": rules.gemma4_feed_forward,
        "expert_feed_forward_length": ("expert_intermediate_size", "moe_intermediate_size"),
    },
    "granitehybrid": {
        **_HYBRID,
        **_ANY_CONTEXT,
        "rope.scaling.finetuned": rules.granite_has_rope,
        "rope.dimension_count": lambda source: source.optional("attn_rotary_emb") or rules.rotated(source),
    },
    "hrm_text": {
        "block_count": lambda source: rules.stack(source) * source("H_cycles") * (source("L_cycles") + 1),
        "hrm.layers_per_stack": rules.stack,
        "hrm.h_cycles": ("H_cycles",),
        "hrm.l_cycles": ("L_cycles",),
        "hrm.prefix_lm": ("prefix_lm",),
    },
    "hunyuan-moe": {
        **_HUNYUAN,
        "expert_used_count": rules.first("moe_topk"),
        "expert_count": rules.first("num_experts"),
        "expert_feed_forward_length": rules.first("moe_intermediate_size"),
        "expert_shared_feed_forward_length": ("intermediate_size",),
    },
    "hy_v3": {**_SIGMOID, "expert_weights_norm": lambda source: source.optional("route_norm", default=True)},
    "jamba": {**_HYBRID, "ssm.time_step_rank": rules.step_rank},
    "kimi-linear": {
        **_LATENT,
        **_SIGMOID,
        "attention.head_count_kv": lambda source: source.layers_where(
            lambda layer: layer + 1 in source.items("linear_attn_config.full_attn_layers"), 1
        ),
        "attention.value_length": lambda source: AnyOf((*source.every("kv_lora_rank", "head_dim"), None)),
        "ssm.conv_kernel": ("linear_attn_config.short_conv_kernel_size",),
        "kda.head_dim": ("linear_attn_config.head_dim",),
    },
    "laguna": {**_SIGMOID, "expert_weights_norm": rules.fixed(True), "rope.dimension_count_swa": rules.sliding_rotated},
    "llama4": {
        "feed_forward_length": ("intermediate_size_mlp",),
        "attention.sliding_window": lambda source: None if "chunked_attention" in source.items("layer_types") else 0,
        "attention.sliding_window_pattern": rules.layers_of("chunked_attention"),
    },
    "mamba": {**_MAMBA, "ssm.time_step_rank": rules.step_rank},
    "mamba2": _MAMBA,
    "minicpm": {
        "residual_scale": lambda source: source("scale_depth") / math.sqrt(source.layers),
        "logit_scale": lambda source: source.width / source("dim_model_base"),
    },
    "minimax-m3": {
        **_SIGMOID,
        "expert_weights_norm": rules.fixed(True),
        "attention.indexer.top_k": ("sparse_attention_config.sparse_topk_blocks", "index_topk_blocks"),
        "attention.indexer.block_size": ("sparse_attention_config.sparse_block_size", "index_block_size"),
        "attention.indexer.local_blocks": ("sparse_attention_config.sparse_local_block", "index_local_blocks"),
    },
    "mimo2": {
        "nextn_predict_layers": rules.fixed(3, None),
        "attention.head_count_kv": rules.untraced,
        "attention.sliding_window_pattern": lambda source: source.by_layer(source.items("hybrid_layer_pattern"), 1),
    },
    "mistral3": {"rope.scaling.yarn_log_multiplier": ("mscale_all_dim",)},
    "modern-bert": _ENCODER,
    "mpt": {
        "attention.head_count_kv": ("attn_config.kv_n_heads", *Setting.HEADS.value),
        "attention.max_alibi_bias": lambda source: source("attn_config.alibi") and source("attn_config.alibi_bias_max"),
    },
    "maple": {"swiglu_clamp_exp": lambda source: [7.0] * source.layers},
    "neo-bert": {**_ENCODER, "feed_forward_length": lambda source: 2 * source("intermediate_size") // 3},
    "openelm": {"attention.layer_norm_rms_epsilon": rules.fixed(1e-6)},
    "smallthinker": {
        "expert_count": ("moe_num_primary_experts",),
        "expert_used_count": ("moe_num_active_primary_experts",),
        "expert_feed_forward_length": ("moe_ffn_hidden_size",),
        "feed_forward_length": ("moe_ffn_hidden_size",),
        "expert_gating_func": lambda source: rules.GATING[
            "softmax" if source("moe_primary_router_apply_softmax") else "sigmoid"
        ],
        "attention.sliding_window": lambda source: (
            rules.window(source) if any(source.items("sliding_window_layout")) else None
        ),
    },
    "olmo": {"attention.layer_norm_epsilon": rules.fixed(1e-5)},
    **{name: {"classifier.output_labels": rules.reranker_labels} for name in ("qwen3", "qwen3vl")},
    "step35": {
        **_SIGMOID,
        **dict.fromkeys(("attention.head_count", "attention.head_count_kv"), rules.untraced),
        "rope.freq_base": rules.step_base("full_attention"),
        "rope.freq_base_swa": rules.step_base("sliding_attention"),
        "swiglu_clamp_exp": rules.step_limits("swiglu_limits"),
        "swiglu_clamp_shexp": rules.step_limits("swiglu_limits_shared"),
        "expert_weights_norm": lambda source: source.optional("norm_expert_weight", default=True),
        "rope.dimension_count": lambda source: source.head_size,  # llama.cpp halves it for the layers of full attention
    },
    "t5": _T5,
    "t5encoder": {**_T5, **_ENCODER},  # without the key, only a caller of llama_encode sees the tokens that follow
    "starcoder": {"attention.head_count_kv": lambda source: 1 if source.optional("multi_query") else source.heads},
}

# What a converter gives a key whatever the config says, so that no other conversion is to be had. None is no key.
_NO_ROTARY_KEYS = dict.fromkeys(("rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor"))
_NO_PATTERN = {"attention.sliding_window_pattern": None}
IGNORED_SETTINGS: dict[str, Mapping[str, float | None]] = {
    **dict.fromkeys(("gemma", "phi2", "stablelm", "gptneox", "falcon", "minicpm3", "orion"), _NO_ROTARY_KEYS),
    **dict.fromkeys(("gemma3", "gemma-embedding", "cohere2", "gpt-oss", "afmoe", "llama4", "laguna"), _NO_PATTERN),
    **{name: {"attention.layer_norm_rms_epsilon": 1e-5} for name in ("chatglm", "olmoe")},
    "gemma2": {**_NO_ROTARY_KEYS, **_NO_PATTERN},
    "minimax-01": {"attention.recurrent_layers": None},
    "mistral4": dict.fromkeys(("attention.temperature_scale", "attention.temperature_length")),
    "mpt": {"attention.layer_norm_epsilon": 1e-5},
    "t5encoder": {"attention.causal": None},
}
