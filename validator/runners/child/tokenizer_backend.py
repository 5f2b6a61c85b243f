"""Turns text into token ids with the `tokenizers` package, whose API changed at 1.0."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Backend:
    def __init__(self) -> None:
        import tokenizers

        self._tokenizers: Any = tokenizers

    def encode(self, tokenizer: str, texts: list[list[str]], max_tokens: int) -> list[dict[str, list[int]]]:
        """Encode each text, or pair of texts, without padding."""
        loaded = self._tokenizers.Tokenizer.from_file(tokenizer)
        if hasattr(loaded, "compile"):
            encode = self._encoder(loaded, max_tokens)
        else:
            encode = self._encoder_before_1_0(loaded, max_tokens)
        return [{"ids": list(found.ids), "type_ids": list(found.type_ids)} for found in map(encode, texts)]

    def _encoder(self, tokenizer: Any, max_tokens: int) -> Callable[[list[str]], Any]:
        tokenizer.padding = None
        tokenizer.truncation = self._tokenizers.Truncation(max_tokens)
        compiled = tokenizer.compile()
        return lambda parts: compiled.encode(parts if len(parts) > 1 else parts[0])

    def _encoder_before_1_0(self, tokenizer: Any, max_tokens: int) -> Callable[[list[str]], Any]:
        tokenizer.no_padding()
        tokenizer.enable_truncation(max_tokens)
        return lambda parts: tokenizer.encode(*parts)
