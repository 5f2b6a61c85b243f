"""External data: which files a model may name, and whether they hold what it says."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from validator.system.errors import Damage, ReadError
from validator.system.files import MAX_OPEN_FILES, SNIFF_BYTES, DataFile, resolve, stand_in
from validator.tensors.tensor import FileRange


class ExternalData:
    """The data files of one model, by location. Each is opened once."""

    def __init__(self, folder: Path, workspace: Path) -> None:
        self.folder, self.workspace = folder, workspace
        self.files: dict[str, DataFile | ReadError] = {}

    @property
    def paths(self) -> list[Path]:
        return [
            self.folder / location
            for location, file in self.files.items()
            if not (isinstance(file, ReadError) and file.damage is Damage.DATA_OUTSIDE)
        ]

    def close(self) -> None:
        for file in self.files.values():
            if isinstance(file, DataFile):
                file.close()

    def locate(self, entries: Mapping[str, str], nbytes: int) -> FileRange | ReadError:
        location = entries.get("location", "")
        location = posixpath.normpath(location) if location else ""
        if location not in self.files:
            try:
                self.files[location] = self._open(location)
            except ReadError as error:
                self.files[location] = ReadError(error.damage, error.message, location)
        file = self.files[location]
        if isinstance(file, ReadError):
            return file
        numbers = {key: entries.get(key, "").strip() or "0" for key in ("offset", "length")}
        for key, number in numbers.items():
            if not (number.isascii() and number.isdigit() and len(number) <= 20):
                return ReadError(Damage.PAYLOAD_SIZE, f"its external {key} is {number[:40]!r}, not a byte count")
        offset, length = int(numbers["offset"]), int(numbers["length"])
        if length and length != nbytes:
            return ReadError(Damage.PAYLOAD_SIZE, f"its external length is {length:,} bytes, not {nbytes:,}")
        if offset + nbytes > file.size:
            found = stand_in(file.read(0, min(file.size, SNIFF_BYTES)))
            if found and found[0] is Damage.HTML:
                return ReadError(*found, location)
            message = f"the file has {file.size:,} bytes, but the tensor ends at byte {offset + nbytes:,}"
            return ReadError(Damage.DATA_SHORT, message, location)
        return FileRange(file, offset)

    def _open(self, location: str) -> DataFile:
        windows = PureWindowsPath(location)  # knows both kinds of slash, and drives
        if not location or "\0" in location or windows.anchor or ".." in windows.parts:
            raise ReadError(Damage.DATA_OUTSIDE, "the location is not a path inside the model's folder")
        path = resolve(self.folder / location, self.folder, self.workspace)
        file = DataFile(path, location, keep_open=len(self.files) < MAX_OPEN_FILES)
        found = stand_in(file.read(0, file.size)) if file.size <= SNIFF_BYTES else None
        if found and found[0] is Damage.LFS_POINTER:
            file.close()
            raise ReadError(*found)
        return file
