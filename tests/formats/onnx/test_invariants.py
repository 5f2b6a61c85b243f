"""Scales, zero points, axes and biases: real quantizers' output with one thing damaged, and its nearest sound twin."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support import graphs, models
from tests.support.graphs import message, parse, set_attribute, verdicts
from tests.support.specimens import SCHEMES

WEIGHT_SCALES = {
    "qdq": "conv2.weight_scale",
    "channels": "conv2.weight_scale",
    "qoperator": "conv2.weight_scale",
    "dynamic": "dense2.weight_scale",
    "embedding": "embed.weight_scale",
    "nbits": "dense2.weight_scales",
    "symmetric": "dense2.weight_scales",
    "blocked": "dense2.weight_DQ_scales",
    "bnb4": "dense2.weight_absmax",
    "half": "dense2.weight_scales",
}


def check(folder, model, source=None):
    return models.check(folder, model, source, only=["invariants"]).steps[0]


def put(model, name, value, index=-1):
    values = models.values(model, name)
    values.flat[index] = value
    return models.replace(model, name, values)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_sound_output_is_checked_in_full(tmp_path, scheme):
    result = check(tmp_path, SCHEMES[scheme]())
    assert (result.findings, result.facts["unchecked"], result.incomplete) == ((), [], False)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("value", "rule"),
    [(np.nan, "scale_not_finite"), (-np.inf, "scale_not_finite"), (0, "scale_zero"), (1e-40, "scale_denormal")],
)
def test_one_bad_weight_scale_in_each_scheme(tmp_path, scheme, value, rule):
    result = check(tmp_path, put(SCHEMES[scheme](), WEIGHT_SCALES[scheme], value))
    assert verdicts(result) == {"scale_zero" if scheme == "half" and value == 1e-40 else rule}
    assert result.findings[0].subject == WEIGHT_SCALES[scheme]


@pytest.mark.parametrize(
    ("value", "expected"), [(0, "scale_zero"), (1e-39, "scale_denormal"), (-0.1, "scale_negative?")]
)
def test_a_bad_activation_scale(tmp_path, value, expected):
    assert verdicts(check(tmp_path, put(SCHEMES["qdq"](), "logits_scale", value))) == {expected}


def test_a_negative_scale_that_leaves_no_positive_value(tmp_path):
    model = models.edit(models.static(models.mlp()), "/act2/Relu_out_scale", np.negative)
    assert verdicts(check(tmp_path, model)) == {"scale_negative"}


@pytest.mark.parametrize(
    ("quantize", "name"), [(models.nbits, "dense2.weight_scales"), (models.bnb4, "dense2.weight_absmax")]
)
def test_zero_is_the_scale_of_a_block_of_zeros(tmp_path, quantize, name):
    source = models.edit(models.mlp(), "dense2.weight", lambda weight: weight * (np.arange(96) > 0))
    model = put(quantize(source), name, 0, index=0)
    assert verdicts(check(tmp_path, model)) == set()


def test_float16_scales_may_be_subnormal_and_fade_to_zero(tmp_path):
    model = put(SCHEMES["half"](), "dense2.weight_scales", 1.2e-7, index=0)
    assert verdicts(check(tmp_path, model)) == set()
    assert verdicts(check(tmp_path, put(model, "dense2.weight_scales", 0))) == {"scale_zero?"}


def test_a_denormal_scale_for_weights_that_small(tmp_path):
    source = models.edit(models.mlp(), "dense2.weight", lambda weight: weight * np.where(np.arange(96), 1, 1e-37))
    assert verdicts(check(tmp_path, models.nbits(source), source)) == {"scale_denormal?"}
    model = put(SCHEMES["nbits"](), "dense2.weight_scales", 1e-40)
    assert verdicts(check(tmp_path, model, models.mlp())) == {"scale_denormal"}


def test_a_large_scale_is_read_to_its_end(tmp_path):
    scales = np.ones((600, 300), np.float32)
    scales[-1, -1] = np.inf
    graph = "g () => (float[600, 600] y) { y = DequantizeLinear<block_size = 2>(q, s) }"
    result = check(tmp_path, parse(graph, q=np.ones((600, 600), np.int8), s=scales))
    assert "the first at index 179999: inf" in message(result, "scale_not_finite")


def pair(between="Identity(q)", scale=0.1, zero=3, after="Identity(d)"):
    graph = f"""g (float[2, 2] x) => (float[2, 2] y) {{
        q = QuantizeLinear(x, s, z) m = {between} d = DequantizeLinear(m, s2, z2) y = {after} }}"""
    return parse(graph, s=np.float32(0.1), z=np.int8(3), s2=np.float32(scale), z2=np.int8(zero), four=np.float32(4))


@pytest.mark.parametrize("between", ["Identity(q)", "Transpose(q)"])
@pytest.mark.parametrize(
    ("scale", "zero", "expected"),
    [(0.1, 3, set()), (0.10001, 3, set()), (0.102, 3, {"qdq_mismatch"}), (0.1, 4, {"qdq_mismatch"})],
)
def test_a_pair_agrees(tmp_path, between, scale, zero, expected):
    assert verdicts(check(tmp_path, pair(between, scale, zero))) == expected


def test_a_pair_that_differs_by_a_factor_folded_into_it(tmp_path):
    source = parse("g (float[2, 2] x) => (float[2, 2] y) { y = Div(x, four) }", four=np.float32(4))
    assert verdicts(check(tmp_path, pair(scale=0.025), source)) == {"qdq_mismatch?"}
    assert verdicts(check(tmp_path, pair(scale=0.025, after="Div(d, four)"), source)) == {"qdq_mismatch"}


@pytest.mark.parametrize(("axis", "expected"), [(-2, set()), (1, {"qdq_mismatch"})])
def test_a_pair_agrees_on_the_axis(tmp_path, axis, expected):
    graph = f"""g (float[2, 2] x) => (float[2, 2] y) {{
        q = QuantizeLinear<axis = 0>(x, s) y = DequantizeLinear<axis = {axis}>(q, s) }}"""
    assert verdicts(check(tmp_path, parse(graph, s=np.float32([1, 2])))) == expected


def test_fused_operators_agree_too(tmp_path):
    model = SCHEMES["qoperator"]()
    models.node(model, "/conv3/Conv_quant").input[1] = "image_scale"
    assert verdicts(check(tmp_path, model)) == {"qdq_mismatch"}


@pytest.mark.parametrize(
    ("node", "slot", "value"),
    [("/dense2/MatMul_quant", 2, "x_zero_point"), ("/dense2/MatMul_quant_scales_mul", 0, "x_scale")],
)
def test_a_dynamic_parameter_of_another_tensor(tmp_path, node, slot, value):
    model = SCHEMES["dynamic"]()
    models.node(model, node).input[slot] = value
    assert verdicts(check(tmp_path, model)) == {"qdq_mismatch"}


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("attributes", "scale", "zero", "expected"),
    [
        ("", (), (), None),
        ("<axis = 7>", (1,), (), None),
        ("", (6,), (6,), None),
        ("<axis = -2>", (2,), (2,), None),
        ("<block_size = 4>", (2, 2), (2, 2), None),
        ("", (1, 1), (1, 1), "scale_invalid"),
        ("", (5,), (5,), "scale_invalid"),
        ("<block_size = 2>", (2, 2), (2, 2), "scale_invalid"),
        ("", (6,), (), "zero_point_invalid"),
        ("", (), (6,), "zero_point_invalid"),
        ("", (2,), (2,), "axis_invalid"),
        ("<axis = 2>", (6,), (6,), "axis_invalid"),
        ("<block_size = 2>", (), (), "block_size_invalid"),
    ],
)
def test_parameters_fit_as_onnxruntime_demands(tmp_path, constant, attributes, scale, zero, expected):
    arrays = {"s": np.ones(scale, np.float32), "z": np.zeros(zero, np.int8), "w": np.ones((2, 6), np.int8)}
    codes = "Identity(w)" if constant else "Cast<to = 3>(x)"
    model = parse(
        f"g (float[2, 6] x) => (float[2, 6] y) {{ q = {codes} y = DequantizeLinear{attributes}(q, s, z) }}", **arrays
    )
    assert (graphs.run(model, optimize=False) is None) == bool(expected)
    assert verdicts(check(tmp_path, model)) == {expected} - {None}


@pytest.mark.parametrize(("batch", "expected"), [("n", set()), ("3", {"scale_invalid"})])
def test_a_dynamic_axis_fits_any_scale(tmp_path, batch, expected):
    graph = f"g (float[{batch}, 6] x) => (uint8[{batch}, 6] y) {{ y = QuantizeLinear<axis = 0>(x, s) }}"
    assert verdicts(check(tmp_path, parse(graph, s=np.float32([1, 2])))) == expected


@pytest.mark.parametrize(("per_channel", "expected"), [(False, set()), (True, {"zero_point_invalid"})])
def test_a_batch_of_matrices_takes_no_vector_of_zero_points(tmp_path, per_channel, expected):
    weights = np.random.default_rng(0).standard_normal((4, 8, 8)).astype(np.float32)
    source = parse("g (float[4, 2, 8] x) => (float[4, 2, 8] y) { y = MatMul(x, w) }", w=weights)
    model = models.dynamic(source, per_channel=per_channel)
    assert (graphs.run(model) is None) == per_channel
    assert verdicts(check(tmp_path, model)) == expected


def test_parameter_types(tmp_path):
    model = models.replace(SCHEMES["qdq"](), "conv2.weight_zero_point", np.uint8(0))
    assert verdicts(check(tmp_path, model)) == {"zero_point_invalid"}
    model = models.replace(SCHEMES["dynamic"](), "dense2.weight_scale", np.ones(96, np.int32))
    assert verdicts(check(tmp_path, model)) == {"scale_invalid"}


@pytest.mark.parametrize(("zero", "expected"), [(0.0, set()), (1.0, {"zero_point_invalid"})])
def test_float8_has_no_zero_point(tmp_path, zero, expected):
    model = parse("g () => (float[2] y) { y = DequantizeLinear(q, s, z) }", s=np.float32(1))
    for name, shape, values in (("q", [2], [1.0, 2.0]), ("z", [], [zero])):
        model.graph.initializer.append(helper.make_tensor(name, TensorProto.FLOAT8E4M3FN, shape, values))
    assert (graphs.run(model, optimize=False) is None) == bool(expected)
    assert verdicts(check(tmp_path, model)) == expected


@pytest.mark.parametrize(("opset", "expected"), [(13, set()), (12, {"scale_invalid?"})])
def test_a_vector_of_scales_needs_opset_13(tmp_path, opset, expected):
    graph = "g () => (float[1, 2] y) { y = DequantizeLinear(q, s) }"
    assert verdicts(check(tmp_path, parse(graph, opset, q=np.int8([[1, 2]]), s=np.float32([1, 2])))) == expected


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lambda m: set_attribute(models.node(m, "/dense2/MatMul_Q4"), "block_size", 24), "block_size_invalid"),
        (lambda m: set_attribute(models.node(m, "/dense2/MatMul_Q4"), "bits", 8), "packing_invalid"),
        (lambda m: models.edit(m, "dense2.weight_Q4", lambda codes: codes[:-1]), "packing_invalid"),
        (lambda m: models.edit(m, "dense2.weight_scales", lambda scales: scales[:-1]), "scale_invalid"),
        (
            lambda m: models.edit(m, "dense2.weight_zero_points", lambda zeros: np.repeat(zeros, 2, -1)),
            "zero_point_invalid",
        ),
    ],
)
def test_the_layout_of_matmulnbits(tmp_path, damage, rule):
    model = SCHEMES["nbits"]()
    damage(model)
    assert graphs.run(model) is None
    assert verdicts(check(tmp_path, model)) == {rule}


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [("axis = 1", set()), ("axis = 2", {"axis_invalid"}), ("block_size = 0", {"block_size_invalid"})],
)
def test_quarks_block_formats(tmp_path, attributes, expected):
    graph = f"g (float[2, 8] x) => (float[2, 8] y) {{ y = com.amd.quark.BFPQuantizeDequantize<{attributes}>(x) }}"
    assert verdicts(check(tmp_path, parse(graph, domains=["com.amd.quark"]))) == expected


def product(made_along, stated, layer="MatMul(a, w)", quantized_input=False):
    """A square weight, quantized along one axis and labelled with one."""
    weight = np.random.default_rng(0).standard_normal((32, 32)).astype(np.float32)
    weight *= np.geomspace(1, 30, 32, dtype=np.float32)[:, None]
    scales = abs(weight).max(1 - made_along, keepdims=True) / np.float32(63)
    data = "c = QuantizeLinear(x, xs, xz) a = DequantizeLinear(c, xs, xz)" if quantized_input else "a = Identity(x)"
    graph = f"""g (float[4, 32] x) => (float[4, 32] y) {{
        {data} w = DequantizeLinear<axis = {stated}>(q, s, z) t = Transpose(w) y = {layer} }}"""
    arrays = {"q": np.rint(weight / scales).astype(np.int8), "s": scales.ravel(), "z": np.zeros(32, np.int8)}
    return parse(graph, xs=np.float32(0.03), xz=np.uint8(128), **arrays)


@pytest.mark.parametrize(
    ("layer", "needed"), [("MatMul(a, w)", 1), ("MatMul(a, t)", 0), ("Gemm(a, w)", 1), ("Gemm<transB = 1>(a, w)", 0)]
)
def test_the_axis_is_the_consumers(tmp_path, layer, needed):
    other = 1 - needed
    assert check(tmp_path, product(needed, needed, layer, True)).findings == ()
    assert verdicts(check(tmp_path, product(needed, other, layer))) == {"axis_mismatch"}
    assert verdicts(check(tmp_path, product(other, other, layer, True))) == {"axis_mismatch"}
    in_floats = check(tmp_path, product(other, other, layer))
    assert (verdicts(in_floats), models.rules(in_floats, notes=True)) == (set(), {"axis_mismatch"})


@pytest.mark.parametrize(("axis", "expected"), [(1, set()), (0, {"axis_mismatch"})])
def test_scales_follow_a_weight_through_a_transpose(tmp_path, axis, expected):
    graph = f"""g () => (int8[2, 2] y) {{
        w = DequantizeLinear<axis = 0>(q, s, z) t = Transpose(w) y = QuantizeLinear<axis = {axis}>(t, s, z) }}"""
    model = parse(graph, q=np.int8([[1, 127], [127, 1]]), s=np.float32([1, 2]), z=np.int8([0, 0]))
    assert verdicts(check(tmp_path, model)) == expected


def test_a_square_convolution_with_the_wrong_axis(tmp_path):
    model = SCHEMES["channels"]()
    set_attribute(models.node(model, "conv2.weight_DequantizeLinear"), "axis", 1)
    assert verdicts(check(tmp_path, model)) == {"axis_mismatch"}


@pytest.mark.parametrize("layer", ["conv2", "fc"])
@pytest.mark.parametrize(
    ("ratio", "expected"), [(1.009, set()), (1.011, {"bias_scale_mismatch"}), (0.5, {"bias_scale_mismatch"})]
)
def test_the_bias_scale_on_one_channel(tmp_path, layer, ratio, expected):
    model, name = SCHEMES["channels"](), f"{layer}.bias_quantized_scale"
    assert verdicts(check(tmp_path, put(model, name, models.values(model, name)[-1] * ratio))) == expected


def biased(bias_scale, weight_scale, layer="Conv", codes=(5, 7), bias_type=np.int32, after="Identity", inputs=""):
    graph = f"""g (uint8[1, 2, 1, 1] x {inputs}) => (float[1, 2, 1, 1] y) {{
        a = DequantizeLinear(x, xs) w = DequantizeLinear<axis = {int(layer != "Conv")}>(q, ws)
        b = DequantizeLinear<axis = 0>(c, bs) o = {layer}(a, w, b) y = {after}(o) }}"""
    arrays = {"xs": np.float32(1e-5), "q": np.ones((2, 2, 1, 1), np.int8), "c": np.array(codes, bias_type)}
    model = parse(graph, ws=np.float32(weight_scale), bs=np.float32(bias_scale), **arrays)
    if inputs:
        model.graph.initializer.remove(models.initializer(model, "xs"))
    return model


@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("bias_scale", "weight_scale", "sound"),
    [
        (3e-11, 3e-6, True),
        (6e-11, 3e-6, False),
        ([3e-11, 3e-11], 3e-6, True),
        ([3e-11, 6e-11], 3e-6, False),
        (3e-11, [3e-6, 3e-6], True),
        (3e-11, [3e-6, 6e-6], False),
        ([3e-11, 6e-11], [3e-6, 6e-6], True),
    ],
)
def test_tiny_scales_scalar_or_vector(tmp_path, layer, bias_scale, weight_scale, sound):
    expected = set() if sound else {"bias_scale_mismatch"}
    assert verdicts(check(tmp_path, biased(bias_scale, weight_scale, layer))) == expected


def test_float16_bias_scales_are_as_near_as_their_type_allows(tmp_path):
    source = models.edit(models.cnn(), "conv2.weight", lambda weight: weight / 100)
    model = models.static(models.float16(source, keep_io_types=False), per_channel=True)
    assert 0 < models.values(model, "conv2.bias_quantized_scale").min() < 2e-6
    assert verdicts(check(tmp_path, model)) == set()
    models.edit(model, "conv2.bias_quantized_scale", lambda scales: scales * 2)
    assert verdicts(check(tmp_path, model)) == {"bias_scale_mismatch"}


@pytest.mark.parametrize(("spread", "expected"), [(0, set()), (1, {"bias_scale_mismatch"})])
def test_fused_layers_can_share_only_a_bias_of_zeros(tmp_path, spread, expected):
    source = models.edit(models.cnn(), "conv1.bias", lambda bias: bias * spread)
    models.node(source, "/conv2/Conv").input[2] = "conv1.bias"
    assert verdicts(check(tmp_path, models.static(source, quant_format="QOperator"))) == expected


def test_a_narrow_bias_has_a_scale_of_its_own(tmp_path):
    for dtype in (np.int8, np.int16):
        assert check(tmp_path, biased(0.5, 1, codes=(5, np.iinfo(dtype).max), bias_type=dtype)).findings == ()


def test_a_scale_that_is_not_constant_is_unchecked(tmp_path):
    result = check(tmp_path, biased(1, 1, inputs=", float xs"))
    assert (verdicts(result), result.incomplete) == (set(), True)
    assert [entry["subject"] for entry in result.facts["unchecked"]] == ["xs", "c"]


def test_an_unknown_quantized_operator_is_unchecked(tmp_path):
    result = check(tmp_path, parse("g (float[2] x) => (float[2] y) { [experts] y = com.microsoft.QMoE(x) }"))
    assert (models.rules(result, notes=True), result.incomplete) == ({"invariant_unchecked"}, True)
    assert result.facts["unchecked"][0]["subject"] == "experts"


def test_a_bias_zero_point(tmp_path):
    model = put(SCHEMES["channels"](), "fc.bias_quantized_zero_point", 1)
    assert verdicts(check(tmp_path, model)) == {"bias_zero_point_nonzero"}


@pytest.mark.parametrize("scheme", ["channels", "qoperator"])
@pytest.mark.parametrize(
    ("code", "sound"), [(2147269007, True), (2**31 - 1, False), (2**31 - 128, False), (-(2**31), False)]
)
def test_a_saturated_bias(tmp_path, scheme, code, sound):
    result = check(tmp_path, put(SCHEMES[scheme](), "conv2.bias_quantized", code), models.cnn())
    assert verdicts(result) == (set() if sound else {"bias_saturated"})


def test_a_saturated_int16_bias(tmp_path):
    assert verdicts(check(tmp_path, biased(1e-5, 1, codes=(5, 32767), bias_type=np.int16))) == {"bias_saturated"}


@pytest.mark.parametrize(
    ("bias", "expected"), [(-0.1, "bias_saturated?"), (1e-6, "bias_saturated?"), (0.1, "bias_saturated")]
)
def test_a_dead_channel_loses_only_a_positive_bias(tmp_path, bias, expected):
    faint = np.where(np.arange(16) == 15, 1e-14, 1).reshape(16, 1, 1, 1)
    source = put(models.edit(models.cnn(), "conv2.weight", lambda weight: weight * faint), "conv2.bias", bias)
    model = models.static(source, per_channel=True, extra_options={"QDQDisableWeightAdjustForInt32Bias": True})
    put(model, "conv2.bias_quantized", -(2**31))  # as quantizers that do not clip leave it, whatever its sign
    assert verdicts(check(tmp_path, model, source)) == {expected}


def test_parameters_in_constant_nodes_and_subgraphs(tmp_path):
    model = parse(
        """g (bool c, int8[2] x) => (float[2] y) { s = Constant<value_float = 0.0>()
            y = If(c) <then_branch = t () => (float[2] p) { p = DequantizeLinear(x, s) },
                       else_branch = e () => (float[2] q) { q = Cast<to = 1>(x) }> }"""
    )
    assert verdicts(check(tmp_path, model)) == {"scale_zero"}


def using(node, values, dtype=np.float16):
    model = parse(f"g (float16[4] x, bool[4] c) => (float16[4] y) {{ y = {node} }}")
    model.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), "k"))
    return model


@pytest.mark.parametrize(
    ("node", "values", "alone", "beside_a_finite_source"),
    [
        ("Add(x, k)", [0, 1, 2, 3], None, None),
        ("Add(x, k)", [0, 1, 2, np.nan], "", ""),
        ("Add(x, k)", [0, 1, 2, -np.inf], "", ""),
        ("Div(x, k)", np.inf, "", ""),
        ("Mul(x, k)", -np.inf, "?", ""),
        ("Add(x, k)", [0, 0, -np.inf, -np.inf], None, "?"),
        ("Where(c, x, k)", -np.inf, None, "?"),
        ("Min(x, k)", np.inf, None, "?"),
        ("Where(c, x, k)", np.nan, "?", ""),
    ],
)
def test_values_that_are_not_finite(tmp_path, node, values, alone, beside_a_finite_source):
    model = using(node, values)
    finite = using(node, np.nan_to_num(values, posinf=1e9, neginf=-1e9), np.float32)
    for source, mark in ((None, alone), (finite, beside_a_finite_source), (using(node, values, np.float32), None)):
        assert verdicts(check(tmp_path, model, source)) == (set() if mark is None else {f"value_not_finite{mark}"})


def test_a_large_float_tensor_is_read_only_without_a_source(tmp_path):
    source = models.mlp(widths=(64, 2048, 16))
    model = put(models.mlp(widths=(64, 2048, 16)), "dense1.weight", np.nan)
    assert verdicts(check(tmp_path, model)) == {"value_not_finite"}
    assert verdicts(check(tmp_path, model, source)) == set()
    assert models.check(tmp_path, model, source, only=["weights"]).ok is False
