"""The event that started the workflow: which pull request it concerns, and which files it changed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from validator.github.api import Api
from validator.github.payload import Payload

# GitHub lists no more files than this, without saying that there are more.
MAX_PULL_FILES = 3000
MAX_COMPARE_FILES = 300


class Changes(NamedTuple):
    """Paths from the repository's root."""

    touched: tuple[str, ...]
    """Deleted files and the former names of renamed ones too."""
    present: tuple[str, ...] = ()
    """Those that GitHub says the commit holds."""


class Event:
    def __init__(self, environ: Mapping[str, str], api: Api) -> None:
        self.name = environ.get("GITHUB_EVENT_NAME", "")
        self._environ = environ
        self._api = api
        try:
            self._payload = Payload(json.loads(Path(environ.get("GITHUB_EVENT_PATH", "")).read_bytes()))
        except (OSError, ValueError):
            self._payload = Payload()

    @cached_property
    def pull_request(self) -> int | None:
        """Its number, from the runner's payload or from the API, never from a report. May raise ApiError."""
        if self.name == "workflow_run":
            return self._pull_request_of_run(self._payload["workflow_run"])
        if self.name == "merge_group":
            return _number_in(r".*/pr-(\d+)-[^/]*", self._payload["merge_group"]["head_ref"].text)
        if self.name == "push":
            return self._pull_request_of_push()
        stated = self._payload["pull_request"]["number"].integer
        return stated or _number_in(r"refs/pull/(\d+)/merge", self._environ.get("GITHUB_REF", ""))

    def _pull_request_of_push(self) -> int | None:
        commit = _commit(self._payload["after"].text) or _commit(self._environ.get("GITHUB_SHA", ""))
        if commit is None or self._payload["ref"].text.startswith("refs/tags/"):
            return None
        for pull in self._api.pages(f"{self._api.repo}/commits/{commit}/pulls"):
            # The commit may also lie in the history of other pull requests, whose models it says nothing about.
            if _is_open(pull) and pull["head"]["sha"].text in ("", commit):
                return pull["number"].integer
        return None

    def _pull_request_of_run(self, run: Payload) -> int | None:
        """Find the open pull request whose head is the run's commit. If that has moved on, the report is stale."""
        commit = _commit(run["head_sha"].text)
        if commit is None:
            return None
        fork = run["head_repository"]["full_name"].text
        # The payload lists none for a fork, and may list those that other repositories opened from this branch.
        here = self._payload["repository"]["id"].integer
        listed = [pull for pull in run["pull_requests"].items if pull["base"]["repo"]["id"].integer == here]
        if number := _with_head(listed, commit, fork):
            return number
        query = {"state": "open"}
        if fork and (branch := run["head_branch"].text):
            owner = fork.partition("/")[0]
            query["head"] = f"{owner}:{branch}"
        return _with_head(self._api.pages(f"{self._api.repo}/pulls", **query), commit, fork)

    @property
    def base_commit(self) -> str | None:
        """What a pull request or a merge group is to be compared with."""
        of_pull_request = _commit(self._payload["pull_request"]["base"]["sha"].text)
        return of_pull_request or _commit(self._payload["merge_group"]["base_sha"].text)

    def changes(self) -> Changes | None:
        """List the files that changed, or give None if GitHub cannot list them all. May raise ApiError."""
        if self.name == "merge_group":
            return self._compare(self.base_commit, _commit(self._payload["merge_group"]["head_sha"].text))
        # A push to a pull request takes all of its files, or a harmless commit would turn the comment to a pass.
        if self.pull_request is not None:
            files = list(self._api.pages(f"{self._api.repo}/pulls/{self.pull_request}/files"))
            stated = self._payload["pull_request"]["changed_files"].integer or 0
            return _changes(files) if max(len(files), stated) < MAX_PULL_FILES else None
        if self.name == "push" and not self._payload["forced"].is_true:
            return self._compare(_commit(self._payload["before"].text), _commit(self._payload["after"].text))
        return None

    def _compare(self, base: str | None, head: str | None) -> Changes | None:
        if base is None or head is None:
            return None
        files = self._api.request("GET", f"{self._api.repo}/compare/{base}...{head}").body["files"]
        if files.is_list and len(files.items) < MAX_COMPARE_FILES:
            return _changes(files.items)
        return None


def _commit(text: str) -> str | None:
    """Only letters and digits reach an address or git. All zeros stand for a branch that is new."""
    if re.fullmatch(r"[0-9A-Za-z]+", text) and text.strip("0"):
        return text
    return None


def _number_in(pattern: str, ref: str) -> int | None:
    match = re.fullmatch(pattern, ref, re.ASCII)
    return int(match[1]) if match else None


def _is_open(pull: Payload) -> bool:
    return pull["state"].text != "closed"


def _with_head(pulls: Iterable[Payload], commit: str, fork: str) -> int | None:
    """Anyone can open a second pull request from a copy of the commit, so its repository must match too."""
    for pull in pulls:
        repository = pull["head"]["repo"]["full_name"].text
        same_repository = repository == fork or "" in (repository, fork)
        if pull["head"]["sha"].text == commit and same_repository and _is_open(pull):
            return pull["number"].integer
    return None


def _changes(files: list[Payload]) -> Changes:
    touched = (file[key].text for file in files for key in ("filename", "previous_filename"))
    present = (file["filename"].text for file in files if file["status"].text != "removed")
    return Changes(tuple(filter(None, touched)), tuple(filter(None, present)))
