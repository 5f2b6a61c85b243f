"""The ledger: every float tensor of the source, and every one that the model adds, ends in exactly one class."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from validator.report import Finding, StepResult
from validator.report.facts.weights import TensorRow
from validator.rules import weights as rules
from validator.settings import Settings
from validator.tensors.lazy import release_buffers
from validator.weights.correspond import Correspondence, Counterpart, Line, Unpaired
from validator.weights.describe import error_map
from validator.weights.outcomes import Outcome
from validator.weights.parts import names_in_part
from validator.weights.summary import MAX_ERROR_MAPS, Class, summarize, summarize_part
from validator.weights.verdict import State, Verdict

_SERIOUSNESS = {kind: rank for rank, kind in enumerate(Class)}
_UNUSED = Outcome(Class.REMOVED)


@dataclass(slots=True)
class _Row:
    """A tensor takes the most serious class, and the lowest precision, of all its uses."""

    line: Line
    outcome: Outcome = _UNUSED
    sqnr_db: float | None = None
    max_steps: float | None = None
    exact: bool = False
    failed: Counterpart | None = None
    """The use whose error a map can show."""

    def add(self, line: Line, outcome: Outcome) -> None:
        if self.line.is_term and not line.is_term:
            self.line = line
        # What became of a term says nothing of the tensor's own use, unless it is amiss.
        is_amiss = _SERIOUSNESS[outcome.kind] >= _SERIOUSNESS[Class.UNVERIFIED]
        is_folded = self.line.is_term and outcome.kind is Class.EXPLAINED
        if line.is_term and not (is_amiss or is_folded):
            return
        self.line.left_float &= line.left_float
        if self.outcome is _UNUSED or _SERIOUSNESS[outcome.kind] > _SERIOUSNESS[self.outcome.kind]:
            self.outcome = outcome

    def add_precision(self, line: Line, outcome: Outcome, verdict: Verdict) -> None:
        if self.sqnr_db is None or (outcome.sqnr_db is not None and outcome.sqnr_db < self.sqnr_db):
            self.sqnr_db = outcome.sqnr_db
            self.max_steps = verdict.max_steps if line.has_steps else None
            self.exact = verdict.state is State.EXACT and (verdict.evidence is None or verdict.evidence.exact)


class Ledger:
    """Lists the tensors in the order of their first use, and the unpaired ones last."""

    def __init__(self, found: Correspondence, part: tuple[int, int] | None) -> None:
        self._found = found
        self._rows: dict[Hashable, _Row] = {}
        self._findings: dict[Hashable, Finding] = {}
        self._names: set[str] | None = None
        """Those that this job of a split run judges."""
        self._positions: dict[Hashable, int] = {}
        if part:
            lines = {_key(line, each): line for each in found.pairs for line in each.lines()}
            lines |= {_key(each.line, each): each.line for each in (*found.absent, *found.added)}
            self._names = names_in_part(((line.name, line.elements) for line in lines.values()), part)
            self._positions = {key: position for position, key in enumerate(lines)}

    def covers(self, each: Counterpart) -> bool:
        return self._names is None or any(map(self._has, each.lines()))

    def _has(self, line: Line) -> bool:
        return self._names is None or line.name in self._names

    def enter(self, each: Counterpart, outcome: Outcome) -> None:
        for index, line in enumerate(each.lines()):
            if not self._has(line):
                continue
            row = self._enter(line, each, outcome, outcome.finding if index == 0 else None)
            if not line.is_term:
                row.add_precision(line, outcome, each.verdict)
                if outcome.kind is Class.WRONG and each.has_failed:
                    row.failed = row.failed or each

    def enter_unpaired(self, each: Unpaired, rule: Callable[[Unpaired], Outcome]) -> None:
        if self._has(each.line):
            outcome = rule(each)
            self._enter(each.line, each, outcome, outcome.finding)

    def _enter(self, line: Line, owner: object, outcome: Outcome, finding: Finding | None) -> _Row:
        key = _key(line, owner)
        row = self._rows.setdefault(key, _Row(line))
        row.add(line, outcome)
        if finding:  # once under each rule, however many layers share the tensor
            self._findings.setdefault((key, finding.rule), finding)
        return row

    def conclude(self, findings: Iterable[Finding], settings: Settings) -> StepResult:
        rows = [_as_fact(row, self._positions.get(key)) for key, row in self._rows.items()]
        self._draw_the_worst(rows)
        totals = (summarize_part if settings.tensor_shard else summarize)(rows, settings, self._found.sizes)
        least = settings.min_weight_sqnr
        too_low = [
            rules.WEIGHT_SQNR_LOW.at(row.line.name, f"its SQNR is {row.sqnr_db:.1f} dB, below {least:g} dB")
            for row in self._rows.values()
            if least is not None and row.line.is_matrix and row.sqnr_db is not None and row.sqnr_db < least
        ]
        return replace(totals, findings=(*self._findings.values(), *findings, *totals.findings, *too_low))

    def _draw_the_worst(self, rows: list[TensorRow]) -> None:
        failed = {index: row.failed for index, row in enumerate(self._rows.values()) if row.failed}
        for index in sorted(failed, key=lambda index: rows[index].urgency())[:MAX_ERROR_MAPS]:
            each = failed[index]
            with suppress(*self._found.decode_errors), np.errstate(all="ignore"):  # the finding stands without it
                rows[index] = replace(rows[index], error_map=error_map(each.pair, each.verdict))
            release_buffers()


def _key(line: Line, owner: object) -> Hashable:
    return id(owner) if line.key is None else line.key


def _as_fact(row: _Row, position: int | None) -> TensorRow:
    line = row.line
    return TensorRow(
        name=line.name,
        layer=line.layer or None,
        kind=line.kind or None,
        verdict=row.outcome.kind.value,
        detail=row.outcome.detail or None,
        stored_as=line.stored_as or None,
        elements=line.elements,
        source_bytes=line.source_bytes,
        stored_bits=line.stored_bits,
        is_matrix=line.is_matrix,
        left_float=line.left_float,
        exact=row.exact,
        sqnr_db=_rounded(row.sqnr_db),
        max_steps=_rounded(row.max_steps),
        position=position,
    )


def _rounded(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return round(value, 2)
