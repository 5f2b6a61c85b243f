"""Laying out checkpoints for tests of pairing, and reading what a check said."""

import json
from pathlib import Path

import numpy as np
from onnx import numpy_helper
from safetensors.numpy import save_file

from tests.support import models
from tests.support.cli import json_of, write


def checkpoint(folder, tensors=None, config=None, shards=1):
    """Write a float checkpoint, by default of `models.mlp()`, whose matrices PyTorch would store transposed."""
    if tensors is None:
        tensors = {each.name: numpy_helper.to_array(each).T for each in models.mlp().graph.initializer}
    write(Path(folder, "config.json"), json.dumps(config or {"model_type": "mlp"}))
    names = [f"model-0000{number}-of-0000{shards}.safetensors" for number in range(1, shards + 1)]
    weight_map = {key: names[index % shards] for index, key in enumerate(tensors)}
    for name in names:
        part = {key: np.array(tensors[key], order="C") for key in tensors if weight_map[key] == name}
        save_file(part, Path(folder, name if shards > 1 else "model.safetensors"))
    if shards > 1:
        write(Path(folder, "model.safetensors.index.json"), json.dumps({"metadata": {}, "weight_map": weight_map}))


def findings_of(report):
    """The errors and warnings of a JSON report."""
    found = (each for model in report["models"] for step in model["steps"] for each in step["findings"])
    return [each for each in found if each["severity"] != "note"]


def verdict(*words):
    """The status of a check, and the severity of each rule that it reports."""
    report = json_of("check", *words)
    return report["status"], {each["rule"]: each["severity"] for each in findings_of(report)}
