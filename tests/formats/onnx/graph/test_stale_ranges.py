"""A rewrite that is equal in floats, but shifts or scales a value on its way through a fixed range."""

import numpy as np
import pytest

from tests.support import graphs, models
from tests.support.graph_pairs import graph, weights

NUMBERS = {"two": 2, "eight": 8, "hundred": 100, "tiny": 0.01, "step": 4 / 127, "wide": 32 / 127, "one": 1}
ARRAYS = {
    **{name: np.float32(number) for name, number in NUMBERS.items()},
    "zero": np.int8(0),
    "w": weights(8, 8),
    "bias": weights(8, seed=1),
    "gain": weights(8, seed=2, mean=1, spread=0.1),
    "each": np.geomspace(1, 50, 8, dtype=np.float32),
    "rows": np.array([-1, 8]),
    "last": np.array([-1]),
}


def held(name, value, scale="step"):
    """Round a value on a range of -4 to 4, or with `wide` on one of -32 to 32."""
    return (
        f"{name}_codes = QuantizeLinear({value}, {scale}, zero) {name} = DequantizeLinear({name}_codes, {scale}, zero) "
    )


def built(body):
    return graph(body, outputs="float[N, T, 8] y", **ARRAYS)


def verdict(folder, model, source):
    step = models.check(folder, model, source, only=("weights", "graph")).step("graph")
    return [finding.rule for finding in step.findings], step


def is_harmed(model, source):
    """Rounding on a range that suits leaves some 40 dB."""
    (feeds,) = models.samples(source, 1)
    found, expected = (graphs.run(each, feeds, optimize=False)[0] for each in (model, source))
    return np.sum((found - expected) ** 2) > 0.01 * np.sum(expected**2)


SOFTMAX = "y = Softmax(x)"
NORM = "y = LayerNormalization(x, gain)"
LAYER = "y = MatMul(x, w)"
KNOWN = held("a", "x")
SHOWN = {
    "shift before Softmax": (SOFTMAX, KNOWN + "moved = Add(a, eight)" + held(" b", "moved") + "y = Softmax(b)"),
    "shift before a norm": (NORM, KNOWN + "moved = Sub(a, eight)" + held(" b", "moved") + NORM.replace("x", "b")),
    "factor": (LAYER, KNOWN + "moved = Mul(eight, a)" + held(" b", "moved") + "c = Div(b, eight) y = MatMul(c, w)"),
    "small factor": (LAYER, KNOWN + "moved = Mul(a, tiny)" + held(" b", "moved") + "c = Div(b, tiny) y = MatMul(c, w)"),
    "range behind it": (
        LAYER,
        "moved = Mul(x, eight)" + held(" b", "moved") + "c = Div(b, eight)" + held(" d", "c") + "y = MatMul(d, w)",
    ),
    "across a Transpose": (
        SOFTMAX,
        KNOWN + "moved = Add(a, eight) t = Transpose(moved)" + held(" b", "t") + "c = Transpose(b) y = Softmax(c)",
    ),
}
NOT_SHOWN = {
    "no other range": (SOFTMAX, "moved = Add(x, eight)" + held(" b", "moved") + "y = Softmax(b)"),
    "half is cut": (
        LAYER,
        KNOWN + "moved = Mul(a, two) n = Neg(moved)" + held(" b", "n") + "c = Div(b, two) d = Neg(c) y = MatMul(d, w)",
    ),
    "a factor for each channel": (
        LAYER,
        KNOWN + "moved = Mul(a, each)" + held(" b", "moved") + "c = Div(b, each) r = Identity(c) y = MatMul(r, w)",
    ),
    "behind a layer": (LAYER, "moved = Mul(x, eight) p = MatMul(moved, w)" + held(" b", "p") + "y = Div(b, eight)"),
    "a shift that is computed": (
        SOFTMAX,
        "s = ReduceL1(x, last) moved = Add(x, s)" + held(" b", "moved") + "y = Softmax(b)",
    ),
}


@pytest.mark.parametrize("name", SHOWN)
def test_another_range_of_the_same_values_shows_that_one_was_not_moved(tmp_path, name):
    source, model = map(built, SHOWN[name])
    assert is_harmed(model, source)
    rules, step = verdict(tmp_path, model, source)
    assert (rules, step.findings[0].subject) == (["range_stale"], "moved")


def test_the_message_gives_both_ranges(tmp_path):
    source, model = map(built, SHOWN["shift before Softmax"])
    assert verdict(tmp_path, model, source)[1].findings[0].message == (
        "Add moved shifts or scales values that QuantizeLinear b_codes then holds between -4.031 and 4; "
        "expected about 3.969 to 12, going by the range of a_codes"
    )


@pytest.mark.parametrize("name", NOT_SHOWN)
def test_a_range_that_nothing_vouches_for_leaves_the_graphs_uncompared(tmp_path, name):
    source, model = map(built, NOT_SHOWN[name])
    assert is_harmed(model, source) or name == "half is cut"
    rules, step = verdict(tmp_path, model, source)
    assert (rules, step.findings[0].subject, step.incomplete) == (["graph_not_compared"], "moved", True)


@pytest.mark.parametrize("name", ["factor", "range behind it"])
def test_a_range_that_was_moved_with_its_values_is_sound(tmp_path, name):
    source, model = SHOWN[name]
    source, model = built(source), built(model.replace(held(" b", "moved"), held(" b", "moved", "wide")))
    assert not is_harmed(model, source)
    assert verdict(tmp_path, model, source)[0] == []


@pytest.mark.parametrize("quant_format", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("source", "rewritten"),
    [
        (
            "a = MatMul(x, w) b = Add(a, bias) c = Add(b, x) y = MatMul(c, w)",
            "f = Reshape(x, rows) a = Gemm(f, w, bias) b = Add(a, f) c = MatMul(b, w) s = Shape(x) y = Reshape(c, s)",
        ),
        ("a = MatMul(x, w) b = Div(a, eight) y = Softmax(b)", "a = Mul(x, eighth) b = MatMul(a, w) y = Softmax(b)"),
        (
            "a = MatMul(x, w) b = Gelu(a) y = MatMul(b, w)",
            "a = MatMul(x, w) b = Div(a, root) c = Erf(b) d = Add(c, one) e = Mul(a, d) "
            "f = Mul(e, half) y = MatMul(f, w)",
        ),
    ],
    ids=["flattened", "a factor moved", "spelt out"],
)
def test_a_model_that_was_rewritten_and_then_calibrated_is_sound(tmp_path, source, rewritten, quant_format):
    numbers = {name: np.float32(number) for name, number in (("eighth", 1 / 8), ("root", 2**0.5), ("half", 0.5))}
    source, model = (graph(body, outputs="float[N, T, 8] y", **ARRAYS, **numbers) for body in (source, rewritten))
    model = models.static(model, quant_format=quant_format, activation_type="QUInt8")
    assert verdict(tmp_path, model, source)[0] == []
