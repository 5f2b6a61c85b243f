"""Step 2 for an ONNX model and its checkpoint: did the excluded weights stay float?"""

from __future__ import annotations

from dataclasses import replace

from validator.bridges.exclusions import Excluded, check_stayed_float
from validator.bridges.onnx.matching import Match
from validator.bridges.onnx.weights import matching_of
from validator.bridges.parameters import obstacle_to_conversion
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.match.names import node_stem
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import StepName, StepResult
from validator.steps.md5 import NO_RULES
from validator.system.patterns import node_matcher, tensor_matcher

NEEDS_GRAPH = "op_types_to_quantize needs a float ONNX source"


def run(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    config = job.settings.quant_config
    if not config.has_rules:
        return StepResult.not_applicable(StepName.MD5, NO_RULES)
    if obstacle := obstacle_to_conversion(job.reference):
        return StepResult.blocked(StepName.MD5, obstacle)
    if not (config.exclude or config.nodes_to_exclude):
        return StepResult.blocked(StepName.MD5, NEEDS_GRAPH)
    matches = list(matching_of(job).matches.values())
    covered: dict[str, list[Excluded]] = {}
    for glob in config.exclude:
        fits = tensor_matcher([glob])
        covered[glob] = [_excluded(match) for match in matches if any(map(fits, _tensor_names(match)))]
    for pattern in config.nodes_to_exclude:
        fits = node_matcher(pattern)
        covered[pattern] = [_excluded(match) for match in matches if any(map(fits, _node_names(match)))]
    result = check_stayed_float(covered, config)
    return replace(result, reason=NEEDS_GRAPH, incomplete=True) if config.op_types_to_quantize else result


def _excluded(match: Match) -> Excluded:
    return Excluded(match.candidate.source_name, match.slot.constant.is_quantized)


def _tensor_names(match: Match) -> list[str]:
    """A joined matrix answers to the name of each of its parts, but a kernel not to that of a norm folded into it."""
    candidate = match.candidate
    parts = () if candidate.how == "folded" else candidate.sources
    return [candidate.name, match.slot.name, *(tensor.name for tensor in parts)]


def _node_names(match: Match) -> list[str]:
    """List what the node may have been called before a quantizer replaced it."""
    name = match.slot.node.name
    return [name, name.removesuffix("_quant"), node_stem(name)]
