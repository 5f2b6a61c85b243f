"""LoRA files, as convert_lora_to_gguf.py writes them, against their PEFT adapters."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests.support.conversions import (
    check,
    edit_gguf,
    edit_json,
    errors,
    messages,
    read_gguf,
    unpack,
    verified,
    warnings,
)

ALPHA = "adapter.lora.alpha"
Q = "blk.0.attn_q.weight"


@pytest.fixture
def pair(tmp_path):
    def make(kind):
        folder = unpack("adapters", kind, tmp_path)
        return folder / "lora-F16.gguf", folder / "adapter"

    return make


def edit_adapter(folder, change):
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(tensors | change(tensors), file)


@pytest.mark.parametrize("kind", ["llama", "ranks"])
def test_the_converters_file_is_verified(pair, kind):
    report = check(*pair(kind))
    assert (errors(report), warnings(report), report.incomplete, verified(report)) == (set(), set(), False, 1)


def test_only_the_rows_of_a_change_are_permuted(pair):
    rows = check(*pair("llama"), only=["weights"]).step("weights").facts.tensors
    assert {row.name for row in rows if row.detail == "permuted"} == {f"{Q}.lora_b", "blk.0.attn_k.weight.lora_b"}


def test_rows_that_were_not_permuted_are_named(pair):
    model, source = pair("llama")
    peft = safetensors.numpy.load_file(source / "adapter_model.safetensors")
    as_trained = peft["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"]
    edit_gguf(model, tensors={f"{Q}.lora_b": as_trained.astype(np.float16)})
    report = check(model, source)
    assert errors(report) == {("weight_mismatch", f"{Q}.lora_b")}
    assert "q and k were not permuted" in messages(report)


def test_the_converter_weakens_an_rslora_adapter_and_the_hint_mends_it(pair):
    model, source = pair("rslora")
    report = check(model, source)
    assert errors(report) == {("adapter_scale_wrong", ALPHA)}
    assert f"Set {ALPHA} to 16 in the file." in [finding.hint for finding in report.findings]
    edit_gguf(model, {ALPHA: 16.0})
    assert check(model, source).ok


@pytest.mark.parametrize("alpha", [None, 16.0, float("nan")])
def test_another_alpha_fails(pair, alpha):
    model, source = pair("llama")
    edit_gguf(model, {ALPHA: alpha})
    assert errors(check(model, source)) == {("adapter_scale_wrong", ALPHA)}


def test_an_alpha_for_one_layer_cannot_be_stored(pair):
    model, source = pair("ranks")
    edit_json(source / "adapter_config.json", alpha_pattern={"v_proj": 32})
    assert errors(check(model, source)) == {("adapter_scale_wrong", ALPHA)}


def test_lost_added_and_cut_matrices_fail(pair):
    model, source = pair("ranks")
    tensors = read_gguf(model)[1]
    down, up = f"{Q}.lora_a", f"{Q}.lora_b"
    edit_gguf(model, tensors={down: tensors[down][:2], up: tensors[up][:, :2]})
    assert errors(check(model, source)) == {("weight_mismatch", down), ("weight_mismatch", up)}
    moved = {name.replace("attn_q", "attn_output"): tensors[name] for name in (down, up)}
    edit_gguf(model, tensors={down: None, up: None, **moved})
    lost = {("tensor_missing", down), ("tensor_missing", up)}
    assert errors(check(model, source)) == lost | {("gguf_tensor_added", name) for name in moved}


def test_a_trained_embedding_is_lost(pair):
    model, source = pair("llama")
    name = "base_model.model.model.embed_tokens.base_layer.weight"
    edit_adapter(source, lambda tensors: {name: tensors[name] + np.float32(0.01)})
    assert errors(check(model, source)) == {("tensor_missing", name)}


def test_another_architecture_fails(pair):
    model, source = pair("ranks")
    edit_gguf(model, {"general.architecture": "qwen3"})
    assert errors(check(model, source)) == {("hyperparameter_changed", "general.architecture")}


def test_without_the_base_only_what_needs_its_config_is_left_open(pair):
    model, source = pair("llama")
    shutil.rmtree(source.parent / "base")
    report = check(model, source)
    assert (errors(report), report.incomplete) == (set(), True)
    name = "blk.0.ffn_down.weight.lora_a"
    edit_gguf(model, tensors={name: -read_gguf(model)[1][name]})
    assert errors(check(model, source)) == {("weight_mismatch", name)}


def test_the_base_alone_is_no_source(pair):
    model, source = pair("llama")
    report = check(model, source.parent / "base")
    assert (errors(report), warnings(report), report.incomplete) == (set(), set(), True)


@pytest.mark.parametrize(
    ("keys", "tensors", "error"),
    [
        ({"adapter.type": None}, {}, ("required_key_missing", "adapter.type")),
        ({}, {f"{Q}.lora_a": None}, ("required_tensor_missing", f"{Q}.lora_a")),
        ({}, {f"{Q}.lora_a": np.ones((32, 4), np.float16)}, ("declared_size_mismatch", f"{Q}.lora_b")),
        ({}, {Q: np.ones((32, 32), np.float16)}, ("key_refused", "adapter.type")),
    ],
)
def test_what_llama_cpp_refuses_needs_no_source(pair, keys, tensors, error):
    model, source = pair("ranks")
    edit_gguf(model, keys, tensors)
    assert errors(check(model, source, only=["integrity"])) == {error}


@pytest.mark.parametrize(("factor", "is_ok"), [(1.0007, True), (1.0015, False)])
def test_an_alpha_that_was_typed_by_hand_may_be_a_little_off(pair, factor, is_ok):
    model, source = pair("llama")
    edit_gguf(model, {ALPHA: read_gguf(model)[0][ALPHA] * factor})
    assert check(model, source, only=["metadata"]).ok == is_ok


def test_doras_magnitudes_are_lost(pair):
    model, source = pair("ranks")
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_magnitude_vector"
    edit_adapter(source, lambda tensors: {name: np.ones(32, np.float32)})
    assert errors(check(model, source, only=["weights"])) == {("tensor_missing", name)}


def test_one_lost_matrix_of_a_change_is_named(pair):
    model, source = pair("ranks")
    edit_gguf(model, tensors={f"{Q}.lora_a": None})
    assert errors(check(model, source, only=["weights"])) == {("tensor_missing", f"{Q}.lora_a")}
