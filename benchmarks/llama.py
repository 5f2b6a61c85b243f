"""A model shaped like Llama 3, of any size, that is cheap to write in any format.

Each matrix is a seeded choice of rows from one small tile of noise. Every scheme here encodes a row by itself, so a
writer encodes the tile once and then only copies rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

TILE_ROWS = 256
WIDEST = 4096
NARROWEST = 256
HEAD_SIZE = 64
CONTEXT = 2048
EPSILON = 1e-5
ROPE_THETA = 500_000.0
# With fewer, the embedding and the head would make up most of a model.
FEWEST_LAYERS = 4
TENSORS_PER_LAYER = 9
SPECIAL_TOKENS = ("<s>", "</s>")


@dataclass(frozen=True)
class Weight:
    checkpoint_name: str
    gguf_name: str
    shape: tuple[int, ...]
    seed: int
    layer: int | None = None

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    def tile_rows(self) -> np.ndarray:
        """Choose, for each row of a matrix, the row of the tile that it holds."""
        return np.random.default_rng(self.seed).integers(TILE_ROWS, size=self.shape[0])

    def gains(self) -> np.ndarray:
        """Draw the values of a norm, which every float type holds exactly."""
        return np.random.default_rng(self.seed).integers(64, 128, self.shape).astype(np.float32) / 128


@dataclass(frozen=True)
class Llama:
    hidden: int
    feed_forward: int
    vocabulary: int
    layers: int

    @property
    def heads(self) -> int:
        return self.hidden // HEAD_SIZE

    @property
    def kv_heads(self) -> int:
        return max(1, self.heads // 4)

    @property
    def tokens(self) -> list[str]:
        return [*SPECIAL_TOKENS, "a", "b", "ab", *(f"token{index:x}" for index in range(5, self.vocabulary))]

    def weights(self) -> Iterator[Weight]:
        table = (self.vocabulary, self.hidden)
        yield Weight("model.embed_tokens.weight", "token_embd.weight", table, seed=0)
        yield Weight("model.norm.weight", "output_norm.weight", (self.hidden,), seed=1)
        yield Weight("lm_head.weight", "output.weight", table, seed=2)
        for layer in range(self.layers):
            for index, (module, short_name, shape) in enumerate(self._layer()):
                seed = 3 + layer * TENSORS_PER_LAYER + index
                yield Weight(
                    f"model.layers.{layer}.{module}.weight", f"blk.{layer}.{short_name}.weight", shape, seed, layer
                )

    def _layer(self) -> list[tuple[str, str, tuple[int, ...]]]:
        hidden = self.hidden
        kv_rows = self.kv_heads * HEAD_SIZE
        return [
            ("input_layernorm", "attn_norm", (hidden,)),
            ("self_attn.q_proj", "attn_q", (hidden, hidden)),
            ("self_attn.k_proj", "attn_k", (kv_rows, hidden)),
            ("self_attn.v_proj", "attn_v", (kv_rows, hidden)),
            ("self_attn.o_proj", "attn_output", (hidden, hidden)),
            ("post_attention_layernorm", "ffn_norm", (hidden,)),
            ("mlp.gate_proj", "ffn_gate", (self.feed_forward, hidden)),
            ("mlp.up_proj", "ffn_up", (self.feed_forward, hidden)),
            ("mlp.down_proj", "ffn_down", (hidden, self.feed_forward)),
        ]


def sized(size_mb: float) -> Llama:
    """Shape a model that takes this much at two bytes a weight. The two tables take up what the layers leave."""
    values = size_mb * 1e6 / 2
    hidden = WIDEST
    while hidden > NARROWEST and (FEWEST_LAYERS + 1) * _layer_values(hidden) > values:
        hidden //= 2
    layers = max(1, int(values / _layer_values(hidden) - 0.5))
    vocabulary = max(TILE_ROWS, round((values - layers * _layer_values(hidden)) / (2 * hidden)))
    return Llama(hidden, _feed_forward(hidden), vocabulary, layers)


def with_tensors(count: int) -> Llama:
    """Shape a model of so many tiny tensors."""
    return Llama(HEAD_SIZE, HEAD_SIZE, TILE_ROWS, max(1, count // TENSORS_PER_LAYER))


def _feed_forward(hidden: int) -> int:
    return 7 * hidden // 2 // NARROWEST * NARROWEST


def _layer_values(hidden: int) -> float:
    return hidden * (2.5 * hidden + 3 * _feed_forward(hidden))


@cache
def tile(row_length: int, dtype: np.dtype) -> np.ndarray:
    """Draw rows with the heavy tails of trained weights."""
    return (np.random.default_rng(row_length).standard_t(8, (TILE_ROWS, row_length)) * 0.02).astype(dtype)


def compensated(steps: np.ndarray, spread: float) -> np.ndarray:
    """Give 4-bit codes around 8, moved by noise. The first input has no earlier errors to absorb, and stays exact."""
    noise = np.random.default_rng(0).normal(0, spread, steps.shape)
    noise[:, 0] = 0
    return (np.rint(steps + noise).clip(-8, 7) + 8).astype(np.uint8)


def bands(encoded_tile: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), TILE_ROWS):
        yield encoded_tile[rows[start : start + TILE_ROWS]]
