"""What the parts of the comparison are given, and what they give."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from validator.report import Finding, Rule, Severity
from validator.rules.auxiliary import TOKENIZER_CHANGED, TOKENIZER_RESPELT
from validator.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Undone:
    reason: str


Results = Iterator[Finding | Undone]


@dataclass(frozen=True)
class Sides:
    source: Tokenizer
    model: Tokenizer
    rows: int | None = None
    """Of the source's embedding. A tokenizer may list further tokens, which the model cannot read."""
    is_from_pieces: bool = False
    """The converter takes only the pieces of this family's tokenizer, and keeps their algorithm."""

    @property
    def is_conversion(self) -> bool:
        return self.model.storage.is_gguf and not self.source.storage.is_gguf

    def changed(
        self, part: str, message: str, severity: Severity = Severity.ERROR, rule: Rule = TOKENIZER_CHANGED
    ) -> Finding:
        """Make a finding at the file or key that holds this part of the model's tokenizer."""
        place = self.model.storage.place(part)
        if place in self.model.storage.absent:
            message = f"the key is missing, so {message}"
        return (TOKENIZER_RESPELT if severity is Severity.NOTE else rule).at(place, message, severity=severity)


def error_if(is_harmful: object) -> Severity:
    return Severity.ERROR if is_harmful else Severity.WARNING
