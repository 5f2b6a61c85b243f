"""The report for a terminal. The verdict comes last, where the eye is when the command ends."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from validator.render import figures
from validator.render.escape import MAX_NAME, inert_line, printable
from validator.report import Finding, ModelReport, Report, Severity, StepResult, by_rule

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "1;31", "32", "33", "36"
_STATUS_STYLES = {"ok": GREEN, "fail": RED, "skipped": DIM}
_SEVERITY_STYLES = {Severity.ERROR: RED, Severity.WARNING: YELLOW, Severity.NOTE: CYAN}
_VERDICTS = {"success": ("PASSED", GREEN), "partial": ("PARTIAL", YELLOW), "failed": ("FAILED", RED)}
NAMED_SUBJECTS = 4
NARROWEST = 50


@dataclass(frozen=True)
class _Screen:
    colour: bool
    width: int | None

    def paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.colour else text

    def wrap(self, text: str, indent: int, lead: str = "") -> Iterator[str]:
        """Untrusted text from column `indent` on. `lead` takes the place of the first line's margin."""
        text = printable(text)
        lines = [text]
        if self.width:
            room = max(self.width, NARROWEST) - indent
            lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False) or lines
        for index, line in enumerate(lines):
            yield f"{lead if lead and not index else ' ' * indent}{line}".rstrip()


def terminal(report: Report, colour: bool = False, width: int | None = None) -> str:
    screen = _Screen(colour, width)
    lines = [line for model in sorted(report.models, key=lambda m: not m.ok) for line in (*_model(model, screen), "")]
    word, style = _VERDICTS[report.status]
    tally = figures.tally([finding for model in report.models for finding in model.findings])
    lines.append(f"{screen.paint(word, style)}: {report.summary}{f' ({tally})' if tally else ''}")
    return "".join(f"{inert_line(line)}\n" for line in lines)


def _model(model: ModelReport, screen: _Screen) -> Iterator[str]:
    source = f" against {printable(model.source)}" if model.source else ""
    yield screen.paint(inert_line(printable(model.quantized)), BOLD) + source
    for step in model.steps:
        yield from _step(step, screen)
    for step in model.steps:
        if bars := figures.chart(step.facts):
            yield from ("", f"  {figures.CHART_TITLE}", *(f"  {bar}" for bar in bars))
    if model.baseline:
        yield from ("", "  Against the baseline")
        for phrase in figures.changes(model, model.baseline):
            yield from screen.wrap(phrase, 4)
    for severity in reversed(Severity):
        if groups := by_rule(model.findings, severity):
            yield ""
        for group in groups:
            yield from _rule(group, screen)


def _step(step: StepResult, screen: _Screen) -> Iterator[str]:
    style = YELLOW if step.incomplete and step.ok is not False else _STATUS_STYLES[step.status]
    lead = f"  {screen.paint(f'{figures.STATUS[step.status]:<8}', style)}{printable(step.step, MAX_NAME):<11} "
    yield from screen.wrap("; ".join(figures.step_figures(step)), 22, lead)


def _rule(group: list[Finding], screen: _Screen) -> Iterator[str]:
    shown = figures.fold(group)
    for index, (finding, others) in enumerate(shown):
        label = screen.paint(f"{finding.severity}[{printable(finding.rule)}]", _SEVERITY_STYLES[finding.severity])
        more = f" and {len(others):,} more" if others else ""
        known = " (an error that the baseline has too)" if finding.waived else ""
        head = f"  {label} {printable(finding.subject, MAX_NAME)}{more}{known}"
        if finding.severity is Severity.NOTE and not screen.width:
            yield f"{head}: {printable(finding.message)}"
            continue
        yield head
        yield from screen.wrap(finding.message, 4)
        if finding.severity is Severity.NOTE:
            continue
        if others:
            names = ", ".join(printable(name, MAX_NAME) for name in others[:NAMED_SUBJECTS])
            yield from screen.wrap(names + (", ..." if len(others) > NAMED_SUBJECTS else ""), 10, "    also: ")
        if index + 1 == len(shown) or shown[index + 1][0].hint != finding.hint:
            yield from screen.wrap(finding.hint, 9, f"    {screen.paint('fix:', BOLD)} ")
