"""quantvet.toml, or `[tool.quantvet]` in pyproject.toml."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from validator.plan.config.quant import KEYS as QUANT_KEYS
from validator.plan.config.quant import load_quant_config, parse_quant_config
from validator.plan.config.table import Table, suggestion
from validator.plan.config.text import decode, parse_toml, read_bytes
from validator.report import Severity
from validator.rules.catalogue import all_rules
from validator.settings import Override, RunSettings, Settings
from validator.system.errors import ReadError, UsageError
from validator.system.files import resolve
from validator.system.paths import absolute, on_disk, typed_path, within

FILE_NAME = "quantvet.toml"
# Each path is a search of the workspace, and each severity a pattern to try on every finding.
MAX_ITEMS = 2000
_SHARED = ("quant-config", "ignore", "strict", "min-verified-fraction", "min-weight-sqnr", "imatrix", "rules", "run")
TOP_KEYS = ("models", "skip", *_SHARED)
MODEL_KEYS = ("quantized", "source", "source-model-dir", "quantized-model-dir", *_SHARED)
RUN_KEYS = ("enabled", "inputs", "rtol", "atol", "min-sqnr", "min-cosine", "dims", "timeout-seconds", "memory-mib")
BOUNDS = {"rtol": (0, math.inf), "atol": (0, math.inf), "min_sqnr": (-math.inf, math.inf), "min_cosine": (-1, 1)}
_SEVERITIES = {"error": Severity.ERROR, "warning": Severity.WARNING, "note": Severity.NOTE, "off": None}
_NATIVE = ("libggml", "custom-op-library", "custom_op_library")

_Values = TypeVar("_Values", Settings, RunSettings)


def updated(values: _Values, changes: Mapping[str, Any]) -> _Values:
    return replace(values, **{name: value for name, value in changes.items() if value is not None})


@dataclass(frozen=True)
class Layer:
    """Settings that one place gives, by field name. None leaves a field as it is."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    run: Mapping[str, Any] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    overrides: tuple[Override, ...] = ()
    dims: Mapping[str, int] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    """The files that these settings were read from."""

    def over(self, base: Settings) -> Settings:
        run = updated(base.run, {**self.run, "dims": {**base.run.dims, **self.dims}})
        added = {"ignore": base.ignore + self.ignore, "overrides": base.overrides + self.overrides}
        return updated(base, {**self.settings, **added, "run": run})


@dataclass(frozen=True)
class Entry:
    """One `[[models]]` table."""

    patterns: tuple[Path, ...]
    source: Path | None
    layer: Layer
    table: Table


@dataclass(frozen=True)
class Project:
    file: Path | None = None
    layer: Layer = field(default_factory=Layer)
    entries: tuple[Entry, ...] = ()
    skip: tuple[Path, ...] = ()


def confine(table: Table, key: str, path: Path, workspace: Path) -> None:
    """Refuse a path that leaves the workspace, in its spelling or through a link."""
    try:
        if within(path, workspace):
            resolve(path, path.parent, workspace)
            return
    except ReadError:
        pass
    table.fail(key, f"leads out of the workspace ({path.as_posix()}), which only a flag may do")


def unknown_rule(rule: str) -> str | None:
    """The end of a sentence about `rule`, if there is no such rule."""
    if rule in all_rules():
        return None
    return f"is not a rule; {suggestion(rule, all_rules(), '`quantvet explain` lists them.')}"


def load_project(given: str | None, workspace: Path) -> Project:
    """Read the file `given`, or else the workspace's own, if it has one."""
    usual = (path for path in (workspace / FILE_NAME, workspace / "pyproject.toml") if os.path.lexists(path))
    file = typed_path(given) if given else next(usual, None)
    if file is None:
        return Project()
    data, name = read_bytes(file, workspace), file.as_posix()
    shared = file.name == "pyproject.toml"
    if shared and not given and b"quantvet" not in data.replace(b"\0", b""):
        return Project()
    top = parse_toml(decode(data, name), name)
    if shared or "tool" in top.values:
        if "quantvet" not in top.table("tool").values:
            if given or not shared:
                raise UsageError(f"{name} has no [tool.quantvet] table.")
            return Project()
        top = top.table("tool").table("quantvet")
    return _Reader(file, workspace).project(top)


def project_from(values: Mapping[str, Any]) -> Project:
    """Settings that a program gives: the keys of quantvet.toml, or those of a quant config."""
    if not set(values).isdisjoint(QUANT_KEYS):
        return Project(layer=Layer({"quant_config": load_quant_config(values)}))
    return _Reader(None, Path()).project(Table(json.loads(json.dumps(dict(values), default=str)), "config"))


@dataclass(frozen=True)
class _Reader:
    file: Path | None
    workspace: Path

    def project(self, top: Table) -> Project:
        layer = self.layer(top, TOP_KEYS)
        entries = tuple(map(self.entry, top.tables("models")))
        top.limit("models", "paths", sum(len(entry.patterns) for entry in entries), MAX_ITEMS)
        layers = (layer, *(entry.layer for entry in entries))
        top.limit("rules", "severities", sum(len(each.overrides) for each in layers), MAX_ITEMS)
        return Project(self.file, layer, entries, self.paths(top, "skip"))

    def paths(self, table: Table, key: str) -> tuple[Path, ...]:
        paths = []
        for text in table.paths(key):
            if os.name != "nt" and PureWindowsPath(text).drive:
                table.fail(key, f"is the Windows path {text}; write it relative to this file")
            path = Path(on_disk(os.path.normpath(self.file.parent / text if self.file else text)))
            if self.file and within(self.file, self.workspace):
                confine(table, key, path, self.workspace)
                path = self.workspace / absolute(path).relative_to(absolute(self.workspace))
            paths.append(path)
        return tuple(paths)

    def path(self, table: Table, key: str) -> Path | None:
        return self.paths(table, key)[0] if table.path(key) else None

    def entry(self, table: Table) -> Entry:
        layer = self.layer(table, MODEL_KEYS)
        if not (patterns := self.paths(table, "quantized")):
            table.fail("models", "needs `quantized`: a model, a folder or a glob")
        return Entry(patterns, self.path(table, "source"), layer, table)

    def layer(self, table: Table, keys: tuple[str, ...]) -> Layer:
        # Both are inputs of the Action, and the key nearest to the first, `ignore`, would silently do something else.
        for key in ("ignore-rules", "ignore_rules"):
            if key in table.values:
                table.fail(key, 'is not a known key; did you mean `rules`, as in rules = { io_type_changed = "off" }?')
        if isinstance(table.values.get("run"), bool):
            table.fail("run", "must be a table, as in run = { enabled = true }")
        run = table.table("run")
        for part in (table, run):
            for key in _NATIVE:
                if key in part.values:
                    part.fail(key, "names native code, which is loaded only from a flag or an Action input")
        table.allow(keys)
        run.allow(RUN_KEYS)
        files, quant_config = [self.file] if self.file else [], None
        if isinstance(table.values.get("quant-config"), dict):
            quant_config = parse_quant_config(table.table("quant-config"))
        elif str(table.values.get("quant-config")).lstrip().startswith("{"):
            table.fail("quant-config", 'must be a file or a table, as in quant-config = { exclude = ["lm_head"] }')
        elif path := self.path(table, "quant-config"):
            if not os.path.lexists(path):
                table.fail("quant-config", f"is {path.as_posix()}, which does not exist")
            files.append(path)
            quant_config = load_quant_config(path, self.workspace)
        dims = run.table("dims")
        return Layer(
            settings={
                "quant_config": quant_config,
                "source_model_dir": self.path(table, "source-model-dir"),
                "quantized_model_dir": self.path(table, "quantized-model-dir"),
                "strict": table.flag("strict"),
                "min_verified_fraction": table.number("min-verified-fraction", 0, 1),
                "min_weight_sqnr": table.number("min-weight-sqnr"),
                "imatrix": self.path(table, "imatrix"),
            },
            run={
                "enabled": run.flag("enabled"),
                "inputs": self.path(run, "inputs"),
                "timeout_seconds": run.number("timeout-seconds", 1, 86_400),
                "memory_mib": run.integer("memory-mib", 1, 2**30),
                **{name: run.number(name.replace("_", "-"), *bounds) for name, bounds in BOUNDS.items()},
            },
            ignore=table.paths("ignore"),
            overrides=tuple(_overrides(table.table("rules"))),
            dims={name: dims.integer(name, 0, 2**31) or 0 for name in dims.values},
            files=tuple(files),
        )


def _overrides(rules: Table) -> Iterator[Override]:
    """A rule's value is a severity, or a table from globs of subjects to severities."""
    for rule, value in rules.values.items():
        if cause := unknown_rule(rule):
            rules.fail(rule, cause)
        if not isinstance(value, dict):
            yield Override(rule, _severity(rules, rule))
            continue
        subjects = rules.table(rule)
        rules.limit_patterns(rule, value)
        for glob in value:
            if isinstance(value[glob], dict):
                subjects.fail(glob, 'starts a name with dots, which needs quotes, as in "lm_head.weight"')
            yield Override(rule, _severity(subjects, glob), (glob, f"{glob}.*"))


def _severity(table: Table, key: str) -> Severity | None:
    word = str(table.values[key]).strip().lower()
    if word not in _SEVERITIES:
        table.fail(key, f"cannot be {word[:60]!r}; {suggestion(word, _SEVERITIES, 'use error, warning, note or off')}")
    return _SEVERITIES[word]
