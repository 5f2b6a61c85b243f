"""`self-test --libggml`: the Python codecs beside the C ones, bit for bit."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from validator.cli.streams import emit, inert
from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import compare
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.file.types import BF16, F16, PACKAGE_MISSING, GgmlType, block_types
from validator.formats.gguf.reference.libggml import Libggml, LibraryError, Support
from validator.system.errors import UsageError
from validator.tensors.lazy import Array

ROWS = 32
ROW_LENGTH = 1024
RANDOM_WEIGHTS = 2**18
SHOWN_BYTES = 32
COLUMNS = ("encode", "decode", "random blocks")


class _Outcome(NamedTuple):
    cell: str
    mismatch: str = ""


_NO_ENCODER = _Outcome("no Python encoder")


def self_test(libggml: Path, quick: bool) -> bool:
    """Print a row for each type that both sides decode, and the block statistics of each mismatch."""
    if not block_types():
        raise UsageError(f"--libggml cannot be tested: {PACKAGE_MISSING}.")
    quantized = [each for each in block_types().values() if each.name in LAYOUTS and codecs.can_decode(each)]
    with Libggml(libggml) as library, np.errstate(all="ignore"):
        emit(_row("type", COLUMNS))
        try:
            passed = [_test_type(library, ggml_type, quick=quick) for ggml_type in (F16, BF16, *quantized)]
        except LibraryError as error:
            emit(inert(str(error)))
            return False
    return all(passed)


def _test_type(library: Libggml, ggml_type: GgmlType, *, quick: bool) -> bool:
    outcomes = _compare_codecs(library, ggml_type, quick=quick)
    emit(_row(ggml_type.name, (outcome.cell for outcome in outcomes)))
    for column, outcome in zip(COLUMNS, outcomes, strict=True):
        if outcome.mismatch:
            emit(f"  {ggml_type.name} {column}: {outcome.mismatch}")
    return not any(outcome.mismatch for outcome in outcomes)


def _row(name: str, cells: Iterable[str]) -> str:
    return (f"{name:9}" + "".join(f"{cell:19}" for cell in cells)).rstrip()


def _test_weights(rng: np.random.Generator) -> Array:
    """Make rows over six orders of magnitude, a row of zeros, and outliers.

    They are full float32, so none lies on a rounding tie, which a build with fused multiply-add may round otherwise.
    """
    weights = rng.standard_t(4, (ROWS, ROW_LENGTH)) * np.logspace(-4, 2, ROWS)[:, None]
    weights[0] = 0
    return weights.astype(np.float32)


def _compare_codecs(library: Libggml, ggml_type: GgmlType, *, quick: bool) -> list[_Outcome]:
    """Give an outcome for each of COLUMNS."""
    support = library.support(ggml_type)
    if support is Support.NONE:
        return [_Outcome("not in library")] * len(COLUMNS)
    rng = np.random.default_rng(ggml_type.code)
    weights = _test_weights(rng)
    random_blocks = rng.integers(0, 256, (RANDOM_WEIGHTS // ggml_type.block_values, ggml_type.block_bytes), np.uint8)
    on_random_blocks = _compare_decoders(library, ggml_type, np.asarray(random_blocks))
    if quick and not codecs.can_encode(ggml_type):
        return [_NO_ENCODER, _Outcome("skipped"), on_random_blocks]

    importance = np.ones(ROW_LENGTH, np.float32) if support is Support.NEEDS_IMATRIX else None
    stored = library.encode(ggml_type, weights, importance)
    encoding = _NO_ENCODER
    if codecs.can_encode(ggml_type):
        encoding = _compare_bytes(codecs.encode(ggml_type, weights), stored)
    return [encoding, _compare_decoders(library, ggml_type, stored), on_random_blocks]


def _compare_decoders(library: Libggml, ggml_type: GgmlType, blocks: Array) -> _Outcome:
    def as_bytes(values: Array) -> Array:
        return np.where(np.isnan(values), np.nan, values).view(np.uint8)  # a NaN scale may give any NaN

    return _compare_bytes(as_bytes(codecs.decode(ggml_type, blocks)), as_bytes(library.decode(ggml_type, blocks)))


def _compare_bytes(python: Array, native: Array) -> _Outcome:
    differences, differing = compare(python, native)
    if not len(differing):
        return _Outcome("ok")
    changed_bits = np.bitwise_count(python[differing] ^ native[differing]).sum(axis=1)
    worst = int(differing[changed_bits.argmax()])
    start = int((python[worst] != native[worst]).argmax())
    shown = slice(start, start + SHOWN_BYTES)
    sides = f"Python has {python[worst, shown].tobytes().hex()} and libggml {native[worst, shown].tobytes().hex()}"
    return _Outcome("FAIL", f"{differences}; from byte {start} of block {worst}, {sides}")
