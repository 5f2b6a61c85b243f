"""The route from a checkpoint to an ONNX model."""

from __future__ import annotations

from functools import partial

from validator.architectures.config import ModelConfig
from validator.bridges.onnx.leftovers import Leftovers
from validator.bridges.onnx.matching import Matching
from validator.bridges.onnx.pairs import SlotCounterpart
from validator.bridges.onnx.places import misplaced_weights
from validator.bridges.parameters import obstacle_to_conversion, parameters
from validator.formats.onnx.checks.weights.in_graph import Siblings
from validator.formats.onnx.checks.weights.links import links_of
from validator.formats.onnx.checks.weights.promise import quantizer_of
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.match.layers import Layers
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import StepName, StepResult
from validator.weights.correspond import Correspondence, Line, Unpaired
from validator.weights.step import check_weights
from validator.weights.summary import FileSizes


def run(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    if obstacle := obstacle_to_conversion(job.reference):
        return StepResult.blocked(StepName.WEIGHTS, obstacle)
    checkpoint = job.reference
    matching = matching_of(job)
    # sentence-transformers keeps its Dense layers in folders of their own, and exports them with the model.
    leftovers = Leftovers(matching, parameters(checkpoint), is_whole_source="modules.json" not in checkpoint.file_names)
    siblings = Siblings(matching.layers)
    undecodable = []
    for slot, match in matching.matches.items():
        if slot.encoded is None:
            undecodable.append(Unpaired(Line.of(match.candidate.sources[0]), None, f"{slot.name} cannot be decoded"))
        else:
            siblings.pairs.append(SlotCounterpart(match, matching, siblings))
    found = Correspondence(
        pairs=siblings.pairs,
        absent=[*undecodable, *leftovers.absent()],
        added=list(leftovers.added()),
        sizes=FileSizes(checkpoint.size, job.quantized.size),
        quantizer=quantizer_of(matching.layers),
        links=partial(links_of, matching.layers, None),
        findings=[*misplaced_weights(matching), *leftovers.notes()],
        decode_errors=DECODE_ERRORS,
    )
    return check_weights(job, found)


def matching_of(job: Job[OnnxModel, Checkpoint]) -> Matching:
    checkpoint = job.reference
    return Matching(job.quantized.derived(Layers), parameters(checkpoint), ModelConfig(checkpoint.config))
