"""How sentence-transformers turns a model's token vectors into one embedding."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from validator.rules.auxiliary import CONFIG_CHANGED, SIDE_FILE_MISSING
from validator.steps.side_files.differences import Change, setting_differences
from validator.steps.side_files.folder import CONFIG, MODULES, JsonObject, SideFiles
from validator.system.documents import as_list, as_object, parse_object
from validator.system.errors import ReadError

# Each mode, with the switch that earlier versions wrote for it, in the order in which several are joined.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class Module(NamedTuple):
    kind: str
    """The name of its class, such as Pooling, Dense or Normalize."""
    config: str
    """Its config file, from the model's folder."""


def modules(files: SideFiles) -> list[Module]:
    data = files.data(MODULES)
    try:
        entries = parse_object(b'{"list":%b}' % data, "it")["list"] if data else []
    except ReadError:
        return []
    return [
        Module(str(entry.get("type")).rpartition(".")[2], PurePosixPath(str(entry.get("path", "")), CONFIG).as_posix())
        for entry in map(as_object, as_list(entries))
    ]


def pooling_file(files: SideFiles) -> str | None:
    return next((module.config for module in modules(files) if module.kind == "Pooling"), None)


def pooling_modes(values: JsonObject) -> list[str]:
    """List the modes of a Pooling module's config. The mean is on unless it is switched off."""
    if named := values.get("pooling_mode"):
        return [str(mode) for mode in as_list(named) or [named]]
    return [mode for mode, switch in _SWITCHES.items() if values.get(switch, mode == "mean")]


def pooling_changes(source: SideFiles, copy: SideFiles, *, is_needed: bool) -> Iterator[Change]:
    """Compare how the two folders pool. `is_needed`: the copy is for sentence-transformers, as its source is."""
    before = pooling_file(source)
    after = pooling_file(copy) or (before if before and copy.has(before) and not is_needed else None)
    if before is None or not source.json(before):
        return
    was = _effective(source.json(before))
    if after and copy.has(after):
        for found in setting_differences(was, _effective(copy.json(after))):
            yield Change(CONFIG_CHANGED, after, str(found))
    elif after and is_needed:
        yield Change(SIDE_FILE_MISSING, after, f"{MODULES} names it, so sentence-transformers cannot load the folder")
    elif is_needed and was["pooling_mode"] != "mean":
        message = (
            f"no pooling is declared, so sentence-transformers takes the mean; the source has {was['pooling_mode']}"
        )
        yield Change(CONFIG_CHANGED, MODULES, message)


def _effective(values: JsonObject) -> JsonObject:
    """Give a Pooling module's settings in one spelling. Its width is only what it reports, so it is left out."""
    return {"pooling_mode": " and ".join(pooling_modes(values)), "include_prompt": values.get("include_prompt", True)}
