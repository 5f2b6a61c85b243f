"""Finding the models that a path, a folder or a glob stands for.

The standard library's glob takes exponential time on repeated `**` and follows links anywhere. Here a pattern is
a set of positions that advances by one name at a time, so each folder is visited once.
"""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from validator.formats.safetensors.file.names import is_checkpoint
from validator.plan.names import MODEL_SUFFIXES, first_shard, is_model
from validator.system.paths import absolute, walk


def is_glob(path: Path) -> bool:
    return any(char in str(path) for char in "*?[") and not os.path.lexists(path)


def _spelling(name: str) -> str:
    stem, suffix = os.path.splitext(unicodedata.normalize("NFC", os.path.normcase(name)))
    return stem + (suffix.lower() if suffix.lower() in MODEL_SUFFIXES else suffix)


def _split(pattern: Path) -> tuple[Path, tuple[str, ...]]:
    """The folder at which the search starts, and the rest. A folder stands for all that it holds."""
    fixed = len(pattern.parts)
    if is_glob(pattern):
        prefixes = (Path(*pattern.parts[: count + 1]) for count in range(fixed))
        fixed = len(list(takewhile(lambda prefix: not is_glob(prefix), prefixes)))
    return Path(*pattern.parts[:fixed]), (*map(_spelling, pattern.parts[fixed:]), "**")


def _positions(parts: tuple[str, ...], names: tuple[str, ...]) -> set[int]:
    """How much of the pattern `names` can have used up. Hidden folders are entered only by name."""

    def skipping_stars(positions: set[int]) -> set[int]:
        for position, part in enumerate(parts):
            if part == "**" and position in positions:
                positions.add(position + 1)
        return positions

    positions = skipping_stars({0})
    for name in map(_spelling, names):
        reached = set()
        for position in positions - {len(parts)}:
            part = parts[position]
            if name.startswith(".") and not part.startswith("."):
                continue
            if part == "**":
                reached.add(position)
            elif name == part or fnmatchcase(name, part):
                reached.add(position + 1)
        positions = skipping_stars(reached)
    return positions


def covering(patterns: Iterable[Path]) -> Callable[[Path], bool]:
    """Tell whether any of the patterns stands for an absolute path."""
    splits = [(absolute(first_shard(root)).parts, parts) for root, parts in map(_split, patterns)]
    return lambda path: any(
        path.parts[: len(start)] == start and len(parts) in _positions(parts, path.parts[len(start) :])
        for start, parts in splits
    )


def find_models(pattern: Path, workspace: Path) -> list[Path]:
    """A file that is named stands for itself, whatever its suffix."""
    root, parts = _split(pattern)
    if root == pattern and root != Path() and is_checkpoint(root):
        return [root]
    if not os.path.isdir(root):
        return [first_shard(root)] if root == pattern and os.path.lexists(root) else []

    def positions(path: Path) -> set[int]:
        return _positions(parts, path.parts[len(root.parts) :])

    files = walk(root, workspace, lambda folder: bool(positions(folder)))
    found = {first_shard(file) for file in files if is_model(file) and len(parts) in positions(file)}
    return sorted(found, key=lambda path: path.parts)
