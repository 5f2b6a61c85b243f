"""Opening untrusted files: where a path may lead, what stands in for a model, and bounded reads."""

from __future__ import annotations

import io
import os
import re
import stat
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from validator.system.errors import Damage, ReadError

if TYPE_CHECKING:
    from validator.system.streaming import RemoteFile
    from validator.tensors.lazy import Array

# A model may keep one file a tensor; those past this many are opened anew for each read.
MAX_OPEN_FILES = 32
SNIFF_BYTES = 512

# The files whose bytes lie on a server, by the real path of the empty file that stands for each.
STREAMED: dict[Path, RemoteFile] = {}

_SHARED_BLOB = re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}")

Model = TypeVar("Model")


def resolve(path: Path, home: Path, workspace: Path) -> Path:
    """Follow symlinks, as long as they stay in the workspace, in the model's folder `home`, or in its Hub cache."""
    try:
        real = _real(path)
        real_workspace = _real(workspace)
        if real.is_relative_to(real_workspace):
            return real
        allowed = _places_outside(home, real_workspace)
        if any(real.is_relative_to(place) for place in allowed) or _is_shared_blob(path, real):
            return real
    except (OSError, ValueError, RecursionError) as error:
        raise ReadError(Damage.UNREADABLE, f"the path cannot be followed: {error}", path.name) from None
    raise ReadError(
        Damage.LINK_ESCAPES, "it is a symlink that leads out of the workspace and away from the model", path.name
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _places_outside(home: Path, real_workspace: Path) -> list[Path]:
    """List the folders outside the workspace that a model's links may lead to."""
    real_home = _real(home)
    # The Hugging Face cache links `REPO/snapshots/REVISION/...` to `REPO/blobs/HASH`.
    places = [repository / "blobs" for repository in _cached_repositories(real_home)]
    # A folder reached through the workspace can be a link from a pull request; any other was named by the user.
    on_the_way = Path(os.path.abspath(home)).parents
    if not any(_real(folder).is_relative_to(real_workspace) for folder in on_the_way):
        places.append(real_home)
    return places


def _cached_repositories(real_folder: Path) -> list[Path]:
    """Find the repository of the Hugging Face cache that a folder lies in. It may have a `snapshots` of its own."""
    above = [parent.parent for parent in real_folder.parents if parent.name == "snapshots"]
    return [repository for repository in above if repository.name.startswith("models--")][:1] or above[:1]


def _is_shared_blob(link: Path, real: Path) -> bool:
    """Tell a file that came through Xet: `REPO/blobs/HASH` is then a second link, to a store that all share."""
    folder = _real(link.parent)
    for repository in _cached_repositories(folder):
        is_in_store = real.is_relative_to(repository.parent) and _SHARED_BLOB.fullmatch(
            real.relative_to(repository.parent).as_posix()
        )
        if is_in_store and "--" in repository.name and link.is_symlink():
            return _real((folder / link.readlink()).parent) == repository / "blobs"
    return False


def size_of(path: Path) -> int:
    return STREAMED[path].size if path in STREAMED else path.stat().st_size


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
        self.remote = STREAMED.get(path) if STREAMED else None
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ReadError(Damage.UNREADABLE, "it is not a regular file", name)
            self.size = self.remote.size if self.remote else status.st_size
            self.identity = (status.st_dev, status.st_ino or hash(path))  # some file systems have no inode numbers
            if keep_open and not self.remote:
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
        if self.remote:
            self.remote.read_into(offset, out if isinstance(out, memoryview) else out.data)
            return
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
