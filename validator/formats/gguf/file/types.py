"""Tensor types. Block sizes come from the gguf package; without it, only the plain types are known."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

INSTALL = "the gguf package is not installed (it is the extra quantvet[gguf]: pip install gguf)"


class TensorType(NamedTuple):
    code: int
    name: str
    block: int = 0
    """The weights in a block; 0 if the type is unknown."""
    size: int = 0
    """The bytes of a block."""
    mantissa: int = 0
    """Of a float type."""
    min_exponent: int = 0

    @property
    def known(self) -> bool:
        return self.block > 0

    @property
    def is_float(self) -> bool:
        return self.mantissa > 0

    @property
    def is_quantized(self) -> bool:
        """Every type that was added to ggml since the plain ones is."""
        return self.block != 1

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a normal number to this type; 0 unless it is a float type."""
        return 2.0 ** -(self.mantissa + 1) if self.is_float else 0.0

    @property
    def underflow(self) -> float:
        """The largest absolute error of rounding a subnormal number to it."""
        return self.roundoff * 2.0**self.min_exponent


F32 = TensorType(0, "F32", 1, 4, 23, -126)
F16 = TensorType(1, "F16", 1, 2, 10, -14)
BF16 = TensorType(30, "BF16", 1, 2, 7, -126)
F64 = TensorType(28, "F64", 1, 8, 52, -1022)
_INTEGERS = [TensorType(24 + power, f"I{8 << power}", 1, 1 << power) for power in range(4)]
_PLAIN = {plain.code: plain for plain in (F32, F16, BF16, F64, *_INTEGERS)}


@cache
def block_types() -> dict[int, TensorType]:
    """Empty if the gguf package is absent."""
    try:
        from gguf import GGML_QUANT_SIZES
    except ImportError:
        return {}
    found = (TensorType(int(kind), kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items())
    # The package gives Q8_1, which only holds activations, 40 bytes a block where ggml has 36.
    return {kind.code: kind for kind in found if kind.code not in _PLAIN and kind.name != "Q8_1"}


def by_code(code: int) -> TensorType:
    return _PLAIN.get(code) or block_types().get(code) or TensorType(code, f"TYPE_{code}")


def why_unknown(kind: TensorType) -> str:
    return f"the installed gguf package does not know type {kind.code}" if block_types() else INSTALL


def preset_name(file_type: int | None) -> str | None:
    """What `general.file_type` stands for, such as Q4_K_M. A preset mixes several types."""
    try:
        from gguf import LlamaFileType
    except ImportError:
        return None
    names = {int(preset): preset.name.partition("_")[2] for preset in LlamaFileType}
    return None if file_type is None else names.get(file_type) or None
