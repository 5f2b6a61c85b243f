"""The `weights` step for ONNX: match, measure, explain, and enter each source tensor in the ledger."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

from validator.formats.onnx.checks.weights import coverage
from validator.formats.onnx.checks.weights.allowances import was_turned
from validator.formats.onnx.checks.weights.assessment import Assessment, assess, assess_turned
from validator.formats.onnx.checks.weights.rulings import Ruling, Rulings, is_matrix
from validator.formats.onnx.checks.weights.stacks import exactly_rounded
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.match.counterparts import counterparts
from validator.formats.onnx.match.operands import Operand, Role
from validator.formats.onnx.schemes import sites
from validator.job import Job
from validator.report import Finding, StepResult
from validator.weights.decide import State
from validator.weights.ledger import Class, Entry, conclude
from validator.weights.workers import in_parallel

_SERIOUSNESS = {verdict: rank for rank, verdict in enumerate(Class)}


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    source, pairs = job.reference, counterparts(job.reference, job.quantized)
    results = _assess_all(pairs.operands, partial(job.progress, f"{job.quantized.path.as_posix()}: weights"))
    results = [assess_turned(r) if not r.sound and was_turned(r.operand, pairs.matching) else r for r in results]
    if any(result.verdict and not result.sound for result in results):
        from validator.formats.onnx.checks.weights.rescales import explain

        explain(pairs.matching, results)
    rulings = Rulings(pairs, results)
    ruled = [rulings.rule(result) for result in results]
    # A weight that several layers share is reported once.
    findings: dict[tuple[Value, str], Finding] = {}
    for result, ruling in zip(results, ruled, strict=True):
        if ruling.finding:
            findings.setdefault((result.operand.source.stored, ruling.finding.rule), ruling.finding)
    entries = [*_entries(source, results, ruled), *_sparse(source, job.quantized)]
    warnings = coverage.check(source, pairs, job.settings.quant_config)
    return conclude(entries, [*findings.values(), *warnings], job.settings, (source.size, job.quantized.size))


def _assess_all(operands: list[Operand], progress: Callable[[float], None]) -> list[Assessment]:
    """A weight that several layers share is read once."""
    known, first = exactly_rounded(operands), dict[Hashable, Operand]()
    originals = {operand: first.setdefault(operand.identity, operand) for operand in operands if operand not in known}
    fresh = list(first.values())
    known.update(zip(fresh, in_parallel(assess, fresh, [o.source.size for o in fresh], progress), strict=True))
    return [known.get(operand) or known[originals[operand]].copied_for(operand) for operand in operands]


def _entries(source: OnnxModel, results: Sequence[Assessment], ruled: Sequence[Ruling]) -> Iterable[Entry]:
    entries: dict[Value, Entry] = {}
    counted: set[Value] = set()
    for result, ruling in zip(results, ruled, strict=True):
        operand = result.operand
        for constant in (operand.source, *operand.also):
            tensor, entry = constant.tensor, entries.get(constant.stored)
            if entry is None:
                entry = entries[constant.stored] = Entry(tensor.name, tensor.size, tensor.nbytes, Class.REMOVED)
                entry.left_float, entry.is_matrix = True, constant is operand.source and is_matrix(operand)
            entry.left_float = entry.left_float and coverage.left_float(operand)
            # A bias made from nothing is entered under its weight, which it says nothing about.
            if _SERIOUSNESS[ruling.verdict] > _SERIOUSNESS[entry.verdict] and not _borrowed(operand, ruling):
                entry.verdict, entry.detail = ruling.verdict, ruling.detail
        entry = entries[operand.source.stored]
        entry.stored_bits += _stored_bits(operand, counted)
        if ruling.sqnr_db is not None and result.verdict and (entry.sqnr_db is None or ruling.sqnr_db < entry.sqnr_db):
            floats = operand.found is not None and (operand.found.unrounded or not operand.found.is_quantized)
            entry.sqnr_db, entry.max_steps = ruling.sqnr_db, None if floats else result.verdict.max_steps
            entry.exact = result.state is State.EXACT and not result.identical
    parameters = {v for found in source.derived(sites).values() for s in found for v in (s.scale, s.zero_point)}
    for value in source.constants:
        unused = value.tensor
        if value in entries:
            yield entries[value]
        elif unused and unused.dtype.is_float and unused.readable and value not in parameters:
            yield Entry(unused.name, unused.size, unused.nbytes, Class.REMOVED)


def _borrowed(operand: Operand, ruling: Ruling) -> bool:
    return operand.role is Role.BIAS and is_matrix(operand) and ruling.verdict is not Class.WRONG


def _stored_bits(operand: Operand, counted: set[Value]) -> float:
    """What the counterpart takes with its parameters. Each stored tensor counts once."""
    found = operand.found
    if found is None:
        return 0
    if found.size < found.tensor.size and found.tensor.dtype.bits >= 8 and found.perm is None:  # a part of a tensor
        return found.size * found.tensor.dtype.bits
    total = 0
    for value in (found.stored, *((found.site.scale, found.site.zero_point) if found.site else ())):
        if value is not None and value.tensor is not None and value not in counted:
            counted.add(value)
            total += 8 * value.tensor.nbytes
    return total


def _sparse(source: OnnxModel, quantized: OnnxModel) -> Iterable[Entry]:
    """No quantizer touches a sparse tensor."""
    twins = {parts[0].name: parts for parts in quantized.sparse}
    for tensor, indices in source.sparse:
        if tensor.dtype.is_float and tensor.readable:
            pairs = list(zip((tensor, indices), twins.get(tensor.name, ()), strict=False))
            if pairs and all(ours.readable and theirs.readable and ours.same_bytes(theirs) for ours, theirs in pairs):
                yield Entry(tensor.name, tensor.size, tensor.nbytes, Class.IDENTICAL, left_float=True)
            else:
                yield Entry(tensor.name, tensor.size, tensor.nbytes, Class.UNVERIFIED, "it is sparse, and has changed")
