"""What is done to a text before it meets the vocabulary: normalization, and the split into words."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from validator.loaders.llama_cpp_text import llama_text
from validator.report import Severity
from validator.text import pipeline
from validator.text.child import ChildUnavailable, TextError
from validator.text.compare import pre_tokenizer
from validator.text.compare.sides import Results, Sides, Undone, error_if
from validator.text.encoding import encode, run_pipeline
from validator.text.merging import from_byte_level
from validator.text.tokenizer import WORD_START, Algorithm, Tokenizer
from validator.text.wording import tokenizations

# For each step of normalization: what it means if it is on and if it is off, and texts that it changes.
_STEPS = {
    "leading_space": ("a space is put before a text", "no space is put before a text", ("the end", "a")),
    "joins_spaces": ("runs of spaces are joined", "runs of spaces are kept", ("the   end",)),
    "lowercase": ("text is lowercased", "text keeps its case", ("The River", "A")),
    "strips_accents": ("accents are stripped", "accents are kept", ("café", "à", "é")),
    "character_map": ("other characters are replaced", "no characters are replaced", ("\ufb01ne \uff21\u00a0½",)),
}
# Besides the probes, two pipelines are tried on this many of their own tokens, and of the words in their stages.
MAX_OWN_TEXTS = 500
# A pattern that backtracks without end shows on a long run of one kind of character.
_RUNS = [character * 40 + "!" for character in "aA1 \n."]


def changes(sides: Sides) -> Results:
    source, model = sides.source, sides.model
    if source.pipeline and model.pipeline:
        # transformers applies its options on top of the pipeline: always for WordPiece, else for some classes.
        by_options = _normalization_changes(sides, error_if(source.algorithm is Algorithm.WORDPIECE))
        yield from list(_pipeline_changes(sides)) or by_options
    elif source.algorithm is model.algorithm is Algorithm.BYTE_BPE:
        yield from pre_tokenizer.changes(sides)
    else:
        yield from _normalization_changes(sides)


def _normalization_changes(sides: Sides, severity: Severity = Severity.ERROR) -> Results:
    source, model = sides.source, sides.model
    for part, (if_on, if_off, texts) in _STEPS.items():
        expected, found = getattr(source.normalization, part), getattr(model.normalization, part)
        if None in (expected, found) or expected == found:
            continue
        message = f"{if_on if found else if_off}, unlike in the source"
        with suppress(TextError):  # the difference stands without an example
            steps = (model.normalization, model.normalization._replace(**{part: expected}))
            ours, theirs = (
                encode(replace(model, pipeline={}, normalization=each), texts, framed=False) for each in steps
            )
            if example := _first_difference(texts, ours, theirs, model):
                message = f"{if_on if found else if_off}: {example}"
        yield sides.changed(part, message, severity)


def _first_difference(
    texts: Sequence[str], found: list[list[int]], expected: list[list[int]], tokenizer: Tokenizer
) -> str | None:
    for text, ours, theirs in zip(texts, found, expected, strict=True):
        if ours != theirs:
            return tokenizations(text, *([tokenizer.text(index) for index in ids] for ids in (ours, theirs)))
    return None


def _pipeline_changes(sides: Sides) -> Results:
    source, model = sides.source, sides.model
    before, after = _steps(source), _steps(model)
    name = next((name for name in before if before[name] != after[name]), None)
    if name is None:
        return
    what = f"the {name} has other settings than the source's"
    was, now = pipeline.stage_types(before[name]), pipeline.stage_types(after[name])
    if was != now and name in ("normalizer", "pre_tokenizer"):
        what = f"the {name} is {now}, but {was} in the source"
    texts = _texts(source, [before, after])
    try:
        expected = run_pipeline(source.pipeline, texts)
    except TextError as error:
        yield sides.changed("pre_tokenizer", f"{what}, whose own tokenizer does not run: {error}")
        return
    try:
        example = _first_difference(texts, run_pipeline(model.pipeline, texts), expected, source)
    except ChildUnavailable as error:
        yield Undone(f"the tokenizers were not run: {error}")
        return
    except TextError as error:
        yield sides.changed("pre_tokenizer", f"{what}, and cannot be run: {error}")
        return
    if example is None:
        yield sides.changed("pre_tokenizer", f"{what}, though {len(texts):,} texts get the same ids", Severity.WARNING)
    else:
        # These two differ only in text that follows a special token, and transformers sets them by its `legacy` option.
        is_legacy_switch = repr(before).replace("'always'", "'first'") == repr(after).replace("'always'", "'first'")
        yield sides.changed(
            "pre_tokenizer", f"{what}: {example}", Severity.WARNING if is_legacy_switch else Severity.ERROR
        )


def _steps(tokenizer: Tokenizer) -> dict[str, list[pipeline.JsonObject]]:
    """Give all of tokenizer.json that bears on a text's ids, but for the tokens, merges and framing."""
    stored = tokenizer.pipeline
    steps = {**pipeline.text_stages(stored), "model": [pipeline.model_options(stored)]}
    steps["list of added_tokens"] = pipeline.added_token_options(stored)
    return {name: [dict(sorted(stage.items())) for stage in stages] for name, stages in steps.items()}


def _texts(tokenizer: Tokenizer, stages: Any) -> list[str]:
    stride = max(1, len(tokenizer.tokens) // MAX_OWN_TEXTS)
    tokens = islice(tokenizer.tokens.values(), 0, None, stride)
    is_byte_level = tokenizer.algorithm is Algorithm.BYTE_BPE
    words = [from_byte_level(token) if is_byte_level else token.replace(WORD_START, " ") for token in tokens]
    added = (tokenizer.text(index) for index in islice(tokenizer.added, MAX_OWN_TEXTS))
    named = (*dict.fromkeys(islice(_strings(stages), MAX_OWN_TEXTS)), *added)
    own = (*words, *(f"a{text}a {text} a" for text in named))
    usable = (text[:200].encode(errors="replace").decode() for text in own)
    return [*llama_text().probes, *usable, *_RUNS]


def _strings(value: Any) -> Iterator[str]:
    """Yield the texts in a stage, and the words in its patterns."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield from (item, *re.findall(r"\w{2,}", item[:1000]))
        elif isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
