"""The verdict on the keys of each recorded architecture, and on settings that llama.cpp does not follow."""

import pytest

from tests.support.fingerprints import recorded
from tests.support.recorded_keys import findings

CHANGED, OPEN = "hyperparameter_changed", "setting_not_accounted_for"
LLAMA, OLMO = "LlamaForCausalLM", "OlmoForCausalLM"
GEMMA3N, GPT_OSS = "Gemma3nForCausalLM", "GptOssForCausalLM-unscaled"
# Where the converter's own file does not compute what its checkpoint does.
DEPARTURES = {
    "BambaForCausalLM": ("warning", OPEN, "partial_rotary_factor"),
    "DistilBertForSequenceClassification": ("error", CHANGED, "cls.weight"),
    "GlmForCausalLM": ("warning", CHANGED, "chatglm.attention.layer_norm_rms_epsilon"),
    "GptOssForCausalLM": ("warning", CHANGED, "rope_scaling.truncate"),
    "LagunaForCausalLM": ("warning", CHANGED, "laguna.attention.sliding_window_pattern"),
    "PhiMoEForCausalLM": ("warning", OPEN, "model_type"),
    "T5EncoderModel": ("warning", CHANGED, "t5encoder.attention.causal"),
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
OWN_CODE = {"model_type": "own"}


def said(folder, name, config=None, keys=None, architecture=None):
    return {(each.severity, each.rule, each.subject) for each in findings(folder, name, config, keys, architecture)}


@pytest.mark.parametrize("name", recorded())
def test_the_converters_keys_pass_unless_llama_cpp_then_computes_otherwise(tmp_path, name):
    assert said(tmp_path, name) == ({DEPARTURES[name]} if name in DEPARTURES else set())


@pytest.mark.parametrize(
    ("name", "config", "keys"),
    [
        ("T5EncoderModel", {}, {"attention.causal": False}),
        ("BambaForCausalLM", {"partial_rotary_factor": 1, "attn_rotary_emb": 16}, {"rope.dimension_count": 16}),
        (LLAMA, {"rope_parameters": YARN | {"truncate": True, "beta_fast": 32, "beta_slow": 1}}, YARN_KEYS),
        (LLAMA, {"truncate": False, "beta_fast": 16, "beta_slow": 2}, {}),
        (LLAMA, {"sliding_window": 512}, {}),
        (LLAMA, {"sliding_window": 0}, {}),
        (LLAMA, {"sliding_window": 8, "layer_types": ["full_attention"] * 4}, {}),
        ("DistilBertModel", {}, {}),
    ],
    ids=str,
)
def test_settings_that_llama_cpp_does_follow(tmp_path, name, config, keys):
    assert said(tmp_path, name, config, keys) == set()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (GPT_OSS, "swiglu_limit", 5.0),
        (GPT_OSS, "swiglu_alpha", 1.0),
        ("T5ForConditionalGeneration", "relative_attention_max_distance", 256),
        (GEMMA3N, "altup_active_idx", 1),
        (GEMMA3N, "num_kv_shared_layers", 10),
        (GEMMA3N, "activation_sparsity_pattern", [0.0] * 25),
    ],
)
def test_a_constant_of_llama_cpp_that_the_checkpoint_sets_otherwise(tmp_path, name, key, value):
    assert said(tmp_path, name, {key: value}) == {("warning", CHANGED, key)}


@pytest.mark.parametrize(
    ("config", "keys", "severity", "subject"),
    [
        ({"rope_parameters": YARN | {"truncate": False}}, YARN_KEYS, "warning", "rope_scaling.truncate"),
        ({"rope_parameters": YARN | {"beta_fast": 16}}, YARN_KEYS, "note", "llama.rope.scaling.yarn_beta_fast"),
        ({"rope_parameters": YARN | {"beta_slow": 2}}, YARN_KEYS, "note", "llama.rope.scaling.yarn_beta_slow"),
        (
            {"sliding_window": 511, "layer_types": ["sliding_attention"] * 4},
            {},
            "note",
            "llama.attention.sliding_window",
        ),
    ],
    ids=str,
)
def test_a_setting_that_llama_cpp_has_no_use_for(tmp_path, config, keys, severity, subject):
    assert said(tmp_path, LLAMA, config, keys) == {(severity, CHANGED, subject)}


@pytest.mark.parametrize(("layers", "right"), [(46, 16), (42, 32)])
def test_only_the_largest_gemma_scales_attention_by_the_width_for_each_head(tmp_path, layers, right):
    for scalar in (16, 32):
        config = {"num_hidden_layers": layers, "head_dim": 32, "query_pre_attn_scalar": scalar}
        subjects = {each.subject for each in findings(tmp_path, "Gemma2ForCausalLM", config)}
        assert ("query_pre_attn_scalar" in subjects) == (scalar != right)


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (
            {},
            {"attention.layer_norm_rms_epsilon": 0.5},
            "it is 0.5, but the checkpoint asks for 1e-06 (rms_norm_eps is 1e-06)",
        ),
        ({"rms_norm_eps": None}, {"attention.layer_norm_rms_epsilon": 0.5}, "(rms_norm_eps is 1e-06 by default)"),
        ({}, {"rope.freq_base": 5.0}, "asks for 10000 (rope_theta is 10000)"),
        ({}, {"rope.scaling.factor": 2.0}, "asks for no such key (rope_type is 'default')"),
        ({}, {"rope.scaling.attn_factor": 2.0}, "it is 2, but the checkpoint asks for no such key"),
    ],
    ids=str,
)
def test_the_message_names_the_setting_behind_a_key(tmp_path, config, keys, message):
    assert any(each.message.endswith(message) for each in findings(tmp_path, LLAMA, config, keys))


@pytest.mark.parametrize(
    ("architecture", "config", "severity", "rule"),
    [
        ("llama", OWN_CODE, "error", CHANGED),
        ("xverse", {}, "error", CHANGED),
        ("xverse", OWN_CODE, "warning", OPEN),
        ("future", {}, "warning", OPEN),
    ],
    ids=["a known converter", "known to both programs", "known only to llama.cpp", "known only to transformers"],
)
def test_a_difference_is_an_error_only_where_the_table_was_held_to_the_converter(
    tmp_path, architecture, config, severity, rule
):
    found = said(tmp_path, LLAMA, config, {"rope.freq_base": 5.0}, architecture)
    assert found == {(severity, rule, f"{architecture}.rope.freq_base")}


@pytest.mark.parametrize(
    ("architecture", "setting", "stored", "is_open"),
    [
        ("future", 2.0, 3.0, True),
        ("future", 2.0, None, False),
        ("future", None, 3.0, False),
        ("qwen2", 2.0, 3.0, False),
    ],
)
def test_a_key_that_llama_cpp_does_not_read_counts_only_if_it_may_learn_to(
    tmp_path, architecture, setting, stored, is_open
):
    found = said(tmp_path, "Qwen2ForCausalLM", {"clip_qkv": setting}, {"attention.clamp_kqv": stored}, architecture)
    assert found == ({("warning", OPEN, f"{architecture}.attention.clamp_kqv")} if is_open else set())


@pytest.mark.parametrize(
    ("name", "config", "keys", "verdict"),
    [
        ("Gemma2ForCausalLM", OWN_CODE | {"attn_logit_softcapping": None}, {"attn_logit_softcapping": 9.0}, "error"),
        (OLMO, OWN_CODE, {"attention.clamp_kqv": 9.0}, "warning"),
        (OLMO, {}, {"attention.clamp_kqv": 9.0}, "error"),
        (OLMO, {"clip_qkv": "large"}, {"attention.clamp_kqv": 9.0}, "warning"),
        (OLMO, {"clip_qkv": [3.0, 9.0]}, {"attention.clamp_kqv": 9.0}, "warning"),
    ],
    ids=str,
)
def test_a_key_without_a_setting_is_an_error_unless_the_setting_may_be_spelt_otherwise(
    tmp_path, name, config, keys, verdict
):
    (found,) = findings(tmp_path, name, config, keys)
    assert (found.severity, found.subject.partition(".")[2]) == (verdict, *keys)


@pytest.mark.parametrize(
    ("name", "config", "key", "value", "is_harmful"),
    [
        ("GraniteForCausalLM", {}, "rope.scaling.finetuned", False, True),
        ("Llama4ForCausalLM", {}, "attention.sliding_window", 0, True),
        ("MiniCPMV4_6ForConditionalGeneration", {}, "nextn_predict_layers", 0, False),
        (OLMO, OWN_CODE, "attention.clamp_kqv", 0.0, False),
    ],
    ids=str,
)
def test_a_default_that_is_written_out_passes_unless_llama_cpp_then_acts_otherwise(
    tmp_path, name, config, key, value, is_harmful
):
    """With these llama.cpp runs Granite without rotary positions, and aborts on Llama 4."""
    found = [(each.severity, each.subject.partition(".")[2]) for each in findings(tmp_path, name, config, {key: value})]
    assert found == ([("error", key)] if is_harmful else [])


def test_a_key_without_a_setting_passes_if_the_tensors_bear_it_out(tmp_path):
    config = {"model_type": "llama", "num_local_experts": None}
    assert "llama.expert_count" not in {each.subject for each in findings(tmp_path, "MixtralForCausalLM", config)}


def test_a_key_that_only_one_version_reads_still_counts(tmp_path):
    found = said(tmp_path, "BertForSequenceClassification", {"classifier_pooling": []}, {"classifier.pooling_type": 1})
    assert found == {("warning", OPEN, "bert.classifier.pooling_type")}
