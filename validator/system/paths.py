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
# The files by which a virtual environment and a cache mark their folder.
_TOOL_MARKERS = ("pyvenv.cfg", "CACHEDIR.TAG")


def on_disk(text: str) -> str:
    """Spell a path as the file system does: editors compose accents differently, and the locale may be ASCII."""
    if text.isascii():
        return text
    forms = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
    as_utf8_bytes = [os.fsdecode(form.encode("utf-8", "replace")) for form in forms]
    for spelling in (*forms, *as_utf8_bytes):
        if os.path.lexists(spelling):
            return spelling
    if sys.getfilesystemencoding() == "ascii":
        return as_utf8_bytes[0]
    return text


def typed_path(text: str | os.PathLike[str]) -> Path:
    """Take a path literally if it exists; else read `~` as home and backslashes as separators."""
    text = os.fspath(text)
    if os.path.lexists(text):
        return Path(text)
    return Path(on_disk(os.path.expanduser(text.replace("\\", "/"))))


def absolute(path: str | Path) -> Path:
    """Give one spelling for a path, without following links: those of a hub cache lead to nameless blobs."""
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
    pending = deque([root])
    seen: set[Path] = set()
    while pending:
        folder = pending.popleft()
        try:
            entries = _list_once(folder, root, workspace, seen)
        except (OSError, ReadError) as error:
            if on_unlisted and isinstance(error, OSError):
                on_unlisted(folder)
            else:
                yield folder
            continue
        for entry in entries:
            path = folder / entry.name
            if not _is_folder(entry):
                yield path
            elif entry.name in TOOL_FOLDERS or not enter(path):
                continue
            elif entry.is_symlink():
                pending.append(path)
            else:
                pending.appendleft(path)


def _list_once(folder: Path, root: Path, workspace: Path, seen: set[Path]) -> list[os.DirEntry[str]]:
    """List a folder by name. One that was met before, or that a tool has marked as its own, counts as empty."""
    is_root = folder is root
    real = Path(os.path.realpath(folder)) if is_root else resolve(folder, root, workspace)
    if real in seen:
        return []
    seen.add(real)
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    if not is_root and any(entry.name in _TOOL_MARKERS for entry in entries):
        return []
    return entries


def _is_folder(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink():
        return os.path.isdir(entry.path)  # unlike `entry.is_dir`, it does not raise for a loop of links
    return entry.is_dir()
