"""Step 2 for a GGUF model and its checkpoint: did the excluded tensors stay float?"""

from __future__ import annotations

from validator.bridges.exclusions import Excluded, check_stayed_float
from validator.bridges.gguf.converter.conversion import conversion_of
from validator.bridges.gguf.weights import obstacle
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import StepName, StepResult
from validator.steps.md5 import NO_RULES
from validator.system.patterns import tensor_matcher


def run(job: Job[GgufModel, Checkpoint]) -> StepResult:
    """A glob may fit a tensor's name in the file, or in the checkpoint."""
    config = job.settings.quant_config
    if not config.exclude:
        return StepResult.not_applicable(
            StepName.MD5, "no `exclude` globs were given" if config.has_rules else NO_RULES
        )
    if reason := obstacle(job):
        return StepResult.blocked(StepName.MD5, reason)
    converted = conversion_of(job.reference, job.quantized).tensors
    stored = job.quantized.tensors
    spellings = {name: [name] for name in stored}
    for name in stored.keys() & converted.keys():
        spellings[name] += [source.name for source in converted[name].sources]

    covered: dict[str, list[Excluded]] = {}
    for glob in config.exclude:
        fits = tensor_matcher([glob])
        names = [name for name in stored if any(map(fits, spellings[name]))]
        covered[glob] = [Excluded(name, stored[name].type.is_quantized) for name in names]
    return check_stayed_float(covered, config)
