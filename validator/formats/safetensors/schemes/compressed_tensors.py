"""compressed-tensors, as llmcompressor writes it: https://github.com/vllm-project/compressed-tensors.

Every layout keeps the source's [outputs, inputs] orientation, and has `weight_scale` with one value for each group.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from validator.architectures.roles import is_embedding, parent, serves_another_modality
from validator.formats.safetensors.config import NameTable, Section, expression_matcher
from validator.formats.safetensors.modules import Module, spellings, unwrapped
from validator.formats.safetensors.recipe import Recipe, llmcompressor_recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import (
    FLOATS,
    ActivationFormat,
    Fault,
    Layer,
    Method,
    Parts,
    StaticScale,
)
from validator.formats.safetensors.schemes.groups import Groups, microscaled, nvfp4
from validator.loaders.checkpoints import preset
from validator.tensors import dtypes
from validator.tensors.encoded import Grid
from validator.tensors.lazy import InMemory, Lazy, Mapped, Shape
from validator.tensors.tensor import Tensor
from validator.weights.pair import Rounding

EXPRESSION = "re:"
_CLASS_NAME = re.compile(r"[A-Z]\w*")
_CACHED_KEYS = re.compile(r"(?<!encoder)\.layers\.[0-9]+\.self_attn\.(?:k|qkv)_proj$")
_ACTIVATION_TYPES = {
    ("int", 8): dtypes.INT8,
    ("int", 4): dtypes.INT4,
    ("float", 8): dtypes.FLOAT8E4M3FN,
    ("float", 4): dtypes.FLOAT4E2M1,
}
_BLOCK_TEXT = re.compile(r" *([1-9][0-9]{0,8}) *x *([1-9][0-9]{0,8}) *")
_UNPACKED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Scheme:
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
        implied = "tensor"
        if self.weights.has("group_size"):
            implied = "group" if self.weights.group_size() else "channel"
        return self.weights.word("strategy", implied)

    def groups(self, parts: Parts, shape: Shape) -> Groups:
        match self.strategy:
            case "tensor":
                return Groups.per_tensor(shape, "strategy `tensor`")
            case "channel":
                return Groups.per_row(shape, "strategy `channel`")
            case "block":
                return Groups.in_blocks(shape, _block(self.weights), "block_structure")
            case "group" | "tensor_group":
                groups = Groups.in_rows(shape, self.weights.group_size())
                return groups.with_index(parts, "weight_g_idx", act_order=self.has_act_order, key="actorder")
        raise parts.unsupported(f"the strategy {self.strategy}")


class CompressedTensors(Method):
    name = "compressed-tensors"
    covers_every_linear = True

    def __init__(self, config: Section) -> None:
        super().__init__(config)
        self._ignore = config.texts("ignore")
        self._ignored_names = frozenset(self._ignore)
        self._ignored_unwrapped = frozenset(map(unwrapped, self._ignore))
        self._ignored_by_expression = expression_matcher(_expressions(self._ignore), f"{config.path}.ignore")

        default_format = config.word("format", "dense")
        self._targets: dict[str, Scheme] = {}
        for section in _config_groups(config):
            layout = section.word("format", default_format)
            scheme = Scheme(layout, section.section("weights"), section.section("input_activations"))
            self._targets.update(dict.fromkeys(section.texts("targets"), scheme))
        # The library tries expressions in alphabetical order.
        expressions = {each: self._targets[EXPRESSION + each] for each in _expressions(sorted(self._targets))}
        self._by_name = NameTable(self._targets, expressions, f"{config.path}.config_groups")
        classes = set(filter(_CLASS_NAME.fullmatch, self._targets))
        self._targets_other_classes = bool(classes - {"Linear", "Embedding"})
        self._cache = config.section("kv_cache_scheme")
        self.stores_floats = default_format in ("dense", "fakequant")

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        recipe = llmcompressor_recipe(recipe_yaml)
        if self.config.has("transform_config"):
            return replace(recipe, rewrite="`transform_config` rotates the weights")
        if any(scheme.weights.has("actorder") for scheme in self._targets.values()):
            return replace(recipe, rounding=Rounding.TUNED)
        return recipe

    @property
    def exempt_names(self) -> Sequence[str]:
        return self._ignore

    def is_listed(self, name: str) -> bool:
        return name in self._ignored_names or self._ignored_by_expression(name)

    def _scheme(self, name: str) -> Scheme | None:
        named = (self._by_name.get(spelled) for spelled in spellings(name))
        by_class = self._targets.get("Embedding" if is_embedding(name) else "Linear")
        return next(filter(None, named), by_class)

    def exemption(self, name: str) -> str | None:
        if self.is_listed(name):
            return "`ignore` lists it"
        scheme = self._scheme(name)
        if scheme is None:
            return None if self._targets_other_classes else "no `targets` of `config_groups` match it"
        return None if scheme.weights else "its group declares no `weights`"

    def expects_codes(self, name: str) -> bool:
        scheme = self._scheme(name)
        may_be_listed = self.is_listed(name) or unwrapped(name) in self._ignored_unwrapped
        return bool(scheme and scheme.weights and scheme.format != "dense") and not may_be_listed

    def activation_scales(self, name: str) -> Sequence[StaticScale]:
        scheme = self._scheme(name)
        if not (scheme and scheme.inputs):
            return []
        if scheme.inputs.values.get("dynamic") == "local":
            return [StaticScale(f"{name}.input_global_scale")]
        if scheme.inputs.has("dynamic"):
            return []
        parts = ["input_scale"]
        if not scheme.inputs.flag("symmetric", default=True):
            parts.append("input_zero_point")
        return [StaticScale(f"{name}.{part}", _is_per_tensor(scheme.inputs)) for part in parts]

    def input_format(self, name: str) -> ActivationFormat | None:
        scheme = self._scheme(name)
        return _activation_format(scheme.inputs) if scheme and scheme.inputs else None

    def cache_format(self) -> ActivationFormat:
        return _activation_format(self._cache) if self._cache else super().cache_format()

    def cache_scales(self, module: Module) -> Sequence[StaticScale]:
        if not self._cache or self._cache.has("dynamic") or not _CACHED_KEYS.search(module.name):
            return []
        if serves_another_modality(module.name) or "output_scale" in module.parts:  # the older place for the scale
            return []
        attention = parent(module.name)
        return [StaticScale(f"{attention}.{part}", _is_per_tensor(self._cache)) for part in ("k_scale", "v_scale")]

    def decode(self, parts: Parts) -> Layer:
        scheme = self._scheme(parts.module.name)
        if scheme is None:
            raise parts.unsupported("a module that is targeted by its class")
        if scheme.format == "pack-quantized":
            return _packed_integers(parts, scheme)
        if scheme.format in _UNPACKED_FORMATS:
            return _one_byte_each(parts, scheme)
        if scheme.format == "nvfp4-pack-quantized":
            return _nvfp4(parts, scheme)
        if scheme.format in ("mxfp4-pack-quantized", "mxfp8-quantized"):
            return _microscaled(parts, scheme)
        if scheme.format == "dense":
            raise parts.error(Fault.PACKING, "weight", "it is stored quantized, but format `dense` declares floats")
        raise parts.unsupported(f"the format {scheme.format}")


def _activation_format(settings: Section) -> ActivationFormat:
    dtype = _ACTIVATION_TYPES.get((settings.word("type", "int"), settings.integer("num_bits", 8)))
    if dtype is None:
        raise settings.error("num_bits", "4 or 8, to be simulated")
    if not settings.has("dynamic"):
        return ActivationFormat(dtype)
    scale_type = None
    if settings.values["dynamic"] == "local":
        scale_type = dtypes.FLOAT8E4M3FN
    elif settings.word("scale_dtype", "").endswith("uint8"):
        scale_type = dtypes.FLOAT8E8M0
    return ActivationFormat(dtype, settings.integer("group_size", 0, low=-1), scale_type)


def _config_groups(config: Section) -> Iterator[Section]:
    """A group may be a list of targets, under the name of one of the library's presets."""
    groups = config.section("config_groups")
    for name, group in groups.values.items():
        settings = preset(name) if isinstance(group, list) else None
        yield Section({**settings, "targets": group}, f"{groups.path}.{name}") if settings else groups.section(name)


def _block(weights: Section) -> Shape:
    written = _BLOCK_TEXT.fullmatch(str(weights.values.get("block_structure")))
    return (int(written[1]), int(written[2])) if written else weights.block("block_structure")


def _is_per_tensor(arguments: Section) -> bool:
    return arguments.word("strategy", "tensor") == "tensor"


def _expressions(entries: Sequence[str]) -> list[str]:
    return [entry.removeprefix(EXPRESSION) for entry in entries if entry.startswith(EXPRESSION)]


def _packed_integers(parts: Parts, scheme: Scheme) -> Layer:
    """Each field of `weight_packed` holds a signed code plus 2^(bits-1), along the inputs."""
    bits = scheme.weights.integer("num_bits", 8, high=8)
    words = parts.matrix("weight_packed", packing.WORDS, f"format `{scheme.format}`")
    shape = _recorded_shape(parts, words, bits)
    groups = scheme.groups(parts, shape)
    scales = groups.scales(parts, "weight_scale")
    zeros = _packed_zero_points(parts, scheme, groups.counts, groups.setting)
    codes = packing.unpacked(words, bits, axis=1, length=shape[1])
    encoded = groups.encode(codes, Grid(packing.unsigned(bits)), scales, scales.dtype, zeros)
    layer = Layer(encoded, f"UINT{bits} {groups.label}", (scales,), has_act_order=scheme.has_act_order)
    if not scheme.is_symmetric:
        return layer
    middle = InMemory(np.array(2 ** (bits - 1), np.uint8), shape)
    return replace(
        layer, encoded=encoded._replace(zero=middle), scheme=f"INT{bits} {groups.label}", symmetric_zeros=zeros
    )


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


def _packed_zero_points(parts: Parts, scheme: Scheme, counts: Shape, setting: str) -> Lazy | None:
    """Read zero points with the offset of the codes. They are packed along the outputs, or one to a byte."""
    stored = parts.module.parts.get("weight_zero_point")
    if stored is None and scheme.is_symmetric:
        return None
    if stored is None:
        setting = "`symmetric: false`"
    elif stored.dtype is dtypes.INT8:
        signed = parts.shaped("weight_zero_point", Fault.ZERO_POINT, (dtypes.INT8,), counts, setting)
        offset = np.float32(2 ** (scheme.bits - 1))
        return Mapped(lambda values: values + offset, signed)
    packed_shape = (packing.words_for(counts[0], scheme.bits), counts[1])
    words = parts.shaped("weight_zero_point", Fault.ZERO_POINT, packing.WORDS, packed_shape, setting)
    return packing.unpacked(words, scheme.bits, axis=0, length=counts[0])


def _one_byte_each(parts: Parts, scheme: Scheme) -> Layer:
    """`weight` keeps its name and shape, as int8 or float8."""
    kind = scheme.weights.word("type", "int")
    is_float = kind == "float"
    codes = parts.matrix("weight", packing.FP8 if is_float else (dtypes.INT8,), f"type `{kind}`")
    groups = scheme.groups(parts, codes.shape)
    scales = groups.scales(parts, "weight_scale")
    zeros = None
    if "weight_zero_point" in parts or not scheme.is_symmetric:
        types = (codes.dtype, dtypes.INT32, *FLOATS)
        zeros = parts.shaped("weight_zero_point", Fault.ZERO_POINT, types, groups.counts, "`symmetric: false`")
    bits = 8 if is_float else min(scheme.bits, 8)
    if bits != scheme.bits:
        raise parts.error(Fault.PACKING, "weight", f"its codes have 8 bits, but num_bits is {scheme.bits}")
    grid = Grid(codes.dtype if is_float else packing.signed(bits))
    label = f"{'FP' if is_float else 'INT'}{bits} {groups.label}"
    if not scheme.is_symmetric:
        return Layer(groups.encode(codes, grid, scales, scales.dtype, zeros), label, (scales,))
    return Layer(
        groups.encode(codes, grid, scales, scales.dtype), label, (scales,), symmetric_zeros=zeros, block=groups.block
    )


def _nvfp4(parts: Parts, scheme: Scheme) -> Layer:
    """E2M1 values, times a float8 scale for each group, divided by one scale for the tensor."""
    because = f"format `{scheme.format}`"
    codes = packing.fp4_values(parts.matrix("weight_packed", (dtypes.UINT8,), because))
    groups = scheme.groups(parts, codes.shape)
    return nvfp4(parts, codes, groups, "weight_global_scale", divides=True)


def _microscaled(parts: Parts, scheme: Scheme) -> Layer:
    because = f"format `{scheme.format}`"
    if scheme.format.startswith("mxfp4"):
        codes = packing.fp4_values(parts.matrix("weight_packed", (dtypes.UINT8,), because))
    else:
        codes = parts.matrix("weight", packing.FP8, because)
    return microscaled(parts, codes, "weight_scale", scheme.groups(parts, codes.shape))
