"""From an assessed operand to its class in the ledger, and to a finding if it calls for one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from validator.formats.onnx.checks.weights import allowances, biases
from validator.formats.onnx.checks.weights.assessment import (
    Assessment,
    Measured,
    Unmeasured,
    label_of,
    rounding_powers,
)
from validator.formats.onnx.graph.constants import DECODE_ERRORS, is_neutral
from validator.formats.onnx.match.counterparts import Counterparts
from validator.formats.onnx.match.matching import Match
from validator.formats.onnx.match.operands import Operand, Role
from validator.rules import weights as rules
from validator.tensors.dtypes import FLOAT
from validator.tensors.lazy import release_buffers
from validator.weights import outcomes, thresholds
from validator.weights.causes import Cause, Diagnosis
from validator.weights.decide import decide
from validator.weights.describe import locate
from validator.weights.ledger import Class
from validator.weights.measure import GridComparison, sqnr
from validator.weights.outcomes import Outcome
from validator.weights.pair import Certainty, WeightPair, is_matrix
from validator.weights.peers import Peers
from validator.weights.verdict import State

_RESCALED = ("equalized", "smoothed")
# Values. A shorter bias can match another layer's, or a rearrangement of itself, by chance.
MIN_DIAGNOSED_BIAS = 16
# Values. A shorter constant of a norm may be a shape or an epsilon rather than a gain.
MIN_GAIN = 6


class Rulings:
    """Rules on each operand in the light of all the others."""

    def __init__(self, pairs: Counterparts, results: Sequence[Assessment]) -> None:
        self.pairs = pairs
        self.results = results
        self.measured = [result for result in results if isinstance(result, Measured)]
        self.peers = Peers(self.measured)

    def rule(self, result: Assessment) -> Outcome:
        try:
            if isinstance(result, Unmeasured):
                return self._unmeasured(result)
            if outcomes.stands(result.verdict, self.peers):
                return _sound(result)
            return self._unsound(result)
        except DECODE_ERRORS as error:
            return Outcome(Class.UNVERIFIED, f"it cannot be decoded: {error}")
        finally:
            release_buffers()

    def _unmeasured(self, result: Unmeasured) -> Outcome:
        operand = result.operand
        name = operand.source.stored.name
        if result.is_misshapen and operand.match and operand.match.certain:
            message = f"{locate(name, label_of(operand))}{result.reason}"
            return Outcome(Class.WRONG, finding=rules.WEIGHT_MISMATCH.at(name, message))
        is_missing_vector = operand.found is None and not is_matrix(operand.source.shape)
        if is_missing_vector and (reader := _reader_of_vector(operand)):
            if not operand.also and is_neutral(operand.source):
                return Outcome(Class.EXPLAINED, "merged")
            if not self._could_have_moved(operand.source.size):
                message = f"{reader} reads it in the source, but no tensor of the quantized model can hold it"
                return Outcome(Class.WRONG, finding=rules.TENSOR_MISSING.at(name, message))
        return Outcome(Class.UNVERIFIED, result.reason)

    def _could_have_moved(self, size: int) -> bool:
        """Whether a vector can have moved: into a layer that nothing accounts for, or into another tensor."""
        if not size or self._some_tensor_changed_throughout:
            return True
        return any(spare % size == 0 for spare in self._spare_sizes)

    @cached_property
    def _some_tensor_changed_throughout(self) -> bool:
        changed = (result for result in self.measured if result.has_failed or result.explanation in _RESCALED)
        return any(not result.verdict.local for result in changed)

    @cached_property
    def _spare_sizes(self) -> set[int]:
        """The sizes of the quantized model's constants that nothing accounts for."""
        matching = self.pairs.matching
        layers = (layer for layer in matching.target.all if layer not in matching.taken)
        spare = [constant for layer in layers for constant in layer.constants]
        return {constant.size for constant in (*spare, *self.pairs.unclaimed)}

    @cached_property
    def _failures(self) -> int:
        return sum(result.has_failed for result in self.measured)

    @cached_property
    def _is_calibrated(self) -> bool:
        return biases.is_calibrated(self.pairs.matching.target)

    @cached_property
    def _layers_not_exact(self) -> set[Match | None]:
        """The layers whose weight is anything but the plain rounding of its source."""
        weights = (result for result in self.results if result.operand.role is Role.WEIGHT)
        return {result.operand.match for result in weights if not _is_exact(result)}

    def _unsound(self, result: Measured) -> Outcome:
        operand = result.operand
        match = operand.match
        pair = result.pair
        if _is_clamped_mask(pair, match):
            return Outcome(Class.EXPLAINED, "mask")
        if operand.role is Role.BIAS and match and biases.is_corrigible(match, self.pairs.matching.target):
            return self._bias(result, pair, match)
        # Codes that round this source identify it; and with no other tensor changed, nothing undoes their scales.
        if result.verdict.other_scales and self._failures == 1:
            pair = replace(pair, match=Certainty.CERTAIN)
        pair = replace(pair, doubt=self._doubt(result))
        return outcomes.unsound_outcome(pair, result.verdict, self.peers, operand.source.tensor.shape)

    def _doubt(self, result: Measured) -> str:
        """Say what in the graph may account for a difference."""
        operand = result.operand
        error = result.verdict.deviation
        if operand.source.parts and error and error.correlation >= thresholds.MIN_CORRELATION:
            return "it is computed from several tensors, which may have been rounded before they were combined"
        if operand.role is Role.WEIGHT or operand.match is None or result.verdict.state is not State.WRONG:
            return ""
        if operand.role is Role.BIAS and operand.match in self._layers_not_exact:
            return "the weight of its layer differs too"
        if allowances.is_beside_rewrite(operand.match, self.pairs.matching):
            return "an optimizer rewrote the arithmetic around it"
        return ""

    def _bias(self, result: Measured, pair: WeightPair, match: Match) -> Outcome:
        """Rule on a bias that a correction may have moved."""
        if biases.is_added_again(result.operand):
            return _added_again(pair.name, match)
        verdict = result.verdict
        shape = result.operand.source.tensor.shape
        weight_changed = match in self._layers_not_exact or result.explanation in _RESCALED
        if diagnosis := biases.fault(pair, verdict, weight_changed=weight_changed) or self._proof(result, pair):
            return outcomes.wrong_outcome(pair, verdict, diagnosis, shape)
        if not (weight_changed or self._is_calibrated):
            if biases.is_gross(verdict) and match.certain:
                return outcomes.wrong_outcome(pair, verdict, Diagnosis(Cause.BIAS_NOT_CALIBRATED), shape)
            return outcomes.doubtful_outcome(pair, verdict, "it moved a little, though nothing was calibrated", shape)
        if verdict.sqnr_db is None or verdict.sqnr_db > 0:
            return Outcome(Class.EXPLAINED, "corrected")
        doubt = "bias correction seldom moves a bias by more than its size"
        return outcomes.doubtful_outcome(pair, verdict, doubt, shape)

    def _proof(self, result: Measured, pair: WeightPair) -> Diagnosis | None:
        """Find a mistake that reproduces a bias which has moved far."""
        if not biases.is_gross(result.verdict) or result.size < MIN_DIAGNOSED_BIAS:
            return None
        diagnosis = self.peers.diagnose(pair, result.verdict)
        return diagnosis if diagnosis.reproduced else None


def _is_exact(result: Assessment) -> bool:
    return isinstance(result, Measured) and result.verdict.exact


def _reader_of_vector(operand: Operand) -> str:
    """Name the layer whose bias or gain this is. Other constants, such as bounds and masks, can go without trace."""
    if operand.match:
        is_bias = operand.match.certain and operand.role is Role.BIAS
        return operand.match.source.node.label if is_bias else ""
    if operand.source.size < MIN_GAIN:
        return ""
    return next((node.label for node in operand.source.stored.consumers if node.op.endswith("Normalization")), "")


def _is_clamped_mask(pair: WeightPair, match: Match | None) -> bool:
    comparison = GridComparison(pair)
    if not comparison.stored.is_float or pair.kept_its_type:
        return False
    return allowances.is_mask(comparison, match.source if match else None)


def _added_again(name: str, match: Match) -> Outcome:
    layer = match.target
    message = f"it is added {len(layer.biases)} times: by {layer.node.label} itself, and by the Add after it"
    hint = "Remove the bias input of that operator, or the Add: the quantizer fused the bias and kept the Add."
    return Outcome(Class.WRONG, finding=rules.WEIGHT_MISMATCH.at(name, message, hint))


def _sound(result: Measured) -> Outcome:
    operand = result.operand
    assert operand.found is not None
    if operand.found.unrounded is not None and not operand.source.is_quantized:
        return _quantized_at_run_time(result)
    outcome = outcomes.sound_outcome(result.verdict, result.explanation)
    if outcomes.is_ruined(outcome) and is_matrix(operand.source.shape):
        return outcomes.ruined_outcome(result.pair, outcome)
    return outcome


def _quantized_at_run_time(result: Measured) -> Outcome:
    """Rule on sound floats by what the graph's own rounding makes of them."""
    found = result.operand.found
    assert found is not None and found.unrounded is not None
    kind = Class.EXPLAINED if result.explanation else Class.QUANTIZED
    outcome = Outcome(kind, result.explanation, sqnr_db=sqnr(*rounding_powers(found)))
    if not (outcomes.is_ruined(outcome) and is_matrix(result.operand.source.shape)):
        return outcome
    rounded = result.operand.frame().found
    pair = replace(result.pair, stored=rounded)
    if rounded.scale is not None:
        floats = found.unrounded.open().values()
        diagnosis = decide(WeightPair(pair.name, floats, FLOAT, found.open())).diagnosis
        if diagnosis.is_known:
            return outcomes.mismatch(pair, diagnosis.sentence, outcome.sqnr_db)
    return outcomes.ruined_outcome(pair, outcome)
