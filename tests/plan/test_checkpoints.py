"""A checkpoint folder is one model."""

import shutil
from pathlib import Path

import pytest

from tests.support.checkpoints import FIXTURES
from tests.support.cli import LFS_POINTER, json_of, listed, quantvet, sound_pair, touch, write
from tests.support.layouts import checkpoint, verdict
from validator.api.run import find_pairs
from validator.plan.options import Options


def quantized_checkpoint(folder):
    shutil.copytree(FIXTURES / "ct_w4a16", folder, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("quantized", "source"),
    [
        ("Qwen2.5-0.5B-GPTQ-Int4", "Qwen2.5-0.5B"),
        ("models/Llama-FP8-dynamic", "models/Llama-bf16"),
        ("Llama-bnb-4bit", "Llama"),
        ("int4", "fp32"),
        ("w4a16", "."),
        ("Llama-Q4_K_M.gguf", "Llama"),
        ("gguf/Llama-Q4_K_M.gguf", "Llama"),
        ("Llama/Llama-Q4_K_M.gguf", "Llama"),
        ("onnx/model_qint8_avx512.onnx", "."),
        ("bert/onnx/int8/model.onnx", "bert"),
    ],
)
def test_names_and_places_pair_without_a_look_at_the_values(quantized, source):
    checkpoint(source)
    if quantized.endswith(("onnx", "gguf")):
        touch(quantized)
    else:
        touch(f"{quantized}/config.json", f"{quantized}/model.safetensors")
    assert listed() == listed(quantized) == {quantized: source}


@pytest.mark.parametrize("quantized", ["onnx/vocoder_int8.onnx", "other/model_int8.onnx"])
def test_an_unrelated_file_in_the_repository_is_not_paired_by_its_place(quantized):
    checkpoint(".")
    touch(quantized)
    assert listed(quantized) == {quantized: None}


@pytest.mark.parametrize(
    "name", ["", "config.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors", "*.safetensors"]
)
def test_any_of_its_files_stands_for_the_folder(name):
    checkpoint("a", shards=2)
    checkpoint("b", shards=2)
    assert listed(f"b/{name}", "--source", f"a/{name}") == {"b": "a"}
    write("quantvet.toml", f"[[models]]\nquantized = 'b/{name}'\nsource = 'a/{name}'")
    assert listed() == listed("b") == {"b": "a"}


def test_a_shell_glob_of_its_files_is_one_model_and_other_weights_stand_for_themselves():
    checkpoint("a", shards=2)
    touch("a/tokenizer.json", "voices/alice.safetensors")
    assert listed(*Path("a").iterdir()) == listed() == {"a": None}
    touch("a/adapter.safetensors")
    assert list(listed("a/adapter.safetensors", "voices/alice.safetensors")) == [
        "a/adapter.safetensors",
        "voices/alice.safetensors",
    ]


def test_a_checkpoint_that_lost_its_config_is_still_found():
    quantized_checkpoint("m")
    Path("m/config.json").unlink()
    assert list(listed()) == ["m"]


def test_a_float_checkpoint_gets_integrity_only_and_init_keeps_it_so():
    shutil.copytree(FIXTURES / "source", "m [1]")
    before = quantvet("check").stdout
    quantvet("init")
    assert (quantvet("check").stdout, verdict()) == (before, ("success", {}))
    write("quantvet.toml", "[[models]]\nquantized = 'm [1]'")
    assert "quantization_did_not_run" in verdict()[1]


def test_a_float_export_beside_its_checkpoint_stays_the_source_of_onnx_files():
    sound_pair("fp32/model.onnx", "int8/model.onnx")
    checkpoint("fp32")
    touch("m-Q8_0.gguf", "fp32/m-F16.gguf")
    assert listed("int8", "m-Q8_0.gguf", "--source", "fp32") == {
        "int8/model.onnx": "fp32/model.onnx",
        "m-Q8_0.gguf": "fp32",
    }


def test_a_float_checkpoint_among_the_models_is_not_taken_for_a_quantized_one():
    sound_pair("fp32/net.onnx", "out/model.onnx")
    checkpoint("out")
    assert listed("out", "--source", "fp32") == {"out": None, "out/model.onnx": "fp32/net.onnx"}


def test_float_conversions_are_checked_against_a_named_checkpoint_too():
    checkpoint("ckpt")
    sound_pair("onnx/model.onnx", "onnx/model_int8.onnx")
    pairs = find_pairs(Options(paths=("onnx",), source="ckpt"))
    assert [(pair.source.name, pair.named_quantized) for pair in pairs] == [("ckpt", False), ("ckpt", True)]


def test_pointers_of_a_float_checkpoint_do_not_fail_the_exports_but_those_of_a_quantized_one_do():
    sound_pair("onnx/model.onnx", "onnx/model_int8.onnx")
    checkpoint(".")
    write("model.safetensors", LFS_POINTER)
    assert [model["quantized"] for model in json_of("check")["models"]] == ["onnx/model_int8.onnx"]
    write("config.json", '{"quantization_config": {"quant_method": "gptq"}}')
    assert verdict()[1]["file_lfs_pointer"] == "error"


@pytest.mark.parametrize(
    ("changed", "is_selected"),
    [
        ("m-W4A16/model.safetensors", True),
        ("m-W4A16/recipe.yaml", True),
        ("m/model-00002-of-00002.safetensors", True),
        ("m/config.json", True),
        ("m/additional_chat_templates/tools.jinja", True),
        ("m/tokenizer.json", True),
        ("m/scripts/train.py", False),
        ("README.md", False),
    ],
)
def test_a_change_to_one_of_its_files_selects_it(changed, is_selected):
    checkpoint("m")
    quantized_checkpoint("m-W4A16")
    assert listed("--changed", changed) == ({"m-W4A16": "m"} if is_selected else {})


def test_a_checkpoint_at_the_top_is_not_changed_by_every_commit():
    checkpoint(".")
    touch("onnx/model_int8.onnx")
    assert listed("--changed", "README.md", "train.py", "docs/config.json") == {}
    assert listed("--changed", "tokenizer.json") == {"onnx/model_int8.onnx": "."}
