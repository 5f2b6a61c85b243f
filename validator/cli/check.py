"""`quantvet check`."""

from __future__ import annotations

import os
from typing import Any

import click

from validator.api.run import run_check
from validator.cli.flags import flags_of, format_flag, output_flag, paths_argument
from validator.cli.progress import progress_display
from validator.cli.streams import say, show
from validator.plan.names import WEIGHT_SUFFIXES
from validator.plan.options import Checking, Comparing, Options, Recording, Selection
from validator.system.errors import UsageError


@click.command()
@paths_argument
@flags_of(Selection)
@flags_of(Checking)
@flags_of(Comparing)
@flags_of(Recording)
@format_flag
@output_flag
def check(format_: str, output: str | None, **flags: Any) -> int:
    """Check quantized models against their sources.

    A PATH is a quantized model, a folder, a glob or hf://ORG/REPO[@REVISION][/PATH]. Without one, the models are those
    of quantvet.toml, or else all below the working directory. Without --source, each is paired by its name or its
    contents; `quantvet list` shows how.
    """
    if output is not None:
        _require_report_file(output)
    options = Options(**flags)
    with progress_display() as progress:
        report = run_check(options, progress)
    to_file = output not in (None, "-")
    nothing_changed = options.selects_changes and not report.models
    if nothing_changed and format_ == "text" and not to_file:
        return 0
    show(report, format_, output)
    if report.ok:
        return 0
    if to_file:
        say(f"quantvet: {report.summary}; see {output}")
    return 1


def _require_report_file(output: str) -> None:
    """Refuse an `--output` that would overwrite a model, as it does when somebody takes it for the quantized one."""
    if not output or os.path.isdir(output) or output.lower().endswith(WEIGHT_SUFFIXES):
        raise UsageError(f"--output takes the report's file, which {output!r} cannot be.")
