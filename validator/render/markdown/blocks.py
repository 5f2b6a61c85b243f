"""The blocks that both Markdown reports are made of, and how a report is shortened to fit a limit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from validator.render.escape import cell, code, prose
from validator.render.view.types import Cause, Name, ReportView, Standing, Table
from validator.report import Severity, first_few

STANDING_MARKS = {
    Standing.FAILED: "❌",
    Standing.INCOMPLETE: "⚠️",
    Standing.WARNED: "⚠️",
    Standing.PASSED: "✅",
    Standing.NOT_APPLICABLE: "⚪",
}
_SEVERITY_MARKS = {Severity.ERROR: "❌", Severity.WARNING: "⚠️", Severity.NOTE: "💬"}
_VERDICTS = {"success": "✅ quantvet PASS", "partial": "⚠️ quantvet PARTIAL", "failed": "❌ quantvet FAIL"}
_SHORTENED = "_Some detail was left out to fit GitHub's size limit. The JSON and HTML reports have all of it._"
_UNLIMITED = 1_000_000


class Room(NamedTuple):
    """How much to say, at most."""

    models: int = _UNLIMITED
    """Rows, over all the tables of variants."""
    items: int = 50
    """In a list of findings or of changes."""
    sections: int = 0
    """Models whose steps are shown."""
    passing_sections: bool = False
    table_rows: int = 0
    """In each table of detail under a step."""


WITH_ALL_STEPS = (
    Room(sections=_UNLIMITED, passing_sections=True, table_rows=30),
    Room(sections=_UNLIMITED, passing_sections=True, table_rows=8),
    Room(sections=_UNLIMITED, table_rows=8),
    *(Room(sections=count) for count in (_UNLIMITED, 100, 30, 10, 3, 1)),
)
WITHOUT_STEPS = (
    Room(),
    *(Room(models=count) for count in (1000, 200, 50)),
    *(Room(models=count, items=count) for count in (20, 5, 1)),
)


def fit(view: ReportView, blocks: Callable[[Room], Iterable[str]], rooms: Sequence[Room], max_bytes: int | None) -> str:
    """Write the report in the first of `rooms` that stays within `max_bytes` of UTF-8. The verdict always stays."""
    ending: list[str] = []
    for room in rooms:
        text = _join(blocks(room), ending, max_bytes)
        if text is not None:
            return text
        ending = [_SHORTENED]
    return f"{verdict(view)}\n\n{_SHORTENED}\n"


def _join(blocks: Iterable[str], ending: list[str], max_bytes: int | None) -> str | None:
    """Give up as soon as the text is too long, so that a huge report is not written whole for each room."""
    kept = []
    used = sum(len(block.encode()) + 2 for block in ending)
    for block in filter(None, blocks):
        used += len(block.encode()) + 2
        if max_bytes is not None and used > max_bytes:
            return None
        kept.append(block)
    return "\n\n".join([*kept, *ending]) + "\n"


def verdict(view: ReportView) -> str:
    return f"## {_VERDICTS[view.status]}: {view.headline}"


def folded(summary: str, blocks: Iterable[str]) -> Iterator[str]:
    """`summary` is HTML, since Markdown is not read there."""
    yield f"<details><summary>{summary}</summary>"
    yield from blocks
    yield "</details>"


def names(items: Sequence[str]) -> str:
    return first_few([code(item) for item in items])


def bullets(items: Sequence[str], limit: int) -> str:
    shown = list(items[:limit])
    if len(items) > limit:
        shown.append(f"and {len(items) - limit:,} more")
    return "\n".join(f"- {item}" for item in shown)


def rule_title(cause: Cause) -> str:
    title = f"{_SEVERITY_MARKS[cause.severity]} **{code(cause.rule)}**"
    if cause.waived:
        title += " (an error that the baseline has too)"
    return title


def text_of(value: str) -> str:
    return code(value) if value and isinstance(value, Name) else prose(value)


def grid(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table whose cells are Markdown already."""
    lines = [header, ["-"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def table(content: Table, limit: int) -> str:
    rows = [[text_of(value) for value in row] for row in content.rows[:limit]]
    if len(content.rows) > limit:
        rows.append([f"and {len(content.rows) - limit:,} more"])
    return grid(content.header, rows)


def fenced(language: str, lines: Iterable[str]) -> str:
    """A code block of printable lines, none of which starts with untrusted text."""
    return "\n".join((f"```{language}", *lines, "```"))
