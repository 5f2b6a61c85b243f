"""What llama.cpp makes of a GGUF file's keys: the value that it takes for each, and the tensors that it asks for.

Keys are named without the architecture in front, as in `attention.head_count`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from validator.loaders.facts import fact
from validator.loaders.formulas import Undetermined, evaluate

# The data file of each version, the newest first.
VERSIONS = ("llama_cpp", "llama_cpp_older")
# llama.cpp's own limit. It bounds the work that a file can ask of us.
MAX_LAYERS = 512

Formula = str | float
"""The text of a formula, or a constant."""
Keys = Mapping[str, Any]
"""Each value is a number, a boolean, a text, or a list of these."""
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Key:
    type: str | None = None
    """The GGUF type that a single value must have."""
    forms: Sequence[str] = ("one",)
    """Whether it is read as `one` value, as a `list`, or as both."""
    length: Formula | None = None
    read: Formula = True
    required: Formula = False
    default: Formula = "unknown"
    sets: Sequence[Formula] = ()
    """The settings that it ends up in, where those are not just its value."""
    is_global: bool = False
    """Its name has no architecture in front."""


@dataclass(frozen=True)
class TensorRule:
    name: str
    """`N` stands for the layer."""
    when: Formula = True
    required: Formula = False
    skipped: Formula = False
    shape: Sequence[Formula] = ()
    """In GGUF's order: the length of a row comes first."""
    any_shape: bool = False
    """Only the number of values must be right."""


@dataclass(frozen=True)
class Loader:
    """One version of llama.cpp, for one architecture."""

    version: str
    keys: Mapping[str, Key]
    derived: Mapping[str, str]
    """Formulas for settings that other formulas name."""
    tensors: Sequence[TensorRule]
    refusals: Sequence[str]
    """Conditions under which it stops."""
    names_every_tensor: bool


@lru_cache(maxsize=8)
def loaders(architecture: str) -> Sequence[Loader]:
    """List the versions that know an architecture, the newest first."""
    found = []
    for name in VERSIONS:
        if facts := fact(name, "architectures", architecture):
            keys = {key: Key(**entry) for key, entry in {**fact(name, "keys"), **facts["keys"]}.items()}
            tensors = [TensorRule(**entry) for entry in facts["tensors"]]
            found.append(Loader(**{**facts, "version": fact(name, "version"), "keys": keys, "tensors": tensors}))
    return found


def is_known_key(name: str) -> bool:
    """Tell whether llama.cpp or its converter has a key of this name, for any architecture."""
    return name in fact(VERSIONS[0], "key_names")


def common_loader() -> Loader:
    """Give what the newest version does for every architecture, and so for one that it has yet to learn."""
    keys = {key: Key(**entry) for key, entry in fact(VERSIONS[0], "keys").items()}
    keys = {name: replace(key, sets=()) for name, key in keys.items()}
    return Loader(fact(VERSIONS[0], "version"), keys, {}, (), (), names_every_tensor=False)


class Loading:
    """One file as one version of llama.cpp reads it. It is the scope of that version's formulas."""

    def __init__(self, loader: Loader, keys: Keys, tensors: Shapes, tokens: int | None) -> None:
        self.loader = loader
        self.keys = keys
        self.tensors = tensors
        self.tokens = tokens
        self.layer = 0
        self.consulted: dict[str, None] = {}
        """The keys whose values formulas have asked for, in order."""
        self._known: dict[tuple[Formula, int], Any] = {}
        self.functions: Mapping[str, Callable[..., Any]] = {
            "given": lambda key: key in keys,
            "listed": lambda key: isinstance(keys.get(key), list),
            "count": lambda key: len(keys.get(key, ())),
            "most": lambda key: max(self.item(key, layer) for layer in self.layers),
            "has": lambda name: self.tensor_name(name) in tensors,
            "item": self.item,
            "max": max,
            "min": min,
            "int": int,
            "float": float,
            "str": str,
            "sqrt": math.sqrt,
            "pow": math.pow,
        }

    def with_keys(self, keys: Keys) -> Loading:
        return Loading(self.loader, keys, self.tensors, self.tokens)

    @cached_property
    def layers(self) -> range:
        counts = (self.keys.get(key) for key in ("block_count", "decoder_block_count"))
        return range(min(max([1, *(count for count in counts if isinstance(count, int))]), MAX_LAYERS))

    def tensor_name(self, pattern: str) -> str:
        return pattern.replace(".N.", f".{self.layer}.")

    def value(self, name: str) -> Any:
        if name == "unknown" or (name == "tokens" and self.tokens is None):
            raise Undetermined
        if name == "layer":
            return self.layer
        if name == "tokens":
            self.consulted[name] = None
            return self.tokens
        if isinstance(self.keys.get(name), list):
            key = self.loader.keys.get(name, Key(forms=()))
            return self.at(key.default) if "one" in key.forms else self.keys[name]  # one value is asked for
        return self.item(name, self.layer)

    def item(self, name: str, layer: int) -> Any:
        """Give what llama.cpp takes for a key in one layer: the file's value, or else its default."""
        if name in self.loader.derived:
            return self.at(self.loader.derived[name], layer)
        self.consulted[name] = None
        stored = self.keys.get(name)
        if isinstance(stored, list):
            stored = stored[layer] if 0 <= layer < len(stored) else None
        return self.at(self.loader.keys.get(name, Key()).default, layer) if stored is None else stored

    def at(self, formula: Formula, layer: int = 0) -> Any:
        """Work out a formula for one layer, or raise Undetermined."""
        if not isinstance(formula, str):
            return formula
        place = (formula, layer if "layer" in formula or ".N." in formula else 0)
        if place not in self._known:
            outer, self.layer = self.layer, layer
            try:
                self._known[place] = evaluate(formula, self)
            finally:
                self.layer = outer
        return self._known[place]

    def holds(self, condition: Formula, layer: int = 0) -> bool | None:
        try:
            return bool(self.at(condition, layer))
        except Undetermined:
            return None

    def keys_behind(self, formula: Formula, layer: int = 0) -> list[str]:
        """List the keys that a formula's value follows from."""
        fresh = self.with_keys(self.keys)
        fresh.holds(formula, layer)
        return list(fresh.consulted)

    def reads(self, name: str) -> bool:
        key = self.loader.keys.get(name)
        return key is not None and self.holds(key.read) is not False

    def setting(self, name: str) -> list[Any]:
        """Give all that a key decides, for each layer. Two files that agree in it run alike, or raise Undetermined."""
        stored = self.keys.get(name)
        places = range(min(max(len(self.layers), len(stored) if isinstance(stored, list) else 0), MAX_LAYERS))
        if formulas := self.loader.keys.get(name, Key()).sets:
            return [self.at(formula, layer) for formula in formulas for layer in places]
        return [self.item(name, layer) for layer in places]

    def asked_tensors(self) -> Iterator[tuple[str, TensorRule, int, bool]]:
        """Yield the name, rule and layer of each tensor that may be asked for, and whether it certainly is."""
        for rule in self.loader.tensors:
            by_layer = ".N." in rule.name or "layer" in str(rule.when)
            for layer in self.layers if by_layer else (0,):
                if (is_asked := self.holds(rule.when, layer)) is not False:
                    yield rule.name.replace(".N.", f".{layer}."), rule, layer, bool(is_asked)
