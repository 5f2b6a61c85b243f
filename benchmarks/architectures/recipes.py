"""How to make the tiny checkpoint of each architecture. recipes.toml has what the general rules get wrong."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_FILE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
SIZES: dict[str, Any] = _FILE["sizes"]
TOWER_SIZES: dict[str, Any] = _FILE["tower_sizes"]


@dataclass(frozen=True)
class Recipe:
    name: str
    """A value of config.json's `architectures`. What follows a `-` names a variant."""
    made_as: str = ""
    """The class of transformers that builds it, if that has another name."""
    vocabulary: str = "byte-level"
    settings: dict[str, Any] = field(default_factory=dict)
    """For the config of the text model."""
    wrapper: dict[str, Any] = field(default_factory=dict)
    """For the config round it, and those of its towers."""
    published: dict[str, Any] = field(default_factory=dict)
    """Keys that published configs have and transformers does not write. The text "absent" removes one."""
    raw_config: bool = False
    """The converter reads config.json itself, as it does where transformers lacks the model or is of version 4."""
    renames: list[list[str]] = field(default_factory=list)
    """Regular expressions and replacements, from the names that transformers saves to the published ones."""
    transposes: str = ""
    """A regular expression for the stacks of experts that are published as [experts, inputs, outputs]."""
    repeats: tuple[str, int, int] | None = None
    """Tensors that published models also have, unused, in a range of later layers."""
    mtp: str = ""
    """`appended` or `named`: how the checkpoint holds a layer for multi-token prediction."""
    flags: list[str] = field(default_factory=list)
    embeds: bool = False
    """The model gives embeddings and no logits."""
    spread: float = 0.12
    """The standard deviation of the matrices. A deep model with large ones is chaotic."""
    defect: str = ""
    """What is wrong with the converter's own file, which must therefore fail."""
    skip: str = ""
    """Why no pair is made."""

    @property
    def architecture(self) -> str:
        return self.name.partition("-")[0]


def recipes(architectures: Iterable[str]) -> dict[str, Recipe]:
    """Give a recipe for each architecture, and those of the variants."""
    names = sorted({*architectures, *_FILE["recipe"]})
    return {name: Recipe(name, **_fields(name)) for name in names}


def _fields(name: str) -> dict[str, Any]:
    """A recipe adds to the one that it is `like`, and a variant to its architecture's."""
    own = dict(_FILE["recipe"].get(name, {}))
    base = own.pop("like", name.rpartition("-")[0])
    inherited = _fields(base) if base else {}
    merged = {key: inherited[key] | value for key, value in own.items() if isinstance(inherited.get(key), dict)}
    return inherited | own | merged
