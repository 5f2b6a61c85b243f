"""An export that is a chain of a few operators, beside a checkpoint of a few tensors."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support import models
from tests.support.conversions import edit_json, write_checkpoint


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.3, shape)


def chain(steps, input_type=TensorProto.FLOAT):
    """Each step is an operator, its constants by name, and its attributes. A Gather's constant comes first."""
    nodes, constants = [], []
    for index, (op, values, attributes) in enumerate(steps):
        inputs = [*values, f"x{index}"] if op == "Gather" else [f"x{index}", *values]
        nodes.append(helper.make_node(op, inputs, [f"x{index + 1}"], **{"name": f"node_{index}", **attributes}))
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
