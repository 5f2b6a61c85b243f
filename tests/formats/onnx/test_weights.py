"""The ledger of sound models, and of models that only look damaged."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.ledgers import assert_sound, counts, weights
from tests.support.specimens import anonymous, branching, fixture, lstm
from validator.settings import QuantConfig

SOUND = {
    "qdq": (models.cnn, models.static, {}),
    "qdq_channel": (models.cnn, models.static, {"per_channel": True, "reduce_range": True}),
    "qdq_int4": (models.cnn, models.static, {"per_channel": True, "weight_type": "QInt4"}),
    "qdq_int16": (models.cnn, models.static, {"weight_type": "QInt16", "activation_type": "QInt16"}),
    "qdq_float_weights": (models.cnn, models.static, {"extra_options": {"AddQDQPairToWeight": True}}),
    "qoperator": (models.cnn, models.static, {"quant_format": "QOperator", "activation_type": "QUInt8"}),
    "qoperator_mlp": (models.mlp, models.static, {"quant_format": "QOperator", "activation_type": "QUInt8"}),
    "dynamic_cnn": (models.cnn, models.dynamic, {"weight_type": "QUInt8"}),
    "dynamic": (models.transformer, models.dynamic, {"per_channel": True}),
    "dynamic_lstm": (lstm, models.dynamic, {"per_channel": True}),
    "nbits": (models.transformer, models.nbits, {"is_symmetric": True}),
    "nbits_gather": (models.transformer, models.nbits, {"op_types_to_quantize": ("MatMul", "Gather")}),
    "nbits2": (models.transformer, models.nbits, {"bits": 2}),
    "nbits_qdq": (models.transformer, models.nbits, {"quant_format": "QDQ"}),
    "nf4": (models.transformer, models.bnb4, {}),
    "fp4": (models.transformer, models.bnb4, {"quant_type": 0}),
    "float16": (models.transformer, models.float16, {}),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_models_are_verified_with_and_without_names(tmp_path, name):
    build, quantize, options = SOUND[name]
    named = weights(tmp_path, quantize(build(), **options), build())
    assert_sound(named)
    assert named.facts["exactly_rounded"] == counts(named)["quantized"] or name == "qdq_float_weights"
    assert counts(weights(tmp_path, anonymous(quantize(build(), **options)), build())) == counts(named)


@pytest.mark.parametrize(
    ("name", "explained"),
    [
        ("cnn_quark_xint8", {"equalized", "folded"}),
        ("cnn_quark_bf16", {"equalized", "folded"}),
        ("cnn_quark_mxfp4", {"equalized", "folded"}),
        ("transformer_quark_smoothquant", {"smoothed"}),
        ("transformer_nncf", {"smoothed"}),
        ("transformer_hqq", set()),
        ("unet_nncf", set()),
    ],
)
def test_other_tools_outputs(tmp_path, name, explained):
    result = weights(tmp_path, fixture(name), fixture(name.partition("_")[0]))
    assert_sound(result)
    assert set(result.facts["explained"]) - {"corrected"} == explained


def test_the_figures_of_the_ledger(tmp_path):
    source = models.transformer()
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(100, np.float32), "unused"))
    result = weights(tmp_path, models.nbits(models.transformer(), is_symmetric=True), source)
    matrices, floats = 4 * 64 * 64 + 2 * 64 * 96, 48 * 64 + 9 * 64 + 96 + 1
    assert result.facts["classes"]["quantized"] == {"count": 6, "bytes": 4 * matrices}
    assert result.facts["classes"]["identical"] == {"count": 12, "bytes": 4 * floats}
    assert result.facts["classes"]["removed"] == {"count": 1, "bytes": 400}
    assert result.facts["float_fraction"] == pytest.approx(floats / (floats + matrices), abs=1e-6)
    assert result.facts["bits_per_weight"] == pytest.approx(
        (5 * matrices + 32 * floats) / (floats + matrices), abs=1e-3
    )
    assert result.facts["quantized_bytes"] == (tmp_path / "q" / "model.onnx").stat().st_size
    chart = [row["sqnr_db"] for row in result.facts["worst_layers"]]
    assert (len(chart), chart) == (6, sorted(chart))


def test_sqnr_is_what_numpy_computes(tmp_path):
    quantized = models.dynamic(models.mlp())
    source = models.values(models.mlp(), "dense3.weight").astype(np.float64)
    decoded = models.values(quantized, "dense3.weight_quantized") * models.values(quantized, "dense3.weight_scale")
    rows = {row["worst"]: row for row in weights(tmp_path, quantized, models.mlp()).facts["worst_layers"]}
    expected = 10 * np.log10((source**2).sum() / ((decoded - source) ** 2).sum())
    assert rows["dense3.weight"]["sqnr_db"] == pytest.approx(expected, abs=0.01)


def test_folded_batch_norm_is_recomputed(tmp_path):
    source = models.cnn(batch_norm=True)
    quantized = models.static(models.preprocessed(source), per_channel=True)
    result = weights(tmp_path, quantized, source)
    assert_sound(result)
    assert result.facts["explained"] == {"folded": 18}
    other = models.edit(source, "conv2.bn.var", lambda variance: variance[::-1] * 2)
    assert [f.subject for f in weights(tmp_path, quantized, other).findings if f.severity == "error"] == [
        "conv2.weight"
    ]


def test_batch_norm_that_was_dropped_without_folding_fails(tmp_path):
    source = models.cnn(batch_norm=True)
    stripped = models.cnn(batch_norm=True)
    models.node(stripped, "/conv2/Relu").input[0] = "/conv2/Conv_out"
    stripped.graph.node.remove(models.node(stripped, "/conv2.bn/BatchNormalization"))
    assert not weights(tmp_path, models.static(stripped), source).ok


def equalized(undo):
    model, factors = models.cnn(), np.random.default_rng(1).uniform(0.4, 2.5, 16)
    models.edit(model, "conv1.weight", lambda weight: weight * factors[:, None, None, None])
    models.edit(model, "conv1.bias", lambda bias: bias * factors)
    return models.edit(model, "conv2.weight", lambda weight: weight / undo(factors)[:, None, None])


def test_equalization_is_explained_only_if_the_next_layer_undoes_it(tmp_path):
    result = weights(tmp_path, models.static(equalized(lambda factors: factors)), models.cnn())
    assert_sound(result)
    assert result.facts["explained"] == {"equalized": 3}
    for undo, wrong in ((np.ones_like, ["conv1.weight"]), (np.flip, ["conv1.weight", "conv2.weight"])):
        result = weights(tmp_path, models.static(equalized(undo)), models.cnn())
        assert [f.subject for f in result.findings if f.severity == "error"] == wrong


def test_equalization_across_a_sigmoid_is_not_undone(tmp_path):
    source, changed = models.cnn(), equalized(lambda factors: factors)
    for model in (source, changed):
        models.node(model, "/conv1/Relu").op_type = "Sigmoid"
    assert not weights(tmp_path, models.static(changed), source).ok


@pytest.mark.parametrize("readers", [("query", "key", "value"), ("query", "key")])
def test_smoothing_folded_into_a_norm_must_reach_every_reader(tmp_path, readers):
    model, factors = models.transformer(), np.random.default_rng(1).uniform(0.4, 2.5, 64)
    for name in ("norm1.weight", "norm1.bias"):
        models.edit(model, name, lambda values: values / factors)
    for name in readers:
        models.edit(model, f"{name}.weight", lambda weight: weight * factors[:, None])
    result = weights(tmp_path, models.nbits(model), models.transformer())
    left_out = [("rescaling_does_not_cancel", "value.weight")] * (len(readers) < 3)
    assert [(f.rule, f.subject) for f in result.findings] == left_out


def test_a_smoothing_mul_that_the_weight_does_not_make_up_for_fails(tmp_path):
    quantized = fixture("transformer_quark_smoothquant")
    name = next(tensor.name for tensor in quantized.graph.initializer if tensor.name.endswith("smooth_scale"))
    result = weights(tmp_path, models.edit(quantized, name, lambda scale: scale[::-1]), fixture("transformer"))
    assert "weight_mismatch" in models.rules(result)


def with_codes(codes_of):
    """The MLP at 8 bits a column, with dense2's codes chosen by `codes_of(positions on the grid)`."""
    quantized = models.dynamic(models.mlp(), per_channel=True)
    position = models.values(models.mlp(), "dense2.weight") / models.values(quantized, "dense2.weight_scale")
    return models.replace(quantized, "dense2.weight_quantized", np.clip(codes_of(position), -127, 127).astype(np.int8))


def gptq(position):
    """Round one input channel at a time, and pass its error on to the rest (Frantar et al. 2022)."""
    rng, size = np.random.default_rng(2), len(position)
    inputs = rng.standard_normal((256, 8)) @ rng.standard_normal((8, size)) + rng.standard_normal((256, size))
    upper, position = np.linalg.cholesky(np.linalg.inv(inputs.T @ inputs)).T, position.astype(np.float64)
    for row in range(size):
        error = (position[row] - np.rint(position[row])) / upper[row, row]
        position[row:] -= np.outer(upper[row, row:], error)
    return np.rint(position)


@pytest.mark.parametrize(
    "codes_of",
    [gptq, lambda position: np.floor(position + np.random.default_rng(0).random(position.shape))],
    ids=["gptq", "adaround"],
)
def test_tuned_rounding_is_sound_but_not_called_exact(tmp_path, codes_of):
    result = weights(tmp_path, with_codes(codes_of), models.mlp())
    assert_sound(result)
    assert result.facts["exactly_rounded"] == 2

    def with_a_hole(position):
        codes = codes_of(position)
        codes[32:, 5] = 0
        return codes

    assert models.rules(weights(tmp_path, with_codes(with_a_hole), models.mlp())) == {"weight_mismatch"}


def test_what_cannot_be_told_is_unverified(tmp_path):
    drifted = with_codes(lambda position: np.rint(position + 3 * np.random.default_rng(0).standard_normal((64, 96))))
    result = weights(tmp_path, drifted, models.mlp())
    assert (models.rules(result), result.ok, result.incomplete) == (
        {"weight_unexplained", "weights_unverified"},
        True,
        True,
    )
    result = weights(tmp_path, drifted, models.mlp(), min_verified_fraction=0.9)
    assert models.rules(result) == {"weight_unexplained", "verified_fraction_low"}


def test_an_unknown_operator_leaves_its_weight_unverified(tmp_path):
    quantized = models.nbits(models.mlp())
    models.node(quantized, "/dense2/MatMul_Q4").op_type = "MatMulQuantNew"
    result = weights(tmp_path, quantized, models.mlp())
    assert models.rules(result) == {"weights_unverified"}
    assert result.facts["unverified"][0]["name"] == "dense2.weight"


@pytest.mark.parametrize(("shrink", "rules"), [(1.5, set()), (4, {"weight_mismatch"}), (200, {"weight_mismatch"})])
def test_clipping_is_sound_until_it_takes_the_bulk(tmp_path, shrink, rules):
    quantized = with_codes(lambda position: np.rint(position * shrink))
    models.edit(quantized, "dense2.weight_scale", lambda scale: scale / shrink)
    assert models.rules(weights(tmp_path, quantized, models.mlp())) == rules


@pytest.mark.parametrize(
    ("grow", "rules"),
    [(4, set()), (40, {"weight_range_unused"}), (180, {"weight_ruined"}), (1000, {"weight_mismatch"})],
)
def test_a_scale_that_is_too_large(tmp_path, grow, rules):
    quantized = with_codes(lambda position: np.rint(position / grow))
    models.edit(quantized, "dense2.weight_scale", lambda scale: scale * grow)
    assert models.rules(weights(tmp_path, quantized, models.mlp())) == rules


def test_the_users_sqnr_bound(tmp_path):
    assert_sound(weights(tmp_path, models.nbits(models.mlp()), models.mlp(), min_weight_sqnr=15))
    result = weights(tmp_path, models.nbits(models.mlp()), models.mlp(), min_weight_sqnr=30)
    assert [finding.rule for finding in result.findings] == ["weight_sqnr_low"] * 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda bias: bias + np.random.default_rng(0).normal(0, 0.005, bias.shape), None),
        (lambda bias: bias * 2, "2 times"),
        (lambda bias: bias + 1, "1 times the source's, plus 1"),
        (lambda bias: bias * (np.arange(len(bias)) < 10), "zeroed"),
        (lambda bias: bias * 0, "all zero"),
        (lambda bias: bias[::-1], "another order"),
        (lambda bias: np.where(np.arange(len(bias)) == 7, -bias, bias), "1 of 96 values differ, in 1 of their bits"),
    ],
)
def test_bias_correction_and_what_it_cannot_have_done(tmp_path, change, cause):
    calibrated = models.static(models.mlp(), op_types_to_quantize=["MatMul"])
    calibrated.producer_name = "pytorch"  # as NNCF leaves it
    result = weights(tmp_path, models.edit(calibrated, "dense2.bias", change), models.mlp())
    assert [(f.rule, cause in f.message) for f in result.findings] == [("tensor_changed", True)] * bool(cause)


def test_a_bias_added_twice_or_never(tmp_path):
    result = weights(tmp_path, fixture("transformer_nncf_bias_twice"), fixture("transformer"))
    assert {"added 2 times" in finding.message for finding in result.findings} == {True}
    quantized = models.static(models.cnn())
    del models.node(quantized, "/conv2/Conv").input[2]
    assert models.rules(weights(tmp_path, quantized, models.cnn())) == {"tensor_missing"}


@pytest.mark.parametrize(("op", "value", "rules"), [("Add", -1e9, set()), ("Div", 3e5, {"weight_mismatch"})])
def test_float16_may_clamp_a_mask_but_nothing_else(tmp_path, op, value, rules):
    b = models.Builder()
    x = b.node(op, ["x", b.constant("large", np.float32([value, 1, value, 2]))], "large")
    b.node("Softmax", [x], "out")
    source = b.model({"x": (TensorProto.FLOAT, [1, 4])}, "y", [1, 4])
    result = weights(tmp_path, models.float16(source), source)
    assert models.rules(result) == rules
    assert all("clamped to the float16 range" in finding.message for finding in result.findings)


def test_a_float16_source(tmp_path):
    source = models.float16(models.transformer())
    assert_sound(weights(tmp_path, models.nbits(source), source))


def test_fused_attention_is_taken_apart(tmp_path):
    source, fused = models.transformer(), models.transformer()
    for kind in ("weight", "bias"):
        parts = [models.values(source, f"{name}.{kind}") for name in ("query", "key", "value")]
        fused.graph.initializer.append(onnx.numpy_helper.from_array(np.concatenate(parts, -1), f"qkv.{kind}"))
    inputs = ["/norm1/LayerNormalization_out", "qkv.weight", "qkv.bias"]
    attention = helper.make_node("Attention", inputs, ["/mix/MatMul_out"], "a", domain="com.microsoft", num_heads=1)
    models.node(fused, "/mix/MatMul").CopyFrom(attention)
    fused.opset_import.add(domain="com.microsoft", version=1)
    result = weights(tmp_path, fused, source)
    assert_sound(result)
    assert result.facts["explained"] == {"merged": 6}
    models.edit(fused, "qkv.weight", lambda weight: weight[:, np.r_[64:128, :64, 128:192]])
    findings = weights(tmp_path, fused, source).findings
    assert {finding.subject for finding in findings} == {"query.weight", "key.weight"}
    assert all(", fused into a" in finding.message for finding in findings)


def test_subgraphs_left_float(tmp_path):
    source = branching()
    assert models.rules(weights(tmp_path, models.dynamic(source), source)) == {"subgraph_left_float"}
    config = QuantConfig(nodes_to_exclude=("/cached/*", "/fresh/*"))
    assert_sound(weights(tmp_path, models.dynamic(source), source, quant_config=config))
    assert_sound(weights(tmp_path, models.dynamic(source, extra_options={"EnableSubgraph": True}), source))


def test_a_tied_table_stored_twice(tmp_path):
    b = models.Builder()
    x = b.node("Tanh", [b.node("Gather", [b.random("table", (64, 64)), "ids"], "embed")], "act")
    b.node("MatMul", [x, "table"], "head")
    source = b.model({"ids": (TensorProto.INT64, [4])}, "y", [4, 64])
    once = models.dynamic(source, op_types_to_quantize=["MatMul"])
    assert models.rules(weights(tmp_path, once, source)) == {"weight_stored_twice"}
    assert_sound(weights(tmp_path, models.dynamic(source, weight_type="QUInt8"), source))


def test_rotated_weights_are_unverified_rather_than_wrong(tmp_path):
    source, rotated = models.mlp(widths=(64,) * 4), models.mlp(widths=(64,) * 4)
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((64, 64)))[0]
    for index in (1, 2, 3):
        models.edit(rotated, f"dense{index}.weight", lambda weight: weight @ rotation)
    assert models.rules(weights(tmp_path, models.dynamic(rotated), source)) == {
        "weight_unexplained",
        "weights_unverified",
    }


def test_tensors_of_many_chunks_on_two_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("validator.weights.workers.WORTH_A_THREAD", 0)
    monkeypatch.setattr("validator.tensors.lazy.BAND", 2**14)
    source = models.mlp(widths=(1000, 1100, 300))
    quantized = models.nbits(source)
    assert_sound(weights(tmp_path, quantized, source))
    codes = models.values(quantized, "dense1.weight_Q4")
    codes[1099, 31, 3] ^= 0x80
    [finding] = weights(tmp_path, models.replace(quantized, "dense1.weight_Q4", codes), source).findings
    assert "1 of 35,200 blocks" in finding.message
    assert "[999, 1099]" in finding.message


@pytest.mark.parametrize(
    ("spread", "rules"), [(0.003, {"weight_unexplained", "weights_unverified"}), (0.1, {"tensor_changed"})]
)
def test_nothing_corrects_a_bias_without_calibration(tmp_path, spread, rules):
    source = models.mlp(widths=(16, 16, 16))
    moved = models.edit(models.dynamic(source), "dense2.bias", lambda b: np.random.default_rng(0).normal(b, spread))
    assert models.rules(weights(tmp_path, moved, source)) == rules


def test_a_norm_that_is_gone(tmp_path):
    quantized = models.dynamic(models.transformer())
    norm = models.node(quantized, "/norm2/LayerNormalization")
    norm.CopyFrom(helper.make_node("Identity", norm.input[:1], norm.output))
    result = weights(tmp_path, quantized, models.transformer())
    assert [(f.rule, f.subject) for f in result.findings] == [
        ("tensor_missing", f"norm2.{n}") for n in ("weight", "bias")
    ]


def test_weight_normalization_that_an_optimizer_folded(tmp_path):
    b = models.Builder()
    direction = b.random("v", (8, 3, 3, 3))
    unit = b.node("Div", [direction, b.node("ReduceL2", [direction], "norm", axes=[1, 2, 3])], "norm")
    b.node("Conv", ["x", b.node("Mul", [unit, b.random("g", (8, 1, 1, 1), 0.2, 1)], "norm")], "conv")
    source = b.model({"x": (TensorProto.FLOAT, [1, 3, 6, 6])}, "y", [1, 8, 4, 4])
    quantized = models.static(models.preprocessed(source))
    result = weights(tmp_path, quantized, source)
    assert_sound(result)
    assert result.facts["explained"] == {"folded": 2}
    assert not weights(tmp_path, quantized, models.edit(source, "v", lambda v: v[::-1])).ok


@pytest.mark.parametrize("width", [16, 24])
def test_a_transpose_may_be_pushed_into_a_constant(tmp_path, width):
    b = models.Builder()
    x = b.node("Transpose", [b.linear("x", "dense", 16, width)], "there", perm=[0, 2, 1])
    x = b.node("Add", [b.node("Relu", [x], "act"), b.random("position", (1, width, 16))], "position")
    b.node("Transpose", [x], "back", perm=[0, 2, 1])
    source = b.model({"x": (TensorProto.FLOAT, [1, 16, 16])}, "y", [1, 16, width])
    pushed = models.preprocessed(source)
    assert "Transpose" not in {node.op_type for node in pushed.graph.node}
    assert_sound(weights(tmp_path, pushed, source))
    unpushed = models.edit(models.dynamic(source), "position", lambda values: values.transpose(0, 2, 1))
    assert not weights(tmp_path, unpushed, source).ok


@pytest.mark.parametrize("undone", [True, False])
def test_equalization_across_a_concat(tmp_path, undone):
    def joined():
        b = models.Builder()
        x = b.node("Concat", [b.node("Relu", [b.conv("x", name, 3, 8)], name) for name in "ab"], "join", axis=1)
        b.conv(x, "c", 16, 8)
        return b.model({"x": (TensorProto.FLOAT, [1, 3, 6, 6])}, "y", [1, 8, 6, 6])

    model, factors = joined(), np.random.default_rng(1).uniform(0.4, 2.5, 8)
    models.edit(model, "b.weight", lambda weight: weight * factors[:, None, None, None])
    models.edit(model, "b.bias", lambda bias: bias * factors)
    divisors = np.roll(np.r_[factors, np.ones(8)], 8 * undone)
    result = weights(
        tmp_path, models.static(models.edit(model, "c.weight", lambda w: w / divisors[:, None, None])), joined()
    )
    assert (result.ok, result.facts["explained"].get("equalized")) == (undone, 3 if undone else None)


def test_a_gemms_alpha_and_beta_count(tmp_path):
    source = models.cnn()
    models.node(source, "/fc/Gemm").attribute.extend(map(helper.make_attribute, ("alpha", "beta"), (0.5, 2.0)))
    converted = models.float16(source)
    assert_sound(weights(tmp_path, converted, source))
    next(a for a in models.node(converted, "/fc/Gemm").attribute if a.name == "beta").f = 1.0
    [finding] = weights(tmp_path, converted, source).findings
    assert finding.subject == "fc.bias"


@pytest.mark.parametrize(("spread", "rule"), [(0.08, "weight_unexplained"), (0.12, "tensor_changed")])
def test_onnxruntime_corrects_no_bias(tmp_path, spread, rule):
    def moved(bias):
        return bias + np.random.default_rng(0).normal(0, spread * bias.std(), bias.shape)

    calibrated = models.static(models.mlp(), op_types_to_quantize=["MatMul"])
    result = weights(tmp_path, models.edit(calibrated, "dense2.bias", moved), models.mlp())
    assert models.rules(result) == {rule}
    assert "its quantizer corrects no bias" in result.findings[0].message


@pytest.mark.parametrize("layers", ["2", "12", "123"])
def test_a_bias_that_moved_too_far_is_wrong_however_many_did(tmp_path, layers):
    calibrated = models.static(models.mlp(), op_types_to_quantize=["MatMul"])
    calibrated.producer_name = "pytorch"
    for layer in layers:
        models.edit(calibrated, f"dense{layer}.bias", lambda bias: bias + np.roll(bias, 1) / 2)
    findings = weights(tmp_path, calibrated, models.mlp()).findings
    assert [(f.rule, f.subject) for f in findings] == [("tensor_changed", f"dense{layer}.bias") for layer in layers]


@pytest.mark.parametrize(("cancels", "rule"), [(True, "weight_unexplained"), (False, "weight_mismatch")])
def test_a_rescale_that_cannot_be_followed_needs_a_partner(tmp_path, cancels, rule):
    def build():
        b = models.Builder()
        x = b.node("MatMul", ["x", b.random("first", (64, 64))], "first")
        x = b.node("CumSum", [x, b.constant("axis", np.int64(0))], "between")
        b.node("MatMul", [x, b.random("second", (64, 64))], "second")
        return b.model({"x": (onnx.TensorProto.FLOAT, ["batch", 64])}, "y", ["batch", 64])

    factor, other = np.random.default_rng(0).uniform(0.5, 2, (2, 64))
    model = models.edit(build(), "first", lambda values: values * factor)
    models.edit(model, "second", lambda values: values / (factor if cancels else other)[:, None])
    assert models.rules(weights(tmp_path, models.dynamic(model), build())) - {"weights_unverified"} == {rule}


def test_stacked_tiny_weights_are_judged_as_each_would_be_alone(tmp_path, monkeypatch):
    source = models.mlp(widths=(12,) * 21)
    quantized = models.static(source, per_channel=True, op_types_to_quantize=["MatMul"])
    models.edit(quantized, "dense7.weight_quantized", np.transpose)
    stacked = weights(tmp_path, quantized, source)
    assert [finding.subject for finding in stacked.findings] == ["dense7.weight"]
    monkeypatch.setattr("validator.weights.stacks.WORTHWHILE", 100)
    assert weights(tmp_path, quantized, source) == stacked


def test_codes_cut_off_inside_their_range(tmp_path):
    assert not weights(tmp_path, with_codes(lambda position: np.rint(position).clip(-63, 63)), models.mlp()).ok
    four_bits = with_codes(lambda position: np.rint(position / 127 * 8).clip(-8, 7))
    assert_sound(weights(tmp_path, models.edit(four_bits, "dense2.weight_scale", lambda s: s * 127 / 8), models.mlp()))


def test_a_scale_far_too_small_for_floats_that_the_graph_quantizes(tmp_path):
    quantized = models.static(models.mlp(), extra_options={"AddQDQPairToWeight": True})
    models.edit(quantized, "dense2.weight_scale", lambda scale: scale / 1000)
    assert models.rules(weights(tmp_path, quantized, models.mlp())) == {"weight_mismatch"}


def test_a_weight_behind_an_operator_that_only_passes_it_on(tmp_path):
    b = models.Builder()
    b.node("MatMul", ["x", b.node("Dropout", [b.random("w", (16, 16))], "drop")], "dense")
    source = b.model({"x": (TensorProto.FLOAT, [1, 16])}, "y", [1, 16])
    zeroed = models.edit(onnx.load_from_string(source.SerializeToString()), "w", np.zeros_like)
    assert models.rules(weights(tmp_path, zeroed, source)) == {"tensor_changed"}


def test_a_source_that_is_quantized_itself(tmp_path):
    quantized = models.nbits(models.mlp())
    assert models.rules(weights(tmp_path, quantized, quantized)) == {"source_already_quantized", "source_is_the_model"}
    assert models.rules(weights(tmp_path, models.float16(quantized), quantized)) == {"source_already_quantized"}


def test_with_nothing_verified_the_step_is_not_ok(tmp_path):
    result = weights(tmp_path, models.dynamic(models.cnn()), models.mlp())
    assert (result.status, result.incomplete, result.facts["verified_fraction"]) == ("skipped", True, 0)


@pytest.mark.parametrize(("width", "layers", "factor"), [(8, 80, 2), (8, 200, 1.02), (4, 120, 0.5)])
def test_a_factor_that_no_layer_undoes_is_not_lost_in_a_long_chain(tmp_path, width, layers, factor):
    b = models.Builder()
    x = "x"
    for index in range(layers):
        x = b.node("Relu", [b.node("MatMul", [x, b.random(f"w{index}", (width, width))], f"l{index}")], f"l{index}")
    source = b.model({"x": (TensorProto.FLOAT, [1, width])}, "y", [1, width])
    quantized = models.dynamic(source)
    for index in range(layers):
        models.edit(quantized, f"w{index}_scale", lambda scale: scale * factor)
    result = weights(tmp_path, quantized, source)
    assert "weight_mismatch" in models.rules(result)
    assert "equalized" not in result.facts["explained"]


def drifted(share):
    """The MLP after a little more training."""
    other, rng = models.mlp(), np.random.default_rng(7)
    for index in (1, 2, 3):
        models.edit(other, f"dense{index}.weight", lambda w: w + share * w.std() * rng.standard_normal(w.shape))
    return other


@pytest.mark.parametrize(
    ("quantize", "share"),
    [(models.dynamic, 0.003), (models.dynamic, 0.006), (models.nbits, 0.02), (models.bnb4, 0.005)],
)
def test_a_slightly_different_checkpoint_gets_a_warning(tmp_path, quantize, share):
    result = weights(tmp_path, quantize(drifted(share)), models.mlp())
    assert models.rules(result) == {"weight_unexplained", "weights_unverified"}
    assert "slightly different checkpoint" in result.findings[0].message


def test_an_unknown_quantizer_may_have_tuned_such_codes(tmp_path):
    quantized = models.dynamic(drifted(0.003))
    quantized.producer_name = "another tool"
    assert_sound(weights(tmp_path, quantized, models.mlp()))
