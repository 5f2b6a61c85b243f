"""What a verdict rests on: our version, the effective settings, and an identity of each file that was read."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

from validator.plan.hub.fetching import Hub
from validator.plan.names import is_loader_file
from validator.report.types import FileIdentity
from validator.settings import Pair, Settings
from validator.steps.auxiliary.listing import home_of
from validator.steps.side_files.folder import NAMED_CHAT_TEMPLATES
from validator.system.errors import ReadError
from validator.system.files import DataFile, resolve
from validator.system.paths import absolute

# A fingerprint reads this many evenly spaced samples of this many bytes: under a millisecond a file.
SAMPLES = 32
SAMPLE_BYTES = 2**14
FINGERPRINT_DIGITS = 16
CHUNK_BYTES = 2**20
# They say where and by whom the work is done, and not what passes.
_NOT_RECORDED = ("workspace", "tensor_shard")


class Checked(NamedTuple):
    """A pair with local paths, and the files of each side that the check read."""

    pair: Pair
    model_files: Sequence[Path]
    source_files: Sequence[Path]


def effective_settings(settings: Settings) -> dict[str, Any]:
    """Give the settings that differ from this version's defaults, in JSON's types. Of a path only the name is kept."""
    changed: dict[str, Any] = _plain(settings, Settings())
    return {name: value for name, value in changed.items() if name not in _NOT_RECORDED}


def _plain(value: Any, default: Any = None) -> Any:
    if is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        usual = {name: getattr(default, name, ...) for name in parts}
        return {name: _plain(part, usual[name]) for name, part in parts.items() if part != usual[name]}
    if isinstance(value, Mapping):
        return {name: _plain(value[name]) for name in sorted(value)}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, Path):
        return absolute(value).name
    return str(value) if isinstance(value, str) else value


def loader_files(home: Path) -> Iterator[Path]:
    for folder in (home, home / NAMED_CHAT_TEMPLATES):
        with suppress(OSError):
            yield from filter(is_loader_file, (folder / name for name in os.listdir(folder)))


class Identifier:
    """Names the contents of files. Of one on the Hub, it takes what the Hub lists and reads nothing."""

    def __init__(self, workspace: Path, hub: Hub) -> None:
        self._workspace = workspace
        self._hub = hub
        self._identities: dict[tuple[Path, Path], FileIdentity | None] = {}
        self._digests: dict[Path, str] = {}

    def files_of(self, model: Path, files: Iterable[Path]) -> dict[Path, FileIdentity]:
        """Identify those that can be read of these files, and of what a loader reads beside the model."""
        home = home_of(model)
        found = {}
        for path in sorted({*map(absolute, (*files, *loader_files(home)))}):
            if (path, home) not in self._identities:
                self._identities[path, home] = self._identity(path, home)
            if identity := self._identities[path, home]:
                found[path] = identity
        return found

    def _identity(self, path: Path, home: Path) -> FileIdentity | None:
        name = Path(os.path.relpath(path, home)).as_posix() if path.is_relative_to(absolute(home)) else path.name
        with suppress(ReadError), closing(self._open(path, home)) as file:
            fingerprint = self._listed_name(path) or _sha256(file, _samples(file.size))
            return FileIdentity(name, file.size, fingerprint[:FINGERPRINT_DIGITS])
        return None

    def _listed_name(self, path: Path) -> str | None:
        if listed := self._hub.listed(path):
            commit, entry = listed
            return entry.lfs_sha256 or entry.blob_id or commit
        return None

    def _open(self, path: Path, home: Path) -> DataFile:
        return DataFile(resolve(path, home, self._workspace), path.name)

    def sha256(self, path: Path, home: Path) -> str:
        """Hash all of a file, or raise ReadError."""
        if path not in self._digests:
            listed = self._hub.listed(path)
            if listed and listed[1].lfs_sha256:
                return listed[1].lfs_sha256
            with closing(self._open(path, home)) as file:
                self._digests[path] = sha256_of(file)
        return self._digests[path]

    def contents(self, sides: Iterable[tuple[Path | None, Iterable[Path]]]) -> str:
        """Give one digest of every byte in the files of some models, where a fingerprint only samples them."""
        digest = hashlib.sha256()
        for model, files in sides:
            for path in files:
                with suppress(ReadError):  # it shrank, which the check reports
                    digest.update((self._listed_name(path) or self.sha256(path, home_of(model or path))).encode())
        return digest.hexdigest()


def sha256_of(file: DataFile) -> str:
    return _sha256(file, _chunks(file.size))


def _chunks(size: int) -> list[tuple[int, int]]:
    return [(start, min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES)]


def _samples(size: int) -> list[tuple[int, int]]:
    if size <= SAMPLES * SAMPLE_BYTES:
        return _chunks(size)
    return [((size - SAMPLE_BYTES) * index // (SAMPLES - 1), SAMPLE_BYTES) for index in range(SAMPLES)]


def _sha256(file: DataFile, spans: list[tuple[int, int]]) -> str:
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(spans[0][1] if spans else 0))
    for start, length in spans:
        file.read_into(start, buffer[:length])
        digest.update(buffer[:length])
    return digest.hexdigest()
