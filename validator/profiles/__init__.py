"""What each target runtime accepts, as data. A target is one TOML file here; see docs/internals/targets.md."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_FOLDER = Path(__file__).parent

TARGETS = tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


class Scope(StrEnum):
    """What a limit is tested on."""

    MODEL = "model"
    INPUT = "input"
    NODE = "node"
    TENSOR = "tensor"
    """A quantized one. These four are the parts of an ONNX model, and the others those of a checkpoint."""
    CHECKPOINT = "checkpoint"
    FILE = "file"
    LAYER = "layer"
    FUSED = "fused"
    """Layers that the runtime joins into one."""


class Effect(StrEnum):
    REFUSED = "refused"
    WRONG = "computes wrongly"
    FALLS_BACK = "falls back"
    """The model runs, but these nodes run on the CPU."""
    DOUBTFUL = "doubtful"
    """Documented as slow, or as depending on the version or the device."""


class Condition(NamedTuple):
    """A test of one property. Every part that is set must hold, and a property that is not known passes no test."""

    property: str
    one_of: tuple[object, ...] | None = None
    none_of: tuple[object, ...] = ()
    above: int | None = None
    not_multiple_of: int | None = None

    def holds_for(self, value: Any) -> bool:
        if value is None or value in self.none_of:
            return False
        if self.one_of is not None and value not in self.one_of:
            return False
        if self.above is not None and value <= self.above:
            return False
        return self.not_multiple_of is None or value % self.not_multiple_of != 0


class Limit(NamedTuple):
    scope: Scope
    when: tuple[Condition, ...]
    """All of these hold for what breaks the limit."""
    effect: Effect
    says: str
    """The limit, to follow the target's title in a sentence."""
    fix: str
    source: str
    versions: str
    """Those for which the limit was read or measured."""
    measured: bool = False


class Profile(NamedTuple):
    name: str
    title: str
    versions: str
    tested: bool
    """It was checked against the real runtime, and not only read in its documents."""
    fixed_shapes: bool
    """Some of its devices need every axis fixed, so fixing one is no fault."""
    limits: tuple[Limit, ...]


@cache
def load_profile(name: str) -> Profile:
    import tomllib

    table = tomllib.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    inherited = [limit for other in table.get("includes", ()) for limit in load_profile(other).limits]
    return Profile(
        name=name,
        title=table["title"],
        versions=table["versions"],
        tested=table["tested"],
        fixed_shapes=table.get("fixed_shapes", False),
        limits=(*map(_limit, table["limits"]), *inherited),
    )


def needs_fixed_shapes(targets: Iterable[str]) -> bool:
    return any(load_profile(name).fixed_shapes for name in targets)


def _limit(table: Mapping[str, Any]) -> Limit:
    typed = {
        "scope": Scope(table["scope"]),
        "effect": Effect(table["effect"]),
        "when": tuple(_condition(name, test) for name, test in table["when"].items()),
    }
    return Limit(**{**table, **typed})


def _condition(name: str, test: Any) -> Condition:
    """A test is a value, a list of values, or a table of the other parts of a Condition."""
    if isinstance(test, dict):
        return Condition(name, **{**test, "none_of": tuple(test.get("none_of", ()))})
    if isinstance(test, list):
        return Condition(name, one_of=tuple(test))
    return Condition(name, one_of=(test,))
