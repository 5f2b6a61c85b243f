"""AMD Quark's own format. `weight` keeps its name whatever it holds.

Integer weights in groups are stored transposed, with their scales and zero points. Four-bit integers are packed along
the last stored axis, interleaved unless `export.pack_method` is `order`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import translate

import numpy as np

from validator.formats.safetensors.config import NameTable, Section, expression_matcher
from validator.formats.safetensors.modules import spellings
from validator.formats.safetensors.recipe import Recipe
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
from validator.formats.safetensors.schemes.groups import Groups, microscaled, scaled_floats
from validator.formats.safetensors.schemes.packing import TRANSPOSE
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Lazy, Mapped, Shape
from validator.tensors.tensor import Tensor
from validator.weights.pair import Hypothesis, Rounding

_INTEGERS = {"int4": dtypes.INT4, "uint4": dtypes.UINT4, "int8": dtypes.INT8, "uint8": dtypes.UINT8}
_FLOAT8S = {"fp8_e4m3": dtypes.FLOAT8E4M3FN, "fp8_e5m2": dtypes.FLOAT8E5M2}
_RESCALING = frozenset({"awq", "smooth", "smoothquant", "autosmoothquant"})
_TUNING = frozenset({"gptq", "gptaq", "qronos"})


class Quark(Method):
    name = "Quark"
    covers_every_linear = True

    def __init__(self, config: Section) -> None:
        super().__init__(config)
        self._exclude = config.texts("exclude")
        self._excluded_names = frozenset(self._exclude)
        globs = [translate(entry) for entry in self._exclude if not set(entry).isdisjoint("*?[")]
        expressions = [entry.removeprefix("re:") for entry in self._exclude if entry.startswith("re:")]
        self._excluded_by_pattern = expression_matcher([*globs, *expressions], f"{config.path}.exclude")
        self._layers = NameTable.of(
            config.sections("layer_quant_config"), translate, f"{config.path}.layer_quant_config"
        )
        self._default = config.section("layer_type_quant_config").section("Linear")
        if not self._default:
            self._default = config.section("global_quant_config")
        export = config.section("export")
        self._interleaved = export.word("pack_method", "reorder") == "reorder"
        self.stores_floats = export.word("weight_format", "real_quantized") != "real_quantized"

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        listed = self.config.values.get("algo_config") or []
        entries = listed if isinstance(listed, list) else [listed]
        names = {Section(entry).word("name", "unnamed") for entry in entries if isinstance(entry, dict)}
        others = sorted(names - _RESCALING - _TUNING)
        return Recipe(
            Rounding.TUNED if names else Rounding.NEAREST,
            rescales=bool(names & _RESCALING),
            rewrite=f"the algorithm {others[0]} rewrites the weights" if others else "",
        )

    @property
    def exempt_names(self) -> Sequence[str]:
        return self._exclude

    def is_listed(self, name: str) -> bool:
        return name in self._excluded_names or self._excluded_by_pattern(name)

    def _settings(self, name: str) -> Section:
        return next(filter(None, map(self._layers.get, spellings(name))), self._default)

    def exemption(self, name: str) -> str | None:
        if self.is_listed(name):
            return "`exclude` lists it"
        return None if self._settings(name).has("weight") else "its settings declare no `weight`"

    def expects_codes(self, name: str) -> bool:
        weight = self._settings(name).values.get("weight")
        is_cast = isinstance(weight, dict) and weight.get("dtype") in ("bfloat16", "float16")
        return not (self.stores_floats or is_cast or self.exemption(name))

    def activation_scales(self, name: str) -> Sequence[StaticScale]:
        """The KV cache's scales are those of the outputs of k_proj and v_proj."""
        settings = self._settings(name).values
        needed = []
        for side in ("input", "output"):
            match settings.get(f"{side}_tensors"):
                case {"is_dynamic": False, "qscheme": str(qscheme)}:
                    needed.append(StaticScale(f"{name}.{side}_scale", is_per_tensor=qscheme == "per_tensor"))
        return needed

    def input_format(self, name: str) -> ActivationFormat | None:
        inputs = self._settings(name).section("input_tensors")
        if not inputs or inputs.word("dtype") in ("bfloat16", "float16"):
            return None
        dtype = {**_INTEGERS, **_FLOAT8S, "fp4": dtypes.FLOAT4E2M1}.get(inputs.word("dtype"))
        if dtype is None:
            raise inputs.error("dtype", "a type that can be simulated")
        if not inputs.has("is_dynamic"):
            return ActivationFormat(dtype)
        scale_type = dtypes.FLOAT8E8M0 if inputs.word("scale_format", "") == "e8m0" else None
        return ActivationFormat(dtype, inputs.integer("group_size", 0, low=-1), scale_type)

    def decode(self, parts: Parts) -> Layer:
        settings = self._settings(parts.module.name)
        if isinstance(settings.values.get("weight"), list):
            raise parts.unsupported("Quark's quantization in several stages")
        weight = settings.section("weight")
        dtype = weight.word("dtype")
        if dtype in _INTEGERS:
            return _Integers(parts, weight, _INTEGERS[dtype]).layer(interleaved=self._interleaved)
        if dtype in _FLOAT8S:
            return _floats(parts, weight, parts.matrix("weight", (_FLOAT8S[dtype],), f"dtype `{dtype}`"))
        if dtype == "fp4":
            return _floats(parts, weight, packing.fp4_values(parts.matrix("weight", (dtypes.UINT8,), "dtype `fp4`")))
        raise parts.unsupported(f"Quark's dtype {dtype}")


def _groups(parts: Parts, weight: Section, shape: Shape) -> Groups:
    scheme = weight.word("qscheme")
    along_rows = weight.values.get("ch_axis") in (1, -1)
    if scheme == "per_tensor":
        return Groups.per_tensor(shape, "qscheme `per_tensor`")
    if scheme == "per_channel" and not along_rows:
        return Groups.per_row(shape, "qscheme `per_channel`")
    if scheme == "per_group" and along_rows:
        return Groups.in_rows(shape, weight.group_size())
    if scheme == "per_block":
        return Groups.in_blocks(shape, weight.block("block_size"), "block_size")
    raise parts.unsupported(f"Quark's qscheme {scheme} along this ch_axis")


def _floats(parts: Parts, weight: Section, codes: Tensor) -> Layer:
    groups = _groups(parts, weight, codes.shape)
    scale_format = weight.word("scale_format", "float32")
    if scale_format == "e8m0":
        return microscaled(parts, codes, "weight_scale", groups)
    if scale_format == "float32":
        return scaled_floats(parts, codes, "weight_scale", groups)
    raise parts.unsupported(f"Quark's scale_format {scale_format}")


def _twos_complement(fields: Array) -> Array:
    return (fields ^ np.uint8(8)).view(np.int8) - np.int8(8)


@dataclass(frozen=True)
class _Integers:
    parts: Parts
    weight: Section
    dtype: DType

    @property
    def is_transposed(self) -> bool:
        return self.weight.word("qscheme") == "per_group"

    @property
    def storage(self) -> Sequence[DType]:
        return packing.WORDS if self.dtype.bits == 4 else (self.dtype,)

    def layer(self, *, interleaved: bool) -> Layer:
        encoded = self.encoded(interleaved=interleaved)

        def hypotheses() -> list[Hypothesis]:
            declared, found = ("reorder", "order") if interleaved else ("order", "reorder")
            sentence = f"the pack order is wrong: pack_method says `{declared}`, but the nibbles are in `{found}`"
            hint = f"Set `export.pack_method` to `{found}` in config.json, or export the model again."
            return [Hypothesis(sentence=sentence, hint=hint, stored=self.encoded(interleaved=not interleaved))]

        scheme = f"{self.dtype.name} {_groups(self.parts, self.weight, encoded.shape).label}"
        return Layer(encoded, scheme, (self.parts.used["weight_scale"],), hypotheses=hypotheses)

    def encoded(self, *, interleaved: bool) -> Encoded:
        stored = self.parts.matrix("weight", self.storage, f"dtype `{self.dtype.name.lower()}`")
        codes = self._oriented(self._values(stored, self._row_length(stored), interleaved=interleaved))
        groups = _groups(self.parts, self.weight, codes.shape)
        counts = groups.counts[::-1] if self.is_transposed else groups.counts
        scales = self.parts.shaped("weight_scale", Fault.SCALE, FLOATS, counts, groups.setting)
        zeros = None
        if "weight_zero_point" in self.parts or not self.weight.flag("symmetric", default=True):
            zeros = self._oriented(self._zero_points(counts, groups.setting, interleaved=interleaved))
        return groups.encode(codes, Grid(self.dtype), self._oriented(scales), scales.dtype, zeros)

    def _row_length(self, stored: Tensor) -> int:
        return stored.shape[1] * stored.dtype.bits // self.dtype.bits

    def _oriented(self, stored: Lazy) -> Lazy:
        return stored.transposed(TRANSPOSE) if self.is_transposed else stored

    def _values(self, stored: Tensor, length: int, *, interleaved: bool) -> Lazy:
        if self.dtype.bits == 8:
            return stored
        fields = packing.nibbles(stored, length=length, interleaved=interleaved)
        return Mapped(_twos_complement, fields) if self.dtype is dtypes.INT4 else fields

    def _zero_points(self, counts: Shape, setting: str, *, interleaved: bool) -> Lazy:
        stored = self.parts.module.parts.get("weight_zero_point")
        is_packed = self.dtype.bits == 4 and counts != (1, 1) and not (stored and stored.dtype.is_float)
        if not is_packed:
            types = (*self.storage, dtypes.INT32, *FLOATS)
            return self.parts.shaped("weight_zero_point", Fault.ZERO_POINT, types, counts, setting)
        # The zero points of whole channels are one packed row.
        rows, length = counts if self.is_transposed else counts[::-1]
        shape = (rows, packing.words_for(length, 4))
        words = self.parts.shaped("weight_zero_point", Fault.ZERO_POINT, packing.WORDS, shape, setting)
        return self._values(words, length, interleaved=interleaved).reshaped(counts)
