"""The float view and its kernels give what onnxruntime gives."""

import re

import numpy as np
import pytest

from tests.support import graph_mutations, models
from tests.support.graph_pairs import graph
from tests.support.kernel_cases import ARRAYS, CASES
from validator.formats.onnx.equivalence.evaluation import samples
from validator.formats.onnx.equivalence.evaluation.attributes import FOLLOWED
from validator.formats.onnx.equivalence.evaluation.cost import Budget
from validator.formats.onnx.equivalence.evaluation.kernels import KERNELS
from validator.formats.onnx.equivalence.evaluation.simulation import Simulation
from validator.formats.onnx.equivalence.view.builder import Views


@pytest.mark.parametrize(("inputs", "opset", "body"), CASES)
def test_a_view_evaluates_to_what_onnxruntime_gives(tmp_path, inputs, opset, body):
    proto = graph(body, inputs, opset=opset, **ARRAYS)
    model = models.opened(models.save(proto, tmp_path / "model.onnx"))
    views = Views(model, model, rejected=())
    given = samples.Inputs(samples.SHORT, samples.declared_inputs(views), {})
    feeds = {value.name: given.value_of(term) for value, term in views.source.inputs.items()}

    with np.errstate(all="ignore"):
        found = Simulation(given, (), Budget()).value_of(views.source.outputs["y"])

    (expected,) = graph_mutations.outputs(proto.SerializeToString(), feeds)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def test_every_kernel_of_a_real_operator_has_a_case():
    bodies = " ".join(body for _, _, body in CASES)
    written = {word.rpartition(".")[2] for word in bodies.replace("<", " ").replace("(", " ").split()}
    own = {"a dynamic scale", "MatrixTranspose"}
    assert {op for _, op in KERNELS} - written == own


def test_every_attribute_that_is_followed_has_a_case():
    stated = set()
    for _, _, body in CASES:
        for op, attributes in re.findall(r"(\w+)<([^>]*)>", body):
            stated |= {(re.sub("^Reduce.*", "Reduce", op), name) for name in re.findall(r"(\w+)=", attributes)}
    followed = {(re.sub("^Reduce.*", "Reduce", op), name) for op, names in FOLLOWED.items() for name in names}
    assert followed - stated == set()
