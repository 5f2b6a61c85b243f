"""Reasons why values that differ in a trial may still be equal in the real models."""

from __future__ import annotations

from itertools import count

import numpy as np

from validator.formats.onnx.equivalence import closeness
from validator.formats.onnx.equivalence.culprits import Couple
from validator.formats.onnx.equivalence.evaluation.call import NotEvaluated
from validator.formats.onnx.equivalence.outcome import Place
from validator.formats.onnx.equivalence.probes import Probes
from validator.formats.onnx.equivalence.terms import Literal, Term, cone
from validator.formats.onnx.equivalence.view.builder import Views
from validator.formats.onnx.graph import traits
from validator.tensors.lazy import InMemory

_AFFINE = traits.SUMS | traits.SCALINGS | {"BatchNormalization"}
# How many terms before a mismatch are searched for weights that could make up for it.
_NEARBY_TERMS = 256
# Tuned rounding, as GPTQ's, moves a layer's result by less than this distance. An unrelated weight moves it by more.
_TUNING = 0.5


class Doubts:
    def __init__(self, views: Views, probes: Probes) -> None:
        self._views = views
        self._probes = probes

    def is_negligible(self, couple: Couple) -> bool:
        """Tell whether a distance is too small to count, or no larger than the rounding of constants explains.

        Raises NotEvaluated, also where rounding would explain any distance.
        """
        distance = self._probes.distance(*couple)
        if distance <= self._probes.tolerance(couple.found, closeness.NEGLIGIBLE):
            return True
        constants = {given for probe in self._probes.region([couple.found]) for given in probe.operands}
        rounded = [term for term in constants if term.literal and self._probes.rounding_of(term) > np.finfo("f").eps]
        if not rounded or np.isinf(distance):
            return False
        shaken = {term: self._shaken(term) for term in sorted(rounded, key=lambda term: term.index)}
        effect = self._probes.distance(self._probes.replaced(couple.found, shaken), couple.found)
        is_explained = distance <= closeness.PEAK_TO_SPREAD / 2 * effect
        if is_explained and distance > _TUNING:
            raise NotEvaluated("the rounding of its constants alone gives unrelated values")
        return is_explained

    def _shaken(self, constant: Term) -> Term:
        """Return a constant moved at random by as much as it was rounded."""
        assert constant.literal is not None
        values = self._probes.simulation.value_of(constant)
        signs = np.random.default_rng(constant.index).choice([-1, 1], values.shape)
        moved = np.asarray(values * (1 + signs * self._probes.rounding_of(constant)), values.dtype)
        literal = Literal(constant.literal.name, constant.literal.type, lambda: InMemory(moved))
        return self._views.literals.of_literal(literal, in_source=False)

    def about(self, place: Place, cause: Couple, goal: Couple) -> str | None:
        """Return why a mismatch that begins at a place and reaches the goal is no proof."""
        has_own_weight = any(self._has_unmatched_weight(term) for term in place.found_region)
        if has_own_weight and self._probes.distance(*cause) < _TUNING:
            return "it has a weight that was not matched to one of the source"
        may_be_made_up_for = has_own_weight or any(map(_is_affine, (*place.found_region, *place.expected_region)))
        if may_be_made_up_for and (name := self._rescaled_nearby(goal)):
            return f"{name} was rescaled, which may make up for the arithmetic around it"
        return None

    def _has_unmatched_weight(self, term: Term) -> bool:
        return term.weight is not None and term.weight not in self._views.literals.origins

    def _rescaled_nearby(self, goal: Couple) -> str | None:
        """Look through the mismatched part of the source, and on back to the layers before it."""
        region = self._probes.source_region(goal.expected)
        visits = count()
        light = cone(
            (given for term in region for given in term.operands),
            lambda term: term.weight is None and next(visits) < _NEARBY_TERMS,
        )
        before = [given for term in (*region, *light) for given in term.operands]
        weights = [term.weight for term in before if term.weight is not None]
        for constant in dict.fromkeys([*before, *weights]):
            stored = self._views.literals.origins.get(constant)
            is_substituted = constant in self._views.literals.substituted
            if is_substituted and stored is not None and self._views.pairing.was_rescaled(stored):
                return stored.name
        return None


def _is_affine(term: Term) -> bool:
    return term.op in _AFFINE and any(given.literal for given in term.operands)
