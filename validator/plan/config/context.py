"""`--context`: the paths that Quark's session_context.json and run_manifest.yaml record."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from validator.plan.address import is_address
from validator.plan.config.project import confine
from validator.plan.config.table import Table
from validator.plan.config.text import parse_json, parse_yaml, read_text
from validator.plan.git import may_be_tracked
from validator.plan.options import Options
from validator.system.errors import UsageError
from validator.system.paths import absolute, typed_path, within

KEYS = ("source_model_path", "quantized_model_path", "source_model_dir", "quantized_model_dir")
_SECTIONS = ("inputs", "outputs")


@dataclass(frozen=True)
class _Given:
    """A path as one file gives it."""

    text: str
    key: str
    table: Table
    file: Path


def with_contexts(options: Options, workspace: Path) -> Options:
    """Fill in the paths that no flag gives. Of two files that give one, the later wins."""
    files = [typed_path(name) for name in options.contexts]
    tables = {file: _tables_of(file, workspace) for file in files}

    def path_of(key: str, flag: str | None = None) -> str | None:
        if flag:
            return flag
        given = [found for file in files if (found := _find(key, tables[file], file))]
        if not given:
            return None
        return _locate(given[-1], workspace)

    paths = options.paths
    if not paths and (model := path_of("quantized_model_path")):
        paths = (model,)
    filled = replace(
        options,
        paths=paths,
        source=path_of("source_model_path", options.source),
        source_model_dir=path_of("source_model_dir", options.source_model_dir),
        quantized_model_dir=path_of("quantized_model_dir", options.quantized_model_dir),
    )
    if not filled.paths and not filled.quantized_model_dir:
        raise UsageError(f"No model is named, and {' and '.join(options.contexts)} gives no quantized_model_path.")
    return filled


def _tables_of(file: Path, workspace: Path) -> list[Table]:
    text = read_text(file, workspace)
    if file.suffix.lower() == ".json":
        top = parse_json(text, file.as_posix())
    else:
        top = parse_yaml(text, file.as_posix(), frozenset(KEYS + _SECTIONS))
    return [top, *(top.table(key) for key in _SECTIONS if isinstance(top.values.get(key), dict))]


def _find(key: str, tables: list[Table], file: Path) -> _Given | None:
    found = [_Given(text, key, table, file) for table in tables if (text := table.path(key))]
    for other in found[1:]:
        if Path(other.text) != Path(found[0].text):
            other.table.fail(key, f"is {other.text} here and {found[0].text} elsewhere; keep one")
    return next(iter(found), None)


def _locate(given: _Given, workspace: Path) -> str:
    """Nothing says whether a relative path starts at the file or at the working directory, so try both."""
    if is_address(given.text):
        return given.text
    from_here = typed_path(given.text)
    from_file = typed_path(os.path.normpath(given.file.parent / from_here))
    places = list({absolute(path): path for path in (from_file, from_here)}.values())
    present = [path for path in places if os.path.lexists(path)]
    if len(present) > 1:
        given.table.fail(
            given.key, f"could be {from_file.as_posix()} or {from_here.as_posix()}; pass the path as a flag"
        )
    path = (present or places)[0]
    # A file that a quantizer has just written may point anywhere; one that came with a pull request may not.
    if within(given.file, workspace) and may_be_tracked(given.file):
        confine(given.table, given.key, path, workspace)
    if not present:
        given.table.fail(given.key, f"is {from_here.as_posix()}, which does not exist")
    return str(path)
