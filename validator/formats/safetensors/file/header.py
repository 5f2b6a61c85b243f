"""One safetensors file: the length of a JSON header, the header, and the tensors' bytes without gaps.

The format is described at https://github.com/huggingface/safetensors#format.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from validator.system import limits
from validator.system.documents import MAX_JSON_BYTES, JsonObject, parse_object
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Shape
from validator.tensors.tensor import FileRange, Tensor

LENGTH_BYTES = 8
METADATA_KEY = "__metadata__"
# Sizes and offsets are unsigned 64-bit integers in the reference implementation.
MAX_SIZE = 2**64 - 1

DTYPES: dict[str, DType] = {
    "BOOL": dtypes.BOOL,
    "U8": dtypes.UINT8,
    "I8": dtypes.INT8,
    "U16": dtypes.UINT16,
    "I16": dtypes.INT16,
    "U32": dtypes.UINT32,
    "I32": dtypes.INT32,
    "U64": dtypes.UINT64,
    "I64": dtypes.INT64,
    "F4": dtypes.FLOAT4E2M1,
    "F6_E2M3": dtypes.FLOAT6E2M3,
    "F6_E3M2": dtypes.FLOAT6E3M2,
    "F8_E4M3": dtypes.FLOAT8E4M3FN,
    "F8_E4M3FNUZ": dtypes.FLOAT8E4M3FNUZ,
    "F8_E5M2": dtypes.FLOAT8E5M2,
    "F8_E5M2FNUZ": dtypes.FLOAT8E5M2FNUZ,
    "F8_E8M0": dtypes.FLOAT8E8M0,
    "F16": dtypes.FLOAT16,
    "BF16": dtypes.BFLOAT16,
    "F32": dtypes.FLOAT,
    "F64": dtypes.DOUBLE,
    "C64": dtypes.COMPLEX64,
}
_SPELLINGS = {dtype.name: spelling for spelling, dtype in DTYPES.items()}


def spelling(dtype: DType) -> str:
    """Name a type as a safetensors header does."""
    return _SPELLINGS.get(dtype.name, dtype.name)


def describe(tensor: Tensor) -> str:
    return f"{spelling(tensor.dtype)} {list(tensor.shape)}"


@dataclass(frozen=True)
class Header:
    file: DataFile
    tensors: dict[str, Tensor]
    """In the order of their bytes. One that cannot be read holds the reason as its payload."""
    unclaimed_bytes: int
    """Bytes between or after the tensors. The safetensors package refuses a file that has any."""
    metadata: Mapping[str, str]


class _Entry(NamedTuple):
    """Sorts by place in the file. The offsets count from the end of the header."""

    start: int
    stop: int
    name: str
    dtype: DType
    shape: Shape


def read_header(file: DataFile) -> Header:
    """Read a file's header, or raise ReadError. No tensor's bytes are read."""
    length = _header_length(file)
    try:
        text = file.read(LENGTH_BYTES, length).decode()
    except UnicodeDecodeError:
        raise ReadError(Damage.MALFORMED, "the header is not UTF-8 text") from None
    document = parse_object(text, "the header", _without_repeated_keys)
    metadata = _checked_metadata(document.pop(METADATA_KEY, None))
    entries = sorted(_entry(name, fields) for name, fields in document.items())
    return _place(entries, file, metadata, data_start=LENGTH_BYTES + length)


def _header_length(file: DataFile) -> int:
    start = file.read(0, LENGTH_BYTES + 1)
    if start[LENGTH_BYTES:] not in b"{ \t\r\n":
        raise ReadError(Damage.MALFORMED, "it is not a safetensors file: no JSON header follows the first 8 bytes")
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    limits.enforce("the header's size in bytes", length, MAX_JSON_BYTES)
    return length


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ReadError(Damage.MALFORMED, f"the header lists {repeated[:200]} twice")
    return fields


def _checked_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ReadError(Damage.MALFORMED, f"the header's {METADATA_KEY} does not map text to text")
    return metadata


def _entry(name: str, fields: object) -> _Entry:
    limits.enforce("the length of a tensor's name", len(name), limits.MAX_NAME_LENGTH)
    if not name.isprintable() and name.encode(errors="replace").decode() != name:
        raise ReadError(Damage.MALFORMED, f"the tensor name {name!a} is not valid Unicode")
    match fields:
        case {"dtype": str(type_name), "shape": list(shape), "data_offsets": [start, stop]}:
            limits.enforce("a tensor's rank", len(shape), limits.MAX_RANK)
            if all(map(_is_size, (start, stop, *shape))) and start <= stop:
                return _Entry(start, stop, name, _dtype(type_name), tuple(shape))
    raise ReadError(Damage.MALFORMED, f"the header has no valid dtype, shape and data_offsets for {name}")


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value <= MAX_SIZE


def _dtype(name: str) -> DType:
    """Look up a type. An unknown one has no width, so its tensors cannot be read."""
    return DTYPES.get(name) or dtypes.by_code(0)._replace(name=name[:40])


def _place(entries: list[_Entry], file: DataFile, metadata: Mapping[str, str], data_start: int) -> Header:
    """Give each tensor its bytes, unless they lie outside the file or belong to an earlier tensor."""
    tensors: dict[str, Tensor] = {}
    available = file.size - data_start
    previous: _Entry | None = None
    claimed = 0
    for entry in entries:
        problem = _problem(entry, previous, available, file.name)
        payload = problem or FileRange(file, data_start + entry.start)
        tensors[entry.name] = Tensor(entry.name, entry.dtype, entry.shape, payload)
        claimed += entry.stop - entry.start
        if problem is None and entry.stop > entry.start:
            previous = entry
    return Header(file, tensors, max(0, available - claimed), metadata)


def _problem(entry: _Entry, previous: _Entry | None, available: int, file_name: str) -> ReadError | None:
    length = entry.stop - entry.start
    if entry.stop > available:
        return ReadError(Damage.TRUNCATED, f"{file_name} ends before this tensor does", file_name)
    if previous and entry.start < previous.stop:  # or a small file could be read once for each of its tensors
        return ReadError(Damage.MALFORMED, f"its bytes overlap those of {previous.name}", file_name)
    if not entry.dtype.bits:
        return ReadError(Damage.UNREADABLE, f"its type {entry.dtype.name} is not known", file_name)
    if prod(entry.shape) * entry.dtype.bits != 8 * length:
        message = f"{length:,} bytes do not fit {spelling(entry.dtype)} {list(entry.shape)}"
        return ReadError(Damage.PAYLOAD_SIZE, message, file_name)
    return None
