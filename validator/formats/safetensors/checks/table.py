"""The function behind each step for checkpoints."""

from __future__ import annotations

import re
from collections.abc import Iterator

from validator.architectures.config import ModelConfig, Setting
from validator.formats import Checks
from validator.formats.safetensors.checks import fuzzy, integrity, invariants, md5, target, weights
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import layout_of
from validator.job import Job
from validator.report import Severity, StepName, StepResult
from validator.rules.auxiliary import CONFIG_CHANGED
from validator.steps.auxiliary.step import run_for_checkpoint
from validator.steps.metadata import metadata_result
from validator.steps.side_files.config import config_changes
from validator.weights.explain.padding import widths_of


def _needs_tied_head(job: Job[Checkpoint, Checkpoint]) -> bool:
    """Tell whether a language model stores no output head, unless the integrity step has already missed it."""
    model = job.quantized
    has_head = re.search("CausalLM|LMHead|ForConditionalGeneration", str(model.config.get("architectures"))) is not None
    is_stored = any(re.search("head|embed_out|proj_out|output", name) for name in model.tensors if "layer" not in name)
    is_reported = any(found.subject == "lm_head.weight" for step in job.earlier for found in step.findings)
    return has_head and model.gap is None and not is_stored and not is_reported


def _widened(source: Checkpoint, model: Checkpoint) -> Iterator[tuple[str, str]]:
    """Yield the key of each feed-forward size that grew along with all of its layers, and a note on that."""
    for setting in (Setting.FEED_FORWARD_SIZE, Setting.EXPERT_SIZE):
        old, new = (ModelConfig(dict(side.config)).declared(setting) for side in (source, model))
        if old is None or new is None or new.value <= old.value:
            continue
        weights = (layout_of(side).weights.items() for side in (source, model))
        before, after = (widths_of({name: weight.shape for name, weight in each}) for each in weights)
        if {after.get(name) for name, width in before.items() if width == old.value} == {new.value}:
            yield new.key, f"{new}, but {old.value} in the source; the weights step judges what was added"


def _metadata(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    if names.CONFIG not in job.reference.file_names:
        return StepResult.not_applicable(StepName.METADATA, f"the source has no {names.CONFIG}")
    widened = dict(_widened(job.reference, job.quantized))
    changes = config_changes(
        dict(job.reference.config), dict(job.quantized.config), widened, needs_tied_head=_needs_tied_head(job)
    )
    notes = [CONFIG_CHANGED.at(names.CONFIG, message, severity=Severity.NOTE) for message in widened.values()]
    return metadata_result(job.pair, [*(change.finding for change in changes), *notes])


def _outputs(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    from validator.formats.safetensors.checks.outputs import run

    return run(job)


CHECKS: Checks[Checkpoint, Checkpoint] = {
    StepName.INTEGRITY: integrity.run,
    StepName.FUZZY: fuzzy.run,
    StepName.AUXILIARY: run_for_checkpoint,
    StepName.METADATA: _metadata,
    StepName.MD5: md5.run,
    StepName.INVARIANTS: invariants.run,
    StepName.WEIGHTS: weights.run,
    StepName.TARGET: target.run,
    StepName.OUTPUTS: _outputs,
}
