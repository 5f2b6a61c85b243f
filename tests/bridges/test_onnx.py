"""ONNX exports against the checkpoints that they came from."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import models
from tests.support.conversions import (
    check,
    edit_checkpoint,
    edit_json,
    errors,
    families,
    messages,
    read_checkpoint,
    unpack,
    verified,
    warnings,
    write_checkpoint,
)
from validator.settings import QuantConfig, RunSettings

LLAMA_LAYER = "model.layers.{}.{}.weight"


def exported(tmp_path, family, exporter="optimum", change=lambda model: model):
    """Give the model, in a folder of its own, and the checkpoint."""
    checkpoint = unpack("onnx", family, tmp_path)
    return models.save(change(onnx.load(checkpoint / f"{exporter}.onnx")), tmp_path / "out" / "model.onnx"), checkpoint


def swap_in_checkpoint(checkpoint, *pairs):
    tensors = read_checkpoint(checkpoint)
    for one, other in pairs:
        tensors[one], tensors[other] = tensors[other], tensors[one]
    write_checkpoint(checkpoint, tensors)


def rules(report):
    return {rule for rule, _ in errors(report)}


@pytest.mark.parametrize("family", families("onnx"))
def test_a_float_export_is_fully_verified(tmp_path, family):
    report = check(*exported(tmp_path, family))
    assert (errors(report), warnings(report), verified(report)) == (set(), set(), 1)
    assert [step.step for step in report.steps if step.incomplete] == ["graph"]


def test_a_float_export_fails_if_its_name_claims_a_quantization(tmp_path):
    assert rules(check(*exported(tmp_path, "bert"), named_quantized=True)) == {"quantization_did_not_run"}


@pytest.mark.parametrize(
    ("family", "exporter", "quantizer"),
    [
        ("bert", "optimum", models.dynamic),
        ("bert", "optimum", models.float16),
        ("gpt2", "optimum", models.dynamic),
        ("gemma", "optimum", models.dynamic),
        ("llama", "optimum", models.nbits),
        ("llama", "dynamo", models.nbits),
        ("llama", "dynamo", models.dynamic),
        ("resnet", "optimum", models.dynamic),
    ],
)
def test_a_quantized_export_is_fully_verified(tmp_path, family, exporter, quantizer):
    report = check(*exported(tmp_path, family, exporter, quantizer), only=["metadata", "weights"])
    assert (errors(report), warnings(report), verified(report)) == (set(), set(), 1)


def test_fused_attention_is_split_into_its_projections(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    path, checkpoint = exported(tmp_path, "bert")
    optimize_model(str(path), "bert", num_heads=4, hidden_size=16, opt_level=0).save_model_to_file(str(path))
    assert "Attention" in {node.op_type for node in onnx.load(path).graph.node}
    report = check(path, checkpoint, only=["metadata", "weights"])
    assert (errors(report), verified(report)) == (set(), 1)
    edit_json(checkpoint / "config.json", num_attention_heads=2)
    assert rules(check(path, checkpoint, only=["metadata"])) == {"hyperparameter_changed"}


def test_another_checkpoint_of_the_same_shape(tmp_path):
    path, checkpoint = exported(tmp_path, "bert", change=models.dynamic)
    noise = np.random.default_rng(0)
    tuned = {
        name: values + np.float32(0.02) * noise.standard_normal(values.shape, np.float32)
        for name, values in read_checkpoint(checkpoint).items()
    }
    write_checkpoint(checkpoint, tuned)
    report = check(path, checkpoint)
    assert rules(report) == {"weight_mismatch", "tensor_changed"}
    assert "another checkpoint" in messages(report)


def test_a_checkpoint_of_another_size(tmp_path):
    path, _ = exported(tmp_path, "llama")
    report = check(path, unpack("onnx", "gemma", tmp_path), only=["weights"])
    assert ("tensor_changed", "model.embed_tokens.weight") in errors(report)


def test_named_layers_that_changed_places(tmp_path):
    path, checkpoint = exported(tmp_path, "llama", change=models.dynamic)
    names = [LLAMA_LAYER.format(number, "mlp.down_proj") for number in (0, 1)]
    swap_in_checkpoint(checkpoint, names)
    assert errors(check(path, checkpoint)) == {("weight_mismatch", name) for name in names}


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        ((0, "mlp.down_proj"), (1, "mlp.down_proj"), "comes after"),
        ((1, "self_attn.k_proj"), (1, "self_attn.v_proj"), "its result is the attention's"),
        ((0, "mlp.gate_proj"), (0, "mlp.up_proj"), "goes through the activation"),
    ],
)
def test_anonymous_weights_that_changed_places(tmp_path, one, other, words):
    path, checkpoint = exported(tmp_path, "llama", "dynamo", models.nbits)
    swap_in_checkpoint(checkpoint, (LLAMA_LAYER.format(*one), LLAMA_LAYER.format(*other)))
    report = check(path, checkpoint, only=["weights"])
    assert rules(report) == {"weight_misplaced"}
    assert words in messages(report)


@pytest.mark.parametrize("exporter", ["optimum", "dynamo"])
@pytest.mark.parametrize("change", [np.transpose, np.flipud, np.negative])
def test_one_wrong_matrix_is_named(tmp_path, exporter, change):
    path, checkpoint = exported(tmp_path, "llama", exporter, models.dynamic)
    edit_checkpoint(checkpoint, model__layers__1__self_attn__o_proj__weight=change)
    report = check(path, checkpoint, only=["weights"])
    assert errors(report) == {("weight_mismatch", LLAMA_LAYER.format(1, "self_attn.o_proj"))}


def test_a_square_conv1d_weight_keeps_its_layout(tmp_path):
    path, checkpoint = exported(tmp_path, "gpt2", change=models.dynamic)
    edit_checkpoint(checkpoint, transformer__h__0__attn__c_proj__weight=np.transpose)
    report = check(path, checkpoint, only=["weights"])
    assert errors(report) == {("weight_mismatch", "transformer.h.0.attn.c_proj.weight")}
    assert "transposed" in messages(report)


@pytest.mark.parametrize("exporter", ["optimum", "dynamo"])
def test_an_untied_head_may_not_be_the_embedding(tmp_path, exporter):
    path, checkpoint = exported(tmp_path, "llama", exporter)
    tensors = read_checkpoint(checkpoint)
    model = onnx.load(path)
    head = next(
        t for t in model.graph.initializer if np.array_equal(numpy_helper.to_array(t), tensors["lm_head.weight"].T)
    )
    models.replace(model, head.name, tensors["model.embed_tokens.weight"].T)
    assert {name for _, name in errors(check(models.save(model, path), checkpoint, only=["weights"]))} == {
        "lm_head.weight"
    }


def test_gemmas_norms_need_their_offset(tmp_path):
    path, checkpoint = exported(tmp_path, "gemma")
    edit_checkpoint(checkpoint, model__norm__weight=lambda weight: weight + 1)
    report = check(path, checkpoint, only=["weights"])
    assert {name for _, name in errors(report)} == {"model.norm.weight"}


def test_a_batch_norm_folded_with_other_statistics(tmp_path):
    path, checkpoint = exported(tmp_path, "resnet")
    edit_checkpoint(checkpoint, resnet__embedder__embedder__normalization__running_mean=lambda mean: mean + 0.05)
    assert {name for _, name in errors(check(path, checkpoint))} == {"resnet.embedder.embedder.normalization.bias"}


def test_a_bias_that_the_export_lacks(tmp_path):
    path, checkpoint = exported(tmp_path, "llama")
    edit_checkpoint(checkpoint, model__layers__0__self_attn__v_proj__bias=np.zeros(16, np.float32))
    assert errors(check(path, checkpoint)) == set()
    edit_checkpoint(checkpoint, model__layers__0__self_attn__v_proj__bias=np.full(16, 0.5, np.float32))
    assert errors(check(path, checkpoint)) == {("tensor_missing", "model.layers.0.self_attn.v_proj.bias")}


def test_a_layer_that_the_export_lacks(tmp_path):
    path, checkpoint = exported(tmp_path, "llama")
    tensors = read_checkpoint(checkpoint)
    third = {name.replace(".1.", ".2."): 2 * values for name, values in tensors.items() if ".1." in name}
    write_checkpoint(checkpoint, {**tensors, **third})
    assert errors(check(path, checkpoint)) == {("tensor_missing", name) for name in third}


@pytest.mark.parametrize(("family", "pattern"), [("llama", "norm"), ("llama", "model.norm"), ("bert", "LayerNorm")])
def test_norms_that_the_export_lacks_throughout(tmp_path, family, pattern):
    def without_norms(model):
        lost = {tensor.name for tensor in model.graph.initializer if pattern in tensor.name}
        for node in model.graph.node:
            if lost.intersection(node.input):
                data = next(name for name in node.input if name not in lost)
                node.CopyFrom(helper.make_node("Identity", [data], node.output[:1], node.name))
        return model

    path, checkpoint = exported(tmp_path, family, change=without_norms)
    expected = {("tensor_missing", name) for name in read_checkpoint(checkpoint) if pattern in name}
    assert errors(check(path, checkpoint, only=["weights"])) == expected


def test_an_unused_head_is_no_loss_and_an_unknown_tensor_is_unverified(tmp_path):
    path, checkpoint = exported(tmp_path, "bert")
    matrix = np.random.default_rng(0).standard_normal((16, 16), np.float32)
    edit_checkpoint(checkpoint, cls__predictions__transform__dense__weight=matrix)
    assert verified(check(path, checkpoint)) == 1
    edit_checkpoint(checkpoint, bert__adapter__weight=matrix)
    report = check(path, checkpoint)
    assert (errors(report), warnings(report), report.incomplete) == (set(), {"weights_unverified"}, True)


@pytest.mark.parametrize("exporter", ["optimum", "dynamo"])
def test_settings_that_the_graph_holds(tmp_path, exporter):
    path, checkpoint = exported(tmp_path, "llama", exporter)
    edit_json(checkpoint / "config.json", rms_norm_eps=1e-3)
    assert rules(check(path, checkpoint, only=["metadata"])) == {"hyperparameter_changed"}


def test_inverse_frequencies_follow_the_rotary_base(tmp_path):
    path, checkpoint = exported(tmp_path, "llama")
    edit_json(checkpoint / "config.json", rope_theta=5e5)
    assert rules(check(path, checkpoint, only=["metadata"])) == {"rotary_table_wrong"}


def with_rotary_tables(path, frequencies):
    angles = np.outer(np.arange(4096, dtype=np.float32), frequencies.astype(np.float32))
    tables = [numpy_helper.from_array(np.cos(angles), "cosines"), numpy_helper.from_array(np.sin(angles), "sines")]
    node = helper.make_node("RotaryEmbedding", ["x", "positions", "cosines", "sines"], ["y"], domain="com.microsoft")
    inputs = [helper.make_tensor_value_info("x", 1, [1, 3, 32]), helper.make_tensor_value_info("positions", 7, [1, 3])]
    graph = helper.make_graph([node], "rotary", inputs, [helper.make_tensor_value_info("y", 1, [1, 3, 32])], tables)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return models.save(helper.make_model(graph, opset_imports=opsets), path)


# transformers 4.57's inverse frequencies for heads of 8 and a base of 10,000.
@pytest.mark.parametrize(
    ("scaling", "frequencies"),
    [
        (None, [1, 0.1, 0.01, 0.001]),
        ({"rope_type": "linear", "factor": 4}, [0.25, 0.025, 0.0025, 0.00025]),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
            [1.0, 0.042751178, 0.00125, 0.00012500001],
        ),
        (
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "attention_factor": 1.0},
            [1.0, 0.1, 0.0062499996, 0.00025000001],
        ),
    ],
)
def test_rotary_tables(tmp_path, scaling, frequencies):
    checkpoint = unpack("onnx", "llama", tmp_path)
    edit_json(checkpoint / "config.json", rope_scaling=scaling)
    right = with_rotary_tables(tmp_path / "right" / "model.onnx", np.array(frequencies))
    assert errors(check(right, checkpoint, only=["metadata"])) == set()
    wrong = with_rotary_tables(tmp_path / "wrong" / "model.onnx", np.array(frequencies) * [1, 1, 1.01, 1])
    found = errors(check(wrong, checkpoint, only=["metadata"]))
    assert found == {("rotary_table_wrong", "cosines"), ("rotary_table_wrong", "sines")}


@pytest.mark.parametrize("odd", [{"rope_theta": 1.0000000000000002}, {"beta_fast": 1e-320}, {"beta_slow": 1e18}])
def test_odd_yarn_settings_give_a_report(tmp_path, odd):
    path, checkpoint = exported(tmp_path, "llama")
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, **odd}
    edit_json(checkpoint / "config.json", rope_scaling=scaling, rope_theta=odd.get("rope_theta", 500))
    assert rules(check(path, checkpoint, only=["metadata"])) <= {"rotary_table_wrong"}


def test_only_a_run_completes_the_check_of_an_export(tmp_path):
    pair = exported(tmp_path, "llama")
    (alone,) = check(*pair, only=["graph"]).steps
    (with_run,) = check(*pair, only=["graph"], run=RunSettings(enabled=True)).steps
    assert (alone.incomplete, alone.findings, with_run.incomplete) == (True, (), False)


def test_configs_beside_the_model(tmp_path):
    path, checkpoint = exported(tmp_path, "llama")
    (path.parent / "config.json").write_bytes((checkpoint / "config.json").read_bytes())
    edit_json(path.parent / "config.json", dtype="float32")
    edit_json(path.parent / "genai_config.json", model={"eos_token_id": 2, "decoder": {"num_key_value_heads": 2}})
    assert errors(check(path, checkpoint)) == set()
    edit_json(path.parent / "config.json", vocab_size=13)
    edit_json(path.parent / "genai_config.json", model={"eos_token_id": 3, "decoder": {"num_key_value_heads": 4}})
    assert errors(check(path, checkpoint)) == {
        ("config_changed", "config.json"),
        ("hyperparameter_changed", "genai_config.json"),
        ("stop_tokens_changed", "genai_config.json"),
    }


def test_excluded_weights_must_stay_float(tmp_path):
    path, checkpoint = exported(tmp_path, "llama", change=models.nbits)
    kept = QuantConfig(exclude=("*embed_tokens", "*norm"))
    assert errors(check(path, checkpoint, only=["md5"], quant_config=kept)) == set()
    for config in (QuantConfig(exclude=("lm_head",)), QuantConfig(nodes_to_exclude=("/lm_head/MatMul",))):
        found = errors(check(path, checkpoint, only=["md5"], quant_config=config))
        assert found == {("excluded_tensor_quantized", "lm_head.weight")}
