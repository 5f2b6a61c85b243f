"""Writes one model's tensors under another's keys, so that a runtime can show what the keys alone change."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import IO

from validator.formats.gguf.file.header import DEFAULT_ALIGNMENT
from validator.formats.gguf.file.metadata import Metadata, ValueType
from validator.formats.gguf.file.reader import GgufModel

VERSION = 3
# They describe the file that they were read from.
_LAYOUT_KEYS = ("split.", "general.alignment")


def write_with_keys(path: Path, model: GgufModel, metadata: Metadata) -> None:
    """Both must be little-endian, and every tensor readable."""
    values = {key: value for key, value in metadata.items() if not key.startswith(_LAYOUT_KEYS)}
    tensors = model.tensors.values()
    with path.open("wb") as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", VERSION, len(tensors), len(values)))
        for key, value in values.items():
            _write_text(file, key)
            if value.is_array:
                file.write(struct.pack("<IIQ", ValueType.ARRAY, value.item_type, value.length))
            else:
                file.write(struct.pack("<I", value.item_type))
            file.writelines(value.byte_chunks())
        offset = 0
        for tensor in tensors:
            _write_text(file, tensor.name)
            rank = len(tensor.shape)
            file.write(struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.type.code, offset))
            offset += tensor.nbytes + -tensor.nbytes % DEFAULT_ALIGNMENT
        _align(file)
        for tensor in tensors:
            file.writelines(blocks.tobytes() for blocks in tensor.block_chunks())
            _align(file)


def _write_text(file: IO[bytes], text: str) -> None:
    encoded = text.encode()
    file.write(struct.pack("<Q", len(encoded)) + encoded)


def _align(file: IO[bytes]) -> None:
    file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))
