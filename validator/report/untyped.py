"""Reading a step's facts. They may come from a saved report, so any key may be absent or hold anything."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from validator.report import ModelReport

Facts = Mapping[str, Any]


def facts_of(model: ModelReport, step: str) -> Facts:
    result = model.step(step)
    return result.facts if result else {}


def number(facts: Facts, key: str) -> float | None:
    """A finite number that arithmetic and formatting are safe on."""
    value = facts.get(key)
    return value if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100 else None


def text(facts: Facts, key: str) -> str:
    value = facts.get(key)
    return value if isinstance(value, str) else ""


def mapping(facts: Facts, key: str) -> Facts:
    value = facts.get(key)
    return value if isinstance(value, Mapping) else {}


def items(facts: Facts, key: str) -> list[Any]:
    value = facts.get(key)
    return list(value) if isinstance(value, list | tuple) else []


def records(facts: Facts, key: str) -> list[Facts]:
    return [item for item in items(facts, key) if isinstance(item, Mapping)]


def counts(facts: Facts, key: str) -> dict[str, float]:
    """A histogram, largest first."""
    found = mapping(facts, key)
    pairs = [(str(name), count) for name in found if (count := number(found, name)) is not None]
    return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))
