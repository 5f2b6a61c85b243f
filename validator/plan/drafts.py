"""A pair as far as names settle it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from validator.plan.conventions import Match
from validator.settings import Pair


class NamedSource(NamedTuple):
    path: Path
    """A model, or a folder or a glob in which to find one."""
    reason: str
    is_shared: bool
    """It was named for several models, among which there may be float ones."""


@dataclass(frozen=True)
class Draft:
    pair: Pair
    settings_files: tuple[Path, ...]
    named: NamedSource | None
    is_bystander: bool = False
    """It is a float model that came along with the quantized ones, and wants no source."""
    is_source: bool = False
    """It is a float file that other models were made from, so its own source can only be a checkpoint."""
    rivals: tuple[Path, ...] = ()
    """The candidates that its name fits equally well."""
    search_in: Path | None = None
    """The folder or glob that was named as the place of its source."""

    @property
    def is_open(self) -> bool:
        """Its source may yet be found by content."""
        return self.pair.source is None and not self.is_bystander

    def matched(self, match: Match) -> Draft:
        pair = replace(self.pair, source=match.source, reason=match.reason, found_by_content=match.by_content)
        if match.source:
            pair = replace(pair, claimed=True)
        return replace(self, pair=pair, rivals=match.rivals)
