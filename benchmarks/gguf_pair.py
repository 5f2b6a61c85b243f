"""Write a large F16 GGUF file and its quantization, in constant memory.

python -m benchmarks.gguf_pair FOLDER SIZE_MB [--type Q4_0] [--single]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import gguf
import numpy as np

WIDTH = 4096
TILE_ROWS = 256
LAYER_TILES = 16


def write_pair(folder: Path, size_mb: int, type_name: str = "Q4_0", single: bool = False) -> tuple[Path, Path]:
    """The source, of about `size_mb` megabytes, and the quantized file. `single` puts all weights in one tensor.

    The rows of one seeded tile are encoded once, and written in another order each time.
    """
    kind = gguf.GGMLQuantizationType[type_name]
    tile = (np.random.default_rng(0).standard_normal((TILE_ROWS, WIDTH)) * 0.02).astype(np.float16)
    tiles = max(1, round(size_mb * 1e6 / tile.nbytes))
    step = tiles if single else LAYER_TILES
    layers = [min(step, tiles - start) for start in range(0, tiles, step)]
    Path(folder).mkdir(parents=True, exist_ok=True)
    source, quantized = Path(folder, "model-F16.gguf"), Path(folder, f"model-{type_name}.gguf")
    _write(source, gguf.GGMLQuantizationType.F16, tile, layers)
    _write(quantized, kind, gguf.quantize(tile.astype(np.float32), kind), layers)
    return source, quantized


def _write(path: Path, kind: gguf.GGMLQuantizationType, tile: np.ndarray, layers: list[int]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    for index, tiles in enumerate(layers):
        shape = (tiles * TILE_ROWS, tile.shape[1])
        writer.add_tensor_info(f"blk.{index}.ffn_up.weight", shape, tile.dtype, tiles * tile.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    rng = np.random.default_rng(1)
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        for _ in range(sum(layers)):
            file.write(tile[rng.permutation(TILE_ROWS)].data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("size_mb", type=int)
    parser.add_argument("--type", default="Q4_0", help="a type that the gguf package encodes")
    parser.add_argument("--single", action="store_true", help="one tensor instead of layers of 32 MiB")
    options = parser.parse_args()
    print(*write_pair(options.folder, options.size_mb, options.type, options.single), sep="\n")
