"""Are the excluded tensors of a GGUF model byte-identical?"""

from __future__ import annotations

from dataclasses import replace

from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.job import Job
from validator.report import Finding, StepName, StepResult
from validator.rules import md5 as rules
from validator.steps.md5 import NO_RULES, Mismatch, check_sample, digest, unmatched
from validator.system.patterns import tensor_matcher

HINT = (
    "Quantize again with `--tensor-type NAME=TYPE`, `--token-embedding-type` or `--leave-output-tensor`, so that the "
    "tensor keeps the source's type."
)


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    config = job.settings.quant_config
    source = job.reference
    model = job.quantized
    if not config.has_rules:
        return StepResult.not_applicable(StepName.MD5, NO_RULES)
    if not config.exclude:
        return StepResult.not_applicable(StepName.MD5, "GGUF files have no nodes, and no `exclude` globs were given")

    is_excluded = tensor_matcher(config.exclude)
    excluded = [tensor for tensor in source.tensors.values() if is_excluded(tensor.name)]
    candidates: list[tuple[str, TensorInfo]] = []
    known: list[Mismatch] = []
    undone = source.gap
    for tensor in excluded:
        outcome = _compare_headers(tensor, model)
        if isinstance(outcome, str):
            undone = outcome
            continue
        candidates.append((tensor.name, tensor))
        if outcome:
            known.append(outcome)
    if undone and not candidates:
        return StepResult.blocked(StepName.MD5, undone)

    result = check_sample(
        candidates,
        lambda tensor: _compare_bytes(tensor, model.tensors[tensor.name]),
        replace(config, nodes_to_exclude=()),
        known,
        _unused_globs(config.exclude, excluded, source),
    )
    if undone:
        return replace(result, reason=f"some tensors were not hashed: {undone}", incomplete=True)
    return result


def _unused_globs(globs: tuple[str, ...], excluded: list[TensorInfo], source: GgufModel) -> list[Finding]:
    if source.gap:  # they may match in the part that cannot be read
        return []
    names = [tensor.name for tensor in excluded]
    unused = [glob for glob in globs if not any(map(tensor_matcher([glob]), names))]
    return unmatched(unused, anything_matched=bool(excluded))


def _compare_headers(original: TensorInfo, model: GgufModel) -> Mismatch | str | None:
    """Give a mismatch that needs no reading, or why the bytes cannot be compared, or None if they can."""
    name = original.name
    kept = model.tensors.get(name)
    if kept is None:
        finding = rules.EXCLUDED_TENSOR_MISSING.at(name, f"the source has it as {original.describe()}", HINT)
        return model.gap or Mismatch(name, "missing_in_output", finding)
    if (kept.type, kept.shape) != (original.type, original.shape):
        was_quantized = kept.type.is_quantized and kept.type != original.type
        rule = rules.EXCLUDED_TENSOR_QUANTIZED if was_quantized else rules.EXCLUDED_TENSOR_CHANGED
        message = f"it is {kept.describe()}, but {original.describe()} in the source"
        return Mismatch(name, "header_mismatch", rule.at(name, message, HINT))
    for side in (kept, original):
        if side.is_truncated:
            return Mismatch(name, "read_error", rules.EXCLUDED_TENSOR_UNREADABLE.at(name, str(side.obstacle)))
    return original.obstacle or kept.obstacle


def _compare_bytes(original: TensorInfo, kept: TensorInfo) -> Mismatch | None:
    expected = digest(original.data.byte_chunks())
    found = digest(kept.data.byte_chunks())
    if found == expected:
        return None
    finding = rules.EXCLUDED_TENSOR_CHANGED.at(kept.name, f"its MD5 is {found}, but {expected} in the source", HINT)
    return Mismatch(kept.name, "md5_mismatch", finding, (expected, found))
