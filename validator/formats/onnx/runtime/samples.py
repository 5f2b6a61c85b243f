"""Sample inputs that the user gives. The files may come from a pull request."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.file.native import pb, text
from validator.system.errors import ReadError, UsageError
from validator.system.files import open_model_file
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Array

# For all samples together, unpacked: they go to the temporary folder, and an archive can inflate a thousandfold.
MAX_INPUT_BYTES = 4 * 2**30
_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_BAD_FILE = (OSError, ValueError, TypeError, KeyError, EOFError, RuntimeError, OverflowError)

Sample = dict[str, Array]


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    """A dynamic axis is its name, which may be empty. None if not even the rank is stated."""

    @property
    def can_be_fed(self) -> bool:
        """It is a tensor of a type that numpy has."""
        return self.dtype is dtypes.STRING or (self.dtype.bits >= 8 and not self.dtype.narrow)


def required_inputs(model: OnnxModel) -> list[Input]:
    """Those that have no initializer to fall back on, and are not optional."""
    found = []
    for value, info in zip(model.graph.inputs, model.proto.graph.input, strict=True):
        if value.tensor is None and not value.is_sparse and not info.type.HasField("optional_type"):
            stated = info.type.tensor_type
            shape = tuple(
                dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param)
                for dim in stated.shape.dim
            )
            found.append(
                Input(value.name, dtypes.by_code(stated.elem_type), shape if stated.HasField("shape") else None)
            )
    return found


def fitted(given: Mapping[str, Any], inputs: Sequence[Input], label: str) -> Sample:
    """The arrays that the model takes, in its types. Others, such as labels, are left out."""
    if not any(wanted.name in given for wanted in inputs):  # numpy's names for arrays saved without any
        given = {**given, **{want.name: given[key] for i, want in enumerate(inputs) if (key := f"arr_{i}") in given}}
    sample = {}
    for name, dtype, shape in inputs:
        if name not in given:
            held = ", ".join(map(repr, list(given)[:8])) or "nothing"
            raise UsageError(f"{label} has no array for the input {name!r}; it holds {held}.")
        array = np.asarray(given[name])
        if shape is not None and (
            array.ndim != len(shape)
            or any(isinstance(n, int) and n != m for n, m in zip(shape, array.shape, strict=True))
        ):
            raise UsageError(
                f"{label} gives {name!r} the shape {list(array.shape)}, but the model takes {list(shape)}."
            )
        if dtype is dtypes.STRING:
            sample[name] = array.astype(str)
            continue
        cast = array.astype(bool if dtype is dtypes.BOOL else dtype.numpy) if array.dtype.kind in "biuf" else None
        if cast is None or not (dtype.is_float or np.array_equal(cast, array)):
            raise UsageError(f"{label} gives {name!r} values of type {array.dtype}, which do not fit {dtype.name}.")
        sample[name] = cast
    return sample


def read_samples(path: Path, inputs: Sequence[Input], workspace: Path) -> Iterator[Sample]:
    """An .npz, a folder of them, a folder of test_data_set_N folders, or one of those. Raises UsageError."""
    reader, current = _Reader(workspace), path
    try:
        found = [path]
        if path.is_dir():
            found = _numbered(path, r".*\.npz") or _numbered(path, r"test_data_set_\d+") or found
        for current in found:
            given = reader.tensors(current, inputs) if current.is_dir() else reader.archive(current)
            yield fitted(given, inputs, current.as_posix())
    except UsageError:
        raise
    except (*_BAD_FILE, ReadError, DecodeError, zipfile.BadZipFile, zlib.error) as error:
        why = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise UsageError(f"{current.as_posix()} cannot be read as sample inputs: {why}.") from None


def _numbered(folder: Path, pattern: str) -> list[Path]:
    """The entries that match, with 2 before 10."""
    found = [entry for entry in folder.iterdir() if re.fullmatch(pattern, entry.name) and entry.name[0] != "."]
    return sorted(found, key=lambda entry: (re.sub(r"\d+", lambda run: run[0].zfill(20), entry.name), entry.name))


class _Reader:
    def __init__(self, workspace: Path) -> None:
        self.workspace, self.left = workspace, MAX_INPUT_BYTES

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise ValueError(f"the samples unpack to more than {MAX_INPUT_BYTES // 2**30} GiB")

    def checked(self, path: Path) -> Path:
        """Where it really is, if that is a regular file that we may read and no stand-in for one."""
        file = open_model_file(path, self.workspace)
        file.close()
        return file.path

    def archive(self, path: Path) -> Sample:
        arrays = {}
        with zipfile.ZipFile(self.checked(path)) as archive:
            for entry in archive.infolist():
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate unbounded
                    raise ValueError(f"{entry.filename!r} is compressed in a way that numpy does not use")
                self.spend(entry.file_size)
                with archive.open(entry) as file:
                    shape, fortran, dtype = _HEADERS[np.lib.format.read_magic(file)](file)
                    if dtype.hasobject:
                        raise ValueError(f"{entry.filename!r} holds pickled objects, which are never loaded")
                    size = prod(shape) * dtype.itemsize
                    if min(shape, default=0) < 0 or not dtype.itemsize or size != entry.file_size - file.tell():
                        raise ValueError(f"the size of {entry.filename!r} does not fit its shape {list(shape)}")
                    array = np.frombuffer(file.read(size), dtype).reshape(shape, order="F" if fortran else "C")
                arrays[entry.filename.removesuffix(".npy")] = array
        return arrays

    def tensors(self, folder: Path, inputs: Sequence[Input]) -> Sample:
        from onnx import TensorProto, numpy_helper

        arrays, names = {}, [wanted.name for wanted in inputs]
        paths = _numbered(folder, r"input_\d+\.pb")
        if not paths:
            raise ValueError("it holds no .npz file, test_data_set_N folder or input_N.pb file")
        for index, path in enumerate(map(self.checked, paths)):
            self.spend(path.stat().st_size)
            proto = TensorProto.FromString(path.read_bytes())
            if proto.data_location == pb.TensorProto.EXTERNAL:
                raise ValueError(f"{paths[index].name} keeps its data in another file")
            name = proto.name if proto.name in names or index >= len(names) else names[index]
            arrays[name] = numpy_helper.to_array(proto)
        return arrays
