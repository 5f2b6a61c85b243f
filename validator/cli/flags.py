"""The flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import click

from validator.api.run import Options
from validator.plan.git import git_changed_files, staged_but_not_passed
from validator.render import FORMATS
from validator.system.errors import UsageError
from validator.system.paths import typed_path

Command = Callable[..., int]


def _together(*flags: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda inner, flag: flag(inner), reversed(flags), command)


selection_flags = _together(
    click.argument("paths", nargs=-1, metavar="[PATH]..."),
    click.option("--source", metavar="PATH", help="The float model, or a folder in which to find it by name."),
    click.option("--config", metavar="FILE", help="Use this file instead of quantvet.toml or pyproject.toml."),
    click.option(
        "--context",
        "contexts",
        metavar="FILE",
        multiple=True,
        help="Take paths from Quark's session_context.json or run_manifest.yaml. Repeatable.",
    ),
    click.option(
        "--changed",
        is_flag=True,
        help="The PATHs are changed files, as a commit hook passes them: take the pairs that they belong to.",
    ),
    click.option("--changed-since", metavar="REF", help="Take only the pairs that changed since this git ref."),
    click.option("--shard", metavar="I/N", help="Take the I-th of N shares of about equal size."),
)
report_flags = _together(
    click.option("--baseline", metavar="REPORT", help="Add what changed since this JSON report."),
    click.option(
        "--fail-on",
        type=click.Choice(["any", "new"]),
        default="any",
        show_default=True,
        help="With new, errors that the baseline has too become warnings.",
    ),
    click.option("--format", "format_", type=click.Choice(FORMATS), default="text", show_default=True),
    click.option("--output", metavar="FILE", help="Write the report here instead of to standard output."),
)


def options_from(changed: bool, changed_since: str | None, **flags: Any) -> Options:
    options = Options(**flags)
    if changed and changed_since is not None:
        raise UsageError("--changed and --changed-since cannot be used together.")
    if changed:
        named = (typed_path(path).as_posix() for path in options.paths)
        return replace(options, paths=(), changed=(*named, *staged_but_not_passed(options.workspace)))
    if changed_since is not None:
        return replace(options, changed=git_changed_files(changed_since, options.workspace))
    return options
