"""Lists the side files of a source's folder and of a quantized model's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

from validator.job import DataPathsOf, Model
from validator.settings import Settings
from validator.steps.auxiliary.listing import is_familiar, is_weights, side_file_filter
from validator.steps.side_files.folder import CONFIG, NAMED_CHAT_TEMPLATES, SideFiles
from validator.system.paths import absolute, walk, within

# A model's folder holds tens of files, or one for each tensor. More means that it is somebody's home or data set.
MAX_FILES = 200_000
# The subfolders that belong to a checkpoint: further chat templates, and sentence-transformers' such as `1_Pooling`.
_CHECKPOINT_SUBFOLDER = re.compile(rf"{NAMED_CHAT_TEMPLATES}|[0-9]+_[A-Z][A-Za-z]+")


class Origin(Enum):
    """How the quantized model's folder came from the source's, which decides what it must hold."""

    COPIED = auto()
    """From a float file of the same format. Its side files were copied, so all of them are expected."""
    SAVED_ANEW = auto()
    """From a checkpoint to a checkpoint, which must load on its own."""
    EXPORTED = auto()
    """From a checkpoint to another format. An exporter may write nothing but the model."""


class TooManyFiles(Exception):
    """A folder holds more than MAX_FILES."""


class Inventory(NamedTuple):
    """Names are relative to the folders, and sorted."""

    source: SideFiles
    copy: SideFiles
    expected: list[str]
    """The source's side files."""
    missing: list[str]
    extra: list[str]

    @property
    def shared(self) -> list[str]:
        return sorted(set(self.expected).difference(self.missing))


class _Listing(NamedTuple):
    root: Path
    names: frozenset[str]
    onnx_models: tuple[Path, ...]


def take_inventory(
    source: SideFiles,
    copy: SideFiles,
    settings: Settings,
    data_paths_of: DataPathsOf,
    opened: Sequence[Model],
    *,
    of_checkpoint: bool,
) -> Inventory:
    """List both folders, or raise TooManyFiles. `opened` are models in them that need not be read again."""
    ours = _list(source.root, copy.root, settings, of_checkpoint=of_checkpoint)
    theirs = _list(copy.root, source.root, settings, of_checkpoint=of_checkpoint)
    weights = _weight_files([ours, theirs], opened, settings.workspace, data_paths_of)
    expected = sorted(ours.names - weights)
    # Looked up by path, since a folder that two links lead to is listed under only one of its names.
    missing = [name for name in expected if name not in theirs.names and not copy.has(name)]
    return Inventory(source, copy, expected, missing, extra=sorted(theirs.names - ours.names - weights))


def _list(root: Path, other: Path, settings: Settings, *, of_checkpoint: bool) -> _Listing:
    counts = side_file_filter(settings.ignore)
    other_folder = os.path.realpath(other)

    def enter(folder: Path) -> bool:
        if of_checkpoint and not _CHECKPOINT_SUBFOLDER.fullmatch(folder.name):
            return False
        is_the_other = not folder.is_symlink() and os.path.realpath(folder) == other_folder
        return counts(folder.relative_to(root)) and not is_the_other

    paths = list(islice(walk(root, settings.workspace, enter), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise TooManyFiles
    onnx_models = tuple(path for path in paths if path.name.lower().endswith(".onnx"))
    return _Listing(root, _side_file_names(root, paths, counts), onnx_models)


def _side_file_names(root: Path, paths: Iterable[Path], counts: Callable[[PurePath], bool]) -> frozenset[str]:
    relative = (path.relative_to(root) for path in paths if not is_weights(path.name))
    return frozenset(name.as_posix() for name in relative if counts(name))


def _weight_files(
    listings: list[_Listing], opened: Sequence[Model], workspace: Path, data_paths_of: DataPathsOf
) -> set[str]:
    """Name the external data, which can be called anything. Other models are opened only if an odd name is left."""
    paths = [path for model in opened for path in (model.path, *model.data_paths)]
    found = _relative_names(paths, listings)
    if all(is_familiar(name) for listing in listings for name in listing.names - found):
        return found
    known = {model.path for model in opened}
    for path in (path for listing in listings for path in listing.onnx_models if path not in known):
        with suppress(OSError):
            status = path.stat()
            version = (status.st_ino, status.st_size, status.st_mtime_ns)
            paths += _cached_data_paths(data_paths_of, path, absolute(workspace), version)
    return _relative_names(paths, listings)


def _relative_names(paths: list[Path], listings: list[_Listing]) -> set[str]:
    """Name the paths within the listed folders, but for config.json, which a checkpoint counts among its data."""
    return {
        absolute(path).relative_to(absolute(listing.root)).as_posix()
        for listing in listings
        for path in paths
        if within(path, listing.root) and path.name != CONFIG
    }


@lru_cache(maxsize=4096)
def _cached_data_paths(
    data_paths_of: DataPathsOf, path: Path, workspace: Path, version: tuple[int, ...]
) -> tuple[Path, ...]:
    """Cached for each `version` of the file, or every pair of a folder would read all the others again."""
    return tuple(data_paths_of(path, workspace) or ())
