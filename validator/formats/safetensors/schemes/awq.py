"""AWQ's GEMM layout, as AutoAWQ, auto-round and Quark write it.

`qweight` is [inputs, outputs / 8] and `qzeros` [groups, outputs / 8], both with their nibbles interleaved. `scales` is
[groups, outputs].
"""

from __future__ import annotations

from collections.abc import Sequence

from validator.formats.safetensors.config import Section
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Parts, SkipListMethod
from validator.formats.safetensors.schemes.gptq import Dynamic
from validator.formats.safetensors.schemes.groups import Groups
from validator.formats.safetensors.schemes.packing import TRANSPOSE
from validator.tensors.dtypes import UINT4
from validator.tensors.encoded import Encoded, Grid
from validator.weights.pair import Hypothesis, Rounding


class Awq(SkipListMethod):
    name = "AWQ"

    def __init__(self, config: Section) -> None:
        super().__init__(config, skip_key="modules_to_not_convert")
        self._dynamic = Dynamic(config)

    @property
    def exempt_names(self) -> Sequence[str]:
        return [*super().exempt_names, *self._dynamic.exclusions]

    @property
    def builds_by_config(self) -> bool:
        return self.config.has("modules_to_not_convert")

    def is_listed(self, name: str) -> bool:
        return super().is_listed(name) or self._dynamic.excludes(name)

    def exemption(self, name: str) -> str | None:
        return "`dynamic` excludes it" if self._dynamic.excludes(name) else super().exemption(name)

    def expects_codes(self, name: str) -> bool:
        return super().expects_codes(name) and not self._dynamic.excludes(name)

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        only_borrows_the_layout = self.config.values.get("provider") == "auto-round"
        return Recipe(Rounding.TUNED, rescales=not only_borrows_the_layout)

    def decode(self, parts: Parts) -> Layer:
        version = self.config.word("version", self.config.word("format", self.config.word("checkpoint_format", "gemm")))
        if version != "gemm":
            raise parts.unsupported(f"AWQ's {version} layout")
        if self.config.values.get("backend") == "llm-awq":
            raise parts.unsupported("the llm-awq layout")
        return decode_awq(parts, self._dynamic.settings(parts.module.name))


def decode_awq(parts: Parts, settings: Section) -> Layer:
    # AutoAWQ's own quant_config.json has the other spellings.
    bits = settings.integer("w_bit" if settings.has("w_bit") else "bits", 4)
    group_size = settings.group_size("q_group_size" if settings.has("q_group_size") else "group_size", 128)
    if bits != 4:
        raise parts.error(Fault.PACKING, "qweight", f"the config declares bits {bits}, but AWQ's layout has 4")
    words = parts.matrix("qweight", packing.WORDS, "AWQ")
    inputs, word_count = words.shape
    outputs = 8 * word_count
    groups = Groups.in_rows((outputs, inputs), group_size)
    count = groups.counts[1]
    scales = parts.shaped("scales", Fault.SCALE, FLOATS, (count, outputs), groups.setting)
    zero_words = parts.shaped("qzeros", Fault.ZERO_POINT, packing.WORDS, (count, word_count), groups.setting)

    def read_in(*, interleaved: bool) -> Encoded:
        codes = packing.nibbles(words, length=outputs, interleaved=interleaved).transposed(TRANSPOSE)
        zeros = packing.nibbles(zero_words, length=outputs, interleaved=interleaved).transposed(TRANSPOSE)
        return groups.encode(codes, Grid(UINT4), scales.transposed(TRANSPOSE), scales.dtype, zeros)

    def hypotheses() -> list[Hypothesis]:
        sentence = "the pack order is wrong: the nibbles are in plain order, where AWQ interleaves them"
        hint = "Pack each word of qweight and qzeros in the order 0, 2, 4, 6, 1, 3, 5, 7."
        return [Hypothesis(sentence=sentence, hint=hint, stored=read_in(interleaved=False))]

    return Layer(read_in(interleaved=True), f"UINT4 {groups.label}", (scales,), hypotheses=hypotheses)
