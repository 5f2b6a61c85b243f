"""What one run asks of GitHub. Whatever fails there costs one warning, and never changes the verdict."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from validator.github import comment
from validator.github.api import Api, ApiError
from validator.github.event import Event
from validator.github.runner import Runner
from validator.plan.git import git_changed_files
from validator.report import Report
from validator.system.errors import UsageError


class Session:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._api = Api(runner.environ, runner.token)
        self.event = Event(runner.environ, self._api)
        self._failures: list[tuple[str, ApiError]] = []

    def changed_files(self) -> tuple[str, ...] | None:
        """Paths from the workspace, or None to check every model: when in doubt, nothing is left out."""
        try:
            changed = self.event.changed_files()
        except ApiError as error:
            if (changed := self._ask_git()) is None:
                self._failures.append(("The changed files could not be listed, so all models were checked", error))
                return None
        if changed is None:
            self._runner.say("GitHub has no complete list of changed files for this event, so all models are checked.")
            return None
        if _workflow_file(self._runner.environ) in changed:
            self._runner.say("This workflow changed, and its inputs may have, so all models are checked.")
            return None
        return tuple(f"{folder}{path}" for folder in _checkouts() for path in changed)

    def _ask_git(self) -> tuple[str, ...] | None:
        if base := self.event.base_commit:
            with suppress(UsageError):  # the usual checkout has one commit only
                return tuple(git_changed_files(base, Path()))
        return None

    def publish(self, report: Report, policy: str, key: str) -> None:
        """The job summary, annotations and the comment; then the warning, if the API failed at any point."""
        self._runner.add_summary(report)
        self._runner.annotate_findings(report)
        if policy != "never":
            try:
                self._comment(report, policy, key)
            except ApiError as error:
                self._failures.append(("The pull request comment could not be written", error))
        if self._failures:
            causes = " ".join(f"{what}: {error}." for what, error in self._failures)
            remedies = " ".join(dict.fromkeys(error.fault.value for _, error in self._failures))
            self._runner.annotate("warning", f"{causes} {remedies} The verdict stands; see the job summary.")

    def _comment(self, report: Report, policy: str, key: str) -> None:
        if (pull := self.event.pull_request) is None:
            self._runner.say("No open pull request has this commit as its head, so there is no comment.")
            return
        if report.shard:  # or the last shard to finish would overwrite the failures of the others
            key = f"{key} shard {report.shard[0]}/{report.shard[1]}".strip()
        content = comment.body(report, key, relayed=self.event.name == "workflow_run")
        create = not report.ok or (policy == "always" and bool(report.models))
        done = comment.Thread(self._api, pull, key).publish(content, create)
        self._runner.say(f"The comment on pull request {pull} was {done}.")


def _workflow_file(environ: Mapping[str, str]) -> str:
    """From `OWNER/REPO/.github/workflows/NAME.yml@REF`."""
    return environ.get("GITHUB_WORKFLOW_REF", "").partition("@")[0].split("/", 2)[-1]


def _checkouts() -> list[str]:
    """GitHub's paths start at the repository, which actions/checkout may have put in a folder of the workspace."""
    nested = (git.parent for pattern in ("*/.git", "*/*/.git", "*/*/*/.git") for git in Path().glob(pattern))
    return ["", *sorted(f"{folder.as_posix()}/" for folder in nested)]
