"""The Action, from inputs to exit code."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from validator.api.run import NoModels, run_check
from validator.github.inputs import Inputs, read_inputs, read_token
from validator.github.runner import Runner
from validator.github.session import Session
from validator.render import render
from validator.report import Report, Severity
from validator.report.merge import load_merged
from validator.rules.catalogue import all_rules
from validator.system.errors import UsageError
from validator.system.output import write_atomically

HEARTBEAT_SECONDS = 15
WRONG_CHECKOUT = (
    "Under pull_request_target the checkout is the base branch by default, so these may not be the pull request's "
    "models. Check them on pull_request, and post a fork's report from a workflow_run job with the input reports."
)


def run_action(environ: Mapping[str, str]) -> int:
    runner = Runner(environ, read_token(environ))
    workspace = environ.get("GITHUB_WORKSPACE", "")
    with chdir(workspace if os.path.isdir(workspace) else "."):
        try:
            return _run(read_inputs(environ), runner)
        except UsageError as error:
            runner.annotate("error", str(error))
            runner.set_outputs({"ok": "false", "status": "failed"})
            raise


def _run(inputs: Inputs, runner: Runner) -> int:
    session = Session(runner)
    options = inputs.options
    if inputs.reports:
        report = load_merged(inputs.reports, options.baseline, options.fail_on)
    else:
        if session.event.name == "pull_request_target":
            runner.annotate("warning", WRONG_CHECKOUT)
        changed = session.changed_files() if inputs.changed_only else None
        try:
            report = run_check(replace(options, changed=changed), _Heartbeat(runner))
        except NoModels as error:
            # A repository may have no model yet. A job that checked none out would pass for ever.
            if not os.path.lexists(".git"):
                raise UsageError(f"{error} Run actions/checkout first, or set quantized-model-path.") from None
            runner.annotate("warning", f"{error} Nothing was checked.")
            report = run_check(replace(options, changed=()))
    runner.log(render(report, "text", rules=all_rules, colour=True))
    runner.set_outputs(
        {
            "ok": str(report.ok).lower(),
            "status": report.status,
            "error-count": str(report.count(Severity.ERROR)),
            "warning-count": str(report.count(Severity.WARNING)),
            **_write_reports(report, inputs, runner),
        }
    )
    session.publish(report, inputs.comment, inputs.comment_key)
    return 0 if report.ok else 1


class _Heartbeat:
    """Progress for a log: a line now and then, and none on a short run."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._last = time.monotonic()

    def __call__(self, label: str, share: float, /) -> None:
        if time.monotonic() - self._last >= HEARTBEAT_SECONDS:
            self._last = time.monotonic()
            self._runner.say(f"{label} {share:.0%}")


def _write_reports(report: Report, inputs: Inputs, runner: Runner) -> dict[str, str]:
    """The outputs that name the files written."""
    kinds = [("report-path", "markdown", "md"), ("json-path", "json", "json")]
    if inputs.sarif:
        kinds.append(("sarif-path", "sarif", "sarif"))
    made = [folder for folder in (inputs.report_dir, *inputs.report_dir.parents) if not os.path.exists(folder)]
    written: dict[str, Path] = {}
    try:
        _refuse_escape(inputs.report_dir)
        for output, format, suffix in kinds:
            path = inputs.report_dir / f"validation_report.{suffix}"
            write_atomically(path, render(report, format, rules=all_rules))
            written[output] = path
    except UsageError as error:
        runner.annotate("warning", f"{error} Choose another report-dir. The verdict stands.")
    _hand_over([*made, *written.values()])
    return {output: path.as_posix() for output, path in written.items()}


def _refuse_escape(folder: Path) -> None:
    """The Action runs as root, and a pull request can turn a folder of the workspace into a link."""
    named, real = (Path(resolve(folder)) for resolve in (os.path.abspath, os.path.realpath))
    if named.is_relative_to(Path.cwd()) and not real.is_relative_to(Path.cwd()):
        raise UsageError(f"{folder} is a symlink that leads out of the workspace, so no report is written there.")


def _hand_over(paths: list[Path]) -> None:
    """What the container writes belongs to root, which later steps and the next checkout could not remove."""
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        owner = Path().stat()
        for path in paths:
            with suppress(OSError):
                os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
