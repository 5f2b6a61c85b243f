"""A record of what llama.cpp's converter makes of each architecture, small enough to keep.

The checkpoints' values follow from their names, so the record has only shapes, and a few numbers for each GGUF tensor.
"""

import json
import lzma
import zlib
from functools import cache
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

FILE = Path(__file__).parents[1] / "fixtures/conversions/architectures.json.xz"


@cache
def recorded():
    return json.loads(lzma.decompress(FILE.read_bytes()))


def values_for(name, shape):
    """Scatter multiples of 1/128 over [-1, 1), the same with every numpy. bfloat16 holds them exactly."""
    mixed = (np.arange(prod(shape), dtype=np.uint32) + np.uint32(zlib.crc32(name.encode()))) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
    return ((mixed >> 24).astype(np.float32) / 128 - 1).reshape(shape)


def write_weights(folder, shapes):
    tensors = {name: np.asarray(values_for(name, shape), ml_dtypes.bfloat16) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def fingerprint(values):
    """Give the length of the array, and the cosine with a fixed one, which changes if any values change places."""
    flat = np.arcsinh(values.astype(np.float64).reshape(-1))  # a rotary table may hold 1e30
    probe = values_for("probe", flat.shape).astype(np.float64)
    length = np.linalg.norm(flat)
    return [float(f"{length:.6g}"), round(float(flat @ probe / (length * np.linalg.norm(probe) or 1)), 7)]
