"""Runs llama.cpp's convert_hf_to_gguf.py in this process, so that torch is imported once for all conversions."""

from __future__ import annotations

import hashlib
import logging
import sys
from pathlib import Path


def load(llama_cpp: Path) -> None:
    """Import the converter from a llama.cpp source tree, with that tree's own `gguf` package."""
    assert "gguf" not in sys.modules, "the installed gguf package is older than the converter"
    sys.path[1:1] = [str(llama_cpp / "gguf-py"), str(llama_cpp)]
    logging.basicConfig(level=logging.ERROR)
    import conversion

    conversion.load_all_models()
    # The converter knows a pre-tokenizer by a hash of its output, and no toy vocabulary has a known one.
    conversion.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"


def text_models() -> dict[str, type]:
    """Give the converter's class for each value of config.json's `architectures`."""
    import conversion

    return dict(conversion.ModelBase._model_classes[conversion.ModelType.TEXT])


def convert(checkpoint: Path, output: Path, *flags: str, raw_config: bool = False) -> None:
    """Convert once. The converter keeps state in its classes, so call this in a process forked for it."""
    import conversion.base
    import convert_hf_to_gguf

    if raw_config:
        conversion.base.AutoConfig = None  # the converter then falls back to the file
    sys.argv = ["convert_hf_to_gguf.py", str(checkpoint), "--outfile", str(output), *flags]
    convert_hf_to_gguf.main()


def version() -> str:
    """Name the converter by its content, since a source tree need not say which build it is."""
    import conversion

    files = sorted(Path(conversion.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
