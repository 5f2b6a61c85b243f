"""The ledger: every float tensor of the source ends in exactly one class."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from validator.report import Finding, StepResult
from validator.report.facts.weights import ErrorMap, TensorRow
from validator.rules import weights as rules
from validator.settings import Settings
from validator.weights.summary import Class, FileSizes, summarize, summarize_part

__all__ = ["Class", "Entry", "FileSizes", "conclude"]


@dataclass(frozen=True, slots=True)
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
    layer: str = ""
    kind: str = ""
    stored_as: str = ""
    error_map: ErrorMap | None = None
    position: int | None = None
    """Its place in the ledger of the whole model. A split run needs that to merge its parts."""


def conclude(entries: Sequence[Entry], findings: Iterable[Finding], settings: Settings, sizes: FileSizes) -> StepResult:
    """Give the step's result. In a split run, `entries` are those of this part."""
    is_split = settings.tensor_shard is not None
    rows = [_row(entry, is_split=is_split) for entry in entries]
    totals = summarize_part(rows, settings, sizes) if is_split else summarize(rows, settings, sizes)
    return replace(totals, findings=(*findings, *totals.findings, *_below_bound(entries, settings)))


def _row(entry: Entry, *, is_split: bool) -> TensorRow:
    return TensorRow(
        name=entry.name,
        layer=entry.layer or None,
        kind=entry.kind or None,
        verdict=entry.verdict.value,
        detail=entry.detail or None,
        stored_as=entry.stored_as or None,
        elements=entry.elements,
        source_bytes=entry.source_bytes,
        stored_bits=entry.stored_bits,
        is_matrix=entry.is_matrix,
        left_float=entry.left_float,
        exact=entry.exact,
        sqnr_db=_rounded(entry.sqnr_db),
        max_steps=_rounded(entry.max_steps),
        error_map=entry.error_map,
        position=entry.position if is_split else None,
    )


def _rounded(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return round(value, 2)


def _below_bound(entries: Iterable[Entry], settings: Settings) -> Iterable[Finding]:
    bound = settings.min_weight_sqnr
    if bound is None:
        return
    for entry in entries:
        if entry.is_matrix and entry.sqnr_db is not None and entry.sqnr_db < bound:
            yield rules.WEIGHT_SQNR_LOW.at(entry.name, f"its SQNR is {entry.sqnr_db:.1f} dB, below {bound:g} dB")
