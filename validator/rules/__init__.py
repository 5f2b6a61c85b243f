"""Every rule, declared once. These texts are `docs/rules.md`, `quantvet explain` and SARIF's help."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from validator.report import Rule

SECTIONS = {
    "reading": "Reading a file",
    "integrity": "Integrity",
    "fuzzy": "Step 4: fuzzy",
    "auxiliary": "Step 1: auxiliary",
    "metadata": "Step 3: metadata",
    "md5": "Step 2: md5",
    "invariants": "Invariants",
    "weights": "Weights",
    "outputs": "Outputs",
    "gguf": "GGUF",
    "reports": "Merged reports",
}


def section_rules(section: str) -> list[Rule]:
    return [value for value in vars(import_module(f"validator.rules.{section}")).values() if isinstance(value, Rule)]


@cache
def all_rules() -> dict[str, Rule]:
    return {rule.id: rule for section in SECTIONS for rule in section_rules(section)}
