"""The token ids and the chat prompt that llama.cpp makes, against those of the source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest

from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.text.wording import quoted

# It has no system message, which some templates refuse.
CONVERSATION = (
    {"role": "user", "content": "What is the capital of Peru?"},
    {"role": "assistant", "content": "It is Lima."},
    {"role": "user", "content": "And of Chile?"},
)
SHOWN_TOKENS = 4
SHOWN_CHARACTERS = 30


def check_tokens(
    what: str, expected: Sequence[int], found: Sequence[int], spell: Callable[[int], str], tolerated_share: float = 0
) -> Iterator[Finding]:
    """Report other ids for the text `what`. It is a warning if at most `tolerated_share` of them differ."""
    if tuple(found) == tuple(expected):
        return
    edits = SequenceMatcher(None, expected, found, autojunk=False).get_opcodes()
    changes = [edit for edit in edits if edit[0] != "equal"]
    count = sum(max(stop - start, last - first) for _, start, stop, first, last in changes)
    _, start, stop, first, last = changes[0]

    def shown(tokens: Sequence[int]) -> str:
        return " ".join(f"{token} {quoted(spell(token))}" for token in tokens[:SHOWN_TOKENS]) or "nothing"

    message = (
        f"llama.cpp tokenizes {what} otherwise than the source, in {count:,} of {len(expected):,} tokens: first it "
        f"gives {shown(found[first:last])} for {shown(expected[start:stop])}"
    )
    severity = Severity.ERROR if count > tolerated_share * len(expected) else Severity.WARNING
    yield rules.RUNTIME_TOKENS_DIFFER.at("tokenizer.ggml.tokens", message, severity=severity)


def check_chat(expected: str, found: str, severity: Severity) -> Iterator[Finding]:
    if found == expected:
        return
    start = next(index for index, (old, new) in enumerate(zip_longest(expected, found)) if old != new)
    theirs, ours = (quoted(text[start : start + SHOWN_CHARACTERS]) for text in (expected, found))
    yield chat_finding(
        f"from character {start:,} on, llama-server's prompt has {ours} for the source's {theirs}", severity
    )


def chat_finding(message: str, severity: Severity) -> Finding:
    return rules.RUNTIME_CHAT_DIFFERS.at("tokenizer.chat_template", message, severity=severity)
