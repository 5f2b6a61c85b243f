"""The full report, which is also the job summary: the comment, then a section for each step of each model."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain

from validator.render import bars
from validator.render.escape import code, html_code, prose
from validator.render.markdown import blocks
from validator.render.markdown.blocks import Room
from validator.render.markdown.comment import overview
from validator.render.view.types import Cause, ModelView, ReportView, Standing, StepView
from validator.report import StepName

# With more models than this, their sections fold away together.
OPEN_SECTIONS = 8


def markdown(view: ReportView, max_bytes: int | None = None) -> str:
    """Detail gives way, the least useful first, until the text fits `max_bytes`."""
    return blocks.fit(view, partial(_report, view), (*blocks.WITH_ALL_STEPS, *blocks.WITHOUT_STEPS), max_bytes)


def _report(view: ReportView, room: Room) -> Iterator[str]:
    yield from overview(view, room)
    models = [model for family in view.families for model in family.models]
    detailed = [model for model in models if room.passing_sections or model.standing is Standing.FAILED]
    detailed = detailed[: room.sections]
    if len(models) == len(detailed) == 1:
        yield from _steps(models[0], room)
        return
    sections = chain.from_iterable(_folded_steps(model, room) for model in detailed)
    if len(detailed) > OPEN_SECTIONS:
        yield from blocks.folded("Step by step", sections)
    else:
        yield from sections


def _folded_steps(model: ModelView, room: Room) -> Iterator[str]:
    return blocks.folded(f"{blocks.STANDING_MARKS[model.standing]} {html_code(model.path)}", _steps(model, room))


def _steps(model: ModelView, room: Room) -> Iterator[str]:
    for step in model.steps:
        yield f"#### {step.title} ({prose(step.label)}) — {blocks.STANDING_MARKS[step.standing]} {step.status}"
        yield " · ".join(filter(None, map(prose, (*step.figures, step.tally))))
        if step.id == StepName.WEIGHTS and model.worst_layers:
            yield blocks.fenced("text", [bars.TITLE, *bars.bar_chart(model.worst_layers)])
        if room.table_rows and any((step.causes, step.tables)):
            yield from blocks.folded("Details", _detail(step, room.table_rows))


def _detail(step: StepView, limit: int) -> Iterator[str]:
    findings = [item for cause in step.causes for item in _findings(cause, limit)]
    yield blocks.bullets(findings, 2 * limit)
    for table in step.tables:
        yield blocks.table(table, limit)


def _findings(cause: Cause, limit: int) -> Iterator[str]:
    for occurrence in cause.every[:limit]:
        item = f"{blocks.rule_title(cause)} at {code(occurrence.place)}: {prose(occurrence.message)}"
        if occurrence.others:
            item += f" (also at {blocks.names(occurrence.others)})"
        yield item
    if rest := sum(1 + len(occurrence.others) for occurrence in cause.every[limit:]):
        yield f"and {rest:,} more of {code(cause.rule)}"
