"""The route from a checkpoint's towers to an mmproj file."""

from __future__ import annotations

from collections.abc import Iterator

from validator.bridges.gguf.converter.conversion import Conversion
from validator.bridges.gguf.converter.unknown import foreign_matrices
from validator.bridges.gguf.expectations import expectations_of
from validator.bridges.gguf.projector.towers import BREAK_EMBEDDING, Towers, conversion_of, tower_tensors
from validator.bridges.gguf.weights import obstacle, without_counterpart
from validator.formats.gguf.checks.weights.tensors import added_tensor, check_tensors
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import StepName, StepResult
from validator.rules.conversion import ARCHITECTURE_UNKNOWN
from validator.steps.side_files.folder import SideFiles
from validator.weights.correspond import Correspondence, Line, Unpaired
from validator.weights.summary import FileSizes

NO_TOWER = "the checkpoint has no vision or audio tower to compare an mmproj file with"


def run(job: Job[GgufModel, Checkpoint]) -> StepResult:
    model, checkpoint = job.quantized, job.reference
    sources = tower_tensors(checkpoint)
    if reason := obstacle(job) or (None if sources else NO_TOWER):
        return StepResult.blocked(StepName.WEIGHTS, reason)
    towers = Towers.of(model, checkpoint)
    files = SideFiles(job.settings.source_model_dir or checkpoint.folder, checkpoint.workspace)
    conversion = conversion_of(checkpoint, model, files)
    guess = None if conversion.is_known else f"{towers.why_unknown}, so the layout of its tensors was not checked"
    findings = []
    if guess:
        hint = "To check the quantization in full, name a float mmproj file as the source."
        findings = [ARCHITECTURE_UNKNOWN.at("clip.projector_type", guess, hint)]
        findings += foreign_matrices(conversion, model, sources)
    rest = Correspondence(
        absent=list(without_counterpart(conversion, model)),
        added=list(_without_source(conversion, towers, model)),
        sizes=FileSizes(sum(tensor.nbytes for tensor in sources), model.size),
        findings=findings,
        gap=guess,
    )
    return check_tensors(job, expectations_of(conversion, model), rest)


def _without_source(conversion: Conversion, towers: Towers, model: GgufModel) -> Iterator[Unpaired]:
    """llama.cpp applies any bias or part of a block that it finds, and passes over names that it does not know."""
    unread = {name for projector in towers.known for name in projector.unread}
    is_accounted = conversion.is_known and not conversion.unplaced
    for name, tensor in model.tensors.items():
        if name in conversion.tensors:
            continue
        line = Line(name, tensor.size, tensor.nbytes)
        if name in unread:
            yield Unpaired(line, False, "llama.cpp does not apply it")
        elif not conversion.is_known or name == BREAK_EMBEDDING:
            yield Unpaired(line, None)
        else:
            is_applied = name.endswith(".bias") or name[1:].startswith(".blk.")
            reason = f"the checkpoint has nothing for this {tensor.describe()}"
            yield added_tensor(tensor, reason, is_certain=is_accounted and is_applied)
