"""What a GGUF tensor should hold. The source may be another GGUF file or, through a bridge, a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.evidence.flaws import Uncertainty
from validator.formats.gguf.file.types import BF16, F16, GgmlType, block_types
from validator.tensors.computed import Margin
from validator.tensors.dtypes import BFLOAT16, FLOAT16, DType, as_float32
from validator.tensors.lazy import Array, Lazy, Mapped, RowMajor, Shape

# The block types that a file can be made from, and that are encoded here without libggml.
_INTERMEDIATE_TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")


@dataclass(frozen=True)
class Alternative:
    """Other values that the converter may have made of the source."""

    description: str
    values: Lazy
    is_sound: bool = False
    """A tensor that holds sound ones passes. Of the others, one that fits a failed tensor is named as the cause."""
    hint: str = ""


@dataclass(frozen=True)
class Expectation:
    values: Lazy
    """In the stored layout. If the source is itself quantized, a DecodedBlocks."""
    source_name: str
    source_dtype: DType
    source_bytes: int
    is_guessed: bool = False
    """The source tensor, or what the converter does to it, is not known for certain. A mismatch is then a warning."""
    explanation: str = ""
    """What the converter did, such as `permuted`. A sound tensor then counts as explained."""
    alternatives: tuple[Alternative, ...] = ()
    tolerance: float = 0.0
    """For computed values that stay in float: the share of each by which other arithmetic may move it."""
    margin: Margin | None = None
    """How far the converter's own decoding or merging of the source may lie from ours."""
    is_conversion: bool = False
    """The source was itself converted from a checkpoint, which the encoder may have read with more digits."""
    obstacle: str | None = None
    """Why the values cannot be read or compared, if they cannot. The tensor is then unverified."""

    @property
    def size(self) -> int:
        return prod(self.values.shape)

    def reshaped(self, shape: Shape) -> Expectation:
        alternatives = tuple(
            replace(other, values=other.values.reshaped(shape))
            for other in self.alternatives
            if prod(other.values.shape) == self.size
        )
        return replace(self, values=self.values.reshaped(shape), alternatives=alternatives)

    @property
    def uncertainty(self) -> Uncertainty:
        dtype = self.source_dtype
        relative = self.tolerance
        absolute = 0.0
        if self.is_conversion and dtype.is_float:
            relative += dtype.roundoff
            absolute = dtype.underflow
        if dtype is BFLOAT16:  # F16 holds each of its weights but the tiniest, so a file cannot show that it was used
            absolute = FLOAT16.underflow
        margin = self.margin or Margin()
        return Uncertainty(relative + margin.relative, absolute + margin.absolute)

    @property
    def sound_values(self) -> list[Lazy]:
        return [self.values, *(other.values for other in self.alternatives if other.is_sound)]

    def encoder_inputs(self, stored_type: GgmlType) -> list[Lazy]:
        """List what the encoder may have read, the likeliest first: the values, or their F16 or BF16 conversion."""
        inputs = self.sound_values
        if stored_type.is_float and not stored_type.dtype.is_half:
            return inputs
        # A computed value may have more digits than its source's type.
        is_computed = bool(self.explanation)
        halves = [half for half in (F16, BF16) if is_computed or half.dtype is not self.source_dtype]
        return inputs + [_rounded(values, half) for values in inputs for half in halves if half != stored_type]

    def requantized(self, stored_type: GgmlType, *, finer: bool) -> dict[Lazy, str]:
        """Give the values as files of other block types would hold them: those with more bits, or those without."""
        if self.source_dtype.is_block or not stored_type.is_quantized:
            return {}
        kinds = (kind for kind in block_types().values() if kind.name in _INTERMEDIATE_TYPES and kind != stored_type)
        stored_bytes = stored_type.block_bytes / stored_type.block_values
        return {
            _Requantized(self.values, kind): kind.name
            for kind in kinds
            if (kind.block_bytes / kind.block_values > stored_bytes) == finer and self.size % kind.block_values == 0
        }


class _Requantized(RowMajor):
    def __init__(self, values: Lazy, kind: GgmlType) -> None:
        self.shape = values.shape
        self._values = values
        self._kind = kind

    def flat(self, start: int, stop: int) -> Array:
        block = self._kind.block_values
        skipped = start % block
        whole_blocks = self._values.flat(start - skipped, stop + -stop % block)
        return codecs.round_to(self._kind, as_float32(whole_blocks))[skipped : skipped + stop - start]


def _rounded(values: Lazy, half: GgmlType) -> Lazy:
    return Mapped(lambda part: codecs.round_to(half, as_float32(part)), values)
