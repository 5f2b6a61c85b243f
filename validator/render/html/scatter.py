"""Size against quality: a point for each variant of one source. Coordinates are those of the SVG's view box."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from operator import attrgetter
from typing import NamedTuple

from validator.render import units
from validator.render.html.labels import distinct_parts
from validator.render.view.types import Family, Measures, ModelView, Standing

MAX_POINTS = 60
# Characters. With a longer name, or one that finds no room, the points get numbers and the names a list.
MAX_LABEL = 22
MOST_TICKS = 5
# The room that a label takes at the style sheet's font size, and its distance from its point.
CHARACTER_WIDTH = 6.6
LINE_HEIGHT = 16
LABEL_GAP = 11
# A label on another line stands further off, so that its leader clears the points above and below its own.
MOVED_LABEL_GAP = 26
# Where a label is tried, in lines up or down and in such gaps outward: the nearest first.
_OFFSETS = sorted(product(range(-12, 13), range(12)), key=lambda offset: abs(offset[0]) + 2 * offset[1])


class Frame(NamedTuple):
    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int
    lane: int
    """The height at which the models without a figure stand, under the axis."""


FRAME = Frame(width=420, height=300, left=52, right=396, top=12, bottom=222, lane=256)
_NO_FIGURE = "no figure"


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
        apart = max(self.left - other.left - other.width, other.left - self.left - self.width) > 1.5 * CHARACTER_WIDTH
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
    label: Label | None
    description: str
    kind: str
    """A key of `KINDS`."""


class Plot(NamedTuple):
    title: str
    reading: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    points: list[Point]
    """In the order of drawing, so that the failed ones lie on top."""
    numbered: list[str]
    """What the numbers stand for, if the points have no names."""
    left_out: int

    @property
    def height(self) -> int:
        has_lane = any(point.y == FRAME.lane for point in self.points)
        return FRAME.height if has_lane else FRAME.lane - LINE_HEIGHT // 2

    @property
    def key(self) -> dict[str, str]:
        return {kind: meaning for kind, meaning in KINDS.items() if any(point.kind == kind for point in self.points)}


KINDS = {"beaten": "passed, but another beats it", "passed": "passed", "partial": "partly checked", "failed": "failed"}


class _Quality(NamedTuple):
    title: str
    read: Callable[[Measures], float | None]
    is_divergence: bool = False
    """Less is better, and its values span orders of magnitude."""

    def height(self, model: ModelView) -> float | None:
        value = self.read(model.measures)
        if value is None or not math.isfinite(value):
            return None
        return math.log10(max(value, _LEAST_DIVERGENCE)) if self.is_divergence else value

    def show(self, height: float, form: str) -> str:
        return f"{10**height:.2g}" if self.is_divergence else f"{height:{form}} dB"


# Nats: about what float32 arithmetic leaves between two runs of one model.
_LEAST_DIVERGENCE = 1e-7
_QUALITIES = (
    _Quality("KL divergence", attrgetter("kl_divergence"), is_divergence=True),
    _Quality("Output SQNR", attrgetter("output_sqnr_db")),
    _Quality("Weighted SQNR", attrgetter("weighted_sqnr_db")),
    _Quality("Weight SQNR", attrgetter("weight_sqnr_db")),
)


class _Axis(NamedTuple):
    """Round values that span the data, and the coordinates of the first and the last."""

    values: list[float]
    start: float
    end: float

    @classmethod
    def spanning(cls, low: float, high: float, start: float, end: float) -> _Axis:
        least_step = max(max(high - low, abs(high) / 10) / (MOST_TICKS - 1), 1)
        magnitude = 10 ** math.floor(math.log10(least_step))
        step = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude >= least_step)
        first = math.floor(low / step)
        last = math.floor(high / step) + 1
        return cls([index * step for index in range(first, last + 1)], start, end)

    def position(self, value: float) -> float:
        share = (value - self.values[0]) / (self.values[-1] - self.values[0])
        return round(self.start + share * (self.end - self.start), 1)


def plots_of(family: Family) -> Iterator[Plot]:
    """Plot each measure of quality that some variant has. The family lists the most urgent first, and those stay."""
    models = [model for model in family.models if (model.measures.size_bytes or 0) > 0][:MAX_POINTS]
    for quality in _QUALITIES:
        if any(quality.height(model) is not None for model in models):
            yield _plot(quality, models, left_out=len(family.models) - len(models))


def _plot(quality: _Quality, models: Sequence[ModelView], left_out: int) -> Plot:
    sizes = [model.measures.size_bytes or 0 for model in models]
    heights = [quality.height(model) for model in models]
    known = [height for height in heights if height is not None]
    across = _Axis.spanning(0, max(sizes), FRAME.left, FRAME.right)
    upward = _Axis.spanning(
        min(known) if quality.is_divergence else min(0, *known), max(known), FRAME.bottom, FRAME.top
    )
    places = [
        (across.position(size), FRAME.lane if height is None else upward.position(height))
        for size, height in zip(sizes, heights, strict=True)
    ]
    names = distinct_parts([model.path for model in models])
    labels = _labels(names, places)
    is_numbered = not all(labels) or len(set(names)) < len(names) or max(map(len, names)) > MAX_LABEL
    if is_numbered:
        labels = _labels([str(number) for number in range(1, len(models) + 1)], places)
    points = []
    for model, height, label, place in zip(models, heights, labels, places, strict=True):
        figure = model.measures.without_sqnr or _NO_FIGURE if height is None else quality.show(height, ".1f")
        points.append(
            Point(*place, label, f"{model.path}: {units.size(model.measures.size_bytes)}, {figure}", _kind(model))
        )
    y_ticks = [Tick(upward.position(value), quality.show(value, "g")) for value in upward.values]
    return Plot(
        title=f"{quality.title} against size",
        reading=f"{'Down' if quality.is_divergence else 'Up'} and to the left is better.",
        x_ticks=[Tick(across.position(value), units.size(value)) for value in across.values],
        y_ticks=y_ticks + [Tick(FRAME.lane, _NO_FIGURE)] * (None in heights),
        points=sorted(points, key=lambda point: list(KINDS).index(point.kind)),
        numbered=[point.description for point in points] if is_numbered else [],
        left_out=left_out,
    )


def _kind(model: ModelView) -> str:
    by_standing = {Standing.FAILED: "failed", Standing.INCOMPLETE: "partial"}
    return by_standing.get(model.standing) or ("beaten" if model.beaten_by else "passed")


def _labels(texts: Sequence[str], places: Sequence[tuple[float, float]]) -> list[Label | None]:
    taken = [Label("", x, y, "start") for x, y in places]
    labels = []
    for text, (x, y) in zip(texts, places, strict=True):
        labels.append(_free_label(text, x, y, taken))
        taken += filter(None, labels[-1:])
    return labels


def _free_label(text: str, x: float, y: float, taken: Sequence[Label]) -> Label | None:
    """Find the place nearest to a point that is inside the frame and covers no point or label."""
    top, bottom = (FRAME.lane, FRAME.height - LINE_HEIGHT / 2) if y == FRAME.lane else (FRAME.top, FRAME.bottom)
    for lines, steps in _OFFSETS:
        height = round(y + lines * LINE_HEIGHT * 1.01, 1)
        gap = (MOVED_LABEL_GAP if lines else LABEL_GAP) + steps * MOVED_LABEL_GAP
        for label in (Label(text, x + gap, height, "start"), Label(text, x - gap, height, "end")):
            fits_across = FRAME.left <= label.left <= FRAME.width - label.width
            if fits_across and top <= height <= bottom and not any(map(label.overlaps, taken)):
                return label
    return None
