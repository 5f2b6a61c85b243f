"""How llama.cpp reads a tokenizer and a chat template, as its programs were seen to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from validator.loaders.facts import facts


@dataclass(frozen=True)
class Defaults:
    """What follows from `tokenizer.ggml.model` or, for a BPE, from `tokenizer.ggml.pre` if no key overrides it."""

    roles: Mapping[str, int]
    adds_bos: bool
    forces_bos: bool
    """The key that would turn it off is ignored."""
    adds_eos: bool
    leading_space: bool
    ignores_merges: bool
    needs_merges: bool
    is_byte_level: bool
    splits: int | None = None
    """Names with the same number split all probes alike. None if that is not known."""
    is_later: bool = False
    """Only `later_version` has the name, and its source was read."""


@dataclass(frozen=True)
class LlamaText:
    version: str
    later_version: str
    models: Mapping[str, Defaults | None]
    """None for the algorithms that quantvet does not follow."""
    pre_tokenizers: Mapping[str, Defaults]
    probes: list[str]
    splits: Mapping[str, str]
    stops_by_spelling: list[str]
    special_by_spelling: list[str]
    """Tokens that are matched whole, whatever their type."""
    keys: list[str]
    """All that `later_version` knows. Keys are given without `tokenizer.ggml.`."""
    stopping_keys: list[str]
    key_types: Mapping[str, list[str]]
    """The types that `version` accepts, for each key of one value that it reads."""
    jinja_lacks: list[str]

    def words(self, splits: int) -> list[list[bytes]]:
        """Split each probe as the pre-tokenizers with this number do."""
        found = []
        for probe, mask in zip(self.probes, self.splits[str(splits)].split(), strict=True):
            data = probe.encode()
            bits = int(mask, 16)
            starts = [index for index in range(len(data)) if bits >> index & 1]
            found.append([data[start:stop] for start, stop in pairwise([*starts, len(data)])])
        return found


@cache
def llama_text() -> LlamaText:
    data = dict(facts("llama_cpp_text"))
    for table in ("models", "pre_tokenizers"):
        data[table] = {name: entry and Defaults(**entry) for name, entry in data[table].items()}
    return LlamaText(**data)
