"""Fetching one file into the Hub's cache. The client neither checks a digest nor gives up on a stall, so we do."""

from __future__ import annotations

import inspect
import io
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm import tqdm

from validator.plan.address import Repository
from validator.plan.hub.listing import SHA256, Entry, cache_of
from validator.plan.hub.requests import IDENTITY, BadAnswer, is_passing, retried, stall_seconds, stalled
from validator.system.errors import UsageError

# A file may be very large, and a second bad copy is no accident.
MAX_DAMAGED_DOWNLOADS = 2


def download(repository: Repository, commit: str, name: str, entry: Entry, progress: Callable[[float], None]) -> None:
    damaged = 0

    def attempt() -> None:
        nonlocal damaged
        file = _Transfer(repository, progress).run(commit, name, entry)
        blob = Path(os.path.normpath(file.parent / file.readlink())) if file.is_symlink() else file
        # The client names a blob by its ETag, which for a large file is its SHA-256.
        expected = replace(entry, lfs_sha256=blob.name) if SHA256.fullmatch(blob.name) else entry
        try:
            if not expected.describes(file):
                damaged += 1
                raise BadAnswer(f"sent {name} with another digest than it lists; try again, and check HF_ENDPOINT")
        except BaseException:  # also on Ctrl-C: no later run may take the file for a checked one
            for path in (file.resolve(), blob, file):
                path.unlink(missing_ok=True)
            raise

    retried(attempt, lambda error: is_passing(error) and damaged < MAX_DAMAGED_DOWNLOADS)


class _Transfer:
    """A download on a thread of its own, which is abandoned if no byte arrives for too long."""

    def __init__(self, repository: Repository, progress: Callable[[float], None]) -> None:
        self._repository = repository
        self._progress = progress
        self._last_sign = time.monotonic()
        self._is_abandoned = False

    def run(self, commit: str, name: str, entry: Entry) -> Path:
        # Before version 1.1 the client draws its own bar, and nothing tells us that it advances.
        is_watched = "tqdm_class" in inspect.signature(huggingface_hub.hf_hub_download).parameters
        options = {**IDENTITY, "tqdm_class": self._relay()} if is_watched else IDENTITY
        result: Future[str] = Future()

        def work() -> None:
            try:
                result.set_result(
                    huggingface_hub.hf_hub_download(self._repository.id, name, revision=commit, **options)
                )
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            while not wait([result], timeout=min(1, stall_seconds())).done:
                if is_watched and time.monotonic() - self._last_sign > stall_seconds():
                    raise UsageError(f"Fetching {self._repository}/{name} {stalled()}.")
        except BaseException:
            self._abandon(entry)
            raise
        return Path(result.result())

    def _abandon(self, entry: Entry) -> None:
        self._is_abandoned = True
        if entry.lfs_sha256 and os.name == "posix":  # Windows cannot remove an open file
            for leftover in (cache_of(self._repository) / "blobs").glob(f"{entry.lfs_sha256}.*.incomplete"):
                leftover.unlink(missing_ok=True)

    def _relay(self) -> type:
        transfer = self

        class Relay(tqdm):  # type: ignore[misc]
            def __init__(self, *, total: int | None = None, initial: int = 0, **others: Any) -> None:
                super().__init__(total=total, initial=initial, file=io.StringIO())

            def update(self, n: float | None = 1) -> None:
                self.update_transfer(n)
                super().update(n)

            def update_transfer(self, n: float | None = 1) -> None:
                """Xet tells here of bytes that arrived and are not written yet."""
                if n:
                    transfer._last_sign = time.monotonic()

            def set_transfer_postfix_str(self, *text: Any, **options: Any) -> None:
                pass

            def display(self, msg: str | None = None, pos: int | None = None) -> None:
                if self.total and not transfer._is_abandoned:
                    transfer._progress(self.n / self.total)

        return Relay
