"""Pairs of tiny graphs for the `graph` step, and onnxruntime's word on whether the two compute the same."""

import numpy as np

from tests.support import graph_mutations, graphs, models

IMAGE = "float[N, 4, 6, 6] x"
TOKENS = "float[N, T, 8] x"


def weights(*shape, seed=0, mean=0.0, spread=0.5):
    return (mean + spread * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def graph(body, inputs=TOKENS, outputs="float[] y", opset=21, functions="", **arrays):
    """Parse nodes in onnx's text syntax. Each is named as its first output is, and unread arrays are left out."""
    read = {
        name: array
        for name, array in arrays.items()
        if name in body.replace(",", " ").replace("(", " ").replace(")", " ").split()
    }
    domains = ("com.microsoft", "local")
    model = graphs.parse(f"g ({inputs}) => ({outputs}) {{ {body} }} {functions}", opset, domains=domains, **read)
    for part in (model.graph, *model.functions):
        _name_nodes(part)
    return model


def _name_nodes(part):
    for node in part.node:
        node.name = node.output[0]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _name_nodes(attribute.g)


def step(folder, model, source):
    return models.check(folder, model, source, only=("weights", "graph")).step("graph")


def feeds(model, flag=True):
    rng = np.random.default_rng(5)
    values = {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        shape = [dim.dim_value or 3 + axis for axis, dim in enumerate(tensor.shape.dim)]
        by_type = {
            tensor.elem_type: (4 * rng.standard_normal(shape)).astype(np.float32),
            7: rng.integers(0, 2, shape),
            9: np.full(shape, flag),
        }
        values[info.name] = by_type[tensor.elem_type]
    return values


def runs_differently(model, source):
    """Run both in onnxruntime, once for each value of a boolean input."""
    for flag in (True, False):
        found, expected = (graph_mutations.outputs(m.SerializeToString(), feeds(source, flag)) for m in (model, source))
        assert expected is not None
        if found is None or graph_mutations.have_changed(found, expected):
            return True
    return False


def assert_equal(folder, model, source):
    assert not runs_differently(model, source)
    result = step(folder, model, source)
    assert result.findings == ()
    assert result.facts["compared_fraction"] == 1


def difference(folder, model, source):
    """Return the one finding about a pair that onnxruntime shows to differ."""
    assert runs_differently(model, source)
    result = step(folder, model, source)
    assert [finding.rule for finding in result.findings] == ["graph_differs"], result.findings
    assert result.facts["compared_fraction"] == 1
    return result.findings[0]
