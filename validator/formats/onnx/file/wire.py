"""Copies a model's protobuf bytes without its large payloads, noting where each lies in the file.

The encoding is that of https://protobuf.dev/programming-guides/encoding/, and the field numbers are onnx.proto's.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile

# Bytes. Smaller messages are copied unread, which is much faster than entering them.
LARGE = 4096
# Bytes read at a time. Little is read inside a tensor, where the next field is likely to be the payload.
WINDOW = 2**16
_TENSOR_WINDOW = 512
# Bytes of a field's tag and length, each a varint of ten at most.
_LONGEST_HEADER = 20

VARINT = 0
DELIMITED = 2
_FIXED_LENGTHS = {1: 8, 5: 4}

# For each message, the fields that can lead to a tensor.
_LEADS_TO = {
    "model": {7: "main graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "main graph": {1: "node", 5: "tensor", 15: "sparse"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_SET_APART = ("main graph", 5)
_PAYLOADS = {4: "float_data", 5: "int32_data", 7: "int64_data", 9: "raw_data", 10: "double_data", 11: "uint64_data"}
_DOC_STRING = 12
# The tags of ModelProto's strings and messages. A file that ends inside one of these was cut short.
_MODEL_TAGS = {number << 3 | DELIMITED for number in (2, 3, 4, 6, 7, 8, 14, 20, 25, 26)}
# A tensor has a few fields and one for each dimension. More are unpacked values, which the parser takes.
_TENSOR_FIELDS = 256
# A field takes two bytes or more, so a file of nothing but tiny fields would keep Python busy for minutes.
_MAX_FIELDS = 2 * (limits.MAX_NODES + limits.MAX_TENSORS)


class Span(NamedTuple):
    """A payload that was left in the file."""

    field: str
    offset: int
    length: int


class Stripped(NamedTuple):
    data: bytes
    """A ModelProto without the initializers of its main graph."""
    initializers: list[bytes]
    """Those, as GraphProtos of some tens of kilobytes. Parsed all at once, they would take several times their size."""
    spans: dict[str, Span]
    """By the `doc_string` that stands in each stripped tensor. No file can guess those."""


class _Field(NamedTuple):
    number: int
    start: int
    body_start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.body_start


def strip(file: DataFile) -> Stripped:
    stripper = _Stripper(file)
    data = stripper.message("model", 0, file.size, depth=0)
    return Stripped(data, stripper.initializers, stripper.spans)


class _Stripper:
    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.initializers: list[bytes] = []
        self.spans: dict[str, Span] = {}
        self._secret = os.urandom(8).hex()
        self._bytes_copied = 0
        self._fields_seen = 0

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        # The main graph is the second message down, and each subgraph is three more: node, attribute, graph.
        limits.enforce("the nesting of subgraphs", (depth - 2) // 3, limits.MAX_NESTING)
        if kind == "tensor":
            return self._tensor(start, end)
        inner_kinds = _LEADS_TO[kind]
        min_length = 1 if kind == "model" else LARGE
        kept: list[bytes] = []
        parts = kept
        copied_to = start
        for field in self._fields(start, end, min_length, WINDOW):
            self._copy_into(parts, copied_to, field.start)
            copied_to = field.start
            parts = self.initializers if (kind, field.number) == _SET_APART else kept
            if field.number in inner_kinds and field.length >= min_length:
                inner = self.message(inner_kinds[field.number], field.body_start, field.end, depth + 1)
                parts.append(_delimited(field.number, inner))
                copied_to = field.end
        self._copy_into(parts, copied_to, end)
        return b"".join(kept)

    def _copy_into(self, parts: list[bytes], start: int, end: int) -> None:
        if end > start:
            parts.append(self._copy(start, end))

    def _tensor(self, start: int, end: int) -> bytes:
        payloads = []
        for count, field in enumerate(self._fields(start, end, min_length=0, window_size=_TENSOR_WINDOW)):
            if count > _TENSOR_FIELDS:
                return self._copy(start, end)
            if field.number in _PAYLOADS:
                payloads.append(field)
        if len(payloads) != 1 or payloads[0].length < LARGE // 2:
            return self._copy(start, end)
        payload = payloads[0]
        key = f"{self._secret}{len(self.spans)}"
        self.spans[key] = Span(_PAYLOADS[payload.number], payload.body_start, payload.length)
        return self._copy(start, payload.start) + self._copy(payload.end, end) + _delimited(_DOC_STRING, key.encode())

    def _copy(self, start: int, end: int) -> bytes:
        self._bytes_copied += end - start
        limits.enforce("the size in bytes of the model without its weights", self._bytes_copied, limits.MAX_GRAPH_BYTES)
        return self.file.read(start, end - start)

    def _fields(self, start: int, end: int, min_length: int, window_size: int) -> Iterator[_Field]:
        """Yield the fields of a message whose bodies have at least `min_length` bytes, and those that start a run.

        A run is a series of fields of one number within one window.
        """
        is_model = start == 0
        window = b""
        window_start = window_end = position = start
        count = 0
        run_tag = None
        while position < end:
            if position + _LONGEST_HEADER > window_end and window_end < end:
                limits.enforce("the number of fields", self._fields_seen + count, _MAX_FIELDS)
                window = self.file.read(position, min(window_size, end - position))
                window_start = position
                window_end = position + len(window)
                run_tag = None
            try:
                tag, length, body_offset = _read_header(window, position - window_start)
            except IndexError:
                raise self._failure(position, needed=end + 1, may_be_cut=is_model) from None
            except ValueError:
                raise _malformed(position) from None
            body_start = window_start + body_offset
            field_end = body_start + length
            if field_end > end:
                raise self._failure(position, needed=field_end, may_be_cut=is_model and tag in _MODEL_TAGS)
            if length >= min_length or tag != run_tag:
                yield _Field(tag >> 3, position, body_start, field_end)
            run_tag = tag
            position = field_end
            count += 1
        self._fields_seen += count

    def _failure(self, position: int, needed: int, *, may_be_cut: bool) -> ReadError:
        """Tell a file that was cut short from one that is no model: the first has a sound field before the cut."""
        if position == 0 or not may_be_cut:
            return _malformed(position)
        message = f"the file is truncated: it ends after {self.file.size:,} bytes, of at least {needed:,}"
        return ReadError(Damage.TRUNCATED, message)


def _malformed(position: int) -> ReadError:
    return ReadError(Damage.MALFORMED, f"it is not an ONNX model: no valid protobuf at byte {position:,}")


def _read_header(window: bytes, offset: int) -> tuple[int, int, int]:
    """Return a field's tag, the length of its body, and the body's offset. A varint counts as part of the header.

    Raises IndexError if the window ends first, and ValueError if this is no field. Most tags and lengths take one
    byte, and are read without a call.
    """
    tag = window[offset]
    offset += 1
    if tag > 0x7F:
        tag, offset = _read_varint(window, offset - 1)
    wire_type = tag & 7
    if wire_type == DELIMITED:
        length = window[offset]
        offset += 1
        if length > 0x7F:
            length, offset = _read_varint(window, offset - 1)
    elif wire_type == VARINT:
        length = 0
        _, offset = _read_varint(window, offset)
    elif wire_type in _FIXED_LENGTHS:
        length = _FIXED_LENGTHS[wire_type]
    else:
        raise ValueError(f"wire type {wire_type}")
    if tag >> 3 == 0:
        raise ValueError("field number 0")
    return tag, length, offset


def _read_varint(window: bytes, offset: int) -> tuple[int, int]:
    """Return a varint's value and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = window[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
    raise ValueError("a varint of more than ten bytes")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _delimited(number: int, body: bytes) -> bytes:
    return _varint(number << 3 | DELIMITED) + _varint(len(body)) + body
