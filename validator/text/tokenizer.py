"""A tokenizer and its chat templates, as the loader of their files will use them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from validator.text.wording import quoted

WORD_START = "\u2581"
"""SentencePiece's spelling of a space."""
# Of tokens, and of merges. The largest published vocabularies have 900,000 tokens, and each costs 200 bytes here.
MAX_TOKENS = 1_500_000

Token = int | str
"""A token's id, or its text if the vocabulary lacks it."""


class Algorithm(StrEnum):
    BYTE_BPE = "byte-level BPE"
    PIECE_BPE = "SentencePiece BPE"
    UNIGRAM = "Unigram"
    WORDPIECE = "WordPiece"


class Framing(NamedTuple):
    """The special tokens that are put around a text."""

    before: tuple[Token, ...] = ()
    after: tuple[Token, ...] = ()


class Normalization(NamedTuple):
    """What is done to a text before it is split. None where the algorithm has no such step, or the files do not say."""

    leading_space: bool | None = None
    joins_spaces: bool | None = None
    lowercase: bool | None = None
    strips_accents: bool | None = None
    character_map: bytes | None = None
    """SentencePiece's table of replacements, which mostly applies NFKC. Empty if there is none."""


@dataclass(frozen=True)
class Storage:
    """Where the parts of a tokenizer are kept, so that a finding can name the file or the key."""

    is_gguf: bool
    home: str
    """The place of each part that `places` lacks."""
    places: Mapping[str, str] = field(default_factory=dict)
    """By part: a field of `Tokenizer`, `Framing` or `Normalization`, or a role."""
    templates: Mapping[str, str] = field(default_factory=dict)
    absent: frozenset[str] = frozenset()
    """The places that the file lacks, for which its loader takes a default."""

    def place(self, part: str) -> str:
        return self.places.get(part, self.home)


@dataclass(frozen=True)
class Tokenizer:
    storage: Storage
    algorithm: Algorithm | None = None
    """None for any other, and where there is no vocabulary."""
    tokens: Mapping[int, str] = field(default_factory=dict)
    """By id, with the added ones, in the spelling of tokenizer.json."""
    respellings: Mapping[int, str] = field(default_factory=dict)
    """The tokens that a SentencePiece model spells otherwise than the tokenizer.json beside it."""
    added: Mapping[int, bool] = field(default_factory=dict)
    """The tokens that are matched whole before a text is split, and whether each is special (hidden in output)."""
    scores: Mapping[int, float] = field(default_factory=dict)
    merges: Sequence[str] = ()
    """By rank, each as "left right"."""
    ignores_merges: bool = False
    """A word that is a token is taken whole."""
    normalization: Normalization = field(default_factory=Normalization)
    pre_tokenizer: str | None = None
    """llama.cpp's name for the way in which a byte-level BPE splits text, where there is no `pipeline`."""
    pipeline: Mapping[str, Any] = field(default_factory=dict)
    """tokenizer.json, if there is one."""
    roles: Mapping[str, Token] = field(default_factory=dict)
    """The token that plays each role, such as `eos_token`."""
    configured: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The ids that the model's configs give to a role. They can contradict the tokenizer."""
    framings: Sequence[Framing] = ()
    """The likeliest first, where versions of the loader disagree. Empty if the files do not say."""
    pair: Sequence[Token | None] = ()
    """How a query and a passage are joined for a classifier. None stands for each of the two."""
    stops: frozenset[int] = frozenset()
    suppressed: frozenset[int] = frozenset()
    """The tokens that are never sampled."""
    templates: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens.values(), self.tokens, strict=True))

    def text(self, token: Token) -> str:
        return token if isinstance(token, str) else self.tokens.get(token, "")

    def describe(self, token: Token | None) -> str:
        """`2 ("</s>")`."""
        if token is None:
            return "absent"
        if isinstance(token, str):
            return quoted(token)
        return f"{token} ({quoted(self.tokens[token])})" if token in self.tokens else str(token)
