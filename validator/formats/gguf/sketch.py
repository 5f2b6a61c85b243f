"""A GGUF model's sketch, for pairing by content."""

from __future__ import annotations

from itertools import islice

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.sketch import MAX_SAMPLES, RUN_LENGTH, Run, Sample, Sketch, root_mean_square, sample_of
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array


def sketch(model: GgufModel) -> Sketch:
    interface = None
    if metadata := model.metadata:
        interface = (metadata.architecture, metadata.integer(f"{metadata.architecture}.block_count"))
    structure = frozenset((name, tensor.shape) for name, tensor in model.tensors.items())
    readable = (tensor for tensor in model.tensors.values() if tensor.size and tensor.obstacle is None)
    samples = tuple(map(_sample, islice(readable, MAX_SAMPLES)))
    return Sketch(interface, structure, samples, model.is_quantized)


def _sample(tensor: TensorInfo) -> Sample:
    row_count = tensor.size // tensor.row_length
    if tensor.type.is_float:
        data = tensor.data.reshaped((row_count, tensor.row_length))  # of stacked experts, this reads the first
        return sample_of(Encoded.plain(data))
    if not tensor.type.is_quantized or not codecs.can_decode(tensor.type):
        return Sample((), is_quantized=True)
    blocks_per_row = tensor.row_length // tensor.type.block_values
    first_blocks = [tensor.data.blocks(row * blocks_per_row, 1) for row in range(min(row_count, RUN_LENGTH))]
    values = codecs.decode(tensor.type, np.concatenate(first_blocks)).astype(np.float64)
    steps = _steps(tensor, values)
    runs = (Run(values[0, :RUN_LENGTH], float(steps[0])), Run(values[:, 0], root_mean_square(steps)))
    corner = Run(values[:, :RUN_LENGTH].ravel(), root_mean_square(steps)) if len(values) == RUN_LENGTH else None
    return Sample(tuple(run for run in runs if len(run.values) == RUN_LENGTH), is_quantized=True, corner=corner)


def _steps(tensor: TensorInfo, blocks: Array) -> Array:
    """Estimate each block's step as its range over the codes that it has. What is left of a bit goes to its scales."""
    code_bits = 8 * tensor.type.block_bytes // tensor.type.block_values
    steps: Array = 2 * np.abs(blocks).max(axis=1) / 2**code_bits
    return steps
