"""The header of one GGUF file, as https://github.com/ggml-org/ggml/blob/master/docs/gguf.md lays it out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from validator.formats.gguf.file.cursor import Budget, Counted, Cursor
from validator.formats.gguf.file.metadata import Metadata, Value, ValueType, locate_value
from validator.formats.gguf.file.tensor_info import TensorInfo, without_leading_ones
from validator.formats.gguf.file.types import by_code
from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile
from validator.tensors.lazy import Shape

MAGIC = b"GGUF"
VERSIONS = (2, 3)
# The format reached version 3 in 2023. The next few numbers may yet be given out; any other is damage.
FUTURE_VERSIONS = (4, 5)
DEFAULT_ALIGNMENT = 32


@dataclass(frozen=True)
class Header:
    """Of a version from the future, only the version is known."""

    file: DataFile
    version: int
    is_big_endian: bool
    metadata: Metadata
    repeated_keys: tuple[str, ...] = ()
    tensors: tuple[TensorInfo, ...] = ()
    alignment: int = DEFAULT_ALIGNMENT
    data_start: int = 0

    @property
    def is_too_new(self) -> bool:
        return self.version in FUTURE_VERSIONS


class _Declared(NamedTuple):
    """A tensor's entry, whose offset counts from a data section that starts only after the last entry."""

    name: str
    shape: Shape
    type_code: int
    offset: int


def read_header(file: DataFile, budget: Budget) -> Header:
    cursor = Cursor(file, budget)
    version = _read_version(cursor)
    is_big_endian = cursor.byte_order == ">"
    if version in FUTURE_VERSIONS:
        return Header(file, version, is_big_endian, Metadata({}))

    tensor_count, key_count = cursor.unpack("QQ")
    budget.spend(Counted.TENSORS, tensor_count)
    budget.spend(Counted.KEYS, key_count)
    metadata, repeated_keys = _read_metadata(cursor, key_count)
    entries = [_read_tensor_entry(cursor) for _ in range(tensor_count)]
    alignment = _alignment(metadata, file)
    data_start = round_up(cursor.position, alignment)
    tensors = [
        TensorInfo(
            name=entry.name,
            type=by_code(entry.type_code),
            shape=without_leading_ones(entry.shape),
            declared_rank=len(entry.shape),
            file=file,
            offset=entry.offset,
            start=data_start + entry.offset,
            is_big_endian=is_big_endian,
        )
        for entry in entries
    ]
    return Header(file, version, is_big_endian, metadata, repeated_keys, _mark_overlaps(tensors), alignment, data_start)


def round_up(size: int, alignment: int) -> int:
    return size + -size % alignment


def _read_version(cursor: Cursor) -> int:
    """Check the magic and read the version, which also tells the cursor the file's byte order."""
    file = cursor.file
    magic = file.read(0, min(len(MAGIC), file.size))
    if not MAGIC.startswith(magic):
        raise ReadError(Damage.MALFORMED, f"the file starts with {magic!r}, not with the magic {MAGIC!r}", file.name)
    cursor.skip(len(MAGIC))
    stored = cursor.take(4)
    version = int.from_bytes(stored, "little")
    if version and stored.startswith(b"\0\0"):
        version = int.from_bytes(stored, "big")
        cursor.byte_order = ">"
    if version not in VERSIONS + FUTURE_VERSIONS:
        raise ReadError(Damage.MALFORMED, f"its GGUF version is {version}, but llama.cpp loads only 2 and 3", file.name)
    return version


def _read_metadata(cursor: Cursor, key_count: int) -> tuple[Metadata, tuple[str, ...]]:
    """Locate each key's first value, and list the keys that come again."""
    values: dict[str, Value] = {}
    repeated = []
    for _ in range(key_count):
        key = cursor.name(cursor.uint64())
        try:
            value = locate_value(cursor)
            limits.enforce("the size of the header", cursor.position, limits.MAX_GRAPH_BYTES)
        except ReadError as error:
            raise ReadError(error.damage, f"in the value of {key}, {error.message}", cursor.file.name) from None
        if key in values:
            repeated.append(key)
        else:
            values[key] = value
    return Metadata(values), tuple(repeated)


def _read_tensor_entry(cursor: Cursor) -> _Declared:
    name = cursor.name(cursor.uint64())
    rank = cursor.uint32()
    limits.enforce(f"the rank of {name}", rank, limits.MAX_RANK)
    *dims, type_code, offset = cursor.unpack(f"{rank}QIQ")
    shape = tuple(reversed(dims))
    if prod(max(size, 1) for size in shape) >= 2**63:
        message = f"the shape of {name}, {list(shape)}, does not fit in 64 bits"
        raise ReadError(Damage.MALFORMED, message, cursor.file.name)
    return _Declared(name, shape, type_code, offset)


def _alignment(metadata: Metadata, file: DataFile) -> int:
    value = metadata.get("general.alignment")
    if value is None:
        return DEFAULT_ALIGNMENT
    alignment = metadata.integer("general.alignment")
    if alignment is None:
        found = value.type_name
    elif value.item_type is ValueType.UINT32 and alignment.bit_count() == 1:
        return alignment
    else:
        found = f"the {value.type_name} {alignment}"
    raise ReadError(Damage.MALFORMED, f"general.alignment is {found}, but must be a UINT32 power of two", file.name)


def _mark_overlaps(tensors: list[TensorInfo]) -> tuple[TensorInfo, ...]:
    """Note on each tensor that starts inside another which one that is. The order stays."""
    marked = list(tensors)
    previous_name = ""
    previous_end = 0
    for index in sorted(range(len(tensors)), key=lambda index: tensors[index].start):
        tensor = tensors[index]
        if tensor.size and tensor.start < previous_end:
            marked[index] = replace(tensor, overlaps=previous_name)
        elif tensor.nbytes and not tensor.is_truncated:
            previous_name = tensor.name
            previous_end = tensor.start + tensor.nbytes
    return tuple(marked)
