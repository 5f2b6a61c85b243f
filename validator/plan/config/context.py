"""`--context`: the paths that Quark's session_context.json and run_manifest.yaml record."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from validator.plan.config.project import confine
from validator.plan.config.table import Table
from validator.plan.config.text import parse_json, parse_yaml, read_text
from validator.plan.git import may_be_tracked
from validator.system.paths import absolute, typed_path, within

KEYS = ("source_model_path", "quantized_model_path", "source_model_dir", "quantized_model_dir")
_SECTIONS = ("inputs", "outputs")


def load_contexts(files: Sequence[str], wanted: Collection[str], workspace: Path) -> dict[str, str]:
    """The `wanted` paths that the files give. A later file wins."""
    found: dict[str, tuple[Table, Path]] = {}
    for file in map(typed_path, files):
        text, name = read_text(file, workspace), file.as_posix()
        is_json = file.suffix.lower() == ".json"
        top = parse_json(text, name) if is_json else parse_yaml(text, name, frozenset(KEYS + _SECTIONS))
        tables = [top, *(top.table(key) for key in _SECTIONS if isinstance(top.values.get(key), dict))]
        for key in wanted:
            givers = [table for table in tables if table.path(key)]
            for table in givers:
                if Path(str(table.path(key))) != Path(str(givers[0].path(key))):
                    table.fail(key, f"is {table.path(key)} here and {givers[0].path(key)} elsewhere; keep one")
                found[key] = (table, file)
    return {key: str(_locate(table, key, file, workspace)) for key, (table, file) in found.items()}


def _locate(table: Table, key: str, file: Path, workspace: Path) -> Path:
    """Nothing says whether a relative path starts at the file or at the working directory, so try both."""
    given = typed_path(str(table.path(key)))
    places = list(
        {absolute(path): path for path in (typed_path(os.path.normpath(file.parent / given)), given)}.values()
    )
    present = [path for path in places if os.path.lexists(path)]
    if len(present) > 1:
        table.fail(key, f"could be {present[0].as_posix()} or {present[1].as_posix()}; pass the path as a flag")
    path = (present or places)[0]
    # A file that a quantizer has just written may point anywhere; one that came with a pull request may not.
    if within(file, workspace) and may_be_tracked(file):
        confine(table, key, path, workspace)
    if not present:
        table.fail(key, f"is {given.as_posix()}, which does not exist")
    return path
