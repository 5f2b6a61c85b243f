"""Settings come in layers: the top of the config, each `[[models]]` table that covers the model, then the flags."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from validator.plan.config.quant import load_quant_config, quant_config_file
from validator.plan.config.table import out_of_range, suggestion
from validator.plan.options import Checking, Kind, Option, Options, declared_in
from validator.profiles import TARGETS
from validator.rules.catalogue import all_rules
from validator.settings import Override, Settings
from validator.system.errors import UsageError
from validator.system.paths import typed_path


@dataclass(frozen=True)
class Layer:
    """The settings that one place gives."""

    values: Mapping[str, Any] = field(default_factory=dict)
    """By `Option.setting`."""
    files: tuple[Path, ...] = ()
    """The files that they were read from."""

    def over(self, base: Settings) -> Settings:
        """Apply this layer. Ignored files, severities and axis sizes add up; any other value replaces the base's."""
        if not self.values:
            return base
        own = {name: value for name, value in self.values.items() if not name.startswith("run.")}
        run = {name.removeprefix("run."): value for name, value in self.values.items() if name not in own}
        own["ignore"] = base.ignore + own.get("ignore", ())
        own["overrides"] = base.overrides + own.get("overrides", ())
        run["dims"] = {**base.run.dims, **run.get("dims", {})}
        return replace(base, **own, run=replace(base.run, **run))


def layer_of_flags(options: Options, workspace: Path) -> Layer:
    """Check the values that were given as flags or Action inputs, and turn them into settings."""
    values = {}
    for declared in declared_in(Checking):
        given = getattr(options, declared.name)
        if declared.option.setting and given not in (declared.default, ""):
            values[declared.option.setting] = _setting(declared.option, given, workspace)
    files = [typed_path(context) for context in options.contexts]
    if options.quant_config and (file := quant_config_file(options.quant_config)):
        files.append(file)
    return Layer(values, tuple(files))


def _setting(option: Option, given: Any, workspace: Path) -> Any:
    flag = str(option.flag)
    match option.kind:
        case Kind.NUMBER | Kind.WHOLE_NUMBER:
            if expected := out_of_range(given, option.low, option.high):
                raise UsageError(f"{flag} must be {expected}, not {given:g}.")
        case Kind.PATH:
            if not os.path.exists(typed_path(given)):
                raise UsageError(f"{flag} is {given}, which does not exist.")
            return typed_path(given)
        case Kind.PART:
            return parse_part(given, flag)
        case Kind.QUANT_CONFIG:
            return load_quant_config(given, workspace)
        case Kind.RULE_IDS:
            return tuple(_rule_turned_off(rule, flag) for rule in words_of(given))
        case Kind.TARGETS:
            return tuple(_target(name, flag) for name in words_of(given, lowercase=True))
    return given


def words_of(texts: tuple[str, ...], *, lowercase: bool = False) -> tuple[str, ...]:
    """Split at commas and white space, and keep each word once."""
    joined = " ".join(texts)
    if lowercase:
        joined = joined.lower()
    return tuple(dict.fromkeys(joined.replace(",", " ").split()))


def parse_part(text: str, flag: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,4})\s*/\s*([0-9]{1,4})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"{flag} takes I/N with I from 1 to N, as in 2/4, not {text!r}.")
    return int(found[1]), int(found[2])


def _rule_turned_off(rule: str, flag: str) -> Override:
    if cause := unknown_rule(rule):
        raise UsageError(f"`{rule}` in {flag} {cause}")
    return Override(rule, None)


def _target(name: str, flag: str) -> str:
    if cause := unknown_target(name):
        raise UsageError(f"`{name}` in {flag} {cause}")
    return name


def unknown_rule(rule: str) -> str | None:
    """Give the end of a sentence about `rule`, if there is no such rule."""
    if rule in all_rules():
        return None
    return f"is not a rule; {suggestion(rule, all_rules(), '`quantvet explain` lists them.')}"


def unknown_target(name: str) -> str | None:
    """Give the end of a sentence about `name`, if there is no such target."""
    if name in TARGETS:
        return None
    return f"is not a target; {suggestion(name.lower(), TARGETS, '`quantvet targets` lists them.')}"
