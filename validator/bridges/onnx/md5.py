"""Step 2 for an ONNX model and its checkpoint: did the excluded weights stay float?"""

from __future__ import annotations

from validator.bridges.exclusions import Excluded, check_stayed_float
from validator.bridges.onnx.matching import Match
from validator.bridges.onnx.weights import matching_of
from validator.bridges.parameters import obstacle_to_conversion
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import StepName, StepResult
from validator.steps.md5 import NO_RULES
from validator.system.patterns import node_matcher, tensor_matcher

# What onnxruntime's quantizers add to the name of a node that they replace.
_NODE_ENDINGS = ("_quant", "_Q2", "_Q4", "_Q8", "_Bnb4")


def run(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    config = job.settings.quant_config
    if not config.has_rules:
        return StepResult.not_applicable(StepName.MD5, NO_RULES)
    if obstacle := obstacle_to_conversion(job.reference):
        return StepResult.blocked(StepName.MD5, obstacle)
    if not (config.exclude or config.nodes_to_exclude):
        return StepResult.blocked(StepName.MD5, "op_types_to_quantize needs a float ONNX source")
    matches = list(matching_of(job).matches.values())
    covered: dict[str, list[Excluded]] = {}
    for glob in config.exclude:
        fits = tensor_matcher([glob])
        covered[glob] = [_excluded(match) for match in matches if fits(match.candidate.name) or fits(match.slot.name)]
    for pattern in config.nodes_to_exclude:
        fits = node_matcher(pattern)
        covered[pattern] = [_excluded(match) for match in matches if fits(_name_before_quantizing(match))]
    return check_stayed_float(covered, config)


def _excluded(match: Match) -> Excluded:
    return Excluded(match.candidate.source_name, match.slot.constant.is_quantized)


def _name_before_quantizing(match: Match) -> str:
    name = match.slot.node.name
    return next((name.removesuffix(ending) for ending in _NODE_ENDINGS if name.endswith(ending)), name)
