"""The `weights` step for an ONNX model and its checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from validator.architectures.config import ModelConfig
from validator.bridges.onnx.leftovers import Leftovers
from validator.bridges.onnx.matching import Match, Matching
from validator.bridges.onnx.pairs import weight_pair
from validator.bridges.onnx.places import misplaced_weights
from validator.bridges.onnx.slots import Role
from validator.bridges.parameters import obstacle_to_conversion, parameters, settled
from validator.formats.onnx.checks.weights.biases import is_calibrated
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.match.layers import Layers
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import StepName, StepResult
from validator.weights.judge import Ruling, check_weights
from validator.weights.ledger import Class, FileSizes
from validator.weights.pair import WeightPair
from validator.weights.rescale import fit_channels

# The name under which onnxruntime's quantizer saves a model. It never corrects a bias.
_ONNXRUNTIME = "onnx.quantize"
_CORRECTED = "the model was calibrated, and its quantizer may have corrected this bias"
_RESCALED = (
    "channels were rescaled between layers, as equalization and AWQ do; only a float ONNX source shows whether the "
    "factors cancel"
)


def run(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    checkpoint = job.reference
    if obstacle := obstacle_to_conversion(checkpoint):
        return StepResult.blocked(StepName.WEIGHTS, obstacle)
    tensors = parameters(checkpoint)
    matching = matching_of(job)
    pairs, undecodable = _pairs(matching, corrects_biases=_may_correct_biases(job.quantized))
    leftovers = Leftovers(matching, tensors)
    rulings = [*undecodable, *leftovers.rulings()]
    findings = [*misplaced_weights(matching), *leftovers.notes()]
    sizes = FileSizes(checkpoint.size, job.quantized.size)

    result = check_weights(job, pairs, sizes=sizes, settled=rulings, findings=findings)
    failed = {finding.subject for finding in result.findings} if result.ok is False else set()
    if doubted := _with_rescaling_in_doubt(pairs, failed):
        return check_weights(job, doubted, sizes=sizes, settled=rulings, findings=findings)
    return result


def matching_of(job: Job[OnnxModel, Checkpoint]) -> Matching:
    checkpoint = job.reference
    return Matching(job.quantized.derived(Layers), parameters(checkpoint), ModelConfig(checkpoint.config))


def _pairs(matching: Matching, *, corrects_biases: bool) -> tuple[list[WeightPair], list[Ruling]]:
    pairs = []
    undecodable = []
    for match in _distinct(list(matching.matches.values())):
        slot = match.slot
        if slot.encoded is None:
            undecodable.append(settled(match.candidate.sources[0], Class.UNVERIFIED, f"{slot.name} cannot be decoded"))
            continue
        pair = weight_pair(match, slot.encoded, matching)
        is_corrigible = corrects_biases and slot.role is Role.BIAS and slot.layer.weight is not None
        pairs.append(replace(pair, doubt=_CORRECTED) if is_corrigible else pair)
    return pairs, undecodable


def _distinct(matches: Sequence[Match]) -> list[Match]:
    """Both branches of a merged decoder read the same constant in the same way. It is judged once."""
    first: dict[object, Match] = {}
    for match in matches:
        constant = match.slot.constant
        scale = constant.site and constant.site.scale
        first.setdefault((match.candidate.name, constant.stored, constant.shape, constant.perm, scale), match)
    return list(first.values())


def _may_correct_biases(model: OnnxModel) -> bool:
    """Bias correction needs calibration data, which only a model with fixed activation ranges has seen."""
    return model.proto.producer_name != _ONNXRUNTIME and is_calibrated(model.derived(Layers))


def _with_rescaling_in_doubt(pairs: list[WeightPair], failed: set[str]) -> list[WeightPair] | None:
    """Mark the failures that moving factors between layers would explain. Give None if there is no sign of that.

    The sign is a weight that is sound but for a factor on each input channel. No fault of an export looks like it.
    """
    fits = ((pair, fit_channels(pair)) for pair in pairs if pair.name in failed and pair.channels)
    rescaled = {pair: fit.inputs for pair, fit in fits if fit and fit.verdict.sound}
    if not any(factors.significant for factors in rescaled.values()):
        return None
    return [_doubted(pair, is_rescaled=pair in rescaled) for pair in pairs]


def _doubted(pair: WeightPair, *, is_rescaled: bool) -> WeightPair:
    """A gain or a bias has no channels to fit, and may have taken any factor."""
    if is_rescaled or pair.channels is None:
        return replace(pair, doubt=_RESCALED)
    return pair
