"""A whole release with no config: a checkpoint, its float file, the variants, a projector and an adapter."""

import json
import shutil
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

from tests.support.cli import LFS_POINTER, json_of, listed, quantvet, write
from tests.support.conversions import edit_checkpoint, edit_gguf, edit_json, read_gguf, unpack
from tests.support.layouts import findings_of, verdict
from validator.bridges.gguf.table import CHECKS
from validator.engine import check_pairs
from validator.report import StepResult
from validator.settings import Pair, RunSettings, Settings

FLOAT, VARIANT = "Tiny-GGUF/Tiny-F16.gguf", "Tiny-GGUF/Tiny-Q8_0.gguf"
CHAIN = {FLOAT: "Tiny", VARIANT: FLOAT}


def take(archive, family, folder, files):
    """Unpack a checkpoint as `folder`, and move the converted `files` out of it."""
    unpack(archive, family, Path("../unpacked")).rename(folder)
    for name, place in files.items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).rename(place)


def quantize(source, target):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture", "general.file_type")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for each in reader.tensors:
        if each.data.dtype == np.float16 and each.data.shape[-1] % 32 == 0:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(each.name, gguf.quantize(each.data.astype(np.float32), kind), raw_dtype=kind)
        else:
            writer.add_tensor(each.name, each.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted(checkpoint, file):
    """Lay out a checkpoint and its F16 conversion. Its adapter and LoRA file stay in ../run."""
    take("adapters", "llama", "../run", {"base/model.gguf": file})
    shutil.copytree("../run/base", checkpoint, dirs_exist_ok=True)


def release(checkpoint="Tiny", **keys):
    converted(checkpoint, FLOAT)
    edit_gguf(Path(FLOAT), keys)
    quantize(FLOAT, VARIANT)


def export(checkpoint="bert", folder="bert/onnx"):
    take("onnx", "bert", checkpoint, {"optimum.onnx": f"{folder}/model.onnx"})
    quantize_dynamic(f"{folder}/model.onnx", f"{folder}/model_int8.onnx", op_types_to_quantize=["MatMul"])


def failed(*words):
    return [model["quantized"] for model in json_of("check", *words)["models"] if not model["ok"]]


@pytest.mark.parametrize("checkpoint", ["Tiny", "weights"])
def test_each_link_is_checked_once_whether_names_or_contents_tell_it(checkpoint):
    release(checkpoint)
    assert listed() == listed("Tiny-GGUF") == {FLOAT: checkpoint, VARIANT: FLOAT}
    assert verdict() == ("success", {})


def test_the_converters_fault_is_blamed_on_the_float_file():
    release(**{"llama.rope.freq_base": 77.0})
    assert failed() == [FLOAT]


def test_the_quantizers_fault_is_blamed_on_the_variant():
    release()
    name = "blk.0.ffn_up.weight"
    shutil.copy(FLOAT, "../damaged.gguf")
    edit_gguf(Path("../damaged.gguf"), tensors={name: read_gguf(FLOAT)[1][name][::-1]})
    quantize("../damaged.gguf", VARIANT)
    assert failed() == [VARIANT]


def test_the_chain_is_not_followed_past_what_was_named_or_skipped():
    release()
    assert listed(VARIANT) == listed("Tiny-GGUF", "--source", FLOAT) == {VARIANT: FLOAT}
    write("quantvet.toml", f'skip = ["{FLOAT}"]')
    assert listed()[VARIANT] == FLOAT
    assert FLOAT not in listed()


def test_a_checkpoint_that_is_only_pointers_is_no_link():
    release()
    write("Tiny/model.safetensors", LFS_POINTER)
    assert listed() == {VARIANT: FLOAT}


def test_a_change_selects_the_links_that_it_touches():
    release()
    export()
    assert listed("--changed", "Tiny/config.json") == {FLOAT: "Tiny"}
    assert listed("--changed", FLOAT) == CHAIN
    assert listed("--changed", VARIANT) == {VARIANT: FLOAT}
    assert listed("--changed", "bert/onnx/model_int8.onnx") == {"bert/onnx/model_int8.onnx": "bert/onnx/model.onnx"}
    assert listed("--changed", "README.md") == {}
    files = quantvet("list", "--format", "files", "--changed", FLOAT).stdout.split()
    assert {FLOAT, VARIANT, "Tiny/model.safetensors"} <= set(files)
    assert not any(file.startswith("bert/onnx") for file in files)


def test_shards_share_the_links():
    release()
    first, second = (listed("--shard", f"{index}/2") for index in (1, 2))
    assert (len(first), len(second), first | second) == (1, 1, CHAIN)


def test_a_repository_on_the_hub_is_followed_too(hub):
    converted("../Tiny", "../Tiny/gguf/model-F16.gguf")
    edit_gguf(Path("../Tiny/gguf/model-F16.gguf"), {"llama.rope.freq_base": 77.0})
    quantize("../Tiny/gguf/model-F16.gguf", "../Tiny/gguf/model-Q8_0.gguf")
    hub.publish("org/Tiny", "../Tiny")
    assert failed("hf://org/Tiny") == ["hf://org/Tiny/gguf/model-F16.gguf"]


@pytest.mark.parametrize(("checkpoint", "folder"), [("bert", "bert/onnx"), ("weights", "exported")])
def test_an_export_can_fail_the_run_but_does_not_make_it_partial(checkpoint, folder):
    export(checkpoint, folder)
    assert listed()[f"{folder}/model.onnx"] == checkpoint
    assert verdict("--strict") == ("success", {})
    name = "bert__encoder__layer__0__output__dense__bias"
    edit_checkpoint(Path(checkpoint), **{name: lambda bias: bias + 1})
    assert failed() == [f"{folder}/model.onnx"]


def test_an_export_whose_variant_was_paired_by_content_is_followed():
    export()
    Path("bert/onnx/model_int8.onnx").rename("bert/onnx/small.onnx")
    assert listed() == {"bert/onnx/model.onnx": "bert", "bert/onnx/small.onnx": "bert/onnx/model.onnx"}


def test_init_keeps_the_chain_and_its_verdict():
    export()
    before = listed()
    quantvet("init")
    assert (listed(), verdict()) == (before, ("success", {}))


def test_what_is_asked_of_quantized_models_is_not_asked_of_the_float_file():
    export()
    rules = json.dumps({"exclude": ["embeddings.*"]})
    link = json_of("check", "--target", "qnn", "--quant-config", rules)["models"][0]
    assert (link["quantized"], link["ok"]) == ("bert/onnx/model.onnx", True)


@pytest.mark.parametrize("name", ["mmproj-Tiny-F16.gguf", "Tiny.mmproj-f16.gguf", "mmproj-F16.gguf", "tower.gguf"])
def test_a_projector_finds_its_checkpoint(name):
    take("projectors", "gemma3", "Tiny", {"mmproj-F16.gguf": f"Tiny-GGUF/{name}"})
    assert listed() == {f"Tiny-GGUF/{name}": "Tiny"}
    assert verdict() == ("success", {})


def test_another_models_projector_is_held_to_the_checkpoint_of_the_model_beside_it():
    take("projectors", "qwen3vl", "Tiny", {"mmproj-F16.gguf": "../own.gguf"})
    take("projectors", "gemma3", "../other", {"mmproj-F16.gguf": "Tiny-GGUF/mmproj-F16.gguf"})
    take("gguf", "llama", "../text", {"model.gguf": FLOAT})
    assert listed()["Tiny-GGUF/mmproj-F16.gguf"] == "Tiny"
    shutil.copy(FLOAT, "Tiny-GGUF/Other-F16.gguf")
    assert listed()["Tiny-GGUF/mmproj-F16.gguf"] is None


def test_a_projector_is_not_compared_with_the_text_model_that_was_named():
    release()
    take("projectors", "gemma3", "../other", {"mmproj-F16.gguf": "Tiny-GGUF/mmproj-F16.gguf"})
    quantize("Tiny-GGUF/mmproj-F16.gguf", "Tiny-GGUF/mmproj-Q8_0.gguf")
    assert listed("Tiny-GGUF", "--source", FLOAT)["Tiny-GGUF/mmproj-Q8_0.gguf"] == "Tiny-GGUF/mmproj-F16.gguf"


def test_a_multimodal_release_without_a_projector_is_told_so():
    release()
    edit_json(Path("Tiny/config.json"), vision_config={"hidden_size": 16})
    assert verdict() == ("success", {"projector_missing": "warning"})
    assert verdict(VARIANT, "--source", "Tiny") == ("success", {})
    take("projectors", "gemma3", "../other", {"mmproj-F16.gguf": "Tiny-GGUF/mmproj/mmproj-F16.gguf"})
    assert "projector_missing" not in {each["rule"] for each in findings_of(json_of("check"))}


def test_a_base_that_is_published_with_its_lora_file_has_not_forgotten_to_merge():
    release()
    assert verdict("Tiny-GGUF", "--source", "../run/adapter") == ("failed", {"adapter_not_merged": "error"})
    shutil.copy("../run/lora-F16.gguf", "Tiny-GGUF")
    assert verdict("Tiny-GGUF", "--source", "../run/adapter") == ("success", {})


@pytest.mark.parametrize(("adapter", "expected"), [("run/adapter", {}), ("run/other", {"adapter_not_merged": "error"})])
def test_only_the_lora_file_of_the_same_adapter_excuses_an_unmerged_model(adapter, expected):
    converted("Tiny", FLOAT)
    shutil.copytree("../run/base", "run/base")
    for name in ("adapter", "other"):
        shutil.copytree("../run/adapter", f"run/{name}")
    shutil.copy("../run/lora-F16.gguf", "Tiny-GGUF")
    sources = {FLOAT: "run/adapter", "Tiny-GGUF/lora-F16.gguf": adapter}
    write("quantvet.toml", "".join(f'[[models]]\nquantized="{q}"\nsource="{s}"\n' for q, s in sources.items()))
    assert verdict() == ("failed" if expected else "success", expected)


@pytest.mark.parametrize("file", ["run/adapter/x-F16-LoRA.gguf", "run/adapter-F16.gguf", "run/gguf/tuned.gguf"])
def test_a_lora_file_finds_its_adapter(file):
    take("adapters", "rslora", "run", {})
    Path(file).parent.mkdir(exist_ok=True)
    Path("run/lora-F16.gguf").rename(file)
    assert listed()[file] == listed("--changed", "run/adapter/adapter_config.json")[file] == "run/adapter"
    assert verdict() == ("failed", {"adapter_scale_wrong": "error"})


@pytest.mark.parametrize("steps", [["md5", "weights", "outputs"], ["outputs"]])
def test_every_step_takes_the_base_for_a_model_beside_its_lora_file(monkeypatch, steps):
    converted("Tiny", FLOAT)
    quantize(FLOAT, VARIANT)
    seen = {}

    def note(step, job):
        seen[step, job.pair.ships_adapter] = bool(job.reference.changed), job.shared
        return StepResult.not_applicable(step, "only its source is of interest")

    for step in ("md5", "outputs"):
        monkeypatch.setitem(CHECKS, step, partial(note, step))
    settings = Settings(workspace=Path("..").resolve(), run=RunSettings(enabled=True))
    pairs = [Pair(Path(VARIANT), Path("../run/adapter"), settings, ships_adapter=ships) for ships in (True, False)]
    check_pairs(pairs, only=steps)
    assert {key: is_merged for key, (is_merged, _) in seen.items()} == {
        (step, ships): not ships for step in steps if step != "weights" for ships in (True, False)
    }
    assert seen["outputs", True][1] is not seen["outputs", False][1], "the two sources would share their logits"
