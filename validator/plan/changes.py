"""Which pairs a set of changed files concerns. In doubt, a pair is checked."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from validator.plan import git
from validator.plan.address import is_remote
from validator.plan.config.project import FILE_NAME, SHARED_FILE_NAME, Project
from validator.plan.discovery import DVC_SUFFIX
from validator.plan.names import (
    Base,
    Container,
    can_be_source,
    container_of,
    first_shard,
    is_checkpoint,
    is_checkpoint_weights,
    is_loader_file,
    is_model,
    model_name,
)
from validator.plan.options import Options
from validator.registry import data_paths_of
from validator.settings import Pair
from validator.steps.auxiliary.listing import folders_of, home_of, is_familiar, is_weights, side_file_filter
from validator.steps.side_files.folder import NAMED_CHAT_TEMPLATES
from validator.system.errors import UsageError
from validator.system.garbage import free_closed_models
from validator.system.paths import absolute, typed_path, walk

DVC_LOCK = "dvc.lock"


def changes_of(options: Options, workspace: Path) -> Changes | None:
    """Gather the changed files that the options ask for. None means that every pair is to be checked."""
    if options.paths_are_changes and options.changed_since is not None:
        raise UsageError("--changed and --changed-since cannot be used together.")
    if options.paths_are_changes:
        pushed = git.pushed_range(os.environ)
        files = [*map(typed_path, options.paths), *map(Path, git.not_passed_to_hook(workspace, pushed))]
        return Changes(files, workspace, base=pushed[0] if pushed else "HEAD", is_commit=True)
    if options.changed_since is not None:
        return Changes(git.git_changed_files(options.changed_since, workspace), workspace, base=options.changed_since)
    if options.changed is not None:
        return Changes(options.changed, workspace)
    return None


class Changes:
    """Changed files, present or deleted. `base` is the ref that they differ from, if it is known."""

    def __init__(
        self, files: Iterable[str | Path], workspace: Path, *, base: str | None = None, is_commit: bool = False
    ) -> None:
        self._workspace = workspace
        self._base = base
        self._is_commit = is_commit
        self.files: set[Path] = set()
        self._below: dict[Path, list[Path]] = {}
        self._add(map(Path, files))
        self._links_in = cache(_links_in)
        self._links_below = cache(lambda folder: _links_below(folder, workspace))
        self._touch_data = cache(self._touch_data_of)

    def _add(self, files: Iterable[Path]) -> None:
        for file in files:
            if file.suffix == DVC_SUFFIX:  # it is committed in place of the file or folder that it is named after
                file = file.with_suffix("")
            path = absolute(first_shard(file))
            self.files.add(path)
            for folder in path.parents:
                self._below.setdefault(folder, []).append(path)

    def add_ignored(self, models: Iterable[Path]) -> None:
        """Count as changed the models that git ignores and no .dvc file speaks for, since nothing tells their age.

        They are no part of a commit, though, unless it records a new run of a DVC pipeline.
        """
        if self._is_commit and not any(file.name == DVC_LOCK for file in self.files):
            return
        files = [file for model in models if not is_remote(model) for file in _weight_files(model)]
        ignored = git.ignored(files, self._workspace) if files else set()
        self._add(file for file in ignored if not _has_dvc_file(file))

    def touch_settings(self, project: Project) -> bool:
        """Tell whether the config changed, or one that stood in its place was deleted."""
        if project.file and self._touch(project.file):
            return True
        own = self._workspace / FILE_NAME
        if absolute(own) in self.files and not os.path.lexists(own):
            return True
        return project.file is None and self._took_table_from_pyproject

    @cached_property
    def _took_table_from_pyproject(self) -> bool:
        file = self._workspace / SHARED_FILE_NAME
        if absolute(file) not in self.files:
            return False
        if not os.path.lexists(file):
            return True
        commit = git.fork_point(self._base, self._workspace) if self._base else None
        return commit is not None and "tool.quantvet" in (git.text_at(commit, file) or "")

    def touch_pair(self, pair: Pair, settings_files: Iterable[Path]) -> bool:
        """Tell whether a pair's model, source, data, side files, sample inputs or settings changed."""
        settings = pair.settings
        others = [*settings_files, settings.imatrix]
        if settings.run.enabled:
            others.append(settings.run.inputs)
        if any(self._touch(file) for file in others if file):
            return True
        models = [model for model in (pair.quantized, pair.source) if model and not is_remote(model)]
        return any(map(self.touch_model, models)) or self._touch_side_files(pair)

    def touch_model(self, model: Path) -> bool:
        """Tell whether a model's weights changed, or a config or tokenizer file that goes with it."""
        if is_checkpoint(model):
            folder = model if os.path.isdir(model) else model.parent
            return self._touch_itself(model) or any(map(_belongs_to_checkpoint, self._directly_in(folder)))
        if self._touch(model) or any(map(is_loader_file, self._directly_in(home_of(model)))):
            return True
        return self._touch_data(model)

    def touch_folder_of(self, model: Path) -> bool:
        """Tell whether anything changed beside a model that has a folder to itself, as side files would."""
        folder = model.parent
        is_own_folder = not is_checkpoint(model) and absolute(folder) != absolute(self._workspace)
        return is_own_folder and self._touch(folder)

    def took_source_of(self, pair: Pair) -> bool:
        """Tell whether a deleted file may have been the source of a model that now has none, or has another."""
        model = pair.quantized
        if pair.source is None or pair.found_by_content:
            return any(can_be_source(container, container_of(model)) for container in self._deleted_containers)
        if pair.source_was_named or not self._deleted_floats:
            return False
        folders = (absolute(model.parent), absolute(pair.source.parent))
        return any((folder, base) in self._deleted_names for folder in folders for base in model_name(model).bases)

    @cached_property
    def _deleted_floats(self) -> list[Path]:
        deleted = (file for file in self.files if is_model(file) and not os.path.lexists(file))
        return [file for file in deleted if not model_name(file).is_quantized]

    @cached_property
    def _deleted_names(self) -> set[tuple[Path, Base]]:
        return {(file.parent, model_name(file).base) for file in self._deleted_floats}

    @cached_property
    def _deleted_containers(self) -> set[Container]:
        return set(map(container_of, self._deleted_floats))

    def _touch_itself(self, path: Path) -> bool:
        """Tell whether a path itself changed, or a folder above it: a submodule or a link stands for all it holds."""
        return any(not self.files.isdisjoint((each, *each.parents)) for each in _spellings(path))

    def _touch(self, path: Path) -> bool:
        return self._touch_itself(path) or any(each in self._below for each in _spellings(path))

    def _inside(self, folder: Path, links: Iterable[Path]) -> Iterator[Path]:
        """Yield the changed files below a folder, as paths from it, and those of its links whose target changed."""
        for root in _spellings(folder):
            yield from (file.relative_to(root) for file in self._below.get(root, ()))
        yield from (link.relative_to(folder) for link in links if self._touch(link))

    def _directly_in(self, folder: Path) -> Iterator[Path]:
        inside = self._inside(folder, self._links_in(folder))
        return (file for file in inside if file.parent.name in ("", NAMED_CHAT_TEMPLATES))

    def _touch_data_of(self, model: Path) -> bool:
        # Data lies below the model's folder and has no familiar suffix, so most commits open no model at all.
        inside = self._inside(model.parent, self._links_in(model.parent))
        suspects = [file for file in inside if not is_model(file) and not is_familiar(file.name)]
        if not suspects:
            return False
        free_closed_models()
        data_paths = data_paths_of(model, self._workspace)
        if data_paths is None:
            return any(is_weights(file.name) for file in suspects)
        return any(map(self._touch, data_paths))

    def _touch_side_files(self, pair: Pair) -> bool:
        folders = folders_of(pair)
        if isinstance(folders, str):
            return False
        counts = _side_file_test(pair)
        local = [folder for folder in folders if not is_remote(folder)]
        return any(counts(file) for folder in local for file in self._inside(folder, self._links_below(folder)))


def _side_file_test(pair: Pair) -> Callable[[Path], bool]:
    is_side_file = side_file_filter(pair.settings.ignore)
    if pair.source and is_checkpoint(pair.source):
        if is_checkpoint(pair.quantized):
            return lambda file: len(file.parts) == 1 and is_side_file(file)
        return lambda file: len(file.parts) == 1 and is_loader_file(file)  # a converter carries no other file over
    return is_side_file


def _belongs_to_checkpoint(file: Path) -> bool:
    return is_checkpoint_weights(file.name) or is_loader_file(file)


def _spellings(path: Path) -> set[Path]:
    """List a path, its final target, and each link on the way there: a change to any of them changes the path."""
    spellings = {Path(os.path.realpath(path))}
    step = absolute(path)
    visited = set()
    while step not in visited:
        visited.add(step)
        with suppress(OSError, ValueError):
            step = absolute(step.parent / os.readlink(step))
    return spellings | visited


def _links_in(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return [folder / entry.name for entry in entries if entry.is_symlink()]
    except OSError:
        return []


def _links_below(folder: Path, workspace: Path) -> list[Path]:
    links = []

    def enter(inner: Path) -> bool:
        links.extend(_links_in(inner))
        return not inner.is_symlink()

    enter(folder)
    for _ in walk(folder, workspace, enter):
        pass
    return links


def _weight_files(model: Path) -> list[Path]:
    if not os.path.isdir(model):
        return [model]
    with suppress(OSError):
        return [model / name for name in os.listdir(model) if is_checkpoint_weights(name)]
    return []


def _has_dvc_file(file: Path) -> bool:
    return any(os.path.lexists(f"{path}{DVC_SUFFIX}") for path in (file, *file.parents[:-1]))
