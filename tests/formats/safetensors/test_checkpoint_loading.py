"""What will be loaded: files, names, heads and static scales. transformers judges the names."""

import json
from contextlib import closing

import numpy as np
import pytest

from tests.support.checkpoints import (
    CONFIG,
    FIXTURES,
    SOURCE,
    Checked,
    compressed_tensors_config,
    copy_fixture,
    edit_config,
    edit_declaration,
    edit_json,
    edit_tensors,
    load,
    round_to_nearest,
    save,
    split_in_two,
)
from tests.support.tools import needs_torch
from validator.formats.safetensors.file.checkpoint import read_checkpoint
from validator.loaders import checkpoints

MISNAMED = "safetensors_tensor_misnamed"


def without_metadata(model):
    with edit_json(split_in_two(model)[2]) as index:
        del index["metadata"]


def with_status(status):
    def edit(model):
        with edit_declaration(model) as declaration:
            declaration["quantization_status"] = status

    return edit


@pytest.mark.parametrize(
    ("edit", "rule"),
    [
        (without_metadata, "safetensors_index_mismatch"),
        (lambda model: (model / "model.safetensors").rename(model / "w4.safetensors"), "safetensors_file_misnamed"),
        (with_status("frozen"), "quantization_config_invalid"),
        (with_status(None), "quantization_config_invalid"),
    ],
)
def test_what_only_transformers_refuses_is_a_warning_for_vllm(tmp_path, edit, rule):
    model = copy_fixture("ct_w4a16", tmp_path)
    edit(model)
    assert Checked(model).errors == {rule}
    served = Checked(model, targets=("vllm",))
    assert (served.errors, served.warnings) == (set(), {rule})


def test_an_index_with_a_byte_order_mark(tmp_path):
    model = copy_fixture("ct_w4a16", tmp_path)
    index = split_in_two(model)[2]
    index.write_text(index.read_text(), "utf-8-sig")
    assert Checked(model).errors == {"safetensors_index_mismatch"}


def test_a_file_that_the_config_names_or_a_variant_is_found(tmp_path):
    model = copy_fixture("ct_w4a16", tmp_path)
    (model / "model.safetensors").rename(model / "model.int4.safetensors")
    assert Checked(model, None).errors == set()
    (model / "model.int4.safetensors").rename(model / "w4.safetensors")
    edit_config(model, transformers_weights="w4.safetensors")
    assert Checked(model).status == "success"


def test_a_config_that_names_other_weights_than_those_checked(tmp_path):
    model = copy_fixture("ct_w4a16", tmp_path)
    save(model, SOURCE, name="other.safetensors")
    edit_config(model, transformers_weights="other.safetensors")
    checked = Checked(model)
    assert (checked.status, "other.safetensors" in checked.steps["integrity"].reason) == ("partial", True)


@pytest.mark.parametrize(
    ("ignore", "errors"), [(["lm_head"], set()), (["re:.*head"], set()), ([], {"ignore_list_mismatch"})]
)
def test_a_tied_head_must_be_on_the_ignore_list(tmp_path, ignore, errors):
    tensors = {name: values for name, values in SOURCE.items() if name != "lm_head.weight"}
    config = CONFIG | {"tie_word_embeddings": True}
    source = save(tmp_path / "source", tensors, config)
    config["quantization_config"] = compressed_tensors_config(8, ignore=ignore)
    assert Checked(save(tmp_path / "model", round_to_nearest(tensors, 8), config), source).errors == errors


def test_a_head_is_needed_where_the_class_does_not_tie_by_default(tmp_path):
    model = copy_fixture("ct_w4a16", tmp_path)
    with edit_tensors(model) as tensors:
        del tensors["lm_head.weight"]
    with edit_json(model / "config.json") as config:
        del config["tie_word_embeddings"]
    assert Checked(model, None).subjects("safetensors_tensor_absent") == {"lm_head.weight"}


@pytest.mark.parametrize(
    ("old", "new", "is_found"),
    [
        ("model.", "", True),
        ("model.", "model.model.", True),
        ("model.", "language_model.model.", False),
        ("", "_orig_mod.", False),
    ],
)
@pytest.mark.parametrize("source", [FIXTURES / "source", None])
def test_prefixes(tmp_path, old, new, is_found, source):
    model = copy_fixture("ct_w4a16", tmp_path)
    with edit_tensors(model) as tensors:
        for name in [name for name in tensors if name.startswith(old) and "lm_head" not in name]:
            tensors[new + name.removeprefix(old)] = tensors.pop(name)
    checked = Checked(model, source)
    assert checked.errors == set() if is_found else MISNAMED in checked.errors


def test_a_new_prefix_under_the_models_own_code_is_a_warning(tmp_path):
    config = CONFIG | {"auto_map": {"AutoModel": "modeling.Own"}}
    source = save(tmp_path / "source", SOURCE, config)
    tensors = {name.replace("model.", "model.language_model."): each for name, each in SOURCE.items()}
    config["quantization_config"] = compressed_tensors_config(8)
    checked = Checked(save(tmp_path / "model", round_to_nearest(tensors, 8), config), source)
    assert (checked.errors, checked.warnings) == (set(), {MISNAMED})


TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "vocab_size": 32}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
MODELS = {
    "MixtralForCausalLM": TEXT | {"num_local_experts": 2},
    "LlavaForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
}
# What happens to names in the field.
RENAMINGS = [
    ("MixtralForCausalLM", {}),
    ("MixtralForCausalLM", {"block_sparse_moe": "mlp"}),
    ("MixtralForCausalLM", {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}),
    ("LlavaForConditionalGeneration", {}),
    ("LlavaForConditionalGeneration", {"language_model.model.": "model.language_model."}),
    ("LlavaForConditionalGeneration", {"vision_tower.": "model.language_model.vision_tower."}),
    ("LlavaForConditionalGeneration", {"language_model.model.": "model."}),
]


@needs_torch
@pytest.mark.parametrize(("name", "renamings"), RENAMINGS)
def test_a_name_fails_if_transformers_drops_it(tmp_path, name, renamings):
    import transformers

    cls = getattr(transformers, name)
    cls(cls.config_class(**MODELS[name])).save_pretrained(tmp_path / "source")
    config = json.loads((tmp_path / "source" / "config.json").read_text())
    tensors = load(tmp_path / "source" / "model.safetensors")
    for old, new in renamings.items():
        assert any(old in key for key in tensors)
        tensors = {key.replace(old, new): values for key, values in tensors.items()}
    model = save(tmp_path / "model", {key: each.astype("f2") for key, each in tensors.items()}, config)

    _, loaded = cls.from_pretrained(model, output_loading_info=True)
    with closing(read_checkpoint(model)) as checkpoint:
        known = checkpoints.model_class(config)
        assert sum(known.place_of(key) is None for key in checkpoint.tensors) == len(loaded["unexpected_keys"])
    assert (MISNAMED in Checked(model, tmp_path / "source").errors) == bool(loaded["missing_keys"])


def test_a_float_tower_must_be_on_the_ignore_list(tmp_path):
    tower = "vision_tower.vision_model.encoder.layers.0.mlp.fc1"
    tensors = {f"language_model.{name}": values for name, values in SOURCE.items()}
    tensors[f"{tower}.weight"] = SOURCE["lm_head.weight"]
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava", "text_config": CONFIG}
    stored = round_to_nearest(tensors, 8, ignore=("language_model.lm_head", tower))
    for entry, subjects in [("other", {tower}), ("re:model.vision_tower.*", set()), (f"model.{tower}", set())]:
        config["quantization_config"] = compressed_tensors_config(8, ignore=["lm_head", entry])
        assert Checked(save(tmp_path, stored, config), None).subjects("ignore_list_mismatch") == subjects


@pytest.mark.parametrize("head", ["mtp.layers.0", "model.layers.1"])
@pytest.mark.parametrize(("declared", "warnings"), [(1, {"mtp_head_lost"}), (0, set())])
def test_an_mtp_head_that_is_declared_must_be_kept(tmp_path, head, declared, warnings):
    draft = {name.replace("model.layers.0", head): values for name, values in SOURCE.items()}
    config = CONFIG | {"num_nextn_predict_layers": declared}
    source = save(tmp_path / "source", SOURCE | draft, config)
    config["quantization_config"] = compressed_tensors_config(8)
    model = save(tmp_path / "model", round_to_nearest(SOURCE, 8), config)
    assert (Checked(model, source).errors, Checked(model, source).warnings) == (set(), warnings)
    assert Checked(model, None).warnings - {"source_not_found"} == warnings
    assert Checked(save(model, round_to_nearest(SOURCE | draft, 8)), source).warnings == set()


@pytest.mark.parametrize(("ignore", "warnings"), [([], {"ignore_list_mismatch"}), (["re:mtp.*"], set())])
def test_a_float_mtp_head_must_be_on_the_ignore_list(tmp_path, ignore, warnings):
    draft = {"mtp.fc.weight": SOURCE["lm_head.weight"]}
    source = save(tmp_path / "source", SOURCE | draft, CONFIG)
    config = CONFIG | {"quantization_config": compressed_tensors_config(8, ignore=["lm_head", *ignore])}
    model = save(tmp_path / "model", round_to_nearest(SOURCE, 8) | draft, config)
    assert (Checked(model, source).errors, Checked(model, source).warnings) == (set(), warnings)
    assert Checked(model, source, targets=("vllm",)).errors == ({"target_refuses"} if warnings else set())


@pytest.mark.parametrize(
    ("name", "ending", "value"),
    [
        ("ct_fp8_static", "input_scale", 1),
        ("ct_fp8_static", "input_scale", 0.5),
        ("ct_fp8_static", "down_proj.input_scale", 1e-30),
        ("ct_fp8_static", "k_scale", 1),
        ("ct_nvfp4", "down_proj.input_global_scale", 1),
        ("modelopt_fp8", "o_proj.input_scale", 1),
    ],
)
def test_static_scales_that_were_not_calibrated(tmp_path, name, ending, value):
    model = copy_fixture(name, tmp_path)
    with edit_tensors(model) as tensors:
        edited = sorted(key for key in tensors if key.endswith(ending))
        tensors |= {key: np.full_like(tensors[key], value) for key in edited}
    checked = Checked(model)
    assert (checked.errors, checked.warnings) == (set(), {"activation_scale_uncalibrated"})
    assert [list(each.related) for each in checked.findings if each.severity == "warning"] == [edited]
