"""Stored blocks beside their source."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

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

    @staticmethod
    def of(ggml_type: GgmlType, stored: Array, source: Array) -> Blocks:
        source = np.ascontiguousarray(source, np.float16 if source.dtype == np.float16 else np.float32)
        return Blocks(ggml_type, stored, source)

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, where: slice | Array) -> Blocks:
        if isinstance(where, slice):
            return Blocks(self.type, self.stored[where], self.source[where])
        return Blocks(self.type, self.stored.take(where, 0), self.source.take(where, 0))

    @property
    def layout(self) -> Layout | None:
        """None for a float type."""
        return LAYOUTS.get(self.type.name)

    @cached_property
    def codes(self) -> Codes | None:
        """None for a type that has no scalar codes."""
        return codecs.unpack(self.type, self.stored) if self.layout and self.layout.unpack else None

    def widen_source(self) -> Array:
        """Give the source as float32, which the caller must not change."""
        return as_float32(self.source)

    def decode(self) -> Array:
        """Give the stored values as a new float32 array."""
        return self.codes.decode() if self.codes else np.array(codecs.decode(self.type, self.stored))

    def residual(self) -> Array:
        return np.asarray(self.widen_source() - self.decode())
