"""The facts of the `graph` step."""

from __future__ import annotations

from validator.report.facts.record import Facts, nullable, record


@record
class GraphFacts(Facts):
    compared_fraction: float | None = nullable()
    """The share of the source's nodes that were shown equal or different."""
    node_count: int = 0
    """The source's nodes that compute something from which an output follows. Constants and casts do not count."""
    uncompared_count: int = 0
