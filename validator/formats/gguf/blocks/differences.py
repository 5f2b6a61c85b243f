"""How stored blocks differ from a reference's, bit for bit. NaNs with equal bits are therefore equal."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from validator.tensors.lazy import Array


@dataclass(frozen=True)
class Differences:
    blocks: int = 0
    differing_blocks: int = 0
    bits: int = 0
    differing_bits: int = 0

    def __add__(self, other: Differences) -> Differences:
        return Differences(
            self.blocks + other.blocks,
            self.differing_blocks + other.differing_blocks,
            self.bits + other.bits,
            self.differing_bits + other.differing_bits,
        )

    def __str__(self) -> str:
        blocks = share(self.differing_blocks, self.blocks)
        bits = share(self.differing_bits, self.bits)
        return f"{blocks} blocks differ from the reference, in {bits} bits"


def share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({100 * part / max(whole, 1):.3g}%)"


def compare(found: Array, reference: Array) -> tuple[Differences, Array]:
    """Count the differences of two uint8 [blocks, bytes of a block], and list the blocks that differ."""
    changed = found ^ reference
    if not np.count_nonzero(changed):
        return Differences(len(found), 0, 8 * found.size, 0), np.empty(0, np.intp)
    bits = np.einsum("ij->i", np.bitwise_count(changed), dtype=np.uint16)
    indexes = np.flatnonzero(bits)
    return Differences(len(found), len(indexes), 8 * found.size, int(bits.sum())), indexes
