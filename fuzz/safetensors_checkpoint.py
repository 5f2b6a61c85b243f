"""Fuzz the checkpoint reader, and the steps on whatever it accepts. Any exception is a bug.

    pip install atheris
    python -m fuzz.safetensors_checkpoint CORPUS_FOLDER -max_total_time=600 -rss_limit_mb=4096 -timeout=20 [--reader]

Each input is a list of choices: which real tool's output to start from, and how to damage its header, index, config
and data. With --reader the input is the text of a header instead, which is only opened and its tensors read.

The instrumented process grows by gigabytes in ten minutes, hence the high limit. A plain replay of its corpus does not.
"""

from __future__ import annotations

import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["validator.formats.safetensors", "validator.system"]):
    import validator.formats.safetensors.checks.table  # noqa: F401
    from validator.formats.safetensors.file.checkpoint import read_checkpoint
    from validator.system.errors import ReadError

from tests.support.checkpoint_mutations import check_mutant

SEED_HEADER = (
    b'{"__metadata__":{"a":"b"},"a":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},'
    b'"b":{"dtype":"F4","shape":[16],"data_offsets":[8,16]}}'
)


def main() -> None:
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    (corpus / "seed").write_bytes(SEED_HEADER)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def check(data: bytes) -> None:
            choices = atheris.FuzzedDataProvider(data)
            check_mutant(folder, lambda count: choices.ConsumeIntInRange(0, count - 1))

        def read(data: bytes) -> None:
            (folder / "model.safetensors").write_bytes(len(data).to_bytes(8, "little") + data + bytes(16))
            with suppress(ReadError), closing(read_checkpoint(folder)) as checkpoint:
                for tensor in checkpoint.tensors.values():
                    if tensor.readable:
                        tensor.array()

        atheris.Setup(sys.argv, read if "--reader" in sys.argv else check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
