"""What one run asks of GitHub. Whatever fails there costs one warning, and never changes the verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from validator.github import comment, workspace
from validator.github.api import Api, ApiError
from validator.github.event import Changes, Event
from validator.github.runner import Runner
from validator.plan.git import git_changed_files
from validator.render.view.report import view_of
from validator.render.view.types import ReportView
from validator.report import Report
from validator.report.facts.weights import WeightsFacts
from validator.system.errors import UsageError


class Session:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._api = Api(runner.environ, runner.token)
        self.event = Event(runner.environ, self._api)
        self._failures: dict[str, ApiError] = {}
        """What each failure of the API cost."""

    def changed_files(self, named_models: Sequence[str]) -> tuple[str, ...] | None:
        """List paths from the workspace, or give None to check every model: when in doubt, nothing is left out."""
        changes = self._changes()
        if changes is None:
            return None
        workspace.require_checked_out(changes.present, named_models)
        if _workflow_file(self._runner.environ) in changes.touched:
            self._runner.say("This workflow changed, and its inputs may have, so all models are checked.")
            return None
        return tuple(prefix + path for prefix in workspace.checkouts() for path in changes.touched)

    def _changes(self) -> Changes | None:
        try:
            changes = self.event.changes()
        except ApiError as error:
            changes = self._ask_git()
            if changes is None:
                self._failures["The changed files could not be listed, so all models were checked"] = error
            return changes
        if changes is None:
            self._runner.say("GitHub has no complete list of changed files for this event, so all models are checked.")
        return changes

    def _ask_git(self) -> Changes | None:
        if base := self.event.base_commit:
            with suppress(UsageError):  # the usual checkout has one commit only
                return Changes(tuple(git_changed_files(base, Path())))
        return None

    def publish(self, report: Report, policy: str, key: str) -> None:
        """Write the job summary, annotations and the comment; then a warning, if the API failed at any point."""
        view = view_of(report)
        self._runner.add_summary(view)
        self._runner.annotate_findings(view)
        if policy != "never":
            wanted = policy == "always" and bool(report.models)
            try:
                self._comment(view, _own_key(report, key), create=wanted or not report.ok)
            except ApiError as error:
                self._failures["The pull request comment could not be written"] = error
        if self._failures:
            causes = " ".join(f"{cost}: {error}." for cost, error in self._failures.items())
            remedies = " ".join(dict.fromkeys(error.fault.value for error in self._failures.values()))
            self._runner.annotate("warning", f"{causes} {remedies} The verdict stands; see the job summary.")

    def _comment(self, view: ReportView, key: str, *, create: bool) -> None:
        pull_request = self.event.pull_request
        if pull_request is None:
            self._runner.say("No open pull request has this commit as its head, so there is no comment.")
            return
        content = comment.body(view, key, relayed=self.event.name == "workflow_run")
        outcome = comment.Thread(self._api, pull_request, key).publish(content, create=create)
        self._runner.say(f"The comment on pull request {pull_request} was {outcome}.")


def _own_key(report: Report, key: str) -> str:
    """Give each shard its own comment, or the last to finish would overwrite the failures of the others."""
    if report.shard:
        index, count = report.shard
        key += f" shard {index}/{count}"
    all_weights = filter(None, (model.facts(WeightsFacts) for model in report.models))
    if part := next((weights.part for weights in all_weights if weights.part), None):
        key += f" tensors {part.index}/{part.count}"
    return key.strip()


def _workflow_file(environ: Mapping[str, str]) -> str:
    """From `OWNER/REPO/.github/workflows/NAME.yml@REF`."""
    return environ.get("GITHUB_WORKFLOW_REF", "").partition("@")[0].split("/", 2)[-1]
