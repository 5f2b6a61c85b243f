"""Each rewrite is made rightly and wrongly. onnxruntime confirms which is which."""

from typing import NamedTuple

import numpy as np
import pytest

from tests.support import models
from tests.support.graph_pairs import IMAGE, TOKENS, assert_equal, difference, graph, runs_differently, step, weights

W = weights(8, 8)
ARRAYS = {
    "w": W,
    "w_turned": np.ascontiguousarray(W.T),
    "w2": weights(8, 8, seed=1),
    "w3": weights(8, 8, seed=2),
    "w4": weights(8, 8, seed=3),
    "bias": weights(8, seed=4),
    "gain": weights(8, seed=5, mean=1),
    "kernel": weights(4, 4, 3, 3),
    "qkv": np.hstack([W, weights(8, 8, seed=1), weights(8, 8, seed=2)]),
    "no_bias": np.zeros(24, np.float32),
    "half": np.float32(0.5),
    "one": np.float32(1),
    "two": np.float32(2),
    "root2": np.float32(2**0.5),
    "epsilon": np.float32(1e-5),
    "margins": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "last": np.array([-1]),
    "second": np.array([1]),
    "third": np.array([2]),
    "end": np.array([99]),
    "rows": np.array([-1, 8]),
    "heads": np.array([0, 0, 2, 4]),
    "merged": np.array([0, 0, 8]),
}
ATTENTION = """
    q = MatMul(x, w) k = MatMul(x, w2) v = MatMul(x, w3)
    qh = Reshape(q, heads) kh = Reshape(k, heads) vh = Reshape(v, heads)
    qt = Transpose<perm=[0, 2, 1, 3]>(qh) kt = Transpose<perm=[0, 2, 3, 1]>(kh) vt = Transpose<perm=[0, 2, 1, 3]>(vh)
    s = MatMul(qt, kt) d = Div(s, two) p = Softmax(d) c = MatMul(p, vt)
    ct = Transpose<perm=[0, 2, 1, 3]>(c) a = Reshape(ct, merged) y = MatMul(a, w4)
"""
NORM = """
    m = ReduceMean(x, last) c = Sub(x, m) s = Pow(c, two) v = ReduceMean(s, last) e = Add(v, epsilon) r = Sqrt(e)
    n = Div(c, r) g = Mul(n, gain) y = Add(g, bias)
"""
FLAT_LAYERS = """
    f = Reshape(x, rows) a = MatMul(f, w) r = Relu(a) b = MatMul(r, w2) t = {}(b) c = MatMul(t, w3) u = Relu(c)
    d = MatMul(u, w4) s = Shape(x) y = Reshape(d, s)
"""
POOL = "<kernel_shape=[3, 3], pads=[1, 1, 1, 1]"


class Rewrite(NamedTuple):
    source: str
    right: str
    wrong: str
    said: str
    inputs: str = TOKENS


REWRITES = {
    "axis respelt": Rewrite(
        "y = Softmax(x)", "y = Softmax<axis=2>(x)", "y = Softmax<axis=1>(x)", "Softmax y has axis 1; the source has -1"
    ),
    "division as a product": Rewrite(
        "y = Div(x, two)", "y = Mul(half, x)", "y = Mul(two, x)", "the model has Mul y where the source has Div y"
    ),
    "constant": Rewrite(
        "y = Add(x, one)",
        "c = Add(half, half) y = Add(x, c)",
        "y = Add(x, two)",
        "Add y reads the constant 2; the source reads the constant 1",
    ),
    "operands": Rewrite(
        "r = Relu(x) y = Sub(x, r)",
        "r = Relu(x) n = Neg(r) y = Add(n, x)",
        "r = Relu(x) y = Sub(r, x)",
        "Sub y takes its inputs in another order than the source",
    ),
    "node removed": Rewrite(
        "r = Softplus(x) a = Abs(r) y = Exp(a)",
        "r = Softplus(x) y = Exp(r)",
        "a = Abs(x) y = Exp(a)",
        "Abs a reads the input x; the source first passes it through Softplus r",
    ),
    "node inserted": Rewrite(
        "t = Tanh(x) y = MatMul(t, w)",
        "t = Tanh(x) c = Min(t, one) y = MatMul(c, w)",
        "t = Tanh(x) c = Min(t, half) y = MatMul(c, w)",
        "the result of Tanh t goes through Min c; the source uses it as it is",
    ),
    "edge behind a cast": Rewrite(
        "r = Relu(x) t = Tanh(r) y = Add(t, r)",
        "r = Relu(x) t = Tanh(r) c = Cast<to=1>(r) y = Add(t, c)",
        "r = Relu(x) t = Tanh(r) c = Cast<to=1>(x) y = Add(t, c)",
        "Add y reads the input x through Cast c; the source reads the result of Relu r",
    ),
    "slices merged": Rewrite(
        "a = Slice(x, second, end, last) y = Slice(a, second, end, last)",
        "y = Slice(x, third, end, last)",
        "y = Slice(x, second, last, last)",
        "the source first passes it through Slice a",
    ),
    "gelu fused": Rewrite(
        "a = Add(x, bias) d = Div(a, root2) e = Erf(d) p = Add(e, one) m = Mul(a, p) y = Mul(m, half)",
        "y = com.microsoft.BiasGelu(x, bias)",
        "a = Add(x, bias) y = com.microsoft.QuickGelu(a)",
        "the model has QuickGelu y where the source has Mul y",
    ),
    "normalization fused": Rewrite(
        NORM,
        "y = LayerNormalization(x, gain, bias)",
        "y = LayerNormalization<epsilon=0.1>(x, gain, bias)",
        "the model has LayerNormalization y (epsilon 0.1) where the source has Add y",
    ),
    "attention fused": Rewrite(
        ATTENTION,
        "a = com.microsoft.Attention<num_heads=2>(x, qkv, no_bias) y = MatMul(a, w4)",
        "a = com.microsoft.Attention<num_heads=4>(x, qkv, no_bias) y = MatMul(a, w4)",
        "Attention a (num_heads 4)",
    ),
    "heads that do not fit": Rewrite(
        ATTENTION,
        "a = com.microsoft.Attention<num_heads=2, scale=0.5>(x, qkv, no_bias) y = MatMul(a, w4)",
        "a = com.microsoft.Attention<num_heads=3>(x, qkv, no_bias) y = MatMul(a, w4)",
        "Attention a cannot run: 3 heads do not divide the width of 8",
    ),
    "factor moved across a layer": Rewrite(
        "h = Mul(x, half) a = MatMul(h, w) y = Tanh(a)",
        "a = MatMul(x, w) h = Mul(a, half) y = Tanh(h)",
        "a = MatMul(x, w) h = Mul(a, two) y = Tanh(h)",
        "the model has Mul h, MatMul a where the source has MatMul a, Mul h",
    ),
    "layers flattened": Rewrite(
        "a = MatMul(x, w) r = Relu(a) b = MatMul(r, w2) t = Tanh(b) c = MatMul(t, w3) u = Relu(c) y = MatMul(u, w4)",
        FLAT_LAYERS.format("Tanh"),
        FLAT_LAYERS.format("Erf"),
        "Erf t",
    ),
    "weight transposed": Rewrite(
        "y = Gemm<transB=1>(x, w)",
        "y = MatMul(x, w_turned)",
        "y = Gemm(x, w)",
        "Gemm y has transB 0; the source has 1",
        "float[N, 8] x",
    ),
    "gain of a layer": Rewrite(
        "y = Gemm<alpha=0.5>(x, w, bias)",
        "a = MatMul(x, w) h = Mul(a, half) y = Add(h, bias)",
        "y = Gemm(x, w, bias)",
        "Gemm y has alpha 1; the source has 0.5",
        "float[N, 8] x",
    ),
    "padding into a convolution": Rewrite(
        "p = Pad(x, margins) y = Conv(p, kernel)",
        'y = Conv<auto_pad="SAME_UPPER">(x, kernel)',
        "y = Conv<pads=[2, 2, 0, 0]>(x, kernel)",
        "Conv y has pads [2, 2, 0, 0]; the source has unset, and first passes the input through Pad p",
        IMAGE,
    ),
    "padding into an average": Rewrite(
        "p = Pad(x, margins) y = AveragePool<kernel_shape=[3, 3]>(p)",
        f"y = AveragePool{POOL}, count_include_pad=1>(x)",
        f"y = AveragePool{POOL}>(x)",
        "AveragePool y has pads [1, 1, 1, 1]",
        IMAGE,
    ),
    "padding into a maximum, which is right only behind a Relu": Rewrite(
        "c = Conv(x, kernel) r = Relu(c) p = Pad(r, margins) m = MaxPool<kernel_shape=[3, 3]>(p)"
        " q = Pad(c, margins) n = MaxPool<kernel_shape=[3, 3]>(q) y = Add(m, n)",
        f"c = Conv(x, kernel) r = Relu(c) m = MaxPool{POOL}>(r)"
        " q = Pad(c, margins) n = MaxPool<kernel_shape=[3, 3]>(q) y = Add(m, n)",
        f"c = Conv(x, kernel) r = Relu(c) m = MaxPool{POOL}>(r) n = MaxPool{POOL}>(c) y = Add(m, n)",
        "MaxPool n has pads [1, 1, 1, 1]",
        IMAGE,
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_right_rewrite_passes(tmp_path, name):
    rewrite = REWRITES[name]
    assert_equal(
        tmp_path, graph(rewrite.right, rewrite.inputs, **ARRAYS), graph(rewrite.source, rewrite.inputs, **ARRAYS)
    )


@pytest.mark.parametrize("name", REWRITES)
def test_a_wrong_rewrite_is_named(tmp_path, name):
    rewrite = REWRITES[name]
    model = graph(rewrite.wrong, rewrite.inputs, **ARRAYS)
    finding = difference(tmp_path, model, graph(rewrite.source, rewrite.inputs, **ARRAYS))
    assert rewrite.said in finding.message
    assert "On seeded inputs" in finding.message


def test_a_constant_that_the_weights_step_rejects_is_one_error(tmp_path):
    model, source = (graph("y = Mul(x, c)", c=np.float32(factor)) for factor in (2, 3))
    report = models.check(tmp_path, model, source, only=("weights", "graph"))
    assert [finding.severity for step in report.steps for finding in step.findings] == ["error", "note"]


@pytest.mark.parametrize(("bias_factor", "rules"), [(1, set()), (-1, {"tensor_changed"})])
def test_a_factor_on_the_query_may_move_into_fused_attention(tmp_path, bias_factor, rules):
    """As onnxruntime's optimizer does for Whisper, whose key has no bias."""
    arrays = {f"w{name}": weights(8, 8, seed=seed) for seed, name in enumerate("qkv")}
    arrays |= {
        "bq": weights(8, seed=4),
        "half": np.float32(0.5),
        "heads": np.array([0, 0, 2, 4]),
        "flat": np.array([0, 0, 8]),
    }
    projections = " ".join(f"{name} = MatMul(x, w{name})" for name in "qkv")
    heads = " ".join(
        f"{name}r = Reshape({name}, heads) {name}t = Transpose<perm={perm}>({name}r)"
        for name, perm in (("s", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    mixing = (
        "a = MatMul(st, kt) p = Softmax(a) m = MatMul(p, vt) j = Transpose<perm=[0, 2, 1, 3]>(m) y = Reshape(j, flat)"
    )
    source = graph(f"{projections} b = Add(q, bq) s = Mul(b, half) {heads} {mixing}", **arrays)
    joined = np.hstack([arrays[f"w{name}"] for name in "qkv"])
    bias = np.concatenate([arrays["bq"] * bias_factor, np.zeros(16)]).astype(np.float32)
    model = graph("y = com.microsoft.Attention<num_heads=2>(x, joined, bias)", joined=joined, bias=bias)

    report = models.check(tmp_path, model, source, only=("weights", "graph"))

    assert runs_differently(model, source) == bool(rules)
    assert models.rules(report) == rules


def test_softmax_changed_its_meaning_in_opset_13(tmp_path):
    old = graph("y = Softmax<axis=1>(x)", opset=11)
    assert difference(tmp_path, graph("y = Softmax<axis=1>(x)", opset=13), old).subject == "y"
    assert_equal(tmp_path, graph("y = Softmax(x)", opset=13), graph("y = Softmax<axis=2>(x)", opset=11))


def test_exchanged_inputs_are_named_although_the_layers_then_look_exchanged(tmp_path):
    body = "a = MatMul({}, w) b = MatMul({}, w2) r = Relu(a) y = Sub(r, b)"
    inputs = "float[N, 8] left, float[N, 8] right"
    source = graph(body.format("left", "right"), inputs, **ARRAYS)

    result = step(tmp_path, graph(body.format("right", "left"), inputs, **ARRAYS), source)

    assert [finding.message.partition(".")[0] for finding in result.findings] == [
        "MatMul a reads the input right; the source reads the input left",
        "MatMul b reads the input left; the source reads the input right",
    ]


def test_exchanged_outputs_are_named(tmp_path):
    outputs = "float[] low, float[] high"
    source = graph("low = Min(x, one) high = Max(x, one)", outputs=outputs, **ARRAYS)
    result = step(tmp_path, graph("high = Min(x, one) low = Max(x, one)", outputs=outputs, **ARRAYS), source)
    assert [finding.subject for finding in result.findings] == ["low", "high"]


def test_each_independent_fault_is_reported_once(tmp_path):
    body = "a = MatMul(x, w) t = {}(a) b = MatMul(t, w2) r = Add(b, a) c = MatMul(r, w3) s = {}(c) y = Add(s, r)"
    source = graph(body.format("Tanh", "Relu"), **ARRAYS)
    result = step(tmp_path, graph(body.format("Erf", "Abs"), **ARRAYS), source)
    assert [finding.subject for finding in result.findings] == ["t", "s"]


def test_a_threshold_that_only_long_inputs_reach_is_compared(tmp_path):
    body = "s = Shape<start=1, end=2>(x) m = Min(s, limit) f = Cast<to=1>(m) y = Mul(x, f)"
    result = step(tmp_path, graph(body, limit=np.array([64])), graph(body, limit=np.array([128])))
    assert [finding.subject for finding in result.findings] == ["m"]


def test_a_length_that_was_traced_into_the_source_is_found(tmp_path):
    body = "r = Reshape(x, traced) y = {}(r)"
    traced = np.array([1, 50, 8])
    result = step(tmp_path, graph(body.format("Erf"), traced=traced), graph(body.format("Tanh"), traced=traced))
    assert [(finding.rule, finding.subject) for finding in result.findings] == [("graph_differs", "y")]


@pytest.mark.parametrize(("factor", "rules"), [(1.0005, []), (1.005, ["graph_differs"])])
def test_a_change_below_the_spacing_of_float16_does_not_count(tmp_path, factor, rules):
    body = "a = Mul(x, factor) y = Relu(a)"
    result = step(tmp_path, graph(body, factor=np.float32(3 * factor)), graph(body, factor=np.float32(3)))
    assert [finding.rule for finding in result.findings] == rules


def test_fast_gelu_is_a_note(tmp_path):
    result = step(tmp_path, graph("y = com.microsoft.FastGelu(x)"), graph("y = Gelu(x)"))
    assert [(finding.rule, finding.severity) for finding in result.findings] == [("graph_approximated", "note")]


@pytest.mark.parametrize(
    ("source", "model"),
    [
        ("y = Sigmoid(x)", "y = HardSigmoid<alpha=0.16666667>(x)"),
        ("y = LeakyRelu<alpha=0.1>(x)", "y = LeakyRelu<alpha=0.1015625>(x)"),
        ("y = GlobalAveragePool(x)", "p = GlobalAveragePool(x) y = Mul(p, dpu)"),
    ],
)
@pytest.mark.parametrize(("producer", "rule"), [("quark.onnx", "graph_approximated"), ("other", "graph_differs")])
def test_the_arithmetic_of_amds_accelerators_is_a_note_if_quark_wrote_it(tmp_path, source, model, producer, rule):
    simulated = graph(model, IMAGE, dpu=np.float32(49 * 21 / 1024))
    simulated.producer_name = producer
    assert [finding.rule for finding in step(tmp_path, simulated, graph(source, IMAGE)).findings] == [rule]


def test_smaller_values_are_tried_although_all_sizes_are_fixed(tmp_path):
    body = "s = Mul(x, two) y = LayerNormalization<epsilon={}>(s, gain)"
    model, source = (graph(body.format(epsilon), "float[4, 8] x", **ARRAYS) for epsilon in (0.003, 0.00001))
    assert [finding.subject for finding in step(tmp_path, model, source).findings] == ["y"]


def test_a_table_of_few_positions_may_be_sliced_instead(tmp_path):
    """onnxruntime does this from O2 on. The two differ only for lengths at which the source does not run."""
    arrays = {"table": weights(77, 8), "zero": np.array(0), "one": np.array(1), "first": np.array([0])}
    length = "s = Shape(x) n = Gather(s, one) "
    source = graph(length + "r = Range(zero, n, one) p = Gather(table, r) y = Add(x, p)", **arrays)
    sliced = graph(length + "e = Unsqueeze(n, first) p = Slice(table, first, e) y = Add(x, p)", **arrays)
    assert_equal(tmp_path, sliced, source)


WINDOWS = {
    "subtracted": "l = Sub(column, n) b = Greater(row, l)",
    "compared": "l = Sub(column, row) b = Less(l, n)",
    "cut out": "o = Shape(scores) ones = Expand(one, o) t = Trilu<upper=0>(ones, n) b = Cast<to=9>(t)",
    "one position": "l = Sub(column, row) e = Equal(l, n) b = Not(e)",
}


def windowed(window, size):
    positions = "s = Shape(x) length = Gather(s, step) row = Range(start, length, step) column = Unsqueeze(row, second)"
    scores = " xt = Transpose<perm=[0, 2, 1]>(x) scores = MatMul(x, xt) "
    masked = " m = Where(b, scores, fill) p = Softmax(m) y = MatMul(p, x)"
    numbers = {"start": np.array(0), "step": np.array(1), "n": np.array(size), "fill": np.float32(-1e4)}
    return graph(positions + scores + window + masked, one=np.float32(1), second=np.array([1]), **numbers)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("size", "rule"), [(100, "graph_differs"), (1024, "graph_not_compared")])
def test_another_window_is_never_equal_however_long(tmp_path, window, size, rule):
    result = step(tmp_path, windowed(WINDOWS[window], size), windowed(WINDOWS[window], 4096))
    assert {finding.rule for finding in result.findings} == {rule}


def test_a_long_window_may_be_written_otherwise(tmp_path):
    assert_equal(tmp_path, windowed(WINDOWS["compared"], 4096), windowed(WINDOWS["subtracted"], 4096))
