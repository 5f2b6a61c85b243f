"""The quantized model with onnxruntime's graph optimizations against the same without."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from validator.formats.onnx.checks.outputs import wording
from validator.formats.onnx.checks.outputs.allowance import (
    chance_factor,
    is_clearly_worse,
    is_gross,
    negligible_error,
)
from validator.formats.onnx.runtime import locate
from validator.formats.onnx.runtime.bench import Bench, Runs
from validator.formats.onnx.runtime.optimized import Optimized, kind_of, may_saturate, run_optimized
from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.runners.failures import Blocked, Cause, RunFailure
from validator.runners.metrics import Difference, Differences
from validator.steps.outputs.outcome import Outcome
from validator.steps.outputs.thresholds import (
    ONE_BIT,
)
from validator.system.errors import ReadError

# A power ratio. The runs with and without saturation differ in nothing else, so it is enough that the error doubles.
SATURATION_COST = 2


class OptimizerVerdict(NamedTuple):
    outcome: Outcome
    fusions: dict[str, int]
    differences: Differences
    """Of the optimized model from the source. Empty if it does not run."""


def check_optimizations(bench: Bench, runs: Runs, unoptimized: Differences) -> OptimizerVerdict:
    """`unoptimized` is the distance from the source with the optimizations off."""
    try:
        with run_optimized(bench, runs.staged) as optimized:
            comparison = _Comparison(bench, runs, optimized)
            findings = list(comparison.saturated_outputs())
            findings += filter(None, (comparison.check_output(name, unoptimized[name]) for name in bench.compared))
            return OptimizerVerdict(Outcome.of(findings), optimized.fusions, comparison.by_default)
    except RunFailure as failure:
        if failure.cause is Cause.UNAVAILABLE:
            raise Blocked(str(failure)) from None
        return OptimizerVerdict(Outcome((_does_not_run(bench, failure),), frozenset(bench.outputs)), {}, {})


def _does_not_run(bench: Bench, failure: RunFailure) -> Finding:
    subject = bench.quantized.path.as_posix()
    message = f"the model runs with graph optimizations off, but not with them on, as they are by default: {failure}"
    if failure.cause is Cause.LIMIT:
        return rules.INFERENCE_LIMIT_EXCEEDED.at(subject, message)
    hint = "Quantize to types that the fused operator takes, or add the node that is named to `nodes_to_exclude`."
    return rules.OPTIMIZATION_CHANGES_OUTPUT.at(subject, message, hint)


class _Comparison:
    def __init__(self, bench: Bench, runs: Runs, optimized: Optimized) -> None:
        self._bench = bench
        self._optimized = optimized
        self._has_searched = False
        self.by_default = bench.differences(runs.source, optimized.outputs)
        self._may_saturate = may_saturate(optimized.graph or bench.quantized, bench.runtime)
        self._unsaturated = _without_saturation(bench, runs) if self._may_saturate else {}

    def saturated_outputs(self) -> Iterator[Finding]:
        for name, exact in self._unsaturated.items():
            default = self.by_default[name]
            if default.error > SATURATION_COST * chance_factor(default) * exact.error + negligible_error(default):
                message = f"it is {wording.distance(default)} from the source, but {wording.distance(exact)}"
                yield rules.INTEGER_KERNEL_SATURATES.at(name, f"{message} with kernels that do not saturate")

    def check_output(self, name: str, off: Difference) -> Finding | None:
        default = self.by_default[name]
        on = min(default, self._unsaturated.get(name, default), key=lambda difference: difference.error)
        message = (
            f"it is {wording.distance(on)} from the source with graph optimizations on, "
            f"and {wording.distance(off)} with them off"
        )
        lost_shape = on.never_comparable and off.count > 0
        if lost_shape or is_clearly_worse(on, than=off):
            return self._worse_when_optimized(name, on, off, message)
        if is_clearly_worse(off, than=on) and not self._may_saturate:
            message += f", so it relies on these fusions: {self._list_fusions()}"
            return rules.OPTIMIZATION_CHANGES_OUTPUT.at(name, message, severity=Severity.WARNING)
        return None

    def _worse_when_optimized(self, name: str, on: Difference, off: Difference, message: str) -> Finding:
        if self._may_saturate and not self._unsaturated:
            message += "; onnxruntime cannot run it without the kernels that saturate, to rule out a wrong fusion"
            return rules.INTEGER_KERNEL_SATURATES.at(name, message)
        sound_error = off.error + negligible_error(on)
        symptom = locate.Symptom(name, on, noise=on.share_of_signal(ONE_BIT * sound_error))
        message += f"; the fusions are: {self._list_fusions()}{self._locate_once(symptom)}"
        if self._bench.is_generated and not (on.never_comparable or is_gross(on, sound_error)):
            return rules.OPTIMIZATION_CHANGES_OUTPUT.at(name, message, severity=Severity.WARNING)
        return rules.OPTIMIZATION_CHANGES_OUTPUT.at(name, message)

    def _list_fusions(self) -> str:
        listed = ", ".join(f"{count} {kind}" for kind, count in self._optimized.fusions.items())
        return listed or "none that can be named"

    def _locate_once(self, symptom: locate.Symptom) -> str:
        """Name the first optimized node that goes wrong, or the fusions before it, whose outputs have new names."""
        found = self._search(symptom)
        if found is None:
            return ""
        fused = [node for node in found.uncompared_chain() if kind_of(node) in self._optimized.fusions]
        if len(fused) > 1:
            return f"{wording.first_divergence(fused[-1])}, or at a later fusion up to {fused[0].label}"
        return wording.first_divergence(next(iter(fused), found.node))

    def _search(self, symptom: locate.Symptom) -> locate.Divergence | None:
        bench = self._bench
        graph = self._optimized.graph
        if graph is None or self._has_searched:
            return None
        self._has_searched = True
        shared = set(locate.computed_values(bench.quantized))
        names = {name: name for name in locate.computed_values(graph) if name in shared}
        try:
            return locate.first_divergence(
                bench, symptom, bench.draft(bench.quantized), bench.draft(graph), names, graph
            )
        except ReadError:
            return None


def _without_saturation(bench: Bench, runs: Runs) -> Differences:
    try:
        return bench.differences(runs.source, bench.run(runs.staged, optimize=True, avoid_saturation=True))
    except RunFailure:  # the option breaks some sound models
        return {}
