"""Config and tokenizer files by meaning."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import tokenizer_files
from tests.support.cli import LFS_POINTER, sound_pair, write
from tests.support.conversions import edit_json
from tests.support.tokenizer_files import ADDED, BYTE_LEVEL, DIGITS, MERGES, MODEL, template_processing
from validator.engine import check_pairs
from validator.registry import data_paths_of
from validator.report import Severity
from validator.settings import Pair, Settings
from validator.steps.auxiliary.inventory import Origin
from validator.steps.auxiliary.step import compare_folders
from validator.steps.side_files.config import config_changes

SOURCE, COPY = Path("source"), Path("copy")
CONFIG = {"model_type": "llama", "hidden_size": 16, "rope_theta": 5e5, "eos_token_id": 2, "torch_dtype": "bfloat16"}
YARN = {"type": "yarn", "factor": 4.0}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer_files.save(SOURCE)
    edit_json(SOURCE / "config.json", **CONFIG)
    edit_json(SOURCE / "generation_config.json", eos_token_id=[2, 10], temperature=0.6)
    shutil.copytree(SOURCE, COPY)


def compare(origin=Origin.SAVED_ANEW, **settings):
    return compare_folders(SOURCE, COPY, Settings(**settings), data_paths_of, origin=origin)


def said(result):
    return {(found.severity, found.rule, found.subject) for found in result.findings if found.severity != "note"}


def save_as_version_5():
    options = json.loads((COPY / "tokenizer_config.json").read_text())
    write(COPY / "chat_template.jinja", options["chat_template"] + "\n")
    edit_json(COPY / "tokenizer_config.json", chat_template=None, tokenizer_class="TokenizersBackend", is_local=True)
    (COPY / "special_tokens_map.json").unlink()
    edit_json(COPY / "tokenizer.json", post_processor=template_processing(), model={**MODEL, "ignore_merges": False})
    rope = {"rope_theta": 5e5, "rope_type": "default"}
    edit_json(COPY / "config.json", rope_theta=None, rope_parameters=rope, torch_dtype=None, dtype="float16")


@pytest.mark.parametrize("origin", Origin)
def test_files_that_were_saved_anew_mean_the_same(origin):
    save_as_version_5()
    result = compare(origin)
    assert (said(result), result.facts["mismatched_file_count"], result.incomplete) == (set(), 0, False)


def test_special_tokens_may_be_spelt_as_objects():
    edit_json(COPY / "special_tokens_map.json", eos_token={"content": "</s>", "lstrip": False})
    assert said(compare()) == set()


def test_merges_may_be_spelt_as_strings():
    edit_json(COPY / "tokenizer.json", model={**MODEL, "merges": [" ".join(merge) for merge in MERGES]})
    assert said(compare()) == set()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pre_tokenizer": BYTE_LEVEL}, "the pre_tokenizer is ByteLevel, but Digits + ByteLevel in the source"),
        (
            {
                "pre_tokenizer": {
                    "type": "Sequence",
                    "pretokenizers": [DIGITS, {**BYTE_LEVEL, "add_prefix_space": True}],
                }
            },
            "the pre_tokenizer has other settings than the source's",
        ),
        ({"normalizer": {"type": "Lowercase"}}, "the normalizer is Lowercase, but absent in the source"),
        (
            {"post_processor": template_processing("<s>")},
            'a text becomes ["<s>", the text], but [the text] in the source',
        ),
        ({"added_tokens": [*ADDED, {"id": 11, "content": "new"}]}, 'token 11 is "new", but absent in the source'),
        ({"model": {**MODEL, "merges": MERGES[::-1]}}, 'merge 0 is "Ġ a", but "a b" in the source'),
        ({"truncation": {"max_length": 8}}, "truncation cuts every text after 8 tokens"),
    ],
)
def test_a_changed_tokenizer_is_named_by_its_part(changes, words):
    edit_json(COPY / "tokenizer.json", **changes)
    result = compare()
    assert said(result) == {("error", "tokenizer_changed", "tokenizer.json")}
    assert any(words in finding.message for finding in result.findings)
    assert said(compare(Origin.COPIED)) == said(result)


@pytest.mark.parametrize(
    ("file", "changes", "expected"),
    [
        ("tokenizer_config.json", {"chat_template": None}, ("error", "chat_template_changed")),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}, ("error", "chat_template_changed")),
        ("tokenizer_config.json", {"model_max_length": 32}, ("warning", "tokenizer_changed")),
        ("generation_config.json", {"eos_token_id": 2}, ("error", "stop_tokens_changed")),
        ("generation_config.json", {"eos_token_id": [2, 10, 0]}, ("warning", "stop_tokens_changed")),
        ("generation_config.json", {"temperature": 1.0}, ("warning", "config_changed")),
    ],
)
def test_what_changes_behaviour(file, changes, expected):
    edit_json(COPY / file, **changes)
    assert said(compare()) == {(*expected, file)}
    assert said(compare(ignore=(file,))) == set()


def test_the_order_of_stop_tokens_does_not_matter():
    edit_json(COPY / "generation_config.json", eos_token_id=[10, 2])
    assert said(compare()) == set()


def test_stop_tokens_that_were_only_in_a_lost_generation_config():
    (COPY / "generation_config.json").unlink()
    assert said(compare()) == {("error", "stop_tokens_changed", "config.json")}


def test_another_end_token():
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit_json(COPY / name, eos_token="<|end|>")
    assert said(compare()) == {("error", "stop_tokens_changed", "tokenizer_config.json")}


def test_a_readme_need_not_come_along_from_a_checkpoint():
    write(SOURCE / "README.md", "A model.")
    assert said(compare()) == set()
    write(COPY / "README.md", "A quantized model.")
    assert said(compare()) == set()


def test_a_checkpoint_needs_its_tokenizer_and_an_export_does_not():
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        (COPY / name).unlink()
    assert ("error", "side_file_missing", "tokenizer.json") in said(compare())
    assert said(compare(Origin.EXPORTED)) == set()


def test_a_damaged_file_is_not_taken_for_an_empty_one():
    write(COPY / "tokenizer.json", '{"model": ')
    assert said(compare()) == {("error", "side_file_changed", "tokenizer.json")}


def test_image_preprocessing():
    edit_json(SOURCE / "preprocessor_config.json", size=224, image_mean=[0.5, 0.5], feature_extractor_type="ViT")
    edit_json(
        COPY / "preprocessor_config.json", size={"height": 224, "width": 224}, image_mean=[0.5, 0.5], do_rescale=True
    )
    assert said(compare()) == set()
    edit_json(COPY / "preprocessor_config.json", image_mean=[0.5, 0.4])
    assert said(compare()) == {("error", "config_changed", "preprocessor_config.json")}


@pytest.mark.parametrize(
    ("source", "copy", "severity"),
    [
        ({"rope_scaling": YARN}, {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, None),
        ({"rope_scaling": YARN}, {"rope_theta": None, "rope_parameters": {**YARN, "rope_theta": 5e5}}, None),
        ({}, {"eos_token_id": [2], "quantization_config": {"bits": 4}, "use_cache": False}, None),
        ({"text_config": {"head_dim": 8}}, {"head_dim": 8}, None),
        ({"rope_scaling": YARN}, {}, Severity.ERROR),
        ({}, {"rope_theta": None}, Severity.ERROR),
        # transformers 4 ignores rope_parameters, and writes its own default beside them.
        ({}, {"rope_theta": 1e4, "rope_parameters": {"rope_theta": 5e5}}, Severity.ERROR),
        ({}, {"hidden_size": 32}, Severity.ERROR),
        ({"tie_word_embeddings": False}, {"tie_word_embeddings": True}, Severity.ERROR),
        ({"tie_word_embeddings": True}, {"tie_word_embeddings": False}, Severity.NOTE),
        ({}, {"mlp_bias": False}, None),
        ({"pad_token_id": 0}, {"pad_token_id": 2}, Severity.WARNING),
    ],
)
def test_config_changes(source, copy, severity):
    found = {change.severity for change in config_changes({**CONFIG, **source}, {**CONFIG, **copy})}
    assert min(found, key=list(Severity).index, default=None) is severity


def alone(model):
    sound_pair("float/model.onnx", model)
    return check_pairs([Pair(Path(model))], only=["auxiliary"]).models[0].steps[0]


@pytest.mark.parametrize("model", ["copy/model.onnx", "copy/onnx/model.onnx", "copy/onnx/int8/model.onnx"])
def test_a_side_file_must_parse_even_without_a_source(model):
    write(COPY / "tsconfig.json", "// some tool's")
    assert said(alone(model)) == set()
    write(COPY / "tokenizer.json", '{"model": {')
    assert said(alone(model)) == {("error", "side_file_malformed", "tokenizer.json")}
    write(COPY / "tokenizer.json", LFS_POINTER)
    assert said(alone(model)) == {("warning", "side_file_not_compared", "tokenizer.json")}


def test_a_file_that_the_source_has_just_as_broken():
    for folder in (SOURCE, COPY):
        write(folder / "config.json", "<<<<<<< HEAD")
    assert said(compare(Origin.COPIED)) == {("warning", "side_file_malformed", "config.json")}
