"""Fills the page's template. Jinja escapes every value, and the page's policy lets only our own script run."""

from __future__ import annotations

import base64
import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from validator.render import units
from validator.render.escape import printable, python_string
from validator.render.html import error_picture, layer_map, scatter, tensor_table
from validator.render.view.families import LEGEND
from validator.render.view.layers import layer_of
from validator.render.view.types import Name, ReportView, Standing
from validator.version import __version__

_FOLDER = Path(__file__).parent
_VERDICTS = {"success": "Passed", "partial": "Partly checked", "failed": "Failed"}
# Longer lists are cut. The JSON report has them whole.
MAX_ROWS = 200
# Messages and fixes set code between backticks. One inside a word is part of a name.
_CODE_SPAN = re.compile(r"(?<![^\s(])`([^`]+)`(?![^\s.,;:)'])")


@cache
def _template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.tests["a_name"] = lambda value: isinstance(value, Name)
    environment.filters.update(
        decibels=units.decibels,
        spans=_CODE_SPAN.split,
        thousands="{:,}".format,
        python_string=lambda text: Markup.escape(python_string(text)),  # not cut, as other text is
    )
    return environment.get_template("page.html")


def html(view: ReportView) -> str:
    style = (_FOLDER / "page.css").read_text("utf-8")
    script = (_FOLDER / "page.js").read_text("utf-8")
    models = [model for family in view.families for model in family.models]
    return _template().render(
        view=view,
        verdict=_VERDICTS[view.status],
        models=models,
        tensors=tensor_table.rows_by_model(models),
        plots_of=scatter.plots_of,
        layer_map_of=layer_map.layer_map_of,
        numbers={model.path: number for number, model in enumerate(models)},
        pictures=[error_picture.pictures_of(model) for model in models],
        layer_of=layer_of,
        shades=layer_map.SHADES,
        frame=scatter.FRAME,
        legend=LEGEND,
        Standing=Standing,
        max_rows=MAX_ROWS,
        version=__version__,
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; base-uri 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
    )


def _visible(value: Any) -> Any:
    """Spell out the invisible characters of untrusted text, which escaping leaves alone."""
    is_untrusted_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(value) if is_untrusted_text else value


def _hash(source: str) -> str:
    """A hash source of a content security policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
