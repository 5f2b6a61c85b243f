"""The tensors that the converter computes from config.json: divisors of the rotary frequencies, and constant gains."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from validator.architectures.config import ModelConfig, first_number
from validator.architectures.llama_cpp.operations import count
from validator.bridges import rope
from validator.system.documents import as_object
from validator.tensors.lazy import Array

# A frequency that is divided by this turns nothing.
_STILL = 1e30


def computed_tensors(config: ModelConfig) -> Iterator[tuple[str, Array]]:
    kind = config.rope["rope_type"]
    if kind == "llama3" and (divisors := _llama3(config)) is not None:
        yield "rope_freqs.weight", divisors.astype(np.float32)
    if kind == "proportional" and (divisors := _proportional(config)) is not None:
        yield "rope_freqs.weight", divisors.astype(np.float32)
    for length in ("long", "short"):
        if (divisors := rope.longrope_divisors(config, f"{length}_factor")) is not None:
            yield f"rope_factors_{length}.weight", divisors.astype(np.float32)


def constant_gains(config: ModelConfig, kinds: Mapping[str, str | None], names: Iterable[str]) -> dict[str, Array]:
    """Give these norms to each block that has one of the named tensors as its queries."""
    size = min(config.head_size or 0, rope.MAX_ROTARY_SIZE)
    blocks = [name.removesuffix("attn_q.weight") for name in names if name.endswith(".attn_q.weight")]
    gains: dict[str, Array] = {}
    for kind, key in kinds.items():
        declared = first_number(config.values, key) if key else None
        values = np.full(size, declared.value if declared else 1, np.float32)
        gains.update((f"{block}{kind}.weight", values) for block in blocks)
    return gains


def _llama3(config: ModelConfig) -> Array | None:
    """Step 3.5 rotates half of a head in its global layers, and the table is filled up with ones."""
    frequencies = rope.unscaled_frequencies(config)
    if frequencies is None:
        return None
    spare = min(config.head_size or 0, rope.MAX_ROTARY_SIZE) // 2 - len(frequencies)
    return np.pad(rope.llama3_divisors(config, frequencies), (0, max(spare, 0)), constant_values=1)


def _proportional(config: ModelConfig) -> Array | None:
    """Gemma 4's global layers have wider heads, and turn only the fastest of their pairs."""
    by_layer = (
        count(ModelConfig(as_object(each)), "head_dim")
        for each in as_object(config.values.get("per_layer_config")).values()
    )
    size = max(by_layer, default=0) or count(config, "global_head_dim")
    share = first_number(config.rope, "partial_rotary_factor")
    if not 2 <= size <= rope.MAX_ROTARY_SIZE:
        return None
    turned = int(size * (share.value if share else 1) / 2)
    return np.where(np.arange(size // 2) < turned, 1, _STILL)
