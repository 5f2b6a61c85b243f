"""Sound exports that look like faults: what they hold is not, or not only, in the checkpoint."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support import models
from tests.support.conversions import check, edit_json, errors, verified, warnings, write_checkpoint


def chain(steps, input_type=TensorProto.FLOAT):
    """Each step is an operator, its constants by name, and its attributes. A Gather's constant comes first."""
    nodes, constants = [], []
    for index, (op, values, attributes) in enumerate(steps):
        inputs = [*values, f"x{index}"] if op == "Gather" else [f"x{index}", *values]
        nodes.append(helper.make_node(op, inputs, [f"x{index + 1}"], f"node_{index}", **attributes))
        constants += [numpy_helper.from_array(array.astype(np.float32), name) for name, array in values.items()]
    first = helper.make_tensor_value_info("x0", input_type, None)
    last = helper.make_tensor_value_info(f"x{len(steps)}", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def saved(tmp_path, model, tensors, **config):
    checkpoint = tmp_path / "checkpoint"
    checkpoint.mkdir()
    write_checkpoint(checkpoint, {name: array.astype(np.float32) for name, array in tensors.items()})
    edit_json(checkpoint / "config.json", **config)
    return models.save(model, tmp_path / "out" / "model.onnx"), checkpoint


def test_the_bias_tells_which_epsilon_a_batch_norm_was_folded_with(tmp_path):
    rng = np.random.default_rng(0)
    tensors, steps = {}, []
    for index in range(24):
        kernel = rng.normal(0, 0.02, (8, 8, 1, 1))
        gain, shift, mean, variance = rng.uniform(0.9, 1.1, 8), rng.normal(0, 0.1, 8), rng.random(8) / 99, np.ones(8)
        norm = {"weight": gain, "bias": shift, "running_mean": mean, "running_var": variance}
        tensors |= {f"layer.{index}.norm.{name}": values for name, values in norm.items()}
        tensors[f"layer.{index}.conv.weight"] = kernel
        factor = gain / np.sqrt(variance + 1e-3)
        folded = {f"w{index}": kernel * factor.reshape(8, 1, 1, 1), f"b{index}": shift - mean * factor}
        steps.append(("Conv", folded, {}))
    pair = saved(tmp_path, models.dynamic(chain(steps)), tensors, model_type="mobilenet_v2", layer_norm_eps=1e-3)
    report = check(*pair, only=["weights"])
    assert (errors(report), warnings(report), verified(report)) == (set(), set(), 1)


def test_a_computed_table_is_not_taken_for_a_matrix_of_another_tower(tmp_path):
    rng = np.random.default_rng(0)
    names = [f"model.{tower}.layers.{index}.fc.weight" for tower in ("encoder", "decoder") for index in range(2)]
    tensors = {name: rng.normal(0, 0.02, (32, 32)) for name in names}
    sinusoids = np.sin(np.outer(np.arange(32), 10_000 ** -np.linspace(0, 1, 32)))
    steps = [("Gather", {"embed_positions.weight": sinusoids}, {})]
    steps += [("MatMul", {f"onnx::MatMul_{index}": tensors[names[index]].T}, {}) for index in range(2)]
    encoder = models.dynamic(chain(steps, TensorProto.INT64))
    report = check(*saved(tmp_path, encoder, tensors, model_type="marian"), only=["weights"])
    assert (errors(report), warnings(report)) == (set(), {"weights_unverified"})


@pytest.mark.parametrize(
    ("model_type", "epsilon", "severity"),
    [("segformer", 1e-5, "warning"), ("segformer", 1e-3, "error"), ("bert", 1e-5, "error")],
)
def test_a_model_may_never_read_its_epsilon(tmp_path, model_type, epsilon, severity):
    tensors = {"norm.weight": np.linspace(1, 2, 8)}
    model = chain([("LayerNormalization", tensors, {"epsilon": epsilon})])
    report = check(*saved(tmp_path, model, tensors, model_type=model_type, layer_norm_eps=1e-6), only=["metadata"])
    assert [(found.rule, found.severity) for found in report.findings] == [("hyperparameter_changed", severity)]
