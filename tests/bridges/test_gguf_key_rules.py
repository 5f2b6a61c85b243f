"""What each GGUF key should be, given a config. The right values are those of llama.cpp's converter."""

import numpy as np
import pytest

from tests.support.conversions import tensor
from tests.support.fingerprints import recorded
from tests.support.recorded_keys import settings, small_tensors
from validator.bridges.gguf.hyperparameters import expected
from validator.bridges.gguf.source_settings import NoSetting, Untraced
from validator.formats.gguf.checks.effects import same_value

# The converter's keys that do not follow from the config: it makes them up or gets them wrong, or tensors show them.
NOT_DERIVED = {
    "attention.head_count": "step35",
    "attention.head_count_kv": "mimo2 step35",
    "attention.layer_norm_rms_epsilon": "chatglm",
    "attention.sliding_window": "phi3 phimoe",
    "context_length": "bloom falcon granitehybrid kimi-linear mamba mamba2 nemotron_h nemotron_h_moe t5 t5encoder",
    "feed_forward_length": "bloom gpt2 lfm2 lfm2moe mpt starcoder",
    "full_attention_interval": "qwen35 qwen35moe qwen3next",
    "moe_every_n_layers": "step35",
    "n_deepstack_layers": "qwen3vl",
    "rope.dimension_count": "nemotron_h nemotron_h_moe",
    "rope.scaling.finetuned": "granite nemotron_h nemotron_h_moe",
    "tensor_data_layout": "falcon",
    **dict.fromkeys(("activation_sparsity_scale", "altup.active_idx", "altup.num_inputs"), "gemma3n"),
    **dict.fromkeys(("rope.freq_base", "rope.scaling.factor", "rope.scaling.original_context_length"), "hunyuan_vl"),
}
EXPERTS = ["blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight"]
SIZES = {"num_hidden_layers": 3, "hidden_size": 40, "num_attention_heads": 4, "intermediate_size": 90}
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "num_key_value_heads": 2}
LONGROPE = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 256}
STEP = {"rope_theta": [5e6, 1e4, 1e4], "layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}


def is_same(stored, value):
    """A single value stands for the same one in each layer."""
    if isinstance(stored, list) != isinstance(value, list):
        stored, value = (each.tolist() for each in np.broadcast_arrays(stored, value))
    return same_value(stored, value)


@pytest.mark.parametrize("name", recorded())
def test_the_converters_keys_follow_from_the_config_alone(name):
    record = recorded()[name]
    architecture = record["keys"]["general.architecture"]
    keys = {key.removeprefix(f"{architecture}."): value for key, value in record["keys"].items()}
    options = {key: keys[key] for key in ("nextn_predict_layers", "expert_count") if key in keys}
    source = settings(architecture, record["config"], options, record["tensors"], small_tensors(record))
    is_dense = not any("_exps." in each for each in record["tensors"])
    for key, stored in keys.items():
        is_idle = key.startswith("general.") or (is_dense and key.startswith("expert_"))
        if not is_idle and architecture not in NOT_DERIVED.get(key, "").split():
            assert any(is_same(stored, value) for value in expected(architecture, key, source).values), key


@pytest.mark.parametrize(
    ("architecture", "key", "config", "right"),
    [
        ("llama", "attention.causal", {"is_causal": False}, [False]),
        ("llama", "attention.causal", {"use_bidirectional_attention": True}, [False]),
        ("llama", "attention.causal", {"is_causal": True, "use_bidirectional_attention": False}, [True]),
        ("llama", "attention.key_length", {"head_dim": 16}, [16]),
        ("llama", "context_length", {"max_position_embeddings": 2**40, "seq_length": 64}, [2**40, 64]),
        ("llama", "leading_dense_block_count", {"mlp_layer_types": ["dense", "dense", "sparse"]}, [2]),
        ("llama", "rope.scaling.yarn_log_multiplier", {"rope_scaling": {"mscale_all_dim": 0.5}}, [0.05]),
        ("mistral3", "attention.temperature_length", {**LONGROPE, "llama_4_scaling_beta": 0.1}, [256]),
        ("nemotron_h", "block_count", {"num_hidden_layers": None, "hybrid_override_pattern": "M-M*-"}, [5]),
        ("qwen2", "attention.sliding_window", {"sliding_window": 8, "use_sliding_window": True}, [8]),
        ("qwen3vl", "n_deepstack_layers", {"vision_config": {"deepstack_visual_indexes": [5, 11]}}, [2]),
        ("chatglm", "rope.freq_base", {"rope_ratio": 50}, [500_000]),
        ("deepseek4", "embedding_length_out", {"hc_mult": 4}, [160]),
        ("dots1", "expert_shared_feed_forward_length", {"moe_intermediate_size": 32, "n_shared_experts": 2}, [64]),
        ("falcon-h1", "ssm.inner_size", {"mamba_d_ssm": 48}, [48]),
        ("gemma4", "attention.head_count_kv", {**GEMMA4, "num_global_key_value_heads": 1}, [[2, 1, 2]]),
        ("gemma4", "feed_forward_length", {"use_double_wide_mlp": True, "num_kv_shared_layers": 1}, [[90, 90, 180]]),
        ("granitehybrid", "rope.dimension_count", {"attn_rotary_emb": 4}, [4]),
        ("hrm_text", "block_count", {"H_cycles": 2, "L_cycles": 4}, [30]),
        ("hunyuan-dense", "context_length", {"max_position_embeddings": 32_768}, [32_768, 262_144]),
        ("hunyuan-dense", "rope.freq_base", {"head_dim": 4, "rope_theta": 100, "rope_scaling": {"alpha": 3}}, [900.0]),
        ("hunyuan-moe", "expert_used_count", {"moe_topk": [8, 8, 8]}, [8]),
        ("hunyuan-moe", "expert_used_count", {"moe_topk": 8}, [8]),
        ("hy_v3", "expert_weights_norm", {}, [True]),
        ("jamba", "attention.head_count_kv", {"attn_layer_period": 2, "attn_layer_offset": 0}, [[4, 0, 4]]),
        ("mamba", "ssm.time_step_rank", {"time_step_rank": "auto"}, [3]),
        ("maple", "swiglu_clamp_exp", {}, [[7.0, 7.0, 7.0]]),
        ("minicpm", "logit_scale", {"dim_model_base": 8}, [5.0]),
        ("mpt", "attention.max_alibi_bias", {"attn_config": {"alibi": False, "alibi_bias_max": 8}}, [0]),
        ("neo-bert", "feed_forward_length", {}, [60]),
        ("phi3", "rope.scaling.attn_factor", {**LONGROPE, "max_position_embeddings": 4096}, [1.5**0.5]),
        ("smallthinker", "expert_gating_func", {"moe_primary_router_apply_softmax": False}, [2]),
        ("smallthinker", "attention.sliding_window", {"sliding_window_layout": [0, 1], "sliding_window_size": 8}, [8]),
        ("smallthinker", "attention.sliding_window", {"sliding_window_layout": [0], "sliding_window_size": 8}, [None]),
        ("step35", "expert_weights_norm", {}, [True]),
        ("step35", "rope.freq_base_swa", STEP, [1e4]),
        ("step35", "swiglu_clamp_exp", {"swiglu_limits": [None, 7, 0]}, [[0, 7, 0]]),
        (
            "laguna",
            "rope.dimension_count_swa",
            {"rope_parameters": {"sliding_attention": {"partial_rotary_factor": 0.5}}},
            [5],
        ),
    ],
    ids=str,
)
def test_a_key_that_no_recorded_config_shows(architecture, key, config, right):
    assert same_value(
        list(expected(architecture, key, settings(architecture, SIZES | config, stored=EXPERTS)).values), right
    )


def test_latent_attention_that_an_earlier_converter_left_whole_has_the_sizes_of_real_heads():
    config = SIZES | {"kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "head_dim": 16}
    for architecture, kind, right in (("deepseek2", "k_b", 36), ("deepseek2", "kv_b", 12), ("llama", "kv_b", 16)):
        source = settings(architecture, config, stored=[f"blk.0.attn_{kind}.weight"])
        assert expected(architecture, "attention.key_length", source).values == (right,)


def test_a_context_that_the_config_leaves_to_its_class_may_be_any():
    source = settings("llama", {"model_type": "llama"}, {"context_length": 99})
    assert expected("llama", "context_length", source).values == (99,)


def test_layers_for_further_tokens_are_counted_by_their_tensors_if_the_config_does_not():
    names = ("model.layers.7.mlp.weight", "mtp.layers.0.a.weight", "mtp.layers.0.b.weight", "mtp.layers.1.a.weight")
    source = settings("qwen35", SIZES, tensors=dict.fromkeys(names))
    assert expected("qwen35", "nextn_predict_layers", source).values == (2, None)


def test_layers_for_further_tokens_count_as_blocks():
    assert expected("qwen35", "block_count", settings("qwen35", SIZES, {"nextn_predict_layers": 1})).values == (4,)


def test_a_dense_model_may_have_any_keys_for_experts():
    source = settings("granite", {"num_local_experts": 0}, {"expert_count": 8}, stored=EXPERTS[:1])
    assert expected("granite", "expert_count", source).values == (8,)


def test_a_window_that_is_switched_off_is_no_setting():
    with pytest.raises(NoSetting):
        expected(
            "qwen2", "attention.sliding_window", settings("qwen2", {"sliding_window": 8, "use_sliding_window": False})
        )


@pytest.mark.parametrize(
    ("key", "config"),
    [
        ("embedding_length", {"hidden_size": "40"}),
        ("attention.key_length", {"hidden_size": 2**63}),
        ("vocab_size", {"vocab_size": 2**63}),
        ("vocab_size", {"vocab_size": {"text": 5}}),
        ("vocab_size", {"vocab_size": [5, {}]}),
        ("block_count", {"num_hidden_layers": 513}),
        ("block_count", {"num_hidden_layers": 3.5}),
        ("attention.rope_pattern", {"no_rope_layers": 4}),
        ("expert_gating_func", {}),
    ],
    ids=str,
)
def test_a_setting_that_no_key_can_hold_is_not_traced(key, config):
    with pytest.raises(Untraced):
        expected("llama", key, settings("llama", SIZES | config, stored=EXPERTS))


def test_a_model_may_be_as_deep_as_llama_cpp_allows():
    assert expected("llama", "block_count", settings("llama", {"num_hidden_layers": 512})).values == (512,)


@pytest.mark.parametrize("last", [None, [1.0, 2.0]])
def test_a_key_of_trained_numbers_needs_one_in_each_layer(last):
    names = [f"model.layers.{layer}.mlp.act_fn.beta" for layer in range(3)]
    tensors = {name: tensor(name, values) for name, values in zip(names, (0.5, [0.25], last), strict=True) if values}
    with pytest.raises(Untraced):
        expected("apertus", "xielu.beta", settings("apertus", SIZES, tensors=tensors))
