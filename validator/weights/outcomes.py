"""From a tensor's verdict, and what its peers add, to its class in the ledger and its finding."""

from __future__ import annotations

from dataclasses import dataclass, replace

from validator.report import Finding
from validator.rules import weights as rules
from validator.tensors.lazy import Shape
from validator.weights import thresholds
from validator.weights.causes import Cause, Diagnosis
from validator.weights.decide import MAY_BE_TUNED
from validator.weights.describe import describe, locate
from validator.weights.diagnose import decodes_to_zero
from validator.weights.ledger import Class
from validator.weights.pair import BlockEvidence, Certainty, WeightPair
from validator.weights.peers import Peers
from validator.weights.verdict import State, Verdict

GUESSED = "its counterpart was only guessed, from a name or the order of layers"
ROTATED = "the model's weights were rotated, as by QuaRot"


@dataclass(frozen=True, slots=True)
class Outcome:
    kind: Class
    detail: str = ""
    """For `explained`, how; for `unverified`, why."""
    finding: Finding | None = None
    sqnr_db: float | None = None


def outcome_of(pair: WeightPair, verdict: Verdict, peers: Peers) -> Outcome:
    if _breaks_with_its_file(verdict, peers):
        verdict = replace(verdict, state=State.WRONG, doubt="")
    if not stands(verdict, peers):
        return unsound_outcome(pair, verdict, peers)
    if verdict.evidence and verdict.evidence.unjudged:
        return Outcome(Class.UNVERIFIED, verdict.evidence.unjudged, sqnr_db=verdict.sqnr_db)
    outcome = sound_outcome(verdict, pair.explanation)
    if pair.is_matrix and is_ruined(outcome):
        return ruined_outcome(pair, outcome, verdict.evidence)
    return outcome


def _breaks_with_its_file(verdict: Verdict, peers: Peers) -> bool:
    """Whether a block tensor looks tuned in a file whose other tensors show that its quantizer tunes nothing."""
    looks_tuned = verdict.evidence is not None and verdict.state in (State.TUNED, State.DOUBTFUL)
    return looks_tuned and peers.blocks_are_mostly_clean


def stands(verdict: Verdict, peers: Peers) -> bool:
    """Whether a verdict is sound. If the tensor does not show which source it was made from, another must."""
    if verdict.unanchored:
        return verdict.sound and peers.share_a_checkpoint
    return verdict.sound


def sound_outcome(verdict: Verdict, explanation: str) -> Outcome:
    quality = None if verdict.state is State.IDENTICAL else verdict.sqnr_db
    if explanation:
        return Outcome(Class.EXPLAINED, explanation, sqnr_db=quality)
    if verdict.state is State.IDENTICAL:
        return Outcome(Class.IDENTICAL)
    return Outcome(Class.QUANTIZED, sqnr_db=quality)


def is_ruined(outcome: Outcome) -> bool:
    return outcome.sqnr_db is not None and outcome.sqnr_db < thresholds.RUINED_DB


def ruined_outcome(pair: WeightPair, sound: Outcome, evidence: BlockEvidence | None = None) -> Outcome:
    """Report a weight whose codes are right, but of which they leave little or nothing."""
    if evidence and evidence.description:
        return replace(sound, finding=rules.WEIGHT_RUINED.at(pair.name, evidence.description, evidence.hint))
    if pair.channels and _is_erased(pair):
        return mismatch(pair, Diagnosis(Cause.SCALE_TOO_LARGE).sentence, sound.sqnr_db)
    finding = rules.WEIGHT_RUINED.at(pair.name, f"{locate(pair.name, pair.label)}its SQNR is {sound.sqnr_db:.1f} dB")
    return replace(sound, finding=finding)


def _is_erased(pair: WeightPair) -> bool:
    if not decodes_to_zero(pair.stored):
        return False
    return any(abs(chunk).max() > thresholds.NEGLIGIBLE_WEIGHT for chunk in pair.expected.chunks())


def mismatch(pair: WeightPair, message: str, sqnr_db: float | None = None) -> Outcome:
    finding = rules.WEIGHT_MISMATCH.at(pair.name, f"{locate(pair.name, pair.label)}{message}", pair.hint)
    return Outcome(Class.WRONG, finding=finding, sqnr_db=sqnr_db)


def unsound_outcome(pair: WeightPair, verdict: Verdict, peers: Peers, source_shape: Shape | None = None) -> Outcome:
    """Make an error of a difference that is proven or has no innocent cause, and a warning of any other."""
    diagnosis = peers.diagnose(pair, verdict)
    if _is_proven(pair, verdict, diagnosis):
        return wrong_outcome(pair, verdict, diagnosis, source_shape)
    if doubt := _doubt(pair, verdict, peers):
        return doubtful_outcome(pair, verdict, doubt, source_shape)
    if diagnosis.cause is not Cause.OTHER_CHECKPOINT and peers.mostly_wrong:
        diagnosis = Diagnosis(Cause.MOST_LAYERS_DIFFER)
    return wrong_outcome(pair, verdict, diagnosis, source_shape)


def _is_proven(pair: WeightPair, verdict: Verdict, diagnosis: Diagnosis) -> bool:
    if verdict.evidence and verdict.evidence.doubt and diagnosis.cause is Cause.BLOCK_ZEROED:
        return False  # the format knows why such blocks may be zero
    if diagnosis.reproduced and pair.match is Certainty.CERTAIN:
        return True
    # Exact parts prove the match too. But a rescale, for one, may leave some channels as they were.
    return verdict.local and not verdict.doubt


def _doubt(pair: WeightPair, verdict: Verdict, peers: Peers) -> str:
    """Say why a difference may be innocent, if it may."""
    if pair.match is Certainty.GUESSED:
        return GUESSED
    if doubt := verdict.doubt or pair.doubt:
        return doubt
    if verdict.state is not State.WRONG:
        return MAY_BE_TUNED
    return ROTATED if peers.are_rotated else ""


def doubtful_outcome(pair: WeightPair, verdict: Verdict, doubt: str, source_shape: Shape | None = None) -> Outcome:
    finding = None
    if pair.size > 1:  # optimizers rewrite scalars too freely for a warning to be of use
        message = f"{locate(pair.name, pair.label)}{describe(pair, verdict, source_shape)}; {doubt}"
        finding = rules.WEIGHT_UNEXPLAINED.at(pair.name, message, pair.doubt_hint)
    return Outcome(Class.UNVERIFIED, doubt, finding, verdict.sqnr_db)


def wrong_outcome(
    pair: WeightPair, verdict: Verdict, diagnosis: Diagnosis, source_shape: Shape | None = None
) -> Outcome:
    message = f"{locate(pair.name, pair.label)}{describe(pair, verdict, source_shape)}"
    if diagnosis.is_known:
        message += f". Cause: {diagnosis.sentence}"
    evidence_hint = verdict.evidence.hint if verdict.evidence else ""
    rule = rules.TENSOR_CHANGED if pair.kept_its_type else rules.WEIGHT_MISMATCH
    finding = rule.at(pair.name, message, diagnosis.hint or evidence_hint or pair.hint)
    return Outcome(Class.WRONG, finding=finding, sqnr_db=verdict.sqnr_db)
