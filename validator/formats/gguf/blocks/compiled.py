"""The compiled kernels for a block type, if there are any."""

from __future__ import annotations

from functools import cache

import numpy as np

from validator.formats.gguf.file.types import GgmlType
from validator.kernels import library
from validator.kernels.blocks import BlockKernels, geometry


def kernels_for(ggml_type: GgmlType) -> BlockKernels | None:
    kernels = library.in_use()
    return _kernels_for(kernels, ggml_type) if kernels else None


@cache
def _kernels_for(kernels: library.Kernels, ggml_type: GgmlType) -> BlockKernels | None:
    known = geometry(kernels, ggml_type.code)
    if (known.bytes, known.weights) != (ggml_type.block_bytes, ggml_type.block_values):
        return None
    if not known.grid_bytes:
        return BlockKernels(kernels, ggml_type.code)
    from gguf import quants

    codec = getattr(quants, ggml_type.name)
    codec.init_grid()
    return BlockKernels(kernels, ggml_type.code, np.asarray(codec.grid))
