"""One pass over the quantized model's terms that finds the source's term for each: by structure, or else by value."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import inf, prod

from validator.formats.onnx.equivalence import approximations, closeness
from validator.formats.onnx.equivalence.bounds import BOUNDING, untried_bounds
from validator.formats.onnx.equivalence.clamps import Clamps, is_clamp
from validator.formats.onnx.equivalence.culprits import Couple
from validator.formats.onnx.equivalence.displacements import Displacements
from validator.formats.onnx.equivalence.evaluation.call import NotEvaluated
from validator.formats.onnx.equivalence.evaluation.simulation import Simulation
from validator.formats.onnx.equivalence.frontier import Frontier
from validator.formats.onnx.equivalence.outcome import Approximation, Outcome
from validator.formats.onnx.equivalence.probes import MAX_ROUNDING, Probes
from validator.formats.onnx.equivalence.terms import Term, key_of
from validator.formats.onnx.equivalence.verdicts import Verdicts
from validator.formats.onnx.equivalence.view.builder import Views
from validator.formats.onnx.schemes.producer import Producer, producer_of

# Optimizers move a factor, a slice or a bias across one layer, and seldom across two. A mismatch that has passed
# through this many layers in a row is taken as final, and so is one that reaches an output.
_LAYERS_TO_CONFIRM = 3
# After each mismatch the terms since its cause are aligned again. In all, at most this many times the graph's size.
_MAX_PASSES = 8
# A term with more inputs than this is looked up only with their first readings.
_MAX_AMBIGUOUS_INPUTS = 4


class Alignment:
    def __init__(self, views: Views, simulation: Simulation) -> None:
        self._views = views
        self._simulation = simulation
        self._probes = Probes(simulation, views.indices)
        self._clamps = Clamps(views)
        self._verdicts = Verdicts(views, self._probes, self._clamps)
        self._displacements = Displacements(views, self._probes)
        self._images = self._probes.images
        self._unclamped: dict[Term | None, Term] = {}
        """The second reading of a term whose range stands in for a clamp."""
        self._partners: dict[Term, Term | None] = {}
        """For each unmatched layer, the source's layer that has its weight."""
        self._depths: dict[Term | None, int] = {}
        """How many layers in a row each probe has passed through."""
        self._approximations: dict[Term, Approximation] = {}
        self._bounding: dict[Term, Term] = {}
        """The probe of each term with a bound that was not found by its structure."""
        self._frontier: Frontier | None = None

    def run(self) -> Outcome:
        terms = self._views.target.terms
        steps_left = _MAX_PASSES * len(terms)
        position = 0
        while True:
            goal = None
            while position < len(terms) and goal is None:
                goal = self._align(terms[position])
                position += 1
            settled = self._verdicts.settle(goal) if goal else self._settle_outputs()
            if not settled and position == len(terms) and goal is None:
                break
            restart = min((self._positions[term] for term in settled), default=position)
            steps_left -= position - restart
            if steps_left < 0:
                self._verdicts.give_up("the graphs differ in too many places")
                break
            position = restart
        return self._outcome()

    def _outcome(self) -> Outcome:
        differences, gaps = self._verdicts.results()
        outcome = Outcome(
            differences, gaps, tuple(self._approximations.values()), evaluated=bool(self._probes.originals)
        )
        if differences or not outcome.evaluated:
            return outcome
        # The values agreed. That says nothing of rounding, nor of bounds that they did not reach.
        stale, unproven = self._displacements.results()
        twins = {self._images[term] for term in self._bounding}
        expected = (term for term in self._views.source.terms if term in twins or term not in self._simulation.matched)
        untried = untried_bounds(self._bounding, expected, self._simulation, self._clamps)
        return replace(outcome, gaps=(*gaps, *unproven, *untried), stale_ranges=tuple(stale))

    @cached_property
    def _positions(self) -> dict[Term, int]:
        return {term: position for position, term in enumerate(self._views.target.terms)}

    def _settle_outputs(self) -> list[Term]:
        """Judge the outputs up to the first whose mismatch makes other terms worth aligning again."""
        for name, expected, term in self._views.paired_outputs():
            if term is None:
                self._verdicts.leave_out(expected, f"the quantized model has no output {name}")
            elif expected not in self._readings(term):
                found = self._images.get(term) or term
                if settled := self._verdicts.settle(Couple(found, expected), output=name):
                    return settled
        return []

    def _align(self, term: Term) -> Couple | None:
        """Find a term's image. Return a couple if it is time to judge a mismatch."""
        images = self._images
        inputs = tuple([images.get(given, given) for given in term.inputs])
        twin = self._verdicts.assumed.get(term) or self._views.source.by_key.get(key_of(term.form, inputs, term.slot))
        twin = twin or self._twin_through_clamps(term, inputs)
        if twin is not None:
            self._probes.rounding.pop(term, None)
            self._bounding.pop(term, None)
            self._match(term, twin)
            return None
        return self._align_by_value(term, self._probes.create(term, inputs))

    def _readings(self, term: Term | None) -> tuple[Term | None, ...]:
        image = self._images.get(term, term)
        if term in self._unclamped:
            return image, self._unclamped[term]
        return (image,)

    def _twin_through_clamps(self, term: Term, inputs: tuple[Term | None, ...]) -> Term | None:
        if 0 < sum(given in self._unclamped for given in term.inputs) <= _MAX_AMBIGUOUS_INPUTS:
            for reading in product(*map(self._readings, term.inputs)):
                if twin := self._views.source.by_key.get(key_of(term.form, reading, term.slot)):
                    return twin
        if is_clamp(term) and inputs and inputs[0] is not None:
            return self._clamps.implied(term, self._unclamped.get(term.inputs[0], inputs[0]), own_bounds=True)
        return None

    def _match(self, term: Term, twin: Term) -> None:
        self._simulation.matched.add(twin)
        if self._frontier is not None:
            self._frontier.reach(twin)
        self._unclamped.pop(term, None)
        self._displacements.forget(term)
        image = twin
        while (clamp := self._clamps.implied(term, image)) is not None:
            self._simulation.matched.add(clamp)
            self._unclamped[term] = twin
            image = clamp
        self._images[term] = image

    def _started_frontier(self) -> Frontier:
        if self._frontier is None:
            self._frontier = Frontier(self._views.source, self._views.shared_weights, self._simulation)
            for term in self._views.source.terms:
                if term in self._simulation.matched:
                    self._frontier.reach(term)
        return self._frontier

    def _align_by_value(self, term: Term, probe: Term) -> Couple | None:
        partner = self._partner(term)
        self._images[term] = probe
        if term.op in BOUNDING:
            self._bounding[term] = probe
        self._unclamped.pop(term, None)
        self._probes.rounding[term] = max(map(self._probes.rounding_of, term.operands), default=0.0)
        self._depths[probe] = max((self._depths.get(given, 0) for given in probe.inputs), default=0)
        if term.op == "If" and (choice := self._same_choice(probe)) is not None:
            return Couple(probe, choice)
        if (twin := self._twin_by_value(term, probe)) is not None:
            self._verdicts.check_clamps(Couple(probe, twin))
            self._match(term, twin)
            return None
        if partner is not None and self._is_final(probe, partner):
            return Couple(probe, partner)
        self._apply_range(term, probe)
        if self._images[term] in self._probes.originals:
            self._displacements.note(term, self._started_frontier())
        return None

    def _apply_range(self, term: Term, probe: Term) -> None:
        """Clamp an unmatched term as its quantization does, if the source has such a clamp at about this place."""
        if term not in self._views.target.quantizations or is_clamp(term):
            return
        try:
            size = prod(self._simulation.type_of(probe).shape)
        except NotEvaluated:
            return
        clamp = self._clamps.first_within(term, self._started_frontier().clamps(size))
        if clamp is not None:
            clamped = self._images[term] = self._probes.create(term, (probe, *clamp.inputs[1:]), clamp.form)
            self._depths[clamped] = self._depths[probe]
            if (twin := self._twin_by_value(term, clamped)) is not None:
                self._match(term, twin)

    def _partner(self, term: Term) -> Term | None:
        frontier = self._started_frontier()
        if term.weight is not None and term not in self._partners:
            partner = self._partners[term] = frontier.next_layer(term.weight)
            if partner is not None:
                frontier.reach(partner)
        return self._partners.get(term)

    @cached_property
    def _choices(self) -> dict[tuple[int, Term | None], list[Term]]:
        choices: dict[tuple[int, Term | None], list[Term]] = {}
        for term in self._views.source.terms:
            if term.op == "If":
                choices.setdefault((term.form.meaning, term.input(0)), []).append(term)
        return choices

    def _same_choice(self, probe: Term) -> Term | None:
        """Return the source's If on the same condition. Values alone would show only the branch that a trial takes."""
        found = self._choices.get((probe.form.meaning, probe.input(0)), [])
        if len(found) > 1:
            found = [term for term in found[: _MAX_PASSES**2] if term.label == probe.label]
        if len(found) == 1:
            return found[0]
        return None

    def _twin_by_value(self, term: Term, probe: Term) -> Term | None:
        if self._probes.rounding_of(term) > MAX_ROUNDING:
            return None
        # Layers can shrink a real difference, so behind one only the error of arithmetic is allowed.
        is_behind_layer = self._depths[probe] > 0
        tolerance = self._probes.tolerance(term, closeness.FLOAT32_ERROR if is_behind_layer else closeness.NEGLIGIBLE)
        allowance = approximations.allowance(term, from_quark=self._is_from_quark)
        limit = max(tolerance, allowance.tolerance if allowance else 0.0)
        within_reach = (
            (distance, twin)
            for distance, twin in self._distances(probe, limit)
            if distance <= tolerance or (distance <= limit and allowance and allowance.covers(twin))
        )
        distance, twin = min(within_reach, key=lambda entry: entry[0], default=(inf, None))
        if twin is None:
            return None
        if (
            distance > self._probes.tolerance(term, closeness.FLOAT32_ERROR / 10)
            and allowance
            and allowance.covers(twin)
        ):
            self._approximations[term] = Approximation(term, allowance.description)
        elif distance > closeness.FLOAT32_ERROR:
            # The twin may be a neighbour of the true counterpart. What follows must not be blamed for that.
            self._probes.rounding[term] = max(self._probes.rounding_of(term), closeness.NEGLIGIBLE / 2)
        return twin

    @cached_property
    def _is_from_quark(self) -> bool:
        return producer_of(self._views.target.model) is Producer.QUARK

    def _distances(self, probe: Term, limit: float) -> Iterator[tuple[float, Term]]:
        """Yield the source's terms that a probe may equal, with their distances, up to the first that it does."""
        simulation = self._simulation
        try:
            candidates = self._started_frontier().candidates(probe)
            if not candidates:
                return
            value = simulation.value_of(probe)
        except NotEvaluated:
            return
        unmatched = [term for term in candidates if term not in simulation.matched]
        at_hand = [term for term in candidates if term in simulation.matched and simulation.is_at_hand(term)]
        for term in (*unmatched, *at_hand):
            try:
                distance = closeness.distance_within(value, simulation.value_of(term), limit)
            except NotEvaluated:
                continue
            yield distance, term
            if distance == 0:
                return

    def _is_final(self, layer: Term, partner: Term) -> bool:
        """Count a layer whose result is not its partner's, and tell whether to stop waiting for the two to agree."""
        try:
            found = self._simulation.value_of(layer)
            expected = self._simulation.value_of(partner)
        except NotEvaluated:
            return True
        if self._probes.rounding_of(layer) > MAX_ROUNDING:
            return True
        if closeness.is_rearrangement(found, expected, self._probes.tolerance(layer)):
            self._depths[layer] = 0
            return False
        self._depths[layer] += 1
        self._probes.unequal_layers[layer] = partner
        return self._depths[layer] >= _LAYERS_TO_CONFIRM
