"""Traces a mismatch back to where it begins."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from validator.formats.onnx.equivalence.outcome import InputChange, Place
from validator.formats.onnx.equivalence.probes import Probes
from validator.formats.onnx.equivalence.terms import FLOAT, Term
from validator.formats.onnx.graph import traits
from validator.formats.onnx.match.names import node_stem

# A search for the first wrong value tries this many replacements, and this many for any one value.
_MAX_REPLACEMENTS = 96
_MAX_COUNTERPARTS = 3


class Couple(NamedTuple):
    """A probe, and the term of the source that it should equal."""

    found: Term
    expected: Term


class Tracer:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes

    def first_differences(self, goal: Couple) -> list[Couple]:
        """Return the earliest couples that account for a demonstrated mismatch."""
        ends = [end for end in self.ends(goal) if self._probes.are_equal(*end) is False] or [goal]
        if 1 < len(ends) <= _MAX_REPLACEMENTS:
            ends = [end for end in ends if not self._is_only_reshaped(end)] or ends
            ends = [end for end in ends if self._matters(end, ends, goal)] or ends
        causes: dict[Couple, None] = {}
        for end in self._upstream_most(ends):
            earlier = self._earliest(end)
            causes.update(dict.fromkeys([end] if earlier is end else self.first_differences(earlier)))
        return list(causes)

    def _is_only_reshaped(self, couple: Couple) -> bool:
        found = couple.found
        while found.op in traits.RESHAPES and found in self._probes.originals:
            found = found.operands[0]
        return found is couple.expected

    def _upstream_most(self, ends: list[Couple]) -> list[Couple]:
        """Leave out the ends that are computed from others. They are judged again once those count as equal."""
        affected: set[Term | None] = set()
        roots = {end.found for end in ends}
        for probe in self._probes.region(roots):
            if any(given in roots or given in affected for given in probe.inputs):
                affected.add(probe)
        return [end for end in ends if end.found not in affected]

    def ends(self, goal: Couple) -> list[Couple]:
        """Walk back from a couple for as long as both sides apply the same operators, and return where that stops."""
        ends = []
        for couple, inputs in self._walk(goal):
            if not inputs or not all(given.found in self._probes.originals for given in inputs):
                ends.append(couple)
        return sorted(ends, key=lambda end: end.found.index)

    def demonstrable(self, goal: Couple) -> Couple | None:
        """Find activations that differ on the way to a couple that cannot be evaluated, if nothing else differs.

        Shapes and other settings do not count, because different ones can mean the same.
        """
        if any(self._probes.are_equal(*end) is None for end in self.ends(goal)):
            return None
        for couple, _ in self._walk(goal):
            if self._probes.are_equal(*couple) is False and self._is_activation(couple.expected):
                return couple
        return None

    def _is_activation(self, term: Term) -> bool:
        found = self._probes.simulation.type_of(term)
        return found.dtype == FLOAT and len(found.shape) > 1

    def unequal_inputs(self, couple: Couple) -> list[Couple]:
        """Return the inputs that are not known to be equal, if both terms apply one operator to as many."""
        changes = self._changed_inputs(couple) if self._apply_same_operator(couple) else []
        inputs = []
        for found, expected, *_ in changes:
            if found is None or expected is None:
                return []
            inputs.append(Couple(self._reopened(couple.found, found, expected), expected))
        # Both sides may end in a Mul and have nothing else in common.
        is_chance = len(inputs) == len(couple.found.operands) > 1 and not any(map(_are_akin, inputs))
        if is_chance and couple.found.op not in traits.CONTROL_FLOW:
            return []
        return inputs

    def _reopened(self, reader: Term, found: Term, expected: Term) -> Term:
        """A changed node may happen to equal another term of the source. Its name shows what it was meant to be."""
        original = self._probes.original_input(reader, found)
        if original is None or not found.in_source or _is_namesake(original, found):
            return found
        if _is_namesake(original, expected):
            return self._probes.reopened(original)
        return found

    def _walk(self, goal: Couple) -> Iterator[tuple[Couple, list[Couple]]]:
        """Yield each couple with its `unequal_inputs`, going back through those that are probes."""
        seen = {goal.found}
        pending = [goal]
        for couple in pending:
            inputs = self.unequal_inputs(couple)
            yield couple, inputs
            for given in inputs:
                if given.found in self._probes.originals and given.found not in seen:
                    seen.add(given.found)
                    pending.append(given)

    def _apply_same_operator(self, couple: Couple) -> bool:
        found, expected = couple
        is_same_output = found.form.meaning == expected.form.meaning and found.slot == expected.slot
        return found in self._probes.originals and is_same_output

    def is_same_but_for_rounding(self, couple: Couple) -> bool:
        return self._apply_same_operator(couple) and not self._changed_inputs(couple)

    def _changed_inputs(self, couple: Couple) -> list[InputChange]:
        count = max(len(couple.found.inputs), len(couple.expected.inputs))
        found = [couple.found.input(index) for index in range(count)]
        expected = [couple.expected.input(index) for index in range(count)]
        if couple.found.form.is_commutative and _likeness(found[::-1], expected) > _likeness(found, expected):
            found.reverse()
        pairs = zip(found, expected, strict=True)
        return [InputChange(*pair) for pair in pairs if not self._probes.are_equal(*pair)]

    def _matters(self, end: Couple, ends: list[Couple], goal: Couple) -> bool:
        """Tell whether the goal still differs once all other ends are put right."""
        later = set(ends) - set(self._upstream_most(ends)) if len(ends) > 1 else set()
        others = {other.found: other.expected for other in ends if other is not end}
        if end in later or any(end.found in self._probes.region([other.found]) for other in later):
            return self._probes.are_equal(self._probes.replaced(end.found, others), end.expected) is False
        return self._probes.are_equal(self._probes.replaced(goal.found, others), goal.expected) is not True

    def _earliest(self, end: Couple) -> Couple:
        """Look behind a sound rewrite for the first value that puts the end right if the source's is used for it."""
        for couple in islice(self._suspects(end), _MAX_REPLACEMENTS):
            repaired = self._probes.replaced(end.found, {couple.found: couple.expected})
            if self._probes.are_equal(repaired, end.expected):
                return couple
        # No one value does, so there are several causes. The first layer that differs has the earliest before it.
        layers = [probe for probe in self._probes.region([end.found])[:-1] if probe in self._probes.unequal_layers]
        if len(layers) > 1:
            return Couple(layers[0], self._probes.unequal_layers[layers[0]])
        return end

    def _suspects(self, end: Couple) -> Iterator[Couple]:
        expected_region = self._probes.source_region(end.expected)[-_MAX_REPLACEMENTS * _MAX_COUNTERPARTS :]
        for probe in self._probes.region([end.found])[:-1][: _MAX_REPLACEMENTS * _MAX_COUNTERPARTS]:
            ranked = sorted(expected_region, key=lambda term: -_kinship(probe, term))
            for term in ranked[:_MAX_COUNTERPARTS]:
                if _kinship(probe, term) and self._probes.are_equal(probe, term) is False:
                    yield Couple(probe, term)

    def place(self, couple: Couple, output: str | None = None) -> Place:
        found, expected = couple
        is_probe = found in self._probes.originals
        changes = self._changed_inputs(couple) if is_probe else [InputChange(found, expected)]
        is_exchange = len(changes) > 1 and {change.found for change in changes} == {
            change.expected for change in changes
        }
        return Place(
            found,
            expected,
            changed_inputs=tuple(self._described(found, change) for change in changes),
            has_exchanged_inputs=is_exchange,
            found_region=tuple(self._probes.region([found])),
            expected_region=tuple(self._probes.source_region(expected)),
            output=None if is_probe else output,
        )

    def _described(self, reader: Term, change: InputChange) -> InputChange:
        """Restate a change with the quantized model's own term, and with what it bypasses."""
        described = InputChange(self._probes.original_input(reader, change.found), change.expected)
        if change.expected is None or change.expected in self._probes.simulation.matched:
            return described
        region = self._probes.source_region(change.expected)
        if any(change.found in term.inputs for term in region):
            return described._replace(bypassed=tuple(region))
        return described


def _likeness(found: list[Term | None], expected: list[Term | None]) -> int:
    pairs = [(ours, theirs) for ours, theirs in zip(found, expected, strict=True) if ours and theirs]
    return sum(4 * (ours is theirs) + (ours.op == theirs.op) + _is_namesake(ours, theirs) for ours, theirs in pairs)


def _is_namesake(found: Term, expected: Term) -> bool:
    if found.node is None or expected.node is None:
        return False
    graphs = found.node.graph, expected.node.graph
    if all(graph.owner for graph in graphs) and graphs[0].name != graphs[1].name:
        return False  # the two branches of a merged decoder use the same names
    if found.node.output and expected.node.output and found.node.output.name == expected.node.output.name:
        return True
    return bool(found.node.name) and node_stem(found.node.name) == node_stem(expected.node.name)


def _are_akin(couple: Couple) -> bool:
    return couple.found.op == couple.expected.op or _is_namesake(*couple)


def _kinship(found: Term, expected: Term) -> int:
    """Rate how likely a probe is to be a term's counterpart."""
    shared_inputs = set(found.operands) & set(expected.operands)
    return 3 * _is_namesake(found, expected) + 2 * len(shared_inputs) + (found.op == expected.op)
