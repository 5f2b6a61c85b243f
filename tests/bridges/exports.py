"""An export in onnx's text syntax, beside a checkpoint of a few tensors."""

import re

import numpy as np

from tests.support.chains import saved
from tests.support.conversions import check, errors
from tests.support.graph_pairs import graph


def export(body, constants, **options):
    """A quoted name may hold any character. A node is named as its output is, unless `[name]` stands before it."""
    names = {name: f"quoted{index}" for index, name in enumerate(dict.fromkeys(re.findall('"(.*?)"', body)))}
    arrays = {names.get(name, name): _single(array) for name, array in constants.items()}
    nodes = {output: name for name, output in re.findall(r"\[(/\S+)\] (\w+)", body)}
    model = graph(re.sub(r"\[/\S+\]", "", re.sub('"(.*?)"', lambda found: names[found[1]], body)), **options, **arrays)
    back = {plain: name for name, plain in names.items()}
    for tensor in model.graph.initializer:
        tensor.name = back.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.name = nodes.get(node.name, node.name)
        node.input[:] = [back.get(name, name) for name in node.input]
    return model


def _single(values):
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def weights_step(tmp_path, model, tensors, **config):
    return check(*saved(tmp_path, model, tensors, **config), only=["weights"])


def outcome(report):
    """Give the rule and the subject of each error, or else `verified` or `unverified`."""
    found = sorted(f"{rule} {subject}" for rule, subject in errors(report))
    return ", ".join(found) or ("unverified" if report.incomplete else "verified")
