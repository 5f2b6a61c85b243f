"""torchao's tensor classes, as it flattens them for safetensors.

`_weight_qdata` has the codes, beside `_weight_scale` and `_weight_zero_point`. The header's metadata gives each
weight's class and the block that shares a scale, as JSON text. Loaders go by that, and not by config.json.
"""

from __future__ import annotations

import re

from validator.formats.safetensors.config import ConfigError, Section
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Method, Parts
from validator.formats.safetensors.schemes.groups import Groups, scaled_floats, zero_points_of_offsets
from validator.formats.safetensors.schemes.packing import TRANSPOSE
from validator.tensors.dtypes import BFLOAT16, INT4, INT8, INT32, UINT8
from validator.tensors.encoded import Grid
from validator.tensors.tensor import Tensor

CODES = "_weight_qdata"
SCALE = "_weight_scale"
ZERO = "_weight_zero_point"
_INTEGER = re.compile("int([1-8])")


class TorchAo(Method):
    name = "torchao"

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        return Recipe()

    def decode(self, parts: Parts) -> Layer:
        if CODES not in parts or "_weight_act_pre_scale" in parts:
            raise parts.unsupported("this layout of torchao")
        if parts.module.metadata is None:
            raise parts.error(Fault.MISSING, CODES, "the header's metadata does not say which class of tensor it is")
        try:
            return _decode(parts, parts.settings(parts.module.metadata, CODES))
        except ConfigError as error:
            raise parts.invalid(CODES, error) from None


def _decode(parts: Parts, description: Section) -> Layer:
    kind = description.text("_type")
    settings = description.section("_data")
    if kind not in ("Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor", "Int4Tensor"):
        raise parts.unsupported(f"torchao's {kind[:40]}")
    if len(parts.module.parts[CODES].shape) != 2 or not settings.has("block_size"):
        raise parts.unsupported(f"torchao's {kind} without two axes and a block_size")
    if kind == "Int4Tensor":
        return _packed_int4(parts, settings)
    codes = parts.matrix(CODES, packing.FP8 if kind == "Float8Tensor" else (INT8,), kind)
    groups = _groups(codes, settings)
    if kind == "Float8Tensor":
        return scaled_floats(parts, codes, SCALE, groups)
    width = _INTEGER.fullmatch(settings.section("target_dtype").word("_data", "int8"))
    if width is None:
        raise parts.unsupported("this target_dtype of torchao")
    grid = Grid(packing.signed(int(width[1])))
    scales = groups.scales(parts, SCALE)
    zeros = None
    if "zero_point" in description.texts("_tensor_data_names") or ZERO in parts:
        zeros = parts.shaped(ZERO, Fault.ZERO_POINT, (INT8, INT32, *FLOATS), groups.counts, groups.setting)
    # It divides in the weight's own type.
    return Layer(groups.encode(codes, grid, scales, BFLOAT16, zeros), f"{grid.dtype.name} {groups.label}", (scales,))


def _groups(codes: Tensor, settings: Section) -> Groups:
    block = settings.block("block_size")
    setting = f"block_size {list(block)}"
    if block == codes.shape:
        return Groups.per_tensor(codes.shape, setting)
    if block[0] == 1:
        return Groups.in_rows(codes.shape, None if block[1] == codes.shape[1] else block[1], setting)
    return Groups.in_blocks(codes.shape, block, "block_size")


def _packed_int4(parts: Parts, settings: Section) -> Layer:
    """Two signed codes to a byte, the first lowest. Scales and offsets are [groups, outputs]."""
    packed = parts.matrix(CODES, (INT8, UINT8), "Int4Tensor")
    codes = packed.viewed(INT4, (packed.shape[0], 2 * packed.shape[1]))
    groups = _groups(codes, settings)
    scales = parts.shaped(SCALE, Fault.SCALE, FLOATS, groups.counts[::-1], groups.setting)
    offsets = parts.shaped(ZERO, Fault.ZERO_POINT, FLOATS, groups.counts[::-1], groups.setting)
    zeros = zero_points_of_offsets(scales, offsets).transposed(TRANSPOSE)
    encoded = groups.encode(codes, Grid(INT4), scales.transposed(TRANSPOSE), scales.dtype, zeros)
    return Layer(encoded, f"INT4 {groups.label}", (scales, offsets))
