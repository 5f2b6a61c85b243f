"""The text that a language model is run on, cut into passages that fit its context."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from validator.runners.failures import Blocked
from validator.runners.logits import Tokens
from validator.runners.texts import is_text, read_prose
from validator.settings import Settings

# llama-perplexity's context. The source's logits for a passage take up to half a gibibyte of disk.
PASSAGE_TOKENS = 512
MAX_PASSAGES = 8
# A last passage under this length is left out: it would cost another pass over the weights, and add little.
SHORTEST_REST = 64
# More than any text has on average, so that the first try at a passage is too long rather than too short.
CHARACTERS_PER_TOKEN = 8
# A passage that was too long is cut to this share of what should fit, so that the next try mostly does.
SAFE_SHARE = 0.95


class Passage(NamedTuple):
    text: str
    tokens: Tokens


class Prose(NamedTuple):
    text: str
    is_given: bool
    passage_tokens: int
    max_passages: int


@cache
def default_text() -> str:
    return files(__package__).joinpath("default_text.txt").read_text("utf-8").strip()


def prose_for(settings: Settings, context_length: int | None) -> Prose:
    """Take the user's text, or else the default one. Raises UsageError."""
    run = settings.run
    given = read_prose(run.inputs, settings.workspace) if run.inputs and is_text(run.inputs) else None
    length = run.dims.get("sequence", PASSAGE_TOKENS)
    if context_length and context_length > 0:
        length = min(length, context_length)
    return Prose(given or default_text(), given is not None, length, run.dims.get("batch", MAX_PASSAGES))


class Passages(NamedTuple):
    items: list[Passage]
    is_cut_short: bool = False
    """The text has more passages than are run."""

    @property
    def tokens(self) -> tuple[Tokens, ...]:
        return tuple(passage.tokens for passage in self.items)


def cut(prose: Prose, encode: Callable[[str], Tokens], multiple: int = 1) -> Passages:
    """Cut passages off the text's start. The number of tokens in each is a multiple of `multiple`. Raises Blocked."""
    rest = prose.text
    found: list[Passage] = []
    size = prose.passage_tokens * CHARACTERS_PER_TOKEN
    while rest and len(found) < prose.max_passages:
        passage = _longest_start(rest[:size], prose.passage_tokens, encode, multiple)
        if passage is None and not found:
            raise Blocked("the tokenizer makes too few tokens of the text")
        if passage is None:
            return Passages(found)
        found.append(passage)
        rest = rest[len(passage.text) :].lstrip()
        characters_per_token = len(passage.text) / len(passage.tokens)
        size = int(characters_per_token * prose.passage_tokens * SAFE_SHARE)
        if len(rest) < characters_per_token * min(SHORTEST_REST, prose.passage_tokens):
            return Passages(found)
    return Passages(found, is_cut_short=True)


def _longest_start(text: str, length: int, encode: Callable[[str], Tokens], multiple: int) -> Passage | None:
    """Shorten a text until its tokens fit. Each try starts a process, so the steps are estimates."""
    while (text := text.rstrip()) and len(tokens := encode(text)) >= multiple:
        if len(tokens) > length:
            wanted = length * SAFE_SHARE
        elif len(tokens) % multiple:
            wanted = len(tokens) - len(tokens) % multiple
        else:
            return Passage(text, tokens)
        text = text[: int(len(text) * wanted / len(tokens))]
    return None
