"""Judges the tensors of a GGUF model against the values that they should hold, whatever format those come from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.blocks.views import as_encoded
from validator.formats.gguf.checks.weights import wording
from validator.formats.gguf.checks.weights.copies import is_copy
from validator.formats.gguf.checks.weights.statistics import BlockStatistics
from validator.formats.gguf.checks.weights.stored import Copy, Encoding, MeasuredEvidence
from validator.formats.gguf.evidence.flaws import DEFECTS
from validator.formats.gguf.evidence.measure import probe
from validator.formats.gguf.evidence.plan import Plan, Planner, records_imatrix, sampling_stride
from validator.formats.gguf.expected import Expectation
from validator.formats.gguf.file.imatrix import open_imatrix
from validator.formats.gguf.file.reader import EMBEDDING, GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo, without_leading_ones
from validator.formats.gguf.file.types import PACKAGE_MISSING, block_types
from validator.formats.gguf.reference.libggml import Libggml
from validator.job import Job
from validator.report import Finding, StepName, StepResult
from validator.report.facts.weights import WeightsFacts
from validator.rules import gguf as rules
from validator.rules.weights import WEIGHT_MISMATCH
from validator.weights.causes import Cause
from validator.weights.judge import Ruling, judge_pairs
from validator.weights.ledger import Class, Entry, FileSizes, conclude
from validator.weights.pair import Certainty, Channels, Hypothesis, Label, Rounding, WeightPair, is_matrix

UNUSED_IMATRIX = (
    "no reference was encoded with it: that takes --libggml, and a tensor that was made with an entry of it"
)


def check_tensors(
    job: Job[GgufModel, Any],
    expectations: Mapping[str, Expectation],
    *,
    source_size: int,
    settled: Iterable[Ruling] = (),
    findings: Iterable[Finding] = (),
) -> StepResult:
    """Judge the model's tensors against `expectations`, which go by GGUF name, and give the `weights` step's result.

    `settled` are the source's tensors that have no counterpart in the model, and `findings` any about tensors that
    have none in the source. `source_size` is the bytes of the source's files.
    """
    if not block_types():
        return StepResult.blocked(StepName.WEIGHTS, PACKAGE_MISSING)
    settings = job.settings
    model = job.quantized
    comparable: dict[str, Expectation] = {}
    rulings = list(settled)
    for name, expectation in expectations.items():
        if ruling := _rule_from_headers(model.tensors[name], expectation):
            rulings.append(ruling)
        else:
            comparable[name] = expectation.reshaped(model.tensors[name].shape)

    with contextlib.ExitStack() as stack:
        imatrix = None
        if settings.imatrix:
            imatrix = stack.enter_context(contextlib.closing(open_imatrix(settings.imatrix, settings.workspace)))
        library = stack.enter_context(Libggml(settings.libggml)) if settings.libggml else None
        plans = _plans(model, comparable, Planner(model, library, imatrix))
        rulings = judge_pairs(job, _pairs(model, comparable, plans), rulings)

    findings = list(findings)
    if imatrix and not any(plan.imatrix for plan in plans.values()):
        findings.append(rules.REFERENCE_PARTIAL.at("imatrix", UNUSED_IMATRIX))
    if library is None or library.failure is None:
        return _conclude(job, rulings, findings, source_size)
    findings.append(rules.LIBGGML_FAILED.at(library.path.name, library.failure))
    return replace(_conclude(job, rulings, findings, source_size), reason=library.failure, incomplete=True)


def _conclude(job: Job[GgufModel, Any], rulings: list[Ruling], findings: list[Finding], source_size: int) -> StepResult:
    statistics = BlockStatistics.of(list(_upheld_evidence(rulings)))
    notes = () if job.settings.tensor_shard else statistics.notes()  # a merge makes them, from all parts
    found = [ruling.finding for ruling in rulings if ruling.finding]
    entries = [ruling.entry for ruling in rulings]
    sizes = FileSizes(source_size, job.quantized.size)
    result = conclude(entries, [*found, *notes, *findings], job.settings, sizes)
    assert isinstance(result.facts, WeightsFacts)
    return replace(result, facts=statistics.added_to(result.facts))


def _upheld_evidence(rulings: list[Ruling]) -> Iterator[MeasuredEvidence]:
    """List the evidence of the measured tensors, less the faults that the judge put down to tuning."""
    for ruling in rulings:
        if not isinstance(ruling.evidence, MeasuredEvidence):
            continue
        if ruling.entry.verdict in (Class.QUANTIZED, Class.EXPLAINED):
            yield replace(ruling.evidence, fault=None)
        else:
            yield ruling.evidence


def _rule_from_headers(tensor: TensorInfo, expectation: Expectation) -> Ruling | None:
    """Rule on a tensor whose values cannot be compared."""
    shape = without_leading_ones(expectation.values.shape)
    entry = Entry(
        name=tensor.name,
        elements=expectation.size,
        source_bytes=expectation.source_bytes,
        verdict=Class.UNVERIFIED,
        stored_bits=8 * tensor.nbytes,
        is_matrix=is_matrix(shape),
        stored_as=tensor.type.name,
    )
    if shape != tensor.shape:
        message = f"it is {tensor.describe()}, but its source {expectation.source_name} gives {list(shape)}"
        if expectation.is_guessed:
            return Ruling(replace(entry, detail=message))
        finding = WEIGHT_MISMATCH.at(tensor.name, message, wording.QUANTIZE_AGAIN)
        return Ruling(replace(entry, verdict=Class.WRONG), finding)
    if obstacle := tensor.obstacle or expectation.obstacle or _why_incomparable(tensor, expectation):
        return Ruling(replace(entry, detail=obstacle))
    return None


def _why_incomparable(tensor: TensorInfo, expectation: Expectation) -> str | None:
    stored = tensor.type
    source = expectation.source_dtype
    if is_copy(tensor, expectation):
        return None
    holds_weights = stored.is_float or stored.name in LAYOUTS
    if not holds_weights or not (source.is_float or source.is_block):
        return f"{source.name} cannot be compared with {stored.name}"
    if not codecs.can_decode(stored):
        return f"the gguf package cannot decode {stored.name}"
    return None


def _plans(model: GgufModel, expectations: Mapping[str, Expectation], planner: Planner) -> dict[str, Plan]:
    """Plan the measuring of each tensor that is no copy."""
    plans = [
        planner.plan(model.tensors[name], expectation.values, expectation.source_dtype, expectation.uncertainty)
        for name, expectation in expectations.items()
        if not is_copy(model.tensors[name], expectation)
    ]
    stride = sampling_stride(plans)
    return {plan.tensor.name: replace(plan, row_stride=stride) for plan in plans}


def _pairs(model: GgufModel, expectations: Mapping[str, Expectation], plans: Mapping[str, Plan]) -> list[WeightPair]:
    rounding = _promised_rounding(model, plans.get(EMBEDDING))
    may_be_tuned = rounding is not Rounding.NEAREST
    pairs = []
    for name, expectation in expectations.items():
        tensor = model.tensors[name]
        if name in plans:
            pairs.append(_pair(Encoding(tensor, expectation, plans[name], may_be_tuned), rounding))
        else:
            pairs.append(_pair(Copy(tensor, expectation), Rounding.NEAREST))
    return pairs


def _promised_rounding(model: GgufModel, embedding: Plan | None) -> Rounding:
    """Say what the file shows of its quantizer. Few files tell whether that was llama.cpp's or one that tunes."""
    if records_imatrix(model):  # as only llama-quantize does
        return Rounding.NEAREST
    # A quantizer tunes a matrix to the inputs that it multiplies, and a table of rows has none. If even the
    # embedding's codes are not the nearest, they point to another checkpoint unless a tensor shows otherwise.
    if embedding and probe(embedding, len(embedding.rows) // 2).tally.count(DEFECTS):
        return Rounding.USUALLY_NEAREST
    return Rounding.UNKNOWN


def _pair(stored: Copy | Encoding, rounding: Rounding) -> WeightPair:
    tensor = stored.tensor
    expectation = stored.expectation
    source_name = "" if expectation.source_name == tensor.name else expectation.source_name
    return WeightPair(
        name=tensor.name,
        expected=expectation.values,
        source_dtype=expectation.source_dtype,
        stored=stored,
        channels=_channels(tensor),
        match=Certainty.GUESSED if expectation.is_guessed else Certainty.CERTAIN,
        rounding=rounding,
        explanation=expectation.explanation,
        hypotheses=partial(_hypotheses, tensor, expectation),
        label=Label(layer=source_name, scheme=tensor.type.name, place=source_name),
        doubt_hint=wording.COMPARE_PERPLEXITY,
        stored_bits=8 * tensor.nbytes,
        source_bytes=expectation.source_bytes,
    )


def _channels(tensor: TensorInfo) -> Channels | None:
    """A row of a matrix is one output, and each expert has inputs of its own."""
    if len(tensor.shape) < 2:
        return None
    *experts, outputs, inputs = tensor.shape
    return Channels(inputs=(*experts, 1, inputs), outputs=(*experts, outputs, 1))


def _hypotheses(tensor: TensorInfo, expectation: Expectation) -> Iterator[Hypothesis]:
    for alternative in expectation.alternatives:
        if not alternative.is_sound:
            yield Hypothesis(expected=alternative.values, sentence=alternative.description, hint=alternative.hint)
    layout = LAYOUTS.get(tensor.type.name)
    if layout and layout.bits in (3.5, 4):
        yield Hypothesis(cause=Cause.NIBBLES_SWAPPED, stored=as_encoded(tensor, swap_nibbles=True))
