"""Is this a whole GGUF model: all shards present, and every tensor where it belongs?"""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.gguf.file.header import VERSIONS, Header
from validator.formats.gguf.file.reader import GgufModel, Tensor, tensors_of
from validator.formats.gguf.file.types import why_unknown
from validator.job import Job
from validator.report import Finding, StepResult
from validator.rules import gguf as rules
from validator.rules import reading
from validator.system.errors import Damage, ReadError

# GGML_MAX_NAME, which counts the closing zero, and GGML_MAX_DIMS.
LLAMA_NAME_BYTES = 63
LLAMA_RANK = 4


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    model = job.quantized
    findings = [*_lost_data(model, ""), *_splitting(model), *_repeats(model)]
    for header in model.headers:
        findings += [*_placement(header), *_llama_limits(header)]
    if job.source is not None:
        findings += _lost_data(job.source, "in the source, ")
    unsupported = _unsupported(model)
    findings += [rules.UNSUPPORTED.at(subject, reason) for reason, subject in unsupported.items()]
    first = model.headers[0]
    facts = {
        "gguf_version": first.version,
        "alignment": first.alignment,
        "shard_count": len(model.shards),
        "key_count": len(first.values),
        "tensor_count": len(model.tensors),
    }
    return StepResult("integrity", tuple(findings), facts, next(iter(unsupported), None), incomplete=bool(unsupported))


def _unsupported(model: GgufModel) -> dict[str, str]:
    """Each reason, and the first file or tensor that it holds for."""
    found: dict[str, str] = {}
    for header in model.headers:
        if header.version not in VERSIONS:
            found.setdefault(f"GGUF version {header.version} is too new to be read", header.file.name)
        elif header.big_endian:
            found.setdefault("the file is big-endian, so its tensors are not read", header.file.name)
    for tensor in model.tensors.values():
        if not tensor.type.known:
            found.setdefault(why_unknown(tensor.type), tensor.name)
    return found


def _lost_data(model: GgufModel, whose: str) -> Iterator[Finding]:
    for number, shard in enumerate(model.shards, 1):
        if isinstance(error := shard.content, ReadError):
            rule = rules.SHARD_MISSING if error.damage is Damage.DATA_MISSING else reading.BY_DAMAGE[error.damage]
            yield rule.at(shard.path.name, f"{whose}shard {number} of {len(model.shards)}: {error.message}")
    if (count := model.headers[0].integer("split.count") or 0) > 1 and len(model.shards) == 1:
        message = f"{whose}this is one of {count} shards, but its name does not lead to the others"
        yield rules.SHARD_MISSING.at(model.path.name, message)
    for tensor in sorted(model.tensors.values(), key=lambda tensor: tensor.start):
        if tensor.ragged:
            message = f"{whose}its rows of {tensor.shape[0]:,} are no multiple of {tensor.type.name}'s block size"
            hint = "Quantize again without `--pure`, so that such tensors fall back to a type with smaller blocks."
            yield reading.PAYLOAD_SIZE_MISMATCH.at(tensor.name, f"{message}, {tensor.type.block}", hint)
        elif tensor.cut_off:
            file, end = tensor.header.file, tensor.start + tensor.nbytes
            needed = f"takes bytes {tensor.start:,} to {end:,}" if tensor.nbytes else f"starts at byte {tensor.start:,}"
            message = f"{whose}{file.name} is truncated: it ends at byte {file.size:,}, but this tensor {needed}"
            yield reading.FILE_TRUNCATED.at(tensor.name, message)


def _splitting(model: GgufModel) -> Iterator[Finding]:
    total = len(model.shards)
    if total == 1:
        return
    for number, shard in enumerate(model.shards):
        if isinstance(header := shard.content, Header) and header.version in VERSIONS:
            for key, expected in (("split.no", number), ("split.count", total)):
                if (found := header.integer(key)) != expected:
                    message = f"{key} is {'absent' if found is None else found}, but the name implies {expected}"
                    yield rules.SHARD_MISMATCH.at(shard.path.name, message)
    held = sum(len(header.tensors) for header in model.headers)
    for header in model.headers:
        if model.gap is None and (declared := header.integer("split.tensors.count")) not in (None, held):
            message = f"split.tensors.count is {declared}, but the shards hold {held} tensors"
            yield rules.SHARD_MISMATCH.at(header.file.name, message)
            break


def _repeats(model: GgufModel) -> Iterator[Finding]:
    for header in model.headers:
        for key in header.repeated_keys:
            yield rules.NAME_REPEATED.at(key, f"{header.file.name} has this key more than once")
        for info in header.tensors:
            if model.tensors[info.name].info is not info:
                yield rules.NAME_REPEATED.at(info.name, f"{header.file.name} holds a second tensor of this name")


def _placement(header: Header) -> Iterator[Finding]:
    tensors = tensors_of(header)
    misplaced = list(_misplaced(tensors, header.alignment))
    yield from misplaced
    if misplaced or not tensors or any(tensor.cut_off or tensor.ragged or not tensor.type.known for tensor in tensors):
        return
    expected = 0
    for tensor in tensors:
        if tensor.info.offset != expected:
            message = f"its offset is {tensor.info.offset:,}, but llama.cpp expects {expected:,}"
            yield rules.NOT_LOADABLE.at(tensor.name, message)
            return
        expected += tensor.nbytes + -tensor.nbytes % header.alignment
    if (rest := header.file.size - header.data_start - expected) > 0:
        yield rules.TRAILING_BYTES.at(header.file.name, f"{rest:,} bytes follow the last tensor, {tensors[-1].name}")


def _misplaced(tensors: list[Tensor], alignment: int) -> Iterator[Finding]:
    for tensor in tensors:
        if tensor.info.offset % alignment:
            message = f"its offset, {tensor.info.offset:,}, is no multiple of the alignment, {alignment}"
            yield rules.TENSOR_MISPLACED.at(tensor.name, message)
        elif tensor.inside is not None:
            yield rules.TENSOR_MISPLACED.at(tensor.name, f"it starts at byte {tensor.start:,}, inside {tensor.inside}")


def _llama_limits(header: Header) -> Iterator[Finding]:
    for key, value in header.values.items():
        if value.type_name == "array of ARRAY":
            yield rules.NOT_LOADABLE.at(key, "its value is an array of arrays")
    for info in header.tensors:
        if (length := len(info.name.encode())) > LLAMA_NAME_BYTES:
            yield rules.NOT_LOADABLE.at(info.name, f"its name has {length} bytes, more than {LLAMA_NAME_BYTES}")
        if len(info.dims) > LLAMA_RANK:
            yield rules.NOT_LOADABLE.at(info.name, f"it has {len(info.dims)} dimensions, more than {LLAMA_RANK}")
