"""Asking the Hub: passing failures are retried for a bounded time, and any other becomes one sentence."""

from __future__ import annotations

import errno
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors

from validator.plan.address import Repository
from validator.system.errors import UsageError
from validator.version import __version__

Answer = TypeVar("Answer")

IDENTITY: dict[str, Any] = {"library_name": "quantvet", "library_version": __version__}
# Seconds before each further attempt.
WAITS: tuple[float, ...] = (0.5, 1, 2, 4, 8)
# The Hub counts requests in windows of five minutes. A longer wait than this is left to whoever runs the job again.
MAX_WAITED_SECONDS = 60
# Of HF_HUB_DOWNLOAD_TIMEOUT, which is 10 seconds by default. The client itself resumes a download six times.
TIMEOUTS_IN_A_STALL = 9


class BadAnswer(Exception):
    """The Hub sent other bytes than it should. The message follows the repository's name."""


def stall_seconds() -> float:
    return TIMEOUTS_IN_A_STALL * constants.HF_HUB_DOWNLOAD_TIMEOUT


def stalled() -> str:
    return f"stalled for {stall_seconds():g} seconds; try again, or on a slow line raise HF_HUB_DOWNLOAD_TIMEOUT"


def is_passing(error: Exception) -> bool:
    status = _status(error)
    return status in (408, 429) or status >= 500 or isinstance(error, BadAnswer)


def retried(
    ask: Callable[[], Answer],
    is_worth_retrying: Callable[[Exception], bool] = is_passing,
    cancelled: threading.Event | None = None,
) -> Answer:
    waited = 0.0
    for wait in WAITS:
        try:
            return ask()
        except Exception as error:  # what a failed request raises depends on the client's HTTP library
            wait = max(wait, _retry_after(error))
            waited += wait
            if waited > MAX_WAITED_SECONDS or not is_worth_retrying(error):
                raise
            if (cancelled or threading.Event()).wait(wait):
                raise
    return ask()


def _status(error: Exception) -> int:
    return int(getattr(getattr(error, "response", None), "status_code", 0))


def _retry_after(error: Exception) -> float:
    seconds = getattr(getattr(error, "response", None), "headers", {}).get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else 0


@contextmanager
def streamed_get(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Give a response and its body, through the client's session. That is httpx's, and before version 1 requests'."""
    session: Any = huggingface_hub.get_session()
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=timeout) as response:
            yield response, response.iter_bytes()
    else:
        with session.get(url, headers=headers, timeout=timeout, stream=True) as response:
            yield response, response.iter_content(2**16)


@contextmanager
def explained(repository: Repository) -> Iterator[None]:
    """Turn the client's errors into one sentence. Their own text is never shown, as it may quote the token."""
    log = logging.getLogger("huggingface_hub")
    level = log.level
    log.setLevel(logging.ERROR if level == logging.WARNING else level)  # it warns of each retry, with signed URLs
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(sentence(repository, error)) from None
    finally:
        log.setLevel(level)


def sentence(repository: Repository, error: Exception) -> str:
    return f"{repository} {_cause(error)}."


def _cause(error: Exception) -> str:
    # A download wraps the answer that kept it from asking the Hub about a file.
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__
    match error:
        case BadAnswer():
            return str(error)
        case errors.GatedRepoError():
            return "is gated; accept its terms on the Hub, and set HF_TOKEN to a token of that account"
        case errors.RepositoryNotFoundError():
            return "does not exist, or is private and HF_TOKEN does not grant access to it"
        case errors.RevisionNotFoundError():
            return "names a revision that the repository does not have"
        case errors.HFValidationError():
            return "is not a valid name for a repository"
        case errors.HfHubHTTPError():
            return _refusal(_status(error))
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
