"""External data: which files a model may name, and whether they hold what it says."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from validator.system.errors import Damage, ReadError
from validator.system.files import MAX_OPEN_FILES, SNIFF_BYTES, DataFile, resolve, stand_in
from validator.tensors.tensor import FileRange

# Twenty digits hold any 64-bit number.
_BYTE_COUNT = re.compile("[0-9]{1,20}")


class ExternalData:
    """The data files of one model, by location. Each is opened once."""

    def __init__(self, folder: Path, workspace: Path) -> None:
        self.folder = folder
        self.workspace = workspace
        self.files: dict[str, DataFile | ReadError] = {}

    @property
    def paths(self) -> list[Path]:
        """The files that the model names, present or not, less those that it may not name."""
        return [self.folder / location for location, file in self.files.items() if not _is_forbidden(file)]

    def close(self) -> None:
        for file in self.files.values():
            if isinstance(file, DataFile):
                file.close()

    def locate(self, entries: Mapping[str, str], nbytes: int) -> FileRange | ReadError:
        """Find a tensor's bytes from its `external_data` entries, or return the error that reading them will raise."""
        location = entries.get("location", "")
        if location:
            location = posixpath.normpath(location)
        file = self._file(location)
        if isinstance(file, ReadError):
            return file
        try:
            offset = _byte_count(entries, "offset")
            length = _byte_count(entries, "length")
        except ReadError as error:
            return error
        if length not in (0, nbytes):
            return ReadError(Damage.PAYLOAD_SIZE, f"its external length is {length:,} bytes, not {nbytes:,}")
        if offset + nbytes > file.size:
            return _too_short(file, location, needed=offset + nbytes)
        return FileRange(file, offset)

    def _file(self, location: str) -> DataFile | ReadError:
        if location not in self.files:
            try:
                self.files[location] = self._open(location)
            except ReadError as error:
                self.files[location] = ReadError(error.damage, error.message, location)
        return self.files[location]

    def _open(self, location: str) -> DataFile:
        if not _stays_inside(location):
            raise ReadError(Damage.DATA_OUTSIDE, "the location is not a path inside the model's folder")
        path = resolve(self.folder / location, self.folder, self.workspace)
        file = DataFile(path, location, keep_open=len(self.files) < MAX_OPEN_FILES)
        if file.size <= SNIFF_BYTES and (message := _placeholder(file, Damage.LFS_POINTER)):
            file.close()
            raise ReadError(Damage.LFS_POINTER, message)
        return file


def _is_forbidden(file: DataFile | ReadError) -> bool:
    return isinstance(file, ReadError) and file.damage is Damage.DATA_OUTSIDE


def _stays_inside(location: str) -> bool:
    if not location or "\0" in location:
        return False
    path = PureWindowsPath(location)  # knows both kinds of slash, and drives
    return not path.anchor and ".." not in path.parts


def _byte_count(entries: Mapping[str, str], key: str) -> int:
    digits = entries.get(key, "").strip()
    if not digits:
        return 0
    if not _BYTE_COUNT.fullmatch(digits):
        raise ReadError(Damage.PAYLOAD_SIZE, f"its external {key} is {digits[:40]!r}, not a byte count")
    return int(digits)


def _placeholder(file: DataFile, kind: Damage) -> str | None:
    """Describe the file if it is this kind of placeholder, which a failed download leaves in place of the data."""
    match stand_in(file.read(0, min(file.size, SNIFF_BYTES))):
        case (damage, message) if damage is kind:
            return message
    return None


def _too_short(file: DataFile, location: str, needed: int) -> ReadError:
    if message := _placeholder(file, Damage.HTML):
        return ReadError(Damage.HTML, message, location)
    message = f"the file has {file.size:,} bytes, but the tensor ends at byte {needed:,}"
    return ReadError(Damage.DATA_SHORT, message, location)
