"""Finding the models that paths, folders and globs stand for, on disk and on the Hub."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from validator.formats.safetensors.file import names as checkpoint_names
from validator.plan.address import address_of_page, is_address, is_remote, parse_address
from validator.plan.globs import Pattern, PatternSet
from validator.plan.hub.fetching import Hub
from validator.plan.names import first_shard, has_model_suffix, holds_checkpoint, is_checkpoint_weights
from validator.plan.unread import unread_model_at
from validator.system.errors import ReadError, UsageError
from validator.system.files import resolve
from validator.system.paths import typed_path, walk

DVC_SUFFIX = ".dvc"


def typed_location(text: str) -> Path:
    """Read a path or an `hf://` address."""
    if is_address(text):
        return parse_address(text)
    if address := address_of_page(text):
        raise UsageError(f"{text} is a web page; name the repository as {address}[@REVISION][/PATH].")
    return typed_path(text)


class Discovery:
    """Looks only at names. It remembers what it has listed, since the models of one run share their folders."""

    def __init__(self, workspace: Path, hub: Hub) -> None:
        self.workspace = workspace
        self._hub = hub
        self.names_in = cache(self._names_in)
        self.is_checkpoint = cache(self._is_checkpoint)
        self.models_at = cache(self._models_at)
        self.unread: dict[Path, set[Path]] = {}
        """For each pattern that was searched, the models in formats that cannot be read."""

    def _names_in(self, folder: Path) -> list[str]:
        if is_remote(folder):
            return self._hub.names_in(folder)
        try:
            resolve(folder, folder, self.workspace)
            return sorted(os.listdir(folder))
        except (OSError, ReadError):
            return []

    def entries_of(self, folder: Path) -> list[Path]:
        return [folder / name for name in self.names_in(folder)]

    def _is_checkpoint(self, folder: Path) -> bool:
        return holds_checkpoint(self.names_in(folder))

    def exists(self, path: Path) -> bool:
        if is_remote(path):
            return path in self._hub.files(path) or self.is_folder(path)
        return os.path.lexists(path)

    def is_folder(self, path: Path) -> bool:
        if is_remote(path):
            return bool(self.names_in(path))
        return os.path.isdir(path)

    def model_of(self, file: Path) -> Path:
        """Give the model that a named file stands for: a split GGUF's first shard, a checkpoint's folder, or itself."""
        is_config = file.name == checkpoint_names.CONFIG
        if not (is_config or is_checkpoint_weights(file.name)) or not self.is_checkpoint(file.parent):
            return first_shard(file)
        entry = checkpoint_names.entry_file(self.names_in(file.parent)) or ""
        if is_config or _index_of(file.name) == _index_of(entry):
            return file.parent
        return file  # other weights that share the folder, such as an adapter

    def _models_at(self, pattern: Path) -> list[Path]:
        return self.find([pattern])[pattern]

    def find(self, patterns: Iterable[Path]) -> dict[Path, list[Path]]:
        """List the models of each pattern. A file that is named stands for itself, whatever its suffix.

        A folder that cannot be listed counts as a model, and so does one that DVC has not fetched, so that the
        report can say that they were left out.
        """
        found: dict[Path, list[Path]] = {}
        searches: dict[Path, list[Path]] = {}
        for typed in patterns:
            found[typed] = []
            root = Pattern.of(typed).root
            if self.is_folder(root):
                searches.setdefault(root, []).append(typed)
            elif self.exists(typed):
                found[typed] = [self.model_of(typed)]
        for root, sharing_root in searches.items():
            found.update(self._search(root, sharing_root))
        return found

    def _search(self, root: Path, patterns: list[Path]) -> dict[Path, list[Path]]:
        wanted = PatternSet(patterns)
        found: dict[Path, set[Path]] = {pattern: set() for pattern in patterns}
        unlisted: list[Path] = []
        for file in self._files_below(root, wanted, unlisted):
            if file.suffix == DVC_SUFFIX:
                file = file.with_suffix("")
            if model := self._model_found_at(file):
                for pattern in wanted.covering(file):
                    found[pattern].add(model)
            elif model := unread_model_at(file, self.names_in):
                for pattern in wanted.covering(file):
                    self.unread.setdefault(pattern, set()).add(model)
        for folder in unlisted:
            for pattern in wanted.covering(folder) or patterns:
                found[pattern].add(folder)
        return {pattern: sorted(models, key=lambda model: model.parts) for pattern, models in found.items()}

    def _files_below(self, root: Path, wanted: PatternSet, unlisted: list[Path]) -> Iterator[Path]:
        if is_remote(root):
            return iter(self._hub.files(root))
        return walk(root, self.workspace, wanted.may_cover_below, unlisted.append)

    def _model_found_at(self, file: Path) -> Path | None:
        if is_checkpoint_weights(file.name):
            # Safetensors that are no checkpoint hold all sorts of things: adapters, voices, test data.
            return file.parent if self.is_checkpoint(file.parent) else None
        if has_model_suffix(file):
            return first_shard(file)
        return None


def _index_of(name: str) -> str:
    if checkpoint_names.is_index(name):
        return name
    return checkpoint_names.index_name(name)


def why_unavailable(model: Path) -> str | None:
    """Say why something that a search found cannot even be opened, if that is so."""
    if is_remote(model):
        return None
    if os.path.isdir(model):
        try:
            os.listdir(model)
        except OSError as error:
            return f"the folder cannot be listed ({error.strerror}), so any model in it was not checked"
    elif not os.path.lexists(model) and os.path.lexists(f"{model}{DVC_SUFFIX}"):
        return "DVC tracks this model and it is not here; run `dvc pull` first"
    return None
