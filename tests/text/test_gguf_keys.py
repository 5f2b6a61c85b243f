"""The `tokenizer.*` keys alone, against a float GGUF and against a checkpoint, with one set of rule ids."""

import subprocess
import sys

import pytest

from tests.support import gguf_models as g
from tests.support import vocabularies as v
from tests.support.conversions import edit_gguf, edit_json
from validator.settings import Override

CHANGED, STOPS, REFUSED = "tokenizer_changed", "stop_tokens_changed", "tokenizer_not_loadable"


@pytest.fixture(params=["checkpoint", "float.gguf"])
def pair(request, tmp_path):
    """Make a model with some keys changed, and its source."""

    def make(kind, options=None, **changes):
        keys = kind(tmp_path / "checkpoint", **options or {})
        v.write_gguf(tmp_path / "float.gguf", keys)
        return v.write_gguf(tmp_path / "model.gguf", {**keys, **changes}), tmp_path / request.param

    return make


@pytest.mark.parametrize(
    ("kind", "key", "value", "words"),
    [
        (v.byte_bpe, "pre", "gpt-2", '"x =  1" becomes ["x", "Ġ", "=", "Ġ", "Ġ", "1"], but ["x", "Ġ", "=", "ĠĠ", "1"]'),
        (v.byte_bpe, "merges", v.MERGES[1:], '"he" becomes ["h", "e"], but ["he"] in the source'),
        (v.byte_bpe, "add_eos_token", True, 'a text becomes [the text, "<|finish|>"], but [the text] in the source'),
        (v.piece_bpe, "add_space_prefix", None, 'missing, so a space is put before a text: "the end" becomes ["▁t"'),
        (v.piece_bpe, "add_bos_token", False, 'a text becomes [the text], but ["<bos>", the text]'),
        (v.piece_bpe, "bos_token_id", None, 'the key is missing, so a text becomes ["<end>", the text]'),
        (v.piece_bpe, "scores", None, "scores differ"),
        (v.piece_bpe, "model", "t5", "the algorithm is Unigram, but SentencePiece BPE"),
        (v.unigram, "remove_extra_whitespaces", None, 'runs of spaces are kept: "the   end" becomes'),
        (v.unigram, "unknown_token_id", 5, 'unk_token is 5 ("he"), but 2 ("<unk>")'),
        (v.wordpiece, "normalizer.strip_accents", False, '"café" becomes ["café"], but ["cafe"]'),
        (v.wordpiece, "seperator_token_id", 4, 'a text becomes ["[CLS]", the text, "the"]'),
    ],
)
def test_a_key_that_changes_the_ids(pair, kind, key, value, words):
    paths = pair(kind, **{key: value})
    assert v.said(*paths) == {("error", CHANGED, key)}
    assert words in v.messages(*paths)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (v.byte_bpe, {"pre": "starcoder", "add_bos_token": None, "add_eos_token": False, "bos_token_id": None}),
        (v.byte_bpe, {"add_space_prefix": True}),  # a BPE does not read it
        (v.piece_bpe, {"add_bos_token": None, "add_eos_token": None, "pre": "default"}),
        (v.unigram, {"add_space_prefix": None, "eos_token_id": None}),
        (v.wordpiece, {"normalizer.lowercase": True, "add_bos_token": False}),
    ],
)
def test_a_default_written_out_or_left_out(pair, kind, changes):
    found, undone = v.findings(*pair(kind, **changes))
    assert ({each.rule for each in found} - {"tokenizer_respelt"}, undone) == (set(), None)


def test_a_type_that_llama_cpp_ignores_does_not_hide_the_tokenizer(tmp_path):
    model = v.write_gguf(tmp_path / "model.gguf", {**v.piece_bpe(tmp_path / "source"), "add_bos_token": False})
    edit_gguf(model, {"general.type": "other"})
    assert v.said(model, tmp_path / "source") == {("error", CHANGED, "add_bos_token")}


def test_a_cased_vocabulary_must_say_so(tmp_path):
    keys = v.wordpiece(tmp_path / "source", lowercase=False)
    silent = v.write_gguf(tmp_path / "silent.gguf", keys)
    assert '"The River" becomes ["the", "river"], but ["The", "River"]' in v.messages(silent, tmp_path / "source")
    assert (
        v.said(v.write_gguf(tmp_path / "cased.gguf", {**keys, "normalizer.lowercase": False}), tmp_path / "source")
        == set()
    )


def test_a_name_may_bring_a_bos_with_it(tmp_path):
    keys = {**v.byte_bpe(tmp_path, merges=["h e"]), "pre": "llama-bpe", "add_bos_token": None}
    model = v.write_gguf(tmp_path / "model.gguf", keys)
    assert v.said(model, tmp_path) == {("error", CHANGED, "add_bos_token")}
    v.with_bos(tmp_path)
    assert v.said(model, tmp_path) == set()


def test_a_pattern_is_told_apart_by_a_merge_that_no_probe_has(pair):
    paths = pair(v.byte_bpe, {"merges": ["7 3"]}, pre="gpt-2")
    assert v.said(*paths) == {("error", CHANGED, "pre")}
    assert '"It costs 73 euros"' in v.messages(*paths)


def test_another_pattern_does_no_harm_if_no_merge_spans_its_cuts(pair):
    assert v.said(*pair(v.byte_bpe, {"merges": ["h e"]}, pre="gpt-2")) == set()
    assert v.said(*pair(v.byte_bpe, {"merges": ["h e"]}, pre="default")) == {("warning", CHANGED, "pre")}


def test_a_token_that_no_merge_leads_to(tmp_path):
    keys = {**v.byte_bpe(tmp_path, unmerged=["river"]), "pre": "llama-bpe"}
    source = v.write_gguf(tmp_path / "float.gguf", keys)
    model = v.write_gguf(tmp_path / "model.gguf", {**keys, "pre": "dbrx"})
    assert '"river" becomes ["r", "i", "v", "e", "r"], but ["river"]' in v.messages(model, source)


def test_a_pattern_that_llama_cpp_has_no_name_for(tmp_path):
    model = v.write_gguf(tmp_path / "model.gguf", v.byte_bpe(tmp_path))
    split = {"type": "Split", "pattern": {"String": "h"}, "behavior": "Isolated", "invert": False}
    edit_json(
        tmp_path / "tokenizer.json",
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split, v.DIGITS, v.BYTE_LEVEL]},
    )
    assert v.said(model, tmp_path) == {("warning", CHANGED, "pre")}


def test_the_token_that_ends_a_turn_must_stop_llama_cpp(pair):
    model, source = pair(v.byte_bpe, eot_token_id=None)
    alone = ("warning", "turn_end_not_a_stop", "eot_token_id")
    assert v.said(model) == {alone}
    assert v.said(model, source) == {alone, ("error", STOPS, "eot_token_id")}
    assert v.said(*pair(v.byte_bpe, eot_token_id=None, eom_token_id=267)) == set()


def test_llama_cpp_knows_some_stop_tokens_by_their_spelling(tmp_path):
    keys = v.byte_bpe(tmp_path)
    for path in list(tmp_path.iterdir()):
        path.write_text(path.read_text().replace("<|done|>", "<|im_end|>"))
    respelt = {"tokens": [*keys["tokens"][:-1], "<|im_end|>"], "chat_template": v.TEMPLATE.replace("done", "im_end")}
    assert v.said(v.write_gguf(tmp_path / "model.gguf", {**keys, **respelt, "eot_token_id": None}), tmp_path) == set()


@pytest.mark.parametrize("key", ["eos_token_id", "eom_token_id", "fim_pad_token_id"])
def test_a_letter_must_not_stop_llama_cpp(pair, key):
    assert v.said(*pair(v.byte_bpe, **{key: 70})) == {("error", STOPS, key)}


def test_a_stop_token_must_not_be_suppressed(pair):
    assert v.said(*pair(v.byte_bpe, suppress_tokens=[267])) == {("error", CHANGED, "suppress_tokens")}


def test_the_markers_of_the_template_must_be_matched_whole(pair):
    assert v.said(*pair(v.byte_bpe, token_type=None)) == {("error", CHANGED, "token_type")}


def test_what_the_converter_fixes_for_an_architecture_is_a_warning(tmp_path):
    keys = {**v.piece_bpe(tmp_path), "eot_token_id": 107}
    assert v.said(v.write_gguf(tmp_path / "m.gguf", keys, "gemma"), tmp_path) == {("warning", STOPS, "eot_token_id")}
    assert v.said(v.write_gguf(tmp_path / "m.gguf", keys), tmp_path) == {("error", STOPS, "eot_token_id")}


@pytest.mark.parametrize(
    ("changes", "severity", "key"),
    [
        *(({key: None}, "error", key) for key in ("model", "tokens", "merges")),
        ({"model": "gpt-2"}, "error", "model"),
        ({"pre": "qwen-2"}, "error", "pre"),
        ({"pre": "minicpm5"}, "warning", "pre"),
        ({"pre": None}, "warning", "pre"),
        ({"add_bos_token": 1}, "error", "add_bos_token"),
        ({"padding_token_id": -1}, "error", "padding_token_id"),
        ({"tokens": ["a", "b", "a"], "chat_template": None}, "error", "tokens"),
        ({"pre": "glm4", "add_bos_token": True, "bos_token_id": None}, "error", "bos_token_id"),
    ],
)
def test_what_llama_cpp_refuses(tmp_path, changes, severity, key):
    assert v.said(v.write_gguf(tmp_path / "m.gguf", {**v.byte_bpe(tmp_path), **changes})) == {(severity, REFUSED, key)}


def test_a_whole_model_needs_a_tokenizer(tmp_path):
    keys = {**g.WHOLE_KEYS, **{key: None for key in g.KEYS if key.startswith("tokenizer.")}}
    g.write(tmp_path / "model.gguf", g.whole_weights(), keys=keys)
    assert v.said(tmp_path / "model.gguf") == {("error", REFUSED, "model"), ("error", REFUSED, "tokens")}


def test_a_key_that_is_not_known_is_not_passed(tmp_path):
    keys = v.byte_bpe(tmp_path)
    model = v.write_gguf(tmp_path / "model.gguf", {**keys, "novel_flag": True})
    assert "tokenizer.ggml.novel_flag" in v.findings(model, tmp_path)[1]
    assert v.said(model, v.write_gguf(tmp_path / "float.gguf", keys)) == {("error", CHANGED, "novel_flag")}


def test_a_config_that_names_the_older_rule_still_holds(tmp_path):
    paths = g.pair(tmp_path, keys={"tokenizer.chat_template": None})
    assert g.said(g.check(*paths)) == {("chat_template_changed", "tokenizer.chat_template")}
    for rule in ("chat_template_changed", "gguf_metadata_changed"):
        assert g.said(g.check(*paths, overrides=(Override(rule, None),))) == set()


def test_equal_tokenizers_need_no_child_process(tmp_path, monkeypatch):
    keys = v.byte_bpe(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert v.findings(v.write_gguf(tmp_path / "a.gguf", keys), v.write_gguf(tmp_path / "b.gguf", keys)) == ([], None)
