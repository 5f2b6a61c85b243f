"""AMD Quark's block floating-point operators, which keep a weight in float32 and round it at run time.

Values along one axis are cut into blocks, the last of which may be short. A block's largest exponent sets the step
of all its values. Every step is a power of two, so the float64 arithmetic below is exact.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

Attributes = Mapping[str, int | float | str]
Floats = NDArray[np.float64]
Exponents = NDArray[np.int32]

# The FixNeuron names are those of older releases, which Quark's library still registers.
BFP_OPS = ("BFPQuantizeDequantize", "BFPFixNeuron")
MX_OPS = ("MXQuantizeDequantize", "MXFixNeuron")

_METHODS = ("to_bfp", "to_bfp_prime", "to_bfp_prime_shared")
_HALF_AWAY, _HALF_UP, _HALF_EVEN = range(3)
_SHARED_BITS = 8
_FLOAT32_BITS = 32
# What float32's exponent field reads, less its bias, for zeros and subnormals, and for infinities and NaNs.
_SUBNORMAL, _NON_FINITE = -127, 128


@dataclass(frozen=True)
class _Element:
    """An element type of the OCP microscaling formats. int8 is fixed point: one exponent, six fraction bits."""

    bits: int
    fraction_bits: int
    min_exponent: int
    max_exponent: int
    lowest: float
    highest: float


_ELEMENTS = {
    "int8": _Element(8, 6, 0, 0, -2, 127 / 64),
    "fp8_e5m2": _Element(8, 2, -14, 15, -57344, 57344),
    "fp8_e4m3": _Element(8, 3, -6, 8, -448, 448),
    "fp6_e3m2": _Element(6, 2, -2, 4, -28, 28),
    "fp6_e2m3": _Element(6, 3, 0, 2, -7.5, 7.5),
    "fp4_e2m1": _Element(4, 1, 0, 2, -6, 6),
}


@dataclass(frozen=True)
class _Mx:
    """The attributes of an MX node, with the kernel's defaults."""

    element_dtype: str = "int8"
    axis: int = 1
    block_size: int = 32
    rounding_mode: int = _HALF_AWAY


@dataclass(frozen=True)
class _Bfp:
    """The attributes of a BFP node, with the kernel's defaults."""

    bfp_method: str = "to_bfp"
    axis: int = 1
    bit_width: int = 16
    block_size: int = 8
    rounding_mode: int = _HALF_AWAY
    sub_block_size: int = 2
    sub_block_shift_bits: int = 1
    convert_to_bfloat_before_bfp: int = 0
    use_compiler_version_cpu_kernel: int = 0

    @property
    def magnitude_bits(self) -> int:
        """`bit_width` also counts the sign and the shared exponent."""
        return self.bit_width - _SHARED_BITS - 1

    @property
    def has_sub_blocks(self) -> bool:
        return self.bfp_method != "to_bfp"


def round_trip(values: NDArray[np.float32], op_type: str, attributes: Attributes) -> NDArray[np.float32] | None:
    """Return what the operator outputs for `values`, up to the sign of zeros.

    None means another operator, attributes with `problems`, or an axis that `values` lacks. As in the kernel, a
    vector ignores `axis` and a single value is not rounded; so whoever streams a tensor must keep its rank, cut it
    between blocks, and never hand over a lone value.
    """
    node = _usable(op_type, attributes)
    if node is None:
        return None
    if isinstance(node, _Bfp) and node.convert_to_bfloat_before_bfp:
        values = _to_bfloat16(values)
    if values.size <= 1:
        return values.copy()
    axis = 0 if values.ndim == 1 else node.axis
    if not -values.ndim <= axis < values.ndim:
        return None

    rows = np.moveaxis(values, axis, -1)
    finite = np.isfinite(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(node, _Bfp) and node.has_sub_blocks:
            rounded = _bfp_prime(rows.astype(np.float64), _exponents(rows), node)
        else:
            clean = np.where(finite, rows, np.float32(0))
            wide, exponents = clean.astype(np.float64), _exponents(clean)
            blocks = _bfp(wide, exponents, node) if isinstance(node, _Bfp) else _mx(wide, exponents, node)
            rounded = np.where(finite, blocks, rows)
        return np.moveaxis(rounded, -1, axis).astype(np.float32, order="C")


def problems(op_type: str, attributes: Attributes) -> list[str]:
    """Describe each attribute value for which the kernel fails, or computes something other than a rounding."""
    node = _parse(op_type, attributes)
    if node is None:
        return []
    found = [
        f"{field.name} is {getattr(node, field.name)!r}, expected {'a string' if field.type is str else 'an integer'}"
        for field in fields(node)
        if type(getattr(node, field.name)) is not field.type
    ]
    if found:
        return found

    def expect(holds: bool, name: str, expected: str) -> None:
        if not holds:
            found.append(f"{name} is {getattr(node, name)!r}, expected {expected}")

    expect(node.block_size >= 1, "block_size", "at least 1")
    if isinstance(node, _Mx):
        expect(node.element_dtype in _ELEMENTS, "element_dtype", f"one of {', '.join(_ELEMENTS)}")
        return found
    expect(node.bfp_method in _METHODS, "bfp_method", "to_bfp or to_bfp_prime")
    expect(node.magnitude_bits >= 1 and node.bit_width <= _FLOAT32_BITS, "bit_width", "10 to 32")
    expect(node.rounding_mode in (_HALF_AWAY, _HALF_UP, _HALF_EVEN), "rounding_mode", "0, 1 or 2")
    if node.bfp_method in _METHODS and node.has_sub_blocks:
        divides = node.sub_block_size >= 1 and node.block_size % node.sub_block_size == 0
        expect(divides, "sub_block_size", f"a divisor of block_size {node.block_size}")
        # The kernel computes the largest shift, 2^bits - 1, in a signed 32-bit integer.
        expect(0 <= node.sub_block_shift_bits <= 30, "sub_block_shift_bits", "0 to 30")
    return found


def bits_per_value(op_type: str, attributes: Attributes) -> float:
    """Return the format's cost per value, shared exponents included; that of float32 if it names no format."""
    node = _usable(op_type, attributes)
    if node is None:
        return float(_FLOAT32_BITS)
    shared = _SHARED_BITS / node.block_size
    if isinstance(node, _Mx):
        return _ELEMENTS[node.element_dtype].bits + shared
    shifts = node.sub_block_shift_bits / node.sub_block_size if node.has_sub_blocks else 0
    return 1 + node.magnitude_bits + shared + shifts


def _parse(op_type: str, attributes: Attributes) -> _Bfp | _Mx | None:
    if op_type not in BFP_OPS + MX_OPS:
        return None
    defaults: _Bfp | _Mx = _Bfp() if op_type in BFP_OPS else _Mx()
    given = {field.name: attributes[field.name] for field in fields(defaults) if field.name in attributes}
    return replace(defaults, **given)  # type: ignore[arg-type]  # `problems` checks the types


def _usable(op_type: str, attributes: Attributes) -> _Bfp | _Mx | None:
    return None if problems(op_type, attributes) else _parse(op_type, attributes)


def _bfp(rows: Floats, exponents: Exponents, node: _Bfp) -> Floats:
    shared = _block_max(exponents, node.block_size)
    bits = node.magnitude_bits
    codes = _round(np.ldexp(rows, bits - 1 - shared), node.rounding_mode)
    if not node.use_compiler_version_cpu_kernel:
        return np.ldexp(np.clip(codes, 1 - 2**bits, 2**bits - 1), shared + 1 - bits)
    # This variant doubles the step of a block whose largest code leaves int8, whatever the bit width.
    overflows = (exponents == shared) & ((codes > 127) | (codes < -128))
    shared = shared + _block_max(overflows.astype(np.int32), node.block_size)
    rounded = np.ldexp(_round(np.ldexp(rows, bits - 1 - shared), node.rounding_mode), shared + 1 - bits)
    return np.clip(rounded, np.ldexp(-(2.0**bits), shared), np.ldexp(2.0**bits - 1, shared))


def _bfp_prime(rows: Floats, exponents: Exponents, node: _Bfp) -> Floats:
    """MX4, MX6 and MX9: a sub-block of small values may lower the shared exponent by a few bits' worth."""
    shared = _block_max(exponents, node.block_size)
    local = np.maximum(_block_max(exponents, node.sub_block_size), shared - (2**node.sub_block_shift_bits - 1))
    step, largest = local + 1 - node.magnitude_bits, 2**node.magnitude_bits - 1
    codes = _round(np.ldexp(np.where(exponents == _SUBNORMAL, 0, rows), -step), node.rounding_mode)
    return np.where(shared == _NON_FINITE, np.nan, np.ldexp(np.clip(codes, -largest, largest), step))


def _mx(rows: Floats, exponents: Exponents, node: _Mx) -> Floats:
    element = _ELEMENTS[node.element_dtype]
    scale = _block_max(exponents, node.block_size) - element.max_exponent
    scaled = np.ldexp(rows, -scale)
    step = np.maximum(np.frexp(scaled)[1] - 1, element.min_exponent) - element.fraction_bits
    mode = node.rounding_mode if node.element_dtype == "int8" else _HALF_EVEN
    rounded = np.ldexp(_round(np.ldexp(scaled, -step), mode), step)
    result: Floats = np.ldexp(np.clip(rounded, element.lowest, element.highest), scale)
    return result


def _exponents(values: NDArray[np.float32]) -> Exponents:
    return ((values.view(np.int32) >> 23) & 0xFF) + _SUBNORMAL


def _block_max(values: Exponents, size: int) -> Exponents:
    """Replace each value by the largest of its block. Nothing is padded, so a huge `size` costs no memory."""
    length = values.shape[-1]
    starts = np.arange(0, length, min(size, length))
    return np.repeat(np.maximum.reduceat(values, starts, axis=-1), np.diff(starts, append=length), axis=-1)


def _round(values: Floats, mode: int) -> Floats:
    if mode == _HALF_EVEN:
        return np.rint(values)
    if mode == _HALF_UP:
        return np.floor(values + 0.5)
    return np.trunc(values + np.copysign(0.5, values))


def _to_bfloat16(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Round to the nearest even bfloat16."""
    bits = values.reshape(-1).view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).astype(np.uint32)
    return rounded.view(np.float32).reshape(values.shape)
