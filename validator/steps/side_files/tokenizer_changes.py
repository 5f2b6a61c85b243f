"""How two tokenizers differ in what they do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from validator.report import Severity
from validator.rules import auxiliary as rules
from validator.steps.side_files import folder, pipeline
from validator.steps.side_files.differences import ABSENT, Change, Difference, differences, quote, setting_differences
from validator.steps.side_files.folder import JsonObject, as_object
from validator.steps.side_files.tokenizer import DEFAULT_TEMPLATE, SPECIAL_ROLES, Tokenizer

_PIPELINE_KEYS = {"version", "normalizer", "pre_tokenizer", "post_processor", "decoder", "model"}
_LENGTH_KEYS = {"truncation", "padding"}
# Keys of tokenizer_config.json that say how it was saved, or whose meaning is compared elsewhere.
_BOOKKEEPING = frozenset(
    {"tokenizer_class", "backend", "is_local", "local_files_only", "tokenizer_file", "special_tokens_map_file"}
    | {"added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"}
    | {"chat_template", "processor_class", *SPECIAL_ROLES}
)
# Options that change the ids of a text. The others set limits, padding and how ids turn back into text.
_ENCODING_OPTIONS = frozenset(
    {"do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "add_bos_token", "add_eos_token"}
)
_EXCERPT_CHARACTERS = 40


def tokenizer_changes(source: Tokenizer, copy: Tokenizer) -> Iterator[Change]:
    both_have_pipelines = source.has_pipeline and copy.has_pipeline
    if both_have_pipelines or (source.vocabulary_file and copy.vocabulary_file):
        yield from _vocabulary_changes(source, copy, copy.vocabulary_file or folder.TOKENIZER)
    if both_have_pipelines:
        yield from _pipeline_changes(source, copy)
        yield from _length_changes(source.pipeline, copy.pipeline)
    yield from _special_token_changes(source.special, copy.special)
    yield from _option_changes(source.options, copy.options)
    for name, template in source.chat_templates.items():
        if difference := template_difference(name, template, copy.chat_templates.get(name)):
            in_config = "chat_template" in (copy.options if name in copy.chat_templates else source.options)
            file = folder.TOKENIZER_CONFIG if in_config else folder.CHAT_TEMPLATE
            yield Change(rules.CHAT_TEMPLATE_CHANGED, file, difference)


def _vocabulary_changes(source: Tokenizer, copy: Tokenizer, file: str) -> Iterator[Change]:
    if difference := vocabulary_difference(source.tokens(), copy.tokens()):
        yield Change(rules.TOKENIZER_CHANGED, file, difference)
    if difference := sequence_difference("merge", source.merges, copy.merges):
        yield Change(rules.TOKENIZER_CHANGED, file, difference)
    if len(source.scores) == len(copy.scores) and (difference := _score_difference(source.scores, copy.scores)):
        yield Change(rules.TOKENIZER_CHANGED, file, difference)
    for index, token in source.added.items():
        if token.special and index in copy.added and not copy.added[index].special:
            message = f"the token {quote(token.text)} is no longer marked special"
            yield Change(rules.TOKENIZER_CHANGED, file, message, Severity.WARNING)


def vocabulary_difference(source: Mapping[int, str], copy: Mapping[int, str]) -> str | None:
    changed = [index for index in source.keys() | copy.keys() if source.get(index) != copy.get(index)]
    if not changed:
        return None
    first = min(changed)
    example = f"token {first} is {quote(copy.get(first, ABSENT))}, but {quote(source.get(first, ABSENT))} in the source"
    return f"the vocabulary differs at {len(changed):,} of {len(source):,} ids: {example}"


def sequence_difference(noun: str, source: Sequence[Any], copy: Sequence[Any]) -> str | None:
    for index, (before, after) in enumerate(zip_longest(source, copy, fillvalue=ABSENT)):
        if before != after:
            return f"{noun} {index} is {quote(after)}, but {quote(before)} in the source"
    return None


def _score_difference(source: list[Any], copy: list[Any]) -> str | None:
    """SentencePiece's scores are float32, and the JSON text of one may end in other digits after a round trip."""

    def significant(scores: list[Any]) -> list[Any]:
        return [float(f"{score:.9g}") if isinstance(score, float) else score for score in scores]

    return sequence_difference("the score of token", significant(source), significant(copy))


def template_difference(name: str, source: str, copy: str | None) -> str | None:
    what = "the chat_template" if name == DEFAULT_TEMPLATE else f"the chat_template {quote(name)}"
    if copy is None:
        return f"{what} of the source is missing"
    if copy == source:
        return None
    start = next(index for index, (before, after) in enumerate(zip_longest(source, copy)) if before != after)
    excerpt = slice(start, start + _EXCERPT_CHARACTERS)
    return f"{what} has {quote(copy[excerpt])} at character {start:,}, where the source has {quote(source[excerpt])}"


def _pipeline_changes(source: Tokenizer, copy: Tokenizer) -> Iterator[Change]:
    before = pipeline.text_stages(source)
    after = pipeline.text_stages(copy)
    for name in before:
        yield from _stage_changes(name, before[name], after[name])
    if pipeline.framings(source).isdisjoint(pipeline.framings(copy)):
        expected, found = (" ".join(min(pipeline.framings(tokenizer))) for tokenizer in (source, copy))
        message = f"the post_processor frames a text as {quote(found)}, but as {quote(expected)} in the source"
        yield Change(rules.TOKENIZER_CHANGED, folder.TOKENIZER, message)
    for difference in differences(_other_settings(source), _other_settings(copy)):
        yield Change(rules.TOKENIZER_CHANGED, folder.TOKENIZER, str(difference))
    expected, found = (_types(pipeline.stages(tokenizer.pipeline.get("decoder"))) for tokenizer in (source, copy))
    if expected != found:  # it turns ids into text, so the model's input is the same
        message = f"the decoder is {found}, but {expected} in the source"
        yield Change(rules.TOKENIZER_CHANGED, folder.TOKENIZER, message, Severity.WARNING)


def _other_settings(tokenizer: Tokenizer) -> JsonObject:
    unknown = {key: value for key, value in tokenizer.pipeline.items() if key not in _PIPELINE_KEYS | _LENGTH_KEYS}
    model = dict(pipeline.explicit_options(as_object(tokenizer.pipeline.get("model"))))
    model.pop("type", None)  # early files leave it out, and the vocabulary shows it
    return {**unknown, "model": model}


def _types(stages: list[JsonObject]) -> str:
    return " + ".join(quote(stage.get("type")).strip('"') for stage in stages[:8]) or "absent"


def _stage_changes(name: str, source: list[JsonObject], copy: list[JsonObject]) -> Iterator[Change]:
    if _types(source) != _types(copy):
        message = f"the {name} is {_types(copy)}, but {_types(source)} in the source"
        yield Change(rules.TOKENIZER_CHANGED, folder.TOKENIZER, message)
        return
    for found in differences(source, copy, (name,)):
        # These two differ only in text that follows a special token, and transformers sets them by its `legacy` option.
        is_legacy_switch = (found.source, found.copy) in (("always", "first"), ("first", "always"))
        severity = Severity.WARNING if is_legacy_switch else Severity.ERROR
        yield Change(rules.TOKENIZER_CHANGED, folder.TOKENIZER, str(found), severity)


def _length_changes(source: JsonObject, copy: JsonObject) -> Iterator[Change]:
    """Calibration can leave its own length limit behind: https://github.com/vllm-project/llm-compressor/pull/2917."""
    before, after = (as_object(values.get("truncation")).get("max_length") for values in (source, copy))
    if type(after) is int and (type(before) is not int or after < before):
        was = f"after {before:,}" if type(before) is int else "not at all"
        message = f"truncation cuts every text after {after:,} tokens; the source's cuts {was}"
        yield Change(rules.TOKENIZER_CHANGED, folder.TOKENIZER, message)
    elif before != after:
        difference = Difference(("truncation", "max_length"), before, after)
        yield Change(rules.TOKENIZER_CHANGED, folder.TOKENIZER, str(difference), Severity.WARNING)
    before, after = (as_object(values.get("padding")).get("strategy") for values in (source, copy))
    if before != after:
        message = "padding is set otherwise than in the source"
        yield Change(rules.TOKENIZER_CHANGED, folder.TOKENIZER, message, Severity.WARNING)


def _special_token_changes(source: Mapping[str, str], copy: Mapping[str, str]) -> Iterator[Change]:
    for found in differences(source, copy):
        if found.is_added:  # a default of the tokenizer's class, or a pad token for batched calibration
            severity = Severity.NOTE
        elif found.path == ("pad_token",):  # padding is masked out
            severity = Severity.WARNING
        else:
            severity = Severity.ERROR
        rule = rules.STOP_TOKENS_CHANGED if found.path == ("eos_token",) else rules.TOKENIZER_CHANGED
        yield Change(rule, folder.TOKENIZER_CONFIG, str(found), severity)


def _option_changes(source: JsonObject, copy: JsonObject) -> Iterator[Change]:
    for found in setting_differences(source, copy):
        if found.path[0] in _BOOKKEEPING:
            continue
        if found.is_added or found.is_lost:  # each version of transformers writes out other defaults
            severity = Severity.NOTE
        elif found.path[0] in _ENCODING_OPTIONS:
            severity = Severity.ERROR
        else:
            severity = Severity.WARNING
        yield Change(rules.TOKENIZER_CHANGED, folder.TOKENIZER_CONFIG, str(found), severity)
