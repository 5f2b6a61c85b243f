"""The one comment that a pull request gets for each key."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from functools import cached_property

from validator.github.api import Api, ApiError, Fault
from validator.render.escape import code
from validator.render.markdown import markdown
from validator.report import Report
from validator.report.untyped import Facts, mapping, text

# GitHub states its limit of 65,536 in characters; counting bytes is safe under either reading.
MAX_COMMENT_BYTES = 65_000
WORKFLOW_BOT = "github-actions[bot]"


def marker(key: str) -> str:
    """The comment's first line. A key that could break out of it is hashed."""
    if not re.fullmatch(r"(?:[\w./]-?){0,60}", key, re.ASCII):
        key = "#" + hashlib.sha256(ascii(key).encode()).hexdigest()[:20]
    return f"<!-- quantvet{f':{key}' if key else ''} -->"


def body(report: Report, key: str, relayed: bool = False) -> str:
    """It names no run and no commit, so that the same result gives the same text."""
    notes = [code(key)] if key else []
    if relayed:
        notes.append("Relayed from the pull request's own run, which its author can alter.")
    head, foot = f"{marker(key)}\n", f"\n<sub>{' · '.join(notes)}</sub>\n" if notes else ""
    return head + markdown(report, MAX_COMMENT_BYTES - len((head + foot).encode())) + foot


class Thread:
    """The comments of one pull request."""

    def __init__(self, api: Api, pull_request: int, key: str) -> None:
        self._api = api
        self._path = f"{api.repo}/issues/{pull_request}/comments"
        self._marker = marker(key)

    def publish(self, content: str, create: bool) -> str:
        """Make our comment say `content`; if there is none, only with `create`. Returns what was done."""
        attempt = 0
        while not (ours := self._ours()):
            if not create:
                return "not needed"
            attempt += 1
            try:
                self._api.once("POST", self._path, {"body": content})
            except ApiError as error:
                # A POST that failed may have been stored all the same, so the list is read before the next one.
                # One that got no answer may even be stored later, so it is never repeated.
                if error.fault is Fault.SILENCE:
                    if self._ours():
                        return "posted"
                    raise
                self._api.pause_or_raise(error, attempt)
            else:
                if attempt > 1:
                    with suppress(ApiError):
                        self._drop(self._ours()[1:])
                return "posted"
        # GitHub may change line ends and trim the text.
        same = text(ours[0], "body").replace("\r\n", "\n").strip() == content.strip()
        if not same:
            self._api.request("PATCH", self._address(ours[0]), {"body": content})
        self._drop(ours[1:])
        return "posted" if attempt else "left as it is" if same else "updated"

    def _address(self, comment: Facts) -> str:
        return f"{self._api.repo}/issues/comments/{comment.get('id')}"

    def _drop(self, doubles: list[Facts]) -> None:
        """Two runs that race can each post one; the later would keep an old verdict for good."""
        for comment in doubles:
            with suppress(ApiError):
                self._api.once("DELETE", self._address(comment))

    def _ours(self) -> list[Facts]:
        """Anyone can copy the marker, so the author has to be this token's too."""
        marked = [c for c in self._api.pages(self._path) if text(c, "body").startswith(self._marker)]
        authors = [text(mapping(comment, "user"), "login") for comment in marked]
        if not any(authors):
            return []
        # An App that has no comment yet carries on with the workflow bot's, which is this Action's under this key.
        other_bot = any(author.endswith("[bot]") and author != WORKFLOW_BOT for author in authors)
        login = self._user or (self._app if other_bot else WORKFLOW_BOT)
        return [comment for comment, author in zip(marked, authors, strict=True) if author == login]

    @cached_property
    def _user(self) -> str:
        """Whose personal token this is. The workflow's own token and an App's are refused here."""
        try:
            _, user = self._api.request("GET", "/user")
        except ApiError as error:
            if error.fault is not Fault.FORBIDDEN:
                raise
            return ""
        return text(user, "login") if isinstance(user, dict) else ""

    @cached_property
    def _app(self) -> str:
        """Only GraphQL tells an App its own name."""
        try:
            login = text(mapping(mapping(self._api.graphql("{ viewer { login } }"), "data"), "viewer"), "login")
        except ApiError as error:
            if error.wait is not None or error.fault is Fault.RATE_LIMIT:
                raise
            return WORKFLOW_BOT
        return f"{login.removesuffix('[bot]')}[bot]" if login else WORKFLOW_BOT
