"""Size against quality: a point for each variant of one source. Coordinates are those of the SVG's view box."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from validator.render import units
from validator.render.html.labels import distinct_parts
from validator.render.view.types import Family, ModelView, Standing

MAX_POINTS = 24
MAX_LABEL = 22
MOST_TICKS = 5
# The room that a label takes at the style sheet's font size, and its distance from its point.
CHARACTER_WIDTH = 6.6
LINE_HEIGHT = 16
LABEL_GAP = 11
# A label on another line stands further off, so that its leader clears the points above and below its own.
MOVED_LABEL_GAP = 26


class Frame(NamedTuple):
    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int


FRAME = Frame(width=420, height=250, left=46, right=396, top=12, bottom=222)


class Tick(NamedTuple):
    position: float
    label: str


class Label(NamedTuple):
    text: str
    x: float
    y: float
    anchor: str
    """SVG's `text-anchor`: `start` to the right of the point, `end` to its left."""

    def overlaps(self, other: Label) -> bool:
        apart = self.left > other.left + other.width or other.left > self.left + self.width
        return abs(self.y - other.y) < LINE_HEIGHT and not apart

    @property
    def width(self) -> float:
        return len(self.text) * CHARACTER_WIDTH

    @property
    def left(self) -> float:
        return self.x if self.anchor == "start" else self.x - self.width


class Point(NamedTuple):
    x: float
    y: float
    label: Label
    description: str
    standing: Standing


class Plot(NamedTuple):
    title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    points: list[Point]


class _Variant(NamedTuple):
    model: ModelView
    size: int
    sqnr_db: float


class _Axis(NamedTuple):
    """Round values that span the data, and the coordinates of the first and the last."""

    values: list[float]
    start: float
    end: float

    @classmethod
    def spanning(cls, low: float, high: float, start: float, end: float) -> _Axis:
        least_step = max(high - low, abs(high) / 10, 1) / (MOST_TICKS - 1)
        magnitude = 10 ** math.floor(math.log10(least_step))
        step = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude >= least_step)
        first = math.floor(low / step)
        last = math.floor(high / step) + 1
        return cls([index * step for index in range(first, last + 1)], start, end)

    def position(self, value: float) -> float:
        share = (value - self.values[0]) / (self.values[-1] - self.values[0])
        return round(self.start + share * (self.end - self.start), 1)


def plots_of(family: Family) -> Iterator[Plot]:
    """Plot the SQNR of the outputs, if the models were run, and that of the weights."""
    by_title = {
        "Output SQNR against size": [model.measures.output_sqnr_db for model in family.models],
        "Weight SQNR against size": [model.measures.weight_sqnr_db for model in family.models],
    }
    for title, figures in by_title.items():
        variants = []
        for model, sqnr_db in zip(family.models, figures, strict=True):
            if model.measures.size_bytes and sqnr_db is not None and math.isfinite(sqnr_db):
                variants.append(_Variant(model, model.measures.size_bytes, sqnr_db))
        if variants:
            yield _plot(title, variants[:MAX_POINTS])


def _plot(title: str, variants: Sequence[_Variant]) -> Plot:
    sizes = [0, *(variant.size for variant in variants)]
    qualities = [variant.sqnr_db for variant in variants]
    across = _Axis.spanning(min(sizes), max(sizes), FRAME.left, FRAME.right)
    upward = _Axis.spanning(min(0, *qualities), max(qualities), FRAME.bottom, FRAME.top)
    names = distinct_parts([variant.model.path for variant in variants])
    places = [(across.position(variant.size), upward.position(variant.sqnr_db)) for variant in variants]
    taken = [Label("•", x - CHARACTER_WIDTH / 2, y, "start") for x, y in places]
    points = []
    for variant, name, (x, y) in zip(variants, names, places, strict=True):
        label = _free_label(name[-MAX_LABEL:], x, y, taken)
        taken.append(label)
        description = f"{variant.model.path}: {units.size(variant.size)}, {units.decibels(variant.sqnr_db)}"
        points.append(Point(x, y, label, description, variant.model.standing))
    x_ticks = [Tick(across.position(value), units.size(value)) for value in across.values]
    y_ticks = [Tick(upward.position(value), f"{value:g} dB") for value in upward.values]
    return Plot(title, x_ticks, y_ticks, points)


def _free_label(text: str, x: float, y: float, taken: Sequence[Label]) -> Label:
    """Find the place nearest to a point that is inside the frame and covers no point or label."""
    for lines in sorted(range(-MAX_POINTS, MAX_POINTS), key=abs):
        height = round(y + lines * LINE_HEIGHT * 1.01, 1)
        gap = MOVED_LABEL_GAP if lines else LABEL_GAP
        for label in (Label(text, x + gap, height, "start"), Label(text, x - gap, height, "end")):
            fits_across = FRAME.left <= label.left <= FRAME.width - label.width
            if fits_across and FRAME.top <= height <= FRAME.bottom and not any(map(label.overlaps, taken)):
                return label
    return Label(text, x + LABEL_GAP, y, "start")
