"""Compile the kernels into this folder: `python validator/kernels/build.py`. $CC names GCC or Clang."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = ("clearing.c", "grids.c", "packing.c", "processor.c", "scanning.c")
HEADERS = ("blocks.h", "vectors.h")
# A fused multiply-add rounds once where numpy and ggml round twice, and would move ties.
FLAGS = ("-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-fPIC", "-shared", "-fvisibility=hidden")
PORTABLE = "portable"
AVX2 = "avx2"
BUILD_FLAGS = {PORTABLE: (), AVX2: ("-mavx2", "-mf16c", "-mfma", "-mpopcnt")}


class BuildError(Exception):
    """There is no compiler, or it refused."""


def library_name(build: str, system: str = sys.platform) -> str:
    """Name a library by a checksum of its source, so that one which was built from other code is never loaded."""
    checksum = zlib.crc32(b"".join((FOLDER / name).read_bytes() for name in SOURCES + HEADERS))
    return f"{build}-{checksum:08x}.{'dll' if system == 'win32' else 'so'}"


def compile_kernels(
    folder: Path, compiler: Sequence[str] = (), machine: str = "", system: str = sys.platform
) -> list[Path]:
    """Write each build that the machine may run into `folder`. By default both are those that run this code."""
    import platform
    import shlex
    import subprocess

    compiler = compiler or shlex.split(os.environ.get("CC") or "cc")
    is_x86 = (machine or platform.machine()).lower() in ("x86_64", "amd64")
    libraries = {build: folder / library_name(build, system) for build in (BUILD_FLAGS if is_x86 else [PORTABLE])}
    for build, library in libraries.items():
        sources = [str(FOLDER / name) for name in SOURCES]
        try:
            subprocess.run([*compiler, *FLAGS, *BUILD_FLAGS[build], *sources, "-o", str(library)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise BuildError(f"the kernels were not compiled: {error}") from None
    return list(libraries.values())


if __name__ == "__main__":
    try:
        print(*compile_kernels(FOLDER), sep="\n")
    except BuildError as refusal:
        sys.exit(str(refusal))
