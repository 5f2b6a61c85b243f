"""Are the excluded tensors of a GGUF model byte-identical?"""

from __future__ import annotations

from dataclasses import replace

from validator.formats.gguf.file.reader import GgufModel, Tensor
from validator.job import Job
from validator.report import StepResult
from validator.rules import md5 as rules
from validator.steps.md5 import NO_RULES, Mismatch, check_sample, digest, unmatched
from validator.system.patterns import tensor_matcher

HINT = (
    "Quantize again with `--tensor-type NAME=TYPE`, `--token-embedding-type` or `--leave-output-tensor`, so that the "
    "tensor keeps the source's type."
)


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    config, source, model = job.settings.quant_config, job.reference, job.quantized
    if not config.exclude:
        reason = "GGUF files have no nodes, and no `exclude` globs were given" if config.has_rules else NO_RULES
        return StepResult.not_applicable("md5", reason)
    excluded = tensor_matcher(config.exclude)
    chosen = [tensor for tensor in source.tensors.values() if excluded(tensor.name)]
    unused = [glob for glob in config.exclude if not any(map(tensor_matcher([glob]), (t.name for t in chosen)))]
    known, candidates, undone = [], [], source.gap
    for tensor in chosen:
        other = model.tensors.get(tensor.name)
        if other is None and model.gap:
            undone = model.gap
        elif mismatch := _header_mismatch(tensor, other):
            known.append(mismatch)
            candidates.append((tensor.name, tensor))
        elif other is not None and (obstacle := tensor.obstacle or other.obstacle):
            undone = obstacle
        else:
            candidates.append((tensor.name, tensor))
    if undone and not candidates:
        return StepResult.blocked("md5", undone)
    findings = [] if source.gap else unmatched(unused, bool(chosen))
    config = replace(config, nodes_to_exclude=())
    result = check_sample(candidates, lambda t: _content_mismatch(t, model.tensors[t.name]), config, known, findings)
    return replace(result, reason=f"some tensors were not hashed: {undone}", incomplete=True) if undone else result


def _header_mismatch(tensor: Tensor, other: Tensor | None) -> Mismatch | None:
    name = tensor.name
    if other is None:
        finding = rules.EXCLUDED_TENSOR_MISSING.at(name, f"the source has it as {tensor.describe()}", HINT)
        return Mismatch(name, "missing_in_output", finding)
    if (other.type, other.shape) != (tensor.type, tensor.shape):
        quantized = other.type.is_quantized and other.type != tensor.type
        rule = rules.EXCLUDED_TENSOR_QUANTIZED if quantized else rules.EXCLUDED_TENSOR_CHANGED
        message = f"it is {other.describe()}, but {tensor.describe()} in the source"
        return Mismatch(name, "header_mismatch", rule.at(name, message, HINT))
    if other.cut_off or tensor.cut_off:
        message = str((other if other.cut_off else tensor).obstacle)
        return Mismatch(name, "read_error", rules.EXCLUDED_TENSOR_UNREADABLE.at(name, message))
    return None


def _content_mismatch(tensor: Tensor, other: Tensor) -> Mismatch | None:
    was, now = digest(tensor.pieces()), digest(other.pieces())
    if was == now:
        return None
    finding = rules.EXCLUDED_TENSOR_CHANGED.at(tensor.name, f"its MD5 is {now}, but {was} in the source", HINT)
    return Mismatch(tensor.name, "md5_mismatch", finding, (was, now))
