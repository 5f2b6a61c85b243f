"""The totals of the `weights` step. They follow from its rows alone, so the parts of a split run add up exactly."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from validator.report import Finding, StepName, StepResult
from validator.report.facts.weights import (
    ClassTotal,
    SavedOverride,
    TensorRow,
    UnverifiedTensor,
    WeightsFacts,
    WeightsPart,
    WorstLayer,
)
from validator.rules import weights as rules
from validator.settings import Settings
from validator.system.patterns import name_pattern

# Share of the weights' bytes that may go unverified before the step warns. With any, it is incomplete.
UNVERIFIED_SHARE = 0.01
# How many name patterns the chart of worst layers has, how many tensors a list, and how many get an error map.
WORST_PATTERNS = 8
LISTED = 50
MAX_ERROR_MAPS = 20


class Class(StrEnum):
    """From the least to the most serious; a tensor with several uses takes the most serious."""

    REMOVED = "removed"
    IDENTICAL = "identical"
    QUANTIZED = "quantized"
    EXPLAINED = "explained"
    UNVERIFIED = "unverified"
    WRONG = "wrong"


class FileSizes(NamedTuple):
    """The bytes of each model's files."""

    source: int
    quantized: int


def summarize(rows: Sequence[TensorRow], settings: Settings, sizes: FileSizes) -> StepResult:
    """Give the totals of a whole model, and the findings about how much of it was verified."""
    facts = _totals(_with_worst_maps(rows), sizes)
    verified = _verified_fraction(rows)
    unverified = _unverified(rows)
    if not unverified:
        return StepResult(StepName.WEIGHTS, (), facts)
    largest = unverified[0]
    message = (
        f"{1 - verified:.1%} of the weights, in {len(unverified)} tensors, are unverified; "
        f"the largest is {largest.name}: {largest.detail}"
    )
    findings: tuple[Finding, ...] = ()
    if verified < 1 - UNVERIFIED_SHARE:
        reason = f"{1 - verified:.1%} of the weights are unverified"
        findings = (rules.WEIGHTS_UNVERIFIED.at(largest.name, message),)
    else:  # no warning names them
        others = f", as are {len(unverified) - 1:,} more" if len(unverified) > 1 else ""
        reason = f"{largest.name} is unverified{others}: {largest.detail}"
    bound = settings.min_verified_fraction
    if bound is not None and verified < bound:
        message = f"at least {bound:.1%} must be verified, but {message}"
        findings = (rules.VERIFIED_FRACTION_LOW.at(largest.name, message),)
    # With all but a sliver left unjudged, "ok" would read as a pass.
    judged_nothing = verified < UNVERIFIED_SHARE
    return StepResult(StepName.WEIGHTS, findings, facts, reason, skipped=judged_nothing, incomplete=True)


def summarize_part(rows: Sequence[TensorRow], settings: Settings, sizes: FileSizes) -> StepResult:
    """Give the totals of one part of a split run, with the settings that the merge needs to judge the whole."""
    assert settings.tensor_shard is not None
    index, count = settings.tensor_shard
    overrides = tuple(
        SavedOverride(rule=override.rule, severity=override.severity, subjects=override.subjects)
        for override in settings.overrides
    )
    part = WeightsPart(
        index=index,
        count=count,
        min_verified_fraction=settings.min_verified_fraction,
        strict=settings.strict,
        overrides=overrides,
    )
    reason = reason_of_part(index, count)
    return StepResult(StepName.WEIGHTS, (), replace(_totals(rows, sizes), part=part), reason, incomplete=True)


def reason_of_part(index: int, count: int) -> str:
    return f"only part {index} of {count} of the weights was judged"


def _with_worst_maps(rows: Sequence[TensorRow]) -> list[TensorRow]:
    """Keep the error maps that an unsplit run draws."""
    kept = list(rows)
    mapped = sorted((index for index, row in enumerate(rows) if row.error_map), key=lambda index: rows[index].urgency())
    for index in mapped[MAX_ERROR_MAPS:]:
        kept[index] = replace(rows[index], error_map=None)
    return kept


def _totals(rows: Sequence[TensorRow], sizes: FileSizes) -> WeightsFacts:
    counts = Counter(row.verdict for row in rows)
    nbytes: Counter[str] = Counter()
    for row in rows:
        nbytes[row.verdict] += row.source_bytes
    explanations = Counter(row.detail or "" for row in rows if row.verdict == Class.EXPLAINED)
    used = [row for row in rows if row.verdict != Class.REMOVED]
    measured = [(row, row.sqnr_db) for row in rows if row.is_matrix and row.sqnr_db is not None]
    # The matrices that were kept as they were count too. Otherwise rounding one would raise the SQNR.
    kept = [row for row in rows if row.is_matrix and row.sqnr_db is None and row.verdict == Class.IDENTICAL]
    sized = [row for row in used if row.stored_bits]
    elements = _elements(sized)
    listed = _unverified(rows)[:LISTED]
    return WeightsFacts(
        verified_fraction=math.floor(_verified_fraction(rows) * 1e6) / 1e6,
        classes={kind.value: ClassTotal(count=counts[kind], bytes=nbytes[kind]) for kind in Class},
        explained=dict(sorted(explanations.items())),
        exactly_rounded=sum(row.exact for row in rows),
        float_fraction=round(_elements(row for row in used if row.left_float) / (_elements(used) or 1), 6),
        bits_per_weight=round(sum(row.stored_bits for row in sized) / elements, 3) if elements else None,
        sqnr_db=_overall_sqnr(measured, _elements(kept)),
        weighted_sqnr_db=overall_weighted_sqnr(rows),
        source_bytes=sizes.source,
        quantized_bytes=sizes.quantized,
        worst_layers=_worst_layers(measured),
        unverified=tuple(UnverifiedTensor(name=r.name, bytes=r.source_bytes, reason=r.detail or "") for r in listed),
        tensors=tuple(rows),
    )


def _elements(rows: Iterable[TensorRow]) -> int:
    return sum(row.elements for row in rows)


def _unverified(rows: Sequence[TensorRow]) -> list[TensorRow]:
    """The largest come first."""
    return sorted((row for row in rows if row.verdict == Class.UNVERIFIED), key=lambda row: -row.source_bytes)


def _verified_fraction(rows: Sequence[TensorRow]) -> float:
    total = sum(row.source_bytes for row in rows if row.verdict != Class.REMOVED)
    return 1 - sum(row.source_bytes for row in _unverified(rows)) / total if total else 1.0


def overall_weighted_sqnr(rows: Sequence[TensorRow]) -> float | None:
    """Average over the matrices that an importance matrix covers."""
    return _overall_sqnr([(row, row.weighted_sqnr_db) for row in rows if row.weighted_sqnr_db is not None], 0)


def _overall_sqnr(measured: Sequence[tuple[TensorRow, float]], noiseless_elements: int) -> float | None:
    """Average the matrices' ratios of noise to signal, each by its number of values, and give that in decibels."""
    elements = noiseless_elements + _elements(row for row, _ in measured)
    # A saved report may hold any number; 1000 dB keep the power inside a double.
    noise = math.fsum(row.elements * 10 ** (-max(sqnr_db, -1000) / 10) for row, sqnr_db in measured)
    if elements <= 0 or noise <= 0:
        return None
    return round(10 * math.log10(elements / noise), 2)


def _worst_layers(measured: Sequence[tuple[TensorRow, float]]) -> tuple[WorstLayer, ...]:
    """List the name patterns whose worst tensor has the lowest SQNR."""
    groups: dict[str, list[tuple[float, str, float | None]]] = {}
    for row, sqnr_db in measured:
        name = row.layer or row.name
        groups.setdefault(name_pattern(name), []).append((sqnr_db, name, row.max_steps))
    layers = []
    for pattern, group in groups.items():
        sqnr_db, worst = min((sqnr_db, name) for sqnr_db, name, _ in group)
        max_steps = max((steps for _, _, steps in group if steps is not None), default=None)
        layers.append(WorstLayer(pattern=pattern, count=len(group), worst=worst, sqnr_db=sqnr_db, max_steps=max_steps))
    return tuple(sorted(layers, key=lambda layer: (layer.sqnr_db, layer.worst))[:WORST_PATTERNS])
