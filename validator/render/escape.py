"""Keeps untrusted text as text: on a terminal, in a workflow's log and in GitHub's Markdown."""

from __future__ import annotations

import re
import zlib
from functools import lru_cache

MAX_NAME = 200
MAX_SENTENCE = 1000

_OPENING_MARKS = "(\"'"
_CLOSING_MARKS = ".,;:?!)\"'"
# A code span of ours, or a word. A shape or a list in brackets is one word.
_PIECES = re.compile(r"`([^`]+)`|((?:\[[^][`]*]|\S)+)")
_WORD = re.compile(r"[^\W_]+(?:['-][^\W\d_][^\W_]*)*|[-+]?\d[\d,./]*(?:e[-+]?\d+)?[%x]?|[=+±×·→]|")  # noqa: RUF001
# At the start of a line, `1.` or `+` would open a list, `=` make a heading, and `::` a workflow command.
_OPENER = re.compile(r"^(\d*)([.)](?= |$)|:(?=:)|(?<!\d)[=+])")
# GitHub links these although they hold no punctuation: a commit's hash, and the start of an address.
_LINKED = re.compile(r"(?i)(?:.*[-'])?(?:[0-9a-f]{7,}|www)(?:[-'].*)?")


def printable(text: str, limit: int = MAX_SENTENCE) -> str:
    """One line in which controls, bidi marks and other invisible characters are spelled out, cut in the middle."""
    if len(text) > limit:
        checksum = zlib.crc32(text.encode(errors="backslashreplace")) % 10**4  # tells apart what the cut would not
        text = f"{text[: limit * 2 // 3]}...{checksum:04}...{text[-(limit // 3) :]}"
    if not text.isprintable():
        text = "".join(map(_spelled_out, text))
    return text.replace("##[", "##\\x5b")  # GitHub's runner takes this for a command, anywhere in a line


def _spelled_out(char: str) -> str:
    return char if char.isprintable() else char.encode("unicode_escape").decode()


def inert_line(line: str) -> str:
    """GitHub's runner also takes a line that starts with `::` for a command. Elsewhere, as in onnx::Conv, it stays."""
    if line.lstrip().startswith("::"):
        return line.replace("::", "\\::", 1)
    return line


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
    written = ""
    end = 0
    for match in _PIECES.finditer(text):
        quoted, word = match.groups()
        part = code(quoted, MAX_SENTENCE) if quoted else _word(word)
        would_join_spans = part.startswith("`") and written.endswith("`")
        if match.start() > end or would_join_spans:
            written += " "
        written += part
        end = match.end()
    return _OPENER.sub(r"\1\\\2", written.strip())


def _word(word: str) -> str:
    """Set a word as code unless it is plain. The punctuation around it stays outside."""
    rest = word.lstrip(_OPENING_MARKS)
    core = rest.rstrip(_CLOSING_MARKS)
    if _WORD.fullmatch(core) and not _LINKED.fullmatch(core):
        return word
    return word.removesuffix(rest) + code(core) + rest.removeprefix(core)


def cell(markdown: str) -> str:
    """Escaped Markdown for a table's cell, where a pipe ends the cell even inside a code span."""
    return markdown.replace("\\|", "\\x5c|").replace("|", "\\|")


def python_string(text: str) -> str:
    """A literal to paste into a script. It is whole, printable, and no workflow command."""
    return repr(text).replace("##[", "##\\x5b")


def html_code(text: str) -> str:
    """A name for `<summary>`, where Markdown is not read."""
    import html  # with its table of entities, which a terminal has no use for

    return f"<code>{html.escape(printable(text, MAX_NAME))}</code>"
