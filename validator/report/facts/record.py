"""The base classes of all facts, and their conversion to and from plain lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from enum import Enum
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Any, NamedTuple, Self, TypeVar, Union, dataclass_transform, get_args, get_origin, get_type_hints

# No figure of a model comes near this. Below it, arithmetic and formatting are safe on a number from a saved report.
LARGEST_NUMBER = 1e100

R = TypeVar("R")

_LEFT_OUT = object()
_SCALARS = frozenset({NoneType, bool, int, float, str})


def nullable(*, beside: str | None = None) -> Any:
    """Declare a field that is written as null while it is None; with `beside`, only if that other field is set."""
    return field(default=None, metadata={"nullable": True, "beside": beside})


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
def record(cls: type[R]) -> type[R]:
    """Declare a `Record`: a dataclass that the type checker holds frozen, and that inherits all but its `__init__`.

    Python compiles each method of a dataclass as it is imported, and every check imports all records.
    """
    return dataclass(kw_only=True, eq=False, repr=False)(cls)


@record
class Record:
    """A JSON object with a field for each key."""

    as_saved: Mapping[str, Any] | None = None
    """Where a saved report departs from the fields: its unknown, ill-typed and absent keys, to write back."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(getattr(self, key.name) for key in self._keys()))

    def __repr__(self) -> str:
        values = ", ".join(f"{key.name}={getattr(self, key.name)!r}" for key in self._keys())
        return f"{type(self).__name__}({values})"

    def to_plain(self) -> dict[str, Any]:
        """Convert to dicts, lists and scalars. NaN and infinity stay as they are."""
        saved = self.as_saved or {}
        values: dict[str, Any] = {}
        for key in self._keys():
            value = getattr(self, key.name)
            if key.name in saved and value == key.default:
                values[key.name] = saved[key.name]
            elif value is not None:
                values[key.name] = _plain(value)
            elif key.writes_null(self):
                values[key.name] = None
        if not saved:
            return values
        values.update((name, value) for name, value in saved.items() if name not in values)
        return {name: value for name, value in values.items() if value is not _LEFT_OUT}

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any]) -> Self:
        """Build from untrusted JSON. A field whose key is absent or ill-typed keeps its default."""
        readers = cls._readers()
        typed: dict[str, Any] = {}
        departures: dict[str, Any] = {}
        for name, value in saved.items():
            try:
                typed[name] = readers[name](value)
            except (KeyError, _IllTyped):
                departures[name] = value
        built = cls(**typed)
        for key in cls._keys():
            if key.is_written(built) != (key.name in saved):
                departures[key.name] = saved.get(key.name, _LEFT_OUT)
        return cls(**typed, as_saved=departures) if departures else built

    @classmethod
    @cache
    def _keys(cls) -> list[_Key]:
        return [_Key.of(declared) for declared in fields(cls) if declared.name != "as_saved"]

    @classmethod
    @cache
    def _readers(cls) -> dict[str, _Reader]:
        annotations = get_type_hints(cls)
        return {key.name: _reader(annotations[key.name]) for key in cls._keys()}


@record
class Facts(Mapping[str, Any], Record):
    """The facts of one step; by itself, of a step that has none. Users of the library read it as its JSON object."""

    ignored_findings: Mapping[str, int] | None = None
    """How many findings of each rule the settings turned off."""

    @cached_property
    def _json_object(self) -> dict[str, Any]:
        return self.to_plain()

    def __getitem__(self, key: str) -> Any:
        return self._json_object[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._json_object)

    def __len__(self) -> int:
        return len(self._json_object)

    def __bool__(self) -> bool:
        """Tell whether it has a key, without converting a row for each tensor."""
        return len(self) > 0 if self.as_saved else any(key.is_written(self) for key in self._keys())


class _Key(NamedTuple):
    name: str
    default: Any
    nullable: bool
    beside: str | None

    @classmethod
    def of(cls, declared: Field[Any]) -> _Key:
        default = declared.default if declared.default_factory is MISSING else declared.default_factory()
        return cls(declared.name, default, "nullable" in declared.metadata, declared.metadata.get("beside"))

    def is_written(self, owner: Record) -> bool:
        return getattr(owner, self.name) is not None or self.writes_null(owner)

    def writes_null(self, owner: Record) -> bool:
        if self.beside:
            return getattr(owner, self.beside) is not None
        return self.nullable


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Record):
        return value.to_plain()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value  # numpy's scalars and arrays


class _IllTyped(ValueError):
    """A saved value is not of its field's type."""


_Reader = Callable[[Any], Any]


def _reader(annotation: Any) -> _Reader:
    """Make the function that turns a JSON value into a value of this type, or raises `_IllTyped`."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        options = [_reader(option) for option in arguments]
        return lambda value: _first_that_fits(options, value)
    if origin is tuple:
        read_item = _reader(arguments[0])
        return lambda value: tuple(map(read_item, _require(value, list, tuple)))
    if origin in (Mapping, dict):
        read_value = _reader(arguments[1])
        return lambda value: {name: read_value(item) for name, item in _require(value, dict).items()}
    if issubclass(annotation, Record):
        return lambda value: annotation.from_plain(_require(value, dict))
    if issubclass(annotation, Enum):
        return lambda value: _member(annotation, value)
    if annotation is float:
        return lambda value: _bounded(_require(value, float, int))
    if annotation is int:
        return lambda value: _bounded(_require(value, int))
    return lambda value: _require(value, annotation)


def _require(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise _IllTyped
    return value


def _bounded(number: float) -> float:
    if abs(number) < LARGEST_NUMBER:
        return number
    raise _IllTyped


def _member(kind: type[Enum], value: Any) -> Enum:
    try:
        return kind(value)
    except ValueError:
        raise _IllTyped from None


def _first_that_fits(options: list[_Reader], value: Any) -> Any:
    for read in options:
        try:
            return read(value)
        except _IllTyped:
            continue
    raise _IllTyped
