"""The kernels for the blocks of a GGUF tensor: those of packing.c, clearing.c and scanning.c."""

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
_MOST_BLOCKS = 2**30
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


# The weights in a block that each test takes.
_BLOCK_SIZES = dict.fromkeys(Test, (32,)) | {
    Test.NEAREST: (32, 256),
    Test.NEAREST_IN_BOOK: (32, 256),
    Test.SIGNS_KEPT: (256,),
}


class Demands(ctypes.Structure):
    """What a block must meet to be cleared. evidence/clearing.py fills it in."""

    _fields_ = (
        ("test", ctypes.c_int32),
        ("lowest", ctypes.c_float),
        ("highest", ctypes.c_float),
        ("code_book", ctypes.c_int8 * 16),
        ("refits_scale", ctypes.c_int32),
        ("sign_changes", ctypes.c_int32),
        *((name, ctypes.c_float) for name in ("opposed_share", "tie_share", "tie_slack")),
        *((name, ctypes.c_float) for name in ("error_per_peak", "least_error", "error_ratio")),
    )


class Ties(ctypes.Structure):
    """Where the ties between a type's levels lie, and their slack. evidence/rounding.py fills it in."""

    _fields_ = (
        *((name, ctypes.c_float) for name in ("lowest", "highest", "widest_step")),
        *((name, ctypes.c_float) for name in ("tie_share", "absolute", "underflow_error", "relative")),
        *((name, ctypes.c_int32) for name in ("hides_rounding", "refits_scale", "largest_inversion", "has_code_book")),
        ("code_book", ctypes.c_int8 * 16),
        ("nearest_by_half_unit", ctypes.c_int8 * 512),
    )


class _Blocks(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("stored", "source", "grid")),
        *((name, ctypes.c_int32) for name in ("type", "source_type", "count")),
    )
    held: tuple[Array, Array]


class _Codes(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("levels", "scales", "offsets", "grid"))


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


class Scanned(NamedTuple):
    """The power of the source, and arrays with a row for each block."""

    signal: float
    error: Array
    decoded_power: Array
    peaks: Array
    flaws: Array


def geometry(kernels: Kernels, ggml_type: int) -> Geometry:
    if ggml_type == _F16:
        return Geometry(bytes=2, weights=1)
    found = Geometry()
    kernels.functions.describe_blocks(ggml_type, byref(found))
    return found


class BlockKernels:
    """For one type, by ggml's number. `grid` has the vectors that the codes of a grid type stand for.

    Stored blocks are uint8 [blocks, bytes of a block]. A source has their values, or bit patterns, in the same order.
    """

    def __init__(self, kernels: Kernels, ggml_type: int, grid: Array | None = None) -> None:
        self._functions = kernels.functions
        self._functions.scan_blocks.restype = ctypes.c_double
        self._type = ggml_type
        self._geometry = geometry(kernels, ggml_type)
        self._grid = np.ascontiguousarray(() if grid is None else grid, np.int8)
        if not self._geometry.weights or self._grid.size != self._geometry.grid_bytes:
            raise ValueError(f"no kernel knows the type {ggml_type} with a grid of {self._grid.size} bytes")

    def unpack(self, stored: Array) -> tuple[Array, Array, Array]:
        """Give levels, or the codes of a code book; scales; and offsets, which are zero if the type has none."""
        stored = self._checked(stored)
        levels = np.empty((len(stored), self._geometry.weights), np.int8)
        scales = np.empty((len(stored), self._groups), np.float32)
        offsets = np.zeros_like(scales)
        codes = _Codes(address(levels), address(scales), address(offsets), address(self._grid))
        self._functions.unpack_blocks(self._type, address(stored), len(stored), byref(codes))
        return levels, scales, offsets

    def clear(self, stored: Array, source: Array, source_type: DType, demands: Demands) -> Cleared:
        blocks = self._blocks(stored, source, source_type)
        sums = Sums()
        doubtful = np.empty(len(stored), np.int32)
        if self._type == _F16:
            self._functions.clear_halves(byref(blocks), byref(sums), address(doubtful))
        elif self._geometry.weights in _BLOCK_SIZES[Test(demands.test)]:
            self._functions.clear_blocks(byref(blocks), byref(demands), byref(sums), address(doubtful))
        else:
            raise ValueError(f"no kernel has the test {demands.test} for the type {self._type}")
        return Cleared(sums, doubtful[: sums.doubtful])

    def scan(self, stored: Array, source: Array, source_type: DType, ties: Ties, *, screen: bool) -> Scanned:
        """Measure each block. Without `screen`, peaks and flaws are left unwritten."""
        blocks = self._blocks(stored, source, source_type)
        error, power = np.empty((2, len(stored)), np.float32)
        peaks = np.empty((len(stored), self._groups), np.float32)
        flaws = np.empty(len(stored), np.uint8)
        outputs = (address(error), address(power), address(peaks), address(flaws) if screen else None)
        signal = self._functions.scan_blocks(byref(blocks), byref(ties), *outputs)
        return Scanned(signal, error, power, peaks, flaws)

    @property
    def _groups(self) -> int:
        """In a block. It raises for float16, whose blocks only `clear` takes."""
        return int(self._geometry.weights // self._geometry.group)

    def _checked(self, stored: Array) -> Array:
        if stored.nbytes != len(stored) * self._geometry.bytes or len(stored) > _MOST_BLOCKS:
            raise ValueError(f"{stored.nbytes} bytes do not go with {len(stored)} blocks of the type {self._type}")
        return np.ascontiguousarray(stored)

    def _blocks(self, stored: Array, source: Array, source_type: DType) -> _Blocks:
        stored = self._checked(stored)
        source = np.ascontiguousarray(source)
        if source_type not in SOURCE_TYPES or source.nbytes != source_type.nbytes(len(stored) * self._geometry.weights):
            raise ValueError(f"{len(stored)} blocks do not go with {source.nbytes} bytes of {source_type.name}")
        pointers = (address(stored), address(source), address(self._grid))
        blocks = _Blocks(*pointers, self._type, source_type.code, len(stored))
        blocks.held = (stored, source)
        return blocks
