"""llama.cpp is the judge: of the data file, of `encode`, and of which edits of a tokenizer do harm."""

import json

import pytest

from scripts.loaders import probe_llama_text as probe
from tests.support import vocabularies as v
from tests.support.tools import needs_llama
from validator.loaders.facts import facts
from validator.steps.side_files.folder import SideFiles
from validator.steps.side_files.tokenizer import read_tokenizer
from validator.text.encoding import encode

pytestmark = needs_llama
KINDS = (v.byte_bpe, v.piece_bpe, v.unigram, v.wordpiece)
TEXT = "the end.\n\nThe  River's   731 cafés,  12 then"
FACTS = facts("llama_cpp_text")


def llama_ids(path):
    status, ids, _ = probe.run("llama-tokenize", "-m", path, "--stdin", "--no-escape", "--ids", text=TEXT)
    return None if status else json.loads(ids)


def edits(keys):
    for key, value in keys.items():
        if key == "mask_token_id":  # its default lies outside so small a vocabulary, on which b9222 crashes
            continue
        yield {key: None}
        if isinstance(value, int):
            yield {key: not value if isinstance(value, bool) else value // 2 + 3}
    yield from ({"pre": name} for name in ("gpt-2", "qwen2", "llama-bpe", "refact", "falcon", "gemma4", "qwen-2"))
    yield from ({"model": name} for name in ("llama", "t5", "gpt-2"))


@pytest.mark.parametrize("kind", KINDS)
def test_each_edit_that_changes_the_ids_is_an_error(tmp_path, kind):
    keys = kind(tmp_path / "checkpoint")
    sound = v.write_gguf(tmp_path / "sound.gguf", keys)
    assert v.said(sound, tmp_path / "checkpoint") == set()
    expected = llama_ids(sound)
    harmful = 0
    for edit in edits(keys):
        edited = v.write_gguf(tmp_path / "edited.gguf", {**keys, **edit})
        does_harm = llama_ids(edited) != expected
        harmful += does_harm
        # What follows a text, special tokens within one and chats are out of llama-tokenize's sight.
        is_seen = not any(word in key for key in edit for word in ("eo", "token_type", "chat_template"))
        for source in (sound, tmp_path / "checkpoint") if does_harm or is_seen else ():
            errors = [each for each in v.said(edited, source) if each[0] == "error"]
            assert bool(errors) == does_harm, (edit, source.name, errors)
    assert harmful >= 6


@pytest.mark.parametrize("kind", KINDS)
def test_encode_gives_llama_cpps_ids(tmp_path, kind):
    path = v.write_gguf(tmp_path / "model.gguf", kind(tmp_path))
    (ids,) = encode(read_tokenizer(SideFiles(tmp_path, tmp_path)), [TEXT], framed=kind is not v.unigram)
    assert ids == llama_ids(path)  # which frames a text only if it gets a BOS


@pytest.mark.parametrize("name", ["llama-bpe", "smollm", "gemma4"])
def test_the_facts_of_a_pre_tokenizer(name):
    stored = dict(FACTS["pre_tokenizers"][name])
    if "splits" in stored:
        stored["splits"] = FACTS["splits"][str(stored["splits"])]
    assert (probe.PROBES, probe.pre_tokenizer(name)) == (FACTS["probes"], stored)


def test_the_other_facts():
    assert probe.defaults("llama") == FACTS["models"]["llama"]
    assert probe.defaults("gpt2", pre="minicpm5") is None
    assert probe.stops_by_spelling(["<|end|>", "<|done|>", "<PRE>"]) == ["<|end|>"]
    assert {"<|end|>", "<|done|>", "<PRE>"} & set(FACTS["stops_by_spelling"]) == {"<|end|>"}


@pytest.mark.parametrize(
    "expression",
    [
        "x | trim",
        "x.replace('a', 'b')",
        "x.replace('a', 'b', 1)",
        "[x] | map('trim') | join",
        "[x] | unique | join",
        "x | length // 2",
    ],
)
def test_a_template_is_unsupported_if_llama_cpp_cannot_render_it(tmp_path, expression):
    template = f"{{% set x = 'a' %}}{{{{ {expression} }}}}"
    found = v.said(v.write_gguf(tmp_path / "model.gguf", {"chat_template": template}))
    assert found == (
        set() if probe.is_rendered(template) else {("warning", "chat_template_unsupported", "chat_template")}
    )
