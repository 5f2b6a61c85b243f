"""Tensors that only one side has, and how closely computed ones must agree, for a GGUF file and its checkpoint."""

import numpy as np
import pytest

from tests.support.conversions import (
    check,
    edit_checkpoint,
    edit_gguf,
    errors,
    is_clean,
    messages,
    read_checkpoint,
    read_gguf,
    unpack,
    write_checkpoint,
)

ONES = np.ones(16, np.float32)


@pytest.fixture
def pair(tmp_path):
    def make(family):
        checkpoint = unpack("gguf", family, tmp_path)
        return checkpoint / "model.gguf", checkpoint

    return make


def weights(model, checkpoint):
    return check(model, checkpoint, only=["weights"])


def test_a_tower_is_not_missed(pair):
    model, checkpoint = pair("llama")
    edit_checkpoint(checkpoint, vision_tower__norm__weight=ONES)
    report = weights(model, checkpoint)
    assert (is_clean(report), report.step("weights").facts.classes["removed"].count) == (True, 1)


@pytest.mark.parametrize(("second", "removed", "wrong"), [(0, 2, 0), (1, 0, 2)])
def test_the_biases_of_experts_may_be_left_out_only_if_all_are_zero(pair, second, removed, wrong):
    model, checkpoint = pair("qwen2moe")
    name = "model.layers.0.mlp.experts.{}.down_proj.bias"
    edit_checkpoint(checkpoint, **{name.format(0): 0 * ONES, name.format(1): second * ONES})
    classes = weights(model, checkpoint).step("weights").facts.classes
    assert (classes["removed"].count, classes["wrong"].count) == (removed, wrong)


@pytest.mark.parametrize(("name", "is_replaced"), [("output.weight", True), ("output_norm.weight", False)])
def test_only_for_a_lost_head_would_llama_cpp_take_the_embedding(pair, name, is_replaced):
    model, checkpoint = pair("llama")
    edit_gguf(model, tensors={name: None})
    assert ("would use token_embd.weight" in messages(weights(model, checkpoint))) == is_replaced


@pytest.mark.parametrize(
    ("architecture", "unplaced", "severities"),
    [("llama", {}, ["error"]), ("llama", {"model__odd": ONES}, ["warning"]), ("future", {}, [])],
    ids=str,
)
def test_an_added_tensor_is_an_error_only_if_it_can_have_no_source(pair, architecture, unplaced, severities):
    model, checkpoint = pair("llama")
    edit_gguf(model, {"general.architecture": architecture}, {"blk.0.ffn_down.bias": ONES})
    edit_checkpoint(checkpoint, **unplaced)
    assert [
        each.severity for each in weights(model, checkpoint).findings if each.rule == "gguf_tensor_added"
    ] == severities


def test_the_warning_says_why_the_conversion_is_a_guess(pair):
    model, checkpoint = pair("qwen2")
    edit_gguf(model, {"general.architecture": "future"})
    assert 'the converter of "future" is not known' in messages(weights(model, checkpoint))
    (checkpoint / "config.json").unlink()
    assert "the checkpoint has no config.json" in messages(weights(model, checkpoint))


@pytest.mark.parametrize("step", ["metadata", "weights"])
def test_a_file_of_a_later_version_is_not_compared(pair, step):
    model, checkpoint = pair("llama")
    model.write_bytes(b"GGUF\x04" + model.read_bytes()[5:])
    result = check(model, checkpoint, only=[step]).step(step)
    assert (result.skipped, "version 4, which is too new" in result.reason) == (True, True)


@pytest.mark.parametrize(("error", "is_verified"), [(4.5e-5, True), (9e-5, False)])
def test_rotary_divisors_may_differ_as_float32_arithmetic_does(pair, error, is_verified):
    model, checkpoint = pair("llama3")
    edit_gguf(model, tensors={"rope_freqs.weight": read_gguf(model)[1]["rope_freqs.weight"] * np.float32(1 + error)})
    assert is_clean(weights(model, checkpoint)) == is_verified


@pytest.mark.parametrize(
    ("dtype", "roundings", "is_verified"), [(np.float16, 3, True), (np.float16, 7, False), (np.float32, 3, False)]
)
def test_the_converter_computes_in_float16_only_if_the_checkpoint_has_it(pair, dtype, roundings, is_verified):
    model, checkpoint = pair("mamba")
    tensors = read_checkpoint(checkpoint)
    write_checkpoint(
        checkpoint, {name: each.astype(dtype) if "A_log" in name else each for name, each in tensors.items()}
    )
    edit_gguf(model, tensors={"blk.0.ssm_a": read_gguf(model)[1]["blk.0.ssm_a"] * np.float32(1 + roundings * 2**-11)})
    assert is_clean(weights(model, checkpoint)) == is_verified


def test_experts_that_may_be_in_a_lost_shard_are_only_unverified(pair):
    model, checkpoint = pair("mixtral")
    edit_gguf(model, {"split.count": 2, "split.no": 0}, {"blk.0.ffn_up_exps.weight": None})
    report = weights(model, checkpoint)
    assert (errors(report), report.incomplete) == (set(), True)
    reasons = {row.detail for row in report.step("weights").facts.tensors if row.verdict == "unverified"}
    assert reasons == {"the other shards of model.gguf cannot be found"}
