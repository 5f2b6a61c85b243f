"""Nothing stale is merged, and a baseline waives only what it saw."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.plan.conftest import in_a_workspace  # noqa: F401
from tests.support import gguf_models as g
from tests.support.checkpoints import FIXTURES
from tests.support.cli import ROOT, json_of, quantvet, sound_pair, write
from tests.support.layouts import findings_of

STORED = ROOT / "tests/fixtures/reports"


def save(name, *words):
    quantvet("check", *words, "--format", "json", "--output", name)


def errors(report):
    return [finding["rule"] for finding in findings_of(report) if finding["severity"] == "error"]


def test_provenance_depends_on_neither_path_nor_time():
    sound_pair("a/model.onnx", "a/model_int8.onnx", external=True)
    shutil.copytree("a", "b/c")
    os.utime("b/c/model_int8.onnx", (0, 0))
    first, second = (json_of("check", folder, "--strict")["models"][0]["provenance"] for folder in ("a", "b"))
    assert (first, first["settings"]) == (second, {"strict": True})
    assert [file["name"] for file in first["quantized_files"]] == ["model_int8.onnx", "model_int8.onnx.data"]


def test_a_part_of_a_file_that_differs_in_one_unsampled_bit_does_not_merge(tmp_path, monkeypatch):
    monkeypatch.setattr("validator.plan.provenance.SAMPLE_BYTES", 1)
    quantized, source = g.pair(tmp_path, "Q4_0")
    save("1.json", quantized, "--source", source, "--tensor-shard", "1/2")
    g.blocks(quantized, g.UP)[77, -1] ^= 1
    save("2.json", quantized, "--source", source, "--tensor-shard", "2/2")
    assert "shards_disagree" in errors(json_of("report", "1.json", "2.json"))


@pytest.mark.parametrize("split", ["--shard", "--tensor-shard"])
@pytest.mark.parametrize("change", ["nothing", "settings", "side file", "version"])
def test_only_what_agrees_is_merged(split, change, monkeypatch):
    sound_pair("a/model.onnx", "a/model_int8.onnx")
    save("1.json", "a", split, "1/2")
    if change == "side file":
        write("a/config.json", "{}")
    if change == "version":
        for module in ("api.run", "plan.shards"):
            monkeypatch.setattr(f"validator.{module}.__version__", "99")
    save("2.json", "a", split, "2/2", *(["--ignore", "x"] if change == "settings" else []))
    assert errors(json_of("report", "1.json", "2.json")) == ([] if change == "nothing" else ["shards_disagree"])


def test_parts_and_a_baseline_of_version_0_2_still_serve():
    parts = [STORED / f"version-0.2-part-{index}.json" for index in (1, 2)]
    assert errors(json_of("report", *parts)) == ["weight_mismatch"]
    write("base.json", json.dumps(json_of("report", *parts)))
    shutil.copytree(ROOT / "examples/demo", ".", dirs_exist_ok=True)
    check = ("broken/model.onnx", "--source", "fp32/model.onnx")
    assert json_of("check", *check, "--baseline", "base.json", "--fail-on", "new")["ok"]
    save("2.json", *check, "--tensor-shard", "2/2")
    assert "shards_disagree" in errors(json_of("report", parts[0], "2.json"))


def edit_config(**changes):
    write("model/config.json", json.dumps(json.loads(Path("model/config.json").read_text()) | changes))


@pytest.mark.parametrize("is_of_this_version", [True, False])
@pytest.mark.parametrize(
    ("changes", "ok"),
    [
        ({}, True),
        ({"transformers_version": "9"}, True),
        ({"hidden_act": "silu"}, True),
        ({"hidden_act": "relu"}, False),
        ({"rms_norm_eps": 10.0}, False),
    ],
)
def test_a_baseline_waives_one_difference_of_a_config(changes, ok, is_of_this_version):
    shutil.copytree(FIXTURES / "ct_w4a16", "model")
    edit_config(hidden_act="tanh", rope_theta=7.0, max_position_embeddings=3)
    check = ("check", "model", "--source", FIXTURES / "source")
    baseline = json_of(*check)
    if not is_of_this_version:
        del baseline["models"][0]["provenance"]
    write("base.json", json.dumps(baseline))
    edit_config(**changes)
    assert (baseline["ok"], json_of(*check, "--baseline", "base.json", "--fail-on", "new")["ok"]) == (False, ok)


def test_a_baseline_from_another_folder_waives_a_changed_file_only_as_it_was():
    sound_pair("base/fp32/model.onnx", "base/int8/model.onnx")
    for name, text in {"fp32/labels.txt": "a\nb", "int8/labels.txt": "b\nb", "fp32/lost.txt": ""}.items():
        write(f"base/{name}", text)
    save("base.json", "base")
    shutil.copytree("base", ".", dirs_exist_ok=True)
    check = ("check", "int8", "--baseline", "base.json", "--fail-on", "new")
    assert errors(json_of(*check)) == []
    write("int8/labels.txt", "b\nc")
    assert errors(json_of(*check)) == ["side_file_changed"]
