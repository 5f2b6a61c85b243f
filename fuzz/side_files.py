"""Fuzz the steps that read configs, tokenizers and other side files, on every route. Any exception is a bug.

    pip install atheris
    python -m fuzz.side_files CORPUS_FOLDER -max_total_time=600 -rss_limit_mb=4096 -timeout=60 -len_control=0

Each input is a list of choices: which pair to start from, and how to damage the side files of either model.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import atheris

FUZZED = ("steps", "text", "loaders", "architectures", "bridges")


def main() -> None:
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    # The checks are imported when first needed, so the hook stays in place.
    instrumented = atheris.instrument_imports(include=[f"validator.{package}" for package in FUZZED])
    with instrumented, tempfile.TemporaryDirectory() as folder:
        from tests.support.side_file_mutations import Pairs

        pairs = Pairs(Path(folder))

        def check(data: bytes) -> None:
            choices = atheris.FuzzedDataProvider(data)
            pairs.check_mutant(lambda count: choices.ConsumeIntInRange(0, count - 1))

        atheris.Setup(sys.argv, check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
