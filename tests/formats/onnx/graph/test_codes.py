"""Faults in how activations travel as codes, and others that seeded values alone do not show.

onnxruntime says which of them do harm.
"""

import numpy as np
import pytest

from tests.support import graphs, models
from tests.support.graph_pairs import graph, weights

W = weights(8, 8)
FACTORS = np.geomspace(0.5, 2, 8, dtype=np.float32)


def rounded(name, values):
    scale = np.float32(np.abs(values).max() / 127)
    return {f"{name}_codes": np.rint(values / scale).astype(np.int8), f"{name}_scale": scale}


NUMBERS = {"s": 0.04, "t": 0.12, "half": 0.5, "nil": 0, "forty": 40, "most": 65504, "fine": 0.5 / 127}
ARRAYS = {
    **{name: np.float32(number) for name, number in NUMBERS.items()},
    "z": np.int8(0),
    "below": np.int8(-40),
    "middle": np.uint8(128),
    "bottom": np.uint8(0),
    "c127": np.int8(127),
    "c60": np.int8(60),
    "pads": np.array([0, 1, 0, 0, 1, 0]),
    "w": W,
    "factors": FACTORS,
    **rounded("w", W),
    **rounded("v", W / FACTORS[:, None]),
}


def judged(folder, model, source, loudness=1):
    """Give whether the model is harmed, the run's status, and the rules of its errors."""
    source, model = (graph(body, outputs="float[N, M, 8] y", **ARRAYS) for body in (source, model))
    feeds = {"x": loudness * models.samples(source, 1)[0]["x"]}
    found, expected = (graphs.run(each, feeds, optimize=False)[0] for each in (model, source))
    report = models.check(folder, model, source)
    errors = {finding.rule for finding in report.findings if finding.severity == "error"}
    is_harmed = not np.sum((found - expected) ** 2) < 0.01 * np.sum(expected**2)
    return is_harmed, errors or ("partial" if any(step.incomplete for step in report.steps) else "success")


SOUND = (False, "success")
DIFFERS = (True, {"graph_differs"})
MISMATCH = (True, {"qdq_mismatch"})
UNPROVEN = (True, "partial")
LAYER = " d = DequantizeLinear(w_codes, w_scale, z) y = MatMul(a, d)"


@pytest.mark.parametrize(
    ("in_floats", "on_codes", "zero", "expected"),
    [
        ("Relu(x)", "Relu(q)", "z", SOUND),
        ("Relu(x)", "Relu(q)", "below", DIFFERS),
        ("Pad(x, pads)", "Pad(q, pads)", "z", SOUND),
        ("Pad(x, pads)", "Pad(q, pads, middle)", "middle", SOUND),
        ("Pad(x, pads)", "Pad(q, pads)", "middle", DIFFERS),
        ('Pad<mode="edge">(x, pads)', 'Pad<mode="edge">(q, pads)', "middle", SOUND),
        ("Abs(x)", "Abs(q)", "z", SOUND),
        ("Abs(x)", "Abs(q)", "middle", DIFFERS),
        ("Identity(x)", "Cast<to=3>(q)", "z", SOUND),
        ("Max(x, x)", "Max(q, q)", "middle", SOUND),
    ],
)
def test_an_operator_on_codes_must_commute_with_their_zero_point(tmp_path, in_floats, on_codes, zero, expected):
    model = f"q = QuantizeLinear(x, s, {zero}) r = {on_codes} a = DequantizeLinear(r, s, {zero})" + LAYER
    assert judged(tmp_path, model, f"a = {in_floats} y = MatMul(a, w)") == expected


@pytest.mark.parametrize(
    ("decoding", "expected"),
    [
        ("a = Cast<to=1>(q)", DIFFERS),
        ("c = Cast<to=1>(q) a = Mul(c, s)", SOUND),
        ("c = Cast<to=1>(q) a = Mul(c, t)", DIFFERS),
        ("c = Cast<to=6>(q) a = DequantizeLinear(c, s)", SOUND),
        ("c = Cast<to=6>(q) a = DequantizeLinear(c, t)", MISMATCH),
        ("c = Cast<to=2>(q) a = DequantizeLinear(c, s, bottom)", DIFFERS),
        ("n = Shape(q) r = Reshape(q, n) a = DequantizeLinear(r, s, z)", SOUND),
    ],
)
def test_codes_are_no_values_until_they_are_scaled(tmp_path, decoding, expected):
    assert judged(tmp_path, f"q = QuantizeLinear(x, s, z) {decoding}" + LAYER, "y = MatMul(x, w)") == expected


@pytest.mark.parametrize("join", ["Concat<axis=1>({}, {})", "Max({}, {})", "Where(b, {}, {})"])
@pytest.mark.parametrize(
    ("second", "read", "expected"), [("s", "s", SOUND), ("t", "s", MISMATCH), ("s", "t", MISMATCH)]
)
def test_codes_that_are_joined_need_one_scale(tmp_path, join, second, read, expected):
    start = "n = Neg(x) b = Less(x, nil) "
    model = f"q = QuantizeLinear(x, s, middle) p = QuantizeLinear(n, {second}, middle) r = {join.format('q', 'p')} "
    model += f"a = DequantizeLinear(r, {read}, middle)" + LAYER
    assert judged(tmp_path, start + model, start + f"a = {join.format('x', 'n')} y = MatMul(a, w)") == expected


def product(zero="qz", cast="c = Cast<to=1>(i)"):
    return f"i = MatMulInteger(q, w_codes, {zero}, z) {cast} m = Mul(qs, w_scale) y = Mul(c, m)"


@pytest.mark.parametrize(
    ("before", "reading", "expected"),
    [
        ("Identity", product(), SOUND),
        ("Identity", product('""'), MISMATCH),
        ("Identity", product("bottom"), MISMATCH),
        ("Relu", product('""'), SOUND),
        ("Relu", product("middle"), MISMATCH),
        ("Identity", "a = DequantizeLinear(q, qs, qz)" + LAYER, SOUND),
        ("Identity", "a = DequantizeLinear(q, qs)" + LAYER, MISMATCH),
        ("Identity", "a = DequantizeLinear(q, t, qz)" + LAYER, MISMATCH),
        ("Identity", product(cast="j = Cast<to=3>(i) c = Cast<to=1>(j)"), UNPROVEN),
        ("Identity", product(cast="j = Cast<to=10>(i) c = Cast<to=1>(j)"), (False, "partial")),  # 8 terms fit
    ],
)
def test_dynamic_codes_are_read_with_what_was_computed_for_them(tmp_path, before, reading, expected):
    model = f"r = {before}(x) q, qs, qz = DynamicQuantizeLinear(r) {reading}"
    assert judged(tmp_path, model, f"r = {before}(x) y = MatMul(r, w)") == expected


@pytest.mark.parametrize(("residual", "expected"), [("x", SOUND), ("m", DIFFERS), ("a", DIFFERS)])
def test_smoothing_factors_must_not_reach_a_residual(tmp_path, residual, expected):
    model = "m = Mul(x, factors) q = QuantizeLinear(m, s, z) a = DequantizeLinear(q, s, z) "
    model += f"d = DequantizeLinear(v_codes, v_scale, z) p = MatMul(a, d) y = Add(p, {residual})"
    assert judged(tmp_path, model, "p = MatMul(x, w) y = Add(p, x)") == expected


@pytest.mark.parametrize(("code", "expected"), [("c127", SOUND), ("c60", DIFFERS)])
def test_a_quantized_number_beside_a_rewrite_is_compared(tmp_path, code, expected):
    model = f"e = Erf(x) h = DequantizeLinear({code}, fine, z) g = Mul(e, h) a = Add(g, nil)" + LAYER
    assert judged(tmp_path, model, "e = Erf(x) a = Mul(e, half) y = MatMul(a, w)") == expected


@pytest.mark.parametrize(
    ("source", "model", "expected"),
    [
        ("Identity(x)", "Min(x, forty)", UNPROVEN),
        ("Identity(x)", 'Clip(x, "", forty)', UNPROVEN),
        ("Relu(x)", "Clip(x, nil, forty)", UNPROVEN),
        ("Min(x, forty)", "Identity(x)", UNPROVEN),
        ("Identity(x)", "Where(b, nil, x)", UNPROVEN),
        ("Min(x, forty)", 'Clip(x, "", forty)', SOUND),
        ("Relu(x)", "Max(x, nil)", SOUND),
        ("Identity(x)", "Min(x, most)", SOUND),
        ("Identity(e)", "Clip(e, nil, forty)", SOUND),
    ],
)
def test_a_bound_that_seeded_values_do_not_reach_is_not_thereby_harmless(tmp_path, source, model, expected):
    def body(line):
        needed = {"(b": "b = Greater(x, forty) ", "(e": "e = Sigmoid(x) "}
        return "".join(node for name, node in needed.items() if name in line) + f"a = {line} "

    assert judged(tmp_path, body(model) + LAYER, body(source) + "y = MatMul(a, w)", np.float32(100)) == expected


def test_a_small_number_may_be_rounded_to_nothing(tmp_path):
    source = "e = Abs(x) a = Add(e, fine) y = MatMul(a, w)"
    assert judged(tmp_path, "e = Abs(x) h = DequantizeLinear(z, s, z) a = Add(e, h)" + LAYER, source) == SOUND
