"""HQQ. The weight is cut into groups that are the rows of a matrix (`axis` 1) or its columns (`axis` 0).

`W_q` packs that matrix in slabs of rows, the first in the highest bits. A value is (code - `zero`) * `scale`. Each
layer keeps its settings in small tensors, and loaders go by those.
"""

from __future__ import annotations

from math import ceil, prod

from validator.formats.safetensors.config import Section
from validator.formats.safetensors.file.header import describe
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Parts, SkipListMethod
from validator.formats.safetensors.schemes.groups import Groups, regrouped
from validator.tensors.dtypes import INT32, INT64, UINT8
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Shape
from validator.weights.pair import Rounding

# By a code's bits: those of its field, and the type of a word.
_PACKINGS = {1: (1, UINT8), 2: (2, UINT8), 3: (3, INT32), 4: (4, UINT8), 5: (8, UINT8), 6: (8, UINT8), 8: (8, UINT8)}
# Settings that the decoding does not depend on.
_OTHER_SETTINGS = (
    *("channel_wise", "compute_dtype", "encoded_state_dict", "offload_meta", "optimize", "packing", "quant_scale"),
    *("quant_zero", "round_zero", "stores_quant_config", "unpack_view_dtype", "view_as_float"),
)


class Hqq(SkipListMethod):
    name = "HQQ"

    def __init__(self, config: Section) -> None:
        super().__init__(config, skip_key="skip_modules")

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        return Recipe(Rounding.TUNED)

    def expects_codes(self, name: str) -> bool:
        """Otherwise `quant_config` has settings for some kinds of layer, and the others stay float."""
        return self.config.section("quant_config").has("weight_quant_params") and super().expects_codes(name)

    def decode(self, parts: Parts) -> Layer:
        packed = parts.matrix("W_q", (UINT8, INT32, *FLOATS), "HQQ")
        parts.pass_over(*_OTHER_SETTINGS)
        bits = _number(parts, "nbits")
        if bits not in _PACKINGS:
            raise parts.unsupported(f"HQQ's {bits:g} bits")
        shape = _recorded_shape(parts)
        by_rows = _number(parts, "axis") == 1
        grouped = _grouped_shape(parts, shape, by_rows=by_rows)

        field, word = _PACKINGS[int(bits)]
        count = word.bits // field
        needed = (packing.ceil_div(grouped[0], count), grouped[1])
        if packed.nbytes != word.nbytes(prod(needed)):
            message = f"it is {describe(packed)}, but {list(shape)} weights of {bits:g} bits need {list(needed)}"
            raise parts.error(Fault.PACKING, "W_q", message)
        codes = packing.slabs(packed.viewed(word, needed), field, range(count - 1, -1, -1), rows=grouped[0])

        size = (1, grouped[1]) if by_rows else (grouped[0], 1)
        groups = Groups(grouped, size, f"g{prod(size)}", f"groups of {prod(size)}")
        scales = groups.scales(parts, "scale")
        zeros = parts.shaped("zero", Fault.ZERO_POINT, FLOATS, groups.counts, groups.setting)
        encoded = groups.encode(codes, Grid(packing.unsigned(int(bits))), scales, scales.dtype, zeros)
        return Layer(regrouped(encoded, shape), f"UINT{bits:g} {groups.label}", (scales, zeros))


def _number(parts: Parts, part: str) -> float:
    return float(parts.shaped(part, Fault.PACKING, (INT32, INT64, *FLOATS), (1,), "HQQ").array()[0])


def _recorded_shape(parts: Parts) -> Shape:
    rows, columns = parts.shaped("shape", Fault.PACKING, (INT64, INT32), (2,), "HQQ").array().tolist()
    if min(rows, columns) < 1:
        raise parts.error(Fault.PACKING, "shape", f"it is [{rows}, {columns}], which is the shape of no matrix")
    return rows, columns


def _grouped_shape(parts: Parts, shape: Shape, *, by_rows: bool) -> Shape:
    if "group_size" not in parts:
        return shape
    size = _number(parts, "group_size")
    if not 1 <= size <= prod(shape) or prod(shape) % ceil(size):
        raise parts.error(Fault.PACKING, "group_size", f"it is {size:g}, which does not divide {list(shape)} weights")
    count = prod(shape) // ceil(size)
    return (count, ceil(size)) if by_rows else (ceil(size), count)
