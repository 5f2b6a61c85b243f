"""Is this a whole GGUF model: all shards present, every tensor where it belongs, and all of it loadable?"""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.gguf.checks import companions, tokenizer
from validator.formats.gguf.checks.declarations import contradicted_declarations
from validator.formats.gguf.file.header import Header, round_up
from validator.formats.gguf.file.metadata import ValueType
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.file.types import REMOVED_TYPES, TYPE_COUNT, why_unknown
from validator.job import Job
from validator.report import Finding, StepName, StepResult
from validator.report.facts.integrity import IntegrityFacts
from validator.rules import gguf as rules
from validator.rules import reading
from validator.system.errors import Damage, ReadError

# GGML_MAX_NAME less the closing zero, and GGML_MAX_DIMS.
LLAMA_NAME_BYTES = 63
LLAMA_RANK = 4
# ggml gives out about three type codes a year, in order. This many more may exist before quantvet knows of them.
FUTURE_TYPES = 16


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    model = job.quantized
    findings = [*_lost_data(model, ""), *_mismatched_shards(model), *_repeated_names(model), *_refused_types(model)]
    for header in model.headers:
        findings += _placement(header)
        findings += _beyond_llama_limits(header)
    findings += contradicted_declarations(model)
    findings += companions.refusals(model)
    findings += tokenizer.check_alone(model, has_source=job.pair.source is not None)
    if job.source is not None:
        findings += _lost_data(job.source, "in the source, ")
    unsupported = _unsupported(model)
    findings += [rules.UNSUPPORTED.at(subject, reason) for reason, subject in unsupported.items()]

    first = model.headers[0]
    facts = IntegrityFacts(
        size_bytes=model.size,
        gguf_version=first.version,
        alignment=first.alignment,
        shard_count=len(model.shards),
        key_count=len(first.metadata),
        tensor_count=len(model.tensors),
    )
    reason = next(iter(unsupported), None)
    return StepResult(StepName.INTEGRITY, tuple(findings), facts, reason, incomplete=bool(unsupported))


def _why_refused(tensor: TensorInfo, model: GgufModel) -> str | None:
    """Say why llama.cpp refuses a tensor's type code, unless a newer version may know it."""
    code = tensor.type.code
    if code in REMOVED_TYPES:
        return why_unknown(tensor.type)
    if tensor.type.is_known or code < TYPE_COUNT:
        return None
    unknown = f"llama.cpp has no type {code}: its codes end at {TYPE_COUNT - 1}"
    if code >= TYPE_COUNT + FUTURE_TYPES:
        return unknown
    if model.preset:  # a new type comes with a new preset
        return f"{unknown}, and the preset {model.preset} uses no newer one"
    return None


def _refused_types(model: GgufModel) -> Iterator[Finding]:
    for tensor in model.tensors.values():
        if reason := _why_refused(tensor, model):
            yield rules.TYPE_REFUSED.at(tensor.name, reason)


def _unsupported(model: GgufModel) -> dict[str, str]:
    """Map each reason why a sound part may go unchecked to the first file or tensor that it holds for."""
    found: dict[str, str] = {}
    for header in model.headers:
        if header.is_too_new:
            found.setdefault(f"GGUF version {header.version} is too new to be read", header.file.name)
        elif header.is_big_endian:
            found.setdefault("the file is big-endian, so its tensors are not read", header.file.name)
    for tensor in model.tensors.values():
        if not tensor.type.is_known and not _why_refused(tensor, model):
            found.setdefault(why_unknown(tensor.type), tensor.name)
    return found


def _lost_data(model: GgufModel, whose: str) -> Iterator[Finding]:
    """Report absent shards and incomplete tensors. `whose` starts each message."""
    for number, shard in enumerate(model.shards, 1):
        error = shard.content
        if isinstance(error, ReadError):
            rule = rules.SHARD_MISSING if error.damage is Damage.DATA_MISSING else reading.BY_DAMAGE[error.damage]
            yield rule.at(shard.path.name, f"{whose}shard {number} of {len(model.shards)}: {error.message}")
    if len(model.shards) == 1 < model.declared_shard_count:
        message = f"{whose}this is one of {model.declared_shard_count} shards, but its name does not lead to the others"
        yield rules.SHARD_MISSING.at(model.path.name, message)
    for tensor in sorted(model.tensors.values(), key=lambda tensor: tensor.start):
        if tensor.has_partial_blocks:
            yield _partial_blocks(tensor, whose)
        elif tensor.is_truncated:
            yield _truncated(tensor, whose)


def _partial_blocks(tensor: TensorInfo, whose: str) -> Finding:
    block_size = f"{tensor.type.name}'s block size, {tensor.type.block_values}"
    message = f"{whose}its rows of {tensor.row_length:,} are no multiple of {block_size}"
    hint = "Quantize again without `--pure`, so that such tensors fall back to a type with smaller blocks."
    return reading.PAYLOAD_SIZE_MISMATCH.at(tensor.name, message, hint)


def _truncated(tensor: TensorInfo, whose: str) -> Finding:
    needed = f"starts at byte {tensor.start:,}"
    if tensor.nbytes:
        needed = f"takes bytes {tensor.start:,} to {tensor.start + tensor.nbytes:,}"
    message = f"{whose}{tensor.file.name} is truncated: it ends at byte {tensor.file.size:,}, but this tensor {needed}"
    return reading.FILE_TRUNCATED.at(tensor.name, message)


def _mismatched_shards(model: GgufModel) -> Iterator[Finding]:
    if len(model.shards) == 1:
        return
    for index, shard in enumerate(model.shards):
        header = shard.content
        if isinstance(header, Header) and not header.is_too_new:
            yield from _split_key(header, "split.no", index, "the name implies")
            yield from _split_key(header, "split.count", len(model.shards), "the name implies")
    if model.gap is None:
        yield from _tensor_total(model)


def _tensor_total(model: GgufModel) -> Iterator[Finding]:
    """Report the first shard that declares another number of tensors. llama.cpp requires the key only in the first."""
    held = sum(len(header.tensors) for header in model.headers)
    first, *later = model.headers
    declaring = [first, *(header for header in later if "split.tensors.count" in header.metadata)]
    for header in declaring:
        if findings := list(_split_key(header, "split.tensors.count", held, "the shards hold")):
            yield from findings
            return


def _split_key(header: Header, key: str, expected: int, evidence: str) -> Iterator[Finding]:
    found = header.metadata.integer(key)
    if found != expected:
        shown = "absent" if found is None else found
        yield rules.SHARD_MISMATCH.at(header.file.name, f"{key} is {shown}, but {evidence} {expected}")


def _repeated_names(model: GgufModel) -> Iterator[Finding]:
    for header in model.headers:
        for key in header.repeated_keys:
            yield rules.NAME_REPEATED.at(key, f"{header.file.name} has this key more than once")
        for tensor in header.tensors:
            if model.tensors[tensor.name] is not tensor:
                yield rules.NAME_REPEATED.at(tensor.name, f"{header.file.name} holds a second tensor of this name")


def _placement(header: Header) -> list[Finding]:
    if misplaced := list(_misplaced(header)):
        return misplaced
    if header.tensors and all(map(_has_known_extent, header.tensors)):
        return list(_gaps(header))
    return []


def _has_known_extent(tensor: TensorInfo) -> bool:
    return tensor.type.is_known and not (tensor.is_truncated or tensor.has_partial_blocks)


def _misplaced(header: Header) -> Iterator[Finding]:
    for tensor in header.tensors:
        if tensor.offset % header.alignment:
            message = f"its offset, {tensor.offset:,}, is no multiple of the alignment, {header.alignment}"
            yield rules.TENSOR_MISPLACED.at(tensor.name, message)
        elif tensor.overlaps is not None:
            message = f"it starts at byte {tensor.start:,}, inside {tensor.overlaps}"
            yield rules.TENSOR_MISPLACED.at(tensor.name, message)


def _gaps(header: Header) -> Iterator[Finding]:
    """Report the first tensor that does not follow straight on the one before, or else any bytes after the last."""
    expected = 0
    for tensor in header.tensors:
        if tensor.offset != expected:
            message = f"its offset is {tensor.offset:,}, but llama.cpp expects {expected:,}"
            yield rules.NOT_LOADABLE.at(tensor.name, message)
            return
        expected += round_up(tensor.nbytes, header.alignment)
    trailing = header.file.size - header.data_start - expected
    if trailing > 0:
        message = f"{trailing:,} bytes follow the last tensor, {header.tensors[-1].name}"
        yield rules.TRAILING_BYTES.at(header.file.name, message)


def _beyond_llama_limits(header: Header) -> Iterator[Finding]:
    for key, value in header.metadata.items():
        if value.item_type is ValueType.ARRAY:
            yield rules.NOT_LOADABLE.at(key, "its value is an array of arrays")
    for tensor in header.tensors:
        name_bytes = len(tensor.name.encode())
        if name_bytes > LLAMA_NAME_BYTES:
            yield rules.NOT_LOADABLE.at(tensor.name, f"its name has {name_bytes} bytes, more than {LLAMA_NAME_BYTES}")
        if tensor.declared_rank > LLAMA_RANK:
            message = f"it has {tensor.declared_rank} dimensions, more than {LLAMA_RANK}"
            yield rules.NOT_LOADABLE.at(tensor.name, message)
