"""GitHub's API through PyGithub, within one budget of time. Every failure becomes an `ApiError` with a remedy.

PyGithub's own retries are off: they repeat a POST, and sleep through a rate limit for up to an hour. Requests go
through its requester, since its objects fetch what they lack and refuse the addresses that a proxy returns.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from enum import Enum
from typing import TYPE_CHECKING, Any

from validator.report.untyped import Facts, records, text

if TYPE_CHECKING:
    from github.Requester import Requester

# All waiting on the API together. With start-up, a run loses under 30 seconds to an outage.
BUDGET_SECONDS = 22.0
REQUEST_SECONDS = 10.0
PAUSE_SECONDS = 1.0
ATTEMPTS = 3
PAGE_SIZE = 100

Answer = tuple[Mapping[str, Any], Any]


class Fault(Enum):
    """Each value is the remedy."""

    NO_TOKEN = "Pass the input github-token, or set `comment: never`."
    BAD_TOKEN = "Pass a valid github-token, or leave that input out."
    FORBIDDEN = (
        "Give the job `permissions: pull-requests: write`. A fork's token stays read-only: "
        "post its report from a workflow_run job with the input reports, or set `comment: never`."
    )
    RATE_LIMIT = "Run the job again once the limit has reset."
    SERVER = "Run the job again later."
    SILENCE = "Check that the runner can reach GITHUB_API_URL, or run the job again later."
    OTHER = "Check GITHUB_API_URL and that the pull request is not locked, or set `comment: never`."


class ApiError(Exception):
    def __init__(self, fault: Fault, cause: str, status: int = 0, wait: float | None = None) -> None:
        super().__init__(cause)
        self.fault = fault
        self.status = status
        self.wait = wait
        """After how many seconds another attempt could succeed; None if none would."""


class Api:
    def __init__(self, environ: Mapping[str, str], token: str) -> None:
        self._url = (environ.get("GITHUB_API_URL") or "https://api.github.com").rstrip("/")
        self._token = token
        self._requester: Requester | None = None
        self._left = BUDGET_SECONDS
        self.repo = f"/repos/{environ.get('GITHUB_REPOSITORY', '')}"

    def once(self, verb: str, path: str, body: Facts | None = None, query: Facts | None = None) -> Answer:
        return self._timed(lambda api: api.requestJsonAndCheck(verb, path, dict(query or {}), input=body))

    def request(self, verb: str, path: str, body: Facts | None = None, query: Facts | None = None) -> Answer:
        """A request that is safe to repeat."""
        attempt = 1
        while True:
            try:
                return self.once(verb, path, body, query)
            except ApiError as error:
                self.pause_or_raise(error, attempt)
            attempt += 1

    def pause_or_raise(self, error: ApiError, attempt: int) -> None:
        if error.wait is None or attempt >= ATTEMPTS or error.wait + PAUSE_SECONDS >= self._left:
            raise error
        time.sleep(error.wait)
        self._left -= error.wait

    def pages(self, path: str, **query: str) -> Iterator[Facts]:
        page = 1
        while True:
            headers, data = self.request("GET", path, query={**query, "per_page": PAGE_SIZE, "page": page})
            if not isinstance(data, list):
                raise ApiError(Fault.OTHER, "the answer is not the list that GitHub gives")
            yield from records({"page": data}, "page")
            if not data or 'rel="next"' not in text(headers, "link"):
                return
            page += 1

    def graphql(self, query: str) -> Any:
        return self._timed(lambda api: api.graphql_query(query, {}))[1]

    def _connect(self) -> Requester:
        from github import Auth, Github

        return Github(
            auth=Auth.Token(self._token),
            base_url=self._url,
            user_agent="quantvet",
            timeout=int(REQUEST_SECONDS) + 1,
            retry=None,
            seconds_between_requests=None,
            seconds_between_writes=None,
        ).requester

    def _timed(self, call: Callable[[Requester], Answer]) -> Answer:
        """A socket's time-out bounds neither a name look-up nor an answer that trickles, so a thread is left behind."""
        if not self._token:
            raise ApiError(Fault.NO_TOKEN, "there is no token")
        if self._left <= 0:
            raise ApiError(Fault.SILENCE, f"GitHub's API timed out: it took over {BUDGET_SECONDS:g} seconds in all")
        answer: Future[tuple[Requester, Answer]] = Future()
        idle, self._requester = self._requester, None

        def work() -> None:
            try:
                requester = idle or self._connect()
                answer.set_result((requester, call(requester)))
            except Exception as error:  # PyGithub raises its own, those of requests, and AssertionError
                answer.set_exception(_explain(error))

        started = time.monotonic()
        threading.Thread(target=work, daemon=True).start()
        try:
            self._requester, result = answer.result(min(REQUEST_SECONDS, self._left))
        except TimeoutError:
            raise ApiError(Fault.SILENCE, "GitHub's API timed out", wait=0) from None
        finally:
            self._left -= time.monotonic() - started
        return result


def _explain(error: Exception) -> ApiError:
    """The text of other exceptions is left out, since it can quote a request's headers."""
    status = getattr(error, "status", None)
    if not isinstance(status, int):
        if isinstance(error, OSError) and not isinstance(error, ValueError):  # as requests' network errors are
            return ApiError(Fault.SILENCE, f"GitHub's API did not answer ({type(error).__name__})", wait=PAUSE_SECONDS)
        return ApiError(Fault.OTHER, f"the request could not be made or understood ({type(error).__name__})")
    data, headers = getattr(error, "data", None), getattr(error, "headers", None) or {}
    said = text(data, "message") if isinstance(data, dict) and status < 500 else ""
    cause = f"GitHub answered {status}" + (f" ({said[:200]})" if said else "")
    retry_after = text(headers, "retry-after")
    limited = retry_after or headers.get("x-ratelimit-remaining") == "0" or "rate limit" in said.lower()
    if status == 429 or (status == 403 and limited):
        wait = float(retry_after) if retry_after.isdecimal() else None
        return ApiError(Fault.RATE_LIMIT, f"the token hit a rate limit: {cause}", status, wait)
    if status >= 500:
        return ApiError(Fault.SERVER, cause, status, PAUSE_SECONDS)
    fault = {401: Fault.BAD_TOKEN, 403: Fault.FORBIDDEN, 404: Fault.FORBIDDEN}.get(status, Fault.OTHER)
    return ApiError(Fault.OTHER if "locked" in said.lower() else fault, cause, status)
