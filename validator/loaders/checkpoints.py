"""Under which names transformers looks for the tensors of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from validator.loaders.facts import facts

_NUMBER_PART = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_PARAMETER = re.compile(r"\.(?:weight|bias)$")


def version() -> str:
    return str(facts("checkpoints")["version"])


def preset(name: str) -> Mapping[str, Any] | None:
    """Give the settings that compressed-tensors knows by a name such as `W4A16`."""
    found: Mapping[str, Any] | None = facts("checkpoints")["presets"].get(name.upper())
    return found


class _Rule(NamedTuple):
    converts: bool
    """It joins or splits tensors. Only the first such rule that fits a name applies, after all that only rename."""
    scopes: tuple[str, ...]
    """It applies to what follows the first of these that a name starts with."""
    expression: re.Pattern[str]
    """One named group for each spelling. A group inside that one is what `\\1` stands for."""
    replacement: str

    def apply(self, name: str) -> str | None:
        scope = next(filter(name.startswith, self.scopes), None)
        found = self.expression.search(name[len(scope) :]) if scope is not None else None
        if scope is None or found is None:
            return None
        replacement = self.replacement
        if r"\1" in replacement:
            spelling = next(key for key, text in found.groupdict().items() if text is not None)
            replacement = replacement.replace(r"\1", found[self.expression.groupindex[spelling] + 1] or "")
        return scope + found.string.replace(found[0], replacement, 1)


@dataclass(frozen=True)
class ModelClass:
    """What one of transformers' models holds with its default config. Other settings may add modules to that."""

    name: str
    prefix: str
    """Of the body under the head. The loader adds it to a name, or takes it off, to find a place."""
    parts: Mapping[str, str | None]
    """The `model_type` of each nested config."""
    linear: frozenset[str]
    modules: frozenset[str]
    """These, and `linear` among them, are without the prefix, and have a star for each number."""
    rules: tuple[_Rule, ...]

    def pattern(self, name: str) -> str:
        """Spell a tensor's name in memory as `modules` does."""
        return _NUMBER_PART.sub("*", _PARAMETER.sub("", self._in_body(name)))

    def _in_body(self, name: str) -> str:
        """One prefix is the body's own, and the loader takes off another."""
        return name.removeprefix(f"{self.prefix}.").removeprefix(f"{self.prefix}.")

    def name_in_memory(self, stored: str) -> str:
        """Rename a tensor as the loader does."""
        name = stored
        for rule in self.rules:
            if not rule.converts:
                name = rule.apply(name) or name
        name = next(filter(None, (rule.apply(name) for rule in self.rules if rule.converts)), name)
        is_spoiled = name != stored and self.pattern(name) not in self.modules and self.pattern(stored) in self.modules
        return stored if is_spoiled else name

    def place_of(self, stored: str) -> str | None:
        """Name the parameter that a tensor is loaded into, less the prefix. None if it is not known to have one."""
        name = self.name_in_memory(stored)
        return self._in_body(name) if self.pattern(name) in self.modules else None

    def is_linear(self, stored: str) -> bool:
        return self.pattern(self.name_in_memory(stored)) in self.linear

    def describes(self, config: Mapping[str, Any]) -> bool:
        """Tell whether a config names this very class, and is made of the same parts."""
        nested = {key: config[key].get("model_type") for key in self.parts if isinstance(config.get(key), dict)}
        has_same_parts = all(model_type in (None, self.parts[key]) for key, model_type in nested.items())
        return has_same_parts and config.get("architectures") == [self.name]


def model_class(config: Mapping[str, Any]) -> ModelClass | None:
    """Find the class that a config names, or another with its body. None if the model brings its own code."""
    if not config or "auto_map" in config:
        return None
    known = facts("checkpoints")
    named = config.get("architectures")
    name = str(named[0]) if isinstance(named, list) and named else ""
    if name not in known["classes"]:
        name = known["by_model_type"].get(str(config.get("model_type")))
    return _model_class(name) if name else None


@cache
def _model_class(name: str) -> ModelClass:
    known = facts("checkpoints")
    entry = known["classes"][name]
    rows = (known["rules"][str(number)] for number in entry["rules"])
    rules = tuple(_Rule(converts, tuple(scopes), re.compile(text), new) for converts, scopes, text, new in rows)
    linear = frozenset(entry["linear"].split())
    return ModelClass(name, entry["prefix"], entry["parts"], linear, linear.union(entry["other"].split()), rules)
