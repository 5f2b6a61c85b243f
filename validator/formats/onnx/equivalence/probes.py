"""Probes: copies of the quantized model's unmatched terms, reading the source's terms wherever those are equal."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from math import inf

from validator.formats.onnx.equivalence import closeness
from validator.formats.onnx.equivalence.evaluation.call import DoesNotFit, NotEvaluated, TooLargeToEvaluate
from validator.formats.onnx.equivalence.evaluation.miniature import small_values
from validator.formats.onnx.equivalence.evaluation.simulation import Simulation
from validator.formats.onnx.equivalence.outcome import Counterexample, Misfit, OtherShape
from validator.formats.onnx.equivalence.terms import Form, Term, cone
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.tensors.lazy import Array

# With constants rounded more coarsely than this, nearly any two values would pass for equal.
MAX_ROUNDING = 0.03


class Probes:
    def __init__(self, simulation: Simulation, indices: Iterator[int]) -> None:
        self.simulation = simulation
        self.originals: dict[Term, Term] = {}
        """For each probe, the term of the quantized model's view."""
        self.rounding: dict[Term, float] = {}
        """For a term of that view: the relative error that rounded constants may have put into its value."""
        self.images: dict[Term | None, Term | None] = {}
        """For each term of that view, the source's term that it equals, or else its probe."""
        self.unequal_layers: dict[Term, Term] = {}
        """For each probe of a layer whose values differ, the source's layer that has its weight."""
        self._indices = indices
        # Tracing a mismatch asks for the same few couples several times.
        self._small_values = lru_cache(maxsize=16)(partial(small_values, simulation))
        self._made: dict[Hashable, Term] = {}

    def create(self, term: Term, inputs: tuple[Term | None, ...], form: Form | None = None) -> Term:
        """Return the probe that applies a term's operator, or else `form`, to these inputs."""
        form = form or term.form
        probe = self._made.get((term, form, inputs))
        if probe is None:
            slot = term.slot if form is term.form else 0
            probe = Term(form, inputs, slot, term.node, next(self._indices), in_source=False)
            self._made[term, form, inputs] = probe
            self.originals[probe] = term
        return probe

    def reopened(self, term: Term) -> Term:
        """Return a probe for a term of the quantized model's view, even if it has a twin."""
        return self.create(term, tuple([self.images.get(given, given) for given in term.inputs]))

    def original_input(self, probe: Term, image: Term | None) -> Term | None:
        """Return the term of the quantized model's view that a probe reads as `image`."""
        original = self.originals.get(probe)
        if original is None or original.form is not probe.form or image not in probe.inputs:
            return image
        return original.inputs[probe.inputs.index(image)]

    def region(self, roots: Iterable[Term]) -> list[Term]:
        """Return the probes that the roots are computed by, inputs first."""
        return cone(roots, self.originals.__contains__)

    def source_region(self, root: Term) -> list[Term]:
        """Return a term of the source with the unmatched ones that it is computed by, inputs first."""
        matched = self.simulation.matched
        return cone([root], lambda term: term is root or (bool(term.inputs) and term not in matched))

    def replaced(self, root: Term, replacements: Mapping[Term, Term]) -> Term:
        """Return the probe that computes what `root` would if some of the terms before it were others."""
        images: dict[Term | None, Term | None] = dict(replacements.items())
        for probe in self.region([root]):
            if probe not in images:
                inputs = tuple([images.get(given, given) for given in probe.inputs])
                images[probe] = self.create(self.originals[probe], inputs, probe.form)
        return images.get(root) or root

    def rounding_of(self, term: Term) -> float:
        """Return the rounding error in a probe, or in a term of the quantized model's view."""
        term = self.originals.get(term, term)
        if term not in self.rounding and term.literal is not None and term.literal.rounding is not None:
            try:
                self.rounding[term] = term.literal.rounding()
            except DECODE_ERRORS:
                self.rounding[term] = inf
        return self.rounding.get(term, 0.0)

    def tolerance(self, term: Term, floor: float = closeness.FLOAT32_ERROR) -> float:
        """Return the distance up to which a term equals one of the source."""
        return floor + closeness.PEAK_TO_SPREAD * self.rounding_of(term)

    def distance(self, found: Term, expected: Term) -> float:
        """Return how far apart two values are: infinitely, if only the source's can exist. Raises NotEvaluated."""
        if found is expected:
            return 0.0
        expected_type = self.simulation.type_of(expected)
        try:
            is_alike = self.simulation.type_of(found).shape == expected_type.shape
        except DoesNotFit:
            is_alike = False
        if not is_alike:
            self._check_fit(expected)
            return inf
        if self.rounding_of(found) > MAX_ROUNDING:
            raise NotEvaluated("it reads a coarsely quantized constant that was not matched to one of the source")
        with suppress(TooLargeToEvaluate):
            self.simulation.value_of(expected)
        try:
            return closeness.distance(*self._values(found, expected))
        except DoesNotFit:
            return inf

    def _check_fit(self, expected: Term) -> None:
        """Raise DoesNotFit if the source has a shape but no value for this trial, as past its table of positions."""
        try:
            self.simulation.value_of(expected)
        except DoesNotFit:
            raise
        except NotEvaluated:
            return

    def _values(self, found: Term, expected: Term) -> tuple[Array, Array]:
        try:
            return self.simulation.value_of(found), self.simulation.value_of(expected)
        except TooLargeToEvaluate:
            with suppress(NotEvaluated):
                return self._small_values(found, expected)
            raise

    def are_equal(self, found: Term | None, expected: Term | None) -> bool | None:
        """Tell whether two terms have the same value, or return None if that cannot be evaluated."""
        if found is None or expected is None:
            return found is expected
        try:
            return self.distance(found, expected) <= self.tolerance(found)
        except NotEvaluated:
            return None

    def counterexample(self, found: Term, expected: Term) -> Counterexample:
        """Show how two terms differ whose distance is known."""
        expected_shape = self.simulation.type_of(expected).shape
        try:
            shape = self.simulation.type_of(found).shape
            if shape != expected_shape:
                return OtherShape(shape, expected_shape)
            return closeness.worst_element(*self._values(found, expected))
        except DoesNotFit as failure:
            return Misfit(failure.term.node if failure.term else None, str(failure))
