"""The repositories that a run names, and whether their weights are downloaded or streamed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from validator.formats.safetensors.file.names import entry_file, index_name, is_weights
from validator.job import Progress
from validator.plan.address import Repository, is_remote, repository_of, spelled
from validator.plan.hub.naming import replaced_throughout
from validator.plan.hub.places import Cache, Mirror
from validator.plan.names import MODEL_CARD, first_shard, is_checkpoint, is_loader_file
from validator.registry import data_paths_of
from validator.settings import Pair
from validator.steps.auxiliary.listing import folders_of, is_familiar, side_file_filter
from validator.steps.side_files.folder import NAMED_CHAT_TEMPLATES
from validator.system.errors import StreamError, UsageError
from validator.system.paths import absolute, within

if TYPE_CHECKING:
    from validator.plan.hub.client import Snapshot
    from validator.plan.hub.listing import Entry

Named = TypeVar("Named")

# Bytes of the disk that downloads leave free, for side files, reports and the rest of the job.
SPARE_BYTES = 2**30


class Hub:
    """Each repository is listed once, so that all its files come from one commit. Use it in a `with` statement."""

    def __init__(self, workspace: Path, progress: Progress, *, stream: bool = False) -> None:
        self._workspace = workspace
        self._progress = progress
        self._must_stream = stream
        self._snapshots: dict[Repository, Snapshot] = {}
        self._files: dict[Repository, dict[Path, str]] = {}
        self._models: dict[tuple[Path, Cache], Path] = {}
        self._folders: dict[Path, Snapshot] = {}
        self._cache = Cache()
        self._mirror: Mirror | None = None

    def __enter__(self) -> Hub:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._mirror is None:
            return
        self._mirror.close()
        # Whatever a check made of bytes that never came, it is no verdict on the model.
        failure = error if isinstance(error, StreamError) else self._mirror.streams.failure
        if failure and isinstance(error, Exception | None):
            raise UsageError(str(failure)) from None

    def _snapshot(self, address: Path) -> Snapshot:
        repository = repository_of(address)
        if repository not in self._snapshots:
            if find_spec("huggingface_hub") is None:
                raise UsageError(f"{repository} needs the extra quantvet[hub]; run `pip install huggingface_hub`.")
            from validator.plan.hub.client import Snapshot

            snapshot = Snapshot(repository, self._progress)
            self._snapshots[repository] = snapshot
            self._files[repository] = {repository.root / name: name for name in snapshot.listing.entries}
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

    def is_listed_whole(self, address: Path) -> bool:
        return self._snapshot(address).listing.is_whole

    def listed(self, local: Path) -> tuple[str, Entry] | None:
        """Give the commit of a fetched file, and what the Hub lists of it."""
        for folder, snapshot in self._folders.items():
            if local.is_relative_to(folder):
                entry = snapshot.listing.entries.get(local.relative_to(folder).as_posix())
                return None if entry is None else (snapshot.commit, entry)
        return None

    def with_addresses(self, value: Named) -> Named:
        """Copy a text or a report, with each local folder replaced by the address that it stands for."""
        if not self._folders:
            return value
        names = {folder.as_posix(): str(snapshot.repository) for folder, snapshot in self._folders.items()}
        return cast(Named, replaced_throughout(value, names))

    def require_sound_cache(self) -> None:
        """Raise UsageError if a cached file is damaged. It reads them all, so ask only before a model is blamed."""
        for snapshot in self._snapshots.values():
            snapshot.require_sound_cache()

    def make_room(self, models: Iterable[Path | None]) -> Cache:
        """Choose where these models go. Once some would not fit on the disk, all that follow are streamed."""
        remote = [model for model in models if model and is_remote(model)]
        if remote and self._mirror is None and (self._must_stream or not self._would_fit(remote)):
            self._mirror = Mirror()
        return self._mirror or self._cache

    def _would_fit(self, models: list[Path]) -> bool:
        files = {(self._snapshot(model), self.files(model)[file]) for model in models for file in self._likely(model)}
        absent = [(snapshot, name) for snapshot, name in files if not snapshot.is_cached(name)]
        needed = sum(snapshot.size(name) for snapshot, name in absent if snapshot.can_have(name))
        return not needed or needed + SPARE_BYTES <= absent[0][0].free_bytes()

    def _likely(self, model: Path) -> Iterator[Path]:
        """Tell a model's large files from their names: its shards, or external data that is named after it."""
        main = set(self._main_files(model))
        for file in self.files(model):
            if file in main or (file.parent == model.parent and file.name.startswith(model.name)):
                yield file

    def fetch_pair(self, pair: Pair) -> Pair:
        """Fetch whichever side lies on the Hub, and give the pair with local paths."""
        place = self.make_room((pair.quantized, pair.source))
        if pair.settings.run.enabled:
            if self._must_stream and any(side and is_remote(side) for side in (pair.quantized, pair.source)):
                raise UsageError("--run needs the models on disk, so it excludes --stream.")
            place = self._cache
        local = pair
        if pair.source and is_remote(pair.source):
            local = replace(local, source=self._fetch_model(pair.source, place))
            if not is_checkpoint(pair.source):
                self._fetch_side_files(pair, pair.source.parent, place)
        if is_remote(pair.quantized):
            local = replace(local, quantized=self._fetch_model(pair.quantized, place))
            if local.source is None:  # the card may name the base model
                self._fetch([repository_of(pair.quantized).root / MODEL_CARD], place, optional=True)
            else:
                self._fetch_copies(local, pair.quantized, place)
        return local

    def fetch_model(self, model: Path) -> Path:
        """Fetch a model with its shards or external data and what a loader reads beside it; give its local path."""
        return self._fetch_model(model, self.make_room([model]))

    def fetch_rest_of(self, checkpoint: Path, local: Path) -> None:
        """Fetch the side files of a checkpoint that no check reads, such as its own code."""
        place = self._cache if local == self._local(checkpoint, self._cache) else self.make_room([checkpoint])
        is_side_file = side_file_filter([MODEL_CARD])
        beside = (
            checkpoint / name for name in self.names_in(checkpoint) if is_side_file(Path(name)) or is_weights(name)
        )
        for address in beside:
            self._fetch([address], place, weights=is_weights(address.name))

    def _fetch_side_files(self, pair: Pair, folder: Path, place: Cache) -> None:
        """Fetch the side files of a source, if they will be compared."""
        if isinstance(folders_of(pair), str):
            return
        is_side_file = side_file_filter(pair.settings.ignore)
        below = (file for file in self.files(folder) if file.is_relative_to(folder))
        self._fetch((file for file in below if is_side_file(file.relative_to(folder))), place)

    def _fetch_copies(self, local: Pair, model: Path, place: Cache) -> None:
        """Fetch the model's copy of each side file of its source, so that none seems to be missing."""
        folders = folders_of(local)
        root = repository_of(model).root
        local_root = self._local(root, place)
        if isinstance(folders, str) or not within(folders[1], local_root):
            return
        source_folder, copy_folder = folders
        folder = root / absolute(copy_folder).relative_to(local_root)
        is_side_file = side_file_filter(local.settings.ignore)
        names = [file.relative_to(folder) for file in self.files(model) if file.is_relative_to(folder)]
        if not self.is_listed_whole(model):
            names += [file.relative_to(source_folder) for file in source_folder.rglob("*") if file.is_file()]
        from_checkpoint = local.source is not None and is_checkpoint(local.source)
        for name in names:
            if is_side_file(name) and (source_folder / name).exists():
                self._fetch([folder / name], place, optional=from_checkpoint and not is_loader_file(name))

    def _fetch(self, addresses: Iterable[Path], place: Cache, *, optional: bool = False, weights: bool = False) -> None:
        """Fetch those of the files that the repository has. Offline, one that it may have is needed all the same."""
        for address in addresses:
            snapshot = self._snapshot(address)
            name = address.relative_to(snapshot.repository.root).as_posix()
            if optional and not (snapshot.can_have(name) and name in snapshot.listing.entries):
                continue
            if snapshot.may_be_unlisted(name):
                raise snapshot.never_fetched(name)
            if name in snapshot.listing.entries:
                place.put(snapshot, name, is_large=weights and not is_familiar(name))

    def _fetch_model(self, model: Path, place: Cache) -> Path:
        if (model, place) not in self._models:
            main_files = list(self._main_files(model))
            if not main_files:
                raise UsageError(f"{spelled(model)} does not exist.")
            self._fetch(self._loader_files(model), place)
            self._fetch(main_files, place, weights=True)
            local = self._local(model, place)
            self._fetch(self._data_files(model, local, place), place, weights=True)
            self._models[model, place] = local
        return self._models[model, place]

    def _local(self, address: Path, place: Cache) -> Path:
        snapshot = self._snapshot(address)
        self._folders[place.folder(snapshot)] = snapshot
        return place.folder(snapshot) / address.relative_to(snapshot.repository.root)

    def _loader_files(self, model: Path) -> Iterator[Path]:
        """List config and tokenizer files from the model's folder up to the repository's root."""
        folders = {model, *model.parents}
        for file in self.files(model):
            is_below = file.parent.name == NAMED_CHAT_TEMPLATES or file.parent.name.endswith("_Pooling")
            home = file.parent.parent if is_below else file.parent
            if home in folders and is_loader_file(file):
                yield file

    def _main_files(self, model: Path) -> Iterator[Path]:
        """List what must be there for the model to open: the file with its shards, or a checkpoint's entry file."""
        files = self.files(model)
        names = self.names_in(model)
        if not names:
            yield from (file for file in files if first_shard(file) == model)
            if is_weights(model.name) and (index := model.with_name(index_name(model.name))) in files:
                yield index
        elif entry := entry_file(names):
            yield model / entry
            yield from (model / name for name in names if is_weights(name) and index_name(name) == entry)

    def _data_files(self, model: Path, local: Path, place: Cache) -> Iterator[Path]:
        """List the further files that the model itself names."""
        root = repository_of(model).root
        local_root = self._local(root, place)
        data_paths = data_paths_of(local, self._workspace)
        if data_paths is None:  # a checkpoint does not open without a shard, and its index may give them any name
            shards = [model / name for name in self.names_in(model) if is_weights(name)]
            if local.is_dir() and not shards and not self.is_listed_whole(model):
                raise self._snapshot(model).never_fetched("*.safetensors")
            yield from shards
            return
        for path in map(absolute, data_paths):
            if path.is_relative_to(local_root):
                yield root / path.relative_to(local_root)
