"""The rotary frequencies that a checkpoint's config asks for. No tensor holds them, so converters compute them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from validator.architectures.config import ModelConfig, Setting, first_number
from validator.system.documents import as_list
from validator.tensors.lazy import Array

# No model has heads this wide. It bounds what a config can make us allocate.
MAX_ROTARY_SIZE = 2**14


class Use(Enum):
    """When a model with several rotations takes one."""

    ALWAYS = auto()
    SHORT = auto()
    """Up to the length that it was first trained on."""
    LONG = auto()
    LOCAL = auto()
    """In the layers that have a sliding window."""


@dataclass(frozen=True)
class Rotation:
    """Position p turns pair i of a head by the angle p * frequencies[i], and scales it by `gain`."""

    frequencies: Array
    gain: float = 1.0
    use: Use = Use.ALWAYS


def rotary_size(config: ModelConfig) -> int | None:
    """Count the dimensions of a head that are rotated."""
    share = first_number({**config.values, **config.rope}, "partial_rotary_factor", "rotary_pct", "rope_pct")
    if config.head_size is None:
        return None
    size = int(config.head_size * (share.value if share else 1))
    return size if 2 <= size <= MAX_ROTARY_SIZE else None


def unscaled_frequencies(config: ModelConfig, base_key: str = "rope_theta") -> Array | None:
    base = first_number({**config.values, **config.rope}, base_key, "rotary_emb_base")
    size = rotary_size(config)
    if base is None or size is None or base.value <= 1:
        return None
    frequencies: Array = float(base.value) ** (-np.arange(0, size, 2) / size)
    return frequencies


def rotations(config: ModelConfig) -> list[Rotation]:
    """List every rotation that the model uses. The list is empty if the config does not determine them."""
    unscaled = unscaled_frequencies(config)
    scale = _SCALINGS.get(str(config.rope["rope_type"]))
    if unscaled is None or scale is None:
        return []
    found = scale(config, unscaled)
    # Gemma 3's sliding-window layers have a base of their own, and no scaling.
    if found and (local := unscaled_frequencies(config, "rope_local_base_freq")) is not None:
        found.append(Rotation(local, use=Use.LOCAL))
    return found


def _setting(config: ModelConfig, key: str, default: float = 0) -> float:
    """Read a positive rotary setting."""
    declared = first_number(config.rope, key)
    return declared.value if declared and declared.value > 0 else default


def _unscaled(config: ModelConfig, frequencies: Array) -> list[Rotation]:
    return [Rotation(frequencies)]


def _linear(config: ModelConfig, frequencies: Array) -> list[Rotation]:
    return [Rotation(frequencies / _setting(config, "factor", 1))]


def llama3_divisors(config: ModelConfig, frequencies: Array) -> Array:
    """Slow long wavelengths by `factor`, keep short ones, and blend those between. The defaults are Llama 3.1's."""
    low = _setting(config, "low_freq_factor", 1)
    high = _setting(config, "high_freq_factor", 4)
    turns_in_context = _setting(config, "original_max_position_embeddings", 8192) * frequencies / (2 * math.pi)
    kept = turns_in_context > high if high <= low else np.clip((turns_in_context - low) / (high - low), 0, 1)
    divisors: Array = 1 / (kept + (1 - kept) / _setting(config, "factor", 8))
    return divisors


def _llama3(config: ModelConfig, frequencies: Array) -> list[Rotation]:
    return [Rotation(frequencies / llama3_divisors(config, frequencies))]


def longrope_divisors(config: ModelConfig, key: str) -> Array | None:
    """Read `short_factor` or `long_factor`: one divisor for each frequency."""
    values = as_list(config.rope.get(key))
    are_divisors = all(type(value) in (int, float) and 0 < value < 2**63 for value in values)
    return np.array(values, np.float64) if values and are_divisors else None


def _longrope(config: ModelConfig, frequencies: Array) -> list[Rotation]:
    trained = _setting(config, "original_max_position_embeddings")
    context = config.count(Setting.CONTEXT_LENGTH)
    if trained <= 1 or context is None:
        return []
    stretch = max(1, _setting(config, "factor", context / trained))
    gain = _setting(config, "attention_factor", math.sqrt(1 + math.log(stretch) / math.log(trained)))
    found = []
    for length, use in (("short", Use.SHORT), ("long", Use.LONG)):
        divisors = longrope_divisors(config, f"{length}_factor")
        if divisors is None or divisors.shape != frequencies.shape:
            return []
        found.append(Rotation(frequencies / divisors, _setting(config, f"{length}_mscale", gain), use))
    return found


def _yarn(config: ModelConfig, frequencies: Array) -> list[Rotation]:
    """YaRN (https://arxiv.org/abs/2309.00071) blends between the pairs that turn 32 times in a context, and once."""
    factor = _setting(config, "factor")
    trained = _setting(config, "original_max_position_embeddings", config.count(Setting.CONTEXT_LENGTH) or 0)
    if factor < 1 or not trained or len(frequencies) < 2 or "mscale" in config.rope:
        return []
    decay = math.log(frequencies[0] / frequencies[1])
    if not decay:
        return []
    # Each logarithm is finite, where that of the quotient need not be.
    first, last = (
        (math.log(trained) - math.log(2 * math.pi) - math.log(turns)) / decay
        for turns in (_setting(config, "beta_fast", 32), _setting(config, "beta_slow", 1))
    )
    if config.rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = float(max(first, 0))
    last = float(min(last, 2 * len(frequencies) - 1))
    slowed = np.clip((np.arange(len(frequencies)) - first) / max(last - first, 1e-3), 0, 1)
    gain = _setting(config, "attention_factor", 1 + 0.1 * math.log(factor))
    return [Rotation(frequencies * (1 - slowed + slowed / factor), gain)]


_SCALINGS: dict[str, Callable[[ModelConfig, Array], list[Rotation]]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it differs only past the trained length
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
