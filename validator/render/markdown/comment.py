"""The pull request comment: the verdict, a table of the variants of each source, then the findings, worst first."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from validator.render.escape import code, html_code, prose, python_string
from validator.render.markdown import blocks
from validator.render.markdown.blocks import Room
from validator.render.view.changes import UNCHANGED
from validator.render.view.families import LEGEND
from validator.render.view.types import Cause, Family, ModelView, Occurrence, ReportView, Standing, Undone
from validator.report import Severity, plural

# GitHub states its limit of 65,536 in characters; counting bytes is safe under either reading.
MAX_COMMENT_BYTES = 65_000
# With more rows than this, the tables in which everything passed fold away.
OPEN_ROWS = 12
# With more items than this, the warnings beside errors fold away.
OPEN_ITEMS = 4
# Under one rule, the findings of so many models are spelt out.
NAMED_SIGHTINGS = 3
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:[kMGTd]?B)\b)")


def comment(view: ReportView, max_bytes: int | None = MAX_COMMENT_BYTES) -> str:
    return blocks.fit(view, partial(overview, view), blocks.WITHOUT_STEPS, max_bytes)


def overview(view: ReportView, room: Room) -> Iterator[str]:
    """The blocks of the comment, with which the full report starts too."""
    yield blocks.verdict(view)
    yield from _families(view.families, room)
    yield from _to_do(view, room)
    advised = [model for model in view.models if model.advice]
    for model in advised[: room.items]:
        yield from _advice(model, room)
    yield from _changes(view.models, room)
    yield _legend(view.families)


def _families(families: Sequence[Family], room: Room) -> Iterator[str]:
    shown = list(_first_rows(families, room.models))
    is_long = len(shown) > 1 and _row_count(shown) > OPEN_ROWS
    folded: list[Family] = []
    for family in shown:
        if is_long and family.standing >= Standing.WARNED:
            folded.append(family)
        else:
            yield from _family(family)
    if folded:
        inside = chain.from_iterable(map(_family, folded))
        yield from blocks.folded(f"✅ {plural(_row_count(folded), 'model')} without an error", inside)
    if left_out := _row_count(families) - _row_count(shown):
        yield f"And {plural(left_out, 'more model')}."


def _row_count(families: Sequence[Family]) -> int:
    return sum(len(family.models) for family in families)


def _first_rows(families: Sequence[Family], limit: int) -> Iterator[Family]:
    for family in families:
        if limit <= 0:
            return
        yield family._replace(models=family.models[:limit], table=family.table._replace(rows=family.table.rows[:limit]))
        limit -= len(family.models)


def _family(family: Family) -> Iterator[str]:
    if family.source is None:
        yield f"**{family.caption}**"
    else:
        yield " · ".join(filter(None, (f"**Source** {code(family.source)}", family.caption)))
    rows = []
    for model, row in zip(family.models, family.table.rows, strict=True):
        name, *figures, verdict = map(blocks.text_of, row)
        unbroken = [_keep_units(figure) for figure in figures]
        rows.append([name, *unbroken, f"{blocks.STANDING_MARKS[model.standing]}&nbsp;{verdict}"])
    yield blocks.grid(family.table.header, rows)
    yield " ".join(_origins(family))


def _origins(family: Family) -> Iterator[str]:
    """Say each sentence once, and name its models unless it holds for the whole table."""
    paths_by_sentence: dict[str, list[str]] = {}
    for model in family.models:
        for sentence in model.origin:
            paths_by_sentence.setdefault(sentence, []).append(model.path)
    for sentence, paths in paths_by_sentence.items():
        if len(paths) == len(family.models):
            yield prose(sentence)
        else:
            yield f"{blocks.names(paths)}: {prose(sentence)}"


def _keep_units(figure: str) -> str:
    """Keep a number on one line with its unit. Inside a code span the entity would show."""
    if "`" in figure:
        return figure
    return _SPACE_BEFORE_UNIT.sub("&nbsp;", figure)


def _to_do(view: ReportView, room: Room) -> Iterator[str]:
    """Errors, warnings, then the work that was left undone."""
    name_models = len(view.models) > 1
    errors = [_cause(cause, name_models=name_models) for cause in view.causes if cause.severity is Severity.ERROR]
    rest = [_cause(cause, name_models=name_models) for cause in view.causes if cause.severity is Severity.WARNING]
    rest += [_undone(undone, name_models=name_models) for undone in view.undone]
    if errors and rest and len(errors) + len(rest) > OPEN_ITEMS:
        yield blocks.bullets(errors, room.items)
        yield from blocks.folded(f"⚠️ {plural(len(rest), 'more thing')} to look at", [blocks.bullets(rest, room.items)])
    else:
        yield blocks.bullets(errors + rest, room.items)


def _cause(cause: Cause, *, name_models: bool) -> str:
    """Each finding stands under the models that it is true of."""
    lines = [blocks.rule_title(cause)]
    for sighting in cause.sightings[:NAMED_SIGHTINGS]:
        if name_models and sighting.models and len(cause.sightings) == 1:
            lines[0] += f" in {blocks.names(sighting.models)}"
        elif name_models and sighting.models:
            lines.append(f"In {blocks.names(sighting.models)}:")
        lines += map(_occurrence, sighting.shown)
    if others := [path for sighting in cause.sightings[NAMED_SIGHTINGS:] for path in sighting.models]:
        lines.append(f"Also in {blocks.names(others)}, as the full report shows.")
    if cause.fix:
        lines.append(f"**Fix:** {prose(cause.fix)}")
    return "\\\n  ".join(filter(None, lines))


def _occurrence(occurrence: Occurrence) -> str:
    if occurrence.needs_no_label:
        return prose(occurrence.message)
    return f"{code(occurrence.place)}{occurrence.rest}: {prose(occurrence.message)}"


def _undone(undone: Undone, *, name_models: bool) -> str:
    work = blocks.names(undone.steps)
    if name_models:
        work += f" of {blocks.names(undone.models)}"
    return f"⚠️ **Not fully checked:** {work}: {prose(undone.reason)}"


def _advice(model: ModelView, room: Room) -> Iterator[str]:
    assert model.advice is not None
    nodes = [f"    {python_string(node)}," for node in model.advice.nodes]
    inside = [
        "Each row is what leaving that node, and all above it, in float would reach.",
        blocks.table(model.advice.table, room.items),
        blocks.fenced("python", ["nodes_to_exclude = [", *nodes, "]"]),
    ]
    yield from blocks.folded(f"💡 Layers to leave in float in {html_code(model.path)}", inside)


def _changes(models: Sequence[ModelView], room: Room) -> Iterator[str]:
    """The tables have the changes in brief, so all of them are folded away."""
    moved = [model for model in models if model.changes not in ((), (UNCHANGED,))]
    if not moved:
        return
    if len(models) == 1:
        items = [prose(phrase) for phrase in moved[0].changes]
    else:
        items = [f"{code(model.path)}: {prose('; '.join(model.changes))}" for model in moved]
    yield from blocks.folded("Against the baseline", [blocks.bullets(items, room.items)])


def _legend(families: Sequence[Family]) -> str:
    columns = {column for family in families for column in family.table.header}
    meanings = [meaning for column, meaning in LEGEND.items() if column in columns]
    return f"<sub>{' '.join(meanings)}</sub>" if meanings else ""
