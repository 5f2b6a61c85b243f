"""A model whose weights were not compared never reads as a success."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import gguf_models as g
from tests.support import models
from tests.support.checkpoints import FIXTURES
from tests.support.cli import json_of, listed, refusal, sound_pair, write
from tests.support.layouts import findings_of, verdict
from validator.api.run import run_check
from validator.plan.options import Options

SUCCESS = ("success", {})
NO_SOURCE = ("partial", {"source_not_found": "warning"})
NO_SOURCE_FAILS = ("failed", {"source_not_found": "error"})


def onnx_model(name="model_int8.onnx"):
    return models.save(models.dynamic(models.mlp()), Path(name))


def gguf_model(name="m-Q8_0.gguf", **options):
    return g.write(Path(name), g.weights(), "Q8_0", **options)


def safetensors_model(name="m-W4A16"):
    return shutil.copytree(FIXTURES / "ct_w4a16", name)


every_format = pytest.mark.parametrize("make", [onnx_model, gguf_model, safetensors_model])


@every_format
def test_a_lone_model_is_partial_and_fails_when_more_was_demanded(make):
    make()
    assert verdict() == NO_SOURCE
    assert verdict("--strict") == NO_SOURCE_FAILS
    for bound in ("min-verified-fraction = 0.99", "min-weight-sqnr = 10"):
        write("quantvet.toml", bound)
        assert verdict() == NO_SOURCE_FAILS


def test_one_setting_accepts_that_there_is_no_source():
    onnx_model()
    write("quantvet.toml", "strict = true\nmin-verified-fraction = 0.99\nrules = { source_not_found = 'off' }")
    assert verdict() == ("partial", {})


def test_a_quantized_model_needs_a_source_whatever_its_name_and_a_float_one_does_not():
    onnx_model("model.onnx")
    assert verdict() == NO_SOURCE
    models.save(models.mlp(), Path("model.onnx"))
    assert verdict() == SUCCESS


@every_format
def test_a_model_is_not_verified_by_itself_or_by_a_copy(make):
    model = make()
    Path("elsewhere").mkdir()
    copy = make(f"elsewhere/{model}")
    for source in (model, copy):
        status, rules = verdict(model, "--source", source)
        assert (status, rules["source_is_the_model"]) == ("partial", "warning")
    write("quantvet.toml", "min-verified-fraction = 0.5")
    assert verdict(model, "--source", copy)[1]["source_is_the_model"] == "error"


def test_a_quantized_sibling_is_said_to_be_one():
    g.write(Path("m-Q4_0.gguf"), g.weights(), "Q4_0")
    models.save(models.nbits(models.mlp()), Path("model_q4.onnx"))
    shutil.copytree(FIXTURES / "ct_fp8_static", "m-FP8")
    for model, sibling in (("m-Q4_0.gguf", gguf_model), ("model_q4.onnx", onnx_model), ("m-FP8", safetensors_model)):
        assert verdict(model, "--source", sibling())[1]["source_already_quantized"] == "warning"


def test_a_source_glob_that_matches_nothing_fails():
    sound_pair("fp32/dec.onnx", "int8/dec.onnx")
    write("quantvet.toml", "[[models]]\nquantized = 'int8/dec.onnx'\nsource = 'fp23/*.onnx'")
    (finding,) = findings_of(json_of("check"))
    assert (finding["rule"], finding["severity"], "fp23/*.onnx" in finding["message"]) == (
        *NO_SOURCE_FAILS[1],
        "error",
        True,
    )


def test_a_source_folder_that_serves_only_some_models_fails_the_others():
    sound_pair("fp32/enc.onnx", "int8/enc.onnx")
    models.save(models.dynamic(models.mlp(seed=1)), Path("int8/dec.onnx"))
    assert verdict("int8", "--source", "fp32") == NO_SOURCE_FAILS
    models.save(models.mlp(seed=1), Path("fp32/decoder.onnx"))
    assert listed("int8", "--source", "fp32") == {
        "int8/dec.onnx": "fp32/decoder.onnx",
        "int8/enc.onnx": "fp32/enc.onnx",
    }


def test_a_quantized_model_with_a_float_name_gets_the_named_source():
    sound_pair("fp32/model.onnx", "out/model.onnx")
    models.save(models.nbits(models.mlp()), Path("out/model_q4.onnx"))
    assert set(listed("out", "--source", "fp32/model.onnx").values()) == {"fp32/model.onnx"}
    assert len(listed("out", "--source", "fp32/model.onnx")) == 2


def test_a_source_of_another_format_is_not_dropped_quietly():
    sound_pair()
    gguf_model()
    assert verdict(".", "--source", "model.onnx") == NO_SOURCE_FAILS
    g.write(Path("m-F16.gguf"), g.weights())
    assert verdict(".", "--source", "model.onnx") == ("success", {"source_not_used": "warning"})


def test_a_context_file_without_a_known_key_for_the_source_says_so():
    onnx_model()
    write("c.yaml", "float_model: model.onnx\nquantized_model_path: model_int8.onnx")
    (finding,) = findings_of(json_of("check", "--context", "c.yaml"))
    assert "c.yaml names no source under the key source_model_path" in finding["message"]
    sound_pair()
    assert verdict("--context", "c.yaml")[1] == {"source_not_used": "warning"}
    assert verdict("--context", "c.yaml", "--source", "model.onnx") == SUCCESS


def test_a_bound_on_outputs_that_are_not_compared_is_not_met():
    untested = ("partial", {"bound_not_tested": "warning"})
    sound_pair()
    g.write(Path("m-F16.gguf"), g.weights())
    assert verdict(gguf_model(), "--run", "--min-sqnr", "200") == ("failed", {"bound_not_tested": "error"})
    write("quantvet.toml", "[run]\nmin-sqnr = 200")
    assert verdict("model_int8.onnx") == untested
    os.remove("model.onnx")
    assert verdict("model_int8.onnx", "--run")[1]["bound_not_tested"] == "error"


@pytest.mark.parametrize("file", ["int8/model.onnx", "int8/model.onnx.data", "fp32/model.onnx.data"])
@pytest.mark.parametrize("step", ["invariants", "weights", "outputs"])
def test_a_file_that_shrinks_during_the_check_fails_it(file, step):
    sound_pair("fp32/model.onnx", "int8/model.onnx", external=True)

    def truncate(what, done):
        if what.endswith(step):
            os.truncate(file, 100)

    (model,) = run_check(Options(), truncate).models
    assert (model.ok, "file_truncated" in models.rules(model)) == (False, True)


@pytest.mark.parametrize(
    ("card", "keys", "expected"),
    [
        ("---\nbase_model: org/Base-1.5\ntags: [a]\n---\n# Title", {}, "hf://org/Base-1.5"),
        ("\ufeff---\r\nbase_model:\r\n- org/base\r\n---\r\n", {}, "hf://org/base"),
        ("", {"general.base_model.0.repo_url": "https://huggingface.co/org/base"}, "hf://org/base"),
        ("---\nbase_model: [org/one, org/two]\n---", {}, None),
        ("---\nbase_model: org/base; rm -rf\n---", {"general.source.repo_url": "https://example.invalid/a/b"}, None),
        ("---\nbase_model: {\n---", {}, None),
    ],
)
def test_the_base_model_is_suggested(card, keys, expected):
    gguf_model(keys=keys)
    write("README.md", card)
    (finding,) = findings_of(json_of("check"))
    assert f"`--source {expected}`" in finding["hint"] if expected else "hf://" not in finding["hint"]


def test_pickles_are_never_opened_and_the_message_says_how_to_convert_them():
    onnx_model("m/model_int8.onnx")
    write("m/config.json", "{}")
    write("m/pytorch_model.bin", b"PK\x03\x04")
    shutil.copytree("m", "pickled", ignore=shutil.ignore_patterns("*.onnx"))
    assert "save_pretrained" in findings_of(json_of("check", "m"))[0]["hint"]
    assert "save_pretrained" in refusal("check", "m", "--source", "pickled")
    assert "save_pretrained" in refusal("check", "pickled")
    assert "save_pretrained" in findings_of(json_of("check", "m", "--source", "m/pytorch_model.bin"))[0]["message"]
