"""How a model's tokenizer and chat templates differ from its source's in what they do. Every route uses this."""

from __future__ import annotations

from validator.report import Finding
from validator.text.compare import chat, special, splitting, vocabulary
from validator.text.compare.sides import Sides, Undone


def compare(sides: Sides) -> tuple[list[Finding], str | None]:
    """Give the findings, and the reason if some part could not be compared."""
    results = [*special.changes(sides), *chat.changes(sides)]
    if sides.source.tokens and sides.model.tokens:
        results = [*vocabulary.changes(sides), *splitting.changes(sides), *results]
    undone = next((result.reason for result in results if isinstance(result, Undone)), None)
    return [result for result in results if isinstance(result, Finding)], undone
