"""What cannot be compared is said, and no file makes the step take long or run anything unknown."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support import models
from tests.support.graph_pairs import IMAGE, graph, step, weights
from validator.formats.onnx.equivalence.evaluation.simulation import Budget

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
    assert result.reason == "40.0% of the source's nodes were not compared"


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
    ],
)
def test_a_huge_computation_is_not_attempted(tmp_path, body):
    arrays = {
        "huge": np.array([10**5, 10**3, 1, 1, 1, 1]),
        "zero": np.array(0),
        "one": np.array(1),
        "count": np.array(10**11),
    }
    source = graph(body.replace("y =", "t =") + " y = Tanh(t)", IMAGE, **arrays)
    model = graph(body.replace("y =", "t =") + " y = Erf(t)", IMAGE, **arrays)
    assert rules(step(tmp_path, model, source)) == ["graph_not_compared"]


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
