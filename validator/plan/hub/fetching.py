"""Which of a repository's files a check needs, and where they are once they have been fetched."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from validator.formats.safetensors.file.names import entry_file, index_name, is_weights
from validator.job import Progress
from validator.plan.address import Repository, is_remote, repository_of, spelled
from validator.plan.hub.naming import replaced_throughout
from validator.plan.names import (
    MODEL_CARD,
    first_shard,
    is_checkpoint,
    is_loader_file,
)
from validator.registry import data_paths_of
from validator.settings import Pair
from validator.steps.auxiliary.listing import folders_of, side_file_filter
from validator.steps.side_files.folder import NAMED_CHAT_TEMPLATES
from validator.system.errors import UsageError
from validator.system.paths import absolute, within

if TYPE_CHECKING:
    from validator.plan.hub.client import Snapshot

Named = TypeVar("Named")


class Hub:
    """The repositories that one run names. Each is listed once, so that all its files come from one commit."""

    def __init__(self, workspace: Path, progress: Progress) -> None:
        self._workspace = workspace
        self._progress = progress
        self._snapshots: dict[Repository, Snapshot] = {}
        self._files: dict[Repository, dict[Path, str]] = {}
        self._models: dict[Path, Path] = {}

    def _snapshot(self, address: Path) -> Snapshot:
        repository = repository_of(address)
        if repository not in self._snapshots:
            if find_spec("huggingface_hub") is None:
                raise UsageError(f"{repository} needs the extra quantvet[hub]; run `pip install huggingface_hub`.")
            from validator.plan.hub.client import Snapshot

            snapshot = Snapshot(repository, self._progress)
            self._snapshots[repository] = snapshot
            self._files[repository] = {repository.root / name: name for name in snapshot.names}
        return self._snapshots[repository]

    def files(self, address: Path) -> dict[Path, str]:
        """List the repository that an address lies in: the address of each file, and its name there."""
        return self._files[self._snapshot(address).repository]

    def names_in(self, folder: Path) -> list[str]:
        """List the files and folders directly inside a folder."""
        depth = len(folder.parts)
        below = (file.parts for file in self.files(folder) if file.parts[:depth] == folder.parts)
        return sorted({parts[depth] for parts in below if len(parts) > depth})

    def commit(self, address: Path) -> str:
        return self._snapshot(address).commit

    def with_addresses(self, value: Named) -> Named:
        """Copy a text or a report, with each folder of the cache replaced by the address that it stands for."""
        if not self._snapshots:
            return value
        snapshots = self._snapshots.values()
        names = {each.folder.as_posix(): str(each.repository) for each in snapshots if each.folder}
        return cast(Named, replaced_throughout(value, names))

    def fetch_pair(self, pair: Pair) -> Pair:
        """Fetch whichever side lies on the Hub, and give the pair with local paths."""
        local = pair
        if pair.source and is_remote(pair.source):
            local = replace(local, source=self.fetch_model(pair.source))
            if not is_checkpoint(pair.source):
                self._fetch_side_files(pair, pair.source.parent)
        if is_remote(pair.quantized):
            local = replace(local, quantized=self.fetch_model(pair.quantized))
            if local.source is None:
                self.fetch_files([repository_of(pair.quantized).root / MODEL_CARD])  # it may name the base model
            else:
                self._fetch_copies(local, pair.quantized)
        return local

    def _fetch_side_files(self, pair: Pair, folder: Path) -> None:
        """Fetch the side files of a source, if they will be compared."""
        if isinstance(folders_of(pair), str):
            return
        is_side_file = side_file_filter(pair.settings.ignore)
        below = (file for file in self.files(folder) if file.is_relative_to(folder))
        self.fetch_files(file for file in below if is_side_file(file.relative_to(folder)))

    def _fetch_copies(self, local: Pair, model: Path) -> None:
        """Fetch the model's copy of each side file of its source, so that none seems to be missing."""
        folders = folders_of(local)
        root = repository_of(model).root
        if isinstance(folders, str) or not within(folders[1], self._in_cache(root)):
            return
        source_folder, copy_folder = folders
        folder = root / absolute(copy_folder).relative_to(absolute(self._in_cache(root)))
        is_side_file = side_file_filter(local.settings.ignore)
        names = (file.relative_to(folder) for file in self.files(model) if file.is_relative_to(folder))
        self.fetch_files(folder / name for name in names if is_side_file(name) and (source_folder / name).exists())

    def fetch_files(self, addresses: Iterable[Path]) -> None:
        """Fetch those of the files that the repository has."""
        for address in addresses:
            if name := self.files(address).get(address):
                self._snapshot(address).fetch(name)

    def fetch_model(self, model: Path) -> Path:
        """Fetch a model with its shards or external data and what a loader reads beside it; give its local path."""
        if model not in self._models:
            self.fetch_files(self._loader_files(model))
            self.fetch_files(self._main_files(model))
            local = self._in_cache(model)
            self.fetch_files(self._data_files(model, local))
            self._models[model] = local
        return self._models[model]

    def _in_cache(self, address: Path) -> Path:
        snapshot = self._snapshot(address)
        if snapshot.folder is None:
            raise UsageError(f"{spelled(address)} does not exist.")
        return snapshot.folder / address.relative_to(snapshot.repository.root)

    def _loader_files(self, model: Path) -> Iterator[Path]:
        """List config and tokenizer files from the model's folder up to the repository's root."""
        folders = {model, *model.parents}
        for file in self.files(model):
            home = file.parent.parent if file.parent.name == NAMED_CHAT_TEMPLATES else file.parent
            if home in folders and is_loader_file(file):
                yield file

    def _main_files(self, model: Path) -> Iterator[Path]:
        """List what must be there for the model to open: the file with its shards, or a checkpoint's entry file."""
        files = self.files(model)
        names = self.names_in(model)
        if not names:
            yield from (file for file in files if first_shard(file) == model)
            if is_weights(model.name):
                yield model.with_name(index_name(model.name))
        elif entry := entry_file(names):
            yield model / entry
            yield from (model / name for name in names if is_weights(name) and index_name(name) == entry)

    def _data_files(self, model: Path, local: Path) -> Iterator[Path]:
        """List the further files that the model itself names."""
        root = repository_of(model).root
        cache_folder = self._in_cache(root)
        data_paths = data_paths_of(local, self._workspace)
        if data_paths is None:  # a checkpoint does not open without a shard, and its index may give them any name
            yield from (model / name for name in self.names_in(model) if is_weights(name))
            return
        for path in map(os.path.normpath, data_paths):
            if Path(path).is_relative_to(cache_folder):
                yield root / Path(path).relative_to(cache_folder)
