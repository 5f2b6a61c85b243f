"""Ranges that erase a signal, made by onnxruntime's quantizer from graphs that invite them."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support import graphs, models
from tests.support.graphs import parse, verdicts
from tests.support.specimens import attention, detector

FORMATS = [{"quant_format": "QDQ"}, {"quant_format": "QOperator", "activation_type": "QUInt8"}]
SYMMETRIC = {"ActivationSymmetric": True}


def check(folder, model, source=None):
    """With a source, it is the graph step that holds a range against the Relu that it stands in for."""
    return models.check(folder, model, source, only=["graph" if source else "invariants"]).steps[0]


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize(
    ("mask", "expected"), [(-20, set()), (-10000, {"attention_scores_erased"}), (-3e38, {"attention_scores_erased"})]
)
def test_a_quantized_mask(tmp_path, options, mask, expected):
    assert verdicts(check(tmp_path, models.static(attention(mask), **options))) == expected


@pytest.mark.parametrize(
    "options", [{"nodes_to_exclude": ["/mask/Add", "/scores/Softmax"]}, {"activation_type": "QInt16"}]
)
def test_the_remedies_for_a_mask(tmp_path, options):
    assert verdicts(check(tmp_path, models.static(attention(-10000), **options))) == set()


def test_a_mask_that_leaves_a_few_steps_is_a_warning(tmp_path):
    source = models.edit(attention(-600), "factor", lambda factor: factor * 4)
    assert verdicts(check(tmp_path, models.static(source))) == {"attention_scores_erased?"}


def test_large_logits_of_a_classifier_are_no_error(tmp_path):
    b = models.Builder()
    b.node("Softmax", [b.node("MatMul", ["x", b.random("w", (16, 10), 200)], "fc")], "fc")
    model = models.static(b.model({"x": (TensorProto.FLOAT, [4, 16])}, "y", [4, 10]))
    assert verdicts(check(tmp_path, model)) == {"attention_scores_erased?"}


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize(
    ("pixels", "expected"), [(1, set()), (32, {"probabilities_collapsed?"}), (640, {"probabilities_collapsed"})]
)
def test_scores_beside_pixel_coordinates(tmp_path, options, pixels, expected):
    assert verdicts(check(tmp_path, models.static(detector(pixels), **options))) == expected


def test_the_remedy_for_a_detector(tmp_path):
    assert verdicts(check(tmp_path, models.static(detector(640), nodes_to_exclude=["/head/Concat"]))) == set()


@pytest.mark.parametrize("options", [*FORMATS, {"extra_options": SYMMETRIC}])
@pytest.mark.parametrize("prepare", [lambda model: model, models.preprocessed])
def test_relu_removed_or_kept_as_the_quantizer_does(tmp_path, options, prepare):
    source = models.cnn(batch_norm=True)
    result = check(tmp_path, models.static(prepare(source), **options), source)
    assert (result.findings, result.incomplete) == ((), False)


@pytest.mark.parametrize("options", FORMATS)
def test_a_range_that_lets_negative_values_pass(tmp_path, options):
    model = models.static(models.cnn(), **options)
    (zero,) = (
        t.name for t in model.graph.initializer if t.name.startswith("/conv2/") and t.name.endswith("zero_point")
    )
    models.edit(model, zero, lambda code: code + 100)
    result = check(tmp_path, model, models.cnn())
    assert verdicts(result) == {"clamp_removed"}
    assert result.findings[0].subject == "/conv2/Relu"
    assert verdicts(check(tmp_path, model)) == set()


@pytest.mark.parametrize(("shift", "expected"), [(0, set()), (100, {"clamp_removed"})])
def test_the_place_of_a_relu_is_found_without_names(tmp_path, shift, expected):
    model = models.edit(models.static(models.cnn()), "/conv2/Relu_out_zero_point", lambda zero: zero + shift)
    names = {node.output[0]: f"t{index}" for index, node in enumerate(model.graph.node[:-1])}
    for node in model.graph.node:
        node.name = ""
        for wires in (node.input, node.output):
            wires[:] = [names.get(name, name) for name in wires]
    result = check(tmp_path, model, models.cnn())
    assert (verdicts(result), result.incomplete) == (expected, False)


def test_a_relu_that_the_quantizer_drops_beside_another_reader(tmp_path):
    graph = (
        "g (float[4, 8] x) => (float[4, 8] y) { a = MatMul(x, w) [relu] r = Relu(a) b = MatMul(r, w) y = Add(a, b) }"
    )
    source = parse(graph, w=np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32))
    for options in FORMATS:
        model, (feeds,) = models.static(source, **options), models.samples(source, 1)
        wanted, found = (graphs.run(each, feeds, optimize=False)[0] for each in (source, model))
        faithful = np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)
        assert verdicts(check(tmp_path, model, source)) == (set() if faithful else {"clamp_removed"})


def without(model, name):
    node = models.node(model, name)
    for reader in model.graph.node:
        reader.input[:] = [node.input[0] if value == node.output[0] else value for value in reader.input]
    model.graph.node.remove(node)
    return model


@pytest.mark.parametrize(
    "quantize", [lambda m: models.static(m, extra_options=SYMMETRIC), models.dynamic, models.float16]
)
def test_a_relu_that_was_simply_dropped(tmp_path, quantize):
    model = without(quantize(models.mlp()), "/act2/Relu")
    assert graphs.run(model) is not None
    assert verdicts(check(tmp_path, model, models.mlp())) == {"clamp_removed"}


def clipped(body, scale=1.0):
    graph = f"g (float[2] x) => (float[2] y, float[2] side) {{ [mul] t = Mul(x, x) side = Neg(t) {body} }}"
    return parse(graph, low=np.float32(0), high=np.float32(6), s=np.float32(scale))


CLIP = "[clip] c = Clip(t, low, high) y = Exp(c)"


@pytest.mark.parametrize(("scale", "expected"), [(4 / 255, set()), (6 / 255, set()), (8 / 255, {"clamp_removed"})])
def test_the_upper_bound_of_a_clip(tmp_path, scale, expected):
    result = check(
        tmp_path, clipped("q = QuantizeLinear(t, s) d = DequantizeLinear(q, s) y = Exp(d)", scale), clipped(CLIP)
    )
    assert (verdicts(result), result.incomplete) == (expected, False)


def test_a_clamp_is_missed_although_no_seeded_value_reaches_its_bounds(tmp_path):
    body = "g (float[2] x) => (float[2] y) {{ t = {} y = Exp({}) }}"
    bounds = {"low": np.float32(-1000), "high": np.float32(1000)}
    for before, expected in (("Neg(x)", {"clamp_removed"}), ("Tanh(x)", set())):
        source = parse(body.format(f"{before} c = Clip(t, low, high)", "c"), **bounds)
        assert verdicts(check(tmp_path, parse(body.format(before, "t")), source)) == expected


@pytest.mark.parametrize(
    ("to", "square", "expected"),
    [(10, "Pow(h, two)", {"norm_in_float16?"}), (10, "Mul(h, h)", {"norm_in_float16?"}), (1, "Mul(h, h)", set())],
)
def test_a_norm_that_is_spelt_out_in_float16(tmp_path, to, square, expected):
    body = f"h = Cast<to={to}>(x) s = {square} m = ReduceMean(s) a = Add(m, tiny) r = Sqrt(a) d = Div(h, r)"
    kind = np.float16 if to == TensorProto.FLOAT16 else np.float32
    model = parse(f"g (float16[8] x) => (float[8] y) {{ {body} y = Cast<to=1>(d) }}", two=kind(2), tiny=kind(1e-4))
    assert verdicts(check(tmp_path, model)) == expected


def test_a_clamp_that_was_rewritten_passes(tmp_path):
    model = clipped("a = Max(t, low) b = Min(a, high) e = Exp(b) q = QuantizeLinear(e, s) y = DequantizeLinear(q, s)")
    result = check(tmp_path, model, clipped(CLIP))
    assert (result.findings, result.incomplete) == ((), False)


@pytest.mark.parametrize(("pixels", "expected"), [(1, set()), (640, {"probabilities_collapsed"})])
@pytest.mark.parametrize("other", ["/score/Sigmoid_out", "shape"])
def test_a_score_times_a_score_or_one_is_a_score(tmp_path, pixels, expected, other):
    source = models.replace(detector(pixels), "shape", np.float32(1.0001))
    reshape = models.node(source, "/score/Reshape")
    reshape.op_type, reshape.input[1] = "Mul", other
    assert verdicts(check(tmp_path, models.static(source))) == expected
