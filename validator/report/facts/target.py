"""The facts of the `target` step."""

from __future__ import annotations

from dataclasses import dataclass

from validator.report.facts.record import Facts, Record


@dataclass(frozen=True, kw_only=True)
class TargetResult(Record):
    name: str = ""
    title: str = ""
    versions: str = ""
    tested: bool = False
    """Its profile was checked against the real runtime, and not only read in its documents."""
    ok: bool = False
    """The model breaks no limit that is an error."""
    limits_checked: int = 0


@dataclass(frozen=True, kw_only=True)
class TargetFacts(Facts):
    targets: tuple[TargetResult, ...] = ()
    """The runtimes that were asked for."""
