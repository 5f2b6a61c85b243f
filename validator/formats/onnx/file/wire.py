"""Copies a model's protobuf bytes without its large payloads, noting where each lies in the file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile

# Smaller fields are copied unread, which is much faster than entering them.
LARGE = 4096
WINDOW = 2**16
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

# For each message, the fields that can lead to a tensor. The numbers are those of onnx.proto.
_LEADS_TO = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_PAYLOADS = {4: "float_data", 5: "int32_data", 7: "int64_data", 9: "raw_data", 10: "double_data", 11: "uint64_data"}
_DOC_STRING = 12
_MODEL_DELIMITED = {2, 3, 4, 6, 7, 8, 14, 20, 25, 26}
# A tensor has a few fields and one for each dimension. More are unpacked values, which the parser takes.
_TENSOR_FIELDS = 256
# A field takes two bytes or more, so a file of nothing but tiny fields would keep Python busy for minutes.
_MAX_FIELDS = 2 * (limits.MAX_NODES + limits.MAX_TENSORS)


class Span(NamedTuple):
    field: str
    offset: int
    length: int


class Stripped(NamedTuple):
    """`spans` is keyed by the `doc_string` that stands in each stripped tensor; no file can guess those."""

    data: bytes
    spans: dict[str, Span]


def strip(file: DataFile) -> Stripped:
    walker = _Walker(file)
    return Stripped(walker.message("model", 0, file.size, 0), walker.spans)


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def _delimited(number: int, body: bytes) -> bytes:
    return _varint(number << 3 | DELIMITED) + _varint(len(body)) + body


class _Walker:
    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.spans: dict[str, Span] = {}
        self.token = os.urandom(8).hex()
        self.copied = 0
        self.visited = 0

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        limits.enforce("the nesting of subgraphs", (depth - 2) // 3, limits.MAX_NESTING)
        if kind == "tensor":
            return self.tensor(start, end)
        leads, parts, kept = _LEADS_TO[kind], [], start
        for number, head, body, stop in self.fields(start, end, LARGE, top=not depth):
            if number in leads:
                inner = self.message(leads[number], body, stop, depth + 1)
                parts += [self.copy(kept, head), _delimited(number, inner)]
                kept = stop
        return b"".join([*parts, self.copy(kept, end)])

    def tensor(self, start: int, end: int) -> bytes:
        payloads = []
        for count, field in enumerate(self.fields(start, end, 0)):
            if count > _TENSOR_FIELDS:
                return self.copy(start, end)
            if field[0] in _PAYLOADS:
                payloads.append(field)
        if len(payloads) != 1 or payloads[0][3] - payloads[0][2] < LARGE // 2:
            return self.copy(start, end)
        number, head, body, stop = payloads[0]
        key = f"{self.token}{len(self.spans)}"
        self.spans[key] = Span(_PAYLOADS[number], body, stop - body)
        return self.copy(start, head) + self.copy(stop, end) + _delimited(_DOC_STRING, key.encode())

    def copy(self, start: int, end: int) -> bytes:
        self.copied += end - start
        limits.enforce("the size in bytes of the model without its weights", self.copied, limits.MAX_GRAPH_BYTES)
        return self.file.read(start, end - start)

    def fields(self, start: int, end: int, least: int, top: bool = False) -> Iterator[tuple[int, int, int, int]]:
        """Yield number, start, start of the body and end of each field whose body has at least `least` bytes."""
        window, base, position, count = b"", start, start, 0
        while position < end:
            at = position - base
            if at + 20 > len(window) and base + len(window) < end:
                limits.enforce("the number of fields", self.visited + count, _MAX_FIELDS)
                base, at = position, 0
                window = self.file.read(base, min(WINDOW if least else 512, end - base))
            try:
                tag = window[at]
                at += 1
                if tag > 0x7F:
                    tag, at = _read_varint(window, at - 1)
                wire = tag & 7
                if wire == DELIMITED:
                    length = window[at]
                    at += 1
                    if length > 0x7F:
                        length, at = _read_varint(window, at - 1)
                elif wire == VARINT:
                    length, at = 0, _read_varint(window, at)[1]
                else:
                    length = {FIXED64: 8, FIXED32: 4}[wire]
                if tag < 8:
                    raise ValueError
            except IndexError:
                raise self.failure(position, end + 1 if top and position else None) from None
            except (KeyError, ValueError):
                raise self.failure(position, None) from None
            stop = base + at + length
            if stop > end:
                plausible = top and position and wire == DELIMITED and tag >> 3 in _MODEL_DELIMITED
                raise self.failure(position, stop if plausible else None)
            if length >= least:
                yield tag >> 3, position, base + at, stop
            position = stop
            count += 1
        self.visited += count

    def failure(self, position: int, needed: int | None) -> ReadError:
        if needed is None:
            return ReadError(Damage.MALFORMED, f"it is not an ONNX model: no valid protobuf at byte {position:,}")
        message = f"the file is truncated: it ends after {self.file.size:,} bytes, of at least {needed:,}"
        return ReadError(Damage.TRUNCATED, message)


def _read_varint(window: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = window[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError
