"""mmproj files, as llama.cpp's converter writes them, against their checkpoints."""

import json

import numpy as np
import pytest

from tests.support.conversions import (
    check,
    edit_checkpoint,
    edit_gguf,
    edit_json,
    errors,
    families,
    is_clean,
    messages,
    read_checkpoint,
    read_gguf,
    unpack,
    verified,
    warnings,
    write_checkpoint,
)

KINDS = families("projectors")
CHANGED = "hyperparameter_changed"


@pytest.fixture
def pair(tmp_path):
    def make(kind):
        folder = unpack("projectors", kind, tmp_path)
        return folder / "mmproj-F16.gguf", folder

    return make


@pytest.mark.parametrize("kind", KINDS)
def test_the_converters_file_is_verified_and_one_moved_matrix_is_named(pair, kind):
    model, source = pair(kind)
    report = check(model, source)
    assert is_clean(report), messages(report)
    assert verified(report) == 1

    tensors = read_gguf(model)[1]
    name = next(name for name in tensors if name.endswith("attn_out.weight"))
    edit_gguf(model, tensors={name: np.roll(tensors[name], 1, 0)})
    assert errors(check(model, source)) == {("weight_mismatch", name)}


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("gemma3", "clip.vision.image_mean", [0.5, 0.5, 0.5]),
        ("gemma3", "clip.vision.projector.scale_factor", None),
        ("gemma3", "clip.vision.image_size", 64),
        ("gemma3", "clip.use_gelu", None),
        ("qwen2vl", "clip.use_gelu", True),
        ("qwen2.5vl", "clip.vision.n_wa_pattern", 2),
        ("qwen3vl", "clip.vision.attention.head_count", 4),
        ("qwen3vl", "clip.vision.block_count", 2),
        ("smolvlm", "clip.vision.attention.layer_norm_epsilon", 0.01),
        ("smolvlm", "clip.vision.preproc_image_size", 128),
        ("mistral3", "clip.vision.spatial_merge_size", None),
        ("pixtral", "clip.vision.image_std", [1.0, 1.0, 1.0]),
        ("voxtral", "clip.audio.num_mel_bins", 80),
    ],
)
def test_a_key_that_changes_the_result_is_held_to_the_checkpoint(pair, kind, key, value):
    model, source = pair(kind)
    edit_gguf(model, {key: value})
    assert errors(check(model, source)) == {(CHANGED, key)}


def test_keys_that_change_nothing_may_differ_and_an_unknown_one_is_left_open(pair):
    model, source = pair("qwen2vl")
    edit_gguf(model, {"clip.vision.image_size": 448, "clip.vision.feed_forward_length": 0})
    assert is_clean(check(model, source))
    edit_gguf(model, {"clip.vision.attention.head_count_kv": 1})
    report = check(model, source)
    assert (errors(report), warnings(report), report.incomplete) == (set(), {"setting_not_accounted_for"}, True)


def test_a_setting_that_the_converter_ignores_is_a_warning(pair):
    model, source = pair("qwen2.5vl")
    tower = json.loads((source / "config.json").read_text())["vision_config"]
    edit_json(source / "config.json", vision_config=tower | {"window_size": 56})
    report = check(model, source)
    assert (errors(report), warnings(report)) == (set(), {CHANGED})


def test_the_processor_is_read_wherever_transformers_keeps_it(pair):
    model, source = pair("pixtral")
    settings = json.loads((source / "preprocessor_config.json").read_text())
    (source / "preprocessor_config.json").unlink()
    assert check(model, source).incomplete
    edit_json(source / "processor_config.json", image_processor=settings)
    assert is_clean(check(model, source))
    edit_json(source / "processor_config.json", image_processor=settings | {"do_normalize": False})
    assert errors(check(model, source)) == {(CHANGED, "clip.vision.image_mean"), (CHANGED, "clip.vision.image_std")}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("mistral3", "v.token_embd.img_break"),  # the converter itself loses it, and llama.cpp refuses the file
        ("qwen3vl", "v.deepstack.1.fc1.weight"),
        ("qwen2vl", "v.patch_embd.weight.1"),
        ("gemma3", "v.blk.1.attn_q.bias"),
    ],
)
def test_a_lost_tensor_is_named(pair, kind, name):
    model, source = pair(kind)
    edit_gguf(model, tensors={name: None})
    assert errors(check(model, source)) == {("tensor_missing", name)}


def test_a_step_that_was_left_out_is_named(pair):
    model, source = pair("gemma3")
    name = "mm.soft_emb_norm.weight"
    edit_gguf(model, tensors={name: read_gguf(model)[1][name] - 1})
    assert "norms lack the + 1" in messages(check(model, source))


def test_a_file_of_an_early_converter_is_sound(pair):
    model, source = pair("qwen2vl")
    tensors = read_gguf(model)[1]
    swapped = {
        name.replace(old, new): values
        for name, values in tensors.items()
        for old, new in (("ffn_up", "ffn_down"), ("ffn_down", "ffn_up"))
        if old in name
    }
    spare = {"v.position_embd.weight": np.zeros((10, 10), np.float32)}
    edit_gguf(model, {"general.type": None, "clip.has_qwen2vl_merger": True}, swapped | spare)
    assert is_clean(check(model, source))


def test_the_names_of_transformers_5_are_followed(pair):
    model, source = pair("gemma3")
    tensors = read_checkpoint(source)
    write_checkpoint(source, {"model." + name.replace(".vision_model", ""): each for name, each in tensors.items()})
    assert is_clean(check(model, source))


def test_another_models_projector_fails(pair):
    model, _ = pair("qwen3vl")
    assert (CHANGED, "clip.projector_type") in errors(check(model, pair("gemma3")[1]))
    assert "weight_mismatch" in {rule for rule, _ in errors(check(model, pair("qwen3.5")[1]))}


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_kind_is_partial(pair, kind):
    model, source = pair(kind)
    edit_gguf(model, {"clip.projector_type": "later"})
    report = check(model, source)
    assert (errors(report), report.incomplete) == (set(), True)
    assert "architecture_unknown" in warnings(report)
    assert "gguf_tensor_added" not in warnings(report)


def test_an_unknown_kind_is_no_free_pass(pair):
    model, source = pair("gemma3")
    name = "v.blk.0.ffn_up.weight"
    noise = np.random.default_rng(0).normal(0, 0.1, (64, 32)).astype(np.float16)
    edit_gguf(model, {"clip.projector_type": "later"}, {name: noise})
    assert errors(check(model, source)) == {("weight_mismatch", name)}


def test_a_checkpoint_without_a_tower_proves_nothing(pair, tmp_path):
    report = check(pair("gemma3")[0], unpack("gguf", "llama", tmp_path))
    assert (errors(report), report.incomplete) == (set(), True)
    assert "no vision or audio tower" in report.step("weights").reason


@pytest.mark.parametrize("junk", [None, "text", -1, 0, 1e300, [], [["a"]], {}, 10**400])
def test_odd_settings_give_a_report(pair, junk):
    for kind in ("gemma3", "qwen3vl", "mistral3"):
        model, source = pair(kind)
        tower = json.loads((source / "config.json").read_text())["vision_config"]
        edit_json(source / "config.json", vision_config=dict.fromkeys(tower, junk))
        edit_json(source / "preprocessor_config.json", image_mean=junk)
        assert not is_clean(check(model, source))


@pytest.mark.parametrize(
    ("keys", "tensors", "error"),
    [
        ({"clip.vision.image_mean": None}, {}, ("required_key_missing", "clip.vision.image_mean")),
        ({"clip.vision.image_std": [0.5]}, {}, ("key_refused", "clip.vision.image_std")),
        ({"clip.projector_type": None}, {}, ("required_key_missing", "clip.projector_type")),
        ({"clip.has_vision_encoder": None}, {}, ("required_key_missing", "clip.has_vision_encoder")),
        ({"clip.use_silu": True}, {}, ("key_refused", "clip.use_silu")),
        ({}, {"v.blk.2.attn_out.weight": None}, ("declared_size_mismatch", "clip.vision.block_count")),
    ],
)
def test_what_llama_cpp_refuses_needs_no_source(pair, keys, tensors, error):
    model, source = pair("smolvlm")
    edit_gguf(model, keys, tensors)
    assert errors(check(model, source, only=["integrity"])) == {error}


@pytest.mark.parametrize(
    ("key", "change", "is_ok"),
    [
        ("image_mean", lambda mean: [each + 0.00015 for each in mean], True),
        ("image_mean", lambda mean: [each + 0.0003 for each in mean], False),
        ("attention.layer_norm_epsilon", lambda epsilon: epsilon * (1 + 7e-7), True),
        ("attention.layer_norm_epsilon", lambda epsilon: epsilon * (1 + 1.5e-6), False),
    ],
)
def test_a_key_may_differ_by_far_less_than_a_pixel_or_by_its_own_rounding(pair, key, change, is_ok):
    model, source = pair("pixtral")
    edit_gguf(model, {f"clip.vision.{key}": change(read_gguf(model)[0][f"clip.vision.{key}"])})
    assert check(model, source, only=["metadata"]).ok == is_ok


@pytest.mark.parametrize(
    ("kind", "tower", "is_error"),
    [("gemma3", "siglip_vision_model", True), ("pixtral", "pixtral", True), ("pixtral", "clip_vision_model", False)],
)
def test_a_known_kind_is_wrong_only_for_a_checkpoint_whose_own_is_known(pair, kind, tower, is_error):
    source = pair(kind)[1]
    edit_json(source / "config.json", vision_config={"model_type": tower})
    report = check(pair("qwen2vl")[0], source, only=["metadata"])
    assert (errors(report), report.incomplete) == (
        ({(CHANGED, "clip.projector_type")}, False) if is_error else (set(), True)
    )


@pytest.mark.parametrize(
    ("kind", "model_type", "reason"),
    [
        ("later", "gemma3", 'makes "later" projector of a "gemma3"'),
        ("gemma3", None, "no config.json that names its type"),
    ],
)
def test_the_reason_says_what_is_not_known(pair, kind, model_type, reason):
    model, source = pair("gemma3")
    edit_gguf(model, {"clip.projector_type": kind})
    edit_json(source / "config.json", model_type=model_type, text_config=None)
    assert reason in check(model, source, only=["metadata"]).step("metadata").reason


@pytest.mark.parametrize(
    ("name", "unplaced", "is_error"),
    [
        ("mm.new.bias", {}, True),
        ("v.blk.0.ls1.weight", {}, True),
        ("mm.new.weight", {}, False),
        ("v.token_embd.img_break", {}, False),
        ("mm.new.bias", {"vision_tower__new__bias": np.ones(32, np.float32)}, False),
    ],
    ids=str,
)
def test_an_added_tensor_is_an_error_if_it_is_applied_and_can_have_no_source(pair, name, unplaced, is_error):
    model, source = pair("gemma3")
    edit_gguf(model, tensors={name: np.ones(32, np.float32)})
    edit_checkpoint(source, **unplaced)
    report = check(model, source, only=["weights"])
    assert errors(report) == ({("gguf_tensor_added", name)} if is_error else set())
    assert is_error or report.incomplete


@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [
        ("qwen3vl", "model.visual.deepstack_merger_list.{}.norm.weight", (4,)),
        ("qwen2vl", "visual.blocks.9.attn.qkv.weight", (4, 4)),
    ],
)
def test_a_tensor_of_the_checkpoint_that_fits_no_place_is_unverified(pair, kind, name, shape):
    model, source = pair(kind)
    listed = json.loads((source / "config.json").read_text())["vision_config"].get("deepstack_visual_indexes", ())
    edit_checkpoint(source, **{name.format(len(listed)): np.ones(shape, np.float32)})
    report = check(model, source, only=["weights"])
    assert (errors(report), report.incomplete) == (set(), True)


def test_a_tensor_of_an_unknown_kind_is_found_by_its_values(pair):
    model, source = pair("smolvlm")
    edit_gguf(model, {"clip.projector_type": "later"})
    name = "v.blk.0.ffn_up.weight"
    edit_gguf(model, tensors={name: None, "v.blk.0.new.weight": read_gguf(model)[1][name]})
    assert verified(check(model, source, only=["weights"])) == 1


@pytest.mark.parametrize(("row", "is_found"), [(0, True), (3, True), (4, False)])
def test_the_token_that_ends_a_row_of_patches_needs_a_row_in_the_embedding(pair, row, is_found):
    model, source = pair("pixtral")
    table = np.arange(4 * 32, dtype=np.float32).reshape(4, 32)
    edit_checkpoint(source, **{next(name for name in read_checkpoint(source) if "embed_tokens" in name): table})
    edit_json(
        source / "tokenizer.json", model={"type": "BPE", "vocab": {"[IMG_BREAK]": row}, "merges": []}, added_tokens=[]
    )
    (source / "tokenizer_config.json").unlink(missing_ok=True)
    edit_gguf(model, tensors={"v.token_embd.img_break": table[row % 4]})
    report = check(model, source, only=["weights"])
    assert (errors(report), report.incomplete) == (set(), not is_found)
