"""Stored blocks beside their source."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.layouts import LAYOUTS, Layout
from validator.formats.gguf.blocks.packing import Codes
from validator.formats.gguf.file.types import GgmlType
from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array


@dataclass(frozen=True)
class Blocks:
    """Each array has a row for each block. Floats are made only on request, since most blocks need them just once."""

    type: GgmlType
    stored: Array
    source: Array
    """Contiguous float16 or float32."""
    unpacked: Codes | Array
    """The codes and scales or, for a type that has no scalar codes, the decoded values."""

    @staticmethod
    def unpack(ggml_type: GgmlType, stored: Array, source: Array) -> Blocks:
        source = np.ascontiguousarray(source, np.float16 if source.dtype == np.float16 else np.float32)
        layout = LAYOUTS.get(ggml_type.name)
        if layout and layout.unpack:
            return Blocks(ggml_type, stored, source, layout.unpack(stored))
        return Blocks(ggml_type, stored, source, codecs.decode(ggml_type, stored))

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, where: slice | Array) -> Blocks:
        if isinstance(self.unpacked, Codes):
            return Blocks(self.type, self.stored[where], self.source[where], self.unpacked.of_blocks(where))
        return Blocks(self.type, self.stored[where], self.source[where], self.unpacked[where])

    @property
    def layout(self) -> Layout | None:
        """None for a float type."""
        return LAYOUTS.get(self.type.name)

    @property
    def codes(self) -> Codes | None:
        return self.unpacked if isinstance(self.unpacked, Codes) else None

    def widen_source(self) -> Array:
        """Give the source as float32, which the caller must not change."""
        return as_float32(self.source)

    def decode(self) -> Array:
        """Give the stored values as a new float32 array."""
        if isinstance(self.unpacked, Codes):
            return self.unpacked.decode()
        return self.unpacked.copy()

    def residual(self) -> Array:
        return np.asarray(self.widen_source() - self.decode())
