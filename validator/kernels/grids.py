"""The kernels of grids.c, for a tensor of codes, scales and zero points beside the values that it should hold."""

from __future__ import annotations

import ctypes
from ctypes import byref
from enum import IntEnum
from math import prod
from typing import NamedTuple

import numpy as np

from validator.kernels import library
from validator.kernels.operands import Matrices, Unwidened, address, read_matrices
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, Box, InMemory, Lazy, Shape, extent

# Values in the widest vector, and in the part of a row that is widened at a time.
_LANES = 8
_RUN = 1024


class Kind(IntEnum):
    UNIFORM = 0
    FLOAT_GRID = 1
    CODE_BOOK = 2
    CAST = 3


class Rounding(ctypes.Structure):
    """What a code is held to. `limit` bounds the measure of its error that weights/screen.py has for each kind."""

    _fields_ = (
        ("kind", ctypes.c_int32),
        *((name, ctypes.c_float) for name in ("lowest", "highest", "limit", "floor")),
        ("distances", ctypes.c_void_p),
        ("cells", ctypes.c_int32),
        ("cells_per_unit", ctypes.c_float),
    )

    def with_distances(self, distances: Array, cells_per_unit: float) -> Rounding:
        """Add a code book's table."""
        self._distances = np.ascontiguousarray(distances, np.float32)
        self.distances = address(self._distances)
        self.cells = len(distances)
        self.cells_per_unit = cells_per_unit
        return self


class Screened(ctypes.Structure):
    """Sums over a box. They are incomplete if some code is `unexplained`: neither the nearest nor clipped."""

    _fields_ = (
        *((name, ctypes.c_double) for name in ("signal", "noise", "largest")),
        *((name, ctypes.c_int64) for name in ("clipped", "unexplained")),
    )


class Tuning(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_float) for name in ("lowest", "highest", "relative_slack", "absolute_slack")),
        *((name, ctypes.c_int64) for name in ("block_rows", "block_columns")),
    )


class Tallied(NamedTuple):
    """What weights/tile.py makes a `Tile` of."""

    by_block: Array
    """The sums of positions, errors, products and offsets, the square steps and the largest steps."""
    totals: list[float]
    """Signal, noise, rounding, and the number, noise and square steps of the far codes."""
    is_off: Array
    is_live: Array


class GridKernels:
    """Reads boxes of one tensor for the kernels. A method gives None for a box that they cannot take."""

    def __init__(self, kernels: library.Kernels, stored: Encoded, expected: Lazy) -> None:
        self._functions = kernels.functions
        scale = stored.scale or InMemory(np.ones((), np.float32), stored.shape)
        zero = stored.zero or InMemory(np.zeros((), np.float32), stored.shape)
        self._arrays = (Unwidened.of(expected), Unwidened.of(stored.codes), Unwidened(scale), Unwidened(zero))

    @staticmethod
    def of(stored: Encoded, expected: Lazy) -> GridKernels | None:
        kernels = library.in_use()
        return GridKernels(kernels, stored, expected) if kernels else None

    def screen(self, box: Box, rounding: Rounding) -> Screened | None:
        matrices = read_matrices(self._arrays, box)
        if matrices is None or (rounding.kind == Kind.CODE_BOOK and rounding.cells < 1):
            return None
        sums = Screened()
        self._functions.screen_codes(byref(matrices), byref(rounding), byref(sums))
        return sums

    def tally(self, box: Box, block: Shape, tuning: Tuning) -> Tallied | None:
        """Gather the statistics of a box that starts at a block's corner."""
        size = extent(box)
        if len(size) < 2 or prod(size[:-2]) > 1 or not _suits_tally(size[-1], *block[-2:]):
            return None
        matrices: Matrices | None = read_matrices(self._arrays, box)
        if matrices is None:
            return None
        tuning = Tuning.from_buffer_copy(tuning)
        tuning.block_rows, tuning.block_columns = block[-2:]
        counts = [-(-length // share) for length, share in zip(size, block, strict=True)]
        by_block = np.zeros((6, *counts), np.float32)
        totals = np.zeros(6)
        is_off = np.empty(size, np.bool_)
        is_live = np.empty(size, np.bool_)
        outputs = (address(by_block), address(totals), address(is_off), address(is_live))
        self._functions.tally_codes(byref(matrices), byref(tuning), *outputs)
        return Tallied(by_block, totals.tolist(), is_off, is_live)


def _suits_tally(columns: int, block_rows: int, block_columns: int) -> bool:
    if block_columns == 1:
        return columns % _LANES == 0
    return block_rows == 1 and block_columns % _LANES == 0 and _RUN % block_columns == 0 == columns % block_columns
