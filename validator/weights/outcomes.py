"""From a tensor's verdict, its excuse and what its peers add, to its class in the ledger and its finding."""

from __future__ import annotations

from dataclasses import dataclass, replace

from validator.report import Finding, Severity
from validator.rules import weights as rules
from validator.weights import thresholds
from validator.weights.causes import Cause, Diagnosis
from validator.weights.correspond import Counterpart, Unpaired
from validator.weights.decide import MAY_BE_TUNED, decide
from validator.weights.describe import describe, locate
from validator.weights.diagnose import decodes_to_zero, evident_fault
from validator.weights.excuse import RESCALED, Excuse, Grounds
from validator.weights.pair import Certainty, WeightPair
from validator.weights.peers import Peers
from validator.weights.scaling import decibels_lost
from validator.weights.summary import Class
from validator.weights.verdict import State, Verdict

GUESSED = Excuse(Grounds.GUESS, "its counterpart was only guessed, from a name or the order of layers")


@dataclass(frozen=True, slots=True)
class Outcome:
    kind: Class
    detail: str = ""
    """For `explained`, how; for `unverified`, why."""
    finding: Finding | None = None
    sqnr_db: float | None = None


_IDENTICAL = Outcome(Class.IDENTICAL)


def outcome_of(each: Counterpart, peers: Peers) -> Outcome:
    verdict = each.verdict
    if each.fault:
        return Outcome(Class.WRONG, finding=each.fault, sqnr_db=verdict.sqnr_db)
    if verdict.state is State.UNREAD:
        return Outcome(Class.UNVERIFIED, verdict.remark)
    if verdict.state is State.MISSHAPEN:
        return _mismatch(each, verdict.remark) if each.is_certain else Outcome(Class.UNVERIFIED, verdict.remark)
    # A block tensor may look tuned in a file whose other tensors show that its quantizer tunes nothing.
    if verdict.evidence and verdict.state in (State.TUNED, State.DOUBTFUL) and peers.blocks_are_mostly_clean:
        verdict = replace(verdict, state=State.WRONG, doubt=None)
    # If a tensor does not show which source it was made from, another must.
    if verdict.sound and (not verdict.unanchored or peers.share_a_checkpoint):
        return _sound(each, verdict)
    if each.excuse and each.excuse.proven:
        return Outcome(Class.EXPLAINED, each.excuse.detail)
    return _unsound(each, verdict, peers)


def _sound(each: Counterpart, verdict: Verdict) -> Outcome:
    evidence = verdict.evidence
    if evidence and evidence.unjudged:
        return Outcome(Class.UNVERIFIED, evidence.unjudged, sqnr_db=verdict.sqnr_db)
    explanation = each.explanation
    kind = Class.EXPLAINED if explanation else Class.QUANTIZED
    if rounded := each.rounded_as_it_runs():
        return _rounded_as_it_runs(each, Outcome(kind, explanation, sqnr_db=rounded[0]), rounded[1])
    if verdict.state is State.IDENTICAL:
        return Outcome(kind, explanation) if explanation else _IDENTICAL
    sqnr_db = verdict.sqnr_db
    if sqnr_db is not None and explanation in RESCALED and each.is_matrix:
        sqnr_db -= decibels_lost(each.pair)
    outcome = Outcome(kind, explanation, sqnr_db=sqnr_db)
    if _is_ruined(each, outcome):
        if evidence and evidence.description:
            return replace(outcome, finding=rules.WEIGHT_RUINED.at(each.name, evidence.description, evidence.hint))
        return _ruined(each, each.pair, outcome)
    if evidence and evidence.made_from:
        message = f"it was requantized: its codes are a rounding of the source's {evidence.made_from}"
        return replace(outcome, finding=rules.WEIGHT_REQUANTIZED.at(each.name, f"{_place(each)}{message}"))
    if verdict.remark:
        return replace(outcome, finding=rules.WEIGHT_RANGE_UNUSED.at(each.name, f"{_place(each)}{verdict.remark}"))
    return outcome


def _rounded_as_it_runs(each: Counterpart, outcome: Outcome, codes: WeightPair | None) -> Outcome:
    """Rule on sound floats by what the model's own rounding makes of them."""
    is_ruined = _is_ruined(each, outcome)
    if codes and each.is_matrix:
        diagnosis = decide(codes).diagnosis
        if diagnosis.cause is Cause.SCALE_TOO_SMALL or (is_ruined and diagnosis.is_known):
            return _mismatch(each, diagnosis.sentence, outcome.sqnr_db)
    return _ruined(each, codes or each.pair, outcome) if is_ruined else outcome


def _is_ruined(each: Counterpart, outcome: Outcome) -> bool:
    return outcome.sqnr_db is not None and outcome.sqnr_db < thresholds.RUINED_DB and each.is_matrix


def _ruined(each: Counterpart, pair: WeightPair, sound: Outcome) -> Outcome:
    """Report a weight whose codes are right, but of which they leave little or nothing."""
    is_erased = each.pair.channels and decodes_to_zero(pair.stored)
    if is_erased and any(abs(chunk).max() > thresholds.NEGLIGIBLE_WEIGHT for chunk in pair.expected.chunks()):
        return _mismatch(each, Diagnosis(Cause.SCALE_TOO_LARGE).sentence, sound.sqnr_db)
    message = f"{_place(each)}its SQNR is {sound.sqnr_db:.1f} dB"
    if pair.gain:
        message += ", once the factors on its channels are undone"
    return replace(sound, finding=rules.WEIGHT_RUINED.at(each.name, message))


def _place(each: Counterpart) -> str:
    return locate(each.name, each.label)


def _mismatch(each: Counterpart, message: str, sqnr_db: float | None = None) -> Outcome:
    finding = rules.WEIGHT_MISMATCH.at(each.name, f"{_place(each)}{message}", each.label.hint)
    return Outcome(Class.WRONG, finding=finding, sqnr_db=sqnr_db)


def _unsound(each: Counterpart, verdict: Verdict, peers: Peers) -> Outcome:
    """Make an error of a difference that is proven or has no innocent cause, and a warning of any other."""
    pair = each.pair
    diagnosis = peers.diagnose(pair, verdict)
    # Codes that round this very source, under other scales, show that the two belong together.
    is_certain = each.is_certain or verdict.other_scales
    excuses = [excuse for excuse in (None if is_certain else GUESSED, each.excuse, verdict.doubt) if excuse]
    if verdict.state is not State.WRONG:
        excuses.append(MAY_BE_TUNED)
    if _may_be_converted(pair, verdict, diagnosis):
        excuses.insert(0, GUESSED)
    elif _is_proven(verdict, diagnosis, excuses, is_certain=is_certain):
        return wrong_outcome(pair, verdict, diagnosis)
    if not excuses:
        blames_all = diagnosis.cause not in (Cause.OTHER_CHECKPOINT, Cause.RESCALE_NOT_UNDONE) and peers.mostly_wrong
        return wrong_outcome(pair, verdict, Diagnosis(Cause.MOST_LAYERS_DIFFER) if blames_all else diagnosis)
    if evident := evident_fault(pair):
        return wrong_outcome(pair, verdict, evident)
    finding = None
    if pair.size > 1:  # optimizers rewrite scalars too freely for a warning to be of use
        message = f"{_place(each)}{describe(pair, verdict)}; {excuses[0].detail}"
        finding = rules.WEIGHT_UNEXPLAINED.at(pair.name, message, pair.label.doubt_hint)
    return Outcome(Class.UNVERIFIED, excuses[0].detail, finding, verdict.sqnr_db)


def _may_be_converted(pair: WeightPair, verdict: Verdict, diagnosis: Diagnosis) -> bool:
    """A converter zeroes nothing. What it changes is at least two rows, or a column, and so a block in every row."""
    if pair.match is not Certainty.CONVERTED_SOMEHOW or diagnosis.cause is Cause.BLOCK_ZEROED:
        return False
    evidence = verdict.evidence
    if not (evidence and verdict.local and pair.is_matrix):
        return True
    rows = pair.size // pair.stored.shape[-1]
    return evidence.damaged + evidence.not_nearest >= min(2 * evidence.blocks // rows, rows)


def _is_proven(verdict: Verdict, diagnosis: Diagnosis, excuses: list[Excuse], *, is_certain: bool) -> bool:
    if diagnosis.cause is Cause.BLOCK_ZEROED and any(excuse.may_zero_blocks for excuse in excuses):
        return False
    if diagnosis.reproduced and is_certain:
        return True
    # Exact parts prove the match too.
    return verdict.local and not any(excuse.may_be_local for excuse in excuses)


def wrong_outcome(pair: WeightPair, verdict: Verdict, diagnosis: Diagnosis) -> Outcome:
    message = f"{locate(pair.name, pair.label)}{describe(pair, verdict)}"
    if diagnosis.is_known:
        message += f". Cause: {diagnosis.sentence}"
    evidence_hint = verdict.evidence.hint if verdict.evidence else ""
    rule = rules.TENSOR_CHANGED if pair.kept_its_type else rules.WEIGHT_MISMATCH
    finding = rule.at(pair.name, message, diagnosis.hint or evidence_hint or pair.label.hint)
    return Outcome(Class.WRONG, finding=finding, sqnr_db=verdict.sqnr_db)


def outcome_of_absent(absent: Unpaired) -> Outcome:
    if absent.matters and any(map(_changed_throughout, absent.hosts)):
        return Outcome(Class.UNVERIFIED, "no counterpart was found, but it may have gone into a layer that changed")
    if absent.matters:
        return Outcome(Class.WRONG, finding=_finding(absent, Severity.ERROR) if absent.reason else None)
    return Outcome(Class.UNVERIFIED if absent.matters is None else Class.REMOVED, absent.reason)


def _changed_throughout(host: Counterpart) -> bool:
    if host.is_weight and host.explanation in RESCALED:
        return True
    return host.verdict.differs and not host.verdict.local and not (host.excuse and host.excuse.proven)


def outcome_of_added(added: Unpaired) -> Outcome:
    if added.matters:
        return Outcome(Class.WRONG, finding=_finding(added, Severity.ERROR))
    finding = _finding(added, Severity.WARNING) if added.rule else None
    if added.matters is None:
        return Outcome(Class.UNVERIFIED, "it matches no tensor of the source", finding)
    return Outcome(Class.REMOVED, added.reason, finding)


def _finding(each: Unpaired, severity: Severity) -> Finding:
    return (each.rule or rules.TENSOR_MISSING).at(each.subject or each.line.name, each.reason, each.hint, severity)
