"""A GGUF file's keys and head against the checkpoint's effective settings."""

import json
import random

import numpy as np
import pytest

from tests.support.conversions import check, edit_checkpoint, edit_gguf, edit_json, errors, messages, unpack, warnings
from tests.support.recorded_keys import settings
from validator.bridges.gguf.heads import expected_pooling, lost_layers
from validator.steps.side_files.folder import SideFiles

CHANGED = "hyperparameter_changed"
TYPE, FACTOR, TRAINED = (f"llama.rope.scaling.{key}" for key in ("type", "factor", "original_context_length"))
YARN_KEYS = {TYPE: "yarn", FACTOR: 4.0, TRAINED: 8}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}}


def checked(tmp_path, family, keys=None, config=None, tensors=None):
    checkpoint = unpack("gguf", family, tmp_path)
    edit_gguf(checkpoint / "model.gguf", keys=keys, tensors=tensors)
    edit_json(checkpoint / "config.json", **(config or {}))
    return again(checkpoint)


def again(checkpoint):
    return check(checkpoint / "model.gguf", checkpoint, only=["metadata"])


@pytest.mark.parametrize(
    ("family", "keys", "config"),
    [
        ("llama", YARN_KEYS, YARN),
        ("llama", {FACTOR: 2.0}, {"rope_scaling": {"type": "linear", "factor": 2}}),
        ("llama", {"llama.rope.freq_base": None}, {"rope_theta": None}),
        ("llama", dict.fromkeys(("llama.attention.key_length", "llama.rope.dimension_count", "llama.vocab_size")), {}),
        ("llama", {"llama.attention.causal": True, "llama.attention.sliding_window": 2}, {}),
        ("gemma2", {"gemma2.final_logit_softcapping": None}, {"final_logit_softcapping": 30.0}),
        ("bert", {"bert.attention.causal": None}, {}),
        ("llama", {}, {"hidden_act": "swish"}),
        ("gemma", {}, {"hidden_act": "gelu"}),
        ("gemma2", {}, {"hidden_act": "silu", "sliding_window_size": 4096, "cache_implementation": "hybrid"}),
        ("qwen2", {}, {"sliding_window": 8, "use_sliding_window": False, "use_mrope": False, "unsloth_fixed": True}),
        ("qwen3moe", {"qwen3moe.feed_forward_length": None}, {}),
        ("granite", {"granite.residual_scale": None}, {"residual_multiplier": 1.0}),
    ],
    ids=str,
)
def test_keys_that_give_what_the_checkpoint_asks_for(tmp_path, family, keys, config):
    report = checked(tmp_path, family, keys, config)
    assert (errors(report), warnings(report), report.incomplete) == (set(), set(), False)


@pytest.mark.parametrize(
    ("family", "key", "keys", "config", "words"),
    [
        ("llama", FACTOR, {FACTOR: 4.0}, {}, "it is 4, but the checkpoint asks for no such key"),
        ("llama", "llama.attention.causal", {"llama.attention.causal": False}, {}, "asks for true"),
        ("llama", TRAINED, {**YARN_KEYS, TRAINED: None}, YARN, "asks for 8 (original_max_position_embeddings is 8)"),
        ("llama", FACTOR, {**YARN_KEYS, FACTOR: None}, YARN, "the key is missing"),
        ("llama", "llama.feed_forward_length", {"llama.feed_forward_length": None}, {}, "llama.cpp takes 0"),
        ("llama", "llama.pooling_type", {"llama.pooling_type": 1}, {}, "no such key"),
        ("llama", "llama.rope.freq_base", {}, {"rope_theta": None}, "asks for 10000"),
        ("gemma2", "gemma2.attn_logit_softcapping", {}, {"attn_logit_softcapping": 7.0}, "asks for 7"),
    ],
    ids=str,
)
def test_a_key_counts_by_the_value_that_llama_cpp_takes(tmp_path, family, key, keys, config, words):
    report = checked(tmp_path, family, keys, config)
    assert errors(report) == {(CHANGED, key)}
    assert words in messages(report)


def test_a_setting_that_no_key_can_carry_is_noted(tmp_path):
    report = checked(tmp_path, "mistral", config={"sliding_window": 4})
    (note,) = (found for found in report.findings if found.rule == CHANGED)
    assert (note.subject, note.severity) == ("llama.attention.sliding_window", "note")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "hidden_act", "gelu"),
        ("bert", "hidden_act", "relu"),
        ("gemma3", "hidden_activation", "silu"),
        ("gemma2", "query_pre_attn_scalar", 16),
        ("gemma3", "query_pre_attn_scalar", None),
        ("qwen3moe", "norm_topk_prob", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
    ],
)
def test_a_setting_that_llama_cpp_fixes_otherwise(tmp_path, family, key, value):
    assert errors(checked(tmp_path, family, config={key: value})) == {(CHANGED, key)}


def test_a_model_with_its_own_code_may_not_read_its_activation(tmp_path):
    report = checked(tmp_path, "llama", config={"model_type": "own", "hidden_act": "relu"})
    assert (errors(report), report.incomplete) == (set(), True)
    assert "hidden_act is 'relu'" in messages(report)


def test_distilberts_classifier_has_an_activation_that_llama_cpp_lacks(tmp_path):
    head = {"cls.weight": np.ones((16, 16), np.float32)}
    report = checked(tmp_path, "bert", config={"model_type": "distilbert"}, tensors=head)
    assert (CHANGED, "cls.weight") in errors(report)


def test_a_key_that_nobody_knows_is_not_accounted_for(tmp_path):
    report = checked(tmp_path, "llama", {"llama.novel": 3})
    assert (errors(report), warnings(report), report.incomplete) == (set(), {"setting_not_accounted_for"}, True)


def test_a_model_with_its_own_code_may_spell_a_setting_in_any_way(tmp_path):
    report = checked(tmp_path, "granite", config={"model_type": "own", "embedding_multiplier": None, "own_scale": 12})
    assert (errors(report), report.incomplete) == (set(), True)
    assert "not known which setting" in messages(report)


def test_no_config_makes_the_comparison_crash(tmp_path):
    checkpoint = unpack("gguf", "granitemoe", tmp_path)
    config = json.loads((checkpoint / "config.json").read_text())
    rng = random.Random(0)
    odd = [0, -1, 10**400, 1e308, "x", "x" * 9, [], [1, None], {}, {"a": []}, True]
    for _ in range(40):
        changes = {key: rng.choice(odd) for key in rng.sample([*config, "layer_types", "id2label", "text_config"], 3)}
        (checkpoint / "config.json").write_text(json.dumps({**config, **changes}))
        assert again(checkpoint).step("metadata").status in ("ok", "fail", "skipped")


def with_modules(checkpoint, *kinds, **pooling):
    modules = [
        {"path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"} for at, kind in enumerate(kinds, 1)
    ]
    (checkpoint / "modules.json").write_text(json.dumps(modules))
    (checkpoint / "1_Pooling").mkdir(exist_ok=True)
    (checkpoint / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    ("pooling", "right"),
    [({"pooling_mode_mean_tokens": True}, 1), ({"pooling_mode": "cls"}, 2), ({"pooling_mode": ["lasttoken"]}, 3)],
)
def test_pooling_is_that_of_sentence_transformers(tmp_path, pooling, right):
    checkpoint = unpack("gguf", "bert", tmp_path)
    with_modules(checkpoint, "Pooling", **pooling)
    for stored in (None, 1, 2, 3):
        edit_gguf(checkpoint / "model.gguf", keys={"bert.pooling_type": stored})
        assert errors(again(checkpoint)) == (set() if stored == right else {(CHANGED, "bert.pooling_type")})


def test_a_lost_dense_module_and_a_pooling_that_llama_cpp_lacks(tmp_path):
    checkpoint = unpack("gguf", "bert", tmp_path)
    edit_gguf(checkpoint / "model.gguf", keys={"bert.pooling_type": 1})
    with_modules(checkpoint, "Pooling", "Dense", pooling_mode="mean")
    assert warnings(again(checkpoint)) == {"classifier_incomplete"}
    with_modules(checkpoint, "Pooling", pooling_mode="max")
    assert errors(again(checkpoint)) == {(CHANGED, "bert.pooling_type")}


def test_a_classifier_needs_its_pooler(tmp_path):
    checkpoint = unpack("gguf", "bert", tmp_path)
    head, pooler = np.ones((2, 16), np.float32), np.ones((16, 16), np.float32)
    edit_checkpoint(checkpoint, bert__pooler__dense__weight=pooler, bert__pooler__dense__bias=pooler[0])
    assert errors(again(checkpoint)) == set()  # an embedder does not read it
    edit_checkpoint(checkpoint, classifier__weight=head)
    edit_gguf(checkpoint / "model.gguf", tensors={"cls.output.weight": head})
    assert errors(again(checkpoint)) == {("classifier_incomplete", "cls.weight")}
    edit_gguf(checkpoint / "model.gguf", tensors={"cls.weight": pooler}, keys={"bert.pooling_type": 4})
    assert errors(again(checkpoint)) == {("classifier_incomplete", "cls.bias")}
    edit_gguf(checkpoint / "model.gguf", tensors={"cls.bias": pooler[0]})
    assert (errors(again(checkpoint)), warnings(again(checkpoint))) == (set(), set())


def test_a_pooler_is_needed_only_by_a_classifier_that_reads_it(tmp_path):
    files = SideFiles(tmp_path, tmp_path)
    pooler = ["bert.pooler.dense.weight", "bert.encoder.layer.0.output.dense.bias"]
    assert not list(lost_layers(["cls.output.weight"], [*pooler, "classifier.out_proj.weight"], files))
    assert not list(lost_layers([], [*pooler, "classifier.weight"], files))
    assert not list(lost_layers(["cls.output.weight", "cls.weight"], [*pooler, "classifier.weight"], files))


def test_a_dense_module_is_not_lost_if_the_file_or_neither_has_one(tmp_path):
    with_modules(tmp_path, "Pooling", "Normalize")
    assert not list(lost_layers(["token_embd.weight"], [], SideFiles(tmp_path, tmp_path)))
    with_modules(tmp_path, "Pooling", "Dense")
    assert not list(lost_layers(["token_embd.weight", "dense_2.weight"], [], SideFiles(tmp_path, tmp_path)))


@pytest.mark.parametrize(
    ("keys", "stored", "right"),
    [
        ({"attention.causal": False}, ["cls.weight"], (4, None)),
        ({"attention.causal": True}, ["cls.output.weight"], (4,)),
        ({"attention.causal": False}, [], (None,)),
    ],
    ids=["an encoder's head", "a decoder's head", "no head"],
)
def test_a_model_with_a_head_ranks(tmp_path, keys, stored, right):
    assert expected_pooling(SideFiles(tmp_path, tmp_path), settings("qwen3", {}, keys, stored)).values == right


def test_an_encoders_pooling_is_open_without_the_files_of_sentence_transformers(tmp_path):
    report = checked(tmp_path, "bert", {"bert.pooling_type": 1})
    assert (errors(report), warnings(report)) == (set(), {"setting_not_accounted_for"})


def test_another_architecture_than_the_usual_one_is_a_warning(tmp_path):
    report = checked(tmp_path, "llama", config={"model_type": "qwen2"})
    assert [(each.subject, each.severity) for each in report.findings] == [("general.architecture", "warning")]


def test_keys_are_not_compared_in_a_file_that_names_no_architecture(tmp_path):
    checkpoint = unpack("gguf", "llama", tmp_path)
    model = checkpoint / "model.gguf"
    model.write_bytes(model.read_bytes().replace(b"general.architecture", b"general.architectura"))
    assert errors(again(checkpoint)) == set()
