"""What cannot be compared is said, and no file makes the step take long or run anything unknown."""

import itertools
import random
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest

from tests.support import models
from tests.support.graph_pairs import IMAGE, graph, step, weights
from tests.support.odd_graphs import check_odd_graph
from validator.formats.onnx.equivalence.evaluation.cost import MAX_ELEMENTS, Budget

W = {"w": weights(8, 8), "w2": weights(8, 8, seed=1)}


def rules(result):
    return [finding.rule for finding in result.findings]


def test_an_unknown_operator_that_both_have_is_equal(tmp_path):
    model = graph("u = local.Unknown<k=1>(x) y = MatMul(u, w)", **W)
    result = step(tmp_path, model, model)
    assert (result.findings, result.facts["compared_fraction"], result.incomplete) == ((), 1, False)


def test_an_unknown_fusion_is_not_compared_and_the_rest_is(tmp_path):
    rest = "b = MatMul(u, w) r = {}(b) y = MatMul(r, w2)"
    source = graph(f"t = Tanh(x) u = Mul(t, x) {rest.format('Relu')}", **W)

    result = step(tmp_path, graph(f"u = local.Fused(x) {rest.format('Abs')}", **W), source)

    assert rules(result) == ["graph_differs", "graph_not_compared"]
    assert result.findings[1].message == "t, u could not be compared: the operator local.Fused is not known"
    assert (result.facts["compared_fraction"], result.incomplete) == (0.6, True)
    assert result.reason == "2 of 5 nodes could not be compared"


def test_other_settings_of_an_unknown_operator_are_a_warning(tmp_path):
    (finding,) = step(tmp_path, graph("y = local.Unknown<k=2>(x)"), graph("y = local.Unknown<k=1>(x)")).findings
    assert (finding.rule, finding.message) == ("graph_change_unproven", "Unknown y has k 2; the source has 1")


def test_a_fault_before_an_unknown_operator_is_still_shown(tmp_path):
    body = "t = {}(x) y = local.Unknown(t)"
    assert rules(step(tmp_path, graph(body.format("Erf")), graph(body.format("Tanh")))) == ["graph_differs"]


def test_with_nothing_compared_the_step_is_skipped(tmp_path):
    result = step(tmp_path, graph("y = Erf(x)", "float[] x"), graph("y = Tanh(x)", "float[] x"))
    assert (rules(result), result.status, result.incomplete) == (["graph_not_compared"], "skipped", True)


@pytest.mark.parametrize(
    "body",
    [
        "e = Expand(x, huge) y = ReduceSum(e)",
        "c = ConstantOfShape(huge) y = ReduceSum(c)",
        "r = Range(zero, count, one) y = Cast<to=1>(r)",
        "y = MaxPool<kernel_shape=[99999, 99999], pads=[49999, 49999, 49999, 49999]>(x)",
        "y = MaxPool<kernel_shape=[1, 1], strides=[99999, 99999], pads=[99999, 99999, 99999, 99999]>(x)",
        'y = Einsum<equation="abcd,efgh,ijkl,mnop,qrst->a">(x, x, x, x, x)',
        "y = Pad(x, grown_and_cut)",
        "y = Resize(x, , , tall)",
        "e = ConstantOfShape(empty) y = ReduceSum(e)",
        "e = ConstantOfShape(empty) r = Trilu(e) y = ReduceSum(r)",
        "r = Tile(x, often_and_never) y = ReduceSum(r)",
        "a, b, c = Split<axis=3, num_outputs=3>(x) g = Tile(a, many) y = GridSample(x, g)",
    ],
)
def test_a_huge_computation_is_not_attempted(tmp_path, body):
    arrays = {
        "huge": np.array([10**5, 10**3, 1, 1, 1, 1]),
        "zero": np.array(0),
        "one": np.array(1),
        "count": np.array(10**11),
        "grown_and_cut": np.array([2**31, 0, 0, 0, -(2**31), 0, 0, 0]),
        "tall": np.array([1, 1, 2**23, 1]),
        "empty": np.array([0, 1, 10**6, 10**6]),
        "often_and_never": np.array([2**31, 0, 1, 1]),
        "many": np.array([1, 30, 30, 1]),
    }
    model = graph(body.replace("y =", "t =") + " s = ReduceSum<keepdims=0>(t) y = Add(x, s)", IMAGE, **arrays)
    source = graph("y = Relu(x)", IMAGE)

    tracemalloc.start()
    result = step(tmp_path, model, source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert rules(result) == ["graph_not_compared"]
    assert peak < 4 * MAX_ELEMENTS


def test_odd_settings_give_a_result_within_the_limit_on_memory(tmp_path):
    results = [check_odd_graph(tmp_path, random.Random(seed).randbytes(32)) for seed in range(40)]
    assert {"graph_differs", "graph_not_compared"} <= {rule for result in results for rule in rules(result)}


def test_kernels_that_are_slower_than_their_work_says_are_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "thread_time", itertools.count(step=1000).__next__)
    (finding,) = step(tmp_path, graph("a = Neg(x) b = Neg(a) y = Erf(b)"), graph("y = Tanh(x)")).findings
    assert finding.message.endswith("the limit on evaluation was reached")


LARGE = "float[1, 19, 1024, 1024] x"


@pytest.mark.parametrize(
    ("found", "expected", "rule"),
    [
        ("y = Softmax<axis=-3>(c)", "y = Softmax<axis=1>(c)", None),
        ("y = Softmax<axis=3>(c)", "y = Softmax<axis=2>(c)", "graph_differs"),
        ("y = Identity(c)", "y = Sigmoid(c)", "graph_differs"),
        ("r = Relu(c) y = Relu(r)", "r = Relu(c) y = Identity(r)", None),
        ("s = ReduceSum(c, last) y = Div(s, count)", "y = ReduceMean(c, last)", "graph_not_compared"),
    ],
)
def test_a_tensor_that_is_too_large_is_compared_at_a_smaller_size(tmp_path, found, expected, rule):
    arrays = {"w": weights(19, 19, 1, 1), "last": np.array([3]), "count": np.float32(1024)}
    model, source = (graph(f"c = Conv(x, w) {end}", LARGE, **arrays) for end in (found, expected))
    assert rules(step(tmp_path, model, source)) == ([rule] if rule else [])


def test_one_node_that_is_not_compared_leaves_the_step_incomplete(tmp_path):
    body = " ".join(f"v{i + 1} = Tanh(v{i})" for i in range(200))
    model, source = (graph(f"v0 = {op}(x) {body} y = Neg(v200)") for op in ("local.Fused", "Erf"))
    result = step(tmp_path, model, source)
    assert (result.incomplete, result.reason) == (True, "1 of 202 nodes could not be compared")


def test_an_attribute_that_no_evaluator_reads_is_not_thereby_equal(tmp_path):
    arrays = {"w": weights(1, 4, 8), "r": weights(1, 4, 4)}
    body = 'y = RNN<hidden_size=4, activations=["LeakyRelu"], activation_alpha=[{}]>(x, w, r)'
    (finding,) = step(tmp_path, graph(body.format(0.5), **arrays), graph(body.format(0.1), **arrays)).findings
    assert finding.message == "y could not be compared: a RNN with this activation_alpha cannot be evaluated"


def test_a_dropout_that_is_switched_on_is_no_identity(tmp_path):
    model, source = (graph("y = Dropout(x, half, on)", half=np.float32(0.5), on=np.array(on)) for on in (True, False))
    assert step(tmp_path, model, source).incomplete


@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool<kernel_shape=[2, 2], strides=[0, 0]>(x)",
        "y = MaxPool<kernel_shape=[2]>(x)",
        "y = Transpose<perm=[9, 9, 9, 9]>(x)",
        "y = DepthToSpace<blocksize=0>(x)",
        'y = Softmax<axis="last">(x)',
        "y = Concat(x, x)",
        "y = Gather(x)",
        "y = Relu(missing)",
        "a = Add(x, b) b = Relu(a) y = Relu(b)",
        "y = com.microsoft.Attention(x)",
    ],
)
def test_a_malformed_node_never_passes(tmp_path, body):
    assert step(tmp_path, graph(body, IMAGE), graph("y = Relu(x)", IMAGE)).status != "ok"


def chain(count, op):
    body = " ".join(f"m{i} = MatMul(v{i}, w) v{i + 1} = {op.format(f'm{i}')}" for i in range(count))
    return graph(f"v0 = Relu(x) {body} y = Relu(v{count})", half=np.float32(0.5), two=np.float32(2), **W)


def test_work_grows_with_the_nodes_and_no_faster(tmp_path, monkeypatch):
    spent = []
    monkeypatch.setattr(Budget, "spend", lambda self, work: spent.append(work))
    totals = []
    for count in (100, 400):
        spent.clear()
        assert step(tmp_path, chain(count, "Mul({}, half)"), chain(count, "Div({}, two)")).findings == ()
        totals.append(sum(spent))
    assert 3 < totals[1] / totals[0] < 4.1


def test_many_rewrites_of_one_type_that_are_ready_at_once(tmp_path):
    """As the style vectors of a vocoder are. Each is found by its input, and so passes an unknown operator."""

    def fan(op):
        branches = " ".join(
            f"s{i} = Add(x, c{i}) r{i} = {op.format(f's{i}')} u{i} = local.Unknown(r{i})" for i in range(60)
        )
        constants = {f"c{i}": np.float32(i) for i in range(60)}
        total = f"y = Sum({', '.join(f'u{i}' for i in range(60))})"
        return graph(f"{branches} {total}", half=np.float32(0.5), two=np.float32(2), **constants)

    result = step(tmp_path, fan("Mul({}, half)"), fan("Div({}, two)"))
    assert (result.findings, result.incomplete) == ((), False)


def test_the_same_structure_is_not_evaluated(tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "spend", lambda self, work: pytest.fail("something was evaluated"))
    for source in (models.cnn(batch_norm=True), models.transformer()):
        assert step(tmp_path, models.static(models.preprocessed(source)), source).findings == ()


def test_the_command_compares_common_operators_without_importing_onnx(tmp_path):
    source = models.save(graph("t = Tanh(x) y = MatMul(t, w)", **W), tmp_path / "source.onnx")
    model = models.save(graph("t = Erf(x) y = MatMul(t, w)", **W), tmp_path / "model.onnx")
    script = (
        "import atexit, sys; atexit.register(lambda: print('onnx' in sys.modules)); import validator.cli as c; c.main()"
    )
    words = [sys.executable, "-X", "importtime", "-c", script, "check", model, "--source", source, "--format", "json"]

    done = subprocess.run(words, capture_output=True, text=True)

    assert "graph_differs" in done.stdout
    assert "onnx.reference" not in done.stderr
    assert "onnx.helper" not in done.stderr
