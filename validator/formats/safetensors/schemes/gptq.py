"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it.

`qweight` is [inputs * bits / 32, outputs], packed along the inputs. `scales` is [groups, outputs], and `qzeros` the
same but packed along the outputs. Version 1 stores each zero point less one; version 2 stores it as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from validator.architectures.roles import is_output_head
from validator.formats.safetensors.config import NameTable, Section, SkipList
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Method, Parts
from validator.formats.safetensors.schemes.groups import Groups
from validator.formats.safetensors.schemes.packing import TRANSPOSE
from validator.tensors import dtypes
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Array, Lazy, Mapped
from validator.weights.pair import Hypothesis, Rounding

EXCLUDED = "-:"
_VERSIONS = {"gptq": 1, "gptq_v2": 2}
_WORDS = {"int32": packing.WORDS, "int16": (dtypes.INT16, dtypes.UINT16), "int8": (dtypes.INT8, dtypes.UINT8)}


class Dynamic:
    """GPTQModel's `dynamic`, which maps "+:PATTERN" to a layer's own settings, and "-:PATTERN" to none."""

    def __init__(self, config: Section) -> None:
        self._config = config
        self._rules = config.section("dynamic")
        keys = {key.removeprefix("+:").removeprefix(EXCLUDED): key for key in self._rules.values}
        self._key_of = NameTable({}, keys, self._rules.path)

    @property
    def exclusions(self) -> list[str]:
        return [key for key in self._rules.values if key.startswith(EXCLUDED)]

    def excludes(self, name: str) -> bool:
        return (self._key_of.get(name) or "").startswith(EXCLUDED)

    def settings(self, name: str) -> Section:
        key = self._key_of.get(name)
        return self._config.overlaid(self._rules.section(key)) if key else self._config


class Gptq(Method):
    name = "GPTQ"

    def __init__(self, config: Section) -> None:
        super().__init__(config)
        self._format = config.word("checkpoint_format", config.word("format", "gptq"))
        if config.has("is_marlin_format"):
            self._format = "marlin"
        self._skipped = SkipList(config.texts("modules_to_not_convert"), "modules_to_not_convert")
        self._in_block = _name_list(config, "modules_in_block_to_quantize")
        self._dynamic = Dynamic(config)

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        is_rotated = self.config.has("rotation") or self.config.has("rotation_config")
        return Recipe(Rounding.TUNED, rewrite="the config declares a rotation" if is_rotated else "")

    @property
    def exempt_names(self) -> Sequence[str]:
        head = [] if self.config.has("lm_head") else ["lm_head"]
        return [*self._skipped.entries, *self._dynamic.exclusions, *head]

    @property
    def builds_by_config(self) -> bool:
        return self._in_block is not None

    @property
    def quantizes_head(self) -> bool:
        return self.config.has("lm_head")

    def is_listed(self, name: str) -> bool:
        return self._listing(name) is not None

    def exemption(self, name: str) -> str | None:
        if self._in_block and not is_output_head(name) and not self._in_block.may_cover(name):
            return "`modules_in_block_to_quantize` lacks it"
        return self._listing(name)

    def _listing(self, name: str) -> str | None:
        if self._skipped.surely_covers(name):
            return "`modules_to_not_convert` lists it"
        if self._dynamic.excludes(name):
            return "`dynamic` excludes it"
        if is_output_head(name) and not self.config.has("lm_head"):
            return "`lm_head` is not true"
        return None

    def expects_codes(self, name: str) -> bool:
        return not self._skipped.may_cover(name) and self.exemption(name) is None

    def decode(self, parts: Parts) -> Layer:
        if self._format not in _VERSIONS:
            raise parts.unsupported(f"the checkpoint_format {self._format}")
        return decode_gptq(parts, self._dynamic.settings(parts.module.name), version=_VERSIONS[self._format])


def _name_list(config: Section, key: str) -> SkipList | None:
    """Read a list of names, or a list of such lists."""
    names = [name for item in config.items(key) for name in (item if isinstance(item, list) else [item])]
    if not all(isinstance(name, str) for name in names):
        raise config.error(key, "a list of lists of names")
    return SkipList(names, key) if names else None


def _each_plus_one(words: Array, *, bits: int) -> Array:
    """Add to whole words, as GPTQModel does. A zero point of 0 was saved by borrowing from its neighbour."""
    unsigned = words.astype(f"<u{words.itemsize}")
    raised: Array = unsigned + unsigned.dtype.type(np.iinfo(unsigned.dtype).max // (2**bits - 1))
    return raised


def decode_gptq(parts: Parts, settings: Section, *, version: int) -> Layer:
    bits = settings.integer("bits", high=8)
    group_size = settings.group_size(default=128)
    setting = f"bits {bits} with group_size {group_size or -1}"
    pack_dtype = settings.word("pack_dtype", "int32").removeprefix("torch.")
    if pack_dtype not in _WORDS or (pack_dtype != "int32" and 8 % bits):
        raise parts.unsupported(f"{bits} bits in the pack_dtype {pack_dtype}")
    words = parts.matrix("qweight", _WORDS[pack_dtype], "GPTQ")
    word_bits = words.dtype.bits
    inputs = words.shape[0] * word_bits // bits
    outputs = words.shape[1]
    groups = Groups.in_rows((outputs, inputs), group_size, setting)
    count = groups.counts[1]
    scales = parts.shaped("scales", Fault.SCALE, FLOATS, (count, outputs), setting)
    zero_shape = (count, packing.ceil_div(outputs * bits, word_bits))
    zero_words = parts.shaped("qzeros", Fault.ZERO_POINT, _WORDS[pack_dtype], zero_shape, setting)
    # With one group there is nothing to scatter, and loaders need no g_idx.
    act_order = settings.flag("desc_act", default=False) and count > 1
    groups = groups.with_index(parts, "g_idx", act_order=act_order, key="desc_act")

    def zeros_in(version: int) -> Lazy:
        stored = zero_words if version == 2 or 8 % bits else Mapped(partial(_each_plus_one, bits=bits), zero_words)
        fields = packing.unpacked(stored, bits, axis=1, length=outputs, word_bits=word_bits).transposed(TRANSPOSE)
        if version == 1 and 8 % bits:
            return Mapped(lambda values: (values + np.uint8(1)) & np.uint8(2**bits - 1), fields)
        return fields

    codes = packing.unpacked(words, bits, axis=0, length=inputs, word_bits=word_bits).transposed(TRANSPOSE)
    grid = Grid(packing.unsigned(bits))
    encoded = groups.encode(codes, grid, scales.transposed(TRANSPOSE), scales.dtype, zeros_in(version))

    def hypotheses() -> list[Hypothesis]:
        other = 3 - version
        sentence = f"the zero points are off by one: qzeros holds GPTQ v{other}'s, but the config declares v{version}"
        hint = "Version 1 stores each zero point less one. Correct `checkpoint_format`, or convert qzeros."
        stored = encoded._replace(zero=groups.spread(zeros_in(other)))
        return [Hypothesis(sentence=sentence, hint=hint, stored=stored)]

    layer = Layer(encoded, f"UINT{bits} {groups.label}", (scales,), hypotheses=hypotheses, has_act_order=act_order)
    if settings.has("sym"):
        return replace(layer, scheme=f"INT{bits} {groups.label}", symmetric_zeros=zeros_in(version))
    return layer
