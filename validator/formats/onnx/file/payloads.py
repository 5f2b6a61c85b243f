"""Finds the bytes of each TensorProto: in the message, elsewhere in the file, or in a data file."""

from __future__ import annotations

from collections.abc import Iterator
from io import BytesIO
from math import prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file import typed_fields
from validator.formats.onnx.file.external import ExternalData
from validator.formats.onnx.file.native import pb, text
from validator.formats.onnx.file.wire import Span
from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Shape
from validator.tensors.tensor import FileRange, Payload, Tensor

_EXTERNAL = pb.TensorProto.EXTERNAL
# Values. numpy cannot index an array of this many, even an empty one whose other axes multiply to it.
_IMPOSSIBLE_SIZE = 2**60
_LENGTH_BYTES = 4


def checked_name(name: str | bytes) -> str:
    """Return a name as text, or raise ReadError if it is too long."""
    if type(name) is str and len(name) <= limits.MAX_NAME_LENGTH:
        return name
    limits.enforce("the length of a name", len(name), limits.MAX_NAME_LENGTH)
    return text(name)


class _Header(NamedTuple):
    dtype: DType
    shape: Shape
    nbytes: int | None
    """None unless every axis has a positive size."""


class _Inline(NamedTuple):
    """Values that lie in the model's own file."""

    payload: bytes | Payload
    field: str
    length: int
    """In bytes for `raw_data`, and otherwise in entries."""


class TensorReader:
    def __init__(self, file: DataFile, external: ExternalData, spans: dict[str, Span]) -> None:
        self._file = file
        self._external = external
        self._spans = spans
        self._headers: dict[tuple[int, ...], _Header] = {}
        """By type code and dimensions. A deep model has few, and its tensors share them."""

    def read(self, proto: pb.TensorProto, name: str) -> Tensor:
        """Return the tensor. If its bytes are missing or wrong, it holds the error that reading them raises."""
        key = (proto.data_type, *proto.dims[:])
        header = self._headers.get(key)
        if header is None:
            header = self._headers[key] = _header(proto, name)
        dtype, shape, nbytes = header
        raw = proto.raw_data
        if raw and len(raw) == nbytes and proto.data_location != _EXTERNAL:
            return Tensor(name, dtype, shape, raw)
        return Tensor(name, dtype, shape, self._payload(proto, dtype, shape))

    def _payload(self, proto: pb.TensorProto, dtype: DType, shape: Shape) -> bytes | Payload | ReadError:
        span = self._spans.get(proto.doc_string)
        is_external = proto.data_location == _EXTERNAL
        entries = {}
        if is_external:
            entries = {text(entry.key): checked_name(entry.value) for entry in proto.external_data}
        if span or is_external:
            _mark_as_held_elsewhere(proto)
        if not _is_possible(shape):
            return ReadError(Damage.PAYLOAD_SIZE, f"no tensor can have its shape {list(shape)}")
        if not dtype.bits:
            if is_external:  # its length is unknown, but the file still belongs to the model
                self._external.locate({"location": entries.get("location", "")}, 0)
            return _joined_strings(proto)
        if is_external:
            return self._external.locate(entries, dtype.nbytes(prod(shape)))
        return _if_complete(self._inline(proto, dtype, span), dtype, shape)

    def _inline(self, proto: pb.TensorProto, dtype: DType, span: Span | None) -> _Inline:
        field = typed_fields.field_of(dtype)
        if span and span.field in ("raw_data", field):
            return self._on_disk(span, dtype)
        if proto.raw_data:
            return _Inline(proto.raw_data, "raw_data", len(proto.raw_data))
        entries = np.array(getattr(proto, field), typed_fields.ENTRY_TYPES[field])
        return _Inline(typed_fields.to_octets(entries, dtype).tobytes(), field, len(entries))

    def _on_disk(self, span: Span, dtype: DType) -> _Inline:
        if span.field == "raw_data":
            return _Inline(FileRange(self._file, span.offset), span.field, span.length)
        entry_type = np.dtype(typed_fields.ENTRY_TYPES[span.field])
        if entry_type.kind == "f":  # packed floats are laid out as `raw_data` is
            return _Inline(FileRange(self._file, span.offset), span.field, span.length // entry_type.itemsize)
        varints = typed_fields.Varints(self._file, span.offset, span.length, dtype)
        return _Inline(varints, span.field, len(varints))


def _header(proto: pb.TensorProto, name: str) -> _Header:
    dtype = dtypes.by_code(proto.data_type)
    shape = tuple(proto.dims)
    limits.enforce(f"the rank of {name}", len(shape), limits.MAX_RANK)
    if min(shape, default=1) <= 0:
        return _Header(dtype, shape, None)
    return _Header(dtype, shape, dtype.nbytes(prod(shape)))


def _is_possible(shape: Shape) -> bool:
    return min(shape, default=0) >= 0 and prod(filter(None, shape)) < _IMPOSSIBLE_SIZE


def _joined_strings(proto: pb.TensorProto) -> bytes:
    """Put each string after its length, so that two tensors of strings can be compared as bytes."""
    return b"".join(len(item).to_bytes(_LENGTH_BYTES, "little") + item for item in proto.string_data)


def _split_strings(joined: bytes) -> Iterator[bytes]:
    stream = BytesIO(joined)
    while length := stream.read(_LENGTH_BYTES):
        yield stream.read(int.from_bytes(length, "little"))


def as_proto(tensor: Tensor) -> pb.TensorProto:
    """Make a tensor's message anew. Bytes that are not in memory are marked as held elsewhere."""
    proto = pb.TensorProto(name=tensor.name, data_type=tensor.dtype.code, dims=tensor.shape)
    if not isinstance(tensor.payload, bytes):
        _mark_as_held_elsewhere(proto)
    elif tensor.dtype is dtypes.STRING:
        proto.string_data.extend(_split_strings(tensor.payload))
    else:
        proto.raw_data = tensor.payload
    return proto


def _mark_as_held_elsewhere(proto: pb.TensorProto) -> None:
    proto.ClearField("doc_string")
    proto.ClearField("external_data")
    proto.data_location = _EXTERNAL
    proto.external_data.add(key="location", value="#")


def _if_complete(found: _Inline, dtype: DType, shape: Shape) -> bytes | Payload | ReadError:
    size = prod(shape)
    if found.field == "raw_data":
        needed = dtype.nbytes(size)
        unit = "bytes"
    else:
        needed = typed_fields.entry_count(dtype, size)
        unit = "entries"
    if found.length == needed:
        return found.payload
    message = f"its {found.field} has {found.length:,} {unit}, but {dtype.name} {list(shape)} takes {needed:,}"
    if dtype.bits < 8 and found.length == size:
        message += f": the values are stored one a byte instead of {dtype.bits} bits each"
    return ReadError(Damage.PAYLOAD_SIZE, message)
