"""The facts of the `target` step."""

from __future__ import annotations

from dataclasses import dataclass

from validator.report.facts.record import Facts


@dataclass(frozen=True, kw_only=True)
class TargetFacts(Facts):
    targets: tuple[str, ...] = ()
    """The runtimes that were asked for."""
