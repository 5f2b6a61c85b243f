"""Aligns two views in as many trials as it takes."""

from __future__ import annotations

from dataclasses import replace

from validator.formats.onnx.equivalence.alignment import Alignment
from validator.formats.onnx.equivalence.evaluation import samples
from validator.formats.onnx.equivalence.evaluation.cost import Budget
from validator.formats.onnx.equivalence.evaluation.samples import Trial
from validator.formats.onnx.equivalence.evaluation.simulation import Simulation
from validator.formats.onnx.equivalence.outcome import Outcome
from validator.formats.onnx.equivalence.view.builder import Views


class Trials:
    def __init__(self, views: Views) -> None:
        self._views = views
        self._declared = samples.declared_inputs(views)
        self._table_sizes = samples.table_sizes(views)
        self._budget = Budget(len(views.source.terms) + len(views.target.terms))
        self._tried: list[object] = []

    def run_all(self) -> Outcome:
        outcome = self._run(samples.SHORT)
        assert outcome is not None
        if outcome.evaluated:
            outcome = self._after(outcome, samples.LONG)
        for trial in samples.fallbacks(size for gap in outcome.gaps for size in gap.wanted_sizes or ()):
            if any(gap.wanted_sizes is not None for gap in outcome.gaps):
                outcome = self._after(outcome, trial)
        return outcome

    def _after(self, earlier: Outcome, trial: Trial) -> Outcome:
        if earlier.differences or earlier.stale_ranges or (later := self._run(trial)) is None:
            return earlier
        return _combined(earlier, later)

    def _run(self, trial: Trial) -> Outcome | None:
        """Align the views, unless an earlier trial had the same setting."""
        inputs = samples.Inputs(trial, self._declared, self._table_sizes)
        if inputs.setting in self._tried:
            return None
        self._tried.append(inputs.setting)
        return Alignment(self._views, Simulation(inputs, self._views.shared_weights, self._budget)).run()


def _combined(earlier: Outcome, later: Outcome) -> Outcome:
    """Keep the gaps that no trial has closed."""
    still_open = frozenset().union(*(gap.terms for gap in later.gaps))
    gaps = [gap._replace(terms=gap.terms & still_open) for gap in earlier.gaps]
    approximations = {found.term: found for found in (*earlier.approximations, *later.approximations)}
    return replace(later, gaps=tuple(gap for gap in gaps if gap.terms), approximations=tuple(approximations.values()))
