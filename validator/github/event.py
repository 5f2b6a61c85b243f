"""The event that started the workflow: which pull request it concerns, and which files it changed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from validator.github.api import Api
from validator.report.untyped import Facts, mapping, number, records, text

# GitHub lists no more than this, without saying that there are more.
MAX_PULL_FILES, MAX_COMPARE_FILES = 3000, 300


def _commit(entry: Facts, key: str) -> str | None:
    """Only letters and digits reach an address or git. All zeros stand for a branch that is new."""
    value = text(entry, key)
    return value if re.fullmatch(r"[0-9A-Za-z]+", value) and value.strip("0") else None


def _number(pull: Facts) -> int | None:
    return int(number(pull, "number") or 0) or None


class Event:
    def __init__(self, environ: Mapping[str, str], api: Api) -> None:
        self.name = environ.get("GITHUB_EVENT_NAME", "")
        self._environ = environ
        self._api = api
        try:
            payload = json.loads(Path(environ.get("GITHUB_EVENT_PATH", "")).read_bytes())
        except (OSError, ValueError):
            payload = None
        self._payload: Facts = payload if isinstance(payload, dict) else {}

    @cached_property
    def pull_request(self) -> int | None:
        """Its number, from the runner's payload or from the API, never from a report. May raise ApiError."""
        if self.name == "workflow_run":
            return self._of_run(mapping(self._payload, "workflow_run"))
        if self.name == "merge_group":
            queued = re.search(r"/pr-(\d+)-[^/]*$", text(mapping(self._payload, "merge_group"), "head_ref"))
            return int(queued[1]) if queued else None
        if self.name == "push":
            commit = _commit(self._payload, "after") or _commit(self._environ, "GITHUB_SHA")
            if commit is None or text(self._payload, "ref").startswith("refs/tags/"):
                return None
            pulls = self._api.pages(f"{self._api.repo}/commits/{commit}/pulls")
            # The commit may also lie in the history of other pull requests, whose models it says nothing about.
            heads = (pull for pull in pulls if mapping(pull, "head").get("sha", commit) == commit)
            return next((_number(pull) for pull in heads if pull.get("state") != "closed"), None)
        merging = re.fullmatch(r"refs/pull/([0-9]+)/merge", self._environ.get("GITHUB_REF", ""))
        return _number(mapping(self._payload, "pull_request")) or (int(merging[1]) if merging else None)

    def _of_run(self, run: Facts) -> int | None:
        """The open pull request whose head is the run's commit. If that has moved on, the report is out of date."""
        if (commit := _commit(run, "head_sha")) is None:
            return None
        fork = text(mapping(run, "head_repository"), "full_name")

        def among(pulls: Iterable[Facts]) -> int | None:
            for pull in pulls:
                head = mapping(pull, "head")
                # Anyone can open a second pull request from a copy of the commit.
                ours = text(mapping(head, "repo"), "full_name") in ("", fork) or not fork
                if head.get("sha") == commit and ours and pull.get("state") != "closed":
                    return _number(pull)
            return None

        # The payload lists none for a fork, and may list those that other repositories opened from this branch.
        here = mapping(self._payload, "repository").get("id")
        listed = [p for p in records(run, "pull_requests") if mapping(mapping(p, "base"), "repo").get("id") == here]
        branch = text(run, "head_branch")
        query = {"head": f"{fork.partition('/')[0]}:{branch}"} if fork and branch else {}
        return among(listed) or among(self._api.pages(f"{self._api.repo}/pulls", state="open", **query))

    @property
    def base_commit(self) -> str | None:
        """What a pull request or a merge group is to be compared with, for git."""
        base = mapping(mapping(self._payload, "pull_request"), "base")
        return _commit(base, "sha") or _commit(mapping(self._payload, "merge_group"), "base_sha")

    def changed_files(self) -> tuple[str, ...] | None:
        """Paths from the repository's root, deleted and former ones too; None if GitHub cannot list them all."""
        if self.name == "merge_group":
            return self._compare(self.base_commit, _commit(mapping(self._payload, "merge_group"), "head_sha"))
        # A push to a pull request takes all of its files, or a harmless commit would turn the comment to a pass.
        if (pull := self.pull_request) is not None:
            files = list(self._api.pages(f"{self._api.repo}/pulls/{pull}/files"))
            stated = number(mapping(self._payload, "pull_request"), "changed_files") or 0
            return _paths(files) if max(len(files), stated) < MAX_PULL_FILES else None
        if self.name == "push" and not self._payload.get("forced"):
            return self._compare(_commit(self._payload, "before"), _commit(self._payload, "after"))
        return None

    def _compare(self, base: str | None, head: str | None) -> tuple[str, ...] | None:
        if base is None or head is None:
            return None
        _, data = self._api.request("GET", f"{self._api.repo}/compare/{base}...{head}")
        if not isinstance(data, dict) or not isinstance(data.get("files"), list):
            return None
        return _paths(records(data, "files")) if len(data["files"]) < MAX_COMPARE_FILES else None


def _paths(files: Iterable[Facts]) -> tuple[str, ...]:
    return tuple(name for file in files for key in ("filename", "previous_filename") if (name := text(file, key)))
