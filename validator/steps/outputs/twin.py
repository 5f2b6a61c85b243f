"""The second comparison: the quantized model against its twin, the source with the decoded weights put in.

The error of an output has three parts, each measured by a run: what the weights cost (source to twin), what rounding
the activations costs (the quantized model with and without it), and a rest, which is zero in a sound model.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from validator.formats.onnx.constants import DECODE_ERRORS
from validator.formats.onnx.graph import Node, OnnxModel
from validator.formats.onnx.runtime.process import RunFailure
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.runtime.unrounded import unround
from validator.metrics.outputs import Gap
from validator.report import Finding, Severity, plural
from validator.rules import outputs as rules
from validator.steps.outputs import calibration, locate
from validator.steps.outputs.allowance import ONE_BIT, in_db, is_gross, is_ruined, negligible
from validator.steps.outputs.bench import Bench, Gaps, Outcome, Run
from validator.steps.outputs.bounds import rounded
from validator.steps.outputs.collapse import collapsed_slices
from validator.steps.outputs.decoded import decoded_weights
from validator.tensors import dtypes

# A rest under a tenth of the weights' error moves the output's SQNR by less than half a decibel, and whether it moves
# it towards the source or away is then chance.
MATERIAL = 0.1
# Quark's simulation of an NPU puts these in place of the exact functions.
_APPROXIMATIONS = ("HardSigmoid", "HardSwish")


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)
    failing: set[str] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)
    """Why the twin or the unrounded model is not exact."""
    undecided: bool = False
    """The doubts kept an output from being judged."""
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)


def compare(bench: Bench, outcome: Outcome, from_source: Gaps, weights_failed: bool) -> Result:
    return _Comparison(bench, outcome, from_source, weights_failed).result


class _Comparison:
    def __init__(self, bench: Bench, outcome: Outcome, from_source: Gaps, weights_failed: bool) -> None:
        self.bench, self.result = bench, Result()
        self.replacements = decoded_weights(bench.source, bench.quantized)
        twin = self.run_twin(outcome.source)
        ideal, suspects = self.run_unrounded(outcome.quantized)
        from_twin, rest = bench.gaps(twin, outcome.quantized), bench.gaps(twin, ideal)
        weights, activations = bench.gaps(outcome.source, twin), bench.gaps(ideal, outcome.quantized)
        unrounded = bench.gaps(outcome.source, ideal)

        ranges = calibration.judge(bench, suspects, twin, from_twin, rest)
        self.add(ranges.findings, ranges.outputs)
        for finding in collapsed_slices(bench, twin, outcome.quantized, from_twin):
            self.add([finding], [finding.subject])
        self.located = False
        for name, gap in from_source.items():
            parts = {"twin": from_twin, "weights": weights, "activations": activations, "unexplained": rest}
            self.result.figures[name] = {f"{key}_sqnr_db": rounded(gaps[name].sqnr, 2) for key, gaps in parts.items()}
            if gap.count and not gap.not_finite:
                # Unrounding can go wrong where a range stood in for an operator, but then the model as it is agrees.
                nearest = min(rest[name], from_twin[name], key=lambda gap: (gap.not_finite, gap.error))
                found = self.judge(name, nearest, weights[name], activations[name], unrounded[name])
                if found is None and is_ruined(gap) and name not in self.result.failing:
                    found = _ruined(name, gap, weights[name], weights_failed)
                self.add([found] if found else [], [name])

    def add(self, findings: list[Finding], outputs: list[str]) -> None:
        self.result.findings += findings
        if any(finding.severity is Severity.ERROR for finding in findings):
            self.result.failing.update(outputs)

    def twin_draft(self) -> Draft:
        return Draft(self.bench.source, self.bench.runtime.new_path(), self.replacements.arrays)

    def run_twin(self, source: Run) -> Run:
        doubts, (arrays, undecoded) = self.result.doubts, self.replacements
        if undecoded:
            doubts.append(f"the twin lacks {plural(len(undecoded), 'quantized weight')}, such as {undecoded[0]}")
        if added := _approximations(self.bench.source, self.bench.quantized):
            doubts.append(f"the quantizer approximated a function by {added.label} ({added.op})")
        try:
            return self.bench.run(self.twin_draft().write()) if arrays else source
        except (RunFailure, *DECODE_ERRORS) as error:
            doubts.append(f"the twin cannot be run: {error}")
            self.replacements = self.replacements._replace(arrays={})
            return source

    def run_unrounded(self, quantized: Run) -> tuple[Run, list[calibration.Suspect]]:
        bench = self.bench
        try:
            model = unround(bench.quantized, bench.source, bench.runtime.new_path())
            if model.left:
                self.result.doubts.append(f"the rounding at {model.left[0].label} cannot be taken out")
            return calibration.run_gauged(bench, model) if model.changed else (quantized, [])
        except (RunFailure, *DECODE_ERRORS) as error:
            self.result.doubts.append(f"the model cannot be run without its rounding: {error}")
            return quantized, []

    def judge(self, name: str, rest: Gap, weights: Gap, activations: Gap, unrounded: Gap) -> Finding | None:
        """The rest may be as large as the activations' rounding, since an approximation that small does no harm."""
        bench, result = self.bench, self.result
        allowed = activations.error + negligible(rest) * (ONE_BIT if _computes_in_half(bench.quantized) else 1)
        if not rest.error > allowed:
            return None
        node = None
        if not self.located:
            self.located = True
            node = locate.from_source(bench, locate.Symptom(name, rest), self.twin_draft(), rounded=False)
        cost = f"rounding the activations explains {in_db(activations)}" if activations.error else "it should be equal"
        message = f"it is {in_db(rest)} from the twin, the source with the same weights, but {cost}{locate.said(node)}"
        if result.doubts:
            result.undecided = True
            doubt = result.doubts[0]
        elif unrounded.error <= weights.error:
            doubt = "it is nearer to the source than the twin is"
        elif rest.error < MATERIAL * weights.error:
            doubt = f"the weights cost far more ({in_db(weights)})"
        elif (bench.generated or rest.discrete) and not is_gross(rest, allowed):
            doubt = "near ties may fall either way" if rest.discrete else "the inputs were made up"
        else:
            return rules.OUTPUT_DIVERGES.at(name, message)
        return rules.OUTPUT_UNEXPLAINED.at(name, f"{message}; no fault is shown, since {doubt}")


def _ruined(name: str, gap: Gap, weights: Gap, weights_failed: bool) -> Finding:
    message = (
        f"it is {in_db(gap)} from the source (cosine {gap.cosine:.3f}); the weights alone make it {in_db(weights)}"
    )
    if weights_failed and is_ruined(weights):
        return rules.OUTPUT_RUINED.at(name, message, "Mend what the `weights` step found.", Severity.ERROR)
    return rules.OUTPUT_RUINED.at(name, message)


def _computes_in_half(model: OnnxModel) -> bool:
    """That rounding is in every operator and cannot be taken out, so it gets one more bit."""
    return any(tensor.dtype is dtypes.FLOAT16 for tensor in model.tensors)


def _approximations(source: OnnxModel, quantized: OnnxModel) -> Node | None:
    had, has = ([node for node in model.nodes if node.op in _APPROXIMATIONS] for model in (source, quantized))
    return has[0] if len(has) > len(had) and quantized.proto.producer_name.startswith("quark") else None
