"""Decides what a mismatch is: a difference with a counterexample, a gap in the comparison, or nothing."""

from __future__ import annotations

from validator.formats.onnx.equivalence.clamps import Clamps, is_clamp, is_redundant
from validator.formats.onnx.equivalence.culprits import Couple, Tracer
from validator.formats.onnx.equivalence.doubts import Doubts
from validator.formats.onnx.equivalence.evaluation.call import DoesNotFit, NotEvaluated
from validator.formats.onnx.equivalence.outcome import Difference, Gap, Place
from validator.formats.onnx.equivalence.probes import Probes
from validator.formats.onnx.equivalence.terms import Term
from validator.formats.onnx.equivalence.view.builder import Views
from validator.formats.onnx.graph import traits


class Verdicts:
    def __init__(self, views: Views, probes: Probes, clamps: Clamps) -> None:
        self.assumed: dict[Term, Term] = {}
        """Terms of the quantized model that were judged, with the source's. From there on the two count as equal,
        so only the first difference on a path is reported."""
        self._views = views
        self._probes = probes
        self._clamps = clamps
        self._tracer = Tracer(probes)
        self._doubts = Doubts(views, probes)
        self._differences: dict[tuple[Term, ...], Difference] = {}
        self._gaps: dict[Term | None, Gap] = {}

    def results(self) -> tuple[tuple[Difference, ...], tuple[Gap, ...]]:
        return tuple(self._differences.values()), tuple(self._gaps.values())

    def settle(self, goal: Couple, output: str | None = None) -> list[Term]:
        """Judge two terms that should be equal. Return the terms of the quantized model that are now `assumed`."""
        originals = self._probes.originals
        assumed = {originals[found]: expected for found, expected in self._judged(goal, output) if found in originals}
        self.assumed.update(assumed)
        return list(assumed)

    def _judged(self, goal: Couple, output: str | None) -> list[Couple]:
        """Record what there is to say about a couple, and return the couples that this was said about."""
        if goal.found.op in traits.CONTROL_FLOW and (results := self._tracer.unequal_inputs(goal)):
            return self._judge_bodies(goal, results)
        equal = self._probes.are_equal(*goal)
        if equal:
            self.check_clamps(goal, output)
            return [goal]
        if equal is not None:
            return self._judge_unequal(goal, output)
        if (earlier := self._tracer.demonstrable(goal)) is not None:
            return self._judge_unequal(earlier, output)
        ends = self._tracer.ends(goal)
        for end in ends:
            if end.found.op in traits.CONTROL_FLOW and (results := self._tracer.unequal_inputs(end)):
                return self._judge_bodies(end, results)
        for end in ends:
            if not self._tracer.is_same_but_for_rounding(end) and not self._probes.are_equal(*end):
                self._add_gap(end, self._tracer.place(end, output))
        return ends

    def _judge_bodies(self, owner: Couple, results: list[Couple]) -> list[Couple]:
        """Judge an If, Loop or Scan by its inputs and by what its bodies give, whether or not a trial runs them."""
        rewired = [result for result in results if result.found not in self._probes.originals]
        if not rewired:
            return self._judged(results[0], None)
        for result in rewired:
            self._record(result, self._tracer.place(owner), result)
        return [owner]

    def _judge_unequal(self, goal: Couple, output: str | None) -> list[Couple]:
        causes = self._tracer.first_differences(goal)
        for cause in causes:
            self._record(cause, self._tracer.place(cause, output), goal)
        return causes

    def _record(self, cause: Couple, place: Place, goal: Couple) -> None:
        try:
            if self._doubts.is_negligible(cause):
                return
            doubt = self._doubts.about(place, cause, goal)
        except NotEvaluated:
            self._add_gap(cause, place)
            return
        if doubt is not None:
            self._gaps[place.expected] = Gap(self._terms_at(place), doubt, place)
            return
        clamp = self._clamps.removed(place, self._probes.originals)
        self._add_difference(cause, Difference(place, clamp or self._probes.counterexample(*cause)))

    def check_clamps(self, equal: Couple, output: str | None = None) -> None:
        """Two values are also equal if one lacks a clamp whose bounds the trial did not reach."""
        matched = self._probes.simulation.matched
        nearby = (equal.expected, *equal.expected.operands)
        if any(is_clamp(term) and term not in matched and not is_redundant(term) for term in nearby):
            place = self._tracer.place(equal, output)
            if clamp := self._clamps.removed(place, self._probes.originals):
                self._add_difference(equal, Difference(place, clamp))

    def _add_difference(self, cause: Couple, difference: Difference) -> None:
        """A node that was removed is missed by each of its readers, and is reported for the first."""
        removed = next((change.bypassed for change in difference.place.changed_inputs if change.bypassed), None)
        self._differences.setdefault(removed or cause, difference)

    def _add_gap(self, couple: Couple, place: Place) -> None:
        gap = Gap(self._terms_at(place), "what is computed from it cannot be evaluated", place)
        try:
            self._probes.distance(*couple)
        except DoesNotFit as failure:
            reason = f"the source does not take the sizes that were tried: {failure}"
            gap = gap._replace(reason=reason, wanted_sizes=failure.sizes)
        except NotEvaluated as failure:
            gap = gap._replace(reason=str(failure))
        self._gaps[place.expected] = gap

    def _terms_at(self, place: Place) -> frozenset[Term]:
        """Return the source's terms that a place leaves uncompared, or where it has none, the quantized model's."""
        if place.expected.node is None:
            return frozenset(self._probes.originals[probe] for probe in place.found_region)
        return frozenset(place.expected_region)

    def leave_out(self, expected: Term, reason: str) -> None:
        if expected not in self._probes.simulation.matched:
            self._gaps[expected] = Gap(frozenset(self._probes.source_region(expected)), reason)

    def give_up(self, reason: str) -> None:
        unmatched = frozenset(self._views.source.terms) - self._probes.simulation.matched
        self._gaps[None] = Gap(unmatched, reason)
