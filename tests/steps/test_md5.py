"""Step 2: what the quant config keeps out of quantization stays as it was."""

import hashlib

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.specimens import anonymous, branching, fixture
from validator.engine import check_pairs
from validator.settings import Pair, QuantConfig, Settings
from validator.system.errors import UsageError


def md5(tmp_path, quantized, source, **config):
    return models.check(tmp_path, quantized, source, only=["md5"], quant_config=QuantConfig(**config)).steps[0]


def reasons(result):
    return {row["name"]: row["reason"] for row in result.facts["mismatches"]}


def test_without_rules_the_step_is_skipped(tmp_path):
    result = md5(tmp_path, models.dynamic(models.mlp()), models.mlp())
    assert (result.status, result.reason, result.incomplete) == ("skipped", "no exclude rules were given", False)


def test_storage_makes_no_difference_but_one_bit_does(tmp_path):
    quantized, bias = models.dynamic(models.mlp()), models.values(models.mlp(), "dense2.bias")
    typed = helper.make_tensor("dense2.bias", TensorProto.FLOAT, bias.shape, bias)
    models.initializer(quantized, "dense2.bias").CopyFrom(typed)
    result = md5(tmp_path, quantized, models.mlp(), exclude=("*.bias",))
    assert (result.findings, result.facts["matched_samples"]) == ((), ["dense1.bias", "dense2.bias", "dense3.bias"])
    flipped = bias.copy()
    flipped.view(np.uint32)[5] ^= 1
    result = md5(tmp_path, models.replace(quantized, "dense2.bias", flipped), models.mlp(), exclude=("*.bias",))
    assert models.rules(result) == {"excluded_tensor_changed"}
    digests = {"source_md5": hashlib.md5(bias).hexdigest(), "output_md5": hashlib.md5(flipped).hexdigest()}
    assert result.facts["mismatches"] == [{"name": "dense2.bias", "reason": "md5_mismatch", **digests}]


def test_a_glob_covers_a_name_less_its_last_part(tmp_path):
    result = md5(tmp_path, models.dynamic(models.mlp()), models.mlp(), exclude=("dense3",))
    assert (result.facts["candidate_count"], reasons(result)) == (2, {"dense3.weight": "missing_in_output"})


def test_a_cast_is_a_change(tmp_path):
    result = md5(tmp_path, models.float16(models.mlp()), models.mlp(), exclude=("dense1.bias",))
    assert reasons(result) == {"dense1.bias": "header_mismatch"}


def test_a_tensor_that_is_gone(tmp_path):
    quantized = models.dynamic(models.mlp())
    quantized.graph.initializer.remove(models.initializer(quantized, "dense1.bias"))
    models.node(quantized, "/dense1/Add").CopyFrom(
        helper.make_node("Identity", ["/dense1/MatMul_out"], ["/dense1/Add_out"])
    )
    assert models.rules(md5(tmp_path, quantized, models.mlp(), exclude=("*.bias",))) == {"excluded_tensor_missing"}


@pytest.mark.parametrize("pattern", ["/conv2/Conv", "*2/Conv", r"^/conv[2]/C.*"])
def test_excluded_nodes(tmp_path, pattern):
    honoured = models.static(models.cnn(), nodes_to_exclude=["/conv2/Conv"])
    result = md5(tmp_path, anonymous(honoured), models.cnn(), nodes_to_exclude=(pattern,))
    assert (result.findings, result.facts["matched_samples"]) == ((), ["conv2.bias", "conv2.weight"])
    result = md5(tmp_path, anonymous(models.static(models.cnn())), models.cnn(), nodes_to_exclude=(pattern,))
    assert models.rules(result) == {"excluded_tensor_quantized"}
    assert all("/conv2/Conv" in finding.message for finding in result.findings)


def test_a_node_that_was_renamed_and_then_quantized(tmp_path):
    quantized = models.dynamic(models.cnn(), nodes_to_exclude=["/fc/Gemm"])
    assert list(reasons(md5(tmp_path, quantized, models.cnn(), nodes_to_exclude=("/fc/Gemm",)))) == ["fc.weight"]
    result = md5(tmp_path, fixture("cnn_quark_exclude_folded"), fixture("cnn"), nodes_to_exclude=("/a/a.0/Conv",))
    assert models.rules(result) == {"excluded_tensor_quantized"}


def test_a_node_that_was_renamed_and_stayed_float(tmp_path):
    quantized = models.dynamic(models.cnn(), nodes_to_exclude=["/fc/Gemm_MatMul"])
    assert md5(tmp_path, quantized, models.cnn(), nodes_to_exclude=("/fc/Gemm",)).ok


def test_an_excluded_node_without_weights(tmp_path):
    options = {"quant_format": "QOperator", "activation_type": "QUInt8"}
    config = {"nodes_to_exclude": ("/pool/GlobalAveragePool",)}
    assert md5(tmp_path, models.static(models.cnn(), **options, **config), models.cnn(), **config).findings == ()
    result = md5(tmp_path, models.static(models.cnn(), **options), models.cnn(), **config)
    assert models.rules(result) == {"excluded_tensor_quantized"}


def test_batch_norm_folded_into_an_excluded_node_is_a_note(tmp_path):
    source = models.cnn(batch_norm=True)
    quantized = models.static(models.preprocessed(source), nodes_to_exclude=["/conv1/Conv"])
    result = md5(tmp_path, quantized, source, nodes_to_exclude=("/conv1/Conv",))
    assert (result.ok, models.rules(result, notes=True)) == (True, {"excluded_tensor_rewritten"})


def test_op_types_to_quantize(tmp_path):
    source, config = models.cnn(batch_norm=True), {"op_types_to_quantize": ("Conv",)}
    for prepared in (source, models.preprocessed(source)):
        assert md5(tmp_path, models.static(prepared, op_types_to_quantize=["Conv"]), source, **config).ok
    assert set(reasons(md5(tmp_path, models.static(models.cnn()), models.cnn(), **config))) == {"fc.weight", "fc.bias"}


def test_tensors_of_subgraphs(tmp_path):
    quantized = models.dynamic(branching(), extra_options={"EnableSubgraph": True})
    assert list(reasons(md5(tmp_path, quantized, branching(), exclude=("fresh",)))) == ["fresh.weight"]
    assert md5(tmp_path, models.dynamic(branching()), branching(), exclude=("fresh",)).ok


def test_rules_that_match_nothing(tmp_path):
    pair = models.dynamic(models.mlp()), models.mlp()
    assert models.rules(md5(tmp_path, *pair, exclude=("lm_head",))) == {"exclude_rules_match_nothing"}
    assert models.rules(md5(tmp_path, *pair, exclude=("lm_head", "*.bias"))) == {"exclude_rule_unused"}


def test_sampling_is_seeded_and_said(tmp_path):
    def sample(**config):
        pair = models.nbits(models.transformer()), models.transformer()
        return md5(tmp_path, *pair, exclude=("*.bias",), max_samples=3, **config)

    result = sample()
    assert (result.facts["candidate_count"], result.facts["checked_count"], result.facts["sampled"]) == (8, 3, True)
    assert models.rules(result, notes=True) == {"excluded_tensors_sampled"}
    assert sample().facts == result.facts == sample(random_seed=result.facts["random_seed"]).facts
    assert len({tuple(sample(random_seed=seed).facts["matched_samples"]) for seed in range(4)}) > 1


def test_missing_external_data(tmp_path):
    source = models.save(models.transformer(), tmp_path / "f" / "model.onnx")
    path = models.save(models.nbits(models.transformer()), tmp_path / "q" / "model.onnx", external=True)
    path.with_name("model.onnx.data").unlink()
    settings = Settings(QuantConfig(exclude=("embed", "norm1")), workspace=tmp_path)
    result = check_pairs([Pair(path, source, settings)], only=["md5"]).models[0].steps[0]
    assert (reasons(result), models.rules(result)) == ({"embed.weight": "read_error"}, {"excluded_tensor_unreadable"})
    assert result.facts["external_data_missing"] == ["model.onnx.data"]


@pytest.mark.parametrize("pattern", ["^(", "^(a|aa)+$", "^((a{999}){999}){999}"])
def test_a_regular_expression_cannot_hang_the_run(tmp_path, monkeypatch, pattern):
    monkeypatch.setattr("validator.system.patterns.REGEX_SECONDS", 0.05)
    source = models.mlp()
    source.graph.node[0].name = "a" * 200 + "!"
    with pytest.raises(UsageError, match="nodes_to_exclude"):
        md5(tmp_path, models.dynamic(models.mlp()), source, nodes_to_exclude=(pattern,))


def test_strings_are_compared_and_what_is_gone_is_not_called_matched(tmp_path):
    source, quantized = models.mlp(), models.dynamic(models.mlp())
    for model, labels in ((source, [b"cat", b"dog"]), (quantized, [b"dog", b"cat"])):
        model.graph.initializer.append(helper.make_tensor("labels", TensorProto.STRING, [2], labels))
    source.graph.initializer.append(helper.make_tensor("unused", TensorProto.FLOAT, [1], [3]))
    result = md5(tmp_path, quantized, source, exclude=("labels", "unused"))
    assert (reasons(result), result.facts["matched_samples"]) == ({"labels": "md5_mismatch"}, [])
