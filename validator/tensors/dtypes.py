"""Element types. They go by ONNX's names and numbers; another format maps its own onto them."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Values. For fewer, the calls that move their bits cost more than a plain conversion.
_WORTH_MOVING = 1024


class DType(NamedTuple):
    code: int
    name: str
    bits: int
    """Of one value, or for a block type of one block. 0 if the type cannot be read."""
    kind: str
    """`int`, `uint`, `float`, `block` or `other`."""
    numpy: str
    """What a value is read as. Types that numpy lacks are widened to int8, uint8 or float32."""
    narrow: str = ""
    """The name in ml_dtypes of a float type that numpy lacks."""
    mantissa: int = 0
    min_exponent: int = 0
    """The smallest normal number is 2 to this power."""
    largest: float = 0.0
    block: int = 1
    """How many values are stored together, with their scales."""

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_block(self) -> bool:
        return self.kind == "block"

    @property
    def is_half(self) -> bool:
        """float16 or bfloat16."""
        return self.kind == "float" and self.bits == 16

    @property
    def is_wide_float(self) -> bool:
        """A type that models compute in, as opposed to a float8 or float4 code."""
        return self.kind == "float" and self.bits >= 16

    @property
    def range(self) -> tuple[float, float]:
        if self.kind == "int":
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        if self.kind == "uint":
            return 0, 2**self.bits - 1
        return -self.largest, self.largest

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a normal number to this float type."""
        return 2.0 ** -(self.mantissa + 1)

    @property
    def underflow(self) -> float:
        """The largest absolute error of rounding a subnormal number to this float type."""
        return self.roundoff * 2.0**self.min_exponent

    @property
    def block_bytes(self) -> int:
        """The size of a block, or of one value of a plain type that has at least eight bits."""
        return self.bits // 8

    def nbytes(self, count: int) -> int:
        """The bytes that this many values take."""
        return (count // self.block * self.bits + 7) // 8


def block_type(name: str, *, values: int, nbytes: int) -> DType:
    """Declare a type that stores `values` values in each block of `nbytes` bytes. Its format decodes it."""
    return DType(0, name, 8 * nbytes, "block", "<f4", block=values)


FLOAT = DType(1, "FLOAT", 32, "float", "<f4", "", 23, -126, 3.4028234663852886e38)
UINT8 = DType(2, "UINT8", 8, "uint", "u1")
INT8 = DType(3, "INT8", 8, "int", "i1")
UINT16 = DType(4, "UINT16", 16, "uint", "<u2")
INT16 = DType(5, "INT16", 16, "int", "<i2")
INT32 = DType(6, "INT32", 32, "int", "<i4")
INT64 = DType(7, "INT64", 64, "int", "<i8")
STRING = DType(8, "STRING", 0, "other", "u1")
BOOL = DType(9, "BOOL", 8, "other", "u1")
FLOAT16 = DType(10, "FLOAT16", 16, "float", "<f2", "", 10, -14, 65504.0)
DOUBLE = DType(11, "DOUBLE", 64, "float", "<f8", "", 52, -1022, 1.7976931348623157e308)
UINT32 = DType(12, "UINT32", 32, "uint", "<u4")
UINT64 = DType(13, "UINT64", 64, "uint", "<u8")
COMPLEX64 = DType(14, "COMPLEX64", 64, "other", "<c8")
COMPLEX128 = DType(15, "COMPLEX128", 128, "other", "<c16")
BFLOAT16 = DType(16, "BFLOAT16", 16, "float", "<f4", "bfloat16", 7, -126, 3.3895313892515355e38)
FLOAT8E4M3FN = DType(17, "FLOAT8E4M3FN", 8, "float", "<f4", "float8_e4m3fn", 3, -6, 448.0)
FLOAT8E4M3FNUZ = DType(18, "FLOAT8E4M3FNUZ", 8, "float", "<f4", "float8_e4m3fnuz", 3, -7, 240.0)
FLOAT8E5M2 = DType(19, "FLOAT8E5M2", 8, "float", "<f4", "float8_e5m2", 2, -14, 57344.0)
FLOAT8E5M2FNUZ = DType(20, "FLOAT8E5M2FNUZ", 8, "float", "<f4", "float8_e5m2fnuz", 2, -15, 57344.0)
UINT4 = DType(21, "UINT4", 4, "uint", "u1")
INT4 = DType(22, "INT4", 4, "int", "i1")
FLOAT4E2M1 = DType(23, "FLOAT4E2M1", 4, "float", "<f4", "float4_e2m1fn", 1, 0, 6.0)
FLOAT8E8M0 = DType(24, "FLOAT8E8M0", 8, "float", "<f4", "float8_e8m0fnu", 0, -127, 2.0**127)
UINT2 = DType(25, "UINT2", 2, "uint", "u1")
INT2 = DType(26, "INT2", 2, "int", "i1")
FLOAT6E2M3 = DType(27, "FLOAT6E2M3", 6, "float", "<f4", "float6_e2m3fn", 3, 0, 7.5)
FLOAT6E3M2 = DType(28, "FLOAT6E3M2", 6, "float", "<f4", "float6_e3m2fn", 2, -2, 28.0)

# The lowest bit pattern that is infinite or NaN, for the types that are widened by moving their bits.
_FIRST_NON_FINITE = {FLOAT16: 0x7C00, FLOAT8E4M3FN: 0x7F, FLOAT8E5M2: 0x7C}

BY_CODE = {value.code: value for value in list(globals().values()) if isinstance(value, DType)}


def by_code(code: int) -> DType:
    """Look a type up by ONNX's number. An unknown one gives a type of no width, whose tensors cannot be read."""
    if code in BY_CODE:
        return BY_CODE[code]
    return DType(code, f"TYPE_{code}" if code else "UNDEFINED", 0, "other", "u1")


@cache
def value_table(dtype: DType) -> NDArray[Any]:
    """List the value of each bit pattern of a float type of at most eight bits.

    ml_dtypes knows these types too, but importing it can take a second.
    """
    patterns = np.arange(2**dtype.bits)
    if dtype is FLOAT8E8M0:  # an exponent alone
        return np.append(np.ldexp(1.0, patterns[:-1] + dtype.min_exponent), np.nan).astype(np.float32)
    sign_bit = 2 ** (dtype.bits - 1)
    exponents, fractions = np.divmod(patterns[:sign_bit], 2**dtype.mantissa)
    significands = fractions / 2**dtype.mantissa + (exponents > 0)
    sizes = np.ldexp(significands, np.maximum(exponents - 1, 0) + dtype.min_exponent)
    beyond = np.flatnonzero(sizes > dtype.largest)
    sizes[beyond] = np.nan
    if dtype is FLOAT8E5M2:
        sizes[beyond[0]] = np.inf
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    if dtype in (FLOAT8E4M3FNUZ, FLOAT8E5M2FNUZ):  # these have NaN in place of a negative zero
        values[sign_bit] = np.nan
    return values


@cache
def pair_table(dtype: DType) -> NDArray[Any]:
    """For each byte of a 4-bit float type, list its two float32 values as one 64-bit word, the low nibble first."""
    high, low = np.divmod(np.arange(256), 16)
    pairs: NDArray[Any] = np.stack([value_table(dtype)[low], value_table(dtype)[high]], axis=1)
    return pairs.view(np.uint64).reshape(-1)


def widen_float8(octets: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Give the float32 values of 8-bit floats. The two usual types are twice as quick to move as to look up."""
    bits = octets.view(np.int8)
    is_usual = dtype in _FIRST_NON_FINITE and octets.size >= _WORTH_MOVING
    if is_usual and _all_finite(bits, dtype):
        return _moved_into_float32(bits, dtype)
    return value_table(dtype).take(octets)


def widen_bfloat16(octets: NDArray[Any]) -> NDArray[Any]:
    """Give the float32 values of a flat array of bytes. A bfloat16 is the upper half of its float32."""
    # Widening into words that start half a word late saves the pass that would shift them.
    halves = np.empty(len(octets) + 1, "<u2")
    halves[0] = 0
    halves[1:].view("<u4")[...] = octets.view("<u2")
    return halves[:-1].view("<f4")


def as_float32(values: NDArray[Any]) -> NDArray[Any]:
    """Convert as `astype` does, but several times faster for halves, which numpy widens one at a time."""
    if values.dtype != np.float16 or values.size < _WORTH_MOVING:
        return values.astype(np.float32, copy=False)
    bits = values.view(np.int16)
    if not _all_finite(bits, FLOAT16):
        return values.astype(np.float32)
    return _moved_into_float32(bits, FLOAT16)


def _all_finite(bits: NDArray[Any], dtype: DType) -> bool:
    """Test floats that are given as signed integers. Positive ones come last so, and negative ones when unsigned."""
    limit = _FIRST_NON_FINITE[dtype]
    sign = 2 ** (dtype.bits - 1)
    return bool(bits.max() < limit and bits.view(f"<u{bits.itemsize}").max() < sign + limit)


def _moved_into_float32(bits: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Widen finite floats, given as signed integers, by moving their fields and correcting the exponent's bias."""
    shift = FLOAT.mantissa - dtype.mantissa
    wide = bits.astype(np.int32)
    wide <<= shift
    wide &= -(2**31) | (2 ** (dtype.bits - 1) - 1) << shift  # clear the copies of the sign
    widened: NDArray[Any] = wide.view(np.float32)
    widened *= np.float32(2.0 ** (dtype.min_exponent - FLOAT.min_exponent))
    return widened
