"""The tensors of a checkpoint that its export lacks, and the constants of an export that its checkpoint lacks."""

import numpy as np
import pytest

from tests.bridges.exports import export, outcome, weights_step
from tests.support.chains import chain, normal

A, B = normal(16, 16), normal(16, 16, seed=1)
TABLE, GAIN, BIAS = normal(24, 16, seed=2), 1 + normal(16, seed=3), normal(16, seed=4)


def holding(tensors):
    """An export that applies each tensor under its own name."""
    ops = {name: "Add" if name.endswith("bias") else "Mul" for name, values in tensors.items() if values.ndim == 1}
    ops |= {name: "Gather" for name in tensors if "embed" in name}
    steps = []
    for name, values in tensors.items():
        steps += [(ops.get(name, "Gemm"), {name: values}, {} if name in ops else {"transB": 1}), ("Tanh", {}, {})]
    return chain(steps)


TEXT = {"embed_tokens.weight": TABLE, "layers.0.fc.weight": A}
FUSION = "fusion_stage.layers.{}.residual_layer{}.weight"
TOWER = {"vision_tower.layers.0.fc.weight": A, "vision_tower.layers.1.other.weight": B}


@pytest.mark.parametrize(
    ("model_type", "held", "name", "values", "expected"),
    [
        ("bert", TEXT, "lm_head.layer_norm.weight", GAIN, "verified"),
        ("bert", TEXT | {"lm_head.dense.weight": B}, "lm_head.layer_norm.weight", GAIN, "lost"),
        ("bert", TEXT | {"vocab_transform.weight": B}, "vocab_layer_norm.weight", GAIN, "lost"),
        ("bert", TEXT | {"cls.predictions.dense.weight": B}, "cls.predictions.bias", BIAS, "unverified"),
        ("bert", TEXT | {"cls.predictions.dense.weight": B}, "cls.seq_relationship.bias", BIAS, "verified"),
        ("llama", TEXT, "lm_head.weight", -TABLE, "verified"),
        ("llama", TEXT, "norm.weight", GAIN, "lost"),
        ("llama", TEXT, "visual.norm.weight", GAIN, "verified"),
        ("llama", TEXT, "audio_norm.weight", GAIN, "unverified"),
        ("llama", TEXT, "layers.0.scale", GAIN, "unverified"),
        ("llama", TEXT, "layers.0.norm.weight", B, "unverified"),
        ("llama", TEXT, "layers.0.fc.scale", GAIN, "unverified"),
        ("llama", TEXT, "layers.0.other.bias", BIAS, "unverified"),
        ("unheard_of", TEXT, "norm.weight", GAIN, "unverified"),
        ("gemma", TEXT, "norm.weight", np.zeros(16), "verified"),
        ("gemma", TEXT, "norm.weight", np.ones(16), "lost"),
        ("unheard_of", TEXT, "layers.0.norm.weight", np.ones(16), "verified"),
        ("llama", TEXT, "layers.0.up.weight", np.ones((16, 16)), "unverified"),
        ("llava", TOWER, "vision_tower.layers.2.fc.weight", -A, "unverified"),
        ("llava", TOWER, "vision_tower.layers.1.fc.weight", -A, "lost"),
        ("dpt", {FUSION.format(1, 1): A}, FUSION.format(0, 1), B, "verified"),
        ("dpt", {FUSION.format(1, 2): A}, FUSION.format(0, 2), B, "lost"),
        ("bart", {"layers.0.encoder_attn.k_proj.weight": A}, "layers.1.encoder_attn.k_proj.weight", B, "lost"),
    ],
)
def test_what_the_rest_of_the_export_says_of_a_tensor_that_it_lacks(tmp_path, model_type, held, name, values, expected):
    report = weights_step(tmp_path, holding(held), held | {name: values}, model_type=model_type)
    assert outcome(report) == (f"tensor_missing {name}" if expected == "lost" else expected)


def test_an_equal_table_does_not_bring_the_other_tower_into_the_file(tmp_path):
    held = {"embed_tokens.weight": TABLE, "encoder.layers.0.fc.weight": A}
    tensors = {f"{tower}.embed_tokens.weight": TABLE for tower in ("decoder", "encoder")}
    tensors |= {"encoder.layers.0.fc.weight": A, "decoder.layers.0.fc.weight": B, "decoder.layer_norm.weight": GAIN}
    report = weights_step(tmp_path, holding(held), tensors, model_type="pegasus")
    assert outcome(report) == "verified"
    assert [finding.message for finding in report.findings] == ["the model holds nothing of decoder"]


@pytest.mark.parametrize(
    ("is_tied", "head", "expected"),
    [(True, TABLE, "verified"), (True, -TABLE, "unverified"), (False, -TABLE, "tensor_changed lm_head.weight")],
)
def test_a_head_that_holds_the_embedding(tmp_path, is_tied, head, expected):
    body = 'g = Gather("wte.weight", x) h = MatMul(g, a) y = MatMul(h, w)'
    model = export(body, {"wte.weight": TABLE, "a": A.T, "w": TABLE.T})
    tensors = {"wte.weight": TABLE, "fc.weight": A, "lm_head.weight": head, "score.weight": normal(2, 16)}
    assert outcome(weights_step(tmp_path, model, tensors, model_type="llama", tie_word_embeddings=is_tied)) == expected


@pytest.mark.parametrize(
    ("step", "spare", "expected"),
    [
        ("Mul(a, c)", normal(16, seed=9), "unverified"),
        ("Mul(a, c)", normal(2, 8, seed=9), "tensor_missing layers.1.norm.weight"),
        ("Mul(a, c)", normal(2, 4, 2, seed=9), "unverified"),
        ("MatMul(a, c)", normal(16, 4, seed=9), "unverified"),
        ("com.microsoft.QMoE(a, c)", np.ones((16, 4), np.uint8), "unverified"),
        ("Mul(a, c)", 2.0, "tensor_missing layers.1.norm.weight"),
    ],
)
def test_a_lost_tensor_may_have_gone_into_a_constant_that_matches_nothing(tmp_path, step, spare, expected):
    held = {"layers.0.norm.weight": GAIN}
    model = export(f'a = Mul(x, "layers.0.norm.weight") y = {step}', held | {"c": spare})
    assert outcome(weights_step(tmp_path, model, held | {"layers.1.norm.weight": GAIN[::-1]})) == expected


def test_a_lost_tensor_may_lie_in_a_function(tmp_path):
    held = {"layers.0.norm.weight": GAIN}
    function = '<domain: "local", opset_import: ["": 21]> F (a) => (b) { b = Tanh(a) }'
    model = export('a = Mul(x, "layers.0.norm.weight") y = local.F(a)', held, functions=function)
    assert outcome(weights_step(tmp_path, model, held | {"layers.1.norm.weight": GAIN[::-1]})) == "unverified"


def test_a_constant_with_a_tensors_name_and_size_may_be_laid_out_otherwise(tmp_path):
    model = export('a = MatMul(x, w) y = Add(a, "table")', {"w": A.T, "table": B.reshape(4, 4, 16)})
    assert outcome(weights_step(tmp_path, model, {"fc.weight": A, "table": B})) == "unverified"


SPARSE = np.eye(16)[0]
ROUNDED = "q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) h = MatMul(d, w) y = Add(h, c)"


@pytest.mark.parametrize(
    ("body", "values", "expected"),
    [
        ("h = MatMul(x, w) y = Add(h, c)", SPARSE, "weight_not_in_checkpoint c"),
        ("h = MatMul(x, w) y = Add(h, c)", np.zeros(16), "verified"),
        ("h = MatMul(x, w) y = Add(h, c)", 1.0, "verified"),
        (ROUNDED, SPARSE, "unverified"),
        ('h = MatMul(x, w) y = Mul(h, "norm.weight")', GAIN, "weight_not_in_checkpoint norm.weight"),
        ('h = MatMul(x, w) y = LayerNormalization(h, "norm.weight")', np.ones(16), "verified"),
        ('h = Add(x, "norm.bias") y = MatMul(h, w)', BIAS, "weight_not_in_checkpoint norm.bias"),
        ('h = Add(x, "attn.bias") y = MatMul(h, w)', np.tri(16), "verified"),
        ("h = Add(x, c) y = MatMul(h, w)", BIAS, "verified"),
    ],
)
def test_a_vector_that_the_checkpoint_lacks(tmp_path, body, values, expected):
    constants = {"w": A.T, "step": 0.1} | dict.fromkeys(("c", "norm.weight", "norm.bias", "attn.bias"), values)
    assert outcome(weights_step(tmp_path, export(body, constants), {"fc.weight": A})) == expected


def test_a_named_bias_shows_that_an_anonymous_matrix_was_trained(tmp_path):
    model = export('h = MatMul(x, w) y = Gemm(h, c, "extra.bias")', {"w": A.T, "c": B, "extra.bias": np.zeros(16)})
    assert outcome(weights_step(tmp_path, model, {"fc.weight": A})) == "weight_not_in_checkpoint c"


def test_onnxruntime_gives_no_layer_a_bias(tmp_path):
    model = export(ROUNDED, {"w": A.T, "step": 0.1, "c": BIAS})
    model.producer_name = "onnx.quantize"
    assert outcome(weights_step(tmp_path, model, {"fc.weight": A})) == "weight_not_in_checkpoint c"


def test_joined_projections_have_no_bias_if_their_parts_have_none(tmp_path):
    model = export("y = Gemm<transB=1>(x, w, c)", {"w": np.vstack([A, B]), "c": normal(32)})
    tensors = {"gate_proj.weight": A, "up_proj.weight": B}
    assert outcome(weights_step(tmp_path, model, tensors)) == "weight_not_in_checkpoint c"


@pytest.mark.parametrize(
    ("name", "unused", "held", "expected"),
    [
        ("cls_classifier.weight", (3, 16), (16, 3), "weight_not_in_checkpoint c"),
        ("classifier.weight", (1, 16), (16, 1), "weight_not_in_checkpoint c"),
        ("classifier.bias", (16,), (16, 1), "unverified"),
        ("pooler.dense.weight", (16, 16), (16, 16), "unverified"),
    ],
)
def test_an_anonymous_matrix_with_the_shape_of_an_unused_head(tmp_path, name, unused, held, expected):
    model = export("h = MatMul(x, w) y = MatMul(h, c)", {"w": A.T, "c": normal(*held, seed=8)})
    assert outcome(weights_step(tmp_path, model, {"fc.weight": A, name: normal(*unused, seed=9)})) == expected
