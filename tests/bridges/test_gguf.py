"""The tensors and hyperparameters of GGUF files against the checkpoints that llama.cpp's converter made them from."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.conversions import (
    check,
    edit_checkpoint,
    edit_gguf,
    edit_json,
    errors,
    families,
    messages,
    read_checkpoint,
    read_gguf,
    unpack,
    verified,
    warnings,
)
from validator.bridges.float_conversions import judge_float_conversion
from validator.report import StepName, StepResult
from validator.rules.fuzzy import QUANTIZATION_DID_NOT_RUN
from validator.rules.weights import WEIGHT_MISMATCH
from validator.settings import QuantConfig

KNOWN = families("gguf")


def converted(tmp_path, family):
    checkpoint = unpack("gguf", family, tmp_path)
    return checkpoint / "model.gguf", checkpoint


def subjects(report):
    return {subject for _, subject in errors(report)}


@pytest.mark.parametrize("family", KNOWN)
def test_the_converters_output_is_fully_verified(tmp_path, family):
    report = check(*converted(tmp_path, family))
    assert (errors(report), warnings(report), verified(report), report.incomplete) == (set(), set(), 1, False)


@pytest.mark.parametrize("family", KNOWN)
def test_a_changed_value_is_found_in_any_tensor(tmp_path, family):
    model, checkpoint = converted(tmp_path, family)
    tensors = read_gguf(model)[1]
    for values in tensors.values():
        values.flat[-1] += 0.25
    edit_gguf(model, tensors=tensors)
    assert subjects(check(model, checkpoint, only=["weights"])) == set(tensors)


def test_a_float_conversion_fails_if_its_name_claims_a_quantization(tmp_path):
    report = check(*converted(tmp_path, "llama"), named_quantized=True)
    assert {rule for rule, _ in errors(report)} == {"quantization_did_not_run"}


@pytest.mark.parametrize(
    ("family", "name", "source", "cause"),
    [
        ("llama", "blk.1.attn_k.weight", "model.layers.1.self_attn.k_proj.weight", "q and k were not permuted"),
        ("llama", "blk.0.attn_q.bias", "model.layers.0.self_attn.q_proj.bias", "q and k were not permuted"),
        ("gemma3", "blk.0.attn_q_norm.weight", "model.layers.0.self_attn.q_norm.weight", "norms lack the + 1"),
        ("gpt2", "blk.0.attn_output.weight", "transformer.h.0.attn.c_proj.weight", "were not transposed"),
        ("gptneox", "blk.0.attn_qkv.weight", "gpt_neox.layers.0.attention.query_key_value.weight", "not regrouped"),
        ("falcon", "blk.0.attn_qkv.weight", "transformer.h.0.self_attention.query_key_value.weight", "not regrouped"),
        ("mamba", "blk.0.ssm_a", "backbone.layers.0.mixer.A_log", "A_log was not turned"),
    ],
)
def test_a_transform_that_was_left_out_is_named(tmp_path, family, name, source, cause):
    model, checkpoint = converted(tmp_path, family)
    stored_type = read_gguf(model)[1][name].dtype
    edit_gguf(model, tensors={name: read_checkpoint(checkpoint)[source].astype(stored_type)})
    report = check(model, checkpoint)
    assert subjects(report) == {name}
    assert cause in messages(report)


def test_a_transform_that_this_architecture_does_not_take(tmp_path):
    model, checkpoint = converted(tmp_path, "qwen2")
    queries = read_gguf(model)[1]["blk.0.attn_q.weight"]
    edit_gguf(model, tensors={"blk.0.attn_q.weight": queries.reshape(4, 2, 2, 16).swapaxes(1, 2).reshape(16, 16)})
    report = check(model, checkpoint)
    assert subjects(report) == {"blk.0.attn_q.weight"}
    assert "permuted as for another architecture" in messages(report)


def test_experts_in_another_order(tmp_path):
    model, checkpoint = converted(tmp_path, "mixtral")
    name = "blk.1.ffn_up_exps.weight"
    edit_gguf(model, tensors={name: read_gguf(model)[1][name][::-1]})
    report = check(model, checkpoint)
    assert subjects(report) == {name}
    assert "experts are not in the checkpoint's order" in messages(report)


def test_tensors_that_were_fused_on_request(tmp_path):
    model, checkpoint = converted(tmp_path, "mixtral")
    tensors = read_gguf(model)[1]
    changes = {}
    for fused, parts, axis in (
        ("attn_qkv", "attn_q attn_k attn_v", 0),
        ("ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps", 1),
    ):
        names = [f"blk.0.{part}.weight" for part in parts.split()]
        changes |= {**dict.fromkeys(names), f"blk.0.{fused}.weight": np.concatenate([tensors[n] for n in names], axis)}
    edit_gguf(model, tensors=changes)
    report = check(model, checkpoint, only=["weights"])
    assert (errors(report), warnings(report), verified(report)) == (set(), set(), 1)


@pytest.mark.parametrize("name", ["output.weight", "blk.1.attn_v.bias", "blk.0.ffn_norm.weight"])
def test_a_lost_tensor(tmp_path, name):
    model, checkpoint = converted(tmp_path, "llama")
    edit_gguf(model, tensors={name: None})
    assert errors(check(model, checkpoint, only=["weights"])) == {("tensor_missing", name)}


def test_a_tied_head_may_be_stored_once_or_twice(tmp_path):
    model, checkpoint = converted(tmp_path, "qwen3")
    embedding = read_gguf(model)[1]["token_embd.weight"]
    edit_gguf(model, tensors={"output.weight": embedding})
    assert (errors(check(model, checkpoint)), verified(check(model, checkpoint))) == (set(), 1)
    edit_gguf(model, tensors={"output.weight": embedding[::-1]})
    assert subjects(check(model, checkpoint)) == {"output.weight"}


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_head_that_the_file_lacks_must_be_the_embedding(tmp_path, family):
    """transformers 5 applies a stored head that is not the embedding, even where the config ties them."""
    model, checkpoint = converted(tmp_path, family)
    embedding = read_checkpoint(checkpoint)["model.embed_tokens.weight"]

    def verdict():
        report = check(model, checkpoint, only=["weights"])
        return errors(report), report.incomplete

    edit_checkpoint(checkpoint, lm_head__weight=embedding)
    assert verdict() == (set(), False)
    edit_checkpoint(checkpoint, lm_head__weight=-embedding)
    assert verdict() == (set(), True)
    edit_json(checkpoint / "config.json", tie_word_embeddings=False)
    assert verdict()[0] == {("tensor_missing", "output.weight")}


def test_llama3_rope_scaling_is_a_tensor(tmp_path):
    model, checkpoint = converted(tmp_path, "llama3")
    edit_gguf(model, tensors={"rope_freqs.weight": read_gguf(model)[1]["rope_freqs.weight"] * np.float32(1.01)})
    assert subjects(check(model, checkpoint)) == {"rope_freqs.weight"}
    edit_gguf(model, tensors={"rope_freqs.weight": None})
    assert errors(check(model, checkpoint)) == {("rotary_table_wrong", "rope_freqs.weight")}


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "llama.rope.freq_base", 1e4),
        ("llama", "llama.rope.freq_base", None),
        ("llama", "llama.context_length", 40),
        ("llama", "llama.attention.layer_norm_rms_epsilon", 1e-5),
        ("llama", "llama.rope.scaling.factor", 2.0),
        ("qwen2", "qwen2.rope.scaling.type", "none"),
        ("qwen2", "qwen2.rope.scaling.factor", 4.0),
        ("mixtral", "llama.expert_used_count", 1),
        ("gemma2", "gemma2.final_logit_softcapping", 50.0),
        ("granite", "granite.embedding_scale", None),
        ("gpt2", "gpt2.attention.head_count", 2),
        ("gptneox", "gptneox.rope.dimension_count", 4),
        ("gptneox", "gptneox.use_parallel_residual", False),
        ("xlm-roberta", "bert.context_length", 20),
    ],
)
def test_a_hyperparameter_that_differs(tmp_path, family, key, value):
    model, checkpoint = converted(tmp_path, family)
    edit_gguf(model, keys={key: value})
    assert errors(check(model, checkpoint, only=["metadata"])) == {("hyperparameter_changed", key)}


def test_a_rotary_base_that_the_converter_never_writes_is_a_warning(tmp_path):
    model, checkpoint = converted(tmp_path, "gemma2")
    edit_json(checkpoint / "config.json", rope_theta=5e4)
    report = check(model, checkpoint)
    assert (errors(report), warnings(report)) == (set(), {"hyperparameter_changed"})


def test_an_incomplete_checkpoint_verifies_nothing(tmp_path):
    model, checkpoint = converted(tmp_path, "llama")
    weights = checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    report = check(model, checkpoint, only=["weights"])
    assert (report.step("weights").status, report.incomplete) == ("skipped", True)


def test_excluded_tensors_go_by_either_name(tmp_path):
    model, checkpoint = converted(tmp_path, "llama")
    for glob in ("lm_head", "output.weight"):
        report = check(model, checkpoint, only=["md5"], quant_config=QuantConfig(exclude=(glob,)))
        assert (report.ok, report.step("md5").facts["candidate_count"]) == (True, 1)
    report = check(model, checkpoint, only=["md5"], quant_config=QuantConfig(exclude=("head",)))
    assert errors(report) == {("exclude_rules_match_nothing", "quant config")}


def test_a_tensor_without_a_source_may_be_excluded_too(tmp_path):
    model, checkpoint = converted(tmp_path, "llama3")
    report = check(model, checkpoint, only=["md5"], quant_config=QuantConfig(exclude=("rope_freqs",)))
    assert (report.ok, report.step("md5").facts["candidate_count"]) == (True, 1)


@pytest.mark.parametrize(
    ("config", "reason"),
    [(QuantConfig(), "no exclude rules"), (QuantConfig(nodes_to_exclude=("head",)), "no `exclude` globs")],
)
def test_only_globs_can_exclude_a_gguf_tensor(tmp_path, config, reason):
    assert reason in check(*converted(tmp_path, "llama"), only=["md5"], quant_config=config).step("md5").reason


def test_a_float_model_is_a_fair_conversion_and_keeps_its_other_findings():
    findings = (QUANTIZATION_DID_NOT_RUN.at("model", "all floats"), WEIGHT_MISMATCH.at("model", "another"))
    job = SimpleNamespace(quantized=SimpleNamespace(is_quantized=False), pair=SimpleNamespace(named_quantized=False))
    assert judge_float_conversion(StepResult(StepName.FUZZY, findings), job).findings == findings[1:]
