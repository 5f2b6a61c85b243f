"""Are a GGUF model's block scales and float values finite, and do its weights hold anything?"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import share
from validator.formats.gguf.blocks.layouts import LAYOUTS, has_non_finite_scale
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.file.types import GgmlType
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.report.facts.invariants import InvariantsFacts, Unchecked, UncheckedTensor
from validator.report.facts.weights import WeightsFacts
from validator.rules import gguf as rules
from validator.steps.contents import Matrix, constant_weights, spread
from validator.tensors.lazy import Array
from validator.weights.summary import Class

LISTED = 50


@dataclass(frozen=True)
class _NotFinite:
    """The blocks of a tensor that have such a scale, or its values that are so."""

    count: int
    first: int
    nans: int


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    model = job.quantized
    findings: list[Finding] = []
    checked: list[TensorInfo] = []
    unchecked: dict[str, str] = {}
    is_suspect = _suspects(job)
    for done, tensor in enumerate(model.tensors.values()):
        job.progress(f"{model.path.as_posix()}: invariants", done / len(model.tensors))
        if obstacle := _obstacle(tensor):
            unchecked[tensor.name] = obstacle
        else:
            checked.append(tensor)
            findings += _non_finite(tensor, job.source) if is_suspect(tensor) else ()
    has_source = job.pair.source is not None
    findings += constant_weights(spread(list(_matrices(checked)), has_source=has_source), has_source=has_source)

    listed = list(unchecked.items())[:LISTED]
    reason = model.gap or next((f"{name} was not checked: {obstacle}" for name, obstacle in listed), None)
    if reason and not checked:
        return StepResult.blocked(StepName.INVARIANTS, reason)
    facts = InvariantsFacts(
        tensor_count=len(checked),
        unchecked=tuple(Unchecked(subject=name, reason=obstacle) for name, obstacle in listed),
        unchecked_count=len(unchecked),
        unchecked_tensors=tuple(UncheckedTensor(name=name, reason=obstacle) for name, obstacle in listed),
    )
    return StepResult(StepName.INVARIANTS, tuple(findings), facts, reason, incomplete=reason is not None)


def _suspects(job: Job[GgufModel, GgufModel]) -> Callable[[TensorInfo], bool]:
    """Tell the tensors that must be read once more. The weights step has read the others, or another part's will."""
    weights = next((step for step in job.earlier if step.step == StepName.WEIGHTS and not step.skipped), None)
    facts = weights.facts_as(WeightsFacts) if weights else None
    if weights is None or facts is None:
        return lambda tensor: True
    rows = {row.name: row for row in facts.tensors or ()}
    named = {subject for finding in weights.findings for subject in (*finding.subjects, *finding.related)}

    def is_suspect(tensor: TensorInfo) -> bool:
        if tensor.name in named:
            return True
        if tensor.name not in rows:
            return facts.part is None
        # Blocks that are a rounding of finite values are finite. A copy may be a copy of NaN.
        row = rows[tensor.name]
        is_rounded = row.verdict in (Class.QUANTIZED, Class.EXPLAINED) and math.isfinite(row.sqnr_db or math.nan)
        return not (tensor.type.is_quantized and is_rounded)

    return is_suspect


def _obstacle(tensor: TensorInfo) -> str | None:
    if tensor.obstacle:
        return tensor.obstacle
    if tensor.type.is_quantized and tensor.type.name not in LAYOUTS:
        return f"the layout of {tensor.type.name} is not known"
    return None


def _matrices(tensors: list[TensorInfo]) -> Iterator[Matrix]:
    """Offer the quantized tensors to the test for constant weights, or the float ones if there are none."""
    quantized = [tensor for tensor in tensors if tensor.type.is_quantized]
    for tensor in quantized or [tensor for tensor in tensors if tensor.type.is_float]:
        if codecs.can_decode(tensor.type):
            yield Matrix(tensor.name, tensor.shape, codecs.values_of(tensor).flat)


def _non_finite(tensor: TensorInfo, source: GgufModel | None) -> Iterator[Finding]:
    found = _scan(tensor)
    if found is None:
        return
    counted = f"{share(found.count, tensor.block_count)} {tensor.type.name}"
    first = f"the first is {tensor.locate(found.first)}"
    if tensor.type.is_quantized:
        yield rules.SCALE_NOT_FINITE.at(tensor.name, f"{counted} blocks have a scale that is NaN or infinite; {first}")
        return
    message = f"{counted} values are not finite, {found.nans:,} of them NaN; {first}"
    inherited = _count_in_source(tensor.name, source)
    may_be_meant = not found.nans  # a mask is infinite on purpose, and nothing is NaN on purpose
    if inherited is not None:
        may_be_meant &= inherited >= found.count
        message += f"; the source has {inherited:,}"
    yield rules.VALUE_NOT_FINITE.at(tensor.name, message, severity=Severity.WARNING if may_be_meant else None)


def _count_in_source(name: str, source: GgufModel | None) -> int | None:
    """Count the values that are not finite in the source's float tensor of this name; None if it has none to read."""
    if source is None or name not in source.tensors:
        return None
    tensor = source.tensors[name]
    if tensor.obstacle or not tensor.type.is_float:
        return None
    found = _scan(tensor)
    return found.count if found else 0


def _scan(tensor: TensorInfo) -> _NotFinite | None:
    if tensor.type.dtype.is_integer:
        return None
    found: list[_NotFinite] = []
    start = 0
    for blocks in tensor.block_chunks():
        bad = np.flatnonzero(_is_not_finite(tensor.type, blocks))
        if len(bad):
            nans = np.isnan(codecs.decode(tensor.type, blocks[bad])).sum() if tensor.type.is_float else 0
            found.append(_NotFinite(len(bad), start + int(bad[0]), int(nans)))
        start += len(blocks)
    if not found:
        return None
    return _NotFinite(sum(part.count for part in found), found[0].first, sum(part.nans for part in found))


def _is_not_finite(ggml_type: GgmlType, blocks: Array) -> Array:
    if ggml_type.is_quantized:
        return has_non_finite_scale(ggml_type.name, blocks)
    dtype = ggml_type.dtype
    exponent_bits = 2 ** (dtype.bits - 1) - 2**dtype.mantissa
    return np.asarray(blocks.view(f"<u{dtype.block_bytes}")[:, 0] & exponent_bits == exponent_bits)
