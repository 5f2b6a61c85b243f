"""The large tools that some tests need, and the marks that say so.

A marked test skips where its tool is missing, and fails there under `pytest --require-tools`, as in .ci/run.
"""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

LLAMA = Path(os.environ.get("LLAMA_CPP_PREFIX") or Path(__file__).parents[2] / ".tools")
LIBGGML = min((LLAMA / "lib").glob("libggml-base.*"), default=None)
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

INSTALLED = {
    "torch": all(map(find_spec, ("torch", "transformers", "peft", "accelerate"))),
    "llama.cpp": LIBGGML is not None,
    "Chromium": CHROMIUM is not None,
    "a C compiler": shutil.which("cc") is not None,
}

needs_torch = pytest.mark.needs("torch")
needs_llama = pytest.mark.needs("llama.cpp")
needs_chromium = pytest.mark.needs("Chromium")
