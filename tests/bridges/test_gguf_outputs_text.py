"""How `--run` rules on llama.cpp's token ids and chat prompt, with a stand-in for it that errs in chosen ways."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

from tests.support import language_models as lm
from validator.bridges.gguf import outputs
from validator.runners.failures import Cause, RunFailure
from validator.steps.outputs.language import Evidence
from validator.steps.side_files.folder import SideFiles
from validator.steps.side_files.tokenizer import read_tokenizer
from validator.text.encoding import encode
from validator.text.tokenizer import Framing

IDS, CHAT = "runtime_tokens_differ", "runtime_chat_differs"
TEMPLATE = "{{ bos_token }}<|turn|>{{ messages[0].role }}</s>"
PROMPT = "<|turn|>user</s>"
# The first has eighty tokens.
DEFAULT_TEXT, GIVEN_TEXT = bytes(range(33, 113)).decode(), "given"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = lm.checkpoint(tmp_path_factory.mktemp("text") / "source")
    return replace(read_tokenizer(SideFiles(folder, folder)), framings=[Framing((0,), ())])


@pytest.fixture(scope="module")
def ids_of(tokenizer):
    """Each text is encoded once, since that starts a process."""
    return cache(lambda text, framed: encode(tokenizer, [text], framed=framed)[0])


@pytest.fixture
def compare(tokenizer, ids_of, monkeypatch):
    monkeypatch.setattr(outputs, "encode", lambda _, texts, framed=True: [ids_of(text, framed) for text in texts])

    def evidence_on(ids=None, prompt=PROMPT, template=TEMPLATE, stored=TEMPLATE, inputs="default"):
        """`ids` has the texts that llama.cpp takes for others. It puts no BOS before a prompt that has none."""
        source = replace(tokenizer, templates={"default": template} if template else {})

        def chat():
            if isinstance(prompt, Exception):
                raise prompt
            return prompt

        def tokenize(text):
            return ids_of((ids or {}).get(text, text), text != prompt)

        monkeypatch.setattr(outputs, "default_text", lambda: DEFAULT_TEXT)
        monkeypatch.setattr(outputs, "read_tokenizer", lambda files: source)
        monkeypatch.setattr(outputs, "source_files", lambda *_: SimpleNamespace(has_vocabulary=True, root=None))
        metadata = SimpleNamespace(text=lambda key: stored)
        file = SimpleNamespace(metadata=metadata, text_digest=b"", chat=chat, tokenize=tokenize)
        job = SimpleNamespace(settings=None, reference=None, shared=SimpleNamespace(once=lambda key, work: work()))
        evidence = Evidence(inputs)
        outputs._check_text(job, file, SimpleNamespace(items=[SimpleNamespace(text=GIVEN_TEXT)]), evidence)
        return evidence

    return evidence_on


def said(evidence):
    assert evidence.undone == []
    return [(finding.severity, finding.rule) for finding in evidence.findings]


@pytest.mark.parametrize(("wrong", "right"), [(0, []), (6, [("warning", IDS)]), (10, [("error", IDS)])])
def test_a_tenth_of_the_ids_may_differ_with_a_warning(compare, wrong, right):
    assert said(compare({DEFAULT_TEXT: "z" * wrong + DEFAULT_TEXT[wrong:]})) == right


@pytest.mark.parametrize(("inputs", "right"), [("given", [("error", IDS)]), ("default", [])])
def test_the_users_text_is_tried_too(compare, inputs, right):
    assert said(compare({GIVEN_TEXT: "z"}, inputs=inputs)) == right


@pytest.mark.parametrize("prompt", ["<|turn|>another</s>", RunFailure(Cause.RUN, "no such filter")], ids=repr)
@pytest.mark.parametrize(("stored", "severity"), [(f"{TEMPLATE}\n", "warning"), ("another", "error"), (None, "error")])
def test_another_prompt_is_an_error_unless_the_template_is_the_sources_own(compare, prompt, stored, severity):
    assert said(compare(prompt=prompt, stored=stored)) == [(severity, CHAT)]


@pytest.mark.parametrize("template", [None, TEMPLATE + "{{ date_string }}"])
def test_a_prompt_is_not_compared_if_the_source_does_not_fix_it(compare, template):
    assert said(compare(prompt="<|turn|>another</s>", template=template)) == []


def test_a_server_that_does_not_start_shows_no_fault(compare):
    evidence = compare(prompt=RunFailure(Cause.UNAVAILABLE, "there is no llama-server"))
    assert (evidence.findings, len(evidence.undone)) == ([], 1)


def test_a_special_token_of_the_prompt_must_not_be_spelt_out(compare):
    (finding,) = compare({PROMPT: "<|turn |>user</s>"}).findings
    assert (finding.severity, finding.rule) == ("error", IDS)
    assert finding.message.endswith('in 1 of 2 tokens: first it gives nothing for 2 "<|turn|>"')


@pytest.mark.parametrize("taken_for", ["<|turn|>other</s>", "<|turn|><|turn|></s>"])
def test_only_the_special_tokens_of_the_prompt_count_and_not_how_often(compare, taken_for):
    assert said(compare({PROMPT: taken_for})) == []
