"""Models in formats that cannot be read are named, never passed over."""

from pathlib import Path

import pytest

from tests.support.cli import json_of, listed, quantvet, refusal, sound_pair, touch, write

KINDS = {"a.ort": "ORT format", "a.tflite": "LiteRT", "a.xml": "OpenVINO", "a.mlpackage": "Core ML", "a.pte": "Execu"}


def lay_out(name):
    if name.endswith(".mlpackage"):
        touch(f"{name}/Data/model.mlmodel", f"{name}/Data/weights/weight.bin")
        return
    write(name, '<?xml version="1.0"?>')
    if name.endswith(".xml"):
        touch(name.replace(".xml", ".bin"))


@pytest.mark.parametrize("name", [*KINDS, "a.pt", "pytorch_model.bin"])
def test_a_search_names_it_and_is_partial_if_it_seems_quantized(name):
    sound_pair()
    touch("pom.xml", "optimizer.pt", "data.bin")
    lay_out(name)
    said = quantvet("check").stdout
    assert (name in said, json_of("check")["status"]) == (True, "success")
    assert not any(other in said for other in ("pom.xml", "optimizer.pt", "data.bin", "model.mlmodel"))
    lay_out(f"int8_{name}")
    report = json_of("check")
    assert (report["status"], report["models"][-1]["quantized"]) == ("partial", f"int8_{name}")
    assert list(listed("--changed", "model.onnx")) == ["model_int8.onnx"]
    write("quantvet.toml", f'skip = ["*{name}"]')
    assert name not in quantvet("check").stdout


@pytest.mark.parametrize(("name", "kind"), KINDS.items())
def test_named_outright_it_gets_a_sentence_that_says_what_it_is(name, kind):
    lay_out(name)
    assert kind in refusal("check", name)
    assert f"cannot read {name}" in refusal("check", ".")
    sound_pair()
    assert kind in refusal("check", "model_int8.onnx", "--source", name)
    assert name in quantvet("check", name, "model_int8.onnx").stdout


def test_init_leaves_it_out():
    sound_pair()
    touch("model_q4.ort")
    quantvet("init")
    assert ".ort" not in Path("quantvet.toml").read_text()
