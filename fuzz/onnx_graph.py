"""Fuzzes the `graph` step with odd attributes, constants and sizes: each gives a result, in bounded time and memory.

    pip install atheris
    python -m fuzz.onnx_graph CORPUS_FOLDER -max_total_time=600 -max_len=48 -timeout=20 -rss_limit_mb=4000

Mutated files seldom get as far as an evaluation, so here the bytes choose an operator and the changes to it.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["validator.formats.onnx.equivalence", "validator.formats.onnx.graph"]):
    import validator.formats.onnx.checks.graph.step  # noqa: F401
    from tests.support.odd_graphs import check_odd_graph


def main():
    Path(sys.argv[1]).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, lambda data: check_odd_graph(Path(folder), data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
