"""Paths and globs that stand for models. A folder stands for all that it holds.

The standard library's glob takes exponential time on repeated `**` and follows links anywhere. Here a pattern is
a set of positions that advances by one name at a time, so each folder is visited once.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from validator.plan.names import WEIGHT_SUFFIXES, first_shard
from validator.system.paths import absolute

Names = tuple[str, ...]
_WILDCARD = re.compile(r"[*?\[]")


def is_glob(path: Path) -> bool:
    return _WILDCARD.search(str(path)) is not None and not os.path.lexists(path)


def _normalized(name: str) -> str:
    """Spell a name so that composed accents and the letter case of a model's suffix do not matter."""
    stem, suffix = os.path.splitext(unicodedata.normalize("NFC", os.path.normcase(name)))
    if suffix.lower() in WEIGHT_SUFFIXES:
        return stem + suffix.lower()
    return stem + suffix


@dataclass(frozen=True)
class Pattern:
    typed: Path
    root: Path
    """The part without wildcards, where a search starts."""
    rest: Names
    """Ends in `**`."""

    @classmethod
    def of(cls, typed: Path) -> Pattern:
        root = typed
        while is_glob(root):
            root = root.parent
        rest = map(_normalized, typed.parts[len(root.parts) :])
        return cls(typed, first_shard(root), (*rest, "**"))

    @property
    def literal_start(self) -> str:
        """What the first name below the root must start with."""
        return _WILDCARD.split(self.rest[0])[0]

    def covers(self, names: Names) -> bool:
        """Tell whether the pattern stands for the path with these names below its root."""
        return len(self.rest) in self._positions(names)

    def may_cover_below(self, names: Names) -> bool:
        return bool(self._positions(names))

    def _positions(self, names: Names) -> set[int]:
        """Find how many parts of the pattern the names can have used up."""
        positions = self._past_double_stars({0})
        for name in map(_normalized, names):
            advanced = (self._advance(position, name) for position in positions)
            positions = self._past_double_stars({position for position in advanced if position is not None})
        return positions

    def _advance(self, position: int, name: str) -> int | None:
        if position == len(self.rest):
            return None
        part = self.rest[position]
        if name.startswith(".") and not part.startswith("."):  # hidden folders are entered only by name
            return None
        if part == "**":
            return position
        if name == part or fnmatchcase(name, part):
            return position + 1
        return None

    def _past_double_stars(self, positions: set[int]) -> set[int]:
        for position, part in enumerate(self.rest):
            if part == "**" and position in positions:
                positions.add(position + 1)
        return positions


class PatternSet:
    """Patterns indexed by what they start with, so that a path is tried only on the few that can fit it."""

    def __init__(self, patterns: Iterable[Path]) -> None:
        self._by_start: dict[Names, dict[str, list[Pattern]]] = {}
        for pattern in map(Pattern.of, dict.fromkeys(patterns)):
            at_root = self._by_start.setdefault(absolute(pattern.root).parts, {})
            at_root.setdefault(pattern.literal_start, []).append(pattern)

    def covering(self, path: Path) -> list[Path]:
        """List the patterns that stand for a path, as they were typed."""
        return [pattern.typed for pattern, names in self._candidates(path) if pattern.covers(names)]

    def may_cover_below(self, folder: Path) -> bool:
        return any(pattern.may_cover_below(names) for pattern, names in self._candidates(folder))

    def _candidates(self, path: Path) -> Iterator[tuple[Pattern, Names]]:
        if not self._by_start:
            return
        parts = absolute(path).parts
        for depth in range(1, len(parts) + 1):
            if at_root := self._by_start.get(parts[:depth]):
                names = parts[depth:]
                first_name = _normalized("".join(names[:1]))
                for length in range(len(first_name) + 1):
                    yield from ((pattern, names) for pattern in at_root.get(first_name[:length], ()))
