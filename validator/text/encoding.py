"""Turns text into token ids, as a tokenizer's own loader would."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

from validator.system.documents import as_object
from validator.text import child
from validator.text.child import TextError
from validator.text.merging import merger, to_byte_level
from validator.text.pipeline import text_stages
from validator.text.tokenizer import WORD_START, Algorithm, Framing, Tokenizer

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
_WORD = re.compile(f"{WORD_START}*[^{WORD_START}]+|{WORD_START}+")


def encode(tokenizer: Tokenizer, texts: Sequence[str], *, framed: bool = True) -> list[list[int]]:
    """Give each text's ids, uncut and unpadded, or raise TextError. Special tokens within a text are recognized.

    `framed` adds the tokens that the tokenizer puts around a text, such as BOS. Of a byte-level BPE in a GGUF file,
    only the name of the pre-tokenizer is known, so only llama.cpp can encode with most of those.
    """
    if tokenizer.pipeline:
        encoded = run_pipeline(_with_leading_space(tokenizer), texts)
    elif tokenizer.algorithm is Algorithm.PIECE_BPE:
        encoded = _encode_pieces(tokenizer, texts)
    else:
        encoded = run_pipeline(_as_pipeline(tokenizer), texts)
    framing = tokenizer.framings[0] if framed and tokenizer.framings else Framing()
    before, after = ([token for token in side if isinstance(token, int)] for side in framing)
    return [[*before, *ids, *after] for ids in encoded]


def run_pipeline(pipeline: Mapping[str, Any], texts: Sequence[str]) -> list[list[int]]:
    """Encode with a tokenizer.json as it is, without its framing. Raises TextError."""
    unused = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
    encoded: list[list[int]] = child.ask("encode", document={**pipeline, **unused}, texts=list(texts))
    return encoded


def split_words(pipeline: Mapping[str, Any], texts: Sequence[str]) -> list[list[str]]:
    """Give the words into which a byte-level pre-tokenizer splits each short text. Raises TextError.

    `tokenizers` 1.0 shows nothing but ids, so it gets a vocabulary in which every possible word is a token.
    """
    spelt = [to_byte_level(f" {text}".encode()) for text in texts]
    parts = {text[start:stop] for text in spelt for stop in range(len(text) + 1) for start in range(stop)}
    words = sorted(parts.union(to_byte_level(bytes(range(256)))))
    model = {"type": "BPE", "vocab": {word: index for index, word in enumerate(words)}, "merges": []}
    document = {"pre_tokenizer": pipeline.get("pre_tokenizer"), "model": {**model, "ignore_merges": True}}
    return [[words[index] for index in ids] for ids in run_pipeline(document, texts)]


def _with_leading_space(tokenizer: Tokenizer) -> Mapping[str, Any]:
    """transformers sets Metaspace anew from its options, where an older version saved another scheme."""
    stages = text_stages(tokenizer.pipeline)["pre_tokenizer"]
    wanted = tokenizer.normalization.leading_space
    stored = as_object(tokenizer.pipeline.get("pre_tokenizer"))
    if wanted is None or stored.get("type") != "Metaspace" or wanted == (stages[0]["prepend_scheme"] != "never"):
        return tokenizer.pipeline
    metaspace = {**stages[0], "prepend_scheme": "first" if wanted else "never"}
    return {**tokenizer.pipeline, "pre_tokenizer": metaspace}


def _encode_pieces(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    merge = merger(tokenizer)
    ids = tokenizer.ids
    added = {tokenizer.tokens[index] for index in tokenizer.added if tokenizer.tokens.get(index)}
    # Merging is quadratic in the length of a word, so cut at spaces unless a token spans one.
    spans_spaces = any(WORD_START in token.lstrip(WORD_START) for token in ids)

    def encode_part(part: str) -> list[int]:
        if part in added:
            return [ids[part]]
        marked = (" " * bool(tokenizer.normalization.leading_space) + part).replace(" ", WORD_START)
        words = marked.splitlines(keepends=True) if spans_spaces else _WORD.findall(marked)
        pieces = (piece for word in words for piece in merge(word))
        spelt = ([piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
        found = (ids.get(token, tokenizer.roles.get("unk_token")) for tokens in spelt for token in tokens)
        return [index for index in found if isinstance(index, int)]

    def encode_text(text: str) -> list[int]:
        present = sorted((token for token in added if token in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [index for part in parts if part for index in encode_part(part)]

    return [encode_text(text) for text in texts]


def _as_pipeline(tokenizer: Tokenizer) -> dict[str, Any]:
    """Write the tokenizer.json that does the same."""
    if tokenizer.algorithm is Algorithm.WORDPIECE:
        stages = _wordpiece(tokenizer)
    elif tokenizer.algorithm is Algorithm.UNIGRAM:
        stages = _unigram(tokenizer)
    elif tokenizer.algorithm is Algorithm.BYTE_BPE and tokenizer.pre_tokenizer == "gpt-2":
        model = {"type": "BPE", "vocab": tokenizer.ids, "merges": list(tokenizer.merges)}
        stages = {"pre_tokenizer": _BYTE_LEVEL, "model": model}
    else:
        raise TextError("the files do not say how the tokenizer splits a text")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": tokenizer.text(index), "special": is_special, **flags}
        for index, is_special in tokenizer.added.items()
    ]
    return {"added_tokens": added, **stages}


def _wordpiece(tokenizer: Tokenizer) -> dict[str, Any]:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": bool(tokenizer.normalization.lowercase),
        "strip_accents": tokenizer.normalization.strips_accents,
    }
    model = {
        "type": "WordPiece",
        "vocab": tokenizer.ids,
        "unk_token": tokenizer.text(tokenizer.roles.get("unk_token", "[UNK]")),
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}, "model": model}


def _unigram(tokenizer: Tokenizer) -> dict[str, Any]:
    normalization = tokenizer.normalization
    normalizers: list[dict[str, Any]] = []
    if normalization.character_map:
        table = base64.b64encode(normalization.character_map).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if normalization.joins_spaces:
        normalizers.append({"type": "Strip", "strip_left": True, "strip_right": True})
        normalizers.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
    scheme = "always" if normalization.leading_space else "never"
    vocabulary = [[tokenizer.text(index), tokenizer.scores.get(index, 0.0)] for index in range(len(tokenizer.tokens))]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": scheme, "split": True},
        "model": {"type": "Unigram", "unk_id": tokenizer.roles.get("unk_token"), "vocab": vocabulary},
    }
