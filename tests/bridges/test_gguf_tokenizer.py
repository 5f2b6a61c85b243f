"""The tokenizer inside a GGUF file against the checkpoint's."""

import struct

import pytest

from tests.support import tokenizer_files
from tests.support.conversions import check, edit_gguf, edit_json, errors, unpack, warnings
from tests.support.tokenizer_files import MERGES, TEMPLATE, TOKENS, template_processing

PREFIX = "tokenizer.ggml."
TYPES = [3, 3, 3, *[1] * 7, 3, 5]
BPE = {
    "model": "gpt2",
    "pre": "smollm",
    "tokens": [*TOKENS, "[PAD11]"],
    "token_type": TYPES,
    "merges": [" ".join(merge) for merge in MERGES],
    "bos_token_id": 1,
    "eos_token_id": 2,
    "padding_token_id": 0,
    "add_bos_token": False,
}


@pytest.fixture
def checkpoint(tmp_path):
    return unpack("gguf", "llama", tmp_path)


def metadata(checkpoint, keys, template=TEMPLATE):
    model = checkpoint / "model.gguf"
    edit_gguf(model, keys={**{PREFIX + key: value for key, value in keys.items()}, "tokenizer.chat_template": template})
    return check(model, checkpoint, only=["metadata"])


def test_a_faithful_tokenizer(checkpoint):
    tokenizer_files.save(checkpoint)
    report = metadata(checkpoint, BPE)
    assert (errors(report), warnings(report), report.incomplete) == (set(), set(), False)


@pytest.mark.parametrize(
    ("key", "value", "rule"),
    [
        ("tokens", [*TOKENS[:3], "b", "a", *TOKENS[5:], "[PAD11]"], "tokenizer_changed"),
        ("tokens", [*TOKENS[:-1], "[PAD10]", "[PAD11]"], "tokenizer_changed"),
        ("tokens", None, "tokenizer_changed"),
        ("token_type", [*TYPES[:7], 3, *TYPES[8:]], "tokenizer_changed"),
        ("merges", BPE["merges"][:-1], "tokenizer_changed"),
        ("merges", None, "tokenizer_changed"),
        ("add_bos_token", True, "tokenizer_changed"),
        ("eos_token_id", 4, "stop_tokens_changed"),
        ("eos_token_id", None, "stop_tokens_changed"),
    ],
)
def test_a_key_that_differs(checkpoint, key, value, rule):
    tokenizer_files.save(checkpoint)
    keys = {key: None} if (key, value) == ("tokens", None) else {**BPE, key: value}
    assert errors(metadata(checkpoint, keys)) == {(rule, PREFIX + key)}


@pytest.mark.parametrize("changes", [{"padding_token_id": 2}, {"bos_token_id": 3}, {"eos_token_id": 10}])
def test_what_is_only_a_warning(checkpoint, changes):
    tokenizer_files.save(checkpoint)
    edit_json(checkpoint / "generation_config.json", eos_token_id=[2, 10])
    report = metadata(checkpoint, {**BPE, **changes})
    assert (errors(report), len(warnings(report))) == (set(), 1)


def test_a_leading_token_must_be_added_by_both(checkpoint):
    tokenizer_files.save(checkpoint)
    edit_json(checkpoint / "tokenizer.json", post_processor=template_processing("<s>"))
    assert errors(metadata(checkpoint, {**BPE, "add_bos_token": True})) == set()
    assert errors(metadata(checkpoint, BPE)) == {("tokenizer_changed", PREFIX + "add_bos_token")}


def test_the_chat_template(checkpoint):
    tokenizer_files.save(checkpoint)
    edit_json(checkpoint / "tokenizer_config.json", chat_template=None)
    (checkpoint / "chat_template.jinja").write_bytes(TEMPLATE.encode() + b"\r\n")
    assert errors(metadata(checkpoint, BPE)) == set()
    for template in (None, TEMPLATE.replace("<|end|>", "</s>")):
        assert errors(metadata(checkpoint, BPE, template)) == {("chat_template_changed", "tokenizer.chat_template")}


def test_wordpiece_is_respelt(checkpoint):
    special = ["[UNK]", "[CLS]", "[SEP]"]
    (checkpoint / "vocab.txt").write_text("\n".join([*special, "play", "##ing"]))
    keys = {"model": "bert", "unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    assert errors(metadata(checkpoint, {**keys, "tokens": [*special, "▁play", "ing"]})) == set()
    for wrong in (["▁play", "▁ing"], ["play", "##ing"]):
        found = errors(metadata(checkpoint, {**keys, "tokens": [*special, *wrong]}))
        assert found == {("tokenizer_changed", PREFIX + "tokens")}


def test_sentencepiece_pieces_and_scores(checkpoint):
    pieces = {"<unk>": 0.0, "<s>": 0.0, "</s>": 0.0, "▁a": -1.0, "b": -2.0}
    fields = (
        b"\x0a" + bytes([len(text.encode())]) + text.encode() + b"\x15" + struct.pack("<f", score)
        for text, score in pieces.items()
    )
    (checkpoint / "tokenizer.model").write_bytes(b"".join(b"\x0a" + bytes([len(field)]) + field for field in fields))
    keys = {"model": "llama", "tokens": list(pieces), "scores": list(pieces.values())}
    assert errors(metadata(checkpoint, keys)) == set()
    assert errors(metadata(checkpoint, {**keys, "scores": [0.0] * 5})) == {("tokenizer_changed", PREFIX + "scores")}


def test_a_checkpoint_without_a_tokenizer_leaves_the_step_incomplete(checkpoint):
    report = metadata(checkpoint, BPE)
    assert (errors(report), report.incomplete) == (set(), True)


def test_a_file_that_declares_no_vocabulary_is_for_another_runtime(checkpoint):
    tokenizer_files.save(checkpoint)
    report = metadata(checkpoint, {"model": "none", "tokens": None})
    assert (errors(report), warnings(report)) == (set(), {"tokenizer_changed"})


def test_a_key_that_nobody_knows_leaves_the_step_incomplete(checkpoint):
    tokenizer_files.save(checkpoint)
    assert PREFIX + "novel" in metadata(checkpoint, {**BPE, "novel": 1}).step("metadata").reason


@pytest.mark.parametrize(
    ("family", "keys", "is_forced"),
    [
        ("phi2", {"add_bos_token": False}, True),
        ("llama", {"add_bos_token": False}, False),
        ("t5", {"tokens": [*TOKENS[:-1], "[PAD10]", "[PAD11]"]}, True),
        ("bert", {"tokens": [*TOKENS[:-1], "[PAD10]", "[PAD11]"]}, True),
    ],
)
def test_what_an_architectures_converter_always_does_is_a_warning(tmp_path, family, keys, is_forced):
    checkpoint = unpack("gguf", family, tmp_path)
    tokenizer_files.save(checkpoint)
    edit_json(checkpoint / "tokenizer.json", post_processor=template_processing("<s>"))
    report = metadata(checkpoint, {**BPE, "add_bos_token": True, **keys})
    (severity,) = (each.severity for each in report.findings if each.subject == PREFIX + next(iter(keys)))
    assert severity == ("warning" if is_forced else "error")
