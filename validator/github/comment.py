"""The one comment that a pull request gets for each key."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from enum import StrEnum
from functools import cached_property
from itertools import count

from validator.github.api import Api, ApiError, Fault
from validator.github.payload import Payload
from validator.render.escape import code
from validator.render.markdown.comment import MAX_COMMENT_BYTES, comment
from validator.render.view.types import ReportView

WORKFLOW_BOT = "github-actions[bot]"
_RELAYED = "Relayed from the pull request's own run, which its author can alter."


class Outcome(StrEnum):
    """Each value ends the sentence "The comment was ..."."""

    NOT_NEEDED = "not needed"
    POSTED = "posted"
    UPDATED = "updated"
    UNCHANGED = "left as it is"


def marker(key: str) -> str:
    """The comment's first line. A key that could break out of it is hashed."""
    if not key:
        return "<!-- quantvet -->"
    if not re.fullmatch(r"(?:[\w./]-?){0,60}", key, re.ASCII):
        key = "#" + hashlib.sha256(ascii(key).encode()).hexdigest()[:20]
    return f"<!-- quantvet:{key} -->"


def body(view: ReportView, key: str, *, relayed: bool) -> str:
    """Write the comment. It names no run and no commit of the repository, so the same result gives the same text."""
    notes = []
    if key:
        notes.append(code(key))
    if relayed:
        notes.append(_RELAYED)
    head = f"{marker(key)}\n"
    foot = f"\n<sub>{' · '.join(notes)}</sub>\n" if notes else ""
    return head + comment(view, MAX_COMMENT_BYTES - len((head + foot).encode())) + foot


class Thread:
    """The comments of one pull request."""

    def __init__(self, api: Api, pull_request: int, key: str) -> None:
        self._api = api
        self._path = f"{api.repo}/issues/{pull_request}/comments"
        self._marker = marker(key)

    def publish(self, content: str, *, create: bool) -> Outcome:
        """Make our comment say `content`. If there is none, one is posted only with `create`."""
        if ours := self._ours():
            return self._update(ours, content)
        if not create:
            return Outcome.NOT_NEEDED
        self._post(content)
        return Outcome.POSTED

    def _post(self, content: str) -> None:
        """A POST that failed may have been stored all the same, so the comments are listed before the next one."""
        for attempt in count(1):
            try:
                self._api.once("POST", self._path, {"body": content})
            except ApiError as error:
                # One that got no answer may even be stored later, so it is never repeated.
                unanswered = error.fault is Fault.SILENCE
                if not unanswered:
                    self._api.pause_or_raise(error, attempt)
                if ours := self._ours():
                    self._update(ours, content)
                    return
                if unanswered:
                    raise
            else:
                if attempt > 1:
                    with suppress(ApiError):
                        self._delete(self._ours()[1:])
                return

    def _update(self, ours: list[Payload], content: str) -> Outcome:
        first, *doubles = ours
        # GitHub may change line ends and trim the text.
        is_current = first["body"].text.replace("\r\n", "\n").strip() == content.strip()
        if not is_current:
            self._api.request("PATCH", self._address(first), {"body": content})
        self._delete(doubles)
        return Outcome.UNCHANGED if is_current else Outcome.UPDATED

    def _delete(self, doubles: list[Payload]) -> None:
        """Two runs that race can each post a comment; the later one would keep an old verdict for good."""
        for double in doubles:
            with suppress(ApiError):
                self._api.once("DELETE", self._address(double))

    def _address(self, posted: Payload) -> str:
        return f"{self._api.repo}/issues/comments/{posted['id'].integer}"

    def _ours(self) -> list[Payload]:
        """List our comments. Anyone can copy the marker, so the author has to be this token's too."""
        marked = [posted for posted in self._api.pages(self._path) if posted["body"].text.startswith(self._marker)]
        authors = set(map(_author, marked)) - {""}
        if not authors:
            return []
        login = self._login(authors)
        return [posted for posted in marked if _author(posted) == login]

    def _login(self, authors: set[str]) -> str:
        if self._user:
            return self._user
        # An App that has no comment yet carries on with the workflow bot's, which is this Action's under this key.
        if any(author.endswith("[bot]") for author in authors - {WORKFLOW_BOT}):
            return self._app
        return WORKFLOW_BOT

    @cached_property
    def _user(self) -> str:
        """Whose personal token this is. The workflow's own token and an App's are refused here."""
        try:
            return self._api.request("GET", "/user").body["login"].text
        except ApiError as error:
            if error.fault is not Fault.FORBIDDEN:
                raise
            return ""

    @cached_property
    def _app(self) -> str:
        """Only GraphQL tells an App its own name."""
        try:
            login = self._api.graphql("{ viewer { login } }")["data"]["viewer"]["login"].text
        except ApiError as error:
            if error.wait is not None or error.fault is Fault.RATE_LIMIT:
                raise
            return WORKFLOW_BOT
        return f"{login.removesuffix('[bot]')}[bot]" if login else WORKFLOW_BOT


def _author(posted: Payload) -> str:
    return posted["user"]["login"].text
