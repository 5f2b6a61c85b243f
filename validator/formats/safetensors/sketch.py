"""A checkpoint's sketch, for pairing by content."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from validator.architectures.config import ModelConfig, Setting
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import layout_of
from validator.formats.sketch import MAX_SAMPLES, Sample, Sketch, sample_of

# The first expert of each layer stands for the others, which are most of the tensors of such a model.
_FURTHER_EXPERT = re.compile(r"experts\.[1-9]")


def sketch(checkpoint: Checkpoint) -> Sketch:
    config = ModelConfig(checkpoint.config)
    interface = (config.model_type, config.count(Setting.LAYERS))
    structure = frozenset((name, tensor.shape) for name, tensor in checkpoint.tensors.items())
    return Sketch(interface, structure, tuple(islice(_samples(checkpoint), MAX_SAMPLES)), checkpoint.is_quantized)


def _samples(checkpoint: Checkpoint) -> Iterator[Sample]:
    for name, weight in layout_of(checkpoint).weights.items():
        stands_for_floats = weight.layer is not None or weight.tensor.dtype.is_wide_float
        if stands_for_floats and weight.obstacle is None and not _FURTHER_EXPERT.search(name):
            yield sample_of(weight.encoded)
