"""Single edits of a GGUF file's keys, each labelled by what llama.cpp then does."""

import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from tests.support.tools import LLAMA
from validator.engine import check_pairs
from validator.formats.gguf.checks.keys import full_name, loadings
from validator.loaders.formulas import Undetermined
from validator.registry import open_model
from validator.report import Severity
from validator.settings import Pair, Settings

Type = gguf.GGUFValueType
PACKING = {Type.UINT32: "I", Type.INT32: "i", Type.FLOAT32: "f", Type.BOOL: "?", Type.UINT64: "Q"}
# It is longer than the sliding window of any tiny model.
TEXT = "a bad cab faced a beach, 12 of each, and had 340 hedges. " * 4
# Two runs of one file agree exactly. A change of 1% in the logits, which is 40 dB, is one that a user could notice.
HARMLESS_ERROR = 1e-4
# A value that is not the default, for the keys where a multiple of the default is none.
OTHER_VALUES = {"rope.scaling.type": "yarn", "pooling_type": 1}


@dataclass(frozen=True)
class Edit:
    kind: str
    key: str
    value: object = None
    type: Type | None = None

    def __str__(self):
        return f"{self.key} {self.kind}" + ("" if self.value is None else f" as {str(self.value)[:40]}")


class File:
    """A GGUF file in parts, so that writing it with one key changed costs next to nothing."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.path = path
        self.fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        self.keys = {name: b"".join(map(bytes, field.parts)) for name, field in self.fields.items()}
        self.tensors = [b"".join(map(bytes, tensor.field.parts)) for tensor in reader.tensors]
        self.data, self.alignment = bytes(reader.data[reader.data_offset :]), int(reader.alignment)

    def write(self, path, edit):
        keys = {**self.keys, edit.key: edit.value is not None and _text(edit.key) + _packed(edit.value, edit.type)}
        kept = [entry for entry in keys.values() if entry]
        header = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(self.tensors), len(kept)), *kept, *self.tensors])
        path.write_bytes(header + bytes(-len(header) % self.alignment) + self.data)
        return path

    def edits(self):
        """Drop and change each setting. Add each one that llama.cpp looks for, at its default and at another value."""
        for name, field in self.fields.items():
            if not name.startswith(("general.", "tokenizer.", "quantize.")):
                yield Edit("dropped", name)
                yield Edit("changed", name, _other(field.contents()), field.types[-1])
        model = open_model(self.path, self.path.parent)
        loading = loadings(model)[0]
        for name, key in loading.loader.keys.items():
            if name not in loading.keys and key.type and loading.reads(name) and not name.startswith("tokenizer."):
                try:
                    default = loading.item(name, 0)
                except Undetermined:
                    continue
                subject = full_name(model.metadata, loading.loader, name)
                default = {"FLOAT32": float, "BOOL": bool}.get(key.type, type(default))(default)
                if key.type != "UINT32" or default >= 0:
                    yield Edit("written out", subject, default, Type[key.type])
                    yield Edit("added", subject, OTHER_VALUES.get(name, _other(default)), Type[key.type])
        model.close()


def _text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _packed(value, kind):
    items = value if isinstance(value, list) else [value]
    data = b"".join(_text(item) if kind is Type.STRING else struct.pack("<" + PACKING[kind], item) for item in items)
    return (struct.pack("<IIQ", Type.ARRAY, kind, len(items)) if items is value else struct.pack("<I", kind)) + data


def _other(value):
    if isinstance(value, list):
        return [_other(value[0]), *value[1:]]
    if isinstance(value, bool | str):
        return not value if isinstance(value, bool) else "linear" if value != "linear" else "none"
    return value * 4 or 4.0 if isinstance(value, float) else value // 2 + 3


def behaviour(path, embeds=False, text=TEXT):
    """Give the last logits, or the embeddings; None if llama.cpp refuses the file or stops."""
    with tempfile.TemporaryDirectory() as out:
        call = [
            LLAMA / "bin/llama-debug",
            "-m",
            path,
            "-p",
            text,
            "-t",
            "1",
            "-c",
            "512",
            "--no-warmup",
            "--save-logits",
        ]
        call += ["--logits-output-dir", out, "--fit", "off", *(["--embedding"] if embeds else [])]
        if subprocess.run(call, capture_output=True, stdin=subprocess.DEVNULL).returncode:
            return None
        return np.fromfile(next(path for path in Path(out).glob("*.bin") if "tokens" not in path.name), np.float32)


def does_harm(sound, edited):
    if edited is None or edited.shape != sound.shape:
        return True
    return not np.sum((sound - edited) ** 2) <= HARMLESS_ERROR * np.sum(sound**2)


def errors(path, source=None):
    """List the errors of the steps that look at settings."""
    pair = Pair(path, source, Settings(workspace=Path(path.anchor)))
    findings = check_pairs([pair], only=["integrity", "metadata"]).models[0].findings
    return [f"{finding.subject}: {finding.message}" for finding in findings if finding.severity is Severity.ERROR]
