"""Compiles the kernels into a wheel. Without a compiler the wheel is pure Python, and quantvet computes in numpy.

QUANTVET_PLATFORM names one of PLATFORMS to cross-compile for, with the `ziglang` package. That must not fail.
"""

import os
import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = "validator/kernels"
# A wheel's platform tag, with Zig's target and Python's name for the system.
PLATFORMS = {
    "manylinux2014_x86_64": ("x86_64-linux-gnu.2.17", "linux"),
    "manylinux2014_aarch64": ("aarch64-linux-gnu.2.17", "linux"),
    "macosx_11_0_x86_64": ("x86_64-macos.11.0", "darwin"),
    "macosx_11_0_arm64": ("aarch64-macos.11.0", "darwin"),
    "win_amd64": ("x86_64-windows-gnu", "win32"),
}


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        build = runpy.run_path(str(Path(self.root, KERNELS, "build.py")))
        self.scratch = tempfile.TemporaryDirectory()
        folder = build["FOLDER"] if version == "editable" else Path(self.scratch.name)
        if tag := os.environ.get("QUANTVET_PLATFORM"):
            target, system = PLATFORMS[tag]
            zig = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-mcpu=baseline", "-s"]
            libraries = build["compile_kernels"](folder, zig, target.partition("-")[0], system)
        else:
            tag = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            try:
                libraries = build["compile_kernels"](folder)
            except build["BuildError"] as error:
                self.app.display_warning(f"quantvet will compute in numpy, as {error}")
                return
        if version != "editable":
            build_data["force_include"].update({str(path): f"{KERNELS}/{path.name}" for path in libraries})
            # The libraries use nothing of Python's, so one wheel serves every version.
            build_data.update(pure_python=False, tag=f"py3-none-{tag}")

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
