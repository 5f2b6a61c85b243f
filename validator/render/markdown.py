"""The report for a pull request: the verdict, what to do, then a section for each step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from validator.render import figures
from validator.render.details import Name, Table, tables
from validator.render.escape import cell, code, html_code, prose
from validator.report import Finding, ModelReport, Report, Severity, StepResult, by_rule, plural, total
from validator.report.untyped import facts_of, number

_VERDICT_MARKS = {"success": "✅", "partial": "⚠️", "failed": "❌"}
_SEVERITY_MARKS = {Severity.ERROR: "❌", Severity.WARNING: "⚠️", Severity.NOTE: "💬"}
OPEN_ROWS = 10
OPEN_ITEMS = 4
NAMED = 3
SHORTENED = "_Some detail was left out to fit GitHub's size limit. The JSON report has all of it._"
ALL = 1_000_000


class _Room(NamedTuple):
    """How much to say, at most."""

    table_rows: int = 0
    passing_sections: bool = False
    sections: int = ALL
    models: int = ALL
    items: int = 50


_WHOLE = _Room(table_rows=30, passing_sections=True)
_EVER_LESS = (
    _Room(table_rows=8, passing_sections=True),
    _Room(table_rows=8),
    _Room(),
    *(_Room(sections=count) for count in (100, 30, 10, 3)),
    *(_Room(sections=1, models=count) for count in (1000, 200, 50)),
    *(_Room(sections=0, models=count, items=count) for count in (20, 5, 1)),
)


def markdown(report: Report, max_bytes: int | None = None) -> str:
    """Detail gives way, the least useful first, until the text fits `max_bytes` of UTF-8. The verdict never does."""
    if (whole := _fit(_blocks(report, _WHOLE), max_bytes)) is not None:
        return whole
    for room in _EVER_LESS:
        if (text := _fit(_blocks(report, room), max_bytes, SHORTENED)) is not None:
            return text
    return f"{_verdict(report)}\n\n{SHORTENED}\n"


def _fit(blocks: Iterable[str], max_bytes: int | None, *ending: str) -> str | None:
    kept, used = [], sum(len(block.encode()) + 2 for block in ending)
    for block in filter(None, blocks):
        used += len(block.encode()) + 2
        if max_bytes is not None and used > max_bytes:
            return None
        kept.append(block)
    return "\n\n".join((*kept, *ending)) + "\n"


def _verdict(report: Report) -> str:
    word = {"success": "PASS", "partial": "PARTIAL", "failed": "FAIL"}[report.status]
    return f"## {_VERDICT_MARKS[report.status]} quantvet {word}: {report.summary}"


def _blocks(report: Report, room: _Room) -> Iterator[str]:
    yield _verdict(report)
    models = [model for model in sorted(report.models, key=_urgency) if not model.is_placeholder]
    alone = len(models) == 1
    if alone:
        glance = " · ".join(filter(None, map(prose, _glance(models[0]))))
        yield "\\\n".join(filter(None, (_pair(models[0]), glance)))
    yield from _to_do(report, room, name_models=not alone)
    yield from _baseline(models, room)
    if alone:
        if room.sections:
            yield from _sections(models[0], room)
        return
    yield from _overview(models, room)
    detailed = [model for model in models if room.passing_sections or not model.ok][: room.sections]
    each = (
        block
        for model in detailed
        for block in _folded(f"{_mark(model)} {html_code(model.quantized)}", _sections(model, room))
    )
    yield from _folded("Step by step", each) if len(detailed) > OPEN_ITEMS else each


def _urgency(model: ModelReport) -> int:
    if not model.ok:
        return 0
    return 1 if model.incomplete or any(found.severity is Severity.WARNING for found in model.findings) else 2


def _mark(model: ModelReport) -> str:
    return ("❌", "⚠️", "✅")[_urgency(model)]


def _pair(model: ModelReport) -> str:
    return code(model.quantized) + (f" against {code(model.source)}" if model.source else ", with no source")


def _verified(model: ModelReport) -> str:
    """Beside a failure, "100%" would read as reassurance."""
    share = number(facts_of(model, "weights"), "verified_fraction")
    return figures.percent(share) if share is not None and model.ok else ""


def _glance(model: ModelReport) -> tuple[str, ...]:
    verified = _verified(model)
    weights = f"{verified} of weights verified" if verified else ""
    return figures.scheme(model), figures.sizes(facts_of(model, "weights")), weights


def _folded(summary: str, blocks: Iterable[str]) -> Iterator[str]:
    yield f"<details><summary>{summary}</summary>"
    yield from blocks
    yield "</details>"


def _names(names: Sequence[str]) -> str:
    rest = len(names) - NAMED
    return ", ".join(map(code, names[:NAMED])) + (f" and {rest:,} more" if rest > 0 else "")


def _bullets(items: Sequence[str], limit: int) -> str:
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return "\n".join(f"- {item}" for item in (*items[:limit], *rest))


def _to_do(report: Report, room: _Room, name_models: bool) -> Iterator[str]:
    """Errors, warnings, then the work that was left undone. Beside errors, a long list of the rest folds away."""
    errors = list(_items(report, Severity.ERROR, name_models))
    rest = [*_items(report, Severity.WARNING, name_models), *_undone(report, name_models)]
    if errors and rest and len(errors) + len(rest) > OPEN_ITEMS:
        yield _bullets(errors, room.items)
        yield from _folded(f"⚠️ {plural(len(rest), 'more thing')} to look at", [_bullets(rest, room.items)])
    else:
        yield _bullets(errors + rest, room.items)


def _items(report: Report, severity: Severity, name_models: bool) -> Iterator[str]:
    """What is wrong, where, and the fix. Across several models, each rule gets one item."""
    home = {id(finding): model for model in report.models for finding in model.findings}
    for group in by_rule((finding for model in report.models for finding in model.findings), severity):
        if name_models:
            paths = [home[id(finding)].quantized for finding in group if not home[id(finding)].is_placeholder]
            shown = [(group[0], total(group) - 1)]
            where = f" in {_names(list(dict.fromkeys(paths)))}" if paths else ""
        else:
            shown, where = [(finding, len(others)) for finding, others in figures.fold(group)], ""
        for index, (finding, others) in enumerate(shown):
            place = _place(finding, others)
            if where:
                lead = "" if finding.subject == paths[0] else f"{place}: "
                lines = [_title(finding) + where, lead + prose(finding.message)]
            else:
                lines = [f"{_title(finding)} at {place}", prose(finding.message)]
            if finding.hint and (index + 1 == len(shown) or shown[index + 1][0].hint != finding.hint):
                lines.append(f"**Fix:** {prose(finding.hint)}")
            yield "\\\n  ".join(filter(None, lines))


def _title(finding: Finding) -> str:
    known = " (an error that the baseline has too)" if finding.waived else ""
    return f"{_SEVERITY_MARKS[finding.severity]} **{code(finding.rule)}**{known}"


def _place(finding: Finding, others: int) -> str:
    return code(finding.subject) + (f" and {others:,} more" if others else "")


def _undone(report: Report, name_models: bool) -> Iterator[str]:
    """For models that passed; one that failed is to be checked again anyway."""
    by_reason: dict[str, list[tuple[str, str]]] = {}
    for model in report.models:
        for step in model.steps:
            if step.incomplete and model.ok:
                by_reason.setdefault(step.reason or "no reason was given", []).append((step.step, model.quantized))
    for reason, places in by_reason.items():
        steps, paths = (list(dict.fromkeys(column)) for column in zip(*places, strict=True))
        where = f" of {_names(paths)}" if name_models else ""
        yield f"⚠️ **Not fully checked:** {_names(steps)}{where}: {prose(reason)}"


def _baseline(models: Sequence[ModelReport], room: _Room) -> Iterator[str]:
    compared = [(model, figures.changes(model, model.baseline)) for model in models if model.baseline]
    if not compared:
        return
    if len(models) == 1:
        items = [prose(phrase) for phrase in compared[0][1]]
    else:
        moved = [(model, phrases) for model, phrases in compared if phrases != [figures.UNCHANGED]]
        items = [f"{code(model.quantized)}: {prose('; '.join(phrases))}" for model, phrases in moved]
        if same := len(compared) - len(moved):
            items.append(f"{figures.UNCHANGED} in {plural(same, 'model')}")
    yield "**Against the baseline**"
    yield _bullets(items, room.items)


def _overview(models: Sequence[ModelReport], room: _Room) -> Iterator[str]:
    """A row for each model. In a long list, those that passed fold away."""
    listed = models[: room.models]
    fold = len(listed) > OPEN_ROWS
    calm = [model for model in listed if fold and model.ok and not model.incomplete]
    yield _model_table([model for model in listed if not (fold and model.ok) or model.incomplete])
    if calm:
        yield from _folded(f"✅ {plural(len(calm), 'model')} passed", [_model_table(calm)])
    if rest := len(models) - len(listed):
        yield f"And {plural(rest, 'more model')}."


def _model_table(models: Sequence[ModelReport]) -> str:
    rows = []
    for model in models:
        failed = ", ".join(step.step for step in model.steps if step.ok is False)
        passed = ", ".join(filter(None, ("partial" if model.incomplete else "ok", figures.tally(list(model.findings)))))
        size = number(facts_of(model, "weights"), "quantized_bytes")
        rows.append(
            (
                f"{_mark(model)}&nbsp;{code(model.quantized)}",
                prose(f"FAIL in {failed}" if failed else passed),
                prose(figures.scheme(model)),
                figures.size(size).replace(" ", "&nbsp;") if size else "",
                _verified(model),
            )
        )
    header = ("Model", "Result", "Scheme", "Size", "Verified")
    filled = [any(column) for column in zip(*rows, strict=True)]
    return _grid(list(compress(header, filled)), [list(compress(row, filled)) for row in rows])


def _grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (header, ["-"] * len(header), *rows) if rows else ()
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def _sections(model: ModelReport, room: _Room) -> Iterator[str]:
    for step in model.steps:
        title = figures.TITLES.get(step.step) or code(step.step)
        mark = "❌ " if step.ok is False else "⚠️ " if step.incomplete else "✅ " if step.ok else ""
        status = figures.STATUS[step.status] + (", in part" if step.ok and step.incomplete else "")
        yield f"#### {title} — {mark}{status}"
        said = [*map(prose, figures.step_figures(step)), figures.tally(step.findings)]
        yield " · ".join(filter(None, said))
        if bars := figures.chart(step.facts):
            yield "\n".join(("```text", figures.CHART_TITLE, *bars, "```"))
        if room.table_rows and (detail := list(_detail(step, room.table_rows))):
            notes = total(finding for finding in step.findings if finding.severity is Severity.NOTE)
            yield from _folded(f"Details, {plural(notes, 'note')}" if notes else "Details", detail)


def _detail(step: StepResult, limit: int) -> Iterator[str]:
    items = []
    for severity in Severity:
        for group in by_rule(step.findings, severity):
            for finding in group[:limit]:
                also = f" (also at {_names(finding.also)})" if finding.also else ""
                items.append(f"{_title(finding)} at {code(finding.subject)}: {prose(finding.message)}{also}")
            if rest := total(group[limit:]):
                items.append(f"and {rest:,} more of {code(group[0].rule)}")
    if items:
        yield _bullets(items, limit * 2)
    yield from (_table(table, limit) for table in tables(step))


def _table(table: Table, limit: int) -> str:
    rows = [[code(value) if isinstance(value, Name) else prose(value) for value in row] for row in table.rows[:limit]]
    if rest := len(table.rows[limit:]):
        rows.append([f"and {rest:,} more", *[""] * (len(table.header) - 1)])
    return _grid(table.header, rows)
