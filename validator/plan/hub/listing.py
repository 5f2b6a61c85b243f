"""Which files a commit has. A commit never changes, so its listing is kept in the Hub's cache beside its files."""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from validator.plan.address import Repository, is_inside
from validator.plan.hub.requests import IDENTITY, retried
from validator.system.errors import UsageError
from validator.system.output import write_atomically
from validator.system.paths import absolute

TIMEOUT_SECONDS = 30
SHA1 = re.compile("[0-9a-f]{40}")
SHA256 = re.compile("[0-9a-f]{64}")
# Folders of a cached repository. Ours has the form of the one that the client's `snapshot_download` fills.
_OWN_LISTINGS = "quantvet"
_CLIENT_LISTINGS = "trees"


@dataclass(frozen=True)
class Entry:
    """What is known of a file before it is fetched. A mirror may tell none of it."""

    size: int | None = None
    blob_id: str | None = None
    """Git's name for it. For a large file that is the name of its pointer."""
    lfs_sha256: str | None = None

    @classmethod
    def of(cls, size: object, blob_id: object, sha256: object) -> Entry:
        if sha256 is not None:
            blob_id = None
        return cls(size if type(size) is int else None, _matching(SHA1, blob_id), _matching(SHA256, sha256))

    def describes(self, file: Path) -> bool:
        """Tell whether a file has the size and the digest that are known."""
        size = file.stat().st_size
        if self.size not in (None, size):
            return False
        expected = self.lfs_sha256 or self.blob_id
        if expected is None:
            return True
        digest = hashlib.sha256() if self.lfs_sha256 else hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: digest).hexdigest() == expected


def _matching(pattern: re.Pattern[str], value: object) -> str | None:
    return value if isinstance(value, str) and pattern.fullmatch(value) else None


@dataclass(frozen=True)
class Listing:
    commit: str
    entries: dict[str, Entry]
    is_whole: bool = True
    """If not, these are only the files that some other program has fetched."""


def cache_of(repository: Repository) -> Path:
    return absolute(constants.HF_HUB_CACHE) / f"models--{repository.id.replace('/', '--')}"


def list_files(repository: Repository) -> Listing:
    """Ask the Hub, unless the commit is pinned and its listing kept, or HF_HUB_OFFLINE is set."""
    if constants.HF_HUB_OFFLINE:
        commit = _cached_commit(repository)
        return _kept(repository, commit) or _of_cached_files(repository, commit)
    pinned = _matching(SHA1, repository.revision)
    return (_kept(repository, pinned) if pinned else None) or _asked(repository)


def _asked(repository: Repository) -> Listing:
    api = huggingface_hub.HfApi(**IDENTITY)
    info = retried(
        lambda: api.model_info(
            repository.id, revision=repository.revision, files_metadata=True, timeout=TIMEOUT_SECONDS
        )
    )
    commit = _matching(SHA1, info.sha)
    if commit is None:
        raise UsageError(f"The Hub names no commit for {repository}; check HF_ENDPOINT.")
    files = info.siblings or ()
    if not all(isinstance(file.rfilename, str) for file in files):
        raise UsageError(f"The Hub lists a file of {repository} without a name; check HF_ENDPOINT.")
    entries = {file.rfilename: Entry.of(file.size, file.blob_id, file.lfs and file.lfs.sha256) for file in files}
    return Listing(commit, {name: entries[name] for name in sorted(filter(is_inside, entries))})


def keep(repository: Repository, listing: Listing) -> None:
    """Save what a later run needs to find the fetched files without asking. A cache may be read-only."""
    if constants.HF_HUB_OFFLINE:
        return
    cache = cache_of(repository)
    files = {name: asdict(entry) for name, entry in listing.entries.items()}
    texts = {cache / _OWN_LISTINGS / f"{listing.commit}.json": json.dumps({"files": files})}
    if repository.revision != listing.commit:
        texts[_reference(repository)] = listing.commit
    with suppress(UsageError):
        for path, text in texts.items():
            write_atomically(path, text)


def _kept(repository: Repository, commit: str) -> Listing | None:
    for folder in (_OWN_LISTINGS, _CLIENT_LISTINGS):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            files: dict[str, Any] = json.loads((cache_of(repository) / folder / f"{commit}.json").read_bytes())["files"]
            entries = {
                name: Entry.of(*map(files[name].get, ("size", "blob_id", "lfs_sha256")))
                for name in sorted(filter(is_inside, files))
            }
            return Listing(commit, entries)
    return None


def _reference(repository: Repository) -> Path:
    return cache_of(repository) / "refs" / (repository.revision or constants.DEFAULT_REVISION)


def _cached_commit(repository: Repository) -> str:
    commit = _matching(SHA1, repository.revision) or _reference(repository).read_text().strip()
    if not (SHA1.fullmatch(commit) and (cache_of(repository) / "snapshots" / commit).is_dir()):
        raise errors.LocalEntryNotFoundError(commit)
    return commit


def _of_cached_files(repository: Repository, commit: str) -> Listing:
    folder = cache_of(repository) / "snapshots" / commit
    names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return Listing(commit, dict.fromkeys(names, Entry()), is_whole=False)
