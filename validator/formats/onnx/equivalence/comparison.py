"""Compares two models: by their structure alone if that is the same, and else in trials."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from validator.formats.onnx.equivalence.clamps import Clamps
from validator.formats.onnx.equivalence.outcome import Outcome
from validator.formats.onnx.equivalence.terms import Term, key_of
from validator.formats.onnx.equivalence.view.builder import Views
from validator.formats.onnx.file.model import Node, OnnxModel


class Comparison(NamedTuple):
    outcome: Outcome
    node_count: int
    """The nodes of the source that compute something from which an output follows."""
    uncompared: frozenset[Node]


def compare(source: OnnxModel, quantized: OnnxModel, rejected: Container[str] = ()) -> Comparison:
    """Compare what two models compute, given the source tensors that the `weights` step rejected. Raises TooLarge."""
    views = Views(source, quantized, rejected)
    outcome = Outcome() if _have_the_same_terms(views) else _in_trials(views)
    nodes = {term.node for term in views.source.terms}
    uncompared = {term.node for gap in outcome.gaps for term in gap.terms if term.node}
    return Comparison(outcome, len(nodes), frozenset(uncompared))


def _have_the_same_terms(views: Views) -> bool:
    """Tell whether each output is the source's, operator for operator, with no range that stands in for a clamp."""
    clamps = Clamps(views)
    twins: dict[Term | None, Term] = {}
    for term in views.target.terms:
        inputs = tuple([twins.get(given, given) for given in term.inputs])
        twin = views.source.by_key.get(key_of(term.form, inputs, term.slot))
        if twin is None or clamps.implied(term, twin):
            return False
        twins[term] = twin
    return all(twins.get(term, term) is expected for _, expected, term in views.paired_outputs())


def _in_trials(views: Views) -> Outcome:
    from validator.formats.onnx.equivalence.trials import Trials  # it brings in the evaluation of every operator

    return Trials(views).run_all()
