"""What both routes to a GGUF model share: its tensors beside the values that they should hold."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from validator.architectures.gguf_links import gguf_links
from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.blocks.views import as_encoded
from validator.formats.gguf.checks.weights import importance, wording
from validator.formats.gguf.checks.weights.copies import is_copy
from validator.formats.gguf.checks.weights.faults import MeasuredEvidence
from validator.formats.gguf.checks.weights.statistics import BlockStatistics, row_of
from validator.formats.gguf.checks.weights.stored import Blocks
from validator.formats.gguf.evidence.flaws import DEFECTS
from validator.formats.gguf.evidence.measure import probe
from validator.formats.gguf.evidence.plan import Plan, Planner, records_imatrix, sampling_stride
from validator.formats.gguf.expected import Expectation
from validator.formats.gguf.file.imatrix import open_imatrix
from validator.formats.gguf.file.reader import EMBEDDING, OUTPUT, GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo, without_leading_ones
from validator.formats.gguf.file.types import PACKAGE_MISSING, block_types
from validator.formats.gguf.reference.libggml import Libggml
from validator.job import Job
from validator.report import StepName, StepResult
from validator.report.facts.weights import WeightsFacts
from validator.rules import gguf as rules
from validator.rules.weights import WEIGHT_MISMATCH
from validator.weights.causes import Cause
from validator.weights.correspond import Correspondence, Counterpart, Line, Unpaired
from validator.weights.links import by_name
from validator.weights.pair import Certainty, Hypothesis, Label, Rounding, channels_of, is_matrix
from validator.weights.step import check_weights
from validator.weights.summary import Class, overall_weighted_sqnr

UNUSED_IMATRIX = (
    "no reference was encoded with it: that takes --libggml, and a tensor that was made with an entry of it"
)


def check_tensors(
    job: Job[GgufModel, Any], expectations: Mapping[str, Expectation], rest: Correspondence
) -> StepResult:
    """Pair the model's tensors with `expectations`, which go by GGUF name, and give the `weights` step's result.

    `rest` has all else that the route found. The pairs are made here, since libggml must run while they are measured.
    """
    if not block_types():
        return StepResult.blocked(StepName.WEIGHTS, PACKAGE_MISSING)
    settings = job.settings
    model = job.quantized
    comparable: dict[str, Expectation] = {}
    absent = list(rest.absent)
    for name, expectation in expectations.items():
        tensor = model.tensors[name]
        if obstacle := tensor.obstacle or _why_incomparable(tensor, expectation):
            absent.append(incomparable(tensor, expectation, obstacle))
        else:
            comparable[name] = expectation.reshaped(without_leading_ones(expectation.shape))

    findings = list(rest.findings)
    with contextlib.ExitStack() as stack:
        imatrix = None
        if settings.imatrix:
            imatrix = stack.enter_context(contextlib.closing(open_imatrix(settings.imatrix, settings.workspace)))
        library = stack.enter_context(Libggml(settings.libggml)) if settings.libggml else None
        plans = _plans(model, comparable, Planner(model, library, imatrix))
        if imatrix and not any(plan.imatrix for plan in plans.values()):
            findings.append(rules.REFERENCE_PARTIAL.at("imatrix", UNUSED_IMATRIX))
        if model.metadata is not None and records_imatrix(model):
            findings += importance.unused_matrix(plans.values(), model.path.as_posix())
        rounding = _promised_rounding(model, plans.get(EMBEDDING))
        pairs = [_pair(model.tensors[name], each, plans.get(name), rounding) for name, each in comparable.items()]
        found = replace(rest, pairs=pairs, absent=absent, findings=findings)
        result = _with_block_statistics(check_weights(job, _with_wiring(found, model)), pairs)
        if imatrix and (facts := result.facts_as(WeightsFacts)):
            rows = tuple(importance.with_weighted_sqnr(facts.tensors or (), plans, imatrix))
            result = replace(result, facts=replace(facts, tensors=rows, weighted_sqnr_db=overall_weighted_sqnr(rows)))
    if library is None or library.failure is None:
        return result
    failure = rules.LIBGGML_FAILED.at(library.path.name, library.failure)
    return replace(result, findings=(*result.findings, failure), reason=library.failure, incomplete=True)


def _with_wiring(found: Correspondence, model: GgufModel) -> Correspondence:
    metadata = model.metadata
    if metadata is None:
        return found
    heads = metadata.integer(f"{metadata.architecture}.attention.head_count")
    widths = {metadata.integer(key) for key in metadata if key.endswith("feed_forward_length")}
    is_clamped = any(".swiglu_clamp_" in key for key in metadata)
    links = partial(gguf_links, heads=heads, architecture=metadata.architecture, is_clamped=is_clamped)
    return replace(found, links=partial(by_name, links), feed_forward_widths=widths)


def _with_block_statistics(result: StepResult, pairs: Iterable[Counterpart]) -> StepResult:
    """Add the evidence of the measured tensors, less the faults that the judge put down to tuning."""
    facts = result.facts
    assert isinstance(facts, WeightsFacts)
    classes = {row.name: row.verdict for row in facts.tensors or ()}
    measured = ((each.verdict.evidence, classes[each.name]) for each in pairs if each.name in classes)
    statistics = BlockStatistics(
        row_of(evidence, is_excused=kind in (Class.QUANTIZED, Class.EXPLAINED))
        for evidence, kind in measured
        if isinstance(evidence, MeasuredEvidence)
    )
    notes = () if facts.part else statistics.notes()  # a merge makes them, from all parts
    return replace(result, findings=(*result.findings, *notes), facts=statistics.added_to(facts))


def incomparable(tensor: TensorInfo, expectation: Expectation, obstacle: str) -> Unpaired:
    """Its values cannot be compared, but its shape can."""
    shape = without_leading_ones(expectation.shape)
    nbytes = expectation.nbytes or expectation.size  # an unknown type has no size
    line = Line(tensor.name, expectation.size, nbytes, is_matrix(shape), 8 * tensor.nbytes, stored_as=tensor.type.name)
    if shape == tensor.shape or expectation.is_guessed:
        return Unpaired(line, None, obstacle)
    message = f"it is {tensor.describe()}, but its source {expectation.name} gives {list(shape)}"
    return Unpaired(line, True, message, wording.QUANTIZE_AGAIN, WEIGHT_MISMATCH)


def lost_tensor(name: str, line: Line, origin: str, model: GgufModel, hint: str = "") -> Unpaired:
    """Rule on a tensor that the model should have under this name. `origin` says what the source has."""
    if model.gap:
        return Unpaired(line, None, model.gap)
    instead = f", so llama.cpp would use {EMBEDDING} in its place" if name == OUTPUT else ""
    return Unpaired(line, True, f"{origin}, but the model has no tensor for it{instead}", hint, subject=name)


def added_tensor(tensor: TensorInfo, reason: str, *, is_certain: bool = True) -> Unpaired:
    """Rule on a tensor that comes from none of the source's. llama.cpp applies it, or else refuses the file."""
    line = Line.of(tensor.data)
    is_readable = not tensor.obstacle and codecs.can_decode(tensor.type)
    if tensor.name.endswith(".bias") and is_readable and codecs.values_of(tensor).is_all(0):
        return Unpaired(line, False, "it adds zero")
    is_second_scale = tensor.name.endswith((".scale", ".input_scale"))
    return Unpaired(line, (is_certain and not is_second_scale) or None, reason, rule=rules.TENSOR_ADDED)


def _why_incomparable(tensor: TensorInfo, expectation: Expectation) -> str | None:
    stored = tensor.type
    source = expectation.dtype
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
        planner.plan(model.tensors[name], expectation.values, expectation.dtype, expectation.uncertainty)
        for name, expectation in expectations.items()
        if not is_copy(model.tensors[name], expectation)
    ]
    stride = sampling_stride(plans)
    return {plan.tensor.name: replace(plan, row_stride=stride) for plan in plans}


def _promised_rounding(model: GgufModel, embedding: Plan | None) -> Rounding:
    """Say what the file shows of its quantizer. Few files tell whether that was llama.cpp's or one that tunes."""
    if records_imatrix(model):  # as only llama-quantize does
        return Rounding.NEAREST
    # A quantizer tunes a matrix to the inputs that it multiplies, and a table of rows has none. If even the
    # embedding's codes are not the nearest, they point to another checkpoint unless a tensor shows otherwise.
    is_comparable = embedding is not None and embedding.source.shape == embedding.tensor.shape
    if embedding and is_comparable and probe(embedding, len(embedding.rows) // 2).tally.count(DEFECTS):
        return Rounding.USUALLY_NEAREST
    return Rounding.UNKNOWN


def _pair(tensor: TensorInfo, expectation: Expectation, plan: Plan | None, rounding: Rounding) -> Counterpart:
    source_name = "" if expectation.name == tensor.name else expectation.name
    pair = expectation.beside(
        Blocks(tensor, expectation, plan, may_be_tuned=rounding is not Rounding.NEAREST),
        name=tensor.name,
        channels=channels_of(tensor.shape),
        match=Certainty.CONVERTED_SOMEHOW if expectation.is_guessed else Certainty.CERTAIN,
        rounding=rounding if plan else Rounding.NEAREST,
        uncertainty=None,  # the plan has it
        hypotheses=partial(_hypotheses, tensor, expectation),
        label=Label(source_name, scheme=tensor.type.name, place=source_name, doubt_hint=wording.COMPARE_PERPLEXITY),
        stored_bits=8 * tensor.nbytes,
    )
    return Counterpart.of(pair)


def _hypotheses(tensor: TensorInfo, expectation: Expectation) -> Iterator[Hypothesis]:
    yield from expectation.mistakes()
    for values, name in expectation.requantized(tensor.type, finer=False).items():
        yield Hypothesis(expected=values, sentence=f"it was requantized from {name}", hint=wording.QUANTIZE_AGAIN)
    layout = LAYOUTS.get(tensor.type.name)
    if layout and layout.bits in (3.5, 4):
        yield Hypothesis(cause=Cause.NIBBLES_SWAPPED, stored=as_encoded(tensor, swap_nibbles=True))
