"""compressed-tensors, as llmcompressor writes it: https://github.com/vllm-project/compressed-tensors.

Every layout keeps the source's [outputs, inputs] orientation, and has `weight_scale` with one value for each group.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from validator.formats.safetensors.config import NameTable, Section, expression_matcher
from validator.formats.safetensors.modules import is_embedding, leaf, parent, spellings
from validator.formats.safetensors.recipe import Recipe, llmcompressor_recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Method, Parts
from validator.tensors import dtypes
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import InMemory, Lazy, Mapped, Shape, Spread
from validator.tensors.tensor import Tensor
from validator.weights.pair import Hypothesis, Rounding

EXPRESSION = "re:"
_CLASS_NAME = re.compile(r"[A-Z]\w*")
_UNPACKED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Group:
    """One entry of `config_groups`."""

    format: str
    weights: Section
    inputs: Section

    @property
    def bits(self) -> int:
        return self.weights.integer("num_bits", 8, high=32)

    @property
    def is_symmetric(self) -> bool:
        return self.weights.flag("symmetric", default=True)

    @property
    def has_act_order(self) -> bool:
        """`weight` and `static` reorder only the quantizer's work, and store nothing."""
        return str(self.weights.values.get("actorder")).lower() in ("group", "dynamic", "true")

    @property
    def strategy(self) -> str:
        implied = "group" if self.weights.has("group_size") else "tensor"
        return self.weights.word("strategy", implied)

    def shared_by(self, parts: Parts, shape: Shape) -> tuple[Shape, str]:
        """Give the rows and columns that share a scale, and the setting that says so."""
        match self.strategy:
            case "tensor":
                return shape, "strategy `tensor`"
            case "channel":
                return packing.row_groups(shape, None), "strategy `channel`"
            case "group" | "tensor_group":
                size = self.weights.group_size()
                return packing.row_groups(shape, size), f"group_size {size or -1}"
            case "block":
                block = self.weights.block("block_structure")
                return packing.clipped(block, shape), f"block_structure {list(block)}"
        raise parts.unsupported(f"the strategy {self.strategy}")


class CompressedTensors(Method):
    name = "compressed-tensors"
    covers_every_linear = True

    def __init__(self, config: Section) -> None:
        super().__init__(config)
        self._ignore = config.texts("ignore")
        self._ignored_names = frozenset(self._ignore)
        self._ignored_by_expression = expression_matcher(_expressions(self._ignore), f"{config.path}.ignore")

        default_format = config.word("format", "dense")
        self._targets: dict[str, Group] = {}
        for section in config.sections("config_groups").values():
            layout = section.word("format", default_format)
            group = Group(layout, section.section("weights"), section.section("input_activations"))
            self._targets.update(dict.fromkeys(section.texts("targets"), group))
        # The library tries expressions in alphabetical order.
        expressions = {each: self._targets[EXPRESSION + each] for each in _expressions(sorted(self._targets))}
        self._by_name = NameTable(self._targets, expressions, f"{config.path}.config_groups")
        classes = set(filter(_CLASS_NAME.fullmatch, self._targets))
        self._targets_other_classes = bool(classes - {"Linear", "Embedding"})
        self.stores_floats = default_format in ("dense", "fakequant")

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        recipe = llmcompressor_recipe(recipe_yaml)
        if self.config.has("transform_config"):
            return replace(recipe, rewrite="`transform_config` rotates the weights")
        if any(group.weights.has("actorder") for group in self._targets.values()):
            return replace(recipe, rounding=Rounding.TUNED)
        return recipe

    @property
    def exempt_names(self) -> Sequence[str]:
        return self._ignore

    def is_listed(self, name: str) -> bool:
        return name in self._ignored_names or self._ignored_by_expression(name)

    def _group(self, name: str) -> Group | None:
        named = (self._by_name.get(spelled) for spelled in spellings(name))
        by_class = self._targets.get("Embedding" if is_embedding(name) else "Linear")
        return next(filter(None, named), by_class)

    def exemption(self, name: str) -> str | None:
        if self.is_listed(name):
            return "`ignore` lists it"
        group = self._group(name)
        if group is None:
            return None if self._targets_other_classes else "no `targets` of `config_groups` match it"
        return None if group.weights else "its group declares no `weights`"

    def expects_codes(self, name: str) -> bool:
        group = self._group(name)
        return bool(group and group.weights and group.format != "dense") and not self.is_listed(name)

    def activation_scales(self, name: str) -> Sequence[str]:
        needed = []
        group = self._group(name)
        if group and group.inputs:
            dynamic = group.inputs.values.get("dynamic")
            if dynamic == "local":
                needed.append(f"{name}.input_global_scale")
            elif not dynamic:
                needed.append(f"{name}.input_scale")
        cache = self.config.section("kv_cache_scheme")
        if cache and not cache.has("dynamic") and leaf(name) in ("k_proj", "qkv_proj") and "self_attn" in name:
            needed += [f"{parent(name)}.k_scale", f"{parent(name)}.v_scale"]
        return needed

    def decode(self, parts: Parts) -> Layer:
        group = self._group(parts.module.name)
        if group is None:
            raise parts.unsupported("a module that is targeted by its class")
        if group.format == "pack-quantized":
            return _packed_integers(parts, group)
        if group.format in _UNPACKED_FORMATS:
            return _one_byte_each(parts, group)
        if group.format == "nvfp4-pack-quantized":
            return _nvfp4(parts, group)
        if group.format in ("mxfp4-pack-quantized", "mxfp8-quantized"):
            return _microscaled(parts, group)
        if group.format == "dense":
            raise parts.error(Fault.PACKING, "weight", "it is stored quantized, but format `dense` declares floats")
        raise parts.unsupported(f"the format {group.format}")


def _expressions(entries: Sequence[str]) -> list[str]:
    return [entry.removeprefix(EXPRESSION) for entry in entries if entry.startswith(EXPRESSION)]


def _packed_integers(parts: Parts, group: Group) -> Layer:
    """Each field of `weight_packed` holds a signed code plus 2^(bits-1), along the inputs."""
    bits = group.weights.integer("num_bits", 8, high=8)
    words = parts.matrix("weight_packed", packing.WORDS, f"format `{group.format}`")
    shape = _recorded_shape(parts, words, bits)
    shared, setting = group.shared_by(parts, shape)
    scale = parts.shaped("weight_scale", Fault.SCALE, FLOATS, packing.group_counts(shape, shared), setting)
    index = packing.group_index(
        parts, "weight_g_idx", columns=shape[1], group_size=shared[1], act_order=group.has_act_order, key="actorder"
    )
    zeros = _packed_zero_points(parts, group, scale.shape, setting)
    zero = packing.constant(2 ** (bits - 1), shape)
    if zeros and not group.is_symmetric:
        zero = packing.spread(zeros, shape, shared, index)
    encoded = Encoded(
        packing.unpacked(words, bits, axis=1, length=shape[1]),
        Grid(packing.unsigned(bits)),
        packing.spread(scale, shape, shared, index),
        zero,
        scale.dtype,
        () if index else shared,
    )
    scheme = packing.scheme_name(f"INT{bits}", shared, shape)
    return Layer(encoded, scheme, (scale,), symmetric_zeros=zeros if group.is_symmetric else None)


def _recorded_shape(parts: Parts, words: Tensor, bits: int) -> Shape:
    """Read the weight's shape from `weight_shape`, since the last word of a row may be partly filled."""
    recorded = parts.take("weight_shape", Fault.PACKING, (dtypes.INT64, dtypes.INT32), "format `pack-quantized`")
    if len(parts.module.parts["weight_packed"].shape) != 2:
        raise parts.unsupported("a stack of packed matrices")
    if recorded.shape != (2,):
        raise parts.error(Fault.PACKING, "weight_shape", f"it has {recorded.size:,} values, but a matrix has two sizes")
    rows, columns = recorded.array().tolist()
    needed = (rows, packing.words_for(columns, bits))
    if words.shape != needed:
        message = f"it is {list(words.shape)}, but [{rows}, {columns}] weights at num_bits {bits} need {list(needed)}"
        raise parts.error(Fault.PACKING, "weight_packed", message)
    return rows, columns


def _packed_zero_points(parts: Parts, group: Group, counts: Shape, setting: str) -> Lazy | None:
    """Read zero points with the offset of the codes. They are packed along the outputs, or one to a byte."""
    stored = parts.module.parts.get("weight_zero_point")
    if stored is None and group.is_symmetric:
        return None
    if stored is None:
        setting = "`symmetric: false`"
    elif stored.dtype is dtypes.INT8:
        signed = parts.shaped("weight_zero_point", Fault.ZERO_POINT, (dtypes.INT8,), counts, setting)
        offset = np.float32(2 ** (group.bits - 1))
        return Mapped(lambda values: values + offset, signed)
    packed_shape = (packing.words_for(counts[0], group.bits), counts[1])
    words = parts.shaped("weight_zero_point", Fault.ZERO_POINT, packing.WORDS, packed_shape, setting)
    return packing.unpacked(words, group.bits, axis=0, length=counts[0])


def _one_byte_each(parts: Parts, group: Group) -> Layer:
    """`weight` keeps its name and shape, as int8 or float8."""
    kind = group.weights.word("type", "int")
    is_float = kind == "float"
    codes = parts.matrix("weight", packing.FP8 if is_float else (dtypes.INT8,), f"type `{kind}`")
    shape = codes.shape
    shared, setting = group.shared_by(parts, shape)
    scale = parts.shaped("weight_scale", Fault.SCALE, FLOATS, packing.group_counts(shape, shared), setting)
    index = packing.group_index(
        parts, "weight_g_idx", columns=shape[1], group_size=shared[1], act_order=group.has_act_order, key="actorder"
    )
    zeros = None
    if "weight_zero_point" in parts or not group.is_symmetric:
        types = (codes.dtype, dtypes.INT32, *FLOATS)
        zeros = parts.shaped("weight_zero_point", Fault.ZERO_POINT, types, scale.shape, "`symmetric: false`")
    encoded = Encoded(
        codes,
        Grid(codes.dtype if is_float else packing.signed(min(group.bits, 8))),
        packing.spread(scale, shape, shared, index),
        packing.spread(zeros, shape, shared, index) if zeros and not group.is_symmetric else None,
        scale.dtype,
        () if index else shared,
    )
    remark = ""
    if group.bits > 8 or (is_float and group.bits != 8):
        remark = f"num_bits is {group.bits}, but the codes have 8 bits"
    scheme = packing.scheme_name("FP8" if is_float else f"INT{group.bits}", shared, shape)
    return Layer(encoded, scheme, (scale,), zeros if group.is_symmetric else None, remark)


def _nvfp4(parts: Parts, group: Group) -> Layer:
    """E2M1 values, times a float8 scale for each group, divided by one scale for the tensor."""
    because = f"format `{group.format}`"
    codes = packing.fp4_values(parts.matrix("weight_packed", (dtypes.UINT8,), because))
    shared, setting = group.shared_by(parts, codes.shape)
    local = parts.shaped("weight_scale", Fault.SCALE, packing.FP8, packing.group_counts(codes.shape, shared), setting)
    overall = parts.shaped("weight_global_scale", Fault.SCALE, FLOATS, (1, 1), because)

    def read_with(operation: np.ufunc) -> Encoded:
        scale = Mapped(operation, local, InMemory(overall.array().astype(np.float32), local.shape))
        # The codes were rounded against the stored scales, in the model's own float type.
        return Encoded(codes, Grid(codes.dtype), Spread(scale, codes.shape, shared), None, dtypes.BFLOAT16, shared)

    def hypotheses() -> list[Hypothesis]:
        sentence = "the scale is inverted: weight_global_scale holds a multiplier, where this format stores a divisor"
        hint = "Store the reciprocal in weight_global_scale. ModelOpt's weight_scale_2 is a multiplier."
        return [Hypothesis(sentence=sentence, hint=hint, stored=read_with(np.multiply))]

    return Layer(read_with(np.divide), "NVFP4", (local, overall), hypotheses=hypotheses)


def _microscaled(parts: Parts, group: Group) -> Layer:
    because = f"format `{group.format}`"
    if group.format.startswith("mxfp4"):
        codes = packing.fp4_values(parts.matrix("weight_packed", (dtypes.UINT8,), because))
    else:
        codes = parts.matrix("weight", packing.FP8, because)
    shared, setting = group.shared_by(parts, codes.shape)
    return packing.microscaled(parts, codes, "weight_scale", shared, setting)
