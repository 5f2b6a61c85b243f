"""The kernels of blocks.c, for the blocks of a GGUF tensor beside their source."""

from __future__ import annotations

import ctypes
from ctypes import byref
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from validator.kernels.library import Kernels
from validator.kernels.operands import address
from validator.tensors.dtypes import BFLOAT16, FLOAT, FLOAT16, DType
from validator.tensors.lazy import Array

SOURCE_TYPES = (FLOAT, FLOAT16, BFLOAT16)
_MOST_BLOCKS = 2**24
_F16 = 1


class Test(IntEnum):
    ENCODED_ABSMAX = 0
    ENCODED_PEAK = 1
    ENCODED_RANGE = 2
    """These three: the block is what the plain encoder makes, whose scale spans the largest magnitude, the signed
    peak, or the range."""
    NEAREST = 3
    NEAREST_IN_BOOK = 4
    SIGNS_KEPT = 5
    """These three: its error is usual, and its codes are the nearest, or for a grid type keep their signs."""


class Demands(ctypes.Structure):
    """What the blocks of a type, by ggml's number, are held to. The floats are named in evidence/clearing.py."""

    _fields_ = (
        ("type", ctypes.c_int32),
        ("test", ctypes.c_int32),
        ("lowest", ctypes.c_float),
        ("highest", ctypes.c_float),
        ("code_book", ctypes.c_int8 * 16),
        ("grid", ctypes.c_void_p),
        ("refits_scale", ctypes.c_int32),
        ("sign_changes", ctypes.c_int32),
        *((name, ctypes.c_float) for name in ("opposed_share", "tie_share", "tie_slack")),
        *((name, ctypes.c_float) for name in ("error_per_peak", "least_error", "error_ratio")),
    )


class Geometry(ctypes.Structure):
    """A block as the kernels take it. All is 0 for a type that they do not know."""

    _fields_ = tuple((name, ctypes.c_int32) for name in ("bytes", "weights", "group", "grid_bytes"))


class Sums(ctypes.Structure):
    """Over the blocks that were cleared."""

    _fields_ = (
        *((name, ctypes.c_double) for name in ("signal", "error", "decoded_power", "sound_error")),
        *((name, ctypes.c_int64) for name in ("zero_blocks", "doubtful")),
    )


class Cleared(NamedTuple):
    sums: Sums
    doubtful: Array
    """The indexes of all other blocks."""


def geometry(kernels: Kernels, ggml_type: int) -> Geometry:
    if ggml_type == _F16:
        return Geometry(bytes=2, weights=1)
    found = Geometry()
    kernels.functions.describe_blocks(ggml_type, byref(found))
    return found


class BlockKernel:
    """Clears the blocks of one type. `grid` has the vectors that the codes of a grid type stand for."""

    def __init__(self, kernels: Kernels, demands: Demands, grid: Array | None = None) -> None:
        self._functions = kernels.functions
        self._geometry = geometry(kernels, demands.type)
        self._grid = np.ascontiguousarray(() if grid is None else grid, np.int8)
        self._demands = demands
        demands.grid = address(self._grid)
        if not _fits(Test(demands.test), demands.type, self._geometry) or self._grid.size != self._geometry.grid_bytes:
            raise ValueError(f"no kernel has the test {demands.test} for the type {demands.type} with this grid")

    def clear(self, stored: Array, source: Array, source_type: DType) -> Cleared:
        """Take uint8 [blocks, bytes of a block], and the source's values or bit patterns in the same order."""
        count = len(stored)
        stored = np.ascontiguousarray(stored)
        source = np.ascontiguousarray(source)
        sizes = (count * self._geometry.bytes, source_type.nbytes(count * self._geometry.weights))
        if (stored.nbytes, source.nbytes) != sizes or source_type not in SOURCE_TYPES or count > _MOST_BLOCKS:
            raise ValueError(f"{stored.nbytes} bytes of blocks do not go with {source.nbytes} of {source_type.name}")
        sums = Sums()
        doubtful = np.empty(count, np.int32)
        arguments = (address(stored), address(source), source_type.code, count, byref(sums), address(doubtful))
        if self._demands.type == _F16:
            self._functions.clear_halves(*arguments)
        else:
            self._functions.clear_blocks(byref(self._demands), *arguments)
        return Cleared(sums, doubtful[: sums.doubtful])


def _fits(test: Test, ggml_type: int, geometry: Geometry) -> bool:
    if ggml_type == _F16:
        return True
    if test is Test.SIGNS_KEPT:
        return bool(geometry.weights == 256)
    return bool(geometry.weights == 32 or (geometry.weights and test >= Test.NEAREST))
