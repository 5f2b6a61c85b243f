"""What it means for a check, on any route, that the source is quantized or has an adapter."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from math import log10

import numpy as np

from validator.formats import Check
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import layout_of
from validator.formats.safetensors.source import Source, open_source
from validator.job import Job, Model, Shared
from validator.report import Severity, StepName, StepResult, first_few
from validator.report.facts.weights import WeightsFacts
from validator.rules.safetensors import ADAPTER_NOT_MERGED
from validator.rules.weights import SOURCE_ALREADY_QUANTIZED
from validator.tensors.computed import Computed
from validator.tensors.tensor import Tensor

# A merged model lies nearer to the base only by chance. Over n weights, its squared error then falls by a share of at
# most z^2 / n, whatever the adapter's size, where z is a standard normal variable.
CHANCE_Z = 6
# Each of two SQNRs is reported to 0.01 dB, so their difference is off by at most that. This is twice as much.
LEAST_GAIN_DB = 0.02

_NEED_THE_WEIGHTS = (StepName.MD5, StepName.WEIGHTS, StepName.OUTPUTS)
_NEED_THE_BASE = (StepName.METADATA, *_NEED_THE_WEIGHTS)
_UNREAD_ADAPTER = (
    f"the model's folder has an {names.ADAPTER_CONFIG}, so transformers applies an adapter as it loads, "
    "and that is not the source's"
)


def run(step: str, check: Check, job: Job[Model, Checkpoint]) -> StepResult:
    source = job.reference
    assert isinstance(source, Source)
    model = job.quantized
    if getattr(model, "is_adapter", False):  # it is compared with the adapter, and not with merged weights
        own = source.adapter.weights if source.adapter and isinstance(model, Checkpoint) else source
        return check(replace(job, source=own))
    has_adapter = isinstance(model, Checkpoint) and names.ADAPTER_CONFIG in model.file_names
    is_carried = has_adapter and _carries_the_adapter(model, source)
    if is_carried:
        job = _against_base(job, source)
        source = source.base
    if source.obstacle and step in (_NEED_THE_BASE if source.stored.is_adapter else _NEED_THE_WEIGHTS):
        return StepResult.blocked(step, source.obstacle)
    if step != StepName.WEIGHTS:
        is_the_base = step in _NEED_THE_WEIGHTS and _is_shipped_base(job, seems_so=True)
        return check(_against_base(job, source) if is_the_base and source.changed else job)
    result = check(job)
    if source.changed:
        unmerged = check(replace(job, source=source.base))
        is_the_base = _is_shipped_base(job, seems_so=unmerged.ok is True)
        result = unmerged if is_the_base else _with_adapter_named(result, unmerged, source)
    if has_adapter and not (is_carried or result.skipped or result.incomplete):
        result = replace(result, reason=_UNREAD_ADAPTER, incomplete=True)
    return _with_decoding_noted(result, model, source)


def _against_base(job: Job[Model, Checkpoint], source: Source) -> Job[Model, Checkpoint]:
    """The base has other outputs than the merged source, so it keeps them apart."""
    shared = job.shared.once(_against_base, lambda: job.shared.enter_context(Shared()))
    return replace(job, source=source.base, shared=shared)


def _is_shipped_base(job: Job[Model, Checkpoint], *, seems_so: bool) -> bool:
    """Tell a base beside its LoRA file from a merged model. The first step to ask decides: `weights`, if run."""
    return job.pair.ships_adapter and job.shared.once((_is_shipped_base, job.quantized.path), lambda: seems_so)


def _carries_the_adapter(model: Model, source: Source) -> bool:
    """Tell a quantized base that is published with the source's adapter, which transformers applies as it loads."""
    adapter = source.adapter
    if adapter is None or source.stored.is_adapter or not isinstance(model, Checkpoint):
        return False
    with closing(open_source(model.folder, model.workspace)) as own:
        return own.adapter is not None and adapter.is_same_as(own.adapter)


def _with_adapter_named(merged: StepResult, unmerged: StepResult, source: Source) -> StepResult:
    """Blame the adapter if the model is a faithful quantization of the base, and not of the merged weights."""
    if unmerged.ok is not True or merged.skipped:
        return merged
    if not merged.failed and not _is_nearer_to_base(merged, unmerged, source):
        return merged
    changed = sorted(source.changed)
    message = (
        f"the model holds the weights of the base, without what the adapter changes in {len(changed):,} tensors: "
        f"{first_few(changed)}"
    )
    finding = ADAPTER_NOT_MERGED.at(names.ADAPTER_WEIGHTS, message, related=changed)
    return replace(merged, findings=(finding, *unmerged.findings))


def _is_nearer_to_base(merged: StepResult, unmerged: StepResult, source: Source) -> bool:
    """An adapter may change each weight by less than rounding does. Then only the errors of all together show it."""
    pairs = [(tensor, source.base.tensors.get(name)) for name, tensor in source.changed.items()]
    changed = [(after, before) for after, before in pairs if before and isinstance(after, Computed)]
    count = sum(after.size for after, _ in changed)
    if not count:
        return False
    to_merged = _sqnrs(merged)
    gain = sum(total - to_merged[name] for name, total in _sqnrs(unmerged).items() if name in to_merged)
    least = count * (LEAST_GAIN_DB + 10 * log10(1 + CHANCE_Z**2 / count))
    # The two SQNRs have different signals, which takes a pass over the weights to correct.
    return gain > least and gain + sum(_decibels(after) - _decibels(base) for after, base in changed) > least


def _sqnrs(result: StepResult) -> dict[str, float]:
    """Give the SQNR of each tensor that was measured, once for each of its values."""
    facts = result.facts_as(WeightsFacts)
    rows = facts.tensors if facts else None
    return {row.name: row.elements * row.sqnr_db for row in rows or () if row.sqnr_db is not None}


def _decibels(tensor: Tensor) -> float:
    """Give the energy of a tensor in decibels, once for each of its values."""
    energy = sum(float(np.square(chunk, dtype=np.float64).sum()) for chunk in tensor.chunks())
    return tensor.size * 10 * log10(energy) if energy > 0 else 0.0


def _with_decoding_noted(result: StepResult, model: Model, source: Source) -> StepResult:
    """A model that is published only in FP8 or MXFP4 has no other source. The engine warns of any other case."""
    bits = _narrowest(source.stored)
    if bits is None or result.skipped or (isinstance(model, Checkpoint) and (_narrowest(model) or bits) >= bits):
        return result
    message = "the source is quantized itself, so the model was compared with its decoded weights"
    hint = "Nothing to fix, unless the model was made from float weights: then name those."
    note = SOURCE_ALREADY_QUANTIZED.at(source.path.as_posix(), message, hint, Severity.NOTE)
    return replace(result, findings=(*result.findings, note))


def _narrowest(checkpoint: Checkpoint) -> int | None:
    """Give the bits of a checkpoint's narrowest codes, if it has any that can be decoded."""
    if not checkpoint.is_quantized:
        return None
    return min((layer.encoded.dtype.bits for _, layer in layout_of(checkpoint).layers), default=None)
