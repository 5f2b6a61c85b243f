"""ggml's tensor types. Block sizes come from the gguf package; without it, only the plain types are known."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from validator.tensors import dtypes
from validator.tensors.dtypes import DType

PACKAGE_MISSING = "the gguf package is not installed (it is the extra quantvet[gguf]: pip install gguf)"

# llama.cpp's loader (ggml/src/gguf.cpp) refuses these codes, whose types it once had.
REMOVED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}
# llama.cpp has these types, and gguf 0.19 has not.
UNRELEASED_TYPES = {42: "Q2_0", 43: "F8_E4M3"}
# The number of codes that llama.cpp has given out: GGML_TYPE_COUNT.
TYPE_COUNT = 44


@dataclass(frozen=True)
class GgmlType:
    """An element type under ggml's code and name. A plain type has blocks of one value."""

    code: int
    name: str
    dtype: DType

    @property
    def is_known(self) -> bool:
        return self.dtype.bits > 0

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    @property
    def is_quantized(self) -> bool:
        """An unknown type counts, since every type that was added to ggml after the plain ones is quantized."""
        return self.dtype.is_block

    @property
    def block_values(self) -> int:
        return self.dtype.block

    @property
    def block_bytes(self) -> int:
        return self.dtype.block_bytes

    @property
    def unit(self) -> str:
        """What messages count in a tensor of this type."""
        return "blocks" if self.is_quantized else "values"


F32 = GgmlType(0, "F32", dtypes.FLOAT)
F16 = GgmlType(1, "F16", dtypes.FLOAT16)
F64 = GgmlType(28, "F64", dtypes.DOUBLE)
BF16 = GgmlType(30, "BF16", dtypes.BFLOAT16)
_INTEGER_TYPES = (
    GgmlType(24, "I8", dtypes.INT8),
    GgmlType(25, "I16", dtypes.INT16),
    GgmlType(26, "I32", dtypes.INT32),
    GgmlType(27, "I64", dtypes.INT64),
)
_PLAIN_TYPES = {plain.code: plain for plain in (F32, F16, F64, BF16, *_INTEGER_TYPES)}


def _quantized(code: int, name: str, values: int, nbytes: int) -> GgmlType:
    return GgmlType(code, name, dtypes.block_type(name, values=values, nbytes=nbytes))


@cache
def block_types() -> dict[int, GgmlType]:
    """List the quantized types by code. There are none if the gguf package is absent."""
    try:
        from gguf import GGML_QUANT_SIZES
    except ImportError:
        return {}
    found = (_quantized(int(member), member.name, *sizes) for member, sizes in GGML_QUANT_SIZES.items())
    # The package gives Q8_1, which only holds activations, 40 bytes a block where ggml has 36.
    return {each.code: each for each in found if each.code not in _PLAIN_TYPES and each.name != "Q8_1"}


def by_code(code: int) -> GgmlType:
    if code in _PLAIN_TYPES:
        return _PLAIN_TYPES[code]
    return block_types().get(code) or _quantized(code, f"TYPE_{code}", values=1, nbytes=0)


def why_unknown(ggml_type: GgmlType) -> str:
    code = ggml_type.code
    if code in REMOVED_TYPES:
        return f"type {code} ({REMOVED_TYPES[code]}) was removed from llama.cpp"
    if not block_types():
        return PACKAGE_MISSING
    if code in UNRELEASED_TYPES:
        return f"type {code} ({UNRELEASED_TYPES[code]}) is newer than the installed gguf package"
    return f"the installed gguf package does not know type {code}"


def preset_name(file_type: int | None) -> str | None:
    """Name the preset that `general.file_type` stands for, such as Q4_K_M. A preset mixes several types."""
    try:
        from gguf import LlamaFileType
    except ImportError:
        return None
    for preset in LlamaFileType:
        if preset == file_type and preset is not LlamaFileType.GUESSED:
            return str(preset.name.partition("_")[2])
    return None
