"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it.

`qweight` is [inputs * bits / 32, outputs], packed along the inputs. `scales` is [groups, outputs], and `qzeros` the
same but packed along the outputs. Version 1 stores each zero point less one; version 2 stores it as it is.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from validator.formats.safetensors.config import NameTable, Section, SkipList, path_pieces
from validator.formats.safetensors.modules import is_output_head
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes import packing
from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Method, Parts
from validator.formats.safetensors.schemes.groups import Groups
from validator.formats.safetensors.schemes.packing import TRANSPOSE
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Lazy, Mapped
from validator.weights.pair import Hypothesis, Rounding

EXCLUDED = "-:"
_VERSIONS = {"gptq": 1, "gptq_v2": 2}


class Gptq(Method):
    name = "GPTQ"

    def __init__(self, config: Section) -> None:
        super().__init__(config)
        self._format = config.word("checkpoint_format", config.word("format", "gptq"))
        if config.has("is_marlin_format"):
            self._format = "marlin"
        self._skipped = SkipList(config.texts("modules_to_not_convert"), "modules_to_not_convert")
        self._in_block = _flattened(config, "modules_in_block_to_quantize")
        # `dynamic` maps "+:PATTERN" to a layer's own settings, and "-:PATTERN" to none.
        dynamic = config.section("dynamic")
        rules = {key.removeprefix("+:").removeprefix(EXCLUDED): key for key in dynamic.values}
        self._dynamic = NameTable({}, rules, dynamic.path)

    def recipe(self, recipe_yaml: str | None) -> Recipe:
        is_rotated = self.config.has("rotation") or self.config.has("rotation_config")
        return Recipe(Rounding.TUNED, rewrite="the config declares a rotation" if is_rotated else "")

    @property
    def exempt_names(self) -> Sequence[str]:
        excluded = [key for key in self.config.section("dynamic").values if key.startswith(EXCLUDED)]
        head = [] if self.config.has("lm_head") else ["lm_head"]
        return [*self._skipped.entries, *excluded, *head]

    def is_listed(self, name: str) -> bool:
        return self.exemption(name) is not None

    def exemption(self, name: str) -> str | None:
        if self._skipped.surely_covers(name):
            return "`modules_to_not_convert` lists it"
        if (self._dynamic.get(name) or "").startswith(EXCLUDED):
            return "`dynamic` excludes it"
        if is_output_head(name) and not self.config.has("lm_head"):
            return "`lm_head` is not true"
        return None

    def expects_codes(self, name: str) -> bool:
        if self._in_block and self._in_block.isdisjoint(path_pieces(name)):
            return False
        return not self._skipped.may_cover(name) and self.exemption(name) is None

    def decode(self, parts: Parts) -> Layer:
        if self._format not in _VERSIONS:
            raise parts.unsupported(f"the checkpoint_format {self._format}")
        settings = self.config
        if key := self._dynamic.get(parts.module.name):
            settings = settings.overlaid(settings.section("dynamic").section(key))
        return decode_gptq(parts, settings, version=_VERSIONS[self._format])


def _flattened(config: Section, key: str) -> frozenset[str]:
    """Read a list of names, or a list of such lists."""
    names = [name for item in config.items(key) for name in (item if isinstance(item, list) else [item])]
    if not all(isinstance(name, str) for name in names):
        raise config.error(key, "a list of lists of names")
    return frozenset(names)


def decode_gptq(parts: Parts, settings: Section, *, version: int) -> Layer:
    bits = settings.integer("bits", high=8)
    group_size = settings.group_size(default=128)
    setting = f"bits {bits} with group_size {group_size or -1}"
    words = parts.matrix("qweight", packing.WORDS, "GPTQ")
    inputs = words.shape[0] * packing.WORD_BITS // bits
    outputs = words.shape[1]
    groups = Groups.in_rows((outputs, inputs), group_size, setting)
    count = groups.counts[1]
    scales = parts.shaped("scales", Fault.SCALE, FLOATS, (count, outputs), setting)
    zero_shape = (count, packing.words_for(outputs, bits))
    zero_words = parts.shaped("qzeros", Fault.ZERO_POINT, packing.WORDS, zero_shape, setting)
    stored_zeros = packing.unpacked(zero_words, bits, axis=1, length=outputs).transposed(TRANSPOSE)
    # With one group there is nothing to scatter, and loaders need no g_idx.
    act_order = settings.flag("desc_act", default=False) and count > 1
    groups = groups.with_index(parts, "g_idx", act_order=act_order, key="desc_act")

    def zeros_in(version: int) -> Lazy:
        if version == 2:
            return stored_zeros
        return Mapped(lambda fields: (fields + np.uint8(1)) & np.uint8(2**bits - 1), stored_zeros)

    codes = packing.unpacked(words, bits, axis=0, length=inputs).transposed(TRANSPOSE)
    grid = Grid(packing.unsigned(bits))
    encoded = groups.encode(codes, grid, scales.transposed(TRANSPOSE), scales.dtype, zeros_in(version))

    def hypotheses() -> list[Hypothesis]:
        other = 3 - version
        sentence = f"the zero points are off by one: qzeros holds GPTQ v{other}'s, but the config declares v{version}"
        hint = "Version 1 stores each zero point less one. Correct `checkpoint_format`, or convert qzeros."
        stored = encoded._replace(zero=groups.spread(zeros_in(other)))
        return [Hypothesis(sentence=sentence, hint=hint, stored=stored)]

    if settings.has("sym"):
        return Layer(encoded, f"INT{bits} {groups.label}", (scales,), zeros_in(version), hypotheses=hypotheses)
    return Layer(encoded, f"UINT{bits} {groups.label}", (scales,), hypotheses=hypotheses)
