"""What a GGUF tensor should hold, and the forms in which llama.cpp's encoder may have read that."""

from __future__ import annotations

from dataclasses import dataclass

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.evidence.flaws import Uncertainty
from validator.formats.gguf.file.types import BF16, F16, GgmlType, block_types
from validator.tensors.computed import Margin, margin_of
from validator.tensors.dtypes import BFLOAT16, FLOAT16, as_float32
from validator.tensors.lazy import Array, Lazy, RowMajor
from validator.weights.derived import Derived

# The block types that a file can be made from, and that are encoded here without libggml.
_INTERMEDIATE_TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")


@dataclass(slots=True, eq=False, kw_only=True)
class Expectation(Derived):
    """If the source is itself quantized, its values are a DecodedBlocks."""

    is_guessed: bool = False
    """The source tensor, or what the converter does to it, is not known for certain. A mismatch is then a warning."""
    alternatives: tuple[Lazy, ...] = ()
    """Other values, as many, that a sound converter may have made."""
    tolerance: float = 0.0
    """For computed values that stay in float: the share of each by which other arithmetic may move it."""
    is_conversion: bool = False
    """The source was itself converted from a checkpoint, which the encoder may have read with more digits."""

    @property
    def margin(self) -> Margin:
        """How far the converter's own arithmetic, and its decoding or merging of the source, may lie from ours."""
        relative, absolute = margin_of(self.sources) or Margin()
        return Margin(relative + self.tolerance, absolute)

    @property
    def uncertainty(self) -> Uncertainty:
        dtype = self.dtype
        relative, absolute = self.margin
        is_rounded = self.is_conversion and dtype.is_float
        # F16 holds each weight of BF16 but the tiniest, so a file cannot show that it was used.
        underflow = FLOAT16.underflow if dtype is BFLOAT16 else dtype.underflow if is_rounded else 0
        return Uncertainty(relative + (dtype.roundoff if is_rounded else 0), absolute + underflow)

    @property
    def sound_values(self) -> list[Lazy]:
        return [self.values, *(values.reshaped(self.shape) for values in self.alternatives)]

    def encoder_inputs(self, stored_type: GgmlType) -> list[Lazy]:
        """List what the encoder may have read, the likeliest first: the values, or their F16 or BF16 conversion."""
        inputs = self.sound_values
        if stored_type.is_float and not stored_type.dtype.is_half:
            return inputs
        # A computed value may have more digits than its source's type.
        halves = [half for half in (F16, BF16) if half != stored_type and (self.how or half.dtype is not self.dtype)]
        return inputs + [_Rounded(values, half) for values in inputs for half in halves]

    def requantized(self, stored_type: GgmlType, *, finer: bool) -> dict[Lazy, str]:
        """Give the values as files of other block types would hold them: those with more bits, or those without."""
        if self.dtype.is_block or not stored_type.is_quantized:
            return {}
        kinds = (kind for kind in block_types().values() if kind.name in _INTERMEDIATE_TYPES and kind != stored_type)
        stored_bytes = stored_type.block_bytes / stored_type.block_values
        return {
            _Rounded(self.values, kind): kind.name
            for kind in kinds
            if (kind.block_bytes / kind.block_values > stored_bytes) == finer and self.size % kind.block_values == 0
        }


class _Rounded(RowMajor):
    """Values as a file of this type holds them."""

    def __init__(self, values: Lazy, kind: GgmlType) -> None:
        self.shape = values.shape
        self._values = values
        self._kind = kind

    def flat(self, start: int, stop: int) -> Array:
        block = self._kind.block_values
        skipped = start % block
        whole_blocks = self._values.flat(start - skipped, stop + -stop % block)
        return codecs.round_to(self._kind, as_float32(whole_blocks))[skipped : skipped + stop - start]
