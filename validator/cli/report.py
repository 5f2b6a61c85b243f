"""`quantvet report`."""

from __future__ import annotations

import os
import sys

import click

from validator.api.reports import load_merged
from validator.cli.flags import flags_of, format_flag, output_flag
from validator.cli.streams import show
from validator.plan.options import Commenting, Comparing
from validator.system.errors import UsageError


@click.command()
@click.argument("reports", nargs=-1, required=True, metavar="REPORT...")
@flags_of(Comparing)
@format_flag
@output_flag
@click.option(
    "--publish",
    is_flag=True,
    help="In a GitHub workflow, also write the job summary, annotations and the comment (with GITHUB_TOKEN).",
)
@flags_of(Commenting)
def report(
    reports: tuple[str, ...],
    format_: str,
    output: str | None,
    baseline: str | None,
    fail_on: str,
    publish: bool,
    comment: str,
    comment_key: str,
) -> int:
    """Merge saved JSON reports, and render or publish them as one.

    A REPORT is a file, a folder or a glob. Exits as `check` does; a missing shard fails.
    """
    if publish and not os.environ.get("GITHUB_REPOSITORY"):
        raise UsageError("--publish works only in a GitHub workflow, and GITHUB_REPOSITORY is not set.")
    merged = load_merged(reports, baseline, fail_on)
    show(merged, format_, output)
    if publish:
        from validator.github.inputs import read_token
        from validator.github.runner import Runner
        from validator.github.session import Session

        # Standard output holds the report; the runner reads commands from standard error too.
        Session(Runner(os.environ, read_token(os.environ), sys.stderr)).publish(merged, comment, comment_key)
    return 0 if merged.ok else 1
