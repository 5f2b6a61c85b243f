"""What transformers makes of a config.json: the file's keys over the defaults of its `model_type`'s class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from validator.loaders.facts import fact
from validator.loaders.formulas import Undetermined, evaluate

JsonObject = Mapping[str, Any]

ROPE = "rope_parameters"
TEXT = "text_config"
# No model is this deep. It bounds the lists by layer that a config can make us build.
MAX_LAYERS = 4096
# A thinker holds a text model, which is as far as real configs nest.
MAX_NESTING = 4
# What stays of a class's rotary defaults when the file names a scaling of its own.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")


@dataclass(frozen=True)
class ConfigClass:
    defaults: JsonObject = field(default_factory=dict)
    derived: Mapping[str, str] = field(default_factory=dict)
    """Formulas for the defaults that follow other keys."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names for keys, each with the class's own name."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """The configs nested in it, each with its usual model type, or `WHOLE.KEY` for one that has none."""
    part_defaults: Mapping[str, JsonObject] = field(default_factory=dict)
    """What it fills in for them."""
    computed: Sequence[str] = ()
    """Keys that it works out itself, and saves."""
    rope_keys: Mapping[str, list[list[str]]] = field(default_factory=dict)
    """Older keys, each with the paths in `rope_parameters` to which it is moved."""
    legacy: Sequence[str] = ()
    """Older keys, from which the class works out keys of its own."""
    optional: JsonObject = field(default_factory=dict)
    """Keys that the class lacks and its model looks for, each with what it takes otherwise."""
    rope_optional: JsonObject = field(default_factory=dict)
    """The same for `rope_parameters`."""
    filled: Sequence[str] = ()
    """Keys for which null stands for the default."""
    imposed: Sequence[Sequence[str]] = ()
    """Each nested config and key that it overwrites with a setting of its own."""
    ties: str | None = None
    """When it ties its head though the file says not to: `always`, or `with_text` if its text model does."""
    saved_as: str | None = None
    """The model type that it writes, if this one is an older name."""


def versions() -> tuple[str, str]:
    """Name the version that the facts are of, and the older one that they were compared with."""
    return fact("transformers", "version"), fact("transformers", "older_version")


def common_defaults() -> JsonObject:
    """Give the defaults of the keys that every config has, whatever its class. Version 4 wrote more of them out."""
    older = {key: value for key, value in fact("transformers", "older_base").items() if key != "tie_word_embeddings"}
    return {**older, **fact("transformers", "base"), **fact("transformers", "shared")}


def older_defaults(model_type: str) -> JsonObject:
    """Give the defaults in which the older version differs."""
    return fact("transformers", "older_defaults", model_type) or {}


def generation_defaults() -> JsonObject:
    defaults: JsonObject = fact("transformers", "generation")
    return defaults


def processor_defaults(class_name: str) -> JsonObject | None:
    """Give the defaults of an image processor or feature extractor, under any of the names that it has had."""
    name = class_name.removesuffix("Fast").removesuffix("Pil")
    spellings = (name.replace("FeatureExtractor", "ImageProcessor"), name)
    return next(filter(None, (fact("transformers", "processors", spelling) for spelling in spellings)), None)


def current_layer_type(name: object) -> object:
    return fact("transformers", "layer_types").get(name, name) if isinstance(name, str) else name


def config_class(model_type: object) -> ConfigClass | None:
    entry = fact("transformers", "configs", model_type) if isinstance(model_type, str) else None
    if entry is None:
        return None
    known = ConfigClass(**entry)
    return replace(known, defaults={known.aliases.get(key, key): value for key, value in known.defaults.items()})


def current_model_type(model_type: object) -> object:
    known = config_class(model_type)
    return known.saved_as if known and known.saved_as else model_type


def effective_config(values: JsonObject) -> dict[str, Any]:
    """Fill in what transformers takes for each absent key, in nested configs too.

    Every key of the file stays, but for a window that is switched off, and the rotary settings are also given as
    `rope_parameters`. A default that cannot be worked out stays absent. A config whose `model_type` transformers lacks
    comes back as it is.
    """
    return _effective(values, values.get("model_type"), MAX_NESTING)


def part_type(part: JsonObject, whole_type: object, usual_type: str) -> object:
    """Give the model type of a nested config. Version 4 saved some with that of the whole, or with one now gone."""
    stated = part.get("model_type")
    is_outdated = stated == whole_type or (config_class(stated) is None and "auto_map" not in part)
    return usual_type if is_outdated and usual_type else stated


def _effective(values: JsonObject, model_type: object, depth: int) -> dict[str, Any]:
    known = config_class(model_type)
    if known is None or not depth:
        return dict(values)
    renamed = {own: values[alias] for alias, own in known.aliases.items() if values.get(alias) is not None}
    config = {**known.defaults, **values, **renamed}
    config |= {key: known.defaults[key] for key in known.filled if config.get(key, ...) is None}
    for key, formula in known.derived.items():
        if config.get(key) is None:
            with suppress(Undetermined):
                config[key] = evaluate(formula, _Settings({**known.optional, **config}))
    if "use_sliding_window" in known.defaults and not config["use_sliding_window"]:
        config["sliding_window"] = None
    if isinstance(known.defaults.get(ROPE), dict):
        config[ROPE] = _rope_parameters(values, known)
    for name, usual_type in known.parts.items():
        part = values.get(name)
        if isinstance(part, Mapping):
            given = {**known.part_defaults.get(name, {}), **part}
            filled = _effective(given, part_type(part, model_type, usual_type), depth - 1)
            # What the file says at the top of its text model outweighs a default below.
            overruled = set(values).difference(part, [ROPE]) if name == TEXT else ()
            config[name] = {key: value for key, value in filled.items() if key not in overruled}
        elif name == TEXT:  # earlier versions kept the text model's keys at the top
            config = {**_effective(values, usual_type, depth - 1), **known.defaults, **values}
    return config


def _rope_parameters(values: JsonObject, known: ConfigClass) -> dict[str, Any]:
    stated = values.get(ROPE) if isinstance(values.get(ROPE), Mapping) else None
    keeps_scaling = not stated and not values.get("rope_scaling")
    rope = _rope_defaults(known.defaults[ROPE], keeps_scaling=keeps_scaling)
    for key, paths in {**{key: [[key]] for key in _ROPE_BASICS}, **known.rope_keys}.items():
        for *kinds, name in paths if values.get(key) is not None else ():
            (rope.setdefault(kinds[0], {}) if kinds else rope)[name] = values[key]
    if stated and _is_by_layer_type(stated) != _is_by_layer_type(rope):
        return dict(stated)
    for key, value in (stated or {}).items():
        are_objects = isinstance(value, Mapping) and isinstance(rope.get(key), dict)
        rope[key] = {**rope[key], **value} if are_objects else value
    return rope


def _is_by_layer_type(rope: JsonObject) -> bool:
    return any(isinstance(value, Mapping) for value in rope.values())


def _rope_defaults(defaults: JsonObject, *, keeps_scaling: bool) -> dict[str, Any]:
    return {
        key: _rope_defaults(value, keeps_scaling=keeps_scaling) if isinstance(value, dict) else value
        for key, value in defaults.items()
        if keeps_scaling or key in _ROPE_BASICS or isinstance(value, dict)
    }


def _layers(count: int) -> range:
    if count > MAX_LAYERS:
        raise Undetermined
    return range(count)


def _cycle(count: int, *items: object) -> list[object]:
    return [items[layer % len(items)] for layer in _layers(count)]


def _every(count: int, step: int, last: object, other: object) -> list[object]:
    return [other if (layer + 1) % step else last for layer in _layers(count)]


@dataclass(frozen=True)
class _Settings:
    values: JsonObject
    functions: ClassVar[Mapping[str, Callable[..., Any]]] = {"cycle": _cycle, "every": _every}

    def value(self, name: str) -> Any:
        if name not in self.values or name == "unknown":
            raise Undetermined
        return self.values[name]
