"""Reading part of a file on the Hub."""

from __future__ import annotations

import threading
import time
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from validator.plan.address import Repository
from validator.plan.hub import requests
from validator.system.errors import StreamError


class RangeReader:
    def __init__(self, repository: Repository, commit: str, name: str, size: int, cancelled: threading.Event) -> None:
        self._repository = repository
        self._name = name
        self._size = size
        self._cancelled = cancelled
        self._url = huggingface_hub.hf_hub_url(repository.id, name, revision=commit)
        self._headers = build_hf_headers(**requests.IDENTITY)
        # The Hub limits how often it is asked, and sends us on to its storage, with a signature that expires.
        self._location = self._url

    def fetch(self, start: int, out: memoryview) -> None:
        try:
            requests.retried(lambda: self._attempt(start, out), _is_worth_retrying, self._cancelled)
        except Exception as error:
            raise StreamError(requests.sentence(self._repository, error)) from None

    def _attempt(self, start: int, out: memoryview) -> None:
        location = self._location
        try:
            self._location = self._get(location, start, out)
        except Exception:
            self._location = self._url
            if location == self._url or self._cancelled.is_set():
                raise
            self._location = self._get(self._url, start, out)

    def _get(self, url: str, start: int, out: memoryview) -> str:
        """Fill `out`, and give the URL that answered."""
        span = f"{start}-{start + len(out) - 1}"
        headers = {**self._headers, "Range": f"bytes={span}", "Accept-Encoding": "identity"}
        if urlsplit(url)[:2] != urlsplit(self._url)[:2]:
            headers.pop("authorization", None)
        deadline = time.monotonic() + requests.stall_seconds()
        filled = 0
        with requests.streamed_get(url, headers) as (response, chunks):
            hf_raise_for_status(response)
            is_whole_file = response.status_code == 200 and len(out) == self._size
            if not is_whole_file and response.headers.get("Content-Range") != f"bytes {span}/{self._size}":
                raise requests.BadAnswer(
                    f"does not send the bytes of {self._name} that are asked for, so cannot stream"
                )
            for chunk in chunks:
                if time.monotonic() > deadline or self._cancelled.is_set():
                    raise _Stalled(requests.stalled())
                filled += len(chunk)
                if filled > len(out):
                    break
                out[filled - len(chunk) : filled] = chunk
        if filled != len(out):
            raise requests.BadAnswer(f"sent {filled:,} bytes of {self._name} for {len(out):,}; try again later")
        return str(response.url)


class _Stalled(requests.BadAnswer):
    """Bytes trickle in too slowly for the read ever to end."""


def _is_worth_retrying(error: Exception) -> bool:
    """A broken or silent connection is. A refusal is not."""
    is_refusal = getattr(error, "response", None) is not None and not requests.is_passing(error)
    return not is_refusal and not isinstance(error, _Stalled)
