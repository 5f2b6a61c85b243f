"""Where the files of a repository are put for the readers: in the Hub's cache, or in a folder that holds no weights."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from validator.system.files import STREAMED

if TYPE_CHECKING:
    from validator.plan.hub.client import Snapshot


class Cache:
    def folder(self, snapshot: Snapshot) -> Path:
        return snapshot.folder

    def put(self, snapshot: Snapshot, name: str, *, is_large: bool) -> None:
        snapshot.fetch(name)


class Mirror(Cache):
    """A temporary folder with copies of the small files, and an empty file for each one that is read by range."""

    def __init__(self) -> None:
        import tempfile

        from validator.system.streaming import Streams

        self.streams = Streams()
        self._root = Path(tempfile.mkdtemp(prefix="quantvet-")).resolve()
        self._cancelled = threading.Event()
        self._streamed: list[Path] = []

    def close(self) -> None:
        import shutil

        self._cancelled.set()
        self.streams.close()
        for path in self._streamed:
            del STREAMED[path]
        shutil.rmtree(self._root, ignore_errors=True)

    def folder(self, snapshot: Snapshot) -> Path:
        return self._root.joinpath(*snapshot.folder.parts[-3:])

    def put(self, snapshot: Snapshot, name: str, *, is_large: bool) -> None:
        import shutil

        from validator.system.streaming import RemoteFile

        path = self.folder(snapshot) / name
        if path.exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if not is_large:
            shutil.copyfile(snapshot.fetch(name), path)
            return
        size = snapshot.size(name)
        STREAMED[path] = RemoteFile(size, snapshot.range_reader(name, size, self._cancelled), self.streams)
        self._streamed.append(path)
        path.touch()
