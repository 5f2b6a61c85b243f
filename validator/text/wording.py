"""Texts and tokenizations as they stand in a message."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import zip_longest

MAX_CHARACTERS = 60
MAX_TOKENS_SHOWN = 10


def quoted(text: str | None) -> str:
    if text is None:
        return "absent"
    shown = json.dumps(text[:MAX_CHARACTERS], ensure_ascii=False) + "..." * (len(text) > MAX_CHARACTERS)
    return shown.encode(errors="backslashreplace").decode()  # JSON can spell half of a surrogate pair


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Count the items with which both begin."""
    return next((index for index, pair in enumerate(zip_longest(one, other)) if pair[0] != pair[1]), len(one))


def tokenizations(text: str, found: Sequence[str], expected: Sequence[str]) -> str:
    """`"12" becomes ["12"], but ["1", "2"] in the source`, from shortly before the first token that differs."""
    start = max(0, shared_length(found, expected) - MAX_TOKENS_SHOWN // 2)

    def listed(tokens: Sequence[str]) -> str:
        shown = [quoted(token) for token in tokens[start : start + MAX_TOKENS_SHOWN]]
        parts = ["..."] * (start > 0) + shown + ["..."] * (len(tokens) > start + MAX_TOKENS_SHOWN)
        return f"[{', '.join(parts)}]"

    return f"{quoted(text)} becomes {listed(found)}, but {listed(expected)} in the source"
