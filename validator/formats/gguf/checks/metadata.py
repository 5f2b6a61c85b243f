"""Are a GGUF model's keys those of its source, apart from what quantizing and splitting change?"""

from __future__ import annotations

from itertools import islice, zip_longest

from validator.formats.gguf.file.header import ARRAY, STRING, Header, Value
from validator.formats.gguf.file.reader import GgufModel
from validator.job import Job
from validator.report import Finding, Severity, StepResult
from validator.rules import gguf as rules

TOOL_KEYS = ("general.file_type", "general.quantization_version", "general.alignment")
TOOL_PREFIXES = ("quantize.", "split.")
# The other keys under `general` are names, licences and links.
STEERING_KEYS = ("general.architecture", "general.type")
STEERING_PREFIXES = ("general.sampling.", "tokenizer.", "adapter.")
EXCERPT = 60
TOKENS = "tokenizer.ggml.tokens"
# A message spells these out, which takes a walk through the vocabulary.
SPECIAL_TOKENS = [f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos", "eot", "eom", "padding", "unknown")]


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    source, model = job.reference.metadata, job.quantized.metadata
    if source is None or model is None:
        return StepResult.blocked("metadata", str(job.reference.gap if source is None else job.quantized.gap))
    steering = (*STEERING_PREFIXES, f"{source.text('general.architecture')}.")
    keys = [
        key for key in {*source.values, *model.values} if key not in TOOL_KEYS and not key.startswith(TOOL_PREFIXES)
    ]
    findings: list[Finding] = []
    for key in sorted(keys, key=lambda key: (not key.startswith("tokenizer."), key)):
        if (message := _difference(key, source, model)) is None:
            continue
        added = key not in source.values
        if key in STEERING_KEYS or key.startswith(steering) or not (added or key.startswith("general.")):
            findings.append(rules.METADATA_CHANGED.at(key, message))
        else:
            findings.append(rules.DESCRIPTION_CHANGED.at(key, message, severity=Severity.NOTE if added else None))
    mismatches = [f"{found.subject}: {found.message}" for found in findings if found.severity is Severity.ERROR]
    facts = {
        "source_model_path": job.reference.path.as_posix(),
        "quantized_model_path": job.quantized.path.as_posix(),
        "key_count": len(keys),
        "mismatches": mismatches,
        "mismatch_count": len(mismatches),
    }
    return StepResult("metadata", tuple(findings), facts)


def _difference(key: str, source: Header, model: Header) -> str | None:
    old, new = source.values.get(key), model.values.get(key)
    if old is None:
        return f"it is {_describe(key, model)}, but the source has no such key"
    if new is None:
        return f"it is missing, but the source has {_describe(key, source)}"
    if old.type_name != new.type_name:
        return f"its type is {new.type_name}, but {old.type_name} in the source"
    if old.order == new.order and all(a == b for a, b in zip_longest(old.pieces(), new.pieces())):
        return None
    pairs = enumerate(zip_longest(old.items(), new.items()))
    first = next(((index, a, b) for index, (a, b) in pairs if a != b and (a == a or b == b)), None)  # NaN equals NaN
    if first is None and old.order != new.order:
        return None
    if first is None or (old.kind == ARRAY and old.length != new.length) or old.kind not in (ARRAY, STRING):
        return f"it is {_describe(key, model)}, but {_describe(key, source)} in the source"
    index, was, now = first
    where = f"item {index:,} is" if old.kind == ARRAY else "it is"
    if isinstance(was, bytes) and isinstance(now, bytes):
        same = next((i for i, (a, b) in enumerate(zip_longest(was, now)) if a != b), 0)
        if same > EXCERPT // 2:
            start = same - EXCERPT // 4
            where, was, now = f"near byte {same:,}, {where}", was[start:], now[start:]
    return f"{where} {_show(now)}, but {_show(was)} in the source"


def _show(item: bytes | float | None) -> str:
    if isinstance(item, bytes):
        return repr(item[:EXCERPT].decode(errors="replace")) + ("..." if len(item) > EXCERPT else "")
    return "absent" if item is None else f"{item:.9g}" if isinstance(item, float) else str(item)


def _describe(key: str, header: Header) -> str:
    value = header.values[key]
    if value.kind == ARRAY:
        return f"an array of {value.length:,} items"
    return _show(next(value.items())) + (_token(value, header) if key in SPECIAL_TOKENS else "")


def _token(value: Value, header: Header) -> str:
    tokens, index = header.values.get(TOKENS), value.integer()
    if tokens is None or tokens.kind != ARRAY or index is None:
        return ""
    if not 0 <= index < tokens.length:
        return " (no token)"
    return f" ({_show(next(islice(tokens.items(), index, None), None))})"
