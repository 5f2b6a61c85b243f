"""The output of real quantizers passes, and faults in it are seen through the quantization."""

import numpy as np
import pytest
from onnx import helper

from tests.support import graph_mutations, models
from tests.support.graph_pairs import IMAGE, graph, step, weights

QUANTIZERS = {
    "qdq": lambda model: models.static(model, per_channel=True),
    "qoperator": lambda model: models.static(model, quant_format="QOperator", activation_type="QUInt8"),
    "folded": lambda model: models.static(models.preprocessed(model)),
    "dynamic": models.dynamic,
    "nbits": models.nbits,
    "bnb4": models.bnb4,
    "float16": models.float16,
}
SOURCES = {"cnn": lambda: models.cnn(batch_norm=True), "transformer": models.transformer}


def without_names(model):
    names = {name: f"v{index}" for index, name in enumerate(name for node in model.graph.node for name in node.output)}
    names.update({info.name: info.name for info in model.graph.output})
    del model.graph.value_info[:]
    for node in model.graph.node:
        node.name = ""
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names[name] for name in node.output]
    return model


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("family", SOURCES)
def test_sound_output_is_compared_whole_even_without_names(tmp_path, family, quantizer):
    source = SOURCES[family]()
    result = step(tmp_path, without_names(QUANTIZERS[quantizer](source)), source)
    assert result.findings == ()
    assert result.facts["compared_fraction"] == 1


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_other_padding_is_seen_through_each_quantizer(tmp_path, quantizer):
    changed = models.cnn(batch_norm=True)
    pads = next(attribute for attribute in models.node(changed, "/conv2/Conv").attribute if attribute.name == "pads")
    pads.ints[:] = [0, 0, 2, 2]

    (finding,) = step(tmp_path, QUANTIZERS[quantizer](changed), models.cnn(batch_norm=True)).findings

    assert "/conv2/Conv" in finding.subject
    assert "has pads [0, 0, 2, 2]" in finding.message


def test_a_range_that_lets_negative_values_through_is_no_relu(tmp_path):
    model = models.edit(models.static(models.cnn()), "/conv2/Relu_out_zero_point", lambda zero: zero + 20)
    (finding,) = step(tmp_path, model, models.cnn()).findings
    assert "the source's Relu /conv2/Relu is gone" in finding.message


def test_a_range_stands_in_for_a_relu_in_a_rewritten_region(tmp_path):
    arrays = {"w": weights(8, 8), "w2": weights(8, 8, seed=1), "rows": np.array([-1, 8])}
    source = graph("a = MatMul(x, w) r = Relu(a) y = MatMul(r, w2)", outputs="float[N, T, 8] y", **arrays)
    flat = "f = Reshape(x, rows) a = MatMul(f, w) r = Relu(a) b = MatMul(r, w2) s = Shape(x) y = Reshape(b, s)"
    model = models.static(graph(flat, outputs="float[N, T, 8] y", **arrays))

    assert "Relu" not in {node.op_type for node in model.graph.node}
    assert step(tmp_path, model, source).findings == ()


def test_the_scale_of_another_activation_is_named(tmp_path):
    model = models.dynamic(models.mlp())
    models.node(model, "/dense2/MatMul_quant_scales_mul").input[0] = "x_scale"
    (finding,) = step(tmp_path, model, models.mlp()).findings
    assert "Mul /dense2/MatMul_quant_scales_mul" in finding.message


@pytest.mark.parametrize(("op", "rules"), [("Mul", []), ("Add", ["graph_differs"])])
def test_scales_may_be_applied_one_after_the_other(tmp_path, op, rules):
    model = models.dynamic(models.mlp())
    first = models.node(model, "/dense2/MatMul_quant_scales_mul")
    second = models.node(model, "/dense2/MatMul_quant_output_scale_mul")
    activation_scale, weight_scale = first.input
    first.CopyFrom(helper.make_node(op, [second.input[0], activation_scale], ["half_scaled"], "first"))
    second.input[:] = ["half_scaled", weight_scale]
    assert [finding.rule for finding in step(tmp_path, model, models.mlp()).findings] == rules


def test_a_factor_that_was_moved_into_distant_weights_is_not_called_a_difference(tmp_path):
    body = "a = MatMul(x, w) r = Relu(a) {} y = MatMul(s, w2)"
    source = graph(body.format("s = Mul(r, half)"), w=weights(8, 8), w2=weights(8, 8, seed=1), half=np.float32(0.5))
    moved = graph(body.format("s = Identity(r)"), w=weights(8, 8) / 2, w2=weights(8, 8, seed=1))
    dropped = graph(body.format("s = Identity(r)"), w=weights(8, 8), w2=weights(8, 8, seed=1))

    assert models.rules(step(tmp_path, moved, source)) == set()
    assert models.rules(step(tmp_path, dropped, source)) == {"graph_differs"}


@pytest.mark.parametrize("family", SOURCES)
def test_nearly_every_mutant_that_changes_the_outputs_gets_an_error_that_names_its_node(tmp_path, family):
    source = SOURCES[family]()
    (feeds,) = models.samples(source, 1)
    expected = graph_mutations.outputs(source.SerializeToString(), feeds)
    missed = []
    count = 0
    for mutant in graph_mutations.mutants(source, seed=0):
        if graph_mutations.have_changed(graph_mutations.outputs(mutant.model.SerializeToString(), feeds), expected):
            report = models.check(tmp_path, mutant.model, source, only=("weights", "graph"))
            errors = [finding for finding in report.findings if finding.severity == "error"]
            if not any(mutant.is_named_in(finding.message) for finding in errors):
                missed.append(f"{mutant.node} {mutant.change}")
            count += 1
        if count == 50:
            break
    assert len(missed) <= 1, missed


def test_the_rounding_of_a_short_table_is_no_rescale_that_excuses_a_fault(tmp_path):
    table = weights(2, 64)
    table[0, -1] = 40  # an outlier makes the steps coarse
    body = "e = Gather(table, ids) a = Add(e, shift) s = {}(a, two) y = Tanh(s)"
    arrays = {"table": table, "shift": weights(64, seed=1), "two": np.float32(2)}
    source, changed = (
        graph(body.format(op), "int64[N, T] ids", "float[N, T, 64] y", **arrays) for op in ("Add", "Mul")
    )
    (finding,) = step(tmp_path, models.dynamic(changed), source).findings
    assert (finding.rule, finding.subject) == ("graph_differs", "s")


def integer_convolution(slope):
    """As in the published Kokoro: the bias is rounded as the model runs, and added to the integer sums."""
    kernel = weights(6, 4, 3, 3)
    scale = np.abs(kernel).max() / np.float32(127)
    arrays = {"kernel": kernel, "bias": weights(6), "scale": scale, "column": np.array([1, -1, 1, 1])}
    arrays |= {"codes": (np.rint(kernel / scale) + 128).astype(np.uint8), "middle": np.uint8(128)}
    body = """q, s, z = DynamicQuantizeLinear(x) sums = ConvInteger(q, codes, z, middle) step = Mul(s, scale)
        d = Div(bias, step) f = Floor(d) i = Cast<to=6>(f) r = Reshape(i, column) a = Add(sums, r) w = Cast<to=1>(a)
        c = Mul(w, step)"""
    return (
        graph(f"{body} y = LeakyRelu<alpha={slope}>(c)", IMAGE, **arrays),
        graph("c = Conv(x, kernel, bias) y = LeakyRelu<alpha=0.01>(c)", IMAGE, **arrays),
    )


def test_a_bias_that_is_rounded_as_the_model_runs_is_a_bias(tmp_path):
    sound = step(tmp_path, *integer_convolution(0.01))
    assert (sound.findings, sound.incomplete) == ((), False)
    assert [finding.subject for finding in step(tmp_path, *integer_convolution(0.1)).findings] == ["y"]


@pytest.mark.parametrize(
    ("original", "alpha", "rule"),
    [
        ("Sigmoid", 1 / 6, "graph_approximated"),
        ("Sigmoid", 0.25, "graph_differs"),
        ("HardSigmoid<alpha=0.2>", 1 / 6, "graph_differs"),
    ],
)
def test_an_approximation_stands_only_for_its_own_operator(tmp_path, original, alpha, rule):
    model = graph(f"y = HardSigmoid<alpha={alpha}>(x)")
    model.producer_name = "quark.onnx"
    assert [finding.rule for finding in step(tmp_path, model, graph(f"y = {original}(x)")).findings] == [rule]
