"""The quantized model against its twin: does it compute anything that its weights and its precision do not explain?"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from validator.formats.onnx.checks.outputs import wording
from validator.formats.onnx.checks.outputs.allowance import (
    RUINED_SHARE,
    arithmetic_error,
    computes_in_half,
    is_gross,
    is_ruined,
    negligible_error,
)
from validator.formats.onnx.checks.outputs.breakdown import Breakdown, Parts
from validator.formats.onnx.checks.outputs.calibration import check_ranges
from validator.formats.onnx.checks.outputs.collapse import collapsed_slices
from validator.formats.onnx.file.model import Node, OnnxModel
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.runtime import locate
from validator.formats.onnx.runtime.bench import Bench, Run
from validator.formats.onnx.runtime.decoded import uncorrected_biases
from validator.formats.onnx.runtime.unrounded import unround
from validator.formats.onnx.schemes import operator_of
from validator.formats.onnx.schemes.site import Family
from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.runners.failures import RunFailure
from validator.runners.metrics import Difference, Differences, decibels
from validator.steps.outputs.outcome import Outcome
from validator.steps.outputs.thresholds import (
    ONE_BIT,
)
from validator.tensors.dtypes import DType

# A residual under this share of the weights' error moves the output's SQNR by less than half a decibel, and whether it
# moves it towards the source or away is then chance.
MATERIAL_SHARE = 0.1


class TwinVerdict(NamedTuple):
    outcome: Outcome
    is_undecided: bool
    """The caveats kept an output from being judged."""


class _Excuse(NamedTuple):
    """Why a residual above the allowance shows no fault, and how much it then matters."""

    reason: str
    severity: Severity = Severity.WARNING


def check_against_twin(bench: Bench, breakdown: Breakdown, quantized: Run, *, weights_failed: bool) -> TwinVerdict:
    twin = breakdown.twin.outputs
    unrounded = breakdown.unrounded
    outcome = check_ranges(bench, unrounded.ranges, twin if unrounded.may_lack_clamp else unrounded.outputs)
    from_twin = {name: parts.from_twin for name, parts in breakdown.parts.items()}
    outcome += Outcome.of(collapsed_slices(bench, twin, quantized, from_twin))

    residuals = _Residuals(bench, breakdown, weights_failed=weights_failed)
    findings = [
        residuals.check_output(name, parts, has_failed=name in outcome.failing)
        for name, parts in breakdown.parts.items()
        if parts.total.count and not parts.total.not_finite
    ]
    return TwinVerdict(outcome + Outcome.of(filter(None, findings)), residuals.is_undecided)


def ruined_output(name: str, total: Difference, cause: str, *, weights_failed: bool) -> Finding:
    """Report an output of which little is left. `cause` is appended to the message unless the weights failed."""
    message = f"it is {wording.distance(total)} from the source, with a cosine of {total.cosine:.3f}"
    if weights_failed:
        return rules.OUTPUT_RUINED.at(name, message, "Fix what the `weights` step found.", Severity.ERROR)
    return rules.OUTPUT_RUINED.at(name, message + cause)


class _Residuals:
    def __init__(self, bench: Bench, breakdown: Breakdown, *, weights_failed: bool) -> None:
        self.is_undecided = False
        self._bench = bench
        self._breakdown = breakdown
        self._weights_failed = weights_failed
        self._has_searched = False

    def check_output(self, name: str, parts: Parts, *, has_failed: bool) -> Finding | None:
        if not is_ruined(parts.total):
            return self._check_residual(name, parts)
        if not self._weights_failed:
            finding = self._check_residual(name, parts)
            if has_failed or (finding and finding.severity is not Severity.NOTE):
                return finding
        costliest = "weights" if parts.weights.error > parts.activations.error else "activations"
        cause = f"; the precision of the {costliest} costs the most"
        return ruined_output(name, parts.total, cause, weights_failed=self._weights_failed)

    def _check_residual(self, name: str, parts: Parts) -> Finding | None:
        residual = parts.residual
        allowed = self._allowed_error(parts)
        if not residual.error > allowed:
            return None
        message = f"it is {wording.distance(residual)} from the twin (the source with the same weights)"
        if not residual.is_labels:
            explained = f"{decibels(residual.signal, allowed):.1f} dB" if allowed else "exact"
            message += f", where precision accounts for {explained}"
        if excuse := self._bias_correction(name, parts, allowed):
            return _unexplained(name, message, excuse)
        message += wording.first_divergence(self._locate_once(name, residual))
        if excuse := self._excuse(parts):
            return _unexplained(name, message, excuse)
        return rules.OUTPUT_DIVERGES.at(name, message)

    def _allowed_error(self, parts: Parts) -> float:
        """The residual may be as large as the activations' rounding: an approximation that small does no harm."""
        allowed = parts.activations.error
        if not self._breakdown.unrounded.may_lack_clamp:
            # Ranges that cut off the wrong values of a faulty graph pass for costly rounding. So unless the unrounded
            # model may itself be at fault, rounding is credited with half of the distance from the twin at most.
            allowed = min(allowed, parts.from_twin.error / 2)
        if self._breakdown.twin.weights.is_approximate:
            # Tuned biases and fitted rescales make up for the weights' error, or share their format.
            allowed += parts.weights.error
        allowed = min(allowed, RUINED_SHARE * parts.residual.signal)
        return allowed + arithmetic_error(parts.residual, self._bench.quantized)

    def _locate_once(self, name: str, residual: Difference) -> Node | None:
        if self._has_searched:
            return None
        self._has_searched = True
        noise = 0.0
        if self._breakdown.caveats:  # sound layers then differ too, so only an error near the output's counts
            noise = min(residual.share_of_signal(residual.error), 1) / ONE_BIT**2
        twin = self._bench.draft(self._breakdown.source, self._breakdown.twin.weights.values)
        return locate.layer_in_source(self._bench, locate.Symptom(name, residual, noise), twin, keep_rounding=False)

    def _bias_correction(self, name: str, parts: Parts, allowed: float) -> _Excuse | None:
        """Excuse a residual that vanishes once the correction of the biases is undone.

        Bias correction estimates the mean error of each layer, and its estimate can cost more than the error did. A
        cost that is grossly above all that quantization loses is no correction.
        """
        quantization_error = parts.weights.error + parts.activations.error + negligible_error(parts.residual)
        if self._weights_failed or is_gross(parts.residual, quantization_error):
            return None
        uncorrected = self._without_bias_correction.get(name)
        if uncorrected is None or not uncorrected.count or uncorrected.error > allowed:
            return None
        reason = f"the quantizer corrected the biases, and with the source's it is {wording.distance(uncorrected)}"
        if parts.residual.error > ONE_BIT**2 * quantization_error:
            return _Excuse(f"{reason}: quantize again without bias correction")
        return _Excuse(reason, Severity.NOTE)

    @cached_property
    def _without_bias_correction(self) -> Differences:
        """The unrounded model with the source's biases, from the twin. Empty if the biases were not corrected."""
        bench = self._bench
        biases = uncorrected_biases(self._breakdown.source, bench.quantized)
        if not biases:
            return {}
        try:
            model = unround(bench.draft(bench.quantized, biases), bench.source)
            return bench.differences(self._breakdown.twin.outputs, bench.run(model.draft.write()))
        except (RunFailure, *DECODE_ERRORS):
            return {}

    def _excuse(self, parts: Parts) -> _Excuse | None:
        residual = parts.residual
        if self._caveats_may_explain(residual):
            self.is_undecided = True
            return _Excuse(self._breakdown.caveats[0])
        if parts.unrounded.error <= parts.weights.error:
            return _Excuse("it is nearer to the source than the twin is", Severity.NOTE)
        if residual.error < MATERIAL_SHARE * parts.weights.error:
            return _Excuse(f"the weights cost far more ({wording.distance(parts.weights)})")
        if is_gross(residual, parts.activations.error + negligible_error(residual)):
            return None
        if self._bench.is_generated:
            return _Excuse("the inputs were made up")
        if residual.is_labels:
            return _Excuse("near ties may fall either way")
        if computes_in_half(self._bench.quantized):
            return _Excuse("some graphs amplify the rounding of float16")
        return None

    def _caveats_may_explain(self, residual: Difference) -> bool:
        if self._breakdown.unrounded.caveats:
            return True
        # Weights that the twin lacks can account for much, but at eight bits not for half of the output.
        is_beyond_weights = is_ruined(residual) and not _has_coarse_weights(self._bench.quantized)
        return bool(self._breakdown.twin.caveats) and not is_beyond_weights


def _unexplained(name: str, message: str, excuse: _Excuse) -> Finding:
    message = f"{message}; no fault is shown, since {excuse.reason}"
    return rules.OUTPUT_UNEXPLAINED.at(name, message, severity=excuse.severity)


def _has_coarse_weights(model: OnnxModel) -> bool:
    """Whether some weight may have fewer than eight bits of precision."""
    families = {operator.family for node in model.nodes if (operator := operator_of(node))}
    if families & {Family.WEIGHT_ONLY, Family.BLOCK_FLOAT}:
        return True
    return any(_is_coarse(tensor.dtype) for tensor in model.tensors)


def _is_coarse(dtype: DType) -> bool:
    is_float8 = dtype.narrow and dtype.bits == 8
    return is_float8 or 0 < dtype.bits < 8
