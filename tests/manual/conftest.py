"""Tiny models, under the names that the manual's examples use."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tests.support import language_models as tiny
from tests.support.cli import ROOT, commit_all, git, sound_pair, write
from tests.support.tools import LLAMA

MINILM = "all-MiniLM-L6-v2"


@pytest.fixture(scope="session")
def laid_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    sound_pair(folder / MINILM / "onnx/model.onnx", folder / MINILM / "onnx/model_quantized.onnx")
    (folder / "repo").mkdir()
    with contextlib.chdir(folder / "repo"):
        tiny.checkpoint(Path("Llama"))
        tiny.quantized(Path("Llama-W4A16"), bits=4)
        Path("Llama-GGUF").mkdir()
        for kind in ("F16", "Q8_0"):
            tiny.gguf(Path(f"Llama-GGUF/Llama-{kind}.gguf"), kind)
        write("text.txt", tiny.TEXT)
        commit_all()
        git("update-ref", "refs/remotes/origin/main", "HEAD")
        for name in ("fp32", "int8"):
            shutil.copytree(ROOT / "examples/demo" / name, name)
    return folder


@pytest.fixture
def workspace(laid_out, hub, tmp_path, monkeypatch):
    hub.publish(f"Xenova/{MINILM}", laid_out / MINILM, copy=False)
    for name in ("Llama", "Llama-GGUF"):
        hub.publish(f"ORG/{name}", laid_out / "repo" / name, copy=False)
    monkeypatch.setenv("PATH", str(LLAMA / "bin"), prepend=os.pathsep)
    monkeypatch.chdir(shutil.copytree(laid_out / "repo", tmp_path / "repo"))
