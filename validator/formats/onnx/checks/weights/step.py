"""The `weights` step for ONNX: match, measure, explain, and enter each source tensor in the ledger."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import replace
from functools import partial

from validator.formats.onnx.checks.weights import coverage
from validator.formats.onnx.checks.weights.allowances import may_be_transposed
from validator.formats.onnx.checks.weights.assessment import Assessment, Measured, assess, assess_transposed
from validator.formats.onnx.checks.weights.entries import Ledger, Use
from validator.formats.onnx.checks.weights.promise import rounding_of
from validator.formats.onnx.checks.weights.rulings import Rulings
from validator.formats.onnx.checks.weights.stacks import exactly_rounded
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.match.counterparts import Counterparts, counterparts
from validator.formats.onnx.match.operands import Operand
from validator.job import Job
from validator.report import StepResult
from validator.weights.ledger import FileSizes, conclude
from validator.weights.parts import is_first, names_in_part
from validator.weights.workers import in_parallel


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    source = job.reference
    pairs = counterparts(source, job.quantized)
    progress = partial(job.progress, f"{job.quantized.path.as_posix()}: weights")
    names = _names_in_part(source, job.settings.tensor_shard)
    results = _assess_part(pairs, names, progress)
    if any(isinstance(result, Measured) and result.has_failed for result in results):
        from validator.formats.onnx.checks.weights.rescales import explain_rescales

        results = explain_rescales(pairs.matching, results)

    rulings = Rulings(pairs, results)
    uses = [Use(result, rulings.rule(result)) for result in results]
    ledger = Ledger(source, pairs.operands, uses, names)
    findings = list(ledger.findings())
    if is_first(job.settings.tensor_shard):
        findings += coverage.check(source, pairs, job.settings.quant_config)
    entries = list(ledger.entries(job.quantized))
    return conclude(entries, findings, job.settings, FileSizes(source.size, job.quantized.size))


def _names_in_part(source: OnnxModel, part: tuple[int, int] | None) -> set[str] | None:
    """Name the source tensors that this job of a split run judges. An unsplit run gets None."""
    if part is None:
        return None
    dense = [(value.name, value.tensor.size) for value in source.constants if value.tensor]
    sparse = [(values.name, values.size) for values, _ in source.sparse]
    return names_in_part([*dense, *sparse], part)


def _assess_part(
    pairs: Counterparts, names: Container[str] | None, progress: Callable[[float], None]
) -> list[Assessment]:
    """Assess the operands of these tensors. If one is not plainly sound, ruling on it takes all the others too."""
    if names is None:
        return _assess_all(pairs, pairs.operands, progress)
    own = [operand for operand in pairs.operands if any(value.name in names for value in operand.stored)]
    known = dict(zip(own, _assess_all(pairs, own, progress), strict=True))
    if all(map(_is_plainly_sound, known.values())):
        return list(known.values())
    rest = [operand for operand in pairs.operands if operand not in known]
    known.update(zip(rest, _assess_all(pairs, rest, progress), strict=True))
    return [known[operand] for operand in pairs.operands]


def _is_plainly_sound(result: Assessment) -> bool:
    return isinstance(result, Measured) and result.verdict.sound and not result.verdict.unanchored


def _assess_all(
    pairs: Counterparts, operands: Sequence[Operand], progress: Callable[[float], None]
) -> list[Assessment]:
    """Assess each operand. A weight that several layers share is read once."""

    def assess_one(operand: Operand) -> Assessment:
        return assess(operand, rounding_of(pairs.matching.target.model, operand))

    known: dict[Operand, Assessment] = dict(exactly_rounded(operands))
    by_identity: dict[Hashable, Operand] = {}
    originals = {each: by_identity.setdefault(each.identity, each) for each in operands if each not in known}
    fresh = list(by_identity.values())
    sizes = [operand.source.size for operand in fresh]
    known.update(zip(fresh, in_parallel(assess_one, fresh, sizes, progress), strict=True))

    results = []
    for operand in operands:
        result = known.get(operand) or replace(known[originals[operand]], operand=operand)
        is_sound = isinstance(result, Measured) and result.verdict.sound
        if not is_sound and may_be_transposed(operand, pairs.matching):
            result = assess_transposed(operand) or result
        results.append(result)
    return results
