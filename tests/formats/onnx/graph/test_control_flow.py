"""Bodies of If, Loop and Scan, and functions."""

import numpy as np
import pytest

from tests.support.graph_pairs import TOKENS, assert_equal, difference, graph, step, weights

ARRAYS = {"w": weights(8, 8), "turns": np.array(3), "go": np.array(True), "state": weights(4, 8, seed=1)}
FLAGGED = f"{TOKENS}, bool flag"
BODIES = {
    "then": """y = If(flag) <then_branch = a () => (float[] p) { h = MatMul(x, w) p = Softmax<axis=AXIS>(h) },
                              else_branch = b () => (float[] r) { r = Relu(x) }>""",
    "else": """y = If(flag) <then_branch = a () => (float[] r) { r = Relu(x) },
                              else_branch = b () => (float[] z) { p = Softmax<axis=AXIS>(x) z = MatMul(p, w) }>""",
    "never taken": """n = Not(flag) c = And(flag, n)
        t = If(c) <then_branch = a () => (float[] p) { p = Softmax<axis=AXIS>(x) },
                   else_branch = b () => (float[] r) { r = Relu(x) }> y = MatMul(t, w)""",
    "loop": """l = Loop(turns, go, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] p) {
        d = Identity(c) h = MatMul(s, w) p = Softmax<axis=AXIS>(h) }> y = MatMul(l, w)""",
    "scan": """last, y = Scan(x, x) <num_scan_inputs = 1, body = b (float[] s, float[] row) => (float[] p, float[] o) {
        h = Add(s, row) p = Softmax<axis=AXIS>(h) o = MatMul(p, w) }>""",
}


def with_axis(name, axis):
    return graph(BODIES[name].replace("AXIS", str(axis)), FLAGGED, **ARRAYS)


@pytest.mark.parametrize("name", BODIES)
def test_a_respelt_body_passes(tmp_path, name):
    assert_equal(tmp_path, with_axis(name, 2), with_axis(name, -1))


@pytest.mark.parametrize("name", ["then", "else", "loop", "scan"])
def test_a_fault_in_a_body_is_named(tmp_path, name):
    finding = difference(tmp_path, with_axis(name, 1), with_axis(name, -1))
    assert finding.message.startswith("Softmax p has axis 1; the source has -1")


def test_a_branch_is_compared_although_no_trial_takes_it(tmp_path):
    result = step(tmp_path, with_axis("never taken", 1), with_axis("never taken", -1))
    assert [finding.subject for finding in result.findings] == ["p"]


def test_exchanged_branches_are_named(tmp_path):
    body = "y = If(flag) <{} = a () => (float[] r) {{ r = Relu(x) }}, {} = b () => (float[] t) {{ t = Tanh(x) }}>"
    source = graph(body.format("then_branch", "else_branch"), FLAGGED)
    result = step(tmp_path, graph(body.format("else_branch", "then_branch"), FLAGGED), source)
    assert {(finding.rule, finding.subject) for finding in result.findings} == {("graph_differs", "y")}


def test_a_fault_that_makes_one_branch_like_the_other_is_named(tmp_path):
    """As in a merged decoder whose positions ignore the cache. Its branches have the same names."""
    branch = """{} = b () => (float[] o) {{ end = Add({start}, four) range = Range({start}, end, one)
        floats = Cast<to=1>(range) column = Unsqueeze(floats, last) h = MatMul(x, w) o = Add(h, column) }}"""
    arrays = {"zero": np.array(0), "one": np.array(1), "four": np.array(4), "last": np.array([-1]), "w": ARRAYS["w"]}
    body = "past = Size(x) y = If(flag) <{}, {}>"
    model, source = (
        graph(
            body.format(branch.format("then_branch", start=start), branch.format("else_branch", start="zero")),
            "float[3, 4, 8] x, bool flag",
            **arrays,
        )
        for start in ("zero", "past")
    )
    messages = {finding.subject: finding.message for finding in step(tmp_path, model, source).findings}
    assert messages["range"].startswith("Range range reads the constant 0; the source reads the result of Size past")


def test_another_number_of_turns_is_named(tmp_path):
    body = BODIES["loop"].replace("AXIS", "2")
    model = graph(body, FLAGGED, **{**ARRAYS, "turns": np.array(2)})
    assert (
        "Loop l reads the constant 2; the source reads the constant 3"
        in difference(tmp_path, model, with_axis("loop", 2)).message
    )


def test_an_if_on_a_constant_may_be_folded(tmp_path):
    source = graph(BODIES["then"].replace("AXIS", "2").replace("flag", "go"), **ARRAYS)
    assert_equal(tmp_path, graph("h = MatMul(x, w) y = Softmax(h)", **ARRAYS), source)


FUNCTIONS = """
    <domain: "local", opset_import: ["": 21]>
    Block <slope: float = 0.5> (data, weight) => (out) {
        h = MatMul(data, weight) out = LeakyRelu<alpha: float = @slope>(h)
    }
"""


def test_functions_are_inlined_with_their_attributes(tmp_path):
    arrays = {"w": weights(8, 8), "w2": weights(8, 8, seed=1)}
    source = graph("a = local.Block<slope=0.25>(x, w) y = local.Block(a, w2)", functions=FUNCTIONS, **arrays)
    inlined = "h = MatMul(x, w) a = LeakyRelu<alpha={}>(h) g = MatMul(a, w2) y = LeakyRelu<alpha=0.5>(g)"

    assert_equal(tmp_path, graph(inlined.format(0.25), **arrays), source)
    assert "LeakyRelu a has alpha 0.5" in difference(tmp_path, graph(inlined.format(0.5), **arrays), source).message


def test_a_constant_of_a_function_takes_the_callers_number(tmp_path):
    functions = """<domain: "local", opset_import: ["": 21]>
        Scale <by> (data) => (out) { c = Constant<value_float: float = @by>() out = Mul(data, c) }"""
    source = graph("y = local.Scale<by=0.25>(x)", functions=functions)
    assert_equal(tmp_path, graph("y = Div(x, four)", four=np.float32(4)), source)
    assert difference(tmp_path, graph("y = Div(x, two)", two=np.float32(2)), source).subject == "y"


def test_a_recursive_function_leaves_the_step_undone(tmp_path):
    functions = '<domain: "local", opset_import: ["": 21, "local": 1]> Again (a) => (b) { b = local.Again(a) }'
    result = step(tmp_path, graph("y = local.Again(x)", functions=functions), graph("y = Relu(x)"))
    assert (result.status, result.incomplete) == ("skipped", True)
