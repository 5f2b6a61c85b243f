"""Finds the Relu or Clip that a quantizer deleted because the range of the codes does its work."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf

from validator.formats.onnx.equivalence.terms import Term, scalar_of
from validator.formats.onnx.equivalence.view.builder import Views
from validator.formats.onnx.equivalence.view.codes import Span
from validator.formats.onnx.graph import traits

# A range is shifted by up to a step to put zero on a code, and its scale may have been rounded to float16.
_SLACK_STEPS = 1 + 2**-10


class Clamps:
    def __init__(self, views: Views) -> None:
        self._target = views.target
        self._reading: dict[Term | None, list[Term]] = {}
        for term in views.source.terms:
            if is_clamp(term):
                self._reading.setdefault(term.input(0), []).append(term)

    def implied(self, term: Term, value: Term, *, own_bounds: bool = False) -> Term | None:
        """Return the source's clamp of `value` that changes nothing within the range in which `term` is quantized.

        With `own_bounds`, the term is itself a clamp of that value, which narrows the range further.
        """
        if value not in self._reading:
            return None
        return self.first_within(term, self._reading[value], own_bounds=own_bounds)

    def first_within(self, term: Term, clamps: Iterable[Term], *, own_bounds: bool = False) -> Term | None:
        """Return the first of the source's clamps that changes nothing within the range of `term`."""
        if term not in self._target.quantizations:
            return None
        spans = [self._target.codes.span(site) for site in self._target.quantizations[term]]
        known = [span for span in (*spans, _bounds(term) if own_bounds else None) if span is not None]
        for clamp in clamps:
            bounds = _bounds(clamp)
            if bounds is not None and _stays_within(known, bounds):
                return clamp
        return None


def is_clamp(term: Term) -> bool:
    return term.op in traits.CLAMPS and not term.form.domain


def _bounds(clamp: Term) -> Span | None:
    if clamp.op == "Relu":
        return Span(0.0, inf)
    low = scalar_of(clamp.input(1)) if clamp.input(1) else -inf
    high = scalar_of(clamp.input(2)) if clamp.input(2) else inf
    if low is None or high is None:
        return None
    return Span(low, high)


def _stays_within(spans: list[Span], bounds: Span) -> bool:
    """A scale of NaN is for the `invariants` step to report, and passes here."""
    leaks_below = all(span.low + _SLACK_STEPS * span.step < bounds.low for span in spans)
    leaks_above = all(span.high - _SLACK_STEPS * span.step > bounds.high for span in spans)
    return not leaks_below and not leaks_above
