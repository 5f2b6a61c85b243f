"""How images and sound are prepared for a model: the processors' settings over the defaults of their classes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from validator.loaders.transformers import processor_defaults
from validator.report import Severity
from validator.rules import auxiliary as rules
from validator.rules.settings import SETTING_NOT_ACCOUNTED_FOR
from validator.steps.side_files.differences import Change, Difference, setting_differences
from validator.steps.side_files.folder import PROCESSOR_CONFIGS, JsonObject, SideFiles
from validator.system.documents import as_object

PREPROCESSOR, PROCESSOR, VIDEO = PROCESSOR_CONFIGS
# Version 5 nests each part in processor_config.json, which outweighs the part's own file.
_NESTED = {PREPROCESSOR: ("image_processor", "feature_extractor", "audio_processor"), VIDEO: ("video_processor",)}
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type", "video_processor_type")
# These say how arrays are handed over, or follow from other settings.
_WITHOUT_EFFECT = frozenset(
    {"data_format", "input_data_format", "device", "return_tensors", "disable_grouping", "default_to_square"}
    | {"_valid_processor_keys", "mel_filters", "n_samples", "nb_max_frames", "auto_map", "return_metadata"}
)
# Settings that count only while a switch is on.
_SWITCHED = {
    "do_resize": ("size", "resample"),
    "do_center_crop": ("crop_size",),
    "do_rescale": ("rescale_factor",),
    "do_normalize": ("image_mean", "image_std"),
}
# Every image processor takes bytes to the range from 0 to 1, though only later versions write that out.
_USUAL = {"do_rescale": True, "rescale_factor": 1 / 255}


@dataclass(frozen=True)
class _Part:
    file: str
    values: JsonObject

    @property
    def defaults(self) -> JsonObject | None:
        names = (str(self.values[key]) for key in _CLASS_KEYS if key in self.values)
        return next(filter(None, map(processor_defaults, names)), None)


def processor_changes(source: SideFiles, copy: SideFiles) -> Iterator[Change]:
    """Compare each part that both folders have. One that is gone is a missing file."""
    for name in PROCESSOR_CONFIGS:
        before, after = _part(source, name), _part(copy, name)
        if before.values and after.values:
            # Without a name of its own, the class follows from the model's type, which both sides share.
            was = _effective(before.values, before.defaults or after.defaults)
            now = _effective(after.values, after.defaults or before.defaults)
            for found in _without_respelt_sizes(was, now):
                yield _judged(found, after.file, before.defaults or after.defaults)


def has_processor_part(files: SideFiles, name: str) -> bool:
    """Tell whether a folder has the settings of one of the processor files, in that file or nested in another."""
    return bool(_part(files, name).values)


def image_settings(files: SideFiles) -> JsonObject:
    """Give the settings by which a folder's processor prepares images, with the defaults of its class."""
    part = _part(files, PREPROCESSOR)
    return _effective(part.values, part.defaults)


def _part(files: SideFiles, name: str) -> _Part:
    shared = files.json(PROCESSOR)
    if name == PROCESSOR:
        return _Part(
            name, {key: value for key, value in shared.items() if not any(key in keys for keys in _NESTED.values())}
        )
    nested = next(filter(None, (as_object(shared.get(key)) for key in _NESTED[name])), None)
    return _Part(PROCESSOR, nested) if nested else _Part(name, files.json(name))


def _effective(stated: JsonObject, defaults: JsonObject | None) -> dict[str, Any]:
    values = {**_USUAL, **(defaults or {}), **stated}
    for key in ("size", "crop_size"):
        is_square = key == "crop_size" or values.get("default_to_square")
        if isinstance(size := values.get(key), int) and (defaults or is_square):
            values[key] = {"height": size, "width": size} if is_square else {"shortest_edge": size}
        elif isinstance(size, list) and len(size) == 2:
            values[key] = {"height": size[0], "width": size[1]}
    # Qwen's and DETR's processors take these older keys in place of the edges.
    edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge", "max_size": "longest_edge"}
    for key, edge in edges.items():
        if (limit := values.pop(key, None)) is not None:
            values["size"] = {**as_object(values.get("size")), edge: limit}
    for key in ("image_mean", "image_std"):
        if isinstance(values.get(key), int | float):
            values[key] = [values[key]] * 3
    switched_off = {key for switch, keys in _SWITCHED.items() if values.get(switch) is False for key in keys}
    return {key: value for key, value in values.items() if key not in _WITHOUT_EFFECT and key not in switched_off}


def _without_respelt_sizes(was: JsonObject, now: JsonObject) -> Iterator[Difference]:
    """Of an unknown class, one number for the size agrees with an object in which every edge has that number."""
    listed = set()
    for found in setting_differences(was, now):
        sizes = [
            set(map(str, side.values())) if isinstance(side, dict) else {str(side)}
            for side in (found.source, found.copy)
        ]
        if tuple(found.keys) not in listed and not (found.path == ("size",) and sizes[0] == sizes[1]):
            listed.add(tuple(found.keys))
            yield found


def _judged(found: Difference, file: str, defaults: JsonObject | None) -> Change:
    key = found.keys[0]
    given = found.copy if found.is_added else found.source
    is_one_sided = (found.is_added or found.is_lost) and len(found.keys) == 1
    if key.endswith(("_type", "_class")) or (is_one_sided and given is False and defaults is not None):
        return Change(rules.CONFIG_CHANGED, file, str(found), Severity.NOTE)
    # The base class obeys these whether or not the model's class has a default for them.
    is_obeyed = defaults is not None and (key in defaults or key in _SWITCHED)
    if not is_one_sided or is_obeyed:
        return Change(rules.CONFIG_CHANGED, file, str(found))
    return Change(SETTING_NOT_ACCOUNTED_FOR, file, f"{found}; its default is not known", Severity.WARNING)
