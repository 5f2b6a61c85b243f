"""Fuzz the GGUF reader, and the steps on whatever it accepts. Any exception is a bug.

    pip install atheris
    python fuzz/gguf_header.py CORPUS_FOLDER -max_total_time=600 -max_len=4096 [--reader]

An empty folder is given a few small models to start from. Each input is checked against one of them, and then
serves as its source. With --reader it is only opened and its values are read, which is far quicker.
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

import atheris
import gguf
import numpy as np

with atheris.instrument_imports(include=["validator"]):
    import validator.formats.gguf.checks.fuzzy
    import validator.formats.gguf.checks.integrity
    import validator.formats.gguf.checks.invariants
    import validator.formats.gguf.checks.md5
    import validator.formats.gguf.checks.metadata
    import validator.formats.gguf.checks.weights.step  # noqa: F401
    from validator.engine import check_pairs
    from validator.formats.gguf.file.reader import GgufModel
    from validator.registry import open_model
    from validator.settings import Pair, QuantConfig, Settings
    from validator.system.errors import ReadError

STEPS = ("integrity", "fuzzy", "metadata", "md5", "invariants", "weights")
SETTINGS = Settings(QuantConfig(exclude=("*norm*",)))


def write_seed(path: Path, type_name: str, endian: gguf.GGUFEndian = gguf.GGUFEndian.LITTLE) -> None:
    kind = gguf.GGMLQuantizationType[type_name]
    writer = gguf.GGUFWriter(path, "llama", endianess=endian)
    writer.add_file_type(1)
    writer.add_custom_alignment(16)
    writer.add_token_list(["a", "bc", ""])
    writer.add_eos_token_id(2)
    writer.add_array("llama.nested", [[1.5], [2.5, 3.5]])
    writer.add_uint16("split.count", 0)
    writer.add_tensor("norm.weight", np.ones(4, np.float32))
    weights = np.random.default_rng(0).standard_normal((1, 256)).astype(np.float16).astype(np.float32)
    writer.add_tensor("token_embd.weight", gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    if not any(corpus.iterdir()):
        for name in ("F16", "F32", "Q8_0", "Q4_1", "TQ2_0"):
            write_seed(corpus / name, name)
        write_seed(corpus / "big-endian", "F16", gguf.GGUFEndian.BIG)
    with tempfile.TemporaryDirectory() as folder:
        known, path = Path(folder, "known.gguf"), Path(folder, "model-00001-of-00002.gguf")
        write_seed(known, "F16")

        def check(data: bytes) -> None:
            path.write_bytes(data)
            report = check_pairs([Pair(path, known, SETTINGS), Pair(known, path, SETTINGS)], only=STEPS)
            json.dumps(report.to_dict(), allow_nan=False)

        def read(data: bytes) -> None:
            path.write_bytes(data)
            try:
                model = open_model(path)
            except ReadError:
                return
            assert isinstance(model, GgufModel)
            metadata = model.headers[0].metadata
            for key, value in metadata.items():
                _ = value.type_name, list(value.items())
                _ = metadata.text(key), metadata.texts(key), metadata.number(key), metadata.numbers(key)
            _ = model.gap, [(tensor.obstacle, tensor.describe()) for tensor in model.tensors.values()]
            model.close()

        atheris.Setup(sys.argv, read if "--reader" in sys.argv else check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
