"""The samples that a language model is run on, packed into passages that fit its context."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import NamedTuple

from validator.runners.failures import Blocked
from validator.runners.logits import Tokens
from validator.runners.texts import is_text, read_prose
from validator.settings import Settings

# llama-perplexity's context. The source's logits for a passage take up to half a gibibyte of disk.
PASSAGE_TOKENS = 512
MAX_PASSAGES = 8
# No passage but the only one is under this length: it would cost another pass over the weights, and add little.
SHORTEST_PASSAGE = 64
# More than any text has on average, so that the first try at a passage is too long rather than too short.
CHARACTERS_PER_TOKEN = 8
# A passage that was too long is cut to this share of what should fit, so that the next try mostly does.
SAFE_SHARE = 0.95


class Passage(NamedTuple):
    text: str
    tokens: Tokens


class Prose(NamedTuple):
    samples: tuple[str, ...]
    is_given: bool
    passage_tokens: int
    max_passages: int


@cache
def default_text() -> str:
    return files(__package__).joinpath("default_text.txt").read_text("utf-8").strip()


def prose_for(settings: Settings, context_length: int | None) -> Prose:
    """Take the user's samples, or else the default text as one. Raises UsageError."""
    run = settings.run
    given = read_prose(run.inputs, settings.workspace) if run.inputs and is_text(run.inputs) else None
    length = run.dims.get("sequence", PASSAGE_TOKENS)
    if context_length and context_length > 0:
        length = min(length, context_length)
    return Prose(tuple(given or [default_text()]), given is not None, length, run.dims.get("batch", MAX_PASSAGES))


class Passages(NamedTuple):
    items: list[Passage]
    sample_count: int
    """How many samples the passages reach."""
    is_cut_short: bool
    """The text has more passages than are run."""

    @property
    def tokens(self) -> tuple[Tokens, ...]:
        return tuple(passage.tokens for passage in self.items)


def cut(prose: Prose, encode: Callable[[str], Tokens], multiple: int = 1) -> Passages:
    """Fill passages with the samples in their order, each on a line of its own. Raises Blocked.

    A passage ends where a sample does, unless that would leave it too short: then the next one has the rest of the
    sample. Its last few tokens may go, to leave a multiple of `multiple`.
    """
    text = "\n".join(prose.samples)
    ends = [length - 1 for length in accumulate(len(sample) + 1 for sample in prose.samples)]
    encode = cache(encode)
    length = prose.passage_tokens
    shortest = min(SHORTEST_PASSAGE, length)
    found: list[Passage] = []
    size = length * CHARACTERS_PER_TOKEN
    start = stop = 0
    has_more = True
    while has_more and len(found) < prose.max_passages:
        passage = _longest_start(text[start : start + size], length, encode, 1)
        sample_end = None
        if passage:
            fitting = start + len(passage.text)
            least = start + len(passage.text) * min(1, shortest / len(passage.tokens))
            sample_end = max(ends[bisect_left(ends, least) : bisect_right(ends, fitting)], default=None)
            passage = _longest_start(text[start : sample_end or fitting], length, encode, multiple)
        if passage is None and not found:
            raise Blocked("the tokenizer makes too few tokens of the text")
        if passage is None:
            has_more = False
            break
        found.append(passage)
        stop = sample_end or start + len(passage.text)
        start = len(text) - len(text[stop:].lstrip())
        characters_per_token = len(passage.text) / len(passage.tokens)
        size = int(characters_per_token * length * SAFE_SHARE)
        has_more = len(text) - start >= characters_per_token * shortest
    return Passages(found, bisect_left(ends, stop) + 1, is_cut_short=has_more)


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
