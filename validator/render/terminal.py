"""The report for a terminal. The verdict comes last, where the eye is when the command ends."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain
from typing import NamedTuple

from validator.render import bars
from validator.render.escape import MAX_NAME, inert_line, printable
from validator.render.view.types import Cause, Family, ModelView, Occurrence, ReportView, Standing, StepView, Table
from validator.report import Severity

NAMED_PLACES = 4
NARROWEST_SCREEN = 50
STATUS_WIDTH = 8
STEP_WIDTH = 11


class Style(StrEnum):
    """SGR parameters."""

    BOLD = "1"
    DIM = "2"
    RED = "1;31"
    GREEN = "32"
    YELLOW = "33"
    CYAN = "36"


_STANDING_STYLES = {
    Standing.FAILED: Style.RED,
    Standing.INCOMPLETE: Style.YELLOW,
    Standing.WARNED: Style.YELLOW,
    Standing.PASSED: Style.GREEN,
    Standing.NOT_APPLICABLE: Style.DIM,
}
_SEVERITY_STYLES = {Severity.ERROR: Style.RED, Severity.WARNING: Style.YELLOW, Severity.NOTE: Style.CYAN}
_VERDICTS = {"success": ("PASSED", Style.GREEN), "partial": ("PARTIAL", Style.YELLOW), "failed": ("FAILED", Style.RED)}


class Screen(NamedTuple):
    colour: bool = False
    width: int | None = None
    """None for a file or a pipe, where lines are not wrapped."""

    def paint(self, text: str, style: Style) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.colour else text

    def wrap(self, text: str, indent: int, lead: str | None = None) -> Iterator[str]:
        """Lay out untrusted text from column `indent` on. `lead` takes the place of the first line's margin."""
        margin = " " * indent
        first, *rest = self._lines(printable(text), indent)
        yield f"{lead or margin}{first}".rstrip()
        yield from (margin + line for line in rest)

    def _lines(self, text: str, indent: int) -> list[str]:
        if not self.width:
            return [text]
        room = max(self.width, NARROWEST_SCREEN) - indent
        return textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False) or [text]


def terminal(view: ReportView, screen: Screen) -> str:
    lines: list[str] = []
    for model in sorted(view.models, key=lambda model: model.standing is Standing.FAILED):
        lines += [*_model(model, screen), ""]
    for family in reversed(view.families):
        if family.source and len(family.models) > 1:
            lines += [*_variants(family, screen), ""]
    word, style = _VERDICTS[view.status]
    verdict = f"{screen.paint(word, style)}: {view.headline}"
    lines.append(f"{verdict} ({view.tally})" if view.tally else verdict)
    return "".join(f"{inert_line(line)}\n" for line in lines)


def _model(model: ModelView, screen: Screen) -> Iterator[str]:
    heading = screen.paint(inert_line(printable(model.path)), Style.BOLD)
    yield f"{heading} against {printable(model.source)}" if model.source else heading
    for sentence in model.origin:
        yield from screen.wrap(sentence, 2)
    for step in model.steps:
        yield from _step(step, screen)
    if model.worst_layers:
        yield ""
        yield from (f"  {line}" for line in (bars.TITLE, *bars.bar_chart(model.worst_layers)))
    if model.advice:
        yield ""
        yield from _table(model.advice.table, screen)
    if model.changes:
        yield from ("", "  Against the baseline")
        for phrase in model.changes:
            yield from screen.wrap(phrase, 4)
    yield from _causes(model.causes, screen)


def _step(step: StepView, screen: Screen) -> Iterator[str]:
    status = screen.paint(step.status.ljust(STATUS_WIDTH), _STANDING_STYLES[step.standing])
    lead = f"  {status}{printable(step.id, MAX_NAME):<{STEP_WIDTH}} "
    yield from screen.wrap("; ".join(step.figures), STATUS_WIDTH + STEP_WIDTH + 3, lead)


def _causes(causes: tuple[Cause, ...], screen: Screen) -> Iterator[str]:
    """Errors come last, next to the verdict."""
    for severity in reversed(Severity):
        alike = [cause for cause in causes if cause.severity is severity]
        if alike:
            yield ""
        for cause in alike:
            for occurrence in chain.from_iterable(sighting.shown for sighting in cause.sightings):
                yield from _occurrence(cause, occurrence, screen)
            if severity is not Severity.NOTE:
                yield from screen.wrap(cause.fix, 9, f"    {screen.paint('fix:', Style.BOLD)} ")


def _occurrence(cause: Cause, occurrence: Occurrence, screen: Screen) -> Iterator[str]:
    label = screen.paint(f"{cause.severity}[{printable(cause.rule)}]", _SEVERITY_STYLES[cause.severity])
    place = printable(occurrence.place, MAX_NAME)
    if occurrence.subject != occurrence.place:  # the settings name a finding by its subject
        place += f" ({printable(occurrence.subject, MAX_NAME)})"
    heading = f"  {label} {place}{occurrence.rest}".rstrip()
    if cause.waived:
        heading += " (an error that the baseline has too)"
    is_note = cause.severity is Severity.NOTE
    if is_note and not screen.width:
        yield f"{heading}: {printable(occurrence.message)}"
        return
    yield heading
    yield from screen.wrap(occurrence.message, 4)
    if occurrence.others and not is_note:
        named = [printable(other, MAX_NAME) for other in occurrence.others[:NAMED_PLACES]]
        if len(occurrence.others) > NAMED_PLACES:
            named.append(f"and {len(occurrence.others) - NAMED_PLACES:,} more")
        yield from screen.wrap(", ".join(named), 10, "    also: ")


def _variants(family: Family, screen: Screen) -> Iterator[str]:
    yield screen.paint(f"Variants of {printable(family.source or '')}", Style.BOLD)
    yield from _table(family.table, screen, dispensable="Scheme")


def _table(table: Table, screen: Screen, dispensable: str | None = None) -> Iterator[str]:
    """Align the columns. The `dispensable` one gives way if the screen is too narrow."""
    columns = [[printable(cell, MAX_NAME) for cell in column] for column in zip(table.header, *table.rows, strict=True)]
    needed = sum(2 + max(map(len, column)) for column in columns)
    if screen.width and needed > screen.width:
        columns = [column for column in columns if column[0] != dispensable]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        yield "".join(f"  {cell:<{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()
