"""The effective config, and how it is held to the real transformers."""

import json
import random
import shutil

import pytest

from tests.support import config_sweep, key_sweep
from tests.support.conversions import unpack
from tests.support.tools import needs_torch
from validator.architectures.config import ModelConfig
from validator.loaders.facts import fact
from validator.loaders.transformers import effective_config, versions

SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4}
CONFIGS = [
    {"model_type": "llama", **SMALL, "rope_theta": 5e5},
    {"model_type": "qwen2", **SMALL, "num_key_value_heads": 2},
    {"model_type": "gemma3_text", **SMALL, "sliding_window_pattern": 2, "rope_local_base_freq": 500.0},
    {"model_type": "gpt_neox", **SMALL, "rotary_pct": 0.5, "rotary_emb_base": 100},
    {"model_type": "gpt2", **SMALL},
    {"model_type": "gpt_oss", **SMALL, "rope_theta": 1e3},
    {"model_type": "qwen3_next", **SMALL, "full_attention_interval": 2},
]


def test_defaults_are_filled_in_and_nothing_stated_is_lost():
    config = effective_config({"model_type": "llama", **SMALL, "mine": 1, "mlp_bias": None})
    assert (config["tie_word_embeddings"], config["head_dim"], config["num_key_value_heads"]) == (False, 16, 4)
    assert (config["mine"], config["mlp_bias"], ModelConfig(config).rope["rope_theta"]) == (1, None, 1e4)


def test_a_text_model_has_its_own_class_whether_nested_or_not():
    nested = effective_config({"model_type": "gemma3", "tie_word_embeddings": False, "text_config": SMALL})
    assert (ModelConfig(nested).head_size, ModelConfig(nested).values["tie_word_embeddings"]) == (256, False)
    flat = ModelConfig(effective_config({"model_type": "qwen2_5_vl", **SMALL}))
    assert (flat.model_type, flat.values["hidden_size"], flat.rope["rope_theta"]) == ("qwen2_5_vl", 64, 1e6)


@pytest.mark.parametrize("model_type", ["of-its-own", None, ["llama"]])
def test_an_unknown_class_adds_nothing(model_type):
    assert effective_config({"model_type": model_type, **SMALL}) == {"model_type": model_type, **SMALL}


@pytest.mark.parametrize("layers", [10**12, "many", -1.5, {}])
def test_a_default_that_cannot_be_worked_out_stays_absent(layers):
    assert "layer_types" not in effective_config({"model_type": "gemma2", "num_hidden_layers": layers})


@needs_torch
def test_the_data_is_what_the_pinned_transformers_says():
    import transformers

    from scripts.loaders.probe_transformers import probe

    if transformers.__version__ != versions()[0]:
        pytest.skip(f"the data is of transformers {versions()[0]}")
    names = ["llama", "gemma3", "qwen3_moe", "bert", "t5", "llava", "videomae", "superglue"]
    assert probe(names)["configs"] == {name: fact("transformers", "configs", name) for name in names}


@needs_torch
@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["model_type"])
def test_the_effective_config_is_the_one_that_transformers_builds(config):
    from transformers import AutoConfig

    real = json.loads(json.dumps(AutoConfig.for_model(**config).to_dict()))
    ours = effective_config(config)
    shared = [key for key in ours if key in real]
    assert len(shared) > 15
    assert {key: ours[key] for key in shared} == {key: real[key] for key in shared}


@needs_torch
@pytest.mark.parametrize("family", ["llama3", "gemma2", "qwen3moe"])
def test_an_edit_fails_if_it_does_harm_and_a_default_does_not(tmp_path, family):
    source = unpack("gguf", family, tmp_path)
    (source / "model.gguf").unlink()
    copy = shutil.copytree(source, tmp_path / "copy")
    config = json.loads((source / "config.json").read_text())
    sound = config_sweep.behaviour(source)
    assert sound is not None
    for edit in random.Random(family).sample(list(config_sweep.edits(config)), 8):
        (copy / "config.json").write_text(json.dumps(config_sweep.edited(config, edit)))
        errors = key_sweep.errors(copy, source)
        if key_sweep.does_harm(sound, config_sweep.behaviour(copy)):
            assert errors, edit
        elif edit.kind == "written out":
            assert not errors, edit


def built(config, **options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {**SMALL, "num_hidden_layers": 1, "vocab_size": 12, "intermediate_size": 8}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**{**sizes, **config}), **options).eval()


@needs_torch
def test_a_longer_context_changes_nothing_and_a_shorter_one_refuses_a_prompt():
    import torch

    prompt = torch.arange(32)[None] % 7 + 3
    short, usual, long = (built({"model_type": "llama", "max_position_embeddings": size}) for size in (16, 64, 256))
    assert torch.equal(usual(prompt).logits, long(prompt).logits)
    assert usual.generate(prompt).shape[1] > 32
    with pytest.raises(ValueError, match="max_length"):
        short.generate(prompt)


@needs_torch
def test_latent_attention_needs_its_count_of_key_heads_when_it_is_eager():
    import torch

    config = {"model_type": "deepseek_v3", "q_lora_rank": 8, "kv_lora_rank": 8}
    prompt = torch.tensor([[3, 4, 5]])
    assert built({**config, "num_key_value_heads": 4}, attn_implementation="eager")(prompt).logits.isfinite().all()
    with pytest.raises(RuntimeError):
        built(config, attn_implementation="eager")(prompt)
