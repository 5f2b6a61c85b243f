"""The files that checking some pairs will read, told from names alone while they are still Git LFS pointers."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from validator.plan.address import is_remote
from validator.plan.discovery import Discovery
from validator.plan.names import (
    Container,
    container_of,
    first_shard,
    is_checkpoint,
    is_checkpoint_weights,
    is_loader_file,
    is_model,
)
from validator.registry import data_paths_of
from validator.settings import Pair
from validator.steps.auxiliary.listing import folders_of, home_of, is_familiar, is_weights, side_file_filter
from validator.system.paths import walk, within


def needed_files(pairs: Iterable[Pair], candidates: Iterable[Path], discovery: Discovery) -> list[Path]:
    """List the local files of the pairs, and of the models among which a source will be sought by content."""
    models: set[Path | None] = set(candidates)
    files: set[Path] = set()
    for pair in pairs:
        models.update((pair.quantized, pair.source))
        files.update(_side_files(pair, discovery.workspace))
        files.update(_named_by_settings(pair, discovery.workspace))
    for model in models:
        if model and not is_remote(model):
            files.update(_model_files(model, discovery))
    files.update(_link_targets(files, discovery.workspace))
    return sorted(filter(os.path.isfile, files))


def _link_targets(files: Iterable[Path], workspace: Path) -> list[Path]:
    targets = (Path(os.path.realpath(file)) for file in files if file.is_symlink())
    return [Path(os.path.relpath(target)) for target in targets if within(target, workspace)]


def _model_files(model: Path, discovery: Discovery) -> Iterator[Path]:
    home = home_of(model)
    yield from filter(is_loader_file, discovery.entries_of(home))
    if is_checkpoint(model):
        yield from (home / name for name in discovery.names_in(home) if is_checkpoint_weights(name))
        return
    beside = discovery.entries_of(model.parent)
    yield from (file for file in beside if first_shard(file) == model)
    if container_of(model) is Container.ONNX:
        data_paths = data_paths_of(model, discovery.workspace)
        yield from _likely_data(model, beside) if data_paths is None else data_paths


def _likely_data(model: Path, beside: list[Path]) -> Iterator[Path]:
    """Guess the external data of a model that cannot be read yet: all that is not plainly something else."""
    others = tuple(file.name for file in beside if is_model(file) and file != model)
    for file in beside:
        is_other_weights = is_weights(file.name) and not file.name.endswith((".bin", ".pb", "data"))
        if file.name.startswith(model.name) or not (
            is_other_weights or is_familiar(file.name) or file.name.startswith((".", *others))
        ):
            yield file


def _side_files(pair: Pair, workspace: Path) -> Iterator[Path]:
    folders = folders_of(pair)
    if isinstance(folders, str):
        return
    is_side_file = side_file_filter(pair.settings.ignore)
    has_subfolders = pair.source is None or not is_checkpoint(pair.source)
    for folder in folders:
        files = walk(folder, workspace, lambda inner: has_subfolders)
        yield from (file for file in files if is_side_file(file.relative_to(folder)))


def _named_by_settings(pair: Pair, workspace: Path) -> Iterator[Path]:
    settings = pair.settings
    if settings.imatrix:
        yield settings.imatrix
    if settings.run.enabled and settings.run.inputs:
        yield from walk(settings.run.inputs, workspace, lambda inner: True)
