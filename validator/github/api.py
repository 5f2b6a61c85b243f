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
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from validator.github.payload import Payload

if TYPE_CHECKING:
    from github.Requester import Requester

# All waiting on the API together. With start-up, a run loses under 30 seconds to an outage.
BUDGET_SECONDS = 22.0
REQUEST_SECONDS = 10.0
PAUSE_SECONDS = 1.0
ATTEMPTS = 3
PAGE_SIZE = 100
MAX_QUOTED = 200

Json = Mapping[str, Any]
# As PyGithub's requester gives them.
_HeadersAndBody = tuple[Mapping[str, Any], Any]


class Answer(NamedTuple):
    headers: Payload
    body: Payload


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
    CERTIFICATE = (
        "If the server uses a private certificate authority, set REQUESTS_CA_BUNDLE in the step's env to a file "
        "in the workspace that holds its certificate."
    )
    OTHER = "Check GITHUB_API_URL and that the pull request is not locked, or set `comment: never`."


_FAULT_BY_STATUS = {401: Fault.BAD_TOKEN, 403: Fault.FORBIDDEN, 404: Fault.FORBIDDEN}


class ApiError(Exception):
    def __init__(self, fault: Fault, cause: str, *, wait: float | None = None) -> None:
        super().__init__(cause)
        self.fault = fault
        self.wait = wait
        """After how many seconds another attempt could succeed; None if none would."""


class Api:
    def __init__(self, environ: Mapping[str, str], token: str) -> None:
        self._url = (environ.get("GITHUB_API_URL") or "https://api.github.com").rstrip("/")
        self._token = token
        self._requester: Requester | None = None
        self._seconds_left = BUDGET_SECONDS
        self.repo = f"/repos/{environ.get('GITHUB_REPOSITORY', '')}"

    def once(self, verb: str, path: str, body: Json | None = None, query: Json | None = None) -> Answer:
        """Make a request that is not safe to repeat."""
        return self._timed(lambda api: api.requestJsonAndCheck(verb, path, dict(query or {}), input=body))

    def request(self, verb: str, path: str, body: Json | None = None, query: Json | None = None) -> Answer:
        """Make a request, and repeat it if another attempt could succeed."""
        attempt = 1
        while True:
            try:
                return self.once(verb, path, body, query)
            except ApiError as error:
                self.pause_or_raise(error, attempt)
            attempt += 1

    def pause_or_raise(self, error: ApiError, attempt: int) -> None:
        """Wait until the next attempt is due, or raise the error if there is to be none."""
        if error.wait is None or attempt >= ATTEMPTS or error.wait + PAUSE_SECONDS >= self._seconds_left:
            raise error
        time.sleep(error.wait)
        self._seconds_left -= error.wait

    def pages(self, path: str, **query: str) -> Iterator[Payload]:
        """Give the items of a list, fetching each page when it is reached."""
        for page in count(1):
            answer = self.request("GET", path, query={**query, "per_page": PAGE_SIZE, "page": page})
            if not answer.body.is_list:
                raise ApiError(Fault.OTHER, "the answer is not the list that GitHub gives")
            yield from answer.body.items
            if not answer.body.items or 'rel="next"' not in answer.headers["link"].text:
                return

    def graphql(self, query: str) -> Payload:
        return self._timed(lambda api: api.graphql_query(query, {})).body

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

    def _timed(self, call: Callable[[Requester], _HeadersAndBody]) -> Answer:
        """Make a call in a thread, which is left behind if it takes too long.

        A socket's time-out would bound neither a name look-up nor an answer that trickles.
        """
        if not self._token:
            raise ApiError(Fault.NO_TOKEN, "there is no token")
        if self._seconds_left <= 0:
            raise ApiError(Fault.SILENCE, f"GitHub's API timed out: it took over {BUDGET_SECONDS:g} seconds in all")
        answer: Future[tuple[Requester, _HeadersAndBody]] = Future()
        idle = self._requester
        self._requester = None  # a thread that is left behind keeps its connection

        def work() -> None:
            try:
                requester = idle or self._connect()
                answer.set_result((requester, call(requester)))
            except Exception as error:  # PyGithub raises its own, those of requests, and AssertionError
                answer.set_exception(_explain(error))

        started = time.monotonic()
        threading.Thread(target=work, daemon=True).start()
        try:
            self._requester, (headers, body) = answer.result(min(REQUEST_SECONDS, self._seconds_left))
        except TimeoutError:
            raise ApiError(Fault.SILENCE, "GitHub's API timed out", wait=0) from None
        finally:
            self._seconds_left -= time.monotonic() - started
        return Answer(Payload(headers), Payload(body))


def _explain(error: Exception) -> ApiError:
    """Turn any exception into an `ApiError`. Its own text is left out, since that can quote a request's headers."""
    from github import GithubException
    from requests.exceptions import SSLError

    if isinstance(error, GithubException):
        return _refusal(error.status, Payload(error.data), Payload(error.headers))
    kind = type(error).__name__
    if isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return ApiError(Fault.CERTIFICATE, "the server's certificate is not trusted")
    is_network_error = isinstance(error, OSError) and not isinstance(error, ValueError)  # as requests derives them
    if is_network_error:
        return ApiError(Fault.SILENCE, f"GitHub's API did not answer ({kind})", wait=PAUSE_SECONDS)
    return ApiError(Fault.OTHER, f"the request could not be made or understood ({kind})")


def _refusal(status: int, body: Payload, headers: Payload) -> ApiError:
    cause = f"GitHub answered {status}"
    if status >= 500:
        return ApiError(Fault.SERVER, cause, wait=PAUSE_SECONDS)
    message = body["message"].text
    if message:
        cause += f" ({message[:MAX_QUOTED]})"
    retry_after = headers["retry-after"].text
    signs_of_limit = (retry_after, headers["x-ratelimit-remaining"].text == "0", "rate limit" in message.lower())
    if status == 429 or (status == 403 and any(signs_of_limit)):
        wait = float(retry_after) if retry_after.isdecimal() else None
        return ApiError(Fault.RATE_LIMIT, f"the token hit a rate limit: {cause}", wait=wait)
    if "locked" in message.lower():
        return ApiError(Fault.OTHER, cause)
    return ApiError(_FAULT_BY_STATUS.get(status, Fault.OTHER), cause)
