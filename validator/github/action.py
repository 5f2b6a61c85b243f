"""The Action, from inputs to exit code."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from validator.api.reports import load_merged
from validator.api.run import run_check
from validator.github import workspace
from validator.github.inputs import Inputs, read_inputs, read_token
from validator.github.runner import Runner
from validator.github.session import Session
from validator.job import heartbeat
from validator.plan.planner import NoModels
from validator.render import render
from validator.report import Report, Severity
from validator.rules.catalogue import all_rules
from validator.system.errors import UsageError
from validator.system.output import write_atomically

HEARTBEAT_SECONDS = 15
WRONG_CHECKOUT = (
    "Under pull_request_target the checkout is the base branch by default, so these may not be the pull request's "
    "models. Check them on pull_request, and post a fork's report from a workflow_run job with the input reports."
)
NOT_MOUNTED = (
    "The Action's container sees only the workspace, and runner.temp if that starts an input's first line. "
    "Move the file into the workspace, or use the composite variant."
)


class _ReportFile(NamedTuple):
    output: str
    format: str
    name: str


_ALWAYS_WRITTEN = (
    _ReportFile("report-path", "markdown", "validation_report.md"),
    _ReportFile("json-path", "json", "validation_report.json"),
    _ReportFile("html-path", "html", "validation_report.html"),
)
_SARIF = _ReportFile("sarif-path", "sarif", "validation_report.sarif")


def run_action(environ: Mapping[str, str]) -> int:
    runner = Runner(environ, read_token(environ))
    folder = environ.get("GITHUB_WORKSPACE", "")
    with chdir(folder if os.path.isdir(folder) else "."):
        try:
            return _run(read_inputs(environ), runner)
        except UsageError as error:
            runner.annotate("error", *_explained(error, environ))
            runner.set_outputs({"ok": "false", "status": "failed"})
            raise


def _explained(error: UsageError, environ: Mapping[str, str]) -> list[str]:
    in_container = environ.get("GITHUB_WORKSPACE", "").startswith(workspace.CONTAINER_MOUNTS)
    inputs = [value for name, value in environ.items() if name.startswith("INPUT_")]
    if in_container and workspace.outside_the_container(str(error), inputs):
        return [str(error), NOT_MOUNTED]
    return [str(error)]


def _run(inputs: Inputs, runner: Runner) -> int:
    session = Session(runner)
    if inputs.reports:
        report = load_merged(inputs.reports, inputs.options.baseline, inputs.options.fail_on)
    else:
        report = _check(inputs, session, runner)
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


def _check(inputs: Inputs, session: Session, runner: Runner) -> Report:
    options = inputs.options
    if session.event.name == "pull_request_target":
        runner.annotate("warning", WRONG_CHECKOUT)
    if inputs.changed_only:
        options = replace(options, changed=session.changed_files(options.paths))
    receipts = [Path(options.receipt)] if options.receipt else []
    new_folders = [folder for receipt in receipts for folder in receipt.parents if not os.path.exists(folder)]
    for receipt in receipts:
        workspace.require_inside(receipt.parent)
    try:
        report = run_check(options, heartbeat(runner.say, HEARTBEAT_SECONDS))
    except NoModels as error:
        # A repository may have no model yet. A job that checked none out would pass for ever.
        if not os.path.lexists(".git"):
            raise UsageError(f"{error} {workspace.RUN_CHECKOUT}") from None
        runner.annotate("warning", f"{error} Nothing was checked.")
        return run_check(replace(options, changed=()))
    workspace.hand_over([*new_folders, *receipts])
    return report


def _write_reports(report: Report, inputs: Inputs, runner: Runner) -> dict[str, str]:
    """Write the report's files, and give the outputs that name them."""
    files = (*_ALWAYS_WRITTEN, _SARIF) if inputs.sarif else _ALWAYS_WRITTEN
    new_folders = [folder for folder in (inputs.report_dir, *inputs.report_dir.parents) if not os.path.exists(folder)]
    written: dict[str, Path] = {}
    try:
        workspace.require_inside(inputs.report_dir)
        for file in files:
            path = inputs.report_dir / file.name
            write_atomically(path, render(report, file.format, rules=all_rules))
            written[file.output] = path
    except UsageError as error:
        runner.annotate("warning", f"{error} Choose another report-dir. The verdict stands.")
    workspace.hand_over([*new_folders, *written.values()])
    return {output: path.as_posix() for output, path in written.items()}
