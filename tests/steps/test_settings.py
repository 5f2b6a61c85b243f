"""config.json, the generation config, processors and pooling, each over its loader's defaults."""

import json
import random
import shutil

import pytest

from tests.support import key_sweep
from tests.support.conversions import edit_json, unpack
from validator.settings import Settings
from validator.steps.auxiliary.inventory import Origin
from validator.steps.auxiliary.step import compare_folders
from validator.steps.side_files.config import config_changes

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
GEMMA = {**LLAMA, "model_type": "gemma3_text"}
OWN = {**LLAMA, "model_type": "own"}
VL = {"model_type": "qwen2_5_vl", "hidden_size": 64}
MIXTURE = {**LLAMA, "model_type": "qwen3_moe"}
TIED, CONTEXT = "tie_word_embeddings", "max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4}
VIT = {"image_processor_type": "ViTImageProcessor", "size": 224, "image_mean": [0.1, 0.2, 0.3]}
CLIP = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 224, "crop_size": 224}
ERROR, WARNING = ("config_changed", "error"), ("config_changed", "warning")
OPEN = ("setting_not_accounted_for", "warning")


def changes(base, source, copy):
    return list(config_changes({**base, **source}, {**base, **copy}))


@pytest.mark.parametrize(
    ("base", "source", "copy"),
    [
        (LLAMA, {}, {"mlp_bias": False, "head_dim": 16, "num_key_value_heads": 4, "rope_theta": 1e4}),
        (LLAMA, {}, {"sliding_window": 4096, "layer_types": ["full_attention"] * 2}),
        (LLAMA, {"hidden_act": "silu", "rms_norm_eps": 1e-6}, {}),
        (LLAMA, {}, {"num_beams": 1, "pruned_heads": {}, "id2label": {"0": "LABEL_0", "1": "LABEL_1"}}),
        (LLAMA, {"rope_scaling": YARN}, {"rope_parameters": {**YARN, "original_max_position_embeddings": 2048}}),
        (GEMMA, {"sliding_window_pattern": 2}, {"layer_types": ["sliding_attention", "full_attention"]}),
        ({"model_type": "gpt_neox"}, {"rotary_pct": 0.5}, {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ({"model_type": "gpt2"}, {"hidden_size": 64}, {"n_embd": 64}),
        ({"model_type": "qwen2"}, {"sliding_window": 512, "use_sliding_window": False}, {"sliding_window": None}),
        ({"model_type": "t5"}, {"tie_word_embeddings": False}, {"scale_decoder_outputs": False}),
        (VL, {"vision_config": {"model_type": "qwen2_5_vl"}}, {"vision_config": {"model_type": "qwen2_5_vl_vision"}}),
        (VL, {"rope_scaling": {"type": "mrope"}}, {"rope_scaling": {"rope_type": "default"}}),
        ({"model_type": "gemma3", "eos_token_id": [1, 106]}, {}, {"text_config": {"eos_token_id": 1}}),
        ({"model_type": "llava", "text_config": {TIED: True}}, {TIED: False}, {TIED: True}),
        ({"model_type": "bark"}, {"fine_acoustics_config": {}}, {"fine_acoustics_config": {TIED: True}}),
        ({"model_type": "blt"}, {"encoder_config": {}}, {"encoder_config": {"sliding_window": 512}}),
        ({"model_type": "dbrx"}, {"ffn_config": {}}, {"ffn_config": {"hidden_size": 2048}}),
        ({"model_type": "superglue"}, {"gnn_layers_types": None}, {"gnn_layers_types": ["self", "cross"] * 9}),
        ({"model_type": "videomae"}, {"qkv_bias": False}, {"qv_bias": False}),
        ({}, {"model_type": "EvollaModel"}, {"model_type": "evolla"}),
        (MIXTURE, {"intermediate_size": 96}, {}),
        ({**LLAMA, "auto_map": {}}, {}, {"unsloth_fixed": True, "model_name": "a/b"}),
    ],
    ids=str,
)
def test_configs_that_mean_the_same(base, source, copy):
    assert changes(base, source, copy) == []


@pytest.mark.parametrize(
    ("base", "source", "copy", "verdict", "words"),
    [
        (LLAMA, {"attention_bias": True}, {}, ERROR, "attention_bias is absent, so false, but true in the source"),
        (LLAMA, {}, {"mlp_bias": True}, ERROR, "mlp_bias is true, but false by default in the source"),
        ({"model_type": "bert"}, {}, {"is_decoder": True}, ERROR, "is_decoder is true"),
        ({"model_type": "phi3", "vocab_size": 99}, {"pad_token_id": 0}, {}, ERROR, "absent, so 32000"),
        (GEMMA, {}, {"rope_parameters": {"sliding_attention": {"factor": 2}}}, ERROR, "sliding_attention.factor"),
        (LLAMA, {}, {"sliding_window": 8}, ERROR, "sliding_window is 8"),
        (LLAMA, {}, {"is_causal": False}, ERROR, "is_causal is false"),
        (LLAMA, {}, {"rope_theta": 10}, ERROR, "rope_theta is 10"),
        (LLAMA, {}, {"partial_rotary_factor": 0.25}, ERROR, "partial_rotary_factor is 0.25"),
        (LLAMA, {"rope_theta": 5e5}, {"rope_theta": 5e5, "rope_parameters": {"rope_theta": 10}}, ERROR, "is 10"),
        (LLAMA, {}, {"num_attention_heads": 2}, ERROR, "num_attention_heads is 2"),
        (LLAMA, {"id2label": {"0": "spam"}}, {}, ERROR, "id2label has 2 items"),
        (LLAMA, {"window": 1}, {"window": 2}, WARNING, "transformers does not read it"),
        (GEMMA, {"sliding_window_pattern": 2}, {}, ERROR, "layer_types[1]"),
        (GEMMA, {"rope_local_base_freq": 50}, {}, ERROR, "rope_local_base_freq"),
        ({"model_type": "mistral"}, {"sliding_window": None}, {}, ERROR, "sliding_window is absent, so 4096"),
        ({"model_type": "t5"}, {"tie_word_embeddings": False}, {}, ERROR, "scale_decoder_outputs"),
        (VL, {"vision_config": {"window_size": 8}}, {"vision_config": {}}, ERROR, "vision_config.window_size"),
        (LLAMA, {CONTEXT: 512}, {}, WARNING, "no output changes"),
        (LLAMA, {CONTEXT: 8192}, {}, ERROR, "absent, so 2048"),
        ({**LLAMA, "rope_scaling": {"type": "dynamic", "factor": 2}}, {CONTEXT: 512}, {}, ERROR, "absent, so 2048"),
        ({"model_type": "bert"}, {CONTEXT: 64}, {}, ERROR, "absent, so 512"),
        ({**MIXTURE, "mlp_only_layers": [0]}, {"intermediate_size": 96}, {}, ERROR, "intermediate_size is absent"),
        (VL, {"rope_scaling": {"mrope_interleaved": True}}, {}, WARNING, "mrope_interleaved is absent"),
        (VL, {"rope_scaling": {"mrope_section": [16, 24, 24]}}, {}, WARNING, "mrope_section is absent"),
        (VL, {"rope_scaling": {"mrope_section": [4, 2, 2]}}, {}, ERROR, "mrope_section is absent"),
        ({"model_type": "videomae"}, {"qkv_bias": False}, {}, ERROR, "qv_bias is absent, so true"),
        ({"model_type": "dbrx"}, {"ffn_config": {"moe_top_k": 4}}, {"ffn_config": {}}, ERROR, "moe_top_k"),
        ({"model_type": "mt5"}, {TIED: False}, {TIED: True}, ("loader_versions_disagree", "warning"), "4.57.6 obeys"),
        (OWN, {"mixing": 0.5}, {}, OPEN, "its default is not known"),
        (OWN, {"rms_norm_eps": 0.5}, {}, ERROR, "rms_norm_eps is absent"),
        (
            {"model_type": "deepseek_v2"},
            {"vocab_size": 102400},
            {},
            ("loader_versions_disagree", "warning"),
            "102400 in transformers 5.27.1 and 32000 in 4.57.6",
        ),
    ],
    ids=str,
)
def test_configs_that_mean_something_else(base, source, copy, verdict, words):
    (change,) = changes(base, source, copy)
    assert (change.rule.id, change.severity) == verdict
    assert words in change.message


def test_a_longer_context_is_no_error_for_passing_the_window():
    found = changes({"model_type": "mistral", "sliding_window": 512}, {CONTEXT: 512}, {})
    assert sorted(change.severity for change in found) == ["note", "warning"]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_head_that_is_neither_tied_nor_stored(tmp_path, family):
    source = unpack("gguf", family, tmp_path)
    copy = shutil.copytree(source, tmp_path / "copy")
    edit_json(copy / "config.json", tie_word_embeddings=False)
    assert len(key_sweep.errors(copy, source)) == 1


def test_no_config_makes_the_comparison_crash():
    rng = random.Random(0)
    odd = [None, 0, 10**400, "x", [], [1, None, {}], {}, {"a": [], "rope_type": [], "model_type": {}}, True]
    keys = [*LLAMA, "text_config", "vision_config", "rope_parameters", "rope_scaling", "id2label", "label2id"]
    keys += ["layer_types", "rope_theta", "head_dim", "sliding_window_pattern", "rope_local_base_freq"]
    for _ in range(300):
        base = rng.choice([LLAMA, GEMMA, VL, OWN, {"model_type": "gemma3"}])
        source, copy = ({key: rng.choice(odd) for key in rng.sample(keys, 3)} for _ in range(2))
        assert all(change.message for change in changes(base, source, copy))
        assert changes(base, source, source) == []


def compared(tmp_path, source, copy, origin=Origin.SAVED_ANEW):
    """Each side maps a file's name to its values, or to its bytes."""
    for folder, files in (("source", source), ("copy", copy)):
        (tmp_path / folder).mkdir()
        for name, values in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(values if isinstance(values, bytes) else json.dumps(values).encode())
    return compare_folders(
        tmp_path / "source", tmp_path / "copy", Settings(workspace=tmp_path), lambda *_: (), (), origin
    )


def said(result):
    return {(found.rule, found.severity) for found in result.findings if found.severity != "note"}


@pytest.mark.parametrize(
    ("source", "copy", "verdicts"),
    [
        (VIT, {**VIT, "size": {"height": 224, "width": 224}, "do_rescale": True, "data_format": "x"}, set()),
        (CLIP, {"image_processor_type": "CLIPImageProcessorFast", "size": {"shortest_edge": 224}}, set()),
        ({**VIT, "do_normalize": False}, {**VIT, "do_normalize": False, "image_mean": 0}, set()),
        (CLIP, {**CLIP, "size": {"height": 224, "width": 224}}, {ERROR}),
        (VIT, {**VIT, "size": {"height": 32, "width": 32}}, {ERROR}),
        (VIT, {"image_processor_type": "ViTImageProcessor"}, {ERROR}),
        (VIT, {**VIT, "do_center_crop": True}, {ERROR}),
        ({"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128}, {"dither": 0.0}, {ERROR}),
        ({"image_processor_type": "Own", "tiles": 4}, {"image_processor_type": "Own"}, {OPEN}),
    ],
    ids=str,
)
def test_a_processor(tmp_path, source, copy, verdicts):
    result = compared(tmp_path, {"preprocessor_config.json": source}, {"preprocessor_config.json": copy})
    assert (said(result), result.incomplete) == (verdicts, OPEN in verdicts)


@pytest.mark.parametrize(("size", "verdicts"), [(224, set()), (32, {ERROR})])
def test_a_processor_that_moved_into_the_shared_file(tmp_path, size, verdicts):
    copy = {"processor_config.json": {"image_processor": {**VIT, "size": size}}}
    assert said(compared(tmp_path, {"preprocessor_config.json": VIT}, copy)) == verdicts


@pytest.mark.parametrize(
    ("source", "copy", "verdicts"),
    [
        ({"top_k": 50}, {"do_sample": False}, set()),
        ({"top_k": 5}, {"top_p": 1}, {WARNING}),
        ({}, {"top_k": 5}, {WARNING}),
    ],
)
def test_generation_settings(tmp_path, source, copy, verdicts):
    assert said(compared(tmp_path, {"generation_config.json": source}, {"generation_config.json": copy})) == verdicts


def test_the_whole_models_stop_tokens_outweigh_its_text_models(tmp_path):
    source = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {}}
    copy = {**source, "text_config": {"eos_token_id": 1}}
    assert said(compared(tmp_path, {"config.json": source}, {"config.json": copy})) == set()


def pooled(**settings):
    return {"modules.json": [{"path": "1_Pooling", "type": "x.Pooling"}], "1_Pooling/config.json": settings}


@pytest.mark.parametrize(
    ("copy", "origin", "verdicts"),
    [
        (pooled(pooling_mode="cls", embedding_dimension=8), Origin.SAVED_ANEW, set()),
        (pooled(pooling_mode_cls_token=True), Origin.SAVED_ANEW, {ERROR}),  # the mean is then on too
        (pooled(pooling_mode="cls", include_prompt=False), Origin.EXPORTED, {ERROR}),
        ({}, Origin.SAVED_ANEW, {ERROR, ("side_file_missing", "warning")}),
        ({}, Origin.EXPORTED, set()),
        ({"modules.json": pooled()["modules.json"]}, Origin.SAVED_ANEW, {("side_file_missing", "error")}),
    ],
)
def test_pooling(tmp_path, copy, origin, verdicts):
    source = pooled(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)
    assert said(compared(tmp_path, source, copy, origin)) == verdicts


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(("encoding", "words"), [("utf-8-sig", "byte order mark"), ("utf-16", "UTF-16"), ("utf-8", "")])
def test_transformers_reads_only_plain_utf8(tmp_path, name, encoding, words):
    text = json.dumps(LLAMA, indent=1).replace("\n", "\r\n")
    result = compared(tmp_path, {name: LLAMA}, {name: text.encode(encoding)})
    assert said(result) == ({("side_file_malformed", "error")} if words else set())
    assert any(words in found.message for found in result.findings)


def with_code(config, name="own.Own", **settings):
    return {"config.json": {**config, "auto_map": {"AutoModel": name}, **settings}, "own.py": b"class Own: ..."}


PLAIN = {"config.json": LLAMA, "tokenizer_config.json": {}}
GENERATE = {"custom_generate/generate.py": b"def generate(): ..."}


@pytest.mark.parametrize(
    ("source", "copy", "subject"),
    [
        (PLAIN, PLAIN | with_code(LLAMA), "config.json"),
        (with_code(OWN), with_code(OWN, "own.Other"), "config.json"),
        (with_code(OWN), with_code(OWN, "other/repo--own.Own", _name_or_path="org/repo"), "config.json"),
        (PLAIN, PLAIN | {"config.json": {**LLAMA, "custom_pipelines": {"a": {"impl": "own.Own"}}}}, "config.json"),
        (PLAIN, PLAIN | {"tokenizer_config.json": {"auto_map": {"A": [None, "own.Own"]}}}, "tokenizer_config.json"),
        (PLAIN, PLAIN | {"tokenizer_config.json": {"auto_map": ["own.Own", None]}}, "tokenizer_config.json"),
        (PLAIN, PLAIN | {"config.json": {**LLAMA, "dtype": "float16"}} | GENERATE, "custom_generate/generate.py"),
        (with_code(OWN), with_code(OWN, auto_map=None), "config.json"),
        (with_code(OWN), {"config.json": with_code(OWN)["config.json"]}, "config.json"),
        (with_code(OWN) | GENERATE, with_code(OWN, dtype="float16") | GENERATE, None),
        (with_code(OWN), with_code(OWN, "org/repo--own.Own", _name_or_path="org/repo"), None),
        (with_code(LLAMA), {"config.json": LLAMA}, None),
    ],
)
def test_code_that_only_one_side_runs_is_not_accounted_for(tmp_path, source, copy, subject):
    result = compared(tmp_path, source, copy)
    assert [found.subject for found in result.findings if found.rule == OPEN[0]] == ([subject] if subject else [])
    assert (result.ok, result.incomplete) == (True, subject is not None)


def test_an_export_does_not_run_the_code_of_its_config(tmp_path):
    assert said(compared(tmp_path, PLAIN, PLAIN | with_code(LLAMA), Origin.EXPORTED)) == set()


def test_auto_stands_for_a_number_only_where_the_class_works_one_out():
    def severities(model_type, key, value):
        source, copy = ({"model_type": model_type, key: each} for each in (value, "auto"))
        return [change.severity for change in config_changes(source, copy)]

    assert severities("mamba", "time_step_rank", 48) == ["note"]
    assert severities("llama", "hidden_act", "silu") == ["error"]
