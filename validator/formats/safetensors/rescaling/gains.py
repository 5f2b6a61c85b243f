"""What became of a norm's gain: nothing, a rounding, or a division by a factor for each channel."""

from __future__ import annotations

import numpy as np

from validator.architectures.config import ModelConfig
from validator.formats.safetensors.match.types import Match
from validator.formats.safetensors.rescaling.estimate import Estimate
from validator.formats.safetensors.rescaling.scaling import Scaling
from validator.tensors.dtypes import FLOAT16
from validator.tensors.encoded import Grid
from validator.tensors.lazy import CHUNK
from validator.weights.thresholds import MAX_FACTOR_DOUBT

# Roundings in the model's float type on the way to a rescaled gain: adding 1, the factor itself, and the quotient.
GAIN_ROUNDINGS = 3
# Gains below float16's smallest normal number may vanish when they are divided.
NEGLIGIBLE_GAIN = 2.0**FLOAT16.min_exponent
_GAIN_IS_ONE_PLUS_WEIGHT = ("gemma", "gemma2", "gemma3", "gemma3_text", "paligemma", "recurrent_gemma", "qwen3_next")


def gain_offsets(config: ModelConfig, *, has_bias: bool) -> tuple[float, ...]:
    """List what may be added to a norm's stored weight to give its gain: 1 in Gemma and its like, else usually 0."""
    is_one_plus = config.model_type in _GAIN_IS_ONE_PLUS_WEIGHT and not has_bias  # a vision tower's norms have biases
    return (1.0,) if is_one_plus else (0.0, 1.0)


def is_rounded_as_gain(norm: Match) -> bool:
    """Tell a weight w that came back from 1 + w. llmcompressor does that to Gemma's norms, whatever its recipe."""
    stored = norm.stored
    if stored is None or not (stored.is_plain and norm.source.is_plain and stored.tensor.dtype.is_wide_float):
        return False
    is_vector = len(stored.shape) == 1 and stored.shape == norm.expected.shape and stored.shape[0] <= CHUNK
    if not is_vector or not stored.name.endswith("norm.weight") or norm.source.tensor.same_bytes(stored.tensor):
        return False
    nearest = Grid(stored.tensor.dtype).nearest
    before = norm.expected.array().astype(np.float64)
    after = stored.tensor.array()
    is_only_cast = np.array_equal(nearest(before), after)
    return not is_only_cast and bool(np.array_equal(nearest(nearest(1 + before) - 1), after))


def has_changed(norm: Match) -> bool:
    """Tell whether a norm's weight differs from the source's by more than rounding explains."""
    assert norm.stored is not None
    stored = norm.stored.tensor
    before = norm.expected.array()
    allowed = np.abs(before) * stored.dtype.roundoff + stored.dtype.underflow
    return bool(np.any(np.abs(stored.array() - before) > allowed)) and not is_rounded_as_gain(norm)


def gain_ratio(norm: Match, offset: float, witness: Estimate) -> Scaling | None:
    """Give the factor by which a norm's readers must make up for its new gain, or None if none can."""
    assert norm.stored is not None
    dtype = norm.stored.tensor.dtype
    stored = norm.stored.tensor.array().astype(np.float64)
    before = norm.expected.array().astype(np.float64) + offset
    after = stored + offset
    roundoff = max(dtype.roundoff, norm.source.value_type.roundoff)
    tolerance = GAIN_ROUNDINGS * roundoff + (np.abs(stored) * dtype.roundoff + dtype.underflow) / np.abs(after)
    # A channel without gain is silent, so any factor will do for it. Take the one that a reader shows.
    is_silent = (after == 0) & (np.abs(before) < NEGLIGIBLE_GAIN)
    factor = np.where(is_silent, np.exp(witness.log), before / after)
    if not np.all(np.isfinite(factor) & (factor > 0)):
        return None
    return Scaling(factor.astype(np.float32), np.fmin(tolerance, MAX_FACTOR_DOUBT).astype(np.float32))
