"""Are the tensors that were to stay unquantized byte-identical? By default these are the checkpoint's ignore list."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.file.header import describe
from validator.formats.safetensors.layout import Layout, layout_of
from validator.formats.safetensors.match import Match, match_weights, may_be_dropped
from validator.formats.safetensors.modules import is_output_head, split_name
from validator.formats.safetensors.rescaling.gains import is_rounded_as_gain
from validator.formats.safetensors.rescaling.wiring import is_in_block
from validator.job import Job
from validator.report import Finding, StepName, StepResult
from validator.rules import md5 as rules
from validator.settings import QuantConfig
from validator.steps.md5 import NO_RULES, Mismatch, check_sample, digest, unmatched
from validator.system.patterns import tensor_matcher
from validator.weights.pair import Rounding

HINT = "Add the layer to the quantizer's ignore list, keep the source's dtype, and quantize again."


def run(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    if job.settings.quant_config.exclude:
        return _by_given_rules(job)
    return _by_ignore_list(job)


def _by_given_rules(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    config = job.settings.quant_config
    is_excluded = tensor_matcher(config.exclude)
    matches = [match for match in match_weights(job.reference, job.quantized).matches if not match.is_copy]
    chosen = [match for match in matches if is_excluded(match.source.name)]
    unused = [glob for glob in config.exclude if not any(map(tensor_matcher([glob]), (m.source.name for m in chosen)))]
    if not any(is_output_head(split_name(match.source.name)[0]) for match in matches):
        unused = [glob for glob in unused if not is_output_head(glob.strip("*"))]  # a tied head is not stored
    if not chosen and not unused:
        return StepResult.not_applicable(StepName.MD5, "the excluded head is tied, so the source does not store it")
    findings = [] if job.reference.gap else unmatched(unused, bool(chosen))
    return _hash(job, chosen, config, findings)


def _by_ignore_list(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    layout = layout_of(job.quantized)
    if layout.method is None or not layout.method.exempt_names:
        return StepResult.not_applicable(StepName.MD5, f"{NO_RULES}, and the checkpoint has no ignore list")
    matches = [match for match in match_weights(job.reference, job.quantized).matches if not match.is_copy]
    chosen = [match for match in matches if match.stored and split_name(match.stored.name)[0] in layout.listed]
    if not chosen:
        return StepResult.not_applicable(StepName.MD5, "the checkpoint's ignore list names no tensor of the source")
    # The list promises that these are not quantized, and no more. The weights step judges any other change.
    notes = [
        rules.EXCLUDED_TENSOR_REWRITTEN.at(match.source.name, change, "The weights step compares its values.")
        for match in chosen
        if (change := _permitted_change(match, layout))
    ]
    config = replace(job.settings.quant_config, exclude=tuple(layout.method.exempt_names))
    return _hash(job, chosen, config, notes, uncompared={note.subject for note in notes})


def _permitted_change(match: Match, layout: Layout) -> str | None:
    if match.stored is None or not (match.source.is_plain and match.stored.is_plain):
        return None if match.source.layer is None else "the source has it quantized"
    before = match.source.tensor
    after = match.stored.tensor
    if match.expected is not before:
        return f"it was saved as {match.stored.name}, {describe(after)}"
    if before.dtype != after.dtype and after.dtype.is_wide_float:
        return f"it was cast from {describe(before)} to {describe(after)}"
    if is_rounded_as_gain(match):
        return "the quantizer added 1 to it and took it off again, which rounds it"
    recipe = layout.recipe
    may_be_rescaled = (recipe.rescales or recipe.rounding is Rounding.UNKNOWN) and is_in_block(before.name)
    if (may_be_rescaled or recipe.rewrite) and not before.same_bytes(after):
        return recipe.rewrite or "its values changed, as they do when SmoothQuant or AWQ rescales its block"
    return None


def _hash(
    job: Job[Checkpoint, Checkpoint],
    chosen: Sequence[Match],
    config: QuantConfig,
    findings: Sequence[Finding],
    uncompared: Collection[str] = (),
) -> StepResult:
    gap = job.reference.gap or job.quantized.gap
    present = [match for match in chosen if match.stored or not (gap or may_be_dropped(match.source, job.reference))]
    if gap and not present:
        return StepResult.blocked(StepName.MD5, gap)
    headers = (_header_mismatch(match) for match in present if match.source.name not in uncompared)
    known = [mismatch for mismatch in headers if mismatch]
    candidates = [(match.source.name, match) for match in present]
    config = replace(config, nodes_to_exclude=())
    result = check_sample(candidates, _content_mismatch, config, known, findings, uncompared=uncompared)
    if gap:
        return replace(result, reason=f"some tensors were not hashed: {gap}", incomplete=True)
    return result


def _header_mismatch(match: Match) -> Mismatch | None:
    name = match.source.name
    before = match.source.tensor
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
    before = match.source.tensor
    after = match.stored.tensor
    if before.same_bytes(after):
        return None
    digests = digest(before.byte_chunks()), digest(after.byte_chunks())
    message = f"its MD5 is {digests[1]}, but {digests[0]} in the source"
    return Mismatch(before.name, "md5_mismatch", rules.EXCLUDED_TENSOR_CHANGED.at(before.name, message, HINT), digests)
