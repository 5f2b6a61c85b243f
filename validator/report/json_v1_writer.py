"""Turns a report into the objects of schema 1. Keys may be added to the schema, but never changed or removed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from validator.report.findings import Finding
    from validator.report.types import Change, Comparison, ModelReport, Provenance, Report, StepResult

SCHEMA = 1
MAX_EVIDENCE = 20

JsonObject = dict[str, Any]

_FINITE_SCALARS = frozenset({type(None), bool, int, str})


def report(value: Report) -> JsonObject:
    return {
        "schema": SCHEMA,
        "ok": value.ok,
        "status": value.status,
        "summary": value.summary,
        "evidence": _first_lines(value.evidence()),
        "next_actions": _first_lines(value.next_actions()),
        **_if_set(shard=_shard(value)),
        "models": [model(entry) for entry in value.models],
    }


def _shard(value: Report) -> JsonObject | None:
    if value.shard is None:
        return None
    index, count = value.shard
    return {"index": index, "count": count, **_if_set(dealt_from=value.dealt_from)}


def model(value: ModelReport) -> JsonObject:
    written = {
        "quantized": value.quantized,
        "source": value.source,
        **_if_set(origin=strict_json(value.origin.to_plain())),
        "ok": value.ok,
        "steps": [step(result) for result in value.steps],
    }
    if value.provenance:
        written["provenance"] = _provenance(value.provenance)
    if value.baseline:
        written["baseline"] = comparison(value.baseline)
    return written


def _provenance(value: Provenance) -> JsonObject:
    return {
        "version": value.version,
        "settings": strict_json(value.settings),
        "quantized_files": [file._asdict() for file in value.quantized_files],
        "source_files": [file._asdict() for file in value.source_files],
        **_if_set(contents=value.contents),
    }


def step(value: StepResult) -> JsonObject:
    failed_without_judging = value.skipped and value.ok is False
    return {
        "step": str(value.step),
        "status": value.status,
        "ok": value.ok,
        "reason": value.reason,
        **_if_set(incomplete=value.incomplete, skipped=failed_without_judging),
        "findings": [finding(found) for found in value.findings],
        "facts": strict_json(value.facts),
    }


def finding(value: Finding) -> JsonObject:
    return {
        "rule": value.rule,
        "severity": value.severity.value,
        "subject": value.subject,
        "message": value.message,
        "hint": value.hint,
        **_if_set(also=list(value.also), waived=value.waived, related=list(value.related)),
    }


def comparison(value: Comparison) -> JsonObject:
    return {
        "model": value.model,
        "figures": [_change(change) for change in value.figures],
        "layers": [_change(change) for change in value.layers],
        "new": [finding(found) for found in value.new],
        "mended": [finding(found) for found in value.fixed],
    }


def _change(value: Change) -> JsonObject:
    return {"name": value.name, "before": value.before, "after": value.after}


def strict_json(value: Any) -> Any:
    """Copy a value in JSON's own types. JSON has no NaN or infinity, so those become null."""
    if type(value) in _FINITE_SCALARS:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict | Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if hasattr(value, "tolist"):  # numpy's scalars and arrays
        return strict_json(value.tolist())
    return value


def _if_set(**optional: Any) -> JsonObject:
    return {key: value for key, value in optional.items() if value}


def _first_lines(lines: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(lines))
    if len(distinct) <= MAX_EVIDENCE:
        return distinct
    return [*distinct[:MAX_EVIDENCE], f"... and {len(distinct) - MAX_EVIDENCE} more"]
