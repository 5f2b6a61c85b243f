"""Where two JSON values differ, key by key."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from validator.report import Finding, Rule, Severity

# Keys under which a library records its own version, or where it loaded the model from.
STAMPS = frozenset(
    {"transformers_version", "optimum_version", "_diffusers_version", "__version__", "_commit_hash"}
    | {"_name_or_path", "name_or_path", "_attn_implementation_autoset", "_from_model_config"}
)
# Keys that a quantizer adds to describe its own work.
QUANTIZER_STAMPS = frozenset({"quantization_config", "quantization", "compression_config"})
MAX_QUOTED_CHARACTERS = 80
# Real configs nest a few levels. Below this, values are compared whole.
MAX_DEPTH = 32


class _Absent:
    """Stands for the value of a key that one side lacks."""


ABSENT = _Absent()


@dataclass(frozen=True)
class Difference:
    path: tuple[str | int, ...]
    source: Any
    copy: Any

    @property
    def is_added(self) -> bool:
        return self.source is ABSENT

    @property
    def is_lost(self) -> bool:
        return self.copy is ABSENT

    @property
    def keys(self) -> list[str]:
        return [part for part in self.path if isinstance(part, str)]

    @property
    def where(self) -> str:
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return shorten("".join(parts).removeprefix("."))

    @property
    def is_stamp(self) -> bool:
        """A vocabulary may hold any word as a key, but its values are numbers."""
        if int in (type(self.source), type(self.copy)):
            return False
        added_by_quantizer = self.is_added and not QUANTIZER_STAMPS.isdisjoint(self.keys[-1:])
        return added_by_quantizer or not STAMPS.isdisjoint(self.keys)

    def __str__(self) -> str:
        if isinstance(self.source, list) and isinstance(self.copy, list):
            where = self.where or "the list"
            return f"{where} has {len(self.copy):,} items, but {len(self.source):,} in the source"
        return f"{self.where or 'the value'} is {quote(self.copy)}, but {quote(self.source)} in the source"


@dataclass(frozen=True)
class Change:
    """A difference in meaning, and the side file in which to look for it."""

    rule: Rule
    file: str
    message: str
    severity: Severity = Severity.ERROR

    @property
    def finding(self) -> Finding:
        return self.rule.at(self.file, self.message, severity=self.severity)


def differences(source: Any, copy: Any, path: tuple[str | int, ...] = ()) -> Iterator[Difference]:
    can_descend = len(path) < MAX_DEPTH
    both_objects = isinstance(source, Mapping) and isinstance(copy, Mapping)
    both_lists = isinstance(source, list) and isinstance(copy, list)
    if can_descend and both_objects:
        for key in {**source, **copy}:
            yield from differences(source.get(key, ABSENT), copy.get(key, ABSENT), (*path, key))
    elif can_descend and both_lists and len(source) == len(copy):
        for index, items in enumerate(zip(source, copy, strict=True)):
            yield from differences(*items, (*path, index))
    elif not _same_value(source, copy):
        yield Difference(path, source, copy)


def _same_value(one: Any, other: Any) -> bool:
    """In Python, True equals 1 and NaN differs from itself."""
    both_nan = one != one and other != other
    return both_nan or (one == other and isinstance(one, bool) == isinstance(other, bool))


def setting_differences(source: Any, copy: Any) -> Iterator[Difference]:
    """Compare two files of settings, in which stamps do not count and null is the same as absent."""
    for found in differences(source, copy):
        before = ABSENT if found.source is None else found.source
        after = ABSENT if found.copy is None else found.copy
        if before is not after and not found.is_stamp:
            yield Difference(found.path, before, after)


def shorten(text: str) -> str:
    if len(text) <= MAX_QUOTED_CHARACTERS:
        return text
    return text[: MAX_QUOTED_CHARACTERS - 3] + "..."


def quote(value: Any) -> str:
    if value is ABSENT:
        return "absent"
    if isinstance(value, Mapping):
        return "an object"
    if isinstance(value, list) and any(isinstance(item, Mapping | list) for item in value):
        return "a list"
    return shorten(json.dumps(value, ensure_ascii=False))
