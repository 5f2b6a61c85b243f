"""All rules in the manual's order. Their texts are `docs/rules.md`, `quantvet explain` and SARIF's help."""

from __future__ import annotations

from functools import cache
from types import ModuleType

from validator.report import Rule
from validator.rules import (
    auxiliary,
    contents,
    conversion,
    fuzzy,
    gguf,
    graph,
    integrity,
    invariants,
    md5,
    metadata,
    outputs,
    reading,
    reports,
    safetensors,
    settings,
    sources,
    target,
    weights,
)

SECTIONS = {
    "Reading a file": reading,
    "The source": sources,
    "Integrity": integrity,
    "What one file shows": contents,
    "Step 4: fuzzy": fuzzy,
    "Step 1: auxiliary": auxiliary,
    "Step 3: metadata": metadata,
    "Settings, as the loader reads them": settings,
    "Step 2: md5": md5,
    "Invariants": invariants,
    "Weights": weights,
    "Graph": graph,
    "Target": target,
    "Outputs": outputs,
    "GGUF": gguf,
    "Safetensors": safetensors,
    "Conversion from a checkpoint": conversion,
    "Merged reports": reports,
}


def section_rules(section: ModuleType) -> list[Rule]:
    return [value for value in vars(section).values() if isinstance(value, Rule)]


@cache
def all_rules() -> dict[str, Rule]:
    return {rule.id: rule for section in SECTIONS.values() for rule in section_rules(section)}
