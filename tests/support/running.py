"""Running the `outputs` step on models in memory."""

import numpy as np
from onnx import TensorProto, helper

from tests.support import models
from validator.settings import RunSettings


def outputs(folder, quantized, source, samples=4, **settings):
    """The step's result. `samples` is a count of unseen ones, a list of dicts, or None for generated inputs."""
    if samples is not None:
        settings["inputs"] = folder / "inputs"
        settings["inputs"].mkdir(exist_ok=True)
        for index, sample in enumerate(models.samples(source, samples, 2) if isinstance(samples, int) else samples):
            np.savez(settings["inputs"] / f"{index}.npz", **sample)
    return models.check(folder, quantized, source, ["outputs"], run=RunSettings(True, **settings)).steps[0]


def verdict(result):
    """Each rule raised, but notes, with its severity."""
    return {finding.rule: finding.severity.value for finding in result.findings if finding.severity.value != "note"}


def message(result, rule):
    return next(finding.message for finding in result.findings if finding.rule == rule)


def chain(*ops, shape=("batch", 8), **constants):
    """x through each operator in turn to y. An operator is a name, or a name and the names of further inputs."""
    builder, x = models.Builder(), "x"
    for name, values in constants.items():
        builder.constant(name, values)
    for index, op in enumerate(ops):
        op, *others = op.split()
        x = builder.node(op, [x, *others], f"step{index}")
    return builder.model({"x": (TensorProto.FLOAT, list(shape))}, "y", None)


def insert_after(model, name, op, *others):
    """Put an operator between a node and its readers."""
    node = models.node(model, name)
    output, node.output[0] = node.output[0], f"{name}_before_{op}"
    model.graph.node.append(helper.make_node(op, [node.output[0], *others], [output], f"{name}_{op}"))
    return model
