"""Finds the best build of the kernels that this processor runs, if any was compiled."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from validator.kernels.build import AVX2, FOLDER, PORTABLE, library_name

VARIABLE = "QUANTVET_KERNELS"
NUMPY = "numpy"


class Kernels(NamedTuple):
    build: str
    functions: ctypes.CDLL
    """A call releases the interpreter's lock."""


def load(wanted: str = "", folder: Path = FOLDER) -> Kernels | None:
    """Load the fastest build, unless `wanted` is `portable` or `numpy`."""
    portable = None if wanted == NUMPY else _open(folder, PORTABLE)
    if portable is None or wanted == PORTABLE or not portable.functions.has_avx2():
        return portable
    return _open(folder, AVX2) or portable


def _open(folder: Path, build: str) -> Kernels | None:
    try:
        return Kernels(build, ctypes.CDLL(str(folder / library_name(build))))
    except OSError:  # it was not built, or for another machine
        return None


@cache
def in_use() -> Kernels | None:
    return load(os.environ.get(VARIABLE, ""))


def describe() -> str:
    kernels = in_use()
    return f"compiled kernels, {kernels.build}" if kernels else "numpy kernels"
