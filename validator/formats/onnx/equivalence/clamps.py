"""Finds the Relu or Clip that a quantizer deleted because the range of the codes does its work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from math import inf

from validator.formats.onnx.equivalence.outcome import Place, RemovedClamp
from validator.formats.onnx.equivalence.terms import Term, scalar_of
from validator.formats.onnx.equivalence.view.builder import Views
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.ranges import NO_CLAMP, RELU, Clamp, Range, stated_range
from validator.formats.onnx.schemes.site import Site
from validator.tensors import dtypes

_NATURAL_BOUNDS = {
    **dict.fromkeys(traits.PROBABILITIES, Clamp(0, 1)),
    **dict.fromkeys(("Abs", "Exp", "Softplus", "Sqrt"), RELU),
    "Tanh": Clamp(-1, 1),
}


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
        ranges = [fixed for _, fixed in self._ranges(term)]
        own = _bounds(term) if own_bounds else None
        for clamp in clamps:
            bounds = _bounds(clamp)
            if bounds is not None and _is_enforced(
                bounds, [own or NO_CLAMP, *(each.enforced(bounds) for each in ranges)]
            ):
                return clamp
        return None

    def removed(self, place: Place, originals: Mapping[Term, Term]) -> RemovedClamp | None:
        """Describe a difference, if all that the quantized model lacks there is a clamp."""
        bypass = next((change for change in place.changed_inputs if change.bypassed), None)
        found: tuple[Term, ...]
        if bypass is not None and len(place.changed_inputs) == 1:
            expected, found, unclamped = bypass.bypassed, (), [bypass.found]
        else:
            expected, found = place.expected_region, place.found_region
            unclamped = [*(originals[probe] for probe in found), *(change.found for change in place.changed_inputs)]
        clamp = next(filter(is_clamp, expected), None)
        bounds = _bounds(clamp) if clamp else None
        others = Counter(term.form.meaning for term in expected if term is not clamp)
        if clamp is None or bounds is None or others != Counter(term.form.meaning for term in found):
            return None
        site, fixed = next((held for term in unclamped for held in self._ranges(term)), (None, None))
        return RemovedClamp(clamp, bounds, site, fixed)

    def can_pass(self, term: Term, bound: float) -> bool:
        """Tell whether a term's values can lie on both sides of a bound, going by what makes and what rounds them."""
        data = next((given for given in term.operands if given.literal is None), None)
        ranges = (Clamp(fixed.low, fixed.high) for held in (term, data) for _, fixed in self._ranges(held))
        return all(low < bound < high for low, high in (_natural_bounds(data), *ranges))

    def _ranges(self, term: Term | None) -> list[tuple[Site, Range]]:
        """Without a zero point, only the node that writes the codes tells their type."""
        sites = self._target.quantizations.get(term, ()) if term else ()
        typed = (site for site in sites if site.writes or site.zero_point)
        return [(site, fixed) for site in typed if (fixed := stated_range(site, self._target.model))]


def is_clamp(term: Term) -> bool:
    return term.op in traits.CLAMPS and not term.form.domain


def is_redundant(clamp: Term) -> bool:
    """Tell whether a clamp can cut nothing, by the operator that it follows."""
    bounds = _bounds(clamp)
    return bounds is not None and _is_enforced(bounds, [_natural_bounds(clamp.input(0))])


def _natural_bounds(term: Term | None) -> Clamp:
    while term is not None and term.op in traits.PICK_VALUES:
        term = term.input(0)
    if term is None:
        return NO_CLAMP
    return (_bounds(term) if is_clamp(term) else _NATURAL_BOUNDS.get(term.op)) or NO_CLAMP


def _bounds(clamp: Term) -> Clamp | None:
    if clamp.op == "Relu":
        return RELU
    low = scalar_of(clamp.input(1)) if clamp.input(1) else -inf
    high = scalar_of(clamp.input(2)) if clamp.input(2) else inf
    if low is None or high is None:
        return None
    return Clamp(low, high)


def _is_enforced(bounds: Clamp, clamps: list[Clamp]) -> bool:
    """Exporters write float32's largest value for no bound."""
    holds_below = bounds.low <= -dtypes.FLOAT.largest or any(clamp.low >= bounds.low for clamp in clamps)
    holds_above = bounds.high >= dtypes.FLOAT.largest or any(clamp.high <= bounds.high for clamp in clamps)
    return holds_below and holds_above
