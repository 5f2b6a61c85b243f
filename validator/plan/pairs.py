"""Which models to check, against what, and with which settings."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from validator.formats.safetensors.file.names import is_checkpoint
from validator.plan.config.project import Project
from validator.plan.discovery import covering, find_models, is_glob
from validator.plan.layers import Layer
from validator.plan.names import Kind, first_shard, is_gguf, is_model, model_name
from validator.plan.sources import FLOAT_NAME, Finder, Match
from validator.settings import Pair, Settings
from validator.system.errors import UsageError
from validator.system.paths import absolute

# What a shell's `models/*` brings along.
_COMPANIONS = (
    *(".json", ".txt", ".md", ".yaml", ".yml", ".toml", ".model", ".jinja", ".py", ".csv", ".png", ".jpg"),
    *(".data", ".onnx_data", ".gguf", ".bin", ".safetensors", ".pt", ".pth", ".npy", ".npz", ".imatrix"),
)


class Planned(NamedTuple):
    pair: Pair
    settings_files: tuple[Path, ...]


def named_models(paths: Sequence[Path], project: Project, workspace: Path) -> list[Path]:
    models = []
    for path in paths:
        searched = is_glob(path) or os.path.isdir(path)
        if not (found := find_models(path, workspace)):
            cause = "holds no" if os.path.isdir(path) else "matches no"
            raise UsageError(f"{path.as_posix()} {f'{cause} .onnx or .gguf model' if searched else 'does not exist'}.")
        models += _not_skipped(found, project, path) if searched else found
    return [path for path in models if is_model(path) or path.suffix.lower() not in _COMPANIONS] or models


def project_models(project: Project, workspace: Path, changed: Sequence[Path] | None) -> list[Path]:
    """The models that the config lists; if it lists none, all in the workspace."""
    if not project.entries:
        return _not_skipped(find_models(workspace, workspace), project)
    models = []
    for entry in project.entries:
        for pattern in entry.patterns:
            found = find_models(pattern, workspace)
            # A stale entry must not block the commits that have nothing to do with it.
            if not found and (
                changed is None or any(map(covering([pattern]), map(absolute, filter(is_model, changed))))
            ):
                entry.table.fail("quantized", f"is {pattern.as_posix()}, which matches no model")
            models += found
    return _not_skipped(models, project)


def _not_skipped(models: list[Path], project: Project, asked: Path | None = None) -> list[Path]:
    skipped = covering(glob for glob in project.skip if asked is None or not covering([glob])(absolute(asked)))
    return [model for model in models if not skipped(absolute(model))]


def pair_up(
    models: list[Path], source: Path | None, project: Project, flags: Layer, workspace: Path, claims: Sequence[Path]
) -> list[Planned]:
    """`source` and `flags` win over the config, and the config over naming conventions.

    A file that `claims` or the config's `quantized` names outright is called quantized, unless it is a source.
    """
    distinct = {absolute(model): model for model in models}
    models = list(distinct.values())
    tests = [(entry, covering(entry.patterns)) for entry in project.entries]
    entries = {m: [entry for entry, covers in tests if covers(whole)] for whole, m in distinct.items()}
    given = {m: source or next((e.source for e in reversed(entries[m]) if e.source), None) for m in models}
    sharing = Counter(given.values())
    finder = Finder(workspace)
    planned = []
    for model in models:
        origin = given[model]
        if origin is None:
            match = finder.by_convention(model)
        else:
            match = _against(model, origin, sharing[origin] == 1, finder)
            if match.source and not match.reason:
                match = match._replace(reason="named as its source" if source else "named in the config")
        layers = [project.layer, *(entry.layer for entry in entries[model]), flags]
        settings = Settings(workspace=workspace)
        for layer in layers:
            settings = layer.over(settings)
        pair = Pair(model, match.source, settings, match.claimed, match.reason)
        planned.append(Planned(pair, tuple(file for layer in layers for file in layer.files)))
    if source and planned and not any(item.pair.source for item in planned):
        pair = max((item.pair for item in planned), key=lambda pair: (pair.claimed, pair.reason != FLOAT_NAME))
        raise UsageError(f"No source was found for {pair.quantized.as_posix()}: {pair.reason}.")
    named = {absolute(path) for path in (*claims, *(path for entry in project.entries for path in entry.patterns))}
    return [
        item._replace(pair=replace(item.pair, claimed=True)) if absolute(item.pair.quantized) in named else item
        for item in _without_sources(planned)
    ]


def _against(model: Path, source: Path, alone: bool, finder: Finder) -> Match:
    """Pair a model with a source that was named. Among several models there may be float ones, the source too."""
    if not alone and (finder.is_named_as_source(model) or absolute(model) == absolute(first_shard(source))):
        return Match(None, False, FLOAT_NAME)
    if (is_glob(source) or os.path.isdir(source)) and not is_checkpoint(source):
        return finder.in_folder(model, source, alone)
    half_gguf = is_gguf(model) and model_name(model).kind is Kind.HALF
    if not alone and (half_gguf or (is_model(source) and is_model(model) and is_gguf(model) != is_gguf(source))):
        return finder.by_convention(model)
    return Match(first_shard(source), True, "")


def _without_sources(planned: list[Planned]) -> list[Planned]:
    """A float model that is some pair's source is read with that pair, and needs no entry of its own."""
    sources = {absolute(item.pair.source) for item in planned if item.pair.source}
    return [item for item in planned if item.pair.claimed or absolute(item.pair.quantized) not in sources]
