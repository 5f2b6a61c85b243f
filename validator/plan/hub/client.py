"""Listing and fetching through huggingface_hub, which reads HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE and HF_HOME."""

from __future__ import annotations

import errno
import inspect
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from tqdm import tqdm

from validator.job import Progress
from validator.plan.address import Repository, is_inside
from validator.system.errors import UsageError
from validator.version import __version__

TIMEOUT_SECONDS = 60


class Snapshot:
    """One commit of a repository: its files by name, and the folder of the Hub's cache that receives them."""

    def __init__(self, repository: Repository, progress: Progress) -> None:
        self.repository = repository
        self._progress = progress
        self._fetched: set[str] = set()
        self.folder: Path | None = None
        """Known once a file has been fetched."""
        with _explained(repository):
            if constants.HF_HUB_OFFLINE:
                self.commit, names = self._list_cached()
            else:
                self.commit, names = self._list_online()
        self.names = sorted(filter(is_inside, names))

    def _list_online(self) -> tuple[str, list[str]]:
        repository = self.repository
        api = huggingface_hub.HfApi(library_name="quantvet", library_version=__version__)
        info = api.model_info(repository.id, revision=repository.revision, timeout=TIMEOUT_SECONDS)
        if info.sha is None:
            raise UsageError(f"The Hub names no commit for {repository}; check HF_ENDPOINT.")
        return info.sha, [file.rfilename for file in info.siblings or ()]

    def _list_cached(self) -> tuple[str, list[str]]:
        cached = huggingface_hub.snapshot_download(
            self.repository.id, revision=self.repository.revision, local_files_only=True, ignore_patterns="*"
        )
        folder = Path(cached)
        return folder.name, [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]

    def fetch(self, name: str) -> Path:
        """Download a file, unless the cache has it, and return the folder that stands for the repository."""
        if self.folder and name in self._fetched:
            return self.folder
        # Asking for the first file by the revision's name makes the cache remember its commit, for offline runs.
        revision = self.commit if self.folder else self.repository.revision
        label = f"fetching {self.repository}/{name}"
        self._progress(label, 0.0)
        with _explained(self.repository):
            file = huggingface_hub.hf_hub_download(
                self.repository.id,
                name,
                revision=revision,
                library_name="quantvet",
                library_version=__version__,
                **_progress_arguments(label, self._progress),
            )
        folder = Path(file).parents[name.count("/")]
        if folder.name != self.commit:
            raise UsageError(f"{self.repository} changed while it was being fetched; try again, or name a commit.")
        self.folder = folder
        self._fetched.add(name)
        return folder


def _progress_arguments(label: str, progress: Progress) -> dict[str, Any]:
    """Have the download report to our progress display. Before version 1.1 the client can only draw its own bar."""
    if "tqdm_class" not in inspect.signature(huggingface_hub.hf_hub_download).parameters:
        return {}

    class Relay(tqdm):  # type: ignore[misc]
        def __init__(self, *, total: int | None = None, initial: int = 0, **others: Any) -> None:
            super().__init__(total=total, initial=initial, file=io.StringIO())

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.total:
                progress(label, self.n / self.total)

    return {"tqdm_class": Relay}


@contextmanager
def _explained(repository: Repository) -> Iterator[None]:
    """Turn the client's errors into one sentence. Their own text is never shown, as it may quote the token."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # what a failed request raises depends on the client's HTTP library, which has changed
        raise UsageError(f"{repository} {_cause(error)}.") from None


def _cause(error: Exception) -> str:
    # A download wraps the answer that kept it from asking the Hub about a file.
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__
    match error:
        case errors.GatedRepoError():
            return "is gated; accept its terms on the Hub, and set HF_TOKEN to a token of that account"
        case errors.RepositoryNotFoundError():
            return "does not exist, or is private and HF_TOKEN does not grant access to it"
        case errors.RevisionNotFoundError():
            return "names a revision that the repository does not have"
        case errors.HFValidationError():
            return "is not a valid name for a repository"
        case errors.HfHubHTTPError():
            return _refusal(getattr(error.response, "status_code", 0))
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return f"cannot be saved in the Hub's cache: {error.strerror}; set HF_HOME to another folder"
    if constants.HF_HUB_OFFLINE:
        return "is not in the Hub's cache, and HF_HUB_OFFLINE forbids fetching it"
    return (
        f"cannot be reached ({type(error).__name__}); check the network and HF_ENDPOINT, or set HF_HUB_OFFLINE=1 to "
        "use what is cached"
    )


def _refusal(status: int) -> str:
    if status in (401, 403):
        return f"cannot be fetched: the Hub denies access (HTTP {status}); check HF_TOKEN"
    if status == 404:
        return "does not exist, or lacks a file that it lists (HTTP 404)"
    return f"cannot be fetched: the Hub answers with HTTP {status}; try again later"
