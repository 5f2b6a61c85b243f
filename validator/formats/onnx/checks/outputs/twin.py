"""The second comparison: the quantized model against its twin, the source with the decoded weights put in.

The error of an output has three parts, each measured by a run: what the weights cost (source to twin), what rounding
the activations costs (the quantized model with and without it), and a rest, which is zero in a sound model.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from validator.formats.onnx.checks.outputs import calibration, locate
from validator.formats.onnx.checks.outputs.allowance import (
    ONE_BIT,
    RUINED,
    clearly_worse,
    in_db,
    is_gross,
    is_ruined,
    negligible,
)
from validator.formats.onnx.checks.outputs.bench import Bench, Gaps, Outcome, Run
from validator.formats.onnx.checks.outputs.bounds import sqnr_fact
from validator.formats.onnx.checks.outputs.collapse import collapsed_slices
from validator.formats.onnx.checks.outputs.decoded import decoded_weights
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.runtime.metrics import Gap, decibels
from validator.formats.onnx.runtime.process import RunFailure
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.runtime.unrounded import unround
from validator.formats.onnx.schemes import operator_of
from validator.formats.onnx.schemes.site import Family
from validator.report import Finding, Severity, plural
from validator.rules import outputs as rules
from validator.tensors import dtypes

# A rest under a tenth of the weights' error moves the output's SQNR by less than half a decibel, and whether it moves
# it towards the source or away is then chance.
MATERIAL = 0.1
# What Quark's options for NPUs and for equalization replace, and by what.
_SUBSTITUTES = {"Sigmoid": "HardSigmoid", "Clip": "Relu", "Softmax": "Floor"}
_FIGURES = ("twin", "weights", "activations", "unexplained")


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)
    failing: set[str] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)
    """Why the twin or the unrounded model is not exact."""
    undecided: bool = False
    """The doubts kept an output from being judged."""
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)


class Parts(NamedTuple):
    """One output's error, taken apart."""

    total: Gap
    """The quantized model from the source."""
    twin: Gap
    """The quantized model from the twin."""
    weights: Gap
    """The twin from the source."""
    activations: Gap
    """The quantized model from itself unrounded."""
    unexplained: Gap
    """The unrounded model from the twin."""
    unrounded: Gap
    """The unrounded model from the source."""

    @property
    def rest(self) -> Gap:
        """Unrounding goes wrong if a range stood in for an operator unnoticed, but the model as it is then agrees."""
        return min(self.unexplained, self.twin, key=lambda gap: gap.error)


def compare(bench: Bench, outcome: Outcome, total: Gaps, weights_failed: bool) -> Result:
    return _Comparison(bench, outcome, total, weights_failed).result


class _Comparison:
    def __init__(self, bench: Bench, outcome: Outcome, total: Gaps, weights_failed: bool) -> None:
        self.bench, self.result = bench, Result()
        self.located = self.guessed = False
        self.replacements = decoded_weights(bench.source, bench.quantized)
        twin, weights = self.run_twin(outcome.source, total)
        self.weight_doubts = len(self.result.doubts)
        ideal, suspects = self.run_unrounded(outcome.quantized)
        from_twin, unexplained = bench.gaps(twin, outcome.quantized), bench.gaps(twin, ideal)
        activations, unrounded = bench.gaps(ideal, outcome.quantized), bench.gaps(outcome.source, ideal)

        self.add(*calibration.judge(bench, suspects, twin if self.guessed else ideal))
        for finding in collapsed_slices(bench, twin, outcome.quantized, from_twin):
            self.add([finding], [finding.subject])
        for name in bench.outputs:
            parts = Parts(*(gaps[name] for gaps in (total, from_twin, weights, activations, unexplained, unrounded)))
            self.result.figures[name] = {f"{key}_sqnr_db": sqnr_fact(getattr(parts, key)) for key in _FIGURES}
            if parts.total.count and not parts.total.not_finite:
                found = _ruined(name, parts, True) if weights_failed else None
                found = found or self.judge(name, parts)
                if name not in self.result.failing and (found is None or found.severity is Severity.NOTE):
                    found = _ruined(name, parts, False) or found
                self.add([found] if found else [], [name])

    def add(self, findings: list[Finding], outputs: list[str]) -> None:
        self.result.findings += findings
        if any(finding.severity is Severity.ERROR for finding in findings):
            self.result.failing.update(outputs)

    def twin_draft(self) -> Draft:
        return Draft(self.bench.source, self.bench.runtime.new_path(), self.replacements.arrays)

    def run_twin(self, source: Run, total: Gaps) -> tuple[Run, Gaps]:
        """The twin and its distance from the source, which stands in for a twin that cannot be right."""
        bench, doubts, (arrays, undecoded, _) = self.bench, self.result.doubts, self.replacements
        if undecoded:
            doubts.append(f"the twin lacks {plural(len(undecoded), 'quantized weight')}, such as {undecoded[0]}")
        try:
            twin = bench.run(self.twin_draft().write()) if arrays else source
            gaps = bench.gaps(source, twin)
            if not any(clearly_worse(gap, total[name]) for name, gap in gaps.items()):
                return twin, gaps
            doubts.append("the decoded weights do worse in the source's graph than the quantized model does")
        except (RunFailure, *DECODE_ERRORS) as error:
            doubts.append(f"the twin cannot be run: {error}")
        self.replacements = self.replacements._replace(arrays={})
        return source, bench.gaps(source, source)

    def run_unrounded(self, quantized: Run) -> tuple[Run, list[calibration.Suspect]]:
        bench, doubts = self.bench, self.result.doubts
        if added := _substitute(bench.source, bench.quantized):
            doubts.append(f"Quark put {added} in the place of another function, as some of its options do")
        try:
            model = unround(bench.quantized, bench.source, bench.runtime.new_path())
            self.guessed = model.guessed
            if model.left:
                doubts.append(f"the rounding at {model.left[0].label} cannot be taken out")
            run, suspects = calibration.run_gauged(bench, model) if model.changed else (quantized, [])
            if not any(gap.not_finite for gap in bench.gaps(quantized, run).values()):
                return run, suspects
            doubts.append("without its rounding the model gives NaN or infinity")
        except (RunFailure, *DECODE_ERRORS) as error:
            doubts.append(f"the model cannot be run without its rounding: {error}")
        return quantized, []

    def allowed(self, parts: Parts) -> float:
        """The rest may be as large as the activations' rounding, since an approximation that small does no harm.

        Tuned biases and fitted rescales make up for the weights' error, or share their format, so they are of its size.
        """
        # Ranges that cut off the wrong values of a faulty graph pass for costly rounding. So unless the unrounded model
        # may itself be at fault, rounding is credited with half of the distance from the twin at most.
        rounding = min(parts.activations.error, math.inf if self.guessed else parts.twin.error / 2)
        rounding += parts.weights.error * self.replacements.estimated
        floor = negligible(parts.rest) * (ONE_BIT if _computes_in_half(self.bench.quantized) else 1)
        return min(rounding, RUINED * parts.rest.signal) + floor

    def judge(self, name: str, parts: Parts) -> Finding | None:
        bench, rest, allowed = self.bench, parts.rest, self.allowed(parts)
        if not rest.error > allowed:
            return None
        node = None
        if not self.located:
            self.located = True
            # With doubts, sound layers differ too, by their rounding: only one near the output's error counts.
            noise = min(rest.error / (rest.signal or math.inf), 1) / ONE_BIT**2 if self.result.doubts else 0.0
            node = locate.from_source(bench, locate.Symptom(name, rest, noise), self.twin_draft(), rounded=False)
        explained = "exact" if allowed == 0 else f"{decibels(rest.signal, allowed):.1f} dB"
        message = f"it is {in_db(rest)} from the twin (the source with the same weights)"
        message += f"{'' if rest.discrete else f', where precision accounts for {explained}'}{locate.said(node)}"
        doubt = self.doubt(parts)
        if doubt is None:
            return rules.OUTPUT_DIVERGES.at(name, message)
        return rules.OUTPUT_UNEXPLAINED.at(name, f"{message}; no fault is shown, since {doubt[0]}", severity=doubt[1])

    def doubt(self, parts: Parts) -> tuple[str, Severity] | None:
        """Why a rest above the allowance shows no fault, and how much it then matters."""
        bench, doubts, rest = self.bench, self.result.doubts, parts.rest
        # Weights that the twin lacks can account for much, but at eight bits not for half of the output.
        if doubts and not (len(doubts) == self.weight_doubts and is_ruined(rest) and not _is_coarse(bench.quantized)):
            self.result.undecided = True
            return doubts[0], Severity.WARNING
        if parts.unrounded.error <= parts.weights.error:
            return "it is nearer to the source than the twin is", Severity.NOTE
        if rest.error < MATERIAL * parts.weights.error:
            return f"the weights cost far more ({in_db(parts.weights)})", Severity.WARNING
        for applies, why in (
            (bench.generated, "the inputs were made up"),
            (rest.discrete, "near ties may fall either way"),
            (_computes_in_half(bench.quantized), "some graphs amplify the rounding of float16"),
        ):
            if applies and not is_gross(rest, parts.activations.error + negligible(rest)):
                return why, Severity.WARNING
        return None


def _ruined(name: str, parts: Parts, weights_failed: bool) -> Finding | None:
    if not is_ruined(parts.total):
        return None
    message = f"it is {in_db(parts.total)} from the source, with a cosine of {parts.total.cosine:.3f}"
    if weights_failed:
        return rules.OUTPUT_RUINED.at(name, message, "Mend what the `weights` step found.", Severity.ERROR)
    cause = "weights" if parts.weights.error > parts.activations.error else "activations"
    return rules.OUTPUT_RUINED.at(name, f"{message}; the precision of the {cause} costs the most")


def _computes_in_half(model: OnnxModel) -> bool:
    """That rounding is in every operator, and cannot be taken out."""
    return any(tensor.dtype is dtypes.FLOAT16 for tensor in model.tensors)


def _is_coarse(model: OnnxModel) -> bool:
    """Some weight may have fewer than eight bits of precision."""
    families = {operator.family for node in model.nodes if (operator := operator_of(node))}
    narrow = any(
        0 < tensor.dtype.bits < 8 or (tensor.dtype.narrow and tensor.dtype.bits == 8) for tensor in model.tensors
    )
    return narrow or bool(families & {Family.WEIGHT_ONLY, Family.BLOCK_FLOAT})


def _substitute(source: OnnxModel, quantized: OnnxModel) -> str | None:
    had, has = (Counter(node.op for node in model.nodes) for model in (source, quantized))
    found = (new for old, new in _SUBSTITUTES.items() if has[old] < had[old] and has[new] > had[new])
    return next(found, None) if quantized.proto.producer_name.startswith("quark") else None
