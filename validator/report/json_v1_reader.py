"""Reads a JSON report back. It may be a fork's artifact, so nothing in it is taken on trust."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from validator.report.facts.by_step import read_facts
from validator.report.facts.record import LARGEST_NUMBER
from validator.report.findings import Finding, Severity
from validator.report.json_v1_writer import SCHEMA, JsonObject
from validator.report.types import Change, Comparison, FileIdentity, ModelReport, Origin, Provenance, Report, StepResult
from validator.system.errors import UsageError

# A model's entry takes tens of kilobytes, and 250 bytes more for each tensor.
MAX_REPORT_BYTES = 128 * 2**20
MAX_NESTING = 16
MAX_SHARDS = 10_000
_IDENTIFIER = re.compile(r"[a-z][a-z0-9_]{0,79}")

T = TypeVar("T")


class _Invalid(ValueError):
    """Its message names a key of ours and never quotes the file."""


def load_report(path: Path) -> Report:
    """Read a saved report, or raise UsageError. One whose verdicts contradict its findings is refused."""
    data = _read_bytes(path)
    try:
        return _report(_Entry(json.loads(data, parse_constant=_refuse_constant)))
    except _Invalid as error:
        cause = str(error)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno} is not valid JSON"
    except (ValueError, RecursionError):
        cause = "it cannot be parsed"
    raise UsageError(f"{path} is not a report from `quantvet check --format json`: {cause}.")


def _read_bytes(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"The report {path} is not a regular file.")
        if path.stat().st_size > MAX_REPORT_BYTES:
            raise UsageError(f"The report {path} is above the limit of {MAX_REPORT_BYTES // 2**20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"The report {path} cannot be read: {error.strerror}.") from None


def _refuse_constant(name: str) -> NoReturn:
    raise _Invalid(f"it holds a bare {name}")


class _Entry:
    """An object of the file. Each method gives a value of the type asked for, or raises `_Invalid`."""

    def __init__(self, value: Any) -> None:
        if not isinstance(value, dict):
            raise _Invalid("an object was expected")
        self._values: JsonObject = value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._values.get(key, default)
        if type(value) is not kind:
            raise _Invalid(f"`{key}` is absent or of the wrong type")
        return value

    def optional(self, key: str, kind: type[T]) -> T | None:
        if self._values.get(key) is None:
            return None
        return self.get(key, kind)

    def each(self, key: str, read: Callable[[_Entry], T]) -> tuple[T, ...]:
        return tuple(read(_Entry(item)) for item in self.get(key, list))

    def names(self, key: str) -> tuple[str, ...]:
        names = self.get(key, list, [])
        if not all(isinstance(name, str) for name in names):
            raise _Invalid(f"`{key}` is not a list of names")
        return tuple(names)

    def identifier(self, key: str) -> str:
        value = self.get(key, str)
        if not _IDENTIFIER.fullmatch(value):
            raise _Invalid(f"a `{key}` is not a snake_case name")
        return value

    def number(self, key: str) -> float:
        value: Any = self._values.get(key)
        if type(value) not in (int, float) or abs(value) >= LARGEST_NUMBER:
            raise _Invalid(f"`{key}` is not a number")
        number: float = value
        return number

    def free_form(self, key: str) -> JsonObject:
        """An object that may hold anything, but no deeper than recursive code can follow."""
        value = self.get(key, dict, {})
        containers: list[Any] = [value]
        for _ in range(MAX_NESTING):
            containers = _containers_inside(containers)
        if containers:
            raise _Invalid(f"the values of `{key}` are nested too deeply")
        return value

    def require_agreement(self, **derived: object) -> None:
        for key, value in derived.items():
            if self._values.get(key, value) != value:
                raise _Invalid(f"its `{key}` contradicts its findings")


def _containers_inside(containers: list[Any]) -> list[Any]:
    inside: list[Any] = []
    for container in containers:
        items = container.values() if isinstance(container, dict) else container
        inside += [item for item in items if type(item) in (dict, list)]
    return inside


def _report(entry: _Entry) -> Report:
    schema = entry.get("schema", int)
    if schema != SCHEMA:
        raise _Invalid(f"its schema is {str(schema)[:10]}, and this version reads {SCHEMA}")
    models = entry.each("models", _model)
    shard = entry.optional("shard", dict)
    report = Report(models) if shard is None else _shard(_Entry(shard), models)
    entry.require_agreement(ok=report.ok, status=report.status)
    return report


def _shard(entry: _Entry, models: tuple[ModelReport, ...]) -> Report:
    index = entry.get("index", int)
    count = entry.get("count", int)
    if not 1 <= index <= count <= MAX_SHARDS:
        raise _Invalid("`shard` is out of range")
    return Report(models, (index, count), entry.optional("dealt_from", str))


def _model(entry: _Entry) -> ModelReport:
    baseline = entry.optional("baseline", dict)
    provenance = entry.optional("provenance", dict)
    model = ModelReport(
        quantized=entry.get("quantized", str),
        source=entry.optional("source", str),
        steps=entry.each("steps", _step),
        baseline=None if baseline is None else _comparison(_Entry(baseline)),
        origin=Origin.from_plain(entry.free_form("origin")),
        provenance=None if provenance is None else _provenance(_Entry(provenance)),
    )
    if not model.steps:
        raise _Invalid("a model has no `steps`")
    entry.require_agreement(ok=model.ok)
    return model


def _provenance(entry: _Entry) -> Provenance:
    return Provenance(
        version=entry.get("version", str),
        settings=entry.free_form("settings"),
        quantized_files=entry.each("quantized_files", _file_identity),
        source_files=entry.each("source_files", _file_identity),
        contents=entry.optional("contents", str),
    )


def _file_identity(entry: _Entry) -> FileIdentity:
    return FileIdentity(entry.get("name", str), entry.get("size", int), entry.get("fingerprint", str))


def _step(entry: _Entry) -> StepResult:
    name = entry.identifier("step")
    step = StepResult(
        step=name,
        findings=entry.each("findings", _finding),
        facts=read_facts(name, entry.free_form("facts")),
        reason=entry.optional("reason", str),
        skipped=entry.get("skipped", bool, default=entry.get("status", str) == "skipped"),
        incomplete=entry.get("incomplete", bool, default=False),
    )
    entry.require_agreement(ok=step.ok, status=step.status)
    return step


def _finding(entry: _Entry) -> Finding:
    severity = entry.get("severity", str)
    if severity not in tuple(Severity):
        raise _Invalid("a `severity` is unknown")
    return Finding(
        rule=entry.identifier("rule"),
        severity=Severity(severity),
        subject=entry.get("subject", str),
        message=entry.get("message", str),
        hint=entry.get("hint", str),
        also=entry.names("also"),
        waived=entry.get("waived", bool, default=False),
        related=entry.names("related"),
    )


def _comparison(entry: _Entry) -> Comparison:
    return Comparison(
        model=entry.optional("model", str),
        figures=entry.each("figures", _change),
        layers=entry.each("layers", _change),
        new=entry.each("new", _finding),
        fixed=entry.each("mended", _finding),
    )


def _change(entry: _Entry) -> Change:
    return Change(entry.get("name", str), entry.number("before"), entry.number("after"))
