"""Are the tensors that were to stay unquantized byte-identical? By default these are the checkpoint's ignore list."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from validator.architectures.links import is_in_block
from validator.architectures.roles import is_output_head, parent
from validator.formats.safetensors.dispensable import Dispensable, ties_embeddings
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.file.header import describe
from validator.formats.safetensors.layout import layout_of
from validator.formats.safetensors.match.by_name import match_weights
from validator.formats.safetensors.match.gains import is_rounded_as_gain
from validator.formats.safetensors.match.types import Match
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.weight import Weight
from validator.job import Job
from validator.report import Finding, StepName, StepResult
from validator.report.facts.weights import WeightsFacts
from validator.rules import md5 as rules
from validator.settings import QuantConfig
from validator.steps.md5 import NO_RULES, Mismatch, check_sample, digest, unmatched
from validator.system.patterns import tensor_matcher
from validator.tensors.computed import Computed
from validator.tensors.tensor import Tensor
from validator.weights.pair import Rounding
from validator.weights.summary import Class

HINT = "Add the layer to the quantizer's ignore list, keep the source's dtype, and quantize again."


def run(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    if job.settings.quant_config.exclude:
        return _by_given_rules(job)
    return _by_ignore_list(job)


def _matches(job: Job[Checkpoint, Checkpoint]) -> list[Match]:
    return [match for match in match_weights(job.reference, job.quantized).matches if not match.is_copy]


def _as_stored(source: Weight) -> Tensor:
    """A layer that is quantized in the source, and excluded, keeps its codes."""
    tensor = source.tensor
    return (tensor.codes or tensor) if isinstance(tensor, Computed) else tensor


def _is_merged(match: Match) -> bool:
    return isinstance(_as_stored(match.source), Computed)


def _by_given_rules(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    config = job.settings.quant_config
    is_excluded = tensor_matcher(config.exclude)
    chosen = [match for match in _matches(job) if is_excluded(match.name)]
    unused = _unused_globs(config.exclude, [match.name for match in chosen], job.reference)
    if not (chosen or unused):
        return StepResult.not_applicable(StepName.MD5, "the excluded head is tied, so the source does not store it")
    findings = [] if job.reference.gap else unmatched(unused, bool(chosen))
    merged = {match.name for match in chosen if _is_merged(match) and match.stored and match.stored.is_plain}
    return _hash(job, chosen, config, findings, uncompared=merged)


def _unused_globs(globs: Sequence[str], matched: list[str], source: Checkpoint) -> list[str]:
    """List the globs that match nothing. Quantizers name the head even where it is tied, and not stored."""
    unused = [glob for glob in globs if not any(map(tensor_matcher([glob]), matched))]
    if ties_embeddings(source):
        return [glob for glob in unused if not is_output_head(glob.strip("*"))]
    return unused


def _by_ignore_list(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    """The list promises that its layers are not quantized, and no more. The weights step judges other changes."""
    layout = layout_of(job.quantized)
    if not layout.ignore_list:
        return StepResult.not_applicable(StepName.MD5, f"{NO_RULES}, and the checkpoint has no ignore list")
    chosen = []
    notes = []
    for match in _matches(job):
        if match.stored and parent(match.stored.name) in layout.listed:
            chosen.append(match)
            if change := _permitted_change(match, match.stored, layout.recipe):
                hint = "The weights step compares its values."
                notes.append(rules.EXCLUDED_TENSOR_REWRITTEN.at(match.name, change, hint))
    if not chosen:
        return StepResult.not_applicable(StepName.MD5, "the checkpoint's ignore list names no tensor of the source")
    config = replace(job.settings.quant_config, exclude=layout.ignore_list)
    return _hash(job, chosen, config, notes, uncompared={note.subject for note in notes})


def _permitted_change(match: Match, stored: Weight, recipe: Recipe) -> str | None:
    before = _as_stored(match.source)
    after = stored.tensor
    if before.problem or after.problem:
        return None
    if _is_merged(match):
        return "the source's adapter was merged into it"
    if match.values is not before:
        return f"the source has it in another form, as {describe(before)}"
    if before.dtype != after.dtype:
        return f"it was cast from {describe(before)} to {describe(after)}"
    if is_rounded_as_gain(match):
        return "the quantizer added 1 to it and took it off again, which rounds it"
    excuse = _why_it_may_differ(before.name, recipe)
    return None if not excuse or before.same_bytes(after) else excuse


def _why_it_may_differ(name: str, recipe: Recipe) -> str:
    may_rescale = recipe.rescales or recipe.rounding is Rounding.UNKNOWN
    if may_rescale and is_in_block(name):
        return "its values changed, as they do when SmoothQuant or AWQ rescales its block"
    return recipe.rewrite


def _hash(
    job: Job[Checkpoint, Checkpoint],
    chosen: Sequence[Match],
    config: QuantConfig,
    findings: Sequence[Finding],
    uncompared: Collection[str] = (),
) -> StepResult:
    gap = job.reference.gap or job.quantized.gap
    comparable = _without_excused_absences(chosen, job)
    if gap and not comparable:
        return StepResult.blocked(StepName.MD5, gap)
    known = list(filter(None, (_header_mismatch(match) for match in comparable if match.name not in uncompared)))
    candidates = [(match.name, match) for match in comparable]
    config = replace(config, nodes_to_exclude=())
    result = check_sample(candidates, _comparer(job), config, known, findings, uncompared=uncompared)
    if gap:
        return replace(result, reason=f"some tensors were not hashed: {gap}", incomplete=True)
    return result


def _comparer(job: Job[Checkpoint, Checkpoint]) -> Callable[[Match], Mismatch | None]:
    """Read no float tensor again that the weights step found identical, or that another part of a split run reads."""
    facts = next((step.facts for step in job.earlier if isinstance(step.facts, WeightsFacts)), WeightsFacts())
    verdicts = {row.name: row.verdict for row in facts.tensors or ()}
    unlisted = Class.IDENTICAL if facts.part else None

    def compare(match: Match) -> Mismatch | None:
        is_float = _as_stored(match.source).dtype.is_wide_float
        return None if is_float and verdicts.get(match.name, unlisted) == Class.IDENTICAL else _content_mismatch(match)

    return compare


def _without_excused_absences(chosen: Sequence[Match], job: Job[Checkpoint, Checkpoint]) -> list[Match]:
    if job.quantized.gap:
        return [match for match in chosen if match.stored]
    dispensable = Dispensable(job.reference)
    return [match for match in chosen if match.stored or match.source.tensor not in dispensable]


def _header_mismatch(match: Match) -> Mismatch | None:
    name = match.name
    before = _as_stored(match.source)
    if match.stored is None:
        finding = rules.EXCLUDED_TENSOR_MISSING.at(name, f"the source has it as {describe(before)}", HINT)
        return Mismatch(name, "missing_in_output", finding)
    after = match.stored.tensor
    if problem := before.problem or after.problem:
        return Mismatch(name, "read_error", rules.EXCLUDED_TENSOR_UNREADABLE.at(name, problem.message))
    if (after.dtype, after.shape) == (before.dtype, before.shape):
        return None
    rule = rules.EXCLUDED_TENSOR_CHANGED if match.stored.is_plain else rules.EXCLUDED_TENSOR_QUANTIZED
    message = f"it is {describe(after)}, but {describe(before)} in the source"
    return Mismatch(name, "header_mismatch", rule.at(name, message, HINT))


def _content_mismatch(match: Match) -> Mismatch | None:
    """Compare the bytes, which is several times faster than hashing them, and hash only to report a difference."""
    assert match.stored is not None
    before = _as_stored(match.source)
    after = match.stored.tensor
    if before.same_bytes(after):
        return None
    source_md5 = digest(before.byte_chunks())
    output_md5 = digest(after.byte_chunks())
    finding = rules.EXCLUDED_TENSOR_CHANGED.at(
        match.name, f"its MD5 is {output_md5}, but {source_md5} in the source", HINT
    )
    return Mismatch(match.name, "md5_mismatch", finding, (source_md5, output_md5))
