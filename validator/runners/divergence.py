"""How far one language model's next-token distributions are from another's."""

from __future__ import annotations

import math

import numpy as np

from validator.tensors.lazy import CHUNK, Array

NO_TOKEN = -1
"""Stands for the token after the last position."""


class Divergence:
    """KL(reference, other) at each position, in nats, with the figures that are quoted beside it."""

    def __init__(self) -> None:
        self._by_position: list[float] = []
        self._agreeing = 0
        self._added_surprise: list[float] = []

    def add(self, reference: Array, other: Array, next_tokens: Array | None = None) -> None:
        """Take in logits of one shape, with the vocabulary last, and perhaps the token that follows each position."""
        if not reference.size:
            return
        width = reference.shape[-1]
        reference = reference.reshape(-1, width)
        other = other.reshape(-1, width)
        following = np.full(len(reference), NO_TOKEN) if next_tokens is None else next_tokens.reshape(-1)
        step = max(1, CHUNK // width)
        for start in range(0, len(reference), step):
            rows = slice(start, start + step)
            self._add_rows(reference[rows], other[rows], following[rows])

    def _add_rows(self, reference: Array, other: Array, following: Array) -> None:
        self._agreeing += int(np.count_nonzero(reference.argmax(-1) == other.argmax(-1)))
        log_ratio, probability = _softmax(reference)
        log_ratio -= _softmax(other)[0]
        known = np.flatnonzero((following >= 0) & (following < reference.shape[-1]))
        self._added_surprise += log_ratio[known, following[known]].tolist()
        log_ratio[probability == 0] = 0  # a token that is masked out
        self._by_position += np.einsum("ij,ij->i", probability, log_ratio).tolist()

    @property
    def positions(self) -> int:
        return len(self._by_position)

    @property
    def mean(self) -> float:
        """NaN if there is no position, or if a logit is NaN."""
        return float(np.maximum(0, np.mean(self._by_position))) if self._by_position else math.nan

    @property
    def upper_quartile(self) -> float:
        """A figure that a few positions cannot move, as those do at which a near tie picks another expert."""
        return float(np.maximum(0, np.quantile(self._by_position, 0.75)))

    @property
    def standard_error(self) -> float:
        """Of the mean, taking the positions as independent, as llama-perplexity does."""
        return float(np.std(self._by_position)) / math.sqrt(max(1, self.positions - 1))

    @property
    def top1(self) -> float:
        """The share of positions at which both models pick the same token."""
        return self._agreeing / self.positions

    @property
    def perplexity_ratio(self) -> float | None:
        """The other model's perplexity over the reference's; None if no position has a next token."""
        return float(np.exp(np.mean(self._added_surprise))) if self._added_surprise else None


def _softmax(logits: Array) -> tuple[Array, Array]:
    """Return the logarithms of the probabilities, and the probabilities."""
    shifted = logits.astype(np.float64)
    shifted -= logits.max(-1, keepdims=True)
    powers = np.exp(shifted)
    total = powers.sum(-1, keepdims=True)
    shifted -= np.log(total)
    powers /= total
    return shifted, powers
