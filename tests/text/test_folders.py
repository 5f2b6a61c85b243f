"""The tokenizers of two folders, by the ids that they give."""

import json
import random
import shutil

import pytest

from tests.support import vocabularies as v
from tests.support.conversions import edit_json
from validator.steps.side_files import vocabulary
from validator.steps.side_files.folder import SideFiles
from validator.steps.side_files.tokenizer import read_tokenizer
from validator.steps.side_files.tokenizer_changes import tokenizer_changes
from validator.text import child, templates


@pytest.fixture
def folders(tmp_path):
    v.byte_bpe(tmp_path / "source")
    return tmp_path / "source", shutil.copytree(tmp_path / "source", tmp_path / "model")


def changes(source, model):
    found = tokenizer_changes(SideFiles(source, source), SideFiles(model, model))
    return [(each.severity, each.subject, each.message) for each in found]


def split_first(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, v.BYTE_LEVEL]}


@pytest.mark.parametrize(
    ("change", "severity", "words"),
    [
        ({"pre_tokenizer": v.BYTE_LEVEL}, "error", '"x =  1" becomes ["x", "Ġ", "=", "Ġ", "Ġ", "1"], but'),
        ({"pre_tokenizer": split_first(r"\p{N}")}, "warning", "texts get the same ids"),
        ({"pre_tokenizer": split_first("(")}, "error", "cannot be run"),
        ({"pre_tokenizer": split_first(r"(a+)+(?=c)\1|\d")}, None, ""),
        ({"normalizer": {"type": "Replace", "pattern": {"String": "zebra"}, "content": "x"}}, "error", "zebra"),
    ],
)
def test_another_pipeline(folders, monkeypatch, change, severity, words):
    """Whether a pattern backtracks without end depends on the version of tokenizers. It is a finding either way."""
    monkeypatch.setattr(child, "CPU_SECONDS", 1.0)
    edit_json(folders[1] / "tokenizer.json", **change)
    ((found, file, message),) = changes(*folders)
    assert (found, file, words in message) == (severity or found, "tokenizer.json", True)


def test_an_added_token_that_swallows_a_space(folders):
    added = json.loads((folders[1] / "tokenizer.json").read_text())["added_tokens"]
    edit_json(folders[1] / "tokenizer.json", added_tokens=[{**added[0], "rstrip": True}, *added[1:]])
    assert [each[0] for each in changes(*folders)] == ["error"]


def test_an_option_counts_for_what_it_does(folders):
    edit_json(folders[1] / "tokenizer_config.json", add_prefix_space=False, clean_up_tokenization_spaces=False)
    assert changes(*folders) == []
    edit_json(folders[1] / "tokenizer_config.json", add_prefix_space=True)
    assert [each[:2] for each in changes(*folders)] == [("warning", "tokenizer_config.json")]


@pytest.mark.parametrize(("option", "default"), [("split_special_tokens", False), ("tokenize_chinese_chars", True)])
def test_an_option_that_only_one_side_states(folders, option, default):
    edit_json(folders[1] / "tokenizer_config.json", **{option: default})
    assert changes(*folders) == []
    edit_json(folders[1] / "tokenizer_config.json", **{option: not default})
    assert [each[0] for each in (*changes(*folders), *changes(*reversed(folders)))] == ["error", "error"]


def test_the_older_files_against_tokenizer_json(folders):
    source, model = folders
    pipeline = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").unlink()
    v.write_json(model / "vocab.json", pipeline["model"]["vocab"])
    (model / "merges.txt").write_text("\r\n".join(["#version: 0.2", *v.MERGES]), encoding="utf-8")
    edit_json(
        model / "tokenizer_config.json", added_tokens_decoder={each["id"]: each for each in pipeline["added_tokens"]}
    )
    assert [each[0] for each in changes(source, model)] == ["error"]  # GPT-2's pattern keeps digits together
    edit_json(source / "tokenizer.json", pre_tokenizer=v.BYTE_LEVEL)
    assert changes(source, model) == []


@pytest.mark.parametrize("name", ["vocab.txt", "merges.txt"])
def test_too_many_lines_are_refused_before_they_are_split(tmp_path, name):
    if name == "merges.txt":
        v.write_json(tmp_path / "vocab.json", {"a": 0})
    (tmp_path / name).write_bytes(b"\n" * (vocabulary.MAX_TOKENS + 1))
    files = SideFiles(tmp_path, tmp_path)
    assert (read_tokenizer(files).tokens, list(files.problems)) == ({}, [name])


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in list(items)[:8]:
        yield value, key
        yield from places(item)


def test_any_json_gives_findings_and_no_traceback(folders, monkeypatch):
    source, model = folders
    gguf = v.write_gguf(model / "model.gguf", v.byte_bpe(source))
    v.with_bos(source)

    def refuse(*_, **__):
        raise child.TextError("refused")

    monkeypatch.setattr(child, "ask", refuse)
    monkeypatch.setattr(templates, "_render_samples", templates._render_samples.__wrapped__)  # it caches failures
    generator = random.Random(0)
    junk = [None, True, -1, 10**30, 1.5, "", "\ud800", [], [[]], [["a", None]], {}, {"type": []}, {"type": "Metaspace"}]
    noticed = 0
    for _ in range(120):
        name = generator.choice(["tokenizer.json"] * 4 + ["tokenizer_config.json", "generation_config.json"])
        document = json.loads((source / name).read_text())
        container, key = generator.choice(list(places(document)))
        container[key] = generator.choice(junk)
        v.write_json(model / name, document)
        noticed += any([changes(source, model), changes(model, source), v.findings(gguf, model)[0]])
        shutil.copy(source / name, model / name)
    assert noticed > 60
