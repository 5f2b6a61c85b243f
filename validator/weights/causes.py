"""The causes of a wrong tensor, and the sentence and hint that report each."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Cause(Enum):
    """Its value is its sentence, in which `{}` stands for a diagnosis's detail."""

    UNKNOWN = ""
    OFFERED = "{}"
    """A format's own hypothesis, which brings its sentence."""

    # The layout of the codes.
    TRANSPOSED = "transposed: its rows and columns are exchanged"
    CODES_TRANSPOSED = "transposed: the codes are stored in the other order"
    NIBBLES_SWAPPED = "nibbles swapped: the two 4-bit codes of each byte are in the wrong order"
    PACK_ORDER = "wrong pack order: the codes of each word are not packed in the order that is declared"
    READ_AS_SIGNED = "unsigned codes are read as signed"
    READ_AS_UNSIGNED = "signed codes are read as unsigned"
    TOP_BIT_FLIPPED = "the top bit of every code is flipped, as between signed and unsigned"
    SHIFTED = "shifted offset: the data lies {}"

    # Scales and zero points.
    WRONG_AXIS = "wrong axis: the scales run along the other one"
    INVERTED_SCALE = "inverted scale: the file holds the reciprocal of the right one"
    SCALES_PERMUTED = "scales permuted: they are the right scales in the wrong order"
    OTHER_SCALES = "the codes are right, but belong to other scales"
    SCALE_TOO_SMALL = "the scale is far too small: {} values lie beyond the range"
    SCALE_TOO_LARGE = "the whole tensor decodes to zero, though the source is not: its scale is too large"
    CUT_OFF = "the codes are cut off well inside the range that the scales span"
    ZERO_POINT_OFF_BY_ONE = "the codes are right, but the zero points are off by one"
    OTHER_ZERO_POINTS = "the codes are right, but belong to other zero points"
    RESCALE_NOT_UNDONE = "its channels are rescaled, but {}"

    # Damage.
    ZEROED = "the whole tensor decodes to zero"
    BLOCK_ZEROED = "that block decodes to zero"
    LOCAL_DAMAGE = "local damage: the rest of the tensor is right"
    CLAMPED = "clamped to the float16 range"
    NOT_FINITE = "it holds NaN or infinity where the source has a number"

    # Other values than the source's.
    OTHER_LAYER = "it holds another layer's weights, those of {}"
    OTHER_CHECKPOINT = "it was quantized from other values, as from another checkpoint"
    MOST_LAYERS_DIFFER = "most layers differ, as if it was made from another checkpoint"

    # Biases.
    BIAS_ZEROED = "the bias is all zero"
    BIAS_PARTLY_ZEROED = "part of the bias is zeroed"
    BIAS_SCALED = "it is {}"
    BIAS_REORDERED = "its values are the source's in another order"
    BIAS_NOT_RESCALED = "its layer's channels were rescaled, and it has the source's values"
    BIAS_NOT_CORRECTED = OFFERED


_CHECK_THE_SOURCE = "Check that the source is the checkpoint that was quantized; if it is, quantize again from it."
_CHECK_THE_PACKING = "Export again, and check that the packer and the declared layout agree on the order of codes."

# The other causes take the hint of their rule.
_HINTS = {
    Cause.CLAMPED: "Keep this node in float32 with the converter's `node_block_list` or `op_block_list`.",
    Cause.SCALES_PERMUTED: "Quantize again; any step that reorders channels must reorder scales and codes together.",
    Cause.NIBBLES_SWAPPED: _CHECK_THE_PACKING,
    Cause.PACK_ORDER: _CHECK_THE_PACKING,
    Cause.ZERO_POINT_OFF_BY_ONE: (
        "Export again, and check that the packer and the declared layout agree on zero points: "
        "GPTQ's first format stores them less one, and its second as they are."
    ),
    Cause.INVERTED_SCALE: "Export again, and check whether the layout multiplies by this scale or divides by it.",
    Cause.OTHER_CHECKPOINT: _CHECK_THE_SOURCE,
    Cause.MOST_LAYERS_DIFFER: _CHECK_THE_SOURCE,
}


@dataclass(frozen=True, slots=True)
class Diagnosis:
    cause: Cause = Cause.UNKNOWN
    detail: str = ""
    """What the cause's sentence leaves open, such as the other layer's name."""
    reproduced: bool = False
    """The cause was tried on the data and gives the stored values, which proves that the tensor is wrong."""
    own_hint: str = ""

    @property
    def is_known(self) -> bool:
        return self.cause is not Cause.UNKNOWN

    @property
    def sentence(self) -> str:
        return self.cause.value.format(self.detail)

    @property
    def hint(self) -> str:
        """Empty if the cause has no advice of its own."""
        return self.own_hint or _HINTS.get(self.cause, "")


UNDIAGNOSED = Diagnosis()
