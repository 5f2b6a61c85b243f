"""One commit, through huggingface_hub. That reads HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE and HF_HOME."""

from __future__ import annotations

import shutil
import threading
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from validator.job import Progress
from validator.plan.address import Repository
from validator.plan.hub import listing
from validator.plan.hub.download import download
from validator.plan.hub.ranges import RangeReader
from validator.plan.hub.requests import IDENTITY, BadAnswer, explained, retried
from validator.system.errors import UsageError
from validator.system.streaming import Fetch


class Snapshot:
    """The files of a commit by name, and the folder of the Hub's cache that receives them."""

    def __init__(self, repository: Repository, progress: Progress) -> None:
        self.repository = repository
        self._progress = progress
        with explained(repository):
            self.listing = listing.list_files(repository)
        self.commit = self.listing.commit
        self.folder = listing.cache_of(repository) / "snapshots" / self.commit
        self._downloaded: dict[str, bool] = {}
        """The files in use, and whether this run fetched them and so checked their digests."""

    def is_cached(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def can_have(self, name: str) -> bool:
        return not constants.HF_HUB_OFFLINE or self.is_cached(name)

    def may_be_unlisted(self, name: str) -> bool:
        """Tell whether the repository may have a file that is not listed. The client notes those that it missed."""
        if self.listing.is_whole or name in self.listing.entries:
            return False
        return not (listing.cache_of(self.repository) / ".no_exist" / self.commit / name).exists()

    def never_fetched(self, name: str) -> UsageError:
        return UsageError(
            f"{self.repository}/{name} is not in the Hub's cache, and HF_HUB_OFFLINE forbids fetching it."
        )

    def size(self, name: str) -> int:
        if self.is_cached(name):
            return (self.folder / name).stat().st_size
        if not self.can_have(name):
            raise self.never_fetched(name)
        size = self.listing.entries[name].size
        if size is None:
            url = huggingface_hub.hf_hub_url(self.repository.id, name, revision=self.commit)
            with explained(self.repository):
                size = retried(lambda: huggingface_hub.get_hf_file_metadata(url, **IDENTITY)).size
                if size is None:
                    raise BadAnswer(f"does not tell the size of {name}; check HF_ENDPOINT")
        return size

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(folder for folder in self.folder.parents if folder.exists())).free

    def fetch(self, name: str) -> Path:
        """Download a file, unless the cache has it."""
        if name not in self._downloaded:
            is_needed = not self.is_cached(name)
            if is_needed:
                self._download(name)
            if not self._downloaded:
                listing.keep(self.repository, self.listing)
            self._downloaded[name] = is_needed
        return self.folder / name

    def _download(self, name: str) -> None:
        if not self.can_have(name):
            raise self.never_fetched(name)
        progress = partial(self._progress, f"fetching {self.repository}/{name}")
        progress(0.0)
        with explained(self.repository):
            download(self.repository, self.commit, name, self.listing.entries[name], progress)

    def range_reader(self, name: str, size: int, cancelled: threading.Event) -> Fetch:
        if self.is_cached(name):
            return partial(_read_cached, self.fetch(name))
        self._progress(f"streaming {self.repository}/{name}", 0.0)
        return RangeReader(self.repository, self.commit, name, size, cancelled).fetch

    def require_sound_cache(self) -> None:
        """Raise UsageError if a file that the cache already had is not the one that the Hub lists."""
        for name, was_checked in self._downloaded.items():
            if not was_checked and not self.listing.entries[name].describes(self.folder / name):
                raise UsageError(
                    f"The cached copy of {self.repository}/{name} does not have the digest that the Hub lists; "
                    f"delete {(self.folder / name).resolve()} and check again."
                )
            self._downloaded[name] = True


def _read_cached(path: Path, start: int, out: memoryview) -> None:
    with path.open("rb") as file:
        file.seek(start)
        file.readinto(out)
