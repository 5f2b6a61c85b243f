"""A report as text. Each format is imported when it is asked for, so that a commit hook starts quickly."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from validator.report import Report, Rule

FORMATS = ("text", "markdown", "json", "sarif")


def render(
    report: Report,
    format: str,
    *,
    rules: Callable[[], Mapping[str, Rule]],
    colour: bool = False,
    width: int | None = None,
) -> str:
    """The whole report, ending in a newline. `colour` and `width` concern `text`, `rules` concerns `sarif`."""
    if format == "json":
        return json_text(report.to_dict())
    if format == "text":
        from validator.render.terminal import terminal

        return terminal(report, colour, width)
    if format == "markdown":
        from validator.render.markdown import markdown

        return markdown(report)
    if format == "sarif":
        from validator.render.sarif import sarif

        return json_text(sarif(report, rules()))
    raise ValueError(f"unknown format {format!r}")


def json_text(value: Any) -> str:
    """Strict JSON in printable ASCII, which is safe on a terminal and in a workflow's log."""
    # GitHub's runner takes `##[` anywhere in a line for a command. In JSON it can only stand inside a string.
    return json.dumps(value, indent=2, allow_nan=False).replace("##[", "##\\u005b") + "\n"
