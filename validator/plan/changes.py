"""Choosing among the pairs: those that a change touches, and one runner's share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from validator.plan.names import first_shard, is_model
from validator.plan.pairs import Planned
from validator.registry import data_paths_of
from validator.settings import Pair
from validator.steps.auxiliary.listing import folders_of, is_weights, side_file_filter
from validator.system.paths import absolute


def _spellings(path: Path) -> set[Path]:
    """A change to a link's target is a change to the link."""
    return {absolute(path), Path(os.path.realpath(path))}


def touched(planned: Sequence[Planned], changed_files: Sequence[Path], workspace: Path) -> list[Pair]:
    """The pairs whose model, source, external data, side files or settings are among the changed files."""
    changed = {absolute(first_shard(path)) for path in changed_files}
    below: dict[Path, list[Path]] = {}
    for path in changed:
        for folder in path.parents:
            below.setdefault(folder, []).append(path)

    def is_changed(path: Path) -> bool:
        # A changed folder is a submodule or a link, and stands for all that it holds.
        return any(p in changed or p in below or not changed.isdisjoint(p.parents) for p in _spellings(path))

    @cache
    def data_changed(model: Path) -> bool:
        # Data lies below the model's folder, so most commits open no model at all.
        near = [path for folder in _spellings(model.parent) for path in below.get(folder, ()) if not is_model(path)]
        if not near:
            return False
        data = data_paths_of(model, workspace)
        return any(is_weights(path.name) for path in near) if data is None else any(map(is_changed, data))

    def side_file_changed(pair: Pair) -> bool:
        folders = folders_of(pair)
        if isinstance(folders, str):
            return False
        counts = side_file_filter(pair.settings.ignore)
        roots = (root for folder in folders for root in _spellings(folder))
        return any(counts(path.relative_to(root)) for root in roots for path in below.get(root, ()))

    def is_touched(pair: Pair, settings_files: tuple[Path, ...]) -> bool:
        models = [path for path in (pair.quantized, pair.source) if path]
        run = pair.settings.run
        files = [*models, *settings_files, pair.settings.imatrix, run.inputs if run.enabled else None]
        return any(is_changed(f) for f in files if f) or side_file_changed(pair) or any(map(data_changed, models))

    return [item.pair for item in planned if is_touched(*item)]


def share(pairs: Sequence[Pair], index: int, count: int, workspace: Path) -> list[Pair]:
    """Deal the pairs, largest first, each to the shard with the fewest bytes so far. Every runner deals alike."""

    @cache
    def size(model: Path | None) -> int:
        files = {model, *(data_paths_of(model, workspace) or ())} if model else ()
        return sum(os.path.getsize(file) for file in files if os.path.isfile(file))

    sizes = {pair.quantized: 1 + size(pair.quantized) + size(pair.source) for pair in pairs}
    loads, mine = [0] * count, set()
    for model in sorted(sizes, key=lambda model: (-sizes[model], model.as_posix())):
        lightest = loads.index(min(loads))
        loads[lightest] += sizes[model]
        if lightest == index - 1:
            mine.add(model)
    return [pair for pair in pairs if pair.quantized in mine]
