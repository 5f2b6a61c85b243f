"""Runs our check on a pair."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

import validator
from validator.bridges.gguf.converter.conversion import conversion_of
from validator.bridges.gguf.converter.restore import restore
from validator.formats.gguf.file.reader import GgufModel, read_gguf
from validator.formats.safetensors.file.checkpoint import Checkpoint, read_checkpoint
from validator.system.files import read_model_file


def open_pair(folder: Path) -> tuple[Checkpoint, GgufModel]:
    path = folder / "F32.gguf"
    return read_checkpoint(folder / "source", folder), read_model_file(read_gguf, path, folder)


def verdict(model: Path, source: Path) -> tuple[str, list[str]]:
    """Give the status, and the errors and warnings."""
    report = validator.validate(model, source, config={}).to_dict()
    steps = [step for each in report["models"] for step in each["steps"]]
    findings = [finding for step in steps for finding in step["findings"] if finding["severity"] != "note"]
    return report["status"], [
        f"{each['severity']} {each['rule']} {each['subject']}: {each['message']}" for each in findings
    ]


def departures(folder: Path) -> list[str]:
    """List where our account of the converter, or its inverse, departs from the converter's own F32 file."""
    checkpoint, model = open_pair(folder)
    conversion = conversion_of(checkpoint, model)
    if not conversion.is_known:
        return ["the architecture is not known"]
    stored = {name: tensor.data for name, tensor in model.tensors.items()}
    expected = {name: each.values.array() for name, each in conversion.tensors.items()} | conversion.computed
    found = [f"{tensor.name} has no place" for tensor in conversion.unplaced]
    found += [f"{name} is on one side only" for name in sorted(expected.keys() ^ stored.keys())]
    found += [
        f"{name} differs" for name in expected if name in stored and not _same(expected[name], stored[name].array())
    ]
    restored = restore(conversion, stored)
    return found + [
        f"{name} is not restored"
        for name, each in restored.items()
        if not _same(checkpoint.tensors[name].array(), each.array())
    ]


def _same(expected: Any, found: Any) -> bool:
    expected, found = expected.squeeze(), found.squeeze()
    return expected.shape == found.shape and np.allclose(expected, found, rtol=1e-5, atol=1e-6)
