"""`self-test --libggml`: the Python codecs beside the C ones, bit for bit."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from validator.cli.streams import emit, inert
from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import compare
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.file.types import BF16, F16, INSTALL, TensorType, block_types
from validator.formats.gguf.reference.libggml import Libggml, LibraryError
from validator.system.errors import UsageError
from validator.tensors.lazy import Array

ROWS, WIDTH = 32, 1024
RANDOM_WEIGHTS = 2**18
SHOWN_BYTES = 32
COLUMNS = ("encode", "decode", "random blocks")


def self_test(libggml: Path, quick: bool) -> bool:
    """Print a row for each type that both sides decode, and the block statistics of each mismatch."""
    if not block_types():
        raise UsageError(f"--libggml cannot be tested: {INSTALL}.")
    kinds = [F16, BF16, *(kind for kind in block_types().values() if kind.name in LAYOUTS and codecs.can_decode(kind))]
    ok = True
    with Libggml(libggml) as library, np.errstate(all="ignore"):
        emit(_row("type", COLUMNS))
        try:
            for kind in kinds:
                results = list(_trials(library, kind, quick))
                emit(_row(kind.name, [cell for cell, _ in results]))
                for column, (_, mismatch) in zip(COLUMNS, results, strict=True):
                    if mismatch:
                        emit(f"  {kind.name} {column}: {mismatch}")
                        ok = False
        except LibraryError as error:
            emit(inert(str(error)))
            return False
    return ok


def _row(name: str, cells: list[str] | tuple[str, ...]) -> str:
    return (f"{name:9}" + "".join(f"{cell:19}" for cell in cells)).rstrip()


def _weights(rng: np.random.Generator) -> Array:
    """Rows over six orders of magnitude, a row of zeros, and outliers.

    They are full float32, so none lies on a rounding tie, which a build with fused multiply-add may round otherwise.
    """
    weights = rng.standard_t(4, (ROWS, WIDTH)) * np.logspace(-4, 2, ROWS)[:, None]
    weights[0] = 0
    return weights.astype(np.float32)


def _trials(library: Libggml, kind: TensorType, quick: bool) -> Iterator[tuple[str, str | None]]:
    """For each column, its cell and any mismatch."""
    requires, in_python = library.requires_importance(kind), codecs.can_encode(kind)
    if requires is None:
        yield from [("not in library", None)] * len(COLUMNS)
        return
    rng = np.random.default_rng(kind.code)
    weights = _weights(rng)
    if quick and not in_python:
        yield from (("no Python encoder", None), ("skipped", None))
    else:
        stored = library.encode(kind, weights, np.ones(WIDTH, np.float32) if requires else None)
        yield _outcome(codecs.encode(kind, weights), stored) if in_python else ("no Python encoder", None)
        yield _decoded(library, kind, stored)
    yield _decoded(library, kind, np.asarray(rng.integers(0, 256, (RANDOM_WEIGHTS // kind.block, kind.size), np.uint8)))


def _decoded(library: Libggml, kind: TensorType, blocks: Array) -> tuple[str, str | None]:
    # Arithmetic on a NaN scale may give any NaN.
    ours, theirs = (
        np.where(np.isnan(v), np.nan, v) for v in (codecs.decode(kind, blocks), library.decode(kind, blocks))
    )
    return _outcome(ours.view(np.uint8), theirs.view(np.uint8))


def _outcome(python: Array, reference: Array) -> tuple[str, str | None]:
    differences, at = compare(python, reference)
    if not len(at):
        return "ok", None
    worst = int(at[np.bitwise_count(python[at] ^ reference[at]).sum(axis=1).argmax()])
    start = int((python[worst] != reference[worst]).argmax())
    found, expected = (side[worst, start : start + SHOWN_BYTES].tobytes().hex() for side in (python, reference))
    return "FAIL", f"{differences}; from byte {start} of block {worst}, Python has {found} and libggml {expected}"
