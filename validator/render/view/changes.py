"""How a model differs from the baseline, in words."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from validator.render import units
from validator.render.view.causes import tally
from validator.render.view.layers import LayerNames
from validator.report import Change, Comparison, Finding, Severity, and_more, by_rule, total

UNCHANGED = "nothing changed"


class _Figure(NamedTuple):
    label: str
    show: Callable[[float], str]
    in_brief: Callable[[Change], str] | None = None


def _size_in_brief(change: Change) -> str:
    if not change.before:
        return ""
    return f"size {change.after / change.before - 1:+.1%}"


_FIGURES = {
    "quantized_bytes": _Figure("size", units.size, _size_in_brief),
    "quantized_fraction": _Figure("share quantized", units.percent),
    "bits_per_weight": _Figure("bits a weight", units.figure),
    "verified_fraction": _Figure("share verified", units.percent),
    "sqnr_db": _Figure("weight SQNR", units.decibels, lambda change: f"SQNR {change.after - change.before:+.1f} dB"),
    "worst_sqnr_db": _Figure("SQNR of the worst layer", units.decibels),
    "cosine": _Figure("output cosine", units.cosine, lambda change: f"cosine {change.after - change.before:+.4f}"),
    "kl_divergence": _Figure(
        "KL divergence", "{:.3g}".format, lambda change: f"KL {change.after - change.before:+.2g}"
    ),
}


def in_brief(comparison: Comparison) -> str:
    """A few words for a table's cell."""
    if comparison.model is None:
        return "new model"
    moved = [figure.in_brief(change) for change, figure in _moved_figures(comparison) if figure.in_brief]
    phrases = [", ".join(filter(None, moved))]
    if new := tally(comparison.new):
        phrases.append(f"new: {new}")
    if fixed := tally(comparison.fixed):
        phrases.append(f"fixed: {fixed}")
    if any(phrases):
        return "; ".join(filter(None, phrases))
    if any(_moved_figures(comparison)) or any(_moved_layers(comparison)):
        return "details changed"
    return UNCHANGED


def in_full(comparison: Comparison, path: str, names: LayerNames) -> tuple[str, ...]:
    """A phrase for each difference."""
    if comparison.model is None:
        return ("the baseline does not have this model",)
    phrases = [
        f"{figure.label} went from {figure.show(change.before)} to {figure.show(change.after)}"
        for change, figure in (*_moved_figures(comparison), *_moved_layers(comparison))
    ]
    phrases += _findings("new", comparison.new, names)
    phrases += _findings("fixed", comparison.fixed, names)
    if not phrases:
        phrases.append(UNCHANGED)
    if comparison.model != path:
        phrases.insert(0, f"compared with {comparison.model}")
    return tuple(phrases)


def _moved_figures(comparison: Comparison) -> Iterator[tuple[Change, _Figure]]:
    """The figures whose change shows in the digits that are printed."""
    for change in comparison.figures:
        figure = _FIGURES.get(change.name)
        if figure and figure.show(change.before) != figure.show(change.after):
            yield change, figure


def _moved_layers(comparison: Comparison) -> Iterator[tuple[Change, _Figure]]:
    for change in comparison.layers:
        if units.decibels(change.before) != units.decibels(change.after):
            yield change, _Figure(f"SQNR of {change.name}", units.decibels)


def _findings(word: str, findings: Sequence[Finding], names: LayerNames) -> Iterator[str]:
    for severity in Severity:
        for group in by_rule(findings, severity):
            place = and_more(names.place(group[0].subject), total(group) - 1)
            yield f"{word} {severity}: {group[0].rule} at {place}"
