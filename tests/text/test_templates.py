"""Chat templates by what they render, on every route."""

import shutil

import pytest

from tests.support import vocabularies as v
from tests.support.vocabularies import TEMPLATE
from validator.registry import data_paths_of
from validator.settings import Settings
from validator.steps.auxiliary.inventory import Origin
from validator.steps.auxiliary.step import compare_folders
from validator.steps.side_files.folder import SideFiles
from validator.steps.side_files.tokenizer import read_tokenizer
from validator.text import child
from validator.text.templates import render

CHANGED, INVALID = "chat_template_changed", "chat_template_invalid"
ALIKE = "{# tidied #}" + TEMPLATE.replace("m['content']", "m.content").replace("m['role']", "m.role | lower")


def between_folders(tmp_path, template, source=TEMPLATE, origin=Origin.SAVED_ANEW):
    v.byte_bpe(tmp_path / "source")
    shutil.copytree(tmp_path / "source", tmp_path / "model", dirs_exist_ok=True)
    for folder, text in (("source", source), ("model", template)):
        (tmp_path / folder / "chat_template.jinja").write_text(text)
    settings = Settings(workspace=tmp_path)
    result = compare_folders(tmp_path / "source", tmp_path / "model", settings, data_paths_of, origin=origin)
    return {(each.severity, each.rule): each.message for each in result.findings if each.severity != "note"}


@pytest.mark.parametrize(
    ("template", "expected"), [(ALIKE, set()), (TEMPLATE.replace("\n", " "), {("error", CHANGED)})]
)
def test_all_routes_agree(tmp_path, template, expected):
    keys = v.byte_bpe(tmp_path / "source")
    model = v.write_gguf(tmp_path / "model.gguf", {**keys, "chat_template": template})
    for source in (tmp_path / "source", v.write_gguf(tmp_path / "float.gguf", keys)):
        assert {each[:2] for each in v.said(model, source)} == expected
    for origin in Origin:
        assert set(between_folders(tmp_path, template, origin=origin)) == expected


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (TEMPLATE.replace("m['content']", "m['content'] | trim"), "renders untidy text with"),
        (TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), "renders a system prompt with"),
        (TEMPLATE.replace("add_generation_prompt", "true"), "renders a finished conversation with"),
        (TEMPLATE + "{% if tools %}!{% endif %}", "renders tools with"),
        (TEMPLATE + "{% if enable_thinking is false %}<think>{% endif %}", "renders thinking turned off with"),
        ("{% if tools %}{{ raise_exception('No tools') }}{% endif %}" + TEMPLATE, "fails on tools"),
    ],
)
def test_a_difference_is_shown_by_a_conversation(tmp_path, template, words):
    ((key, message),) = between_folders(tmp_path, template).items()
    assert (key, words in message) == (("error", CHANGED), True)


def test_a_lost_branch_that_no_conversation_reaches(tmp_path):
    found = between_folders(tmp_path, TEMPLATE, source=TEMPLATE + "{% if verbose %}Explain.{% endif %}")
    assert '"Explain."' in found["warning", CHANGED]


def test_llama_cpp_drops_a_bos_that_it_adds_itself(tmp_path):
    keys = {**v.byte_bpe(tmp_path), "add_bos_token": True}
    source = v.write_gguf(tmp_path / "float.gguf", {**keys, "chat_template": "{{ bos_token }}" + TEMPLATE})
    assert v.said(v.write_gguf(tmp_path / "model.gguf", keys), source) == set()


def test_a_named_template(tmp_path):
    keys = v.byte_bpe(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool-use.jinja").write_text(TEMPLATE)
    assert v.said(v.write_gguf(tmp_path / "m.gguf", keys), tmp_path) == {("error", CHANGED, "chat_template.tool_use")}
    assert v.said(v.write_gguf(tmp_path / "m.gguf", {**keys, "chat_template.tool_use": TEMPLATE}), tmp_path) == set()


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (TEMPLATE.replace("{% endfor %}", ""), "does not parse: line 4"),
        ("{{ " + "(" * 5000 + " }}", "nested too deeply"),
        ("{{ 1" + " + 1" * 5000 + " }}", "nested too deeply"),
        ("a" * 200_001, "above the limit"),
        ("{{ ''.__class__.__mro__ }}", "Python's __class__"),
        ("{{ messages | attr('_' ~ '_class__') }}", "Python's __class__"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "takes more than 1 second"),
        ("{{ 'a' * 4000000000 }}", "MiB"),
        ("{{ 'a' * 2000000 }}", "writes more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
    ids=lambda value: value[:20],
)
def test_a_hostile_template_is_found_even_if_the_source_has_it_too(tmp_path, monkeypatch, template, words):
    monkeypatch.setattr(child, "CPU_SECONDS", 1.0)
    found = between_folders(tmp_path, template, source=template)
    assert (set(found), words in found["error", INVALID]) == ({("error", INVALID)}, True)
    assert v.said(v.write_gguf(tmp_path / "m.gguf", {"chat_template": template})) == {
        ("error", INVALID, "chat_template")
    }


def test_render(tmp_path):
    v.byte_bpe(tmp_path)
    template = "{{ bos_token }}{% generation %}{{ messages | tojson }}{% endgeneration %}{{ strftime_now('%Y') }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    assert render(read_tokenizer(SideFiles(tmp_path, tmp_path)), [{"é": "<"}]) == '<|begin|>[{"é": "<"}]2025'
