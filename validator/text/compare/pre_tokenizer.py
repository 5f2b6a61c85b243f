"""A byte-level BPE whose pre-tokenizer is known by llama.cpp's name for it, and so by how it splits the probes."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from validator.loaders.llama_cpp_text import llama_text
from validator.report import Finding, Severity, first_few
from validator.text import pipeline
from validator.text.child import ChildUnavailable, TextError
from validator.text.compare.sides import Results, Sides, Undone, error_if
from validator.text.compare.vocabulary import MAX_SEARCHES, merged_otherwise
from validator.text.encoding import split_words
from validator.text.merging import from_byte_level, merger, to_byte_level
from validator.text.tokenizer import Tokenizer
from validator.text.wording import MAX_CHARACTERS, quoted, tokenizations

Words = list[str]
"""One text, split and spelt as in the vocabulary."""

MAX_NAMES_SHOWN = 8
# No pattern of llama.cpp's tells digits apart, nor words of one case, but for those that follow an apostrophe.
_UNIT = re.compile(r"[a-z]+|[A-Z]+|.", re.DOTALL)
_KINDS = str.maketrans(string.ascii_lowercase + string.ascii_uppercase + string.digits, "a" * 26 + "A" * 26 + "0" * 10)
_PROSE = re.compile(r"[A-Za-z0-9\s.,']+", re.ASCII)
_LONGER_RUN = re.compile(r"(?<=a)a+|(?<=A)A+")


class _Split(NamedTuple):
    """A text that the two split otherwise."""

    probe: int
    found: Words
    expected: Words


def changes(sides: Sides) -> Results:
    try:
        expected, found = _words(sides.source), _words(sides.model)
    except TextError as error:
        if not isinstance(error, ChildUnavailable):
            message = f"the pre_tokenizer in tokenizer.json cannot be run: {error}"
            yield sides.changed("pre_tokenizer", message, error_if(sides.model.pipeline))
        yield Undone(f"the pre-tokenizers were not compared: {error}")
        return
    if expected is None or found is None:
        whose = "source" if expected is None else "model"
        if sides.source.pre_tokenizer != sides.model.pre_tokenizer or sides.is_conversion:
            yield Undone(f"the pre-tokenizers were not compared: it is not known how the {whose}'s splits a text")
        return
    splits = [
        _Split(index, *pair) for index, pair in enumerate(zip(found, expected, strict=True)) if pair[0] != pair[1]
    ]
    if splits:
        yield _other_splits(sides, splits, expected)
    else:
        yield from _whole_words(sides)
    # llama.cpp has no normalizer for a BPE. Text as people type it is in NFC already.
    normalizer = pipeline.text_stages(sides.source.pipeline)["normalizer"]
    if lost := [stage for stage in normalizer if stage.get("type") != "NFC"]:
        message = f"the source's normalizer ({pipeline.stage_types(lost)}) is not applied"
        yield sides.changed("algorithm", message, Severity.WARNING)


def _words(tokenizer: Tokenizer) -> list[Words] | None:
    if tokenizer.pipeline:
        return split_words(tokenizer.pipeline, llama_text().probes)
    known = llama_text().pre_tokenizers.get(tokenizer.pre_tokenizer or "")
    return None if known is None or known.splits is None else _named_words(known.splits)


@cache
def _named_words(splits: int) -> list[Words]:
    return [[to_byte_level(word) for word in words] for words in llama_text().words(splits)]


def _other_splits(sides: Sides, splits: list[_Split], expected: list[Words]) -> Finding:
    """Judge by a text whose ids differ:

    1. an error if it is ASCII and another name would do better, and a warning if it is in another script;
    2. if no name would, a warning for prose, and else a note: llama.cpp's patterns only approximate some models'.
    """
    probes = llama_text().probes
    name = sides.model.pre_tokenizer
    is_stated = name and sides.model.storage.place("pre_tokenizer") not in sides.model.storage.absent
    what = f"with {quoted(name)}, " if is_stated else ""
    merge = merger(sides.source)
    closer = _closer_names(sides.source, expected, {split.probe for split in splits}) if sides.is_conversion else {}
    unavoidable = None
    for split in _with_variants(splits, sides.source.merges):
        found, wanted = ([token for word in words for token in merge(word)] for words in split[1:])
        if found == wanted:
            continue
        message = what + tokenizations(from_byte_level("".join(split.found)), found, wanted)
        if not sides.is_conversion:
            return sides.changed("pre_tokenizer", message)
        if better := [other for other, missed in closer.items() if split.probe not in missed]:
            best = [other for other in better if closer[other] == closer[better[0]]]
            advice = f"the closest names are {first_few(best, MAX_NAMES_SHOWN)}"
            return sides.changed("pre_tokenizer", f"{message}; {advice}", error_if(probes[split.probe].isascii()))
        severity = Severity.WARNING if _PROSE.fullmatch(probes[split.probe]) else Severity.NOTE
        unavoidable = unavoidable or sides.changed("pre_tokenizer", f"{message}; no other name does better", severity)
    message = f"{what}some texts are split otherwise than in the source, though none was found whose ids differ"
    is_placeholder = is_stated and name == "default"  # llama.cpp keeps it for files from before there were names
    return unavoidable or sides.changed("pre_tokenizer", message, Severity.WARNING if is_placeholder else Severity.NOTE)


def _closer_names(source: Tokenizer, expected: list[Words], wrong: set[int]) -> dict[str, set[int]]:
    """Give the names that miss fewer probes than are `wrong`, the closest first, with the probes that each misses."""
    probes = llama_text().probes
    names = llama_text().pre_tokenizers

    @cache
    def missed(splits: int) -> set[int]:
        return {index for index, words in enumerate(_named_words(splits)) if words != expected[index]}

    def distance(indices: set[int]) -> tuple[int, int]:
        return sum(probes[index].isascii() for index in indices), len(indices)

    known = {name: missed(each.splits) for name, each in names.items() if each.splits is not None}
    closer = [name for name in known if distance(known[name]) < distance(wrong)]
    closer.sort(key=lambda name: (distance(known[name]), names[name].ignores_merges != source.ignores_merges))
    return {name: known[name] for name in closer}


def _shape(text: str) -> str:
    return _LONGER_RUN.sub("", text.translate(_KINDS))


def _with_variants(splits: list[_Split], merges: Sequence[str]) -> Iterator[_Split]:
    """Yield the ASCII probes, then those with other letters and digits so that a merge spans a cut, then the rest."""
    plain = [split for split in splits if llama_text().probes[split.probe].isascii()]
    yield from plain
    if plain:
        by_shape = dict(zip(reversed(_shape("\n".join(merges)).split("\n")), reversed(merges), strict=False))
        for split in plain:
            yield from _variants(split, by_shape)
    yield from (split for split in splits if not llama_text().probes[split.probe].isascii())


def _variants(split: _Split, merges_by_shape: dict[str, str]) -> Iterator[_Split]:
    text = "".join(split.found)
    units = _UNIT.findall(text)
    number = {offset: index for index, offset in enumerate(accumulate(map(len, units), initial=0))}
    offsets = [list(accumulate(map(len, words), initial=0)) for words in (split.found, split.expected)]
    if text != "".join(split.expected) or any(offset not in number for side in offsets for offset in side):
        return
    cuts = [[number[offset] for offset in side] for side in offsets]
    for cut in sorted(set(cuts[0]) ^ set(cuts[1])):
        for start, stop in product(range(cut), range(cut + 1, len(units) + 1)):
            merge = merges_by_shape.get(_shape(f"{''.join(units[start:cut])} {''.join(units[cut:stop])}"))
            if merge is None:
                continue
            varied = [
                *units[:start],
                *(unit for half in merge.split(" ") for unit in _UNIT.findall(half)),
                *units[stop:],
            ]
            pairs = zip(["", *units], units, varied, strict=False)
            is_usable = len(varied) == len(units) and len(merge) <= MAX_CHARACTERS
            if is_usable and not any(before == "'" and old != new and old.isalpha() for before, old, new in pairs):
                yield _Split(split.probe, *(["".join(varied[a:b]) for a, b in pairwise(side)] for side in cuts))


def _whole_words(sides: Sides) -> Iterator[Finding]:
    """Some names also take a word whole if it is a token. That matters only for a token which no merges lead to."""
    source, model = sides.source, sides.model
    if source.ignores_merges == model.ignores_merges:
        return
    # Such tokens are appended to a trained vocabulary.
    latest = (
        text for index, text in reversed(list(source.tokens.items())[-10 * MAX_SEARCHES :]) if index not in source.added
    )
    twin = replace(source, ignores_merges=model.ignores_merges)
    example = merged_otherwise(Sides(source, twin), filter(_is_plain_word, latest))
    if example is None:
        return
    names = llama_text().pre_tokenizers
    own = names.get(model.pre_tokenizer or "")
    alike = (name for name, known in names.items() if own and known.splits == own.splits and not known.is_later)
    better = next((name for name in alike if names[name].ignores_merges == source.ignores_merges), None)
    advice = f"{quoted(better)} treats it as the source does" if better else "llama.cpp has no closer name"
    severity = Severity.WARNING if better else Severity.NOTE
    message = f"with {quoted(model.pre_tokenizer)}, {example}; {advice}"
    yield sides.changed("pre_tokenizer", message, severity if sides.is_conversion else Severity.ERROR)


def _is_plain_word(token: str) -> bool:
    word = from_byte_level(token).removeprefix(" ")
    return word.isalpha() and word[1:].islower()
