"""Keeps untrusted text as text: on a terminal, in a workflow's log and in GitHub's Markdown."""

from __future__ import annotations

import html
import re
from functools import lru_cache

MAX_NAME = 200
MAX_SENTENCE = 1000

_OPENING, _CLOSING = "(\"'", ".,;:?!)\"'"
# A code span of ours, or a word. A shape or a list in brackets is one word.
_PIECES = re.compile(r"`([^`]+)`|((?:\[[^][`]*]|\S)+)")
_WORD = re.compile(r"[^\W_]+(?:['-][^\W\d_][^\W_]*)*|[-+]?\d[\d,./]*(?:e[-+]?\d+)?[%x]?|[=+×·→]|")  # noqa: RUF001
# At the start of a line, `1.` or `+` would open a list, `=` make a heading, and `::` a workflow command.
_OPENER = re.compile(r"^(\d*)([.)](?= |$)|:(?=:)|(?<!\d)[=+])")
# GitHub links these although they hold no punctuation: a commit's hash, and the start of an address.
_LINKED = re.compile(r"(?i)(?:.*[-'])?(?:[0-9a-f]{7,}|www)(?:[-'].*)?")


def printable(text: str, limit: int = MAX_SENTENCE) -> str:
    """One line in which controls, bidi marks and other invisible characters are spelled out, cut in the middle."""
    if len(text) > limit:
        text = f"{text[: limit * 2 // 3]}...{text[-(limit // 3) :]}"
    if not text.isprintable():
        text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    return text.replace("##[", "##\\x5b")  # GitHub's runner takes this for a command, anywhere in a line


def inert_line(line: str) -> str:
    """GitHub's runner also takes a line that starts with `::` for a command. Elsewhere, as in onnx::Conv, it stays."""
    return line.replace("::", "\\::", 1) if line.lstrip().startswith("::") else line


def code(text: str, limit: int = MAX_NAME) -> str:
    """A Markdown code span. GitHub makes no markup, link, mention, emoji or formula inside one."""
    inner = printable(text, limit).replace("`", "\\x60")
    return f"`{inner}`" if inner.strip() else '`""`'


@lru_cache(maxsize=4096)  # a report that must shrink is rendered several times
def prose(text: str) -> str:
    """A sentence for Markdown.

    Backslashes would not do: GitHub finds mentions and links after it has removed them. So plain words and
    numbers pass, and every other word becomes a code span, which is also how names read best.
    """
    text = printable(text)
    parts: list[str] = []
    end = 0
    for match in _PIECES.finditer(text):
        part = code(match[1], MAX_SENTENCE) if match[1] else _word(match[2])
        touching = match.start() == end and not (part.startswith("`") and parts and parts[-1].endswith("`"))
        parts.append(part if touching else f" {part}")
        end = match.end()
    return _OPENER.sub(r"\1\\\2", "".join(parts).strip())


def _word(word: str) -> str:
    rest = word.lstrip(_OPENING)
    core = rest.rstrip(_CLOSING)
    if _WORD.fullmatch(core) and not _LINKED.fullmatch(core):
        return word
    return f"{word[: len(word) - len(rest)]}{code(core)}{rest[len(core) :]}"


def cell(markdown: str) -> str:
    """Escaped Markdown for a table's cell, where a pipe ends the cell even inside a code span."""
    return markdown.replace("\\|", "\\x5c|").replace("|", "\\|")


def html_code(text: str) -> str:
    """A name for `<summary>`, where Markdown is not read."""
    return f"<code>{html.escape(printable(text, MAX_NAME))}</code>"
