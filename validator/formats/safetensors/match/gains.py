"""A norm's weight that was rounded on its way through the gain 1 + w."""

from __future__ import annotations

import numpy as np

from validator.formats.safetensors.match.types import Match
from validator.tensors.encoded import Grid
from validator.tensors.lazy import CHUNK


def is_rounded_as_gain(norm: Match) -> bool:
    """Tell a weight w that came back from 1 + w. llmcompressor does that to Gemma's norms, whatever its recipe."""
    stored = norm.stored
    if stored is None or not (stored.is_plain and norm.source.is_plain and stored.tensor.dtype.is_wide_float):
        return False
    is_vector = len(stored.shape) == 1 and stored.shape == norm.shape and stored.shape[0] <= CHUNK
    if not is_vector or not stored.name.endswith("norm.weight") or norm.source.tensor.same_bytes(stored.tensor):
        return False
    nearest = Grid(stored.tensor.dtype).nearest
    before = norm.values.array().astype(np.float64)
    after = stored.tensor.array()
    is_only_cast = np.array_equal(nearest(before), after)
    return not is_only_cast and bool(np.array_equal(nearest(nearest(1 + before) - 1), after))
