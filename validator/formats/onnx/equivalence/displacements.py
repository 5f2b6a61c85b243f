"""Finds rounded values that a rewrite has shifted or scaled.

The views have no rounding, so to them a shift before a Softmax, or a factor that is divided out again, changes nothing.
A fixed range on the way suits such a value only if it was calibrated after the rewrite.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import isfinite, prod
from typing import NamedTuple

from validator.formats.onnx.equivalence import closeness
from validator.formats.onnx.equivalence.evaluation.call import NotEvaluated
from validator.formats.onnx.equivalence.frontier import Frontier
from validator.formats.onnx.equivalence.outcome import Gap, StaleRange
from validator.formats.onnx.equivalence.probes import Probes
from validator.formats.onnx.equivalence.terms import FLOAT, Term, scalar_of
from validator.formats.onnx.equivalence.view.builder import Views
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.ranges import Clamp, fixed_range
from validator.formats.onnx.schemes.site import Site

# Share of a range. A symmetric range may be half empty, and so may one whose scale is a power of two. Two ranges that
# were calibrated on one value therefore have this much in common.
_LEAST_SHARED = 1 / 4
# Share of a range. A value that fills less of it has lost half of its 8 bits.
_LEAST_FILLED = 1 / 16
# Steps. Each of two ranges is moved by up to one, to put zero on a code.
_SLACK_STEPS = 2

_DISPLACING = traits.ARITHMETIC | traits.VARIADIC_SUMS | {"Neg", "BatchNormalization"}
# What these give lies within the same bounds, whatever they read.
_BOUNDED = traits.BOUNDED | {"Erf"}


class _Line(NamedTuple):
    """A term's values as `gain * origin + shift`, in any order."""

    origin: Term
    gain: float = 1.0
    shift: float = 0.0


class _Held(NamedTuple):
    """The fixed range of a term, in the units of its line's origin."""

    site: Site
    low: float
    high: float
    step: float

    @property
    def span(self) -> float:
        return self.high - self.low


class Displacements:
    def __init__(self, views: Views, probes: Probes) -> None:
        self._views = views
        self._probes = probes
        self._causes: dict[Term | None, Term] = {}
        """For each term whose values the source does not have, the arithmetic that made them."""

    def forget(self, term: Term) -> None:
        self._causes.pop(term, None)

    def note(self, term: Term, frontier: Frontier) -> None:
        """Look at a term that equals none of the source."""
        self.forget(term)
        if not self._views.target.quantizations or term.op in _BOUNDED:
            return
        cause = next((self._causes[given] for given in term.inputs if given in self._causes), None)
        has_own_weight = term.weight is not None and term.weight not in self._views.literals.origins
        if cause is None and (term.op in _DISPLACING or has_own_weight):
            cause = term
        if cause is not None and not self._is_only_rearranged(term, frontier):
            self._causes[term] = cause

    def _is_only_rearranged(self, term: Term, frontier: Frontier) -> bool:
        """Tell whether the source has the same values in another layout. Shapes and indices are never rounded."""
        simulation = self._probes.simulation
        probe = self._probes.images[term]
        assert probe is not None
        tolerance = self._probes.tolerance(term, closeness.NEGLIGIBLE)
        with suppress(NotEvaluated):
            shape, dtype = simulation.type_of(probe)
            if dtype != FLOAT:
                return True
            for other in frontier.of_size(prod(shape)):
                with suppress(NotEvaluated):
                    if closeness.is_rearrangement(simulation.value_of(probe), simulation.value_of(other), tolerance):
                        return True
        return False

    def results(self) -> tuple[list[StaleRange], list[Gap]]:
        """Hold the range of each displaced term against one that the same values have where they are the source's."""
        stale: dict[Term | None, StaleRange] = {}
        gaps: dict[Term, Gap] = {}
        rounded = self._views.target.quantizations
        displaced = [term for term in rounded if term in self._causes]
        if not displaced:
            return [], []
        lines = _lines(self._views.target.terms)
        references: dict[Term, list[_Held]] = {}
        for term in rounded.keys() - self._causes.keys():
            line = lines.get(term) or _Line(term)
            references.setdefault(line.origin, []).extend(self._ranges(term, line))
        for term in displaced:
            cause, line = self._causes[term], lines[term]
            reference = min(references.get(line.origin, ()), key=lambda each: each.span, default=None)
            for held in self._ranges(term, line):
                if reference and _contradicts(held, reference) and not self._is_clamped(term):
                    ends = (
                        Clamp(*sorted(line.gain * end + line.shift for end in each[1:3])) for each in (held, reference)
                    )
                    stale.setdefault(cause, StaleRange(cause, held.site, reference.site, *ends))
                elif not (reference and _suits(held, reference)):
                    reason = (
                        "it shifts or scales a value before that is rounded, and nothing shows that the range suits"
                    )
                    gaps[cause] = Gap(frozenset({cause}), reason)
        return list(stale.values()), [gap for cause, gap in gaps.items() if cause not in stale]

    def _is_clamped(self, term: Term) -> bool:
        """Tell whether a term's range stands in for a Relu or Clip, and so is meant to cut."""
        image = self._probes.images[term]
        return image is not None and image.form is not term.form

    def _ranges(self, term: Term, line: _Line) -> Iterator[_Held]:
        """Floats of 16 bits are as good for one size of value as for another."""
        for site in self._views.target.quantizations[term]:
            fixed = fixed_range(site, self._views.target.model) if site.writes or site.zero_point else None
            if fixed and not fixed.grid.dtype.is_wide_float:
                low, high = sorted((end - line.shift) / line.gain for end in (fixed.low, fixed.high))
                yield _Held(site, low, high, fixed.step / abs(line.gain))


def _lines(terms: Iterable[Term]) -> dict[Term | None, _Line]:
    lines: dict[Term | None, _Line] = {}
    for term in terms:
        lines[term] = _Line(term)
        if step := _step(term):
            origin, gain, shift = lines.get(step.origin) or _Line(step.origin)
            line = _Line(origin, step.gain * gain, step.gain * shift + step.shift)
            if line.gain and isfinite(line.gain + line.shift):
                lines[term] = line
    return lines


def _step(term: Term) -> _Line | None:
    """Express a term by one of its inputs, if it only rearranges that or does arithmetic on it with one number."""
    first, second = term.input(0), term.input(1)
    if first and (term.op in traits.REARRANGING or term.op == "Neg"):
        return _Line(first, -1 if term.op == "Neg" else 1)
    if not (first and second and term.op in traits.ARITHMETIC):
        return None
    if number := scalar_of(second):
        forms = {"Add": (1, number), "Sub": (1, -number), "Mul": (number, 0), "Div": (1 / number, 0)}
    elif number := scalar_of(first):
        first, forms = second, {"Add": (1, number), "Sub": (-1, number), "Mul": (number, 0)}
    else:
        return None
    return _Line(first, *forms[term.op]) if term.op in forms else None


def _shared(first: _Held, second: _Held) -> float:
    return min(first.high, second.high) - max(first.low, second.low)


def _suits(held: _Held, reference: _Held) -> bool:
    covers = _shared(held, reference) >= reference.span - _SLACK_STEPS * max(held.step, reference.step)
    return covers and reference.span >= _LEAST_SHARED * held.span


def _contradicts(held: _Held, reference: _Held) -> bool:
    return _shared(held, reference) < _LEAST_SHARED * reference.span or reference.span < _LEAST_FILLED * held.span
