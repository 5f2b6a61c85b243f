"""The layers that a sentence-transformers model applies after pooling. Each is a checkpoint in a folder of its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing

from validator.formats.safetensors.file.checkpoint import Checkpoint, read_checkpoint
from validator.system.errors import ReadError
from validator.tensors.tensor import Tensor

# The folders in which the converter looks for each: EmbeddingGemma's, and that of LFM2's ColBERT.
FOLDERS = {"dense_2.weight": ("2_Dense", "1_Dense"), "dense_3.weight": ("3_Dense",)}
# They are held in memory. EmbeddingGemma's have 9 MiB each.
MAX_BYTES = 2**26


def dense_layers(checkpoint: Checkpoint, stored: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield the source of each such layer that the file has, if it can be read."""
    for name in filter(FOLDERS.__contains__, stored):
        folder = next((folder for folder in FOLDERS[name] if folder in checkpoint.file_names), None)
        if folder and (weight := _read(checkpoint, folder)):
            yield name, weight


def _read(checkpoint: Checkpoint, folder: str) -> Tensor | None:
    try:
        with closing(read_checkpoint(checkpoint.folder / folder, checkpoint.workspace)) as module:
            weight = module.tensors.get("linear.weight")
            if weight is None or not weight.readable or not weight.dtype.is_float or weight.nbytes > MAX_BYTES:
                return None
            values = weight.octets(0, weight.nbytes).tobytes()
    except ReadError:
        return None
    return Tensor(f"{folder}/{weight.name}", weight.dtype, weight.shape, values)
