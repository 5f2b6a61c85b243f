"""The ledger: every float tensor of the source ends in exactly one class."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from validator.report import Finding, StepResult
from validator.rules import weights as rules
from validator.settings import Settings
from validator.system.patterns import name_pattern

# The share of the weights that may go unverified before the step warns and counts as incomplete.
UNVERIFIED_SHARE = 0.01
# An error with half the power of the weight itself.
RUINED_DB = 3.0
WORST_PATTERNS = 8
LISTED = 50


class Class(StrEnum):
    """From the least to the most serious; a tensor with several uses takes the most serious."""

    REMOVED = "removed"
    IDENTICAL = "identical"
    QUANTIZED = "quantized"
    EXPLAINED = "explained"
    UNVERIFIED = "unverified"
    WRONG = "wrong"


@dataclass(slots=True)
class Entry:
    name: str
    elements: int
    source_bytes: int
    verdict: Class
    detail: str = ""
    """For `explained`, how (`folded`, `equalized`, ...); for `unverified`, why."""
    stored_bits: float = 0
    """What the counterpart takes in the quantized file, with its scales and zero points."""
    left_float: bool = False
    sqnr_db: float | None = None
    max_steps: float | None = None
    exact: bool = False
    """The stored codes are exactly what rounding the source gives."""
    is_matrix: bool = True
    """Biases, gains and scalars stay out of the chart of worst layers and of the user's SQNR bound."""


def conclude(
    entries: Sequence[Entry],
    findings: Iterable[Finding],
    settings: Settings,
    sizes: tuple[int, int],
    more_facts: dict[str, Any] | None = None,
) -> StepResult:
    """The step's result. `sizes` are the bytes of the source's files and of the quantized model's."""
    unverified = sorted((e for e in entries if e.verdict is Class.UNVERIFIED), key=lambda entry: -entry.source_bytes)
    used = [entry for entry in entries if entry.verdict is not Class.REMOVED]
    total = sum(entry.source_bytes for entry in used)
    verified = 1 - sum(entry.source_bytes for entry in unverified) / total if total else 1.0
    stored = [entry for entry in used if entry.stored_bits]
    elements, stored_elements = (sum(entry.elements for entry in group) for group in (used, stored))
    measured = [entry for entry in entries if entry.sqnr_db is not None and entry.is_matrix]
    classes = {verdict: [e.source_bytes for e in entries if e.verdict is verdict] for verdict in Class}
    facts = {
        "verified_fraction": math.floor(verified * 1e6) / 1e6,
        "classes": {verdict.value: {"count": len(group), "bytes": sum(group)} for verdict, group in classes.items()},
        "explained": dict(sorted(Counter(e.detail for e in entries if e.verdict is Class.EXPLAINED).items())),
        "exactly_rounded": sum(entry.exact for entry in entries),
        "float_fraction": round(sum(e.elements for e in used if e.left_float) / elements, 6) if elements else 0.0,
        "bits_per_weight": round(sum(e.stored_bits for e in stored) / stored_elements, 3) if stored_elements else None,
        "source_bytes": sizes[0],
        "quantized_bytes": sizes[1],
        "worst_layers": _worst_layers(measured),
        "unverified": [{"name": e.name, "bytes": e.source_bytes, "reason": e.detail} for e in unverified[:LISTED]],
        **(more_facts or {}),
    }
    found = (*findings, *_bounds(unverified, measured, verified, settings))
    if verified >= 1 - UNVERIFIED_SHARE:
        return StepResult("weights", found, facts)
    reason = f"{1 - verified:.1%} of the weights are unverified"
    # With all but a sliver left unjudged, "ok" would read as a pass.
    return StepResult("weights", found, facts, reason, skipped=verified < UNVERIFIED_SHARE, incomplete=True)


def _bounds(unverified: list[Entry], measured: list[Entry], verified: float, settings: Settings) -> Iterator[Finding]:
    if unverified:
        first = unverified[0]
        message = (
            f"{1 - verified:.1%} of the weights, in {len(unverified)} tensors, are unverified; "
            f"the largest is {first.name}: {first.detail}"
        )
        if settings.min_verified_fraction is not None and verified < settings.min_verified_fraction:
            wanted = f"at least {settings.min_verified_fraction:.1%} must be verified"
            yield rules.VERIFIED_FRACTION_LOW.at(first.name, f"{wanted}, but {message}")
        elif verified < 1 - UNVERIFIED_SHARE:
            yield rules.WEIGHTS_UNVERIFIED.at(first.name, message)
    if (floor := settings.min_weight_sqnr) is not None:
        for entry in measured:
            if entry.sqnr_db is not None and entry.sqnr_db < floor:
                yield rules.WEIGHT_SQNR_LOW.at(entry.name, f"its SQNR is {entry.sqnr_db:.1f} dB, below {floor:g} dB")


def _worst_layers(measured: list[Entry]) -> list[dict[str, Any]]:
    """The name patterns whose worst tensor has the lowest SQNR."""
    groups: dict[str, list[tuple[float, str, float | None]]] = {}
    for entry in measured:
        if entry.sqnr_db is not None and math.isfinite(entry.sqnr_db):
            groups.setdefault(name_pattern(entry.name), []).append((entry.sqnr_db, entry.name, entry.max_steps))
    rows = sorted((min(group, key=lambda row: row[:2])[:2], pattern, group) for pattern, group in groups.items())
    return [
        {"pattern": pattern, "count": len(group), "worst": name, "sqnr_db": round(sqnr, 2), "max_steps": _most(group)}
        for (sqnr, name), pattern, group in rows[:WORST_PATTERNS]
    ]


def _most(group: list[tuple[float, str, float | None]]) -> float | None:
    steps = [row[2] for row in group if row[2] is not None and math.isfinite(row[2])]
    return round(max(steps), 2) if steps else None
