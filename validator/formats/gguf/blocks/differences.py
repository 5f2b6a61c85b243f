"""How stored blocks differ from a reference's, bit for bit. NaNs with equal bits are therefore equal."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from validator.tensors.lazy import Array


class Differences(NamedTuple):
    blocks: int = 0
    differing_blocks: int = 0
    bits: int = 0
    differing_bits: int = 0

    def plus(self, other: Differences) -> Differences:
        return Differences(*(a + b for a, b in zip(self, other, strict=True)))

    def __str__(self) -> str:
        blocks, bits = share(self.differing_blocks, self.blocks), share(self.differing_bits, self.bits)
        return f"{blocks} blocks differ from the reference, in {bits} bits"


def share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({100 * part / max(whole, 1):.3g}%)"


def compare(found: Array, reference: Array) -> tuple[Differences, Array]:
    """Both are uint8 [blocks, bytes of a block]. Also gives the indexes of the blocks that differ."""
    changed = found ^ reference
    if not changed.any():
        return Differences(len(found), 0, 8 * found.size, 0), np.empty(0, np.intp)
    bits = np.einsum("ij->i", np.bitwise_count(changed), dtype=np.uint16)
    indexes = np.flatnonzero(bits)
    return Differences(len(found), len(indexes), 8 * found.size, int(bits.sum())), indexes
