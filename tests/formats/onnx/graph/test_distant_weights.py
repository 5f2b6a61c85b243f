"""Weights that are far from the layer that uses them: in a function, folded across a Concat, or behind a long chain."""

import numpy as np
import onnx.inliner
import pytest
from onnx import numpy_helper

from tests.support import models
from tests.support.graph_pairs import IMAGE, graph, runs_differently, weights

DENSE = '<domain: "local", opset_import: ["": 21]> Dense (v, m) => (r) { p = MatMul(v, m) r = Tanh(p) }'
HOLDER = (
    '<domain: "local", opset_import: ["": 21]> Dense (v) => (r) { m = Constant<value=float {0}>() r = MatMul(v, m) }'
)
RESULT = "float[N, T, 8] y"
NORM = {
    "gain": weights(8, seed=2, mean=1.5),
    "shift": weights(8, seed=3),
    "mean": weights(8, seed=4),
    "variance": weights(8, seed=5, mean=2, spread=0.3),
}
KERNELS = {"wa": weights(4, 4, 3, 3), "wb": weights(4, 4, 3, 3, seed=1)}


def check(folder, model, source):
    return models.check(folder, model, source, only=("weights", "graph"))


def assert_verified(report):
    assert [finding for finding in report.findings if finding.severity != "note"] == []
    assert report.step("weights").facts["verified_fraction"] == 1
    assert report.step("graph").facts["compared_fraction"] == 1


def passed_to_a_function():
    body = "a = local.Dense(x, w) y = local.Dense(a, w2)"
    return graph(body, outputs=RESULT, functions=DENSE, w=weights(8, 8), w2=weights(8, 8, seed=1))


def held_by_a_function():
    model = graph("y = local.Dense(x)", outputs=RESULT, functions=HOLDER)
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(weights(8, 8)))
    return model


@pytest.mark.parametrize("build", [passed_to_a_function, held_by_a_function])
def test_weights_in_an_inlined_function(tmp_path, build):
    def quantized():
        return models.dynamic(models.preprocessed(onnx.inliner.inline_local_functions(build())))

    assert_verified(check(tmp_path, quantized(), build()))
    damaged = quantized()
    codes = next(tensor.name for tensor in damaged.graph.initializer if len(tensor.dims) == 2)
    assert not check(tmp_path, models.edit(damaged, codes, np.transpose), build()).step("weights").ok


def folded_across_concat(halves):
    """Two convolutions, each with the given channels of the BatchNormalization folded in."""
    factor = NORM["gain"] / np.sqrt(NORM["variance"] + np.float32(1e-5))
    bias = NORM["shift"] - NORM["mean"] * factor
    arrays = {}
    for name, half in zip("ab", halves, strict=True):
        arrays[f"w{name}"] = KERNELS[f"w{name}"] * factor[half, None, None, None]
        arrays[f"b{name}"] = bias[half]
    body = "a = Conv(x, wa, ba) b = Conv(x, wb, bb) n = Concat<axis=1>(a, b) y = Relu(n)"
    return graph(body, IMAGE, "float[N, 8, 4, 4] y", **arrays)


def test_batch_norm_folded_across_a_concat(tmp_path):
    normalized = "c = Concat<axis=1>(a, b) n = BatchNormalization(c, gain, shift, mean, variance) y = Relu(n)"
    source = graph(f"a = Conv(x, wa) b = Conv(x, wb) {normalized}", IMAGE, "float[N, 8, 4, 4] y", **KERNELS, **NORM)
    halves = (slice(0, 4), slice(4, 8))
    right = folded_across_concat(halves)
    crossed = folded_across_concat(halves[::-1])

    assert not runs_differently(right, source)
    assert_verified(check(tmp_path, models.static(right, per_channel=True), source))
    assert not check(tmp_path, models.static(crossed, per_channel=True), source).ok


def behind_transposes(count, *, quantized):
    chain = " ".join(f"t{index + 1} = Transpose(t{index})" for index in range(count))
    body = f"{chain} y = MatMul(x, t{count})"
    weight = weights(8, 8)
    if not quantized:
        return graph(body, t0=weight)
    scale = np.abs(weight).max() / np.float32(127)
    codes = np.rint(weight / scale).astype(np.int8)
    return graph(f"t0 = DequantizeLinear(codes, scale) {body}", codes=codes, scale=scale)


@pytest.mark.parametrize("kept", [0, 300])
def test_a_weight_behind_300_transposes(tmp_path, kept):
    source = behind_transposes(300, quantized=False)
    assert_verified(check(tmp_path, behind_transposes(kept, quantized=True), source))
    assert not check(tmp_path, behind_transposes(kept + 1, quantized=True), source).ok


@pytest.mark.parametrize("factor", [1, 2])
def test_a_factor_in_each_of_many_narrow_layers_is_not_explained_away(tmp_path, factor):
    layers = [f"m{index} = MatMul(v{index}, w{index}) v{index + 1} = Relu(m{index})" for index in range(80)]
    floats = {f"w{index}": weights(8, 8, seed=index) for index in range(80)}
    body = f"v0 = Relu(x) {' '.join(layers)} y = Relu(v80)"
    decoders = " ".join(f"{name} = DequantizeLinear({name}_codes, {name}_scale)" for name in floats)
    stored = {}
    for name, weight in floats.items():
        scale = np.abs(weight).max() / np.float32(127)
        stored[f"{name}_codes"] = np.rint(weight / scale).astype(np.int8)
        stored[f"{name}_scale"] = scale * np.float32(factor)

    report = check(tmp_path, graph(f"{decoders} {body}", **stored), graph(body, **floats))

    assert report.step("weights").ok == (factor == 1)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_wrong_transpose_of_a_weight_is_named(tmp_path, quantized):
    model = behind_transposes(1, quantized=quantized)
    models.node(model, "t1").attribute.append(onnx.helper.make_attribute("perm", [0, 1]))
    (finding,) = check(tmp_path, model, behind_transposes(1, quantized=False)).step("weights").findings
    assert finding.message.startswith("in y, through t1")


def test_a_shift_that_was_fused_into_a_norm_does_not_excuse_the_next_bias(tmp_path):
    arrays = {"gain": NORM["gain"], "shift": NORM["shift"], "w": weights(8, 8)}
    bias = weights(8, seed=6)
    layer = "p = MatMul(s, w) y = Add(p, bias)"
    source = graph(f"n = LayerNormalization(x, gain) s = Add(n, shift) {layer}", bias=bias, **arrays)
    merged = graph(f"s = LayerNormalization(x, gain) {layer}", bias=bias + arrays["shift"] @ arrays["w"], **arrays)
    fused = f"s = LayerNormalization(x, gain, shift) {layer}"

    assert check(tmp_path, graph(fused, bias=bias, **arrays), source).ok
    assert not check(tmp_path, graph(fused, bias=-bias, **arrays), source).ok
    assert "tensor_changed" not in models.rules(check(tmp_path, merged, source))
