"""`quantvet list` and `quantvet init`."""

from __future__ import annotations

import glob
import json
import os
from pathlib import Path
from typing import Any

import click

from validator.api.run import find_pairs
from validator.cli.flags import flags_of, paths_argument
from validator.cli.streams import emit, inert, say
from validator.plan.config.project import FILE_NAME, Project, load_project
from validator.plan.options import Options, Selection
from validator.render import json_text
from validator.report import plural
from validator.settings import Pair
from validator.system.errors import UsageError
from validator.system.paths import absolute, within

_HEADER = """\
# `quantvet check` takes the models below, and `quantvet list` shows how they are paired.
# Paths are relative to this file, and `quantized` may be a folder or a glob.

# Settings for all models stand here; each can also be given for one model.
# strict = true
# ignore = ["README.md"]
# quant-config = { exclude = ["lm_head"] }
# rules = { io_type_changed = "off" }
"""


@click.command("list")
@paths_argument
@flags_of(Selection)
@click.option("--format", "format_", type=click.Choice(["text", "json"]), default="text", show_default=True)
def list_pairs(format_: str, **flags: Any) -> int:
    """Show the pairs that `check` would take, and why."""
    pairs = find_pairs(Options(**flags))
    if format_ == "json":
        emit(json_text({"models": [_described(pair) for pair in pairs]}))
    elif pairs:
        emit("\n".join(inert(line) for pair in pairs for line in _lines(pair)))
    return 0


def _described(pair: Pair) -> dict[str, str | None]:
    return {
        "quantized": pair.quantized.as_posix(),
        "source": pair.source.as_posix() if pair.source else None,
        "reason": pair.reason,
    }


def _lines(pair: Pair) -> list[str]:
    if pair.source:
        return [pair.quantized.as_posix(), f"  source: {pair.source.as_posix()} ({pair.reason})"]
    unless = "" if pair.claimed else "; unless it holds quantized tensors, only integrity is checked"
    return [pair.quantized.as_posix(), f"  no source: {pair.reason}{unless}"]


@click.command()
@paths_argument
@flags_of(Selection, only="--source")
@click.option("--force", is_flag=True, help="Write the file even if there are settings already.")
def init(paths: tuple[str, ...], source: str | None, force: bool) -> int:
    """Write quantvet.toml from the pairs that are found."""
    if not force and (file := FILE_NAME if os.path.lexists(FILE_NAME) else load_project(None, Path()).file):
        raise UsageError(f"{file} already holds quantvet's settings; pass --force to write {FILE_NAME} anew.")
    pairs = find_pairs(Options(paths=paths, source=source), Project())
    lines = [_HEADER]
    for pair in pairs:
        if pair.claimed:
            lines += ["[[models]]", f"quantized = {_quoted(pair.quantized)}"]
        else:
            pattern = _quoted(pair.quantized, as_glob=True)
            lines += ["[[models]]", f"quantized = {pattern}  # without the *, it fails unless it is quantized"]
        if pair.source:
            lines.append(f"source = {_quoted(pair.source)}")
        elif pair.claimed:
            lines.append(inert(f'# source = ""  # {pair.reason}'))
        lines.append("")
    emit("\n".join(lines), FILE_NAME)
    paired = sum(pair.source is not None for pair in pairs)
    say(f"Wrote {FILE_NAME} with {plural(len(pairs), 'model')}, {paired} of them with a source.")
    return 0


def _quoted(path: Path, as_glob: bool = False) -> str:
    if not within(path, Path()):
        raise UsageError(f"{path.as_posix()} lies outside this folder, so {FILE_NAME} cannot name it.")
    text = absolute(path).relative_to(absolute(Path())).as_posix()
    # JSON's strings are TOML's too.
    return json.dumps(f"{glob.escape(text)}*" if as_glob else text, ensure_ascii=False)
