"""The type of each value of the JSON report, in every format. Scripts rely on them, so a pinned line never changes.

`UPDATE_SNAPSHOTS=1 pytest tests/api/test_json_types.py` pins the keys that are new.
"""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from tests.support import checkpoints, gguf_models, models
from tests.support.cli import json_of, sound_pair, write

PINNED = Path(__file__).parents[1] / "fixtures" / "reports" / "json-types.txt"
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
# Objects whose keys are data.
TABLES = {"op_type_counts", "dtype_counts", "weights_by_type", "classes", "explained", "fusions", "ignored_findings"}
EXCLUDE = ("--quant-config", json.dumps({"exclude": ["*.bias", "*norm*"]}))


def onnx_pair():
    sound_pair("fp32/model.onnx", "int8/model.onnx")
    changed = models.edit(models.dynamic(models.mlp()), "dense1.bias", lambda bias: bias * 1.5)
    models.save(changed, Path("int8/model.onnx"))
    write("fp32/vocab.txt", "a")
    write("int8/vocab.txt", "b")
    return "int8/model.onnx", "--source", "fp32/model.onnx", "--run", "--advise", "--target", "cpu"


def gguf_pair():
    Path("f16").mkdir()
    Path("q8").mkdir()
    source = gguf_models.write(Path("f16/m.gguf"), gguf_models.weights())
    quantized = gguf_models.write(Path("q8/m.gguf"), gguf_models.weights(), "Q8_0", {"llama.context_length": 32})
    gguf_models.blocks(quantized, gguf_models.UP)[77, -1] ^= 1
    quantized.write_bytes(quantized.read_bytes()[:-100])
    return quantized, "--source", source


def safetensors_pair():
    shutil.copytree(checkpoints.FIXTURES / "source", "source")
    quantized = checkpoints.copy_fixture("ct_w4a16", Path())
    with checkpoints.edit_tensors(quantized) as tensors:
        name = next(name for name in sorted(tensors) if name.endswith("weight_scale"))
        tensors[name] = tensors[name] + tensors[name]
    return quantized, "--source", "source"


PAIRS = {"onnx": onnx_pair, "gguf": gguf_pair, "safetensors": safetensors_pair}


def types_in(value, path=""):
    """Each path that holds a value, with its type. A null stands for a value of any type."""
    if value is None:
        return
    yield path, TYPES[type(value)]
    if isinstance(value, list):
        for item in value:
            yield from types_in(item, f"{path}[]")
    elif isinstance(value, dict):
        is_table = path.rpartition(".")[2] in TABLES
        for key, item in value.items():
            if key == "facts":
                yield from types_in(item, value["step"])
            else:
                yield from types_in(item, f"{path}.{'*' if is_table else key}")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """For each format, the paths and types of a run that uses all that it can."""
    by_format = {}
    for format, make_pair in PAIRS.items():
        with chdir(tmp_path_factory.mktemp(format)):
            check = ("check", *make_pair(), *EXCLUDE, "--shard", "1/1")
            write("base.json", json.dumps(json_of(*check)))
            report = json_of(*check, "--baseline", "base.json", "--fail-on", "new")
        by_format[format] = set(types_in(report, "report"))
    return by_format


@pytest.fixture(scope="module")
def pinned(found):
    lines = map(str.split, PINNED.read_text().splitlines())
    pins = {(path, kind): set(formats) for path, kind, *formats in lines}
    if os.environ.get("UPDATE_SNAPSHOTS"):
        for format, entries in found.items():
            for path, kind in entries:
                if kind != "integer" or (path, "number") not in pins:
                    pins.setdefault((path, kind), set()).add(format)
        PINNED.write_text("".join(f"{' '.join((*pin, *sorted(pins[pin])))}\n" for pin in sorted(pins)))
    return pins


def fits(kind, pinned_kind):
    return kind == pinned_kind or (kind, pinned_kind) == ("integer", "number")


@pytest.mark.parametrize("format", PAIRS)
def test_every_pinned_key_is_still_there(found, pinned, format):
    expected = {path for (path, _), formats in pinned.items() if format in formats}
    assert len(expected) > 100
    assert expected - {path for path, _ in found[format]} == set()


@pytest.mark.parametrize("format", PAIRS)
def test_a_key_has_its_pinned_type_in_every_format(found, pinned, format):
    wrong = [(path, kind) for path, kind in found[format] for at, pin in pinned if at == path and not fits(kind, pin)]
    assert wrong == []
