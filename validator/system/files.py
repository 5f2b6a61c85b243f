"""Opening untrusted files: where a path may lead, what stands in for a model, and bounded reads."""

from __future__ import annotations

import io
import os
import stat
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from validator.system.errors import Damage, ReadError

if TYPE_CHECKING:
    from validator.tensors.lazy import Array

# A model may keep one file a tensor; those past this many are opened anew for each read.
MAX_OPEN_FILES = 32
SNIFF_BYTES = 512

Model = TypeVar("Model")


def resolve(path: Path, home: Path, workspace: Path) -> Path:
    """Follow symlinks, as long as they stay in the workspace, in the model's folder `home`, or in its Hub cache."""
    try:
        real = _real(path)
        real_workspace = _real(workspace)
        if real.is_relative_to(real_workspace):
            return real
        allowed = _places_outside(home, real_workspace)
    except (OSError, ValueError, RecursionError) as error:
        raise ReadError(Damage.UNREADABLE, f"the path cannot be followed: {error}", path.name) from None
    if any(real.is_relative_to(place) for place in allowed):
        return real
    raise ReadError(
        Damage.LINK_ESCAPES, "it is a symlink that leads out of the workspace and away from the model", path.name
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _places_outside(home: Path, real_workspace: Path) -> list[Path]:
    """List the folders outside the workspace that a model's links may lead to."""
    real_home = _real(home)
    # The Hugging Face cache links `REPO/snapshots/REVISION/...` to `REPO/blobs/HASH`.
    places = [parent.parent / "blobs" for parent in real_home.parents if parent.name == "snapshots"][:1]
    # A folder reached through the workspace can be a link from a pull request; any other was named by the user.
    on_the_way = Path(os.path.abspath(home)).parents
    if not any(_real(folder).is_relative_to(real_workspace) for folder in on_the_way):
        places.append(real_home)
    return places


def stand_in(head: bytes) -> tuple[Damage, str] | None:
    """Say what a file that starts with `head` is, if it is one of the usual stand-ins for a large file."""
    if not head:
        return Damage.EMPTY, "the file is empty (0 bytes)"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"version https://git-lfs", b"version https://hawser")):
        return Damage.LFS_POINTER, "the file is a Git LFS pointer, not the data that it stands for"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        return Damage.HTML, "the file is an HTML page, not a model"
    return None


class DataFile:
    """A regular file that threads can read at any offset. `name` is how messages spell it."""

    def __init__(self, path: Path, name: str, keep_open: bool = True) -> None:
        self.path = path
        self.name = name
        self._lock = threading.Lock()
        self._file: io.FileIO | None = None
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ReadError(Damage.UNREADABLE, "it is not a regular file", name)
            self.size = status.st_size
            self.identity = (status.st_dev, status.st_ino or hash(path))  # some file systems have no inode numbers
            if keep_open:
                self._file = io.FileIO(path)
        except (FileNotFoundError, NotADirectoryError):
            raise ReadError(Damage.DATA_MISSING, "the file does not exist", name) from None
        except (OSError, ValueError) as error:
            raise ReadError(Damage.UNREADABLE, f"the file cannot be opened: {_cause(error)}", name) from None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def read(self, offset: int, length: int) -> bytes:
        self._check(offset, length)
        buffer = bytearray(length)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, out: memoryview | Array) -> None:
        """Fill `out`, a flat buffer of bytes."""
        self._check(offset, len(out))
        try:
            if self._file is not None:
                self._fill(self._file, offset, out)
            else:
                with io.FileIO(self.path) as file:
                    self._fill(file, offset, out)
        except OSError as error:
            raise ReadError(Damage.UNREADABLE, f"the file cannot be read: {_cause(error)}", self.name) from None

    def _check(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            message = f"the file is truncated: it ends at byte {self.size:,}, but {offset + length:,} are needed"
            raise ReadError(Damage.TRUNCATED, message, self.name)

    def _fill(self, file: io.FileIO, offset: int, out: memoryview | Array) -> None:
        view = out if isinstance(out, memoryview) else out.data
        while len(view):
            if hasattr(os, "preadv"):
                count = os.preadv(file.fileno(), [view], offset)
            else:
                with self._lock:
                    file.seek(offset)
                    count = file.readinto(view)
            if not count:
                raise ReadError(Damage.TRUNCATED, "the file shrank while it was being read", self.name)
            view = view[count:]
            offset += count


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def open_model_file(path: Path, workspace: Path) -> DataFile:
    """Open a model's main file, refusing links that escape and the usual stand-ins."""
    file = DataFile(resolve(path, path.parent, workspace), path.name)
    try:
        if found := stand_in(file.read(0, min(file.size, SNIFF_BYTES))):
            raise ReadError(*found, path.name)
    except ReadError:
        file.close()
        raise
    return file


def read_model_file(read: Callable[[DataFile, Path, Path], Model], path: Path, workspace: Path) -> Model:
    """Open a model's main file and hand it to a format's reader. The model then owns the file."""
    file = open_model_file(path, workspace)
    try:
        return read(file, path, workspace)
    except ReadError:
        file.close()
        raise
