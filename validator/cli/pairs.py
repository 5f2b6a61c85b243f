"""`quantvet list` and `quantvet init`."""

from __future__ import annotations

import glob
import json
import os
from pathlib import Path
from typing import Any

import click

from validator.api.run import find_files, find_pairs
from validator.cli.flags import flags_of, paths_argument
from validator.cli.streams import emit, inert, say
from validator.plan.address import is_remote, spelled
from validator.plan.config.project import FILE_NAME, Project, load_project
from validator.plan.options import Options, Selection
from validator.plan.unread import why_unread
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
@click.option(
    "--format",
    "format_",
    type=click.Choice(["text", "json", "files"]),
    default="text",
    show_default=True,
    help="With files, list each file that the check will read, even while they are Git LFS pointers.",
)
def list_pairs(format_: str, **flags: Any) -> int:
    """Show the pairs that `check` would take, and why."""
    options = Options(**flags)
    if format_ == "json":
        emit(json_text({"models": [_described(pair) for pair in find_pairs(options)]}))
        return 0
    if format_ == "files":
        lines = [file.as_posix() for file in find_files(options)]
    else:
        lines = [line for pair in find_pairs(options) for line in (spelled(pair.quantized), _about_source(pair))]
    if lines:
        emit("\n".join(map(inert, lines)))
    return 0


def _described(pair: Pair) -> dict[str, str | None]:
    source = spelled(pair.source) if pair.source else None
    return {"quantized": spelled(pair.quantized), "source": source, "reason": pair.reason}


def _about_source(pair: Pair) -> str:
    if pair.source:
        return f"  source: {spelled(pair.source)} ({pair.reason})"
    if pair.unavailable:
        return f"  not checked: {pair.unavailable}"
    if pair.claimed:
        return f"  no source: {pair.reason}"
    return f"  no source: {pair.reason}; unless it holds quantized tensors, only integrity is checked"


@click.command()
@paths_argument
@flags_of(Selection, only="--source")
@click.option("--force", is_flag=True, help="Write the file even if there are settings already.")
def init(paths: tuple[str, ...], source: str | None, force: bool) -> int:
    """Write quantvet.toml from the pairs that are found."""
    if not force and (existing := _existing_config()):
        raise UsageError(f"{existing} already holds quantvet's settings; pass --force to write {FILE_NAME} anew.")
    found = find_pairs(Options(paths=paths, source=source), Project())
    pairs = [pair for pair in found if pair.unavailable != why_unread(pair.quantized)]
    emit("\n".join([_HEADER, *map(_model_table, pairs)]), FILE_NAME)
    paired = sum(pair.source is not None for pair in pairs)
    say(f"Wrote {FILE_NAME} with {plural(len(pairs), 'model')}, {paired} of them with a source.")
    return 0


def _existing_config() -> Path | None:
    if os.path.lexists(FILE_NAME):  # it need not be valid to be worth keeping
        return Path(FILE_NAME)
    return load_project(None, Path()).file


def _model_table(pair: Pair) -> str:
    lines = ["[[models]]"]
    if pair.claimed or pair.source:
        lines.append(f"quantized = {_quoted(_from_here(pair.quantized))}")
    else:
        pattern = _quoted(_as_glob(pair.quantized))
        lines.append(f"quantized = {pattern}  # named without a wildcard, it fails unless it is quantized")
    if pair.source:
        lines.append(f"source = {_quoted(_from_here(pair.source))}")
    elif pair.claimed:
        lines.append(inert(f'# source = ""  # {pair.reason}'))
    return "\n".join(lines) + "\n"


def _as_glob(model: Path) -> str:
    literal = glob.escape(_from_here(model))
    if os.path.isdir(model):
        return f"{literal}/*.safetensors"
    return f"{literal}*"


def _from_here(path: Path) -> str:
    if is_remote(path):
        return spelled(path)
    if not within(path, Path()):
        raise UsageError(f"{path.as_posix()} lies outside this folder, so {FILE_NAME} cannot name it.")
    return absolute(path).relative_to(absolute(Path())).as_posix()


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # JSON's strings are TOML's too
