"""The `target` step for ONNX: will the named runtimes take this model?"""

from __future__ import annotations

from validator.formats.onnx.checks.target.parts import InputPart, ModelPart, NodePart
from validator.formats.onnx.checks.target.tensors import TensorPart
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.walk import dead_nodes
from validator.formats.onnx.schemes import sites
from validator.job import Job
from validator.profiles import Scope
from validator.report import StepResult
from validator.steps.target import check_targets


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    model = job.quantized
    dead = model.derived(dead_nodes)
    nodes = [node for node in model.nodes if node not in dead]
    known_sites = model.derived(sites)
    return check_targets(
        job.settings.targets,
        {
            Scope.MODEL: [ModelPart(model, job.pair.quantized.as_posix())],
            Scope.INPUT: [InputPart(model, value) for value in model.graph.inputs if value.tensor is None],
            Scope.NODE: [NodePart(model, node) for node in nodes],
            Scope.TENSOR: [TensorPart(model, site) for node in nodes for site in known_sites.get(node, ())],
        },
    )
