"""A report as text. Each renderer is imported when it is asked for, so that a commit hook starts quickly."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from validator.render.strict_json import json_text
from validator.report import Report, Rule

if TYPE_CHECKING:
    from validator.render.view.types import ReportView

__all__ = ["FORMATS", "json_text", "render"]


class _Request(NamedTuple):
    report: Report
    rules: Callable[[], Mapping[str, Rule]]
    colour: bool
    width: int | None

    @property
    def view(self) -> ReportView:
        from validator.render.view.report import view_of

        return view_of(self.report)


def _text(request: _Request) -> str:
    from validator.render.terminal import Screen, terminal

    return terminal(request.view, Screen(request.colour, request.width))


def _markdown(request: _Request) -> str:
    from validator.render.markdown.full import markdown

    return markdown(request.view)


def _comment(request: _Request) -> str:
    from validator.render.markdown.comment import comment

    return comment(request.view)


def _html(request: _Request) -> str:
    from validator.render.html.page import html

    return html(request.view)


def _json(request: _Request) -> str:
    return json_text(request.report.to_dict())


def _sarif(request: _Request) -> str:
    from validator.render.sarif import sarif

    return json_text(sarif(request.report, request.rules()))


_RENDERERS = {"text": _text, "markdown": _markdown, "comment": _comment, "html": _html, "json": _json, "sarif": _sarif}
FORMATS = tuple(_RENDERERS)


def render(
    report: Report,
    format: str,
    *,
    rules: Callable[[], Mapping[str, Rule]],
    colour: bool = False,
    width: int | None = None,
) -> str:
    """Write the whole report, ending in a newline. `colour` and `width` concern `text`, `rules` concerns `sarif`."""
    return _RENDERERS[format](_Request(report, rules, colour, width))
