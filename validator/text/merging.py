"""Byte pair encoding of single words. `tokenizers` takes seconds to load a large vocabulary, and knows no scores."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from validator.text.tokenizer import Tokenizer

# GPT-2 spells each byte as one visible character: its own in Latin-1 if that is visible, else the next from U+0100 on.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}
_BYTES = {character: byte for byte, character in _SPELLING.items()}

Merger = Callable[[str], list[str]]


def to_byte_level(data: bytes) -> str:
    return data.decode("latin-1").translate(_SPELLING)


def from_byte_level(word: str) -> str:
    return word.translate(_BYTES).encode("latin-1", "replace").decode(errors="replace")


def merger(tokenizer: Tokenizer) -> Merger:
    """Give the function that turns one word, spelt as in the vocabulary, into tokens."""
    rank = _rank_by_merges(tokenizer) if tokenizer.merges else _rank_by_scores(tokenizer)

    def merge(word: str) -> list[str]:
        if tokenizer.ignores_merges and word in tokenizer.ids:
            return [word]
        parts = list(word)
        while True:
            ranks = (rank(left, right) for left, right in pairwise(parts))
            best = min(((value, index) for index, value in enumerate(ranks) if value is not None), default=None)
            if best is None:
                return parts
            index = best[1]
            parts[index : index + 2] = [parts[index] + parts[index + 1]]

    return merge


def _rank_by_merges(tokenizer: Tokenizer) -> Callable[[str, str], float | None]:
    ranks = dict(zip(reversed(tokenizer.merges), range(len(tokenizer.merges), 0, -1), strict=True))
    return lambda left, right: ranks.get(f"{left} {right}")


def _rank_by_scores(tokenizer: Tokenizer) -> Callable[[str, str], float | None]:
    def rank(left: str, right: str) -> float | None:
        score = tokenizer.scores.get(tokenizer.ids.get(left + right, -1))
        return None if score is None else -score

    return rank
