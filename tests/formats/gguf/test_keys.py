"""A GGUF file's keys as llama.cpp reads them: alone, and against a float GGUF."""

import random

import numpy as np
import pytest

from tests.support import gguf_models as g
from validator.loaders.llama_cpp import loaders

EPSILON = "llama.attention.layer_norm_rms_epsilon"
TYPE, FACTOR, TRAINED = (f"llama.rope.scaling.{key}" for key in ("type", "factor", "original_context_length"))
YARN = {TYPE: "yarn", FACTOR: 4.0, TRAINED: 16}
TENSORS = g.whole_weights()


def write(path, keys=(), tensors=TENSORS, **options):
    return g.write(path, tensors, "F16", {**g.WHOLE_KEYS, **dict(keys)}, **options)


def step(name, *paths):
    return g.check_pairs([g.Pair(*paths, settings=g.settings_of())], only=[name]).models[0].step(name)


def said(result):
    return {(found.rule, found.subject, found.severity) for found in result.findings if found.severity != "note"}


def alone(tmp_path, keys=(), tensors=TENSORS, **options):
    return step("integrity", write(tmp_path / "q.gguf", keys, tensors, **options), None)


@pytest.mark.parametrize("kind", ["Model", "text", "mmproj"])
@pytest.mark.parametrize(
    ("key", "value", "rule"),
    [(EPSILON, None, "required_key_missing"), ("tokenizer.ggml.model", "none such", "tokenizer_not_loadable")],
)
def test_a_type_that_llama_cpp_ignores_does_not_excuse_a_whole_model(tmp_path, kind, key, value, rule):
    assert said(alone(tmp_path, {"general.type": kind})) == set()
    assert said(alone(tmp_path, {"general.type": kind, key: value})) == {(rule, key, "error")}


@pytest.mark.parametrize("key", ["llama.block_count", "llama.context_length", "llama.embedding_length", EPSILON])
def test_a_required_key(tmp_path, key):
    assert said(alone(tmp_path, {key: None})) == {("required_key_missing", key, "error")}


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("llama.context_length", 64.0, "of type FLOAT32, but llama.cpp needs UINT32"),
        ("llama.embedding_length", "wide", "of type STRING"),
        (EPSILON, [1e-5], "a list of 1 items, but llama.cpp needs one FLOAT32"),
        ("llama.attention.head_count", [4, 4], "a list of 2 items, but llama.cpp needs 1"),
        ("llama.expert_used_count", 2, "expert_used_count is 2, expert_count is absent"),
        ("llama.rope.dimension_count", 32, "rope.dimension_count != attention.key_length"),
    ],
)
def test_a_key_that_llama_cpp_refuses(tmp_path, key, value, words):
    (finding,) = alone(tmp_path, {key: value}).findings
    assert (finding.rule, finding.severity) == ("key_refused", "error")
    assert words in finding.message


def test_tensors_that_llama_cpp_needs_and_those_it_can_do_without(tmp_path):
    def without(name):
        return said(alone(tmp_path, tensors={key: values for key, values in TENSORS.items() if key != name}))

    assert without(g.OUTPUT) == set()
    assert without(g.NORM) == {("required_tensor_missing", g.NORM, "error")}


def test_tensors_without_a_tokenizer_are_not_for_llama_cpp(tmp_path):
    no_tokenizer = {key: None for key in g.KEYS if key.startswith("tokenizer.")}
    assert "required_tensor_missing" not in {rule for rule, *_ in said(alone(tmp_path, no_tokenizer, g.weights()))}


@pytest.mark.parametrize(
    ("name", "severity"), [("v.blk.0.attn_q.weight", "warning"), ("blk.0.ffn_gate_inp.weight", "error")]
)
def test_a_tensor_for_which_llama_cpp_has_no_place(tmp_path, name, severity):
    tensors = {**TENSORS, name: np.ones((2, 256), np.float32)}
    assert said(alone(tmp_path, tensors=tensors)) == {("tensor_not_loaded", name, severity)}


def test_what_only_one_version_refuses_is_a_warning_that_names_both(tmp_path):
    """The older version wants one number of experts used, and the newer takes one for each layer too."""
    (finding,) = alone(tmp_path, {"llama.expert_used_count": [0]}).findings
    assert (finding.rule, finding.severity) == ("loader_versions_disagree", "warning")
    assert "llama.cpp 0c1e57098 loads the file, and af6528e6d refuses it" in finding.message


def against(tmp_path, source_keys, keys):
    return step("metadata", write(tmp_path / "q.gguf", keys), write(tmp_path / "source.gguf", source_keys))


@pytest.mark.parametrize(
    ("source_keys", "keys"),
    [
        ({}, {"llama.rope.freq_base": 1e4, "llama.attention.causal": True, "llama.attention.key_length": 64}),
        ({"llama.rope.dimension_count": 64, "llama.vocab_size": 32}, {}),
        ({TYPE: "linear", FACTOR: 2.0}, {FACTOR: 2.0}),
        ({"llama.rope.scale_linear": 2.0}, {FACTOR: 2.0}),
        ({}, {TYPE: "none", FACTOR: 2.0, TRAINED: 8}),
        ({}, {"llama.attention.head_count": [4]}),
    ],
    ids=str,
)
def test_keys_that_differ_and_mean_the_same(tmp_path, source_keys, keys):
    result = against(tmp_path, source_keys, keys)
    assert (said(result), result.incomplete) == (set(), False)
    assert result.findings


@pytest.mark.parametrize(
    ("source_keys", "keys", "words"),
    [
        ({"llama.rope.freq_base": 5e5}, {}, "the key is missing, so llama.cpp takes 10000"),
        ({}, {"llama.attention.causal": False}, "the source has no such key"),
        ({}, {FACTOR: 4.0}, "it is 4"),
        (YARN, {**YARN, TRAINED: None}, "llama.cpp takes 64"),
        (YARN, {**YARN, TYPE: None}, "llama.cpp takes 'linear'"),
    ],
    ids=str,
)
def test_keys_that_mean_something_else(tmp_path, source_keys, keys, words):
    (finding,) = against(tmp_path, source_keys, keys).findings
    assert (finding.rule, finding.severity) == ("gguf_metadata_changed", "error")
    assert words in finding.message


def test_a_key_that_llama_cpp_does_not_read_and_one_that_it_does_not_know(tmp_path):
    window = "llama.attention.sliding_window"
    result = against(tmp_path, {window: 8}, {window: 16})
    assert (said(result), result.incomplete) == ({("gguf_metadata_changed", window, "warning")}, False)
    result = against(tmp_path, {}, {"llama.novel": 1})
    assert (said(result), result.incomplete) == ({("setting_not_accounted_for", "llama.novel", "warning")}, True)


def test_no_key_makes_a_check_crash(tmp_path):
    source = write(tmp_path / "source.gguf")
    names = [f"llama.{name}" for name in loaders("llama")[0].keys]
    rng = random.Random(0)
    odd = [None, 0, 2**32 - 1, -1, float("nan"), "x", True, [1, 2], ["x"], [0.5]]
    for _ in range(25):
        path = write(tmp_path / "q.gguf", {name: rng.choice(odd) for name in rng.sample(names, 4)})
        assert all(step(name, path, source).status in ("ok", "fail", "skipped") for name in ("integrity", "metadata"))
