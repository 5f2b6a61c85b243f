"""From a measured operand to its class in the ledger, and to a finding if it calls for one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.weights import allowances, biases
from validator.formats.onnx.checks.weights.assessment import Assessment, rounding_cost
from validator.formats.onnx.graph.constants import DECODE_ERRORS, is_neutral
from validator.formats.onnx.match.counterparts import Counterparts
from validator.formats.onnx.match.matching import Match
from validator.formats.onnx.match.operands import Frame, Operand, Role
from validator.report import Finding
from validator.rules import weights as rules
from validator.tensors.dtypes import FLOAT
from validator.tensors.lazy import Lazy
from validator.weights import diagnose as diagnosis
from validator.weights.decide import FEW, RELATED, State, Verdict, judge
from validator.weights.deviation import BLOCK
from validator.weights.ledger import RUINED_DB, Class
from validator.weights.measure import Comparison

# Causes are looked for in this many wrong tensors, each beside this many other layers: the search is quadratic.
DIAGNOSED = 32
COMPARED = 256
_RESCALED = ("equalized", "smoothed")
_HINTS = {
    diagnosis.CLAMPED: "Keep this node in float32 with the converter's `node_block_list` or `op_block_list`.",
    diagnosis.PERMUTED: "Quantize again; any step that reorders channels must reorder scales and codes together.",
}


class Ruling(NamedTuple):
    verdict: Class
    detail: str = ""
    finding: Finding | None = None
    sqnr_db: float | None = None


def is_matrix(operand: Operand) -> bool:
    return sum(size > 1 for size in operand.source.shape) > 1


def _where(operand: Operand) -> str:
    """The layer, and the counterpart's name if that is another."""
    twin = operand.found.stored.name if operand.found else ""
    parts = [f"in {operand.match.source.node.label}" if operand.match else ""]
    parts.append(f"stored as {twin}" if twin not in ("", operand.source.stored.name) else "")
    return ", ".join(filter(None, parts)) + ": " * any(parts)


class Rulings:
    def __init__(self, pairs: Counterparts, results: Sequence[Assessment]) -> None:
        self.pairs, self.diagnosed = pairs, Counter[Role]()
        self.results = sorted(results, key=lambda result: result.sound)
        measured = [result for result in results if result.verdict and result.operand.role is Role.WEIGHT]
        self.changed = sum(result.verdict is not None and not result.sound for result in results)
        self.mostly_wrong = 2 * sum(r.state is State.WRONG and not r.doubt for r in measured) > max(2, len(measured))

    @cached_property
    def rotated(self) -> bool:
        """Whether most weights differ because a rotation was applied to them all, which we cannot check."""
        unrelated = (
            result
            for result in self.results
            if result.verdict and result.verdict.deviation and result.verdict.deviation.correlation < RELATED
        )
        return self.mostly_wrong and any(allowances.is_rotated(r.compare()[1]) for r in islice(unrelated, DIAGNOSED))

    @cached_property
    def same_checkpoint(self) -> bool:
        """Whether some trained tensor came through bit for bit."""
        kept = (r.operand.source for r in self.results if r.identical and r.operand.source.size >= BLOCK)
        return any(np.ptp(source.open().values().flat(0, BLOCK)) > 0 for source in kept)

    @cached_property
    def calibrated(self) -> bool:
        return biases.is_calibrated(self.pairs.matching.target)

    @cached_property
    def tuned(self) -> set[Match | None]:
        return {r.operand.match for r in self.results if r.state is not State.EXACT and r.operand.role is Role.WEIGHT}

    def rule(self, result: Assessment) -> Ruling:
        try:
            if result.verdict is None:
                return self._unmeasured(result)
            if result.sound and not (result.verdict.unanchored and not self.same_checkpoint):
                return self._sound(result, result.verdict)
            return self._unsound(result, result.verdict)
        except DECODE_ERRORS as error:
            return Ruling(Class.UNVERIFIED, f"it cannot be decoded: {error}")

    def _unmeasured(self, result: Assessment) -> Ruling:
        operand, name = result.operand, result.operand.source.stored.name
        certain = operand.match is not None and operand.match.certain
        if certain and result.proven:
            return Ruling(Class.WRONG, "", rules.WEIGHT_MISMATCH.at(name, f"{_where(operand)}{result.reason}"))
        if operand.found is None and not is_matrix(operand) and (reader := self._reader(operand)):
            if not operand.also and is_neutral(operand.source):
                return Ruling(Class.EXPLAINED, "merged")
            if not self._could_hide(operand.source.size):
                message = f"{reader} reads it in the source, but no tensor of the quantized model can hold it"
                return Ruling(Class.WRONG, "", rules.TENSOR_MISSING.at(name, message))
        return Ruling(Class.UNVERIFIED, result.reason)

    @staticmethod
    def _reader(operand: Operand) -> str:
        """The layer whose bias or gain this is. Other constants, such as bounds and masks, can go without trace."""
        if operand.match:
            return operand.match.source.node.label if operand.match.certain and operand.role is Role.BIAS else ""
        readers = operand.source.stored.consumers if operand.source.size >= biases.ENOUGH else []
        return next((node.label for node in readers if node.op.endswith("Normalization")), "")

    @cached_property
    def _hiding_places(self) -> set[int] | None:
        """The sizes of the constants that nothing accounts for; None if other tensors changed throughout."""
        if any(r.verdict and not r.verdict.local and (not r.sound or r.how in _RESCALED) for r in self.results):
            return None
        pairs = self.pairs.matching
        spare = (constant for layer in pairs.target.all if layer not in pairs.taken for constant in layer.constants)
        return {constant.size for constant in (*spare, *self.pairs.unclaimed)}

    def _could_hide(self, size: int) -> bool:
        """Whether a vector can have moved: into a layer that nothing accounts for, or into another tensor."""
        return self._hiding_places is None or not size or any(place % size == 0 for place in self._hiding_places)

    def _sound(self, result: Assessment, verdict: Verdict) -> Ruling:
        operand, quality = result.operand, verdict.sqnr_db
        assert operand.found is not None
        simulated = operand.found.unrounded is not None and not operand.source.is_quantized
        if result.identical and not simulated:
            return Ruling(Class.EXPLAINED, result.how) if result.how else Ruling(Class.IDENTICAL)
        if simulated:
            quality = rounding_cost(operand.found)
        ruling = Ruling(Class.EXPLAINED if result.how else Class.QUANTIZED, result.how, None, quality)
        if quality is None or quality >= RUINED_DB or not is_matrix(operand):
            return ruling
        name, frame = operand.source.stored.name, operand.frame()
        if simulated and frame.found.scale and operand.found.unrounded:
            floats = operand.found.unrounded.open().values()
            if cause := judge(Comparison(operand.found.open(), floats)).cause:
                return Ruling(Class.WRONG, "", rules.WEIGHT_MISMATCH.at(name, f"{_where(operand)}{cause}"), quality)
        if operand.role is Role.WEIGHT and self._erased(frame):
            message = (
                f"{_where(operand)}the whole tensor decodes to zero, though the source is not: its scale is too large"
            )
            return Ruling(Class.WRONG, "", rules.WEIGHT_MISMATCH.at(name, message), quality)
        return ruling._replace(finding=rules.WEIGHT_RUINED.at(name, f"{_where(operand)}its SQNR is {quality:.1f} dB"))

    @staticmethod
    def _erased(frame: Frame) -> bool:
        """Quantizers put a floor under their scales, so weights near float32's epsilon may round to nothing."""
        if any(chunk.any() for chunk in frame.found.values().chunks()):
            return False
        return any(abs(chunk).max() > 256 * FLOAT.roundoff for chunk in frame.expected.chunks())

    def _unsound(self, result: Assessment, verdict: Verdict) -> Ruling:
        operand, match = result.operand, result.operand.match
        comparison = result.rescaled or result.compare()[1]
        converted = comparison.found.grid.dtype is not operand.source.tensor.dtype
        if converted and comparison.found.is_float and allowances.is_mask(comparison, match.source if match else None):
            return Ruling(Class.EXPLAINED, "mask")
        if operand.role is Role.BIAS and match and biases.is_corrigible(match, self.pairs.matching.target):
            return self._bias(result, verdict, comparison)
        cause = self._diagnose(result, verdict, comparison)
        # A cause that reproduces the stored values is proof.
        proven = cause not in ("", verdict.cause) and match is not None and match.certain
        # So are exact parts, unless equalization may be at work, which leaves some channels as they were.
        proven = proven or (verdict.local and not result.doubt)
        doubt = "" if proven else self._doubt(result, verdict)
        if not doubt:
            checkpoint = self.mostly_wrong and not proven and "checkpoint" not in cause
            cause = "most layers differ, as if it was made from another checkpoint" if checkpoint else cause
            return self._wrong(result, verdict, comparison, cause or verdict.cause)
        return self._doubtful(result, verdict, comparison, doubt)

    def _doubt(self, result: Assessment, verdict: Verdict) -> str:
        match = result.operand.match
        # Codes that round this source identify it; and with no other tensor changed, nothing undoes their scales.
        identified = verdict.other_scales and self.changed == 1
        if (match is None or not match.certain) and not identified:
            return "its counterpart was only guessed, from a name or the order of layers"
        if result.doubt:
            return result.doubt
        if result.operand.source.parts and verdict.deviation and verdict.deviation.correlation >= RELATED:
            return "it is computed from several tensors, which may have been rounded before they were combined"
        if verdict.state is not State.WRONG:
            return "it is near its source, but tuning and a slightly different checkpoint would look alike"
        if self.rotated:
            return "the model's weights were rotated, as by QuaRot"
        if result.operand.role is Role.BIAS and match in self.tuned:
            return "the weight of its layer differs too"
        if match and result.operand.role is not Role.WEIGHT and allowances.beside_rewrite(match, self.pairs.matching):
            return "an optimizer rewrote the arithmetic around it"
        return ""

    def _bias(self, result: Assessment, verdict: Verdict, comparison: Comparison) -> Ruling:
        operand, match = result.operand, result.operand.match
        assert match is not None
        if biases.is_added_again(operand):
            count, label = len(match.target.biases), match.target.node.label
            message = f"it is added {count} times: by {label} itself, and by the Add after it"
            hint = "Remove the bias input of that operator, or the Add: the quantizer fused the bias and kept the Add."
            return Ruling(Class.WRONG, "", rules.WEIGHT_MISMATCH.at(operand.source.stored.name, message, hint))
        tuned = match in self.tuned or result.how in _RESCALED
        cause = biases.fault(verdict, comparison, tuned)
        gross = verdict.deviation is not None and verdict.deviation.noise > FEW * verdict.deviation.signal
        if cause is None and gross and operand.source.size >= BLOCK // 2:
            found = self._diagnose(result, verdict, comparison)
            cause = found if found not in ("", verdict.cause) else None
        if cause is not None:
            return self._wrong(result, verdict, comparison, cause)
        if not (tuned or self.calibrated):
            if gross and match.certain:
                return self._wrong(result, verdict, comparison, "no bias correction runs without calibration")
            return self._doubtful(result, verdict, comparison, "it moved a little, though nothing was calibrated")
        if verdict.sqnr_db is None or verdict.sqnr_db > 0:
            return Ruling(Class.EXPLAINED, "corrected")
        return self._doubtful(result, verdict, comparison, "bias correction seldom moves a bias by more than its size")

    def _diagnose(self, result: Assessment, verdict: Verdict, comparison: Comparison) -> str:
        self.diagnosed[result.operand.role] += 1
        if self.diagnosed[result.operand.role] > DIAGNOSED:
            return ""
        return diagnosis.diagnose(verdict, comparison, self._others(result.operand, comparison))

    @staticmethod
    def _doubtful(result: Assessment, verdict: Verdict, comparison: Comparison, doubt: str) -> Ruling:
        operand = result.operand
        what = diagnosis.describe(verdict, comparison, operand.source.tensor.shape)
        finding = rules.WEIGHT_UNEXPLAINED.at(operand.source.stored.name, f"{_where(operand)}{what}; {doubt}")
        return Ruling(Class.UNVERIFIED, doubt, finding if operand.source.size > 1 else None, verdict.sqnr_db)

    @staticmethod
    def _wrong(result: Assessment, verdict: Verdict, comparison: Comparison, cause: str) -> Ruling:
        operand, found = result.operand, comparison.found
        kept = found.is_float and found.grid.dtype is operand.source.tensor.dtype
        comparable = kept and not operand.how and not result.how and not result.rescaled
        bits = diagnosis.differing_bits(found.codes, comparison.expected) if comparable else None
        what = diagnosis.describe(verdict, comparison, operand.source.tensor.shape, bits)
        rule = rules.TENSOR_CHANGED if kept else rules.WEIGHT_MISMATCH
        message = f"{_where(operand)}{what}" + (f". Cause: {cause}" if cause else "")
        return Ruling(Class.WRONG, "", rule.at(operand.source.stored.name, message, _HINTS.get(cause)), verdict.sqnr_db)

    def _others(self, operand: Operand, comparison: Comparison) -> Iterator[tuple[str, Lazy]]:
        """What the other layers of this shape should hold, the unsound ones first."""
        alike = (
            result.operand
            for result in self.results
            if result.verdict and result.operand.source.size == operand.source.size > 1
            if result.operand.source.stored is not operand.source.stored
        )
        for other in islice(alike, COMPARED):
            expected = other.frame().expected
            if expected.shape == comparison.found.shape:
                yield other.source.stored.name, expected
