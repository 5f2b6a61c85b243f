"""quantvet.toml, or `[tool.quantvet]` in pyproject.toml."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from validator.plan.address import address_of_page, is_address, parse_address
from validator.plan.config.layers import Layer, unknown_rule, unknown_target, words_of
from validator.plan.config.quant import KEYS as QUANT_KEYS
from validator.plan.config.quant import load_quant_config, parse_quant_config
from validator.plan.config.table import Table, suggestion
from validator.plan.config.text import decode, parse_toml, read_bytes
from validator.plan.options import Checking, Kind, Option, declared_in
from validator.report import Severity
from validator.settings import Override, QuantConfig
from validator.system.errors import ReadError, UsageError
from validator.system.files import resolve
from validator.system.paths import absolute, on_disk, typed_path, within

FILE_NAME = "quantvet.toml"
SHARED_FILE_NAME = "pyproject.toml"
# Each path is a search of the workspace, and each severity a pattern to try on every finding.
MAX_ITEMS = 2000

_OPTIONS = {declared.option.key: declared.option for declared in declared_in(Checking) if declared.option.key}
RUN_KEYS = tuple(key.removeprefix("run.") for key in _OPTIONS if key.startswith("run."))
_SETTING_KEYS = tuple(key for key in _OPTIONS if not key.startswith("run."))
TOP_KEYS = ("models", "skip", *(key for key in _SETTING_KEYS if not _OPTIONS[key].per_model), "run")
MODEL_KEYS = ("quantized", "source", *_SETTING_KEYS, "run")
_NATIVE_CODE = {declared.name for declared in declared_in(Checking) if declared.option.native_code}
_SEVERITIES = {"error": Severity.ERROR, "warning": Severity.WARNING, "note": Severity.NOTE, "off": None}


class Entry(NamedTuple):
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


def load_project(given: str | None, workspace: Path) -> Project:
    """Read the file `given`, or else the workspace's own, if it has one."""
    if given:
        file = typed_path(given)
        top = _settings_in(file, decode(read_bytes(file, workspace), file.as_posix()))
        if top is None:
            raise UsageError(f"{file.as_posix()} has no [tool.quantvet] table.")
        return _Reader(file, workspace).project(top)
    if os.path.lexists(workspace / FILE_NAME):
        return load_project(str(workspace / FILE_NAME), workspace)
    return _from_pyproject(workspace / SHARED_FILE_NAME, workspace)


def _from_pyproject(file: Path, workspace: Path) -> Project:
    """Read pyproject.toml only if it mentions quantvet: its other faults are no business of ours."""
    if not os.path.lexists(file):
        return Project()
    data = read_bytes(file, workspace)
    if b"quantvet" not in data.replace(b"\0", b""):  # the zero bytes are those of UTF-16
        return Project()
    top = _settings_in(file, decode(data, file.as_posix()))
    if top is None:
        return Project()
    return _Reader(file, workspace).project(top)


def _settings_in(file: Path, text: str) -> Table | None:
    top = parse_toml(text, file.as_posix())
    if file.name != SHARED_FILE_NAME and "tool" not in top.values:
        return top
    tools = top.table("tool")
    if "quantvet" not in tools.values:
        return None
    return tools.table("quantvet")


def project_from(values: Mapping[str, Any]) -> Project:
    """Read the settings that a program gives: the keys of quantvet.toml, or those of a quant config."""
    if not set(values).isdisjoint(QUANT_KEYS):
        return Project(layer=Layer({"quant_config": load_quant_config(values)}))
    plain_values = json.loads(json.dumps(dict(values), default=str))
    return _Reader(None, Path()).project(Table(plain_values, "config"))


def confine(table: Table, key: str, path: Path, workspace: Path) -> None:
    """Refuse a path that leaves the workspace, in its spelling or through a link."""
    try:
        if within(path, workspace):
            resolve(path, path.parent, workspace)
            return
    except ReadError:
        pass
    table.fail(key, f"leads out of the workspace ({path.as_posix()}), which only a flag may do")


@dataclass(frozen=True)
class _Reader:
    file: Path | None
    workspace: Path

    def project(self, top: Table) -> Project:
        layer = self.layer(top, TOP_KEYS)
        entries = tuple(self.entry(table) for table in top.tables("models"))
        top.limit("models", "paths", sum(len(entry.patterns) for entry in entries), MAX_ITEMS)
        layers = (layer, *(entry.layer for entry in entries))
        top.limit("rules", "severities", sum(len(each.values.get("overrides", ())) for each in layers), MAX_ITEMS)
        return Project(self.file, layer, entries, self.paths(top, "skip"))

    def entry(self, table: Table) -> Entry:
        layer = self.layer(table, MODEL_KEYS)
        patterns = tuple(self.model(table, "quantized", text) for text in table.paths("quantized"))
        if not patterns:
            table.fail("models", "needs `quantized`: a model, a folder or a glob")
        source = table.path("source")
        return Entry(patterns, self.model(table, "source", source) if source else None, layer, table)

    def model(self, table: Table, key: str, text: str) -> Path:
        if address := address_of_page(text):
            table.fail(key, f"is a web page; name the repository as {address}")
        if not is_address(text):
            return self.locate(table, key, text)
        try:
            return parse_address(text)
        except UsageError as error:
            raise UsageError(f"{table.where(key)}: {error}") from None

    def layer(self, table: Table, keys: tuple[str, ...]) -> Layer:
        _explain_common_slips(table)
        run = table.table("run")
        table.allow(keys)
        run.allow(RUN_KEYS)
        values = {}
        for holder, prefix in ((table, ""), (run, "run.")):
            for key in holder.values:
                option = _OPTIONS.get(prefix + key)
                if option and (value := self.value(holder, key, option)) is not None:
                    values[str(option.setting)] = value
        files = (self.file, self.quant_config_file(table))
        return Layer(values, tuple(file for file in files if file))

    def value(self, table: Table, key: str, option: Option) -> Any:
        match option.kind:
            case Kind.SWITCH:
                return table.flag(key)
            case Kind.NUMBER:
                return table.number(key, option.low, option.high)
            case Kind.WHOLE_NUMBER:
                return table.integer(key, option.low, option.high)
            case Kind.PATH:
                return self.path(table, key)
            case Kind.GLOBS:
                return table.paths(key)
            case Kind.TARGETS:
                return _targets(table, key)
            case Kind.QUANT_CONFIG:
                return self.quant_config(table)
            case Kind.SEVERITIES:
                return tuple(_overrides(table.table(key)))
            case Kind.AXIS_SIZES:
                return _axis_sizes(table.table(key))
        raise AssertionError(f"a config file has no spelling for {option.kind}")

    def quant_config(self, table: Table) -> QuantConfig | None:
        if isinstance(table.values["quant-config"], dict):
            return parse_quant_config(table.table("quant-config"))
        file = self.quant_config_file(table)
        if file is None:
            return None
        if not os.path.lexists(file):
            table.fail("quant-config", f"is {file.as_posix()}, which does not exist")
        return load_quant_config(file, self.workspace)

    def quant_config_file(self, table: Table) -> Path | None:
        if isinstance(table.values.get("quant-config"), dict):
            return None
        return self.path(table, "quant-config")

    def path(self, table: Table, key: str) -> Path | None:
        text = table.path(key)
        if text is None:
            return None
        return self.locate(table, key, text)

    def paths(self, table: Table, key: str) -> tuple[Path, ...]:
        return tuple(self.locate(table, key, text) for text in table.paths(key))

    def locate(self, table: Table, key: str, text: str) -> Path:
        """Turn a path that is relative to the config into one that is relative to the working directory."""
        if is_address(text):
            table.fail(key, "must be a local path; only `quantized` and `source` may be on the Hub")
        if os.name != "nt" and PureWindowsPath(text).drive:
            table.fail(key, f"is the Windows path {text}; write it relative to this file")
        if self.file is None:
            return Path(on_disk(os.path.normpath(text)))
        path = Path(on_disk(os.path.normpath(self.file.parent / text)))
        if not within(self.file, self.workspace):
            return path
        confine(table, key, path, self.workspace)
        return self.workspace / absolute(path).relative_to(absolute(self.workspace))


def _explain_common_slips(table: Table) -> None:
    """Refuse what people copy from the Action's inputs, where the nearest known key would be bad advice."""
    for key in ("ignore-rules", "ignore_rules"):
        if key in table.values:
            table.fail(key, 'is not a known key; did you mean `rules`, as in rules = { io_type_changed = "off" }?')
    if isinstance(table.values.get("run"), bool):
        table.fail("run", "must be a table, as in run = { enabled = true }")
    for key in table.values:
        if key in RUN_KEYS:
            table.fail(key, f"belongs in the table `run`, as in run = {{ {key} = ... }}")
    quant_config = table.values.get("quant-config")
    if isinstance(quant_config, str) and quant_config.lstrip().startswith("{"):
        table.fail("quant-config", 'must be a file or a table, as in quant-config = { exclude = ["lm_head"] }')
    for holder in (table, table.table("run")):
        for key in holder.values:
            if key.replace("-", "_") in _NATIVE_CODE:
                holder.fail(key, "names native code, which is loaded only from a flag or an Action input")


def _targets(table: Table, key: str) -> tuple[str, ...]:
    names = words_of(table.strings(key), lowercase=True)
    for name in names:
        if cause := unknown_target(name):
            table.fail(key, f"holds `{name[:60]}`, which {cause}")
    return names


def _axis_sizes(table: Table) -> dict[str, int]:
    sizes = {axis: table.integer(axis, 0, 2**31) for axis in table.values}
    return {axis: size for axis, size in sizes.items() if size is not None}


def _overrides(rules: Table) -> Iterator[Override]:
    """Read the table `rules`. A rule's value is a severity, or a table from globs of subjects to severities."""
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
