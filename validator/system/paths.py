"""Paths as people type them, and walking the folders that they name."""

from __future__ import annotations

import os
import sys
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from validator.system.errors import ReadError
from validator.system.files import resolve

TOOL_FOLDERS = frozenset(
    {".git", ".hg", ".svn", ".dvc", ".cache", ".huggingface", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache"}
    | {".ruff_cache", ".tox", ".nox", ".venv", "__pycache__", "__MACOSX", "node_modules", "site-packages"}
)


def on_disk(text: str) -> str:
    """A path as the file system spells it: editors compose accents differently, and the locale may be ASCII."""
    if text.isascii():
        return text
    forms = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
    spellings = [*forms, *(os.fsdecode(form.encode("utf-8", "replace")) for form in forms)]
    return next(filter(os.path.lexists, spellings), text if sys.getfilesystemencoding() != "ascii" else spellings[3])


def typed_path(text: str | os.PathLike[str]) -> Path:
    """Take a path literally if it exists; else read `~` as home and backslashes as separators."""
    text = os.fspath(text)
    return Path(text if os.path.lexists(text) else on_disk(os.path.expanduser(text.replace("\\", "/"))))


def absolute(path: str | Path) -> Path:
    """One spelling for a path, without following links: those of a hub cache lead to nameless blobs."""
    return Path(os.path.abspath(path))


def within(path: Path, folder: Path) -> bool:
    return absolute(path).is_relative_to(absolute(folder))


def walk(
    root: Path, workspace: Path, enter: Callable[[Path], bool], on_unlisted: Callable[[Path], None] | None = None
) -> Iterator[Path]:
    """Yield all that is not a readable folder, from the folders that `enter` accepts and no tool owns.

    Links to folders are followed last, so that a folder is met once and under its own name. One that `resolve`
    refuses is yielded like a file. So is a folder that cannot be listed, unless `on_unlisted` takes it.
    """
    pending, seen = deque([root]), set()
    while pending:
        folder = pending.popleft()
        try:
            real = os.path.realpath(folder) if folder is root else str(resolve(folder, root, workspace))
            if real in seen:
                continue
            seen.add(real)
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except (OSError, ReadError) as error:
            if on_unlisted and isinstance(error, OSError):
                on_unlisted(folder)
            else:
                yield folder
            continue
        if folder is not root and any(entry.name in ("pyvenv.cfg", "CACHEDIR.TAG") for entry in entries):
            continue
        for entry in entries:
            path = folder / entry.name
            if not (os.path.isdir(path) if entry.is_symlink() else entry.is_dir()):
                yield path
            elif entry.name not in TOOL_FOLDERS and enter(path):
                (pending.append if entry.is_symlink() else pending.appendleft)(path)
