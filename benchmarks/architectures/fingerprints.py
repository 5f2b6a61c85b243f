"""Converts each checkpoint again, with values that the tests can make for themselves, and records the result."""

from __future__ import annotations

import json
import lzma
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf

from benchmarks.architectures import pairs
from benchmarks.architectures.recipes import recipes
from tests.support import fingerprints
from validator.formats.safetensors.file.checkpoint import read_checkpoint


def write(folders: Sequence[Path]) -> None:
    """Replace the records of these pairs, and keep the others."""
    records = fingerprints.recorded() | {folder.name: _record(folder) for folder in folders}
    fingerprints.FILE.write_bytes(lzma.compress(json.dumps(dict(sorted(records.items()))).encode()))


def _record(folder: Path) -> dict[str, Any]:
    checkpoint = read_checkpoint(folder / "source", folder)
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items() if tensor.dtype.is_float}
    with tempfile.TemporaryDirectory() as scratch:
        source = shutil.copytree(folder / "source", Path(scratch, "source"))
        fingerprints.write_weights(source, shapes)
        pairs.convert(recipes([folder.name])[folder.name], source.parent, "F32")
        reader = gguf.GGUFReader(source.parent / "F32.gguf")
        fields = {key: field for key, field in reader.fields.items() if not key.startswith(("GGUF.", "tokenizer."))}
        return {
            "config": checkpoint.config,
            "shapes": shapes,
            "keys": {key: field.contents() for key, field in fields.items()},
            "tensors": {each.name: [each.data.shape, *fingerprints.fingerprint(each.data)] for each in reader.tensors},
        }
