"""bitsandbytes: NF4 and FP4 code books, with plain or doubly quantized scales, and LLM.int8.

A 4-bit weight is one row-major run of codes, the high nibble first, with an `absmax` for each block. Its shape and
block size are in a tensor that holds JSON text. Loaders go by that text and not by config.json.
"""

from __future__ import annotations

from math import prod

import numpy as np

from validator.formats.safetensors.config import ConfigError, Section
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Parts, SkipListMethod
from validator.formats.safetensors.schemes.groups import Groups
from validator.tensors import dtypes
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Lazy, Mapped, RowMajor, Shape, Spread
from validator.tensors.tensor import Tensor
from validator.weights.pair import Rounding

STATE = "weight.quant_state.bitsandbytes__"
BYTES = (dtypes.UINT8,)


class BitsAndBytes(SkipListMethod):
    name = "bitsandbytes"

    def __init__(self, config: Section) -> None:
        super().__init__(config, skip_key="llm_int8_skip_modules")

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        # Double quantization rounds the scales after the codes were chosen for the exact ones.
        return Recipe(Rounding.TUNED if self.config.has("bnb_4bit_use_double_quant") else Rounding.NEAREST)

    def decode(self, parts: Parts) -> Layer:
        if self.config.has("load_in_8bit"):
            return _int8(parts)
        declared = self.config.word("bnb_4bit_quant_type", "fp4")
        stored = next((kind for kind in ("nf4", "fp4") if STATE + kind in parts), declared)
        try:
            return self._four_bits(parts, stored, declared)
        except ConfigError as error:
            raise parts.invalid(STATE + stored, error) from None

    def _four_bits(self, parts: Parts, kind: str, declared: str) -> Layer:
        state = parts.json(STATE + kind, "`load_in_4bit`")
        packed = parts.take("weight", Fault.PACKING, (*BYTES, dtypes.INT8, *FLOATS), "`load_in_4bit`")
        shape = _recorded_shape(parts, state, packed)
        book = parts.shaped("weight.quant_map", Fault.SCALE, FLOATS, (16,), "`load_in_4bit`")
        levels = book.array().astype(np.float32)
        if not np.isfinite(levels).all() or len(set(levels.tolist())) < 2:
            raise parts.error(Fault.SCALE, "weight.quant_map", "it is no code book: its values are equal or not finite")

        block = state.integer("blocksize")
        absmax, scales = _absmax(parts, state, packing.ceil_div(prod(shape), block))
        codes = _Levels(packed, levels, shape)
        grid = Grid(dtypes.UINT4, tuple(sorted(set(levels.tolist()))))
        if shape[1] % block:  # blocks run on from one row into the next
            encoded = Encoded(codes, grid, Spread(absmax, (prod(shape),), (block,)).reshaped(shape))
        else:
            groups = Groups.in_rows(shape, block)
            encoded = groups.encode(codes, grid, absmax.reshaped(groups.counts), dtypes.FLOAT)

        remark = ""
        if kind != declared:
            remark = f"bnb_4bit_quant_type is {declared}, but the weights are {kind}"
        elif state.has("nested_blocksize") != self.config.has("bnb_4bit_use_double_quant"):
            remark = "bnb_4bit_use_double_quant disagrees with the stored scales"
        return Layer(encoded, f"{kind.upper()} g{block}", scales, remark=remark)


class _Levels(RowMajor):
    """The code book's value for each nibble."""

    __slots__ = ("levels", "packed")

    def __init__(self, packed: Tensor, levels: Array, shape: Shape) -> None:
        self.packed = packed
        self.levels = levels
        self.shape = shape

    def flat(self, start: int, stop: int) -> Array:
        by_byte = np.stack([np.repeat(self.levels, 16), np.tile(self.levels, 16)], axis=1)
        pairs = by_byte.view(np.uint64).take(self.packed.octets(start // 2, packing.ceil_div(stop, 2)))
        values: Array = pairs.view(np.float32)[start % 2 :][: stop - start]
        return values


def _recorded_shape(parts: Parts, state: Section, packed: Tensor) -> Shape:
    shape = state.sizes("shape")
    if not 2 <= len(shape) <= 3:
        raise state.error("shape", "that of a matrix, or of a stack of them")
    needed = packing.ceil_div(prod(shape), 2)
    if packed.nbytes != needed:
        message = f"it has {packed.nbytes:,} bytes, but the recorded shape {list(shape)} needs {needed:,}"
        raise parts.error(Fault.PACKING, "weight", message)
    return prod(shape[:-1]), shape[-1]


def _absmax(parts: Parts, state: Section, blocks: int) -> tuple[Lazy, tuple[Tensor, ...]]:
    """Give the scale of each block, and the float tensors that it comes from."""
    setting = f"blocksize {state.integer('blocksize')}"
    if not state.has("nested_blocksize"):
        absmax = parts.shaped("weight.absmax", Fault.SCALE, FLOATS, (blocks,), setting)
        return absmax, (absmax,)
    nested_block = state.integer("nested_blocksize")
    offset = state.values.get("nested_offset")
    if not isinstance(offset, float):
        raise state.error("nested_offset", "a number")
    codes = parts.shaped("weight.absmax", Fault.SCALE, BYTES, (blocks,), setting)
    book = parts.shaped("weight.nested_quant_map", Fault.SCALE, FLOATS, (256,), "double quantization")
    counts = (packing.ceil_div(blocks, nested_block),)
    outer = parts.shaped("weight.nested_absmax", Fault.SCALE, FLOATS, counts, "double quantization")

    def decode(inner_codes: Array, outer_scale: Array) -> Array:
        values: Array = book.array().take(inner_codes) * outer_scale + np.float32(offset)
        return values

    return Mapped(decode, codes, Spread(outer, (blocks,), (nested_block,))), (outer, book)


def _int8(parts: Parts) -> Layer:
    """`SCB` holds the largest magnitude of each row, which the code 127 stands for."""
    codes = parts.matrix("weight", (dtypes.INT8,), "`load_in_8bit`")
    groups = Groups.per_row(codes.shape, "`load_in_8bit`")
    largest = groups.scales(parts, "SCB")
    if "weight_format" in parts and parts.shaped("weight_format", Fault.PACKING, BYTES, (), "int8").array().any():
        raise parts.unsupported("int8 weights in a GPU's tiled order")
    scales = Mapped(lambda values: values / np.float32(127), largest)
    # The weights pass through float16 before they are rounded.
    return Layer(groups.encode(codes, Grid(dtypes.INT8), scales, dtypes.FLOAT16), f"INT8 {groups.label}", (largest,))
