"""Sample inputs that the user gives. The files may come from a pull request."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import DTypeLike

from validator.report import first_few
from validator.system.errors import ReadError, UsageError
from validator.system.files import open_model_file
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Array, Shape

# For all samples together, unpacked: they go to the temporary folder, and an archive can inflate a thousandfold.
MAX_INPUT_BYTES = 4 * 2**30
_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_BAD_FILE = (OSError, ValueError, TypeError, KeyError, EOFError, RuntimeError, OverflowError)
_CACHE_INPUT = re.compile("past|cache", re.IGNORECASE)

Sample = dict[str, Array]


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    """A dynamic axis is its name, which may be empty. None if not even the rank is stated."""

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    @property
    def numpy_type(self) -> DTypeLike:
        if self.dtype is dtypes.BOOL:
            return bool
        return self.dtype.numpy

    @property
    def can_be_fed(self) -> bool:
        """It is a tensor of a type that numpy has."""
        return self.dtype is dtypes.STRING or (self.dtype.bits >= 8 and not self.dtype.narrow)

    @property
    def is_mask(self) -> bool:
        return "mask" in self.name.lower()

    @property
    def is_cache(self) -> bool:
        """It holds the keys or values of earlier tokens."""
        return _CACHE_INPUT.search(self.name) is not None

    @property
    def is_own_cache(self) -> bool:
        """It holds the keys or values of a decoder's own tokens, and not those of an encoder's."""
        return self.is_cache and self.rank > 2 and not self.is_from_encoder

    @property
    def is_from_encoder(self) -> bool:
        return "encoder" in self.name

    @property
    def is_type_ids(self) -> bool:
        return any(word in self.name.lower() for word in ("type", "segment"))

    def accepts(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        return all(isinstance(dim, str) or dim == length for dim, length in zip(self.shape, shape, strict=True))


def as_sample(given: Mapping[str, Any], inputs: Sequence[Input], label: str) -> Sample:
    """Pick the arrays that the model takes, and cast them to its types. Others, such as labels, are left out."""
    arrays = dict(given)
    if not any(wanted.name in given for wanted in inputs):
        for index, wanted in enumerate(inputs):
            if f"arr_{index}" in given:  # numpy's name for an array that was saved without one
                arrays[wanted.name] = given[f"arr_{index}"]
    for wanted in inputs:
        if wanted.name not in arrays:
            held = first_few([repr(name) for name in given], 8) if given else "nothing"
            raise UsageError(f"{label} has no array for the input {wanted.name!r}; it holds {held}.")
    return {wanted.name: _cast(np.asarray(arrays[wanted.name]), wanted, label) for wanted in inputs}


def _cast(array: Array, wanted: Input, label: str) -> Array:
    gives = f"{label} gives {wanted.name!r}"
    if not wanted.accepts(array.shape):
        raise UsageError(f"{gives} the shape {list(array.shape)}, but the model takes {list(wanted.shape or ())}.")
    if wanted.dtype is dtypes.STRING:
        return array.astype(str)
    if array.dtype.kind in "biuf":
        cast = array.astype(wanted.numpy_type)
        if wanted.dtype.is_float or np.array_equal(cast, array):
            return cast
    raise UsageError(f"{gives} values of type {array.dtype}, which do not fit {wanted.dtype.name}.")


def read_samples(path: Path, inputs: Sequence[Input], workspace: Path) -> Iterator[Sample]:
    """Read an .npz, a folder of them, a folder of test_data_set_N folders, or one of those. Raises UsageError."""
    reader = _Reader(workspace)
    current = path
    try:
        for current in _sample_paths(path):
            given = reader.test_data_set(current, inputs) if current.is_dir() else reader.archive(current)
            yield as_sample(given, inputs, current.as_posix())
    except UsageError:
        raise
    except (*_BAD_FILE, ReadError, DecodeError, zipfile.BadZipFile, zlib.error) as error:
        raise unreadable_inputs(current, getattr(error, "strerror", None) or error) from None


def unreadable_inputs(path: Path, cause: object) -> UsageError:
    return UsageError(f"{path.as_posix()} cannot be read as sample inputs: {str(cause).rstrip('.')}.")


def _sample_paths(path: Path) -> list[Path]:
    if path.is_dir():
        for pattern in (r".*\.npz", r"test_data_set_\d+"):
            if found := _numbered(path, pattern):
                return found
    return [path]


def _numbered(folder: Path, pattern: str) -> list[Path]:
    """List the entries that match, with 2 before 10."""
    visible = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    found = [entry for entry in visible if re.fullmatch(pattern, entry.name, re.IGNORECASE)]
    return sorted(found, key=lambda entry: (re.sub(r"\d+", lambda run: run[0].zfill(20), entry.name), entry.name))


class _Reader:
    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._bytes_left = MAX_INPUT_BYTES

    def archive(self, path: Path) -> Sample:
        real_path = self._real_path(path)
        if not zipfile.is_zipfile(real_path):
            raise ValueError("it is not a zip file, as an .npz is; a file of text must be named .txt or .jsonl")
        with zipfile.ZipFile(real_path) as archive:
            return {entry.filename.removesuffix(".npy"): self._array(archive, entry) for entry in archive.infolist()}

    def test_data_set(self, folder: Path, inputs: Sequence[Input]) -> Sample:
        from onnx import TensorProto, numpy_helper

        paths = _numbered(folder, r"input_\d+\.pb")
        if not paths:
            raise ValueError("it holds no .npz file, test_data_set_N folder or input_N.pb file")
        names = [wanted.name for wanted in inputs]
        arrays = {}
        for index, path in enumerate(paths):
            real_path = self._real_path(path)
            self._spend(real_path.stat().st_size)
            proto = TensorProto.FromString(real_path.read_bytes())
            if proto.data_location == TensorProto.EXTERNAL:
                raise ValueError(f"{path.name} keeps its data in another file")
            name = proto.name
            if name not in names and index < len(names):
                name = names[index]
            arrays[name] = numpy_helper.to_array(proto)
        return arrays

    def _array(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate unbounded
            raise ValueError(f"{entry.filename!r} is compressed in a way that numpy does not use")
        self._spend(entry.file_size)
        with archive.open(entry) as file:
            shape, fortran_order, dtype = _HEADERS[np.lib.format.read_magic(file)](file)
            if dtype.hasobject:
                raise ValueError(f"{entry.filename!r} holds pickled objects, which are never loaded")
            size = prod(shape) * dtype.itemsize
            is_possible = min(shape, default=0) >= 0 and dtype.itemsize > 0
            if not is_possible or size != entry.file_size - file.tell():
                raise ValueError(f"the size of {entry.filename!r} does not fit its shape {list(shape)}")
            return np.frombuffer(file.read(size), dtype).reshape(shape, order="F" if fortran_order else "C")

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ValueError(f"the samples unpack to more than {MAX_INPUT_BYTES // 2**30} GiB")

    def _real_path(self, path: Path) -> Path:
        """Return where a file really is, if that is a regular file that we may read and no stand-in for one."""
        with closing(open_model_file(path, self._workspace)) as file:
            return file.path
