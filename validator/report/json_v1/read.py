"""Reading a JSON report back. It may be a fork's artifact, so nothing in it is taken on trust."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from validator.report import SCHEMA, Change, Comparison, Finding, ModelReport, Report, Severity, StepResult
from validator.report.facts.by_step import read_facts
from validator.report.untyped import number
from validator.system.errors import UsageError

# A model's entry takes tens of kilobytes, so this holds thousands.
MAX_REPORT_BYTES = 128 * 2**20
MAX_FACT_DEPTH = 16
MAX_SHARDS = 10_000
_IDENTIFIER = re.compile(r"[a-z][a-z0-9_]{0,79}")

T = TypeVar("T")


class _Invalid(ValueError):
    """Its message names a key of ours and never quotes the file."""


def load_report(path: Path) -> Report:
    """Verdicts are derived from the findings anew; a file whose own verdicts differ from those is refused."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"The report {path} is not a regular file.")
        with path.open("rb") as file:
            data = file.read(min(path.stat().st_size, MAX_REPORT_BYTES) + 1)
    except OSError as error:
        raise UsageError(f"The report {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_REPORT_BYTES:
        raise UsageError(f"The report {path} is above the limit of {MAX_REPORT_BYTES // 2**20} MiB.")
    try:
        return _report(json.loads(data, parse_constant=_no_constant))
    except _Invalid as error:
        cause = str(error)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno} is not valid JSON"
    except (ValueError, RecursionError):
        cause = "it cannot be parsed"
    raise UsageError(f"{path} is not a report from `quantvet check --format json`: {cause}.")


def _no_constant(name: str) -> NoReturn:
    raise _Invalid(f"it holds a bare {name}")


def _get(entry: Any, key: str, kind: type[T], default: T | None = None) -> T:
    if not isinstance(entry, dict):
        raise _Invalid(f"an object with `{key}` was expected")
    value = entry.get(key, default)
    if type(value) is not kind:
        raise _Invalid(f"`{key}` is absent or of the wrong type")
    return value


def _optional(entry: dict[str, Any], key: str, kind: type[T]) -> T | None:
    return None if entry.get(key) is None else _get(entry, key, kind)


def _each(entry: Any, key: str, read: Callable[[Any], T]) -> tuple[T, ...]:
    return tuple(map(read, _get(entry, key, list)))


def _identifier(entry: Any, key: str) -> str:
    value = _get(entry, key, str)
    if not _IDENTIFIER.fullmatch(value):
        raise _Invalid(f"a `{key}` is not a snake_case name")
    return value


def _agree(entry: dict[str, Any], **derived: object) -> None:
    for key, value in derived.items():
        if entry.get(key, value) != value:
            raise _Invalid(f"its `{key}` contradicts its findings")


def _report(entry: Any) -> Report:
    if (schema := _get(entry, "schema", int)) != SCHEMA:
        raise _Invalid(f"its schema is {str(schema)[:10]}, and this version reads {SCHEMA}")
    shard = None
    if (part := _optional(entry, "shard", dict)) is not None:
        shard = _get(part, "index", int), _get(part, "count", int)
        if not 1 <= shard[0] <= shard[1] <= MAX_SHARDS:
            raise _Invalid("`shard` is out of range")
    report = Report(_each(entry, "models", _model), shard)
    _agree(entry, ok=report.ok, status=report.status)
    return report


def _model(entry: Any) -> ModelReport:
    quantized, steps = _get(entry, "quantized", str), _each(entry, "steps", _step)
    if not steps:
        raise _Invalid("a model has no `steps`")
    baseline = None if entry.get("baseline") is None else _comparison(_get(entry, "baseline", dict))
    model = ModelReport(quantized, _optional(entry, "source", str), steps, baseline)
    _agree(entry, ok=model.ok)
    return model


def _step(entry: Any) -> StepResult:
    facts = _get(entry, "facts", dict, {})
    level: list[Any] = [facts]
    for _ in range(MAX_FACT_DEPTH):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inside if isinstance(item, dict | list)]
    if level:
        raise _Invalid("its `facts` are nested too deeply")
    step = StepResult(
        _identifier(entry, "step"),
        _each(entry, "findings", _finding),
        read_facts(_identifier(entry, "step"), facts),
        _optional(entry, "reason", str),
        skipped=_get(entry, "skipped", bool, _get(entry, "status", str) == "skipped"),
        incomplete=_get(entry, "incomplete", bool, False),
    )
    _agree(entry, ok=step.ok, status=step.status)
    return step


def _finding(entry: Any) -> Finding:
    severity, also = _get(entry, "severity", str), _get(entry, "also", list, [])
    if severity not in tuple(Severity):
        raise _Invalid("a `severity` is unknown")
    if not all(isinstance(name, str) for name in also):
        raise _Invalid("`also` is not a list of names")
    subject, message, hint = (_get(entry, key, str) for key in ("subject", "message", "hint"))
    waived = _get(entry, "waived", bool, False)
    return Finding(_identifier(entry, "rule"), Severity(severity), subject, message, hint, tuple(also), waived)


def _comparison(entry: dict[str, Any]) -> Comparison:
    return Comparison(
        _optional(entry, "model", str),
        _each(entry, "figures", _change),
        _each(entry, "layers", _change),
        _each(entry, "new", _finding),
        _each(entry, "mended", _finding),
    )


def _change(entry: Any) -> Change:
    name, before, after = _get(entry, "name", str), number(entry, "before"), number(entry, "after")
    if before is None or after is None:
        raise _Invalid("`before` or `after` is not a number")
    return Change(name, before, after)
