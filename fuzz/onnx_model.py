"""Fuzzes the ONNX reader, and every step on what it accepts: any bytes must give a report.

    pip install atheris
    python -m fuzz.onnx_model CORPUS_FOLDER -max_total_time=600 -rss_limit_mb=8000

An empty corpus folder is seeded with small quantized models. Under atheris the process grows by about 100 kB an
input, which it does not when the same inputs are replayed without it; hence the memory limit.
"""

import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["validator"]):
    import validator
    from tests.support.damaged import SEEDS, check_bytes

    # The steps are imported when they are first needed, which would be too late to instrument them.
    for module in pkgutil.walk_packages(validator.__path__, "validator."):
        if (
            module.name.startswith(("validator.formats.onnx", "validator.steps", "validator.weights"))
            and "runtime" not in module.name
        ):
            importlib.import_module(module.name)


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        if not any(corpus.iterdir()):
            for index, seed in enumerate(SEEDS):
                (corpus / str(index)).write_bytes(bytes([index]) + seed()[1].SerializeToString())
        atheris.Setup(sys.argv, lambda data: data and check_bytes(Path(folder), data[0] % len(SEEDS), data[1:]))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
