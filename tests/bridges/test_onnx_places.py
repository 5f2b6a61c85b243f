"""Anonymous weights that keep their values, and stand in one another's place."""

import numpy as np
import pytest

from tests.bridges.exports import export, outcome, weights_step
from tests.support.chains import normal
from tests.support.conversions import messages

MATRICES = {f"w{part}": normal(16, 16, seed=seed) for seed, part in enumerate("qkvo")}
PROJECTIONS = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) {} y = MatMul(a, wo)"
SCORES = """t = Transpose(k) u = Mul(q, half) s = MatMul(u, t)
    m = Mul(s, half) c = Tanh(m) n = Add(c, x) z = Where(x, n, x) p = Softmax(z)"""
ATTENTIONS = {
    "fused": "a = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v)",
    "spelt out": f"{SCORES} a = MatMul(p, v)",
    "without rows of NaN": f"{SCORES} nan = IsNaN(p) r = Where(nan, half, p) a = MatMul(r, v)",
}


def block(tmp_path, body, order="qkvo"):
    """`order` gives the projection that each of the four places holds."""
    tensors = {
        f"layers.0.attn.{part}_proj.weight": MATRICES[f"w{held}"].T for held, part in zip("qkvo", order, strict=True)
    }
    return weights_step(tmp_path, export(body, MATRICES | {"half": 0.5}), tensors)


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(
    ("order", "misplaced"),
    [
        ("qkvo", {}),
        ("kqvo", {"k": "query", "q": "key"}),
        ("qvko", {"v": "key", "k": "value"}),
        ("okvq", {"o": "query"}),
        ("qkov", {"o": "value"}),
    ],
)
def test_each_projection_gives_the_attention_its_own_part(tmp_path, attention, order, misplaced):
    report = block(tmp_path, PROJECTIONS.format(ATTENTIONS[attention]), order)
    found = {finding.subject: finding.message.split()[-1] for finding in report.findings}
    assert found == {f"layers.0.attn.{name}_proj.weight": part for name, part in misplaced.items()}


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(PROJECTIONS.format("s = MatMul(k, v) a = MatMul(q, s)"), id="linear attention"),
        pytest.param(PROJECTIONS.format("a = com.microsoft.MultiHeadAttention(x, x, x, q, k, v)"), id="other inputs"),
        pytest.param(PROJECTIONS.format("s = Gemm(x, k, q) b = Softmax(s) a = Add(b, v)"), id="a term of the scores"),
        pytest.param(
            PROJECTIONS.format("size = Shape(v) r = Reshape(k, size) a = com.microsoft.MultiHeadAttention(q, r, x)"),
            id="a shape",
        ),
        pytest.param(
            PROJECTIONS.format(
                "size = Shape(v) r = Reshape(x, size) b = com.microsoft.MultiHeadAttention(q, r, x) a = Add(b, k)"
            ),
            id="the shape of a key that has no projection",
        ),
        pytest.param(
            "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) a = com.microsoft.MultiHeadAttention(q, k, v) "
            "o = MatMul(a, wo) p = Softmax(x) y = MatMul(p, o)",
            id="pooling",
        ),
    ],
)
def test_other_uses_of_a_projection_are_no_fault(tmp_path, body):
    assert outcome(block(tmp_path, body)) == "verified"


def stack(tmp_path, body, name="layers.{}.attn.fc.weight", shape=(16, 16)):
    values = [1 + normal(*shape, seed=seed) for seed in range(3)]
    model = export(body, {f"w{index}": each.T for index, each in enumerate(values)})
    return weights_step(tmp_path, model, {name.format(index): each for index, each in enumerate(values)})


SWAPPED = "a = MatMul(x, w0) b = MatMul(a, w2) y = MatMul(b, w1)"


@pytest.mark.parametrize(
    ("body", "is_sound"),
    [
        ("a = MatMul(x, w0) b = MatMul(a, w1) y = MatMul(b, w2)", True),
        (SWAPPED, False),
        ("a = MatMul(x, w0) b = MatMul(a, w2) c = Add(a, b) y = MatMul(c, w1)", False),
        ("a = MatMul(x, w0) b = MatMul(a, w2) c = Add(b, a) y = MatMul(c, w1)", False),
        ("a = MatMul(x, w0) b = MatMul(a, w2) s = Shape(b) c = Reshape(a, s) y = MatMul(c, w1)", True),
        ("a = MatMul(x, w0) b = MatMul(a, w1) c = MatMul(b, w2) y = MatMul(c, w1)", True),
    ],
)
def test_blocks_come_in_order(tmp_path, body, is_sound):
    report = stack(tmp_path, body)
    assert outcome(report) == ("verified" if is_sound else "weight_misplaced layers.1.attn.fc.weight")
    assert is_sound or messages(report) == "y holds it, but comes after b, which holds layers.2.attn.fc.weight"


def test_a_list_of_layers_without_attention_may_run_in_any_order(tmp_path):
    assert outcome(stack(tmp_path, SWAPPED, "layers.{}.fc.weight")) == "verified"


@pytest.mark.parametrize(("op", "is_sound"), [("Mul", False), ("Add", True)])
def test_a_norm_comes_in_order_too_but_a_table_may_serve_all_blocks(tmp_path, op, is_sound):
    report = stack(tmp_path, SWAPPED.replace("MatMul", op), "layers.{}.attn.weight", (16,))
    assert outcome(report) == ("verified" if is_sound else "weight_misplaced layers.1.attn.weight")


def test_a_gain_that_stands_for_its_equals_has_no_place(tmp_path):
    tensors = {f"layers.{index}.attn.weight": np.linspace(1, 2, 16) for index in range(2)}
    tensors["layers.1.attn.fc.weight"] = MATRICES["wq"].T
    body = (
        'a = MatMul(x, wq) b = Mul(a, "layers.0.attn.weight") [/layers.1/attn/Mul] y = Mul(b, "layers.0.attn.weight")'
    )
    assert outcome(weights_step(tmp_path, export(body, MATRICES | tensors), tensors)) == "verified"


@pytest.mark.parametrize(("gate", "is_sound"), [("gate_proj", False), ("down_proj", True)])
def test_up_proj_is_activated_only_where_there_is_no_gate(tmp_path, gate, is_sound):
    model = export("a = MatMul(x, wq) b = Sigmoid(a) c = Mul(a, b) y = MatMul(c, wk)", MATRICES)
    tensors = {"mlp.up_proj.weight": MATRICES["wq"].T, f"mlp.{gate}.weight": MATRICES["wk"].T}
    assert outcome(weights_step(tmp_path, model, tensors)) == (
        "verified" if is_sound else "weight_misplaced mlp.up_proj.weight"
    )


@pytest.mark.parametrize(("value_bias", "is_sound"), [(np.zeros(16), True), (normal(16), False)])
def test_a_bias_of_zeros_may_be_added_twice(tmp_path, value_bias, is_sound):
    tensors = {"k_proj.weight": MATRICES["wk"], "v_proj.weight": MATRICES["wv"]}
    tensors |= {"k_proj.bias": np.zeros(16), "v_proj.bias": value_bias}
    joined = {"w": np.vstack([MATRICES["wk"], MATRICES["wv"]]).T, "kv_proj.bias": np.r_[np.zeros(16), value_bias]}
    model = export('a = Gemm(x, w, "kv_proj.bias") y = Add(a, "kv_proj.bias")', joined)
    assert weights_step(tmp_path, model, tensors).ok == is_sound
