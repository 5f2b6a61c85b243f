"""A GGUF model's tokens, scores and merges against the checkpoint's, allowing for the converter's respellings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from validator.formats.gguf.file.metadata import Metadata
from validator.report import Finding, Severity
from validator.rules.auxiliary import TOKENIZER_CHANGED
from validator.steps.side_files.differences import ABSENT, quote
from validator.steps.side_files.sentencepiece import Pieces
from validator.steps.side_files.tokenizer import Tokenizer
from validator.steps.side_files.tokenizer_changes import sequence_difference

TOKENS = "tokenizer.ggml.tokens"
SCORES = "tokenizer.ggml.scores"
MERGES = "tokenizer.ggml.merges"
TOKEN_TYPES = "tokenizer.ggml.token_type"
MODEL = "tokenizer.ggml.model"

# llama.cpp's LLAMA_TOKEN_TYPE_NORMAL: a token that only the tokenizer's own algorithm can produce.
NORMAL_TOKEN = 1
# Each search reads all the templates, so a hostile vocabulary must not set how many there are.
MAX_TEMPLATE_SEARCHES = 1000
# The score that the converter gives to a token that it does not take from the SentencePiece model.
PLACEHOLDER_SCORE = -1000
_WORD_START = "\u2581"
_BYTE_LEVEL_SPACE = "\u0120"


@dataclass(frozen=True)
class Vocabulary:
    """The checkpoint's tokens. A converter may take them from tokenizer.json or from the SentencePiece model."""

    tokenizer: Tokenizer
    pieces: Pieces | None
    size: int | None
    """Rows of the embedding. A tokenizer may list further tokens, which the model cannot read."""

    def ids(self) -> list[int]:
        listed = {*self.tokenizer.base, *self.tokenizer.added, *range(len(self.pieces.texts) if self.pieces else 0)}
        return sorted(index for index in listed if index >= 0 and (self.size is None or index < self.size))

    def spellings(self, index: int) -> list[str]:
        """List the texts that the checkpoint's files have for an id, the one that transformers uses first."""
        if index in self.tokenizer.added:
            return [self.tokenizer.added[index].text]
        found = [self.tokenizer.base[index]] if index in self.tokenizer.base else []
        if self.pieces and index < len(self.pieces.texts):
            found.append(self.pieces.texts[index])
        return found

    def id_of(self, text: str) -> int | None:
        added = (index for index, token in self.tokenizer.added.items() if token.text == text)
        return next(added, next((index for index in self.ids() if text in self.spellings(index)), None))


def compare_tokens(
    metadata: Metadata, tokens: list[str], source: Vocabulary, *, keeps_added_tokens: bool
) -> Iterator[Finding]:
    is_wordpiece = metadata.text(MODEL) == "bert"
    wrong = [index for index in source.ids() if not _is_same_token(index, tokens, source, is_wordpiece=is_wordpiece)]
    lost = [index for index in wrong if index in source.tokenizer.added and _is_placeholder(index, tokens)]
    changed = sorted(set(wrong).difference(lost))
    if changed:
        yield TOKENIZER_CHANGED.at(TOKENS, f"{len(changed):,} tokens differ: {_example(changed[0], tokens, source)}")
    if lost:
        message = f"{len(lost):,} of the checkpoint's added_tokens are missing: {_example(lost[0], tokens, source)}"
        yield TOKENIZER_CHANGED.at(TOKENS, message, severity=Severity.ERROR if keeps_added_tokens else Severity.WARNING)
    yield from _special_tokens_marked_normal(metadata, source, set(wrong))


def _is_same_token(index: int, tokens: list[str], source: Vocabulary, *, is_wordpiece: bool) -> bool:
    if index >= len(tokens):
        return False
    found = tokens[index]
    spellings = source.spellings(index)
    if found in spellings:
        return True
    if is_wordpiece and found in map(_as_wordpiece, spellings):
        return True
    # The converter writes an added token as it decodes, with real spaces.
    return index in source.tokenizer.added and _decoded(found) == _decoded(spellings[0])


def _as_wordpiece(token: str) -> str:
    """llama.cpp marks the start of a word, where BERT marks its continuation."""
    return token.removeprefix("##") if token.startswith("##") else _WORD_START + token


def _decoded(token: str) -> str:
    spaced = token.replace(_WORD_START, " ").replace(_BYTE_LEVEL_SPACE, " ")
    return spaced.strip(" ") or spaced


def _is_placeholder(index: int, tokens: list[str]) -> bool:
    return index >= len(tokens) or tokens[index].startswith("[PAD")


def _example(index: int, tokens: list[str], source: Vocabulary) -> str:
    found = tokens[index] if index < len(tokens) else ABSENT
    return f"token {index} is {quote(found)}, but {quote(source.spellings(index)[0])} in the checkpoint"


def _special_tokens_marked_normal(metadata: Metadata, source: Vocabulary, wrong: set[int]) -> Iterator[Finding]:
    """llama.cpp splits the text of a normal token into pieces, so a prompt never contains that token."""
    types = metadata.numbers(TOKEN_TYPES)
    if types is None:
        return
    special = {index: token.text for index, token in source.tokenizer.added.items() if token.special}
    normal = set(np.flatnonzero(types == NORMAL_TOKEN).tolist())
    split = [special[index] for index in sorted(special.keys() & normal - wrong)]
    if not split:
        return
    templates = "".join(source.tokenizer.chat_templates.values())
    in_prompts = [text for text in split[:MAX_TEMPLATE_SEARCHES] if text in templates]
    example = quote((in_prompts or split)[0])
    message = f"{len(split):,} special tokens, such as {example}, are marked as normal text"
    yield TOKENIZER_CHANGED.at(TOKEN_TYPES, message, severity=Severity.ERROR if in_prompts else Severity.WARNING)


def compare_scores(metadata: Metadata, tokens: list[str], source: Vocabulary) -> Iterator[Finding]:
    """SentencePiece's scores decide which pieces are merged first."""
    scores = metadata.numbers(SCORES)
    if scores is None or source.pieces is None or len(scores) != len(tokens):
        return
    expected = np.array(source.pieces.scores[: len(scores)], np.float32)
    found = scores[: len(expected)]
    differing = np.flatnonzero((found != expected) & (found != PLACEHOLDER_SCORE)).tolist()
    # Where the converter renumbers the pieces, as for XLM-RoBERTa, an id has another piece's score.
    wrong = [index for index in differing if tokens[index] == source.pieces.texts[index]]
    if wrong := [index for index in wrong if index not in source.tokenizer.added]:
        first = wrong[0]
        example = f"that of token {first} is {found[first]:g}, but {expected[first]:g} in the checkpoint"
        yield TOKENIZER_CHANGED.at(SCORES, f"{len(wrong):,} scores differ: {example}")


def compare_merges(metadata: Metadata, source: Vocabulary) -> Iterator[Finding]:
    expected = source.tokenizer.merges
    if metadata.text(MODEL) != "gpt2" or not expected:
        return
    found = metadata.texts(MERGES) or []
    # A space inside one half of a merge is written as its byte-level character.
    if found == expected or list(map(_with_spaces, found)) == list(map(_with_spaces, expected)):
        return
    counts = f"there are {len(found):,} merges, and {len(expected):,} in the checkpoint"
    yield TOKENIZER_CHANGED.at(MERGES, f"{sequence_difference('merge', expected, found)}; {counts}")


def _with_spaces(merge: str) -> str:
    return merge.replace(_BYTE_LEVEL_SPACE, " ")
