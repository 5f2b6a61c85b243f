"""Sources as they are published: quantized, or as a PEFT adapter. PEFT judges the merging."""

import shutil
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from tests.support import conversions
from tests.support.checkpoints import (
    CONFIG,
    FIXTURES,
    SOURCE,
    Checked,
    compressed_tensors_config,
    edit_config,
    load,
    round_to_nearest,
    save,
    write_adapter,
)
from tests.support.cli import quantvet
from tests.support.tools import needs_torch
from validator.formats.safetensors.source import open_source
from validator.settings import RunSettings

ROUTES = [("gguf", "model.gguf"), ("onnx", "dynamo.onnx")]
NOT_MERGED = {("adapter_not_merged", "adapter_model.safetensors")}


def quantized(folder, tensors, bits=8):
    config = CONFIG | {"quantization_config": compressed_tensors_config(bits, 32)}
    return save(folder, round_to_nearest(tensors, bits, 32), config)


def plus(tensors, changes, sign=1):
    return tensors | {name: tensors[name].astype("f4") + sign * change for name, change in changes.items()}


@pytest.mark.parametrize(("archive", "file"), ROUTES)
def test_a_source_in_block_fp8_is_decoded(tmp_path, archive, file):
    folder = conversions.unpack(archive, "llama", tmp_path)
    tensors = conversions.read_checkpoint(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:  # blocks of one weight lose nothing
        tensors[f"{name}_scale_inv"] = np.abs(tensors[name]) / 4
        tensors[name] = (4 * np.sign(tensors[name])).astype(ml_dtypes.float8_e4m3fn)
    conversions.write_checkpoint(folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [1, 1]})
    report = conversions.check(folder / file, folder, only={"weights"})
    assert (conversions.errors(report), conversions.warnings(report), conversions.verified(report)) == (set(), set(), 1)

    tensors["model.layers.0.mlp.up_proj.weight_scale_inv"] *= 2
    conversions.write_checkpoint(folder, tensors)
    assert len(conversions.errors(conversions.check(folder / file, folder, only={"weights"}))) == 1


@pytest.mark.parametrize(("archive", "file"), ROUTES)
def test_an_adapter_counts_on_every_route(tmp_path, archive, file):
    folder = conversions.unpack(archive, "llama", tmp_path)
    tensors = conversions.read_checkpoint(folder)
    changes = write_adapter(folder, tensors, 0.2)
    assert conversions.errors(conversions.check(folder / file, folder, only={"weights"})) == NOT_MERGED

    conversions.write_checkpoint(folder, plus(tensors, changes, -1))
    report = conversions.check(folder / file, folder, only={"weights"})
    assert (conversions.errors(report), conversions.warnings(report), conversions.verified(report)) == (set(), set(), 1)


def test_an_export_is_not_run_against_the_unmerged_base(tmp_path):
    folder = conversions.unpack("onnx", "llama", tmp_path)
    tensors = conversions.read_checkpoint(folder)
    conversions.write_checkpoint(folder, plus(tensors, write_adapter(folder, tensors, 0.5), -1))
    report = conversions.check(folder / "dynamo.onnx", folder, only={"outputs"}, run=RunSettings(enabled=True))
    assert (conversions.errors(report), report.incomplete) == (set(), True)
    assert "adapter" in report.step("outputs").reason


@pytest.mark.parametrize(("bits", "size"), [(8, 0.3), (4, 0.02)])
def test_an_adapter_that_was_never_merged_even_below_the_rounding(tmp_path, bits, size):
    source = save(tmp_path / "source", SOURCE, CONFIG)
    changes = write_adapter(source, SOURCE, size)
    merged = Checked(quantized(tmp_path / "merged", plus(SOURCE, changes), bits), source)
    assert (merged.status, merged.errors | merged.warnings) == ("success", set())
    model = quantized(tmp_path / "model", SOURCE, bits)
    assert Checked(model, source).errors == {"adapter_not_merged"}
    assert Checked(model, source / "model.safetensors").errors == set()

    write_adapter(model, SOURCE, size)  # transformers applies it as it loads the model
    assert Checked(model, source).errors == set()


def test_other_damage_is_not_blamed_on_the_adapter(tmp_path):
    source = save(tmp_path / "source", SOURCE, CONFIG)
    tensors = plus(SOURCE, write_adapter(source, SOURCE, 0.3))
    name = "model.layers.0.mlp.up_proj.weight"
    checked = Checked(quantized(tmp_path / "model", tensors | {name: SOURCE[name]}), source)
    assert (checked.errors, checked.subjects("weight_mismatch")) == ({"weight_mismatch"}, {name})


@pytest.mark.parametrize("named", ["org/Base", "../Base", "/elsewhere/Base/", "org/Cached"])
def test_an_adapter_finds_the_base_that_it_names(tmp_path, monkeypatch, named):
    cached = tmp_path / "hub" / "models--org--Cached"
    shutil.copytree(FIXTURES / "source", cached / "snapshots" / ("a" * 40) if "Cached" in named else tmp_path / "Base")
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    changes = write_adapter(tmp_path / "adapter", SOURCE, 0.3, base_model_name_or_path=named)
    checked = Checked(quantized(tmp_path / "model", plus(SOURCE, changes)), tmp_path / "adapter")
    assert (checked.status, checked.errors | checked.warnings, checked.verified) == ("success", set(), 1)


def test_an_adapter_in_the_models_folder_must_be_the_sources(tmp_path):
    source = save(tmp_path / "source", SOURCE, CONFIG)
    model = quantized(tmp_path / "model", SOURCE)
    write_adapter(model, SOURCE, 0.3)
    checked = Checked(model, source)
    assert (checked.status, "adapter_config.json" in checked.steps["weights"].reason) == ("partial", True)
    write_adapter(source, SOURCE, 0.3)
    assert Checked(model, source).status == "success"
    write_adapter(model, SOURCE, 0.3, lora_alpha=80)
    assert Checked(model, source).status == "failed"


def test_a_base_outside_the_workspace_is_not_opened(tmp_path):
    write_adapter(tmp_path / "adapter", SOURCE, 0.3, base_model_name_or_path=str(FIXTURES / "source"))
    checked = Checked(quantized(tmp_path / "model", SOURCE), tmp_path / "adapter", workspace=tmp_path)
    assert (checked.status, checked.errors) == ("partial", set())
    assert "is not beside it" in checked.steps["weights"].reason


def test_the_command_takes_an_adapter_as_the_source(tmp_path):
    shutil.copytree(FIXTURES / "source", tmp_path / "Base")
    write_adapter(tmp_path / "adapter", SOURCE, 0.3, base_model_name_or_path="org/Base")
    done = quantvet("check", quantized(tmp_path / "model", SOURCE), "--source", tmp_path / "adapter")
    assert "adapter_not_merged" in done.stdout


@pytest.mark.parametrize(
    "settings", [{"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"lora_alpha": "8"}, {"fan_in_fan_out": True}]
)
def test_an_adapter_that_cannot_be_merged_leaves_the_run_partial(tmp_path, settings):
    source = save(tmp_path / "source", SOURCE, CONFIG)
    write_adapter(source, SOURCE, 0.3, **settings)
    checked = Checked(quantized(tmp_path / "model", SOURCE), source)
    assert (checked.status, checked.errors) == ("partial", set())
    assert "adapter cannot be merged" in checked.steps["weights"].reason


@needs_torch
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "up_proj"], "use_rslora": True, "alpha_pattern": {"up_proj": 3}}),
        ("llama", {"target_modules": ["v_proj", "embed_tokens"], "use_dora": True, "rank_pattern": {"v_proj": 2}}),
        ("llama", {"target_modules": ["k_proj"], "lora_bias": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
    ],
)
def test_merges_as_peft_does(tmp_path, model_type, settings):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {key: CONFIG[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")}
    config = transformers.AutoConfig.for_model(model_type, intermediate_size=96, attention_bias=True, **shape)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    base.save_pretrained(tmp_path / "source")
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=4, **settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path / "source")
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")

    theirs = load(tmp_path / "merged" / "model.safetensors")
    with closing(open_source(tmp_path / "source")) as source:
        assert (source.obstacle, source.tensors.keys()) == (None, theirs.keys())
        for name, tensor in source.tensors.items():
            margin = tensor.margin.around(tensor).array() if hasattr(tensor, "margin") else 0
            assert np.all(np.abs(tensor.array() - theirs[name].astype("f4")) <= margin), name
    assert Checked(tmp_path / "merged", tmp_path / "source").steps["weights"].findings == ()
