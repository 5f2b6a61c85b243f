"""A wheel has the kernels if there is a compiler and works without, and the command says which it is."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.cli import ROOT
from validator import __version__
from validator.kernels import build, library


def installed(folder, **variables):
    """Build a wheel, unpack it, and give its name."""
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True, capture_output=True)
    [wheel] = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder)
    return wheel.name


def version_in(folder, kernels=""):
    command = [sys.executable, "-c", "from validator.cli import main; main()", "--version"]
    return subprocess.check_output(command, cwd=folder, env=os.environ | {"QUANTVET_KERNELS": kernels}, text=True)


@pytest.mark.needs("a C compiler")
def test_with_a_compiler_the_wheel_has_kernels_that_can_be_turned_off(tmp_path):
    assert not installed(tmp_path).endswith("-any.whl")
    assert version_in(tmp_path).startswith(f"quantvet {__version__} (compiled kernels, ")
    assert version_in(tmp_path, "portable") == f"quantvet {__version__} (compiled kernels, portable)\n"
    assert version_in(tmp_path, "numpy") == f"quantvet {__version__} (numpy kernels)\n"
    with (tmp_path / "validator/kernels/grids.c").open("a") as source:
        source.write("/* changed since it was compiled */")
    assert version_in(tmp_path) == f"quantvet {__version__} (numpy kernels)\n"


@pytest.mark.parametrize("compiler", ["no-such-compiler", shutil.which("false") or "false"])
def test_without_a_compiler_that_works_the_wheel_is_pure_python(tmp_path, compiler):
    assert installed(tmp_path, CC=compiler).endswith("-py3-none-any.whl")
    assert version_in(tmp_path) == f"quantvet {__version__} (numpy kernels)\n"


def test_a_library_of_another_machine_is_passed_over(tmp_path):
    (tmp_path / build.library_name(build.PORTABLE)).write_bytes(b"\x7fELF and no more")
    assert library.load(folder=tmp_path) is None
