"""The facts of the `target` step."""

from __future__ import annotations

from validator.report.facts.record import Facts, Record, record


@record
class TargetResult(Record):
    name: str = ""
    title: str = ""
    versions: str = ""
    tested: bool = False
    """Its profile was checked against the real runtime, and not only read in its documents."""
    ok: bool = False
    """The model breaks no limit that is an error."""
    limits_checked: int = 0


@record
class TargetFacts(Facts):
    targets: tuple[TargetResult, ...] = ()
    """The runtimes that were asked for."""
