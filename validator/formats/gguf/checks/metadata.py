"""Are a GGUF model's keys those of its source, apart from what quantizing and splitting change?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from validator.formats.gguf.checks.effects import PADDED, Effect, described, effect_of, is_padded, only_older
from validator.formats.gguf.checks.keys import is_global, loadings
from validator.formats.gguf.checks.tokenizer import compare_tokenizers, is_tokenizer_key
from validator.formats.gguf.file.metadata import Metadata, Value, ValueType
from validator.formats.gguf.file.reader import GgufModel
from validator.job import Job
from validator.loaders.llama_cpp import Loading
from validator.report import Finding, Severity, StepName, StepResult
from validator.report.facts.metadata import MetadataFacts
from validator.rules import gguf as rules
from validator.rules.settings import SETTING_NOT_ACCOUNTED_FOR
from validator.steps.metadata import unaccounted

# What llama-quantize and llama-gguf-split write.
TOOL_KEYS = ("general.file_type", "general.quantization_version", "general.alignment")
TOOL_PREFIXES = ("quantize.", "split.")
# What runtimes act on, with the keys under the architecture's name. The rest of `general` is names, licences and links.
RUNTIME_KEYS = ("general.architecture", "general.type")
RUNTIME_PREFIXES = ("general.sampling.", "tokenizer.", "adapter.")
EXCERPT_BYTES = 60

Item = bytes | float | None


@dataclass(frozen=True)
class _Change:
    """The first item in which two values differ."""

    index: int
    old: Item
    new: Item


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    source = job.reference.metadata
    model = job.quantized.metadata
    if source is None:
        return StepResult.blocked(StepName.METADATA, str(job.reference.gap))
    if model is None:
        return StepResult.blocked(StepName.METADATA, str(job.quantized.gap))
    keys = [key for key in {*source, *model} if key not in TOOL_KEYS and not key.startswith(TOOL_PREFIXES)]
    of_tokenizer, not_compared = compare_tokenizers(source, model)
    others = sorted(key for key in keys if not is_tokenizer_key(key))
    findings = (*of_tokenizer, *_changed_keys(others, source, model, _settings(job)))
    errors = tuple(f"{found.subject}: {found.message}" for found in findings if found.severity is Severity.ERROR)
    facts = MetadataFacts(
        source_model_path=job.reference.path.as_posix(),
        quantized_model_path=job.quantized.path.as_posix(),
        key_count=len(keys),
        mismatches=errors,
        mismatch_count=len(errors),
    )
    undone = not_compared or unaccounted(findings)
    return StepResult(StepName.METADATA, findings, facts, undone, incomplete=undone is not None)


@dataclass(frozen=True)
class _Settings:
    """Both models as llama.cpp reads them."""

    actual: list[Loading]
    wanted: list[Loading]

    def judged(self, key: str, name: str, message: str, *, is_retyped: bool) -> Finding:
        effect = effect_of(name, self.actual, self.wanted)
        is_on_both_sides = name in self.actual[0].keys and name in self.wanted[0].keys
        if effect is Effect.UNKNOWN:
            return SETTING_NOT_ACCOUNTED_FOR.at(key, f"{message}, and llama.cpp has no key of this name")
        if effect is Effect.UNREAD:  # another runtime may read it
            severity = Severity.WARNING if is_on_both_sides else Severity.NOTE
            return rules.METADATA_CHANGED.at(key, f"{message}; llama.cpp does not use it here", severity=severity)
        if effect is Effect.NONE and not is_retyped:
            return rules.METADATA_CHANGED.at(key, f"{message}; llama.cpp computes the same", severity=Severity.NOTE)
        if effect is Effect.OLDER_ONLY:
            return rules.METADATA_CHANGED.at(key, f"{message}; {only_older(self.actual)}")
        if is_padded(name, self.actual[0], self.wanted[0]):
            return rules.METADATA_CHANGED.at(key, f"{message}; {PADDED}", severity=Severity.NOTE)
        return rules.METADATA_CHANGED.at(key, message.replace("it is missing", described(name, self.actual[0])))


def _settings(job: Job[GgufModel, GgufModel]) -> _Settings | None:
    """None unless llama.cpp knows the architecture, and both models have it. Then any difference counts."""
    actual, wanted = loadings(job.quantized), loadings(job.reference)
    names = {model.metadata.architecture for model in (job.quantized, job.reference) if model.metadata}
    return _Settings(actual, wanted) if len(names) == 1 and actual and actual[0].loader.tensors else None


def _changed_keys(keys: list[str], source: Metadata, model: Metadata, settings: _Settings | None) -> Iterator[Finding]:
    runtime_prefixes = (*RUNTIME_PREFIXES, f"{source.architecture}.")
    for key in keys:
        message = _difference(key, source, model)
        if message is None:
            continue
        name = key.removeprefix(f"{source.architecture}.")
        if settings and (name != key or is_global(settings.actual[0].loader, name)):
            single_types = {side[key].item_type for side in (source, model) if key in side and not side[key].is_array}
            yield settings.judged(key, name, message, is_retyped=len(single_types) > 1)
        elif key in RUNTIME_KEYS or key.startswith(runtime_prefixes):
            yield rules.METADATA_CHANGED.at(key, message)
        elif key not in source:
            yield rules.DESCRIPTION_CHANGED.at(key, message, severity=Severity.NOTE)
        elif key.startswith("general."):
            yield rules.DESCRIPTION_CHANGED.at(key, message)
        else:  # the converter wrote it, so some runtime reads it
            yield rules.METADATA_CHANGED.at(key, message)


def _difference(key: str, source: Metadata, model: Metadata) -> str | None:
    if key not in source:
        return f"it is {_describe(key, model)}, but the source has no such key"
    if key not in model:
        return f"it is missing, but the source has {_describe(key, source)}"
    old = source[key]
    new = model[key]
    if old.type_name != new.type_name:
        return f"its type is {new.type_name}, but {old.type_name} in the source"
    if old.has_same_bytes(new):
        return None
    change = _first_change(old, new)
    if change is None and old.byte_order != new.byte_order:
        return None
    has_parts = old.is_array or old.item_type is ValueType.STRING
    if change and has_parts and old.length == new.length:
        return _describe_change(change, in_array=old.is_array)
    return f"it is {_describe(key, model)}, but {_describe(key, source)} in the source"


def _first_change(old: Value, new: Value) -> _Change | None:
    for index, (was, now) in enumerate(zip_longest(old.items(), new.items())):
        both_nan = was != was and now != now
        if was != now and not both_nan:
            return _Change(index, was, now)
    return None


def _describe_change(change: _Change, *, in_array: bool) -> str:
    where = f"item {change.index:,} is" if in_array else "it is"
    was = change.old
    now = change.new
    if isinstance(was, bytes) and isinstance(now, bytes):
        same = next(at for at, (old, new) in enumerate(zip_longest(was, now)) if old != new)
        if same > EXCERPT_BYTES // 2:
            where = f"near byte {same:,}, {where}"
            was = was[same - EXCERPT_BYTES // 4 :]
            now = now[same - EXCERPT_BYTES // 4 :]
    return f"{where} {_show(now)}, but {_show(was)} in the source"


def _show(item: Item) -> str:
    if item is None:
        return "absent"
    if isinstance(item, float):
        return f"{item:.9g}"
    if not isinstance(item, bytes):
        return str(item)
    excerpt = repr(item[:EXCERPT_BYTES].decode(errors="replace"))
    return f"{excerpt}..." if len(item) > EXCERPT_BYTES else excerpt


def _describe(key: str, metadata: Metadata) -> str:
    value = metadata[key]
    if value.is_array:
        return f"an array of {value.length:,} items"
    return _show(next(value.items()))
