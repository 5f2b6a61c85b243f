"""Step 4 on what onnxruntime's quantizers write."""

import numpy as np
import pytest

from tests.support import models
from tests.support.graphs import message, parse, verdicts
from validator.engine import check_pairs
from validator.settings import Pair, Settings


def check(folder, model, source=None):
    return models.check(folder, model, source, only=["fuzzy"]).steps[0]


@pytest.mark.parametrize(
    ("quantize", "options", "scheme"),
    [
        (models.static, {}, "INT8 QDQ, per-tensor"),
        (models.static, {"quant_format": "QOperator"}, "INT8 QOperator, per-tensor"),
        (models.static, {"activation_type": "QInt16"}, "INT8 QDQ, per-tensor, INT16 activations"),
        (models.dynamic, {}, "INT8 dynamic, per-tensor"),
        (models.dynamic, {"weight_type": "QUInt8"}, "UINT8 dynamic, per-tensor"),
        (models.dynamic, {"weight_type": "QUInt8", "reduce_range": True}, "UINT8 dynamic, per-tensor, 7-bit range"),
        (models.dynamic, {"per_channel": True}, "INT8 dynamic, per-channel"),
        (models.dynamic, {"per_channel": True, "reduce_range": True}, "INT8 dynamic, per-channel, 7-bit range"),
        (models.nbits, {}, "INT4 MatMulNBits, asymmetric blocks of 32"),
        (models.nbits, {"is_symmetric": True, "block_size": 64}, "INT4 MatMulNBits, blocks of 64"),
        (
            lambda model: models.float16(models.nbits(model, is_symmetric=True)),
            {},
            "INT4 MatMulNBits, blocks of 32 + FP16",
        ),
        (models.nbits, {"quant_format": "QDQ", "is_symmetric": True}, "INT4 QDQ, blocks of 32"),
        (models.bnb4, {}, "NF4 MatMulBnb4, blocks of 64"),
        (models.float16, {}, "FP16"),
    ],
)
def test_the_scheme_in_words(tmp_path, quantize, options, scheme):
    result = check(tmp_path, quantize(models.mlp(), **options), models.mlp())
    assert (result.facts["scheme"], result.facts["quantization_signal"], result.findings) == (scheme, "present", ())


@pytest.mark.parametrize(
    ("node", "scheme"),
    [
        ('BFPQuantizeDequantize<bfp_method = "to_bfp", bit_width = 16, block_size = 8>', "BFP16"),
        ('BFPQuantizeDequantize<bfp_method = "to_bfp_prime", bit_width = 11, block_size = 16>', "MX4"),
        ('MXQuantizeDequantize<element_dtype = "fp8_e4m3">', "MXFP8"),
    ],
)
def test_quarks_operators(tmp_path, node, scheme):
    graph = f"g (float[2, 2] x) => (float[2, 2] y) {{ r = com.amd.quark.{node}(w) y = MatMul(x, r) }}"
    facts = check(tmp_path, parse(graph, domains=["com.amd.quark"], w=np.ones((2, 2), np.float32))).facts
    assert (facts["scheme"], facts["quark_custom_op_count"], facts["quark_opset_domains"]) == (
        scheme,
        1,
        ["com.amd.quark"],
    )


def test_integer_weights_that_are_cast_and_scaled_count(tmp_path):
    graph = "g (float[2, 2] x) => (float[2, 2] y) { f = Cast<to = 1>(q) w = Mul(f, s) y = MatMul(x, w) }"
    assert check(tmp_path, parse(graph, q=np.ones((2, 2), np.int8), s=np.float32(2))).facts["scheme"] == "INT8"


@pytest.mark.parametrize(
    "model",
    [
        models.mlp,
        lambda: models.static(models.mlp(), op_types_to_quantize=["Matmul"]),
        lambda: parse("g (float[2] x) => (float[2] y) { y = com.microsoft.QuickGelu(x) }"),
        lambda: parse("g (float[2] x) => (float[2] y) { y = Relu(x) dead = QuantizeLinear(x, s) }", s=np.float32(1)),
    ],
)
def test_quantization_did_not_run(tmp_path, model):
    result = check(tmp_path, model())
    assert (verdicts(result), result.facts["quantization_signal"]) == ({"quantization_did_not_run"}, "missing")


def test_a_copy_of_a_half_precision_source_is_no_quantization(tmp_path):
    half = models.float16(models.mlp())
    assert verdicts(check(tmp_path, half)) == set()
    assert verdicts(check(tmp_path, half, half)) == {"quantization_did_not_run"}


def test_partial_names_the_layers_left_float_and_passes(tmp_path):
    result = check(tmp_path, models.dynamic(models.mlp(), nodes_to_exclude=["/dense2/MatMul"]))
    assert (result.facts["quantization_signal"], result.ok, verdicts(result)) == ("partial", True, set())
    assert message(result, "quantization_partial").endswith(
        "2 of 3 MatMul layers have quantized weights; left float: /dense2/MatMul"
    )


def test_layers_of_another_kind_left_float_are_not_partial(tmp_path):
    model = models.static(models.cnn(), op_types_to_quantize=["Conv"])
    assert check(tmp_path, model).facts["quantization_signal"] == "present"


def test_counts_and_patterns_cover_subgraphs(tmp_path):
    model = parse(
        """g (bool c, float s) => (float[2] y) {
            ["layer.0.op"] a = DequantizeLinear("w.0", s) ["layer.12.op"] b = Add(a, "w.1") ["Conv1"] d = Neg(b)
            y = If(c) <then_branch = t () => (float[2] p) { ["Neg_3"] p = Neg(d) },
                       else_branch = e () => (float[2] q) { ["Neg_4"] q = Neg(b) }> }""",
        **{"w.0": np.int8([1, 2]), "w.1": np.float32([1, 2])},
    )
    facts = check(tmp_path, model).facts
    assert facts["op_type_counts"] == {"Neg": 3, "Add": 1, "DequantizeLinear": 1, "If": 1}
    assert {entry["pattern"]: entry["op_type_counts"] for entry in facts["node_patterns"]} == {
        "layer.*.op": {"Add": 1, "DequantizeLinear": 1},
        "Conv1": {"Neg": 1},
        "Neg_*": {"Neg": 2},
        "<anonymous_If>": {"If": 1},
    }
    assert facts["initializer_patterns"] == [{"pattern": "w.*", "dtype_counts": {"FLOAT": 1, "INT8": 1}}]
    keys = ("qdq_op_count", "node_patterns_count", "node_patterns_mixed_op", "initializer_patterns_mixed_dtype")
    assert [facts[key] for key in keys] == [1, 4, 1, 1]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("onnx/model_q4.onnx", {"name_contradicts_contents?"}),
        ("onnx/model_fp16.onnx", {"name_contradicts_contents?"}),
        ("cpu-int4/model.onnx", {"name_contradicts_contents?"}),
        ("cpu-int4/encoder_quantized.onnx", set()),
        ("onnx/model_uint8.onnx", set()),
    ],
)
def test_an_int8_model_under_each_name(tmp_path, path, expected):
    saved = models.save(models.dynamic(models.mlp()), tmp_path / path)
    (report,) = check_pairs([Pair(saved, None, Settings(workspace=tmp_path))], only=["fuzzy"]).models
    assert verdicts(report.steps[0]) - {"source_not_found?"} == expected
