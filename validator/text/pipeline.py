"""The stages of tokenizer.json in one spelling, so that only a change in behaviour shows as a difference."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from validator.system.documents import as_list, as_object
from validator.text.tokenizer import WORD_START

JsonObject = Mapping[str, Any]

_SEQUENCE_KEYS = ("normalizers", "pretokenizers", "processors", "decoders")
# Options that later versions of tokenizers write out, with the value that their absence means.
_DEFAULTS = {"use_regex": True, "split": True, "max_input_chars_per_word": 100}
# These move only the character offsets of tokens, or repeat another option.
_WITHOUT_EFFECT = ("trim_offsets", "str_rep")
# How Llama's tokenizer marked spaces before the Metaspace pre-tokenizer could.
_PREPEND_SPACE = {"type": "Prepend", "prepend": WORD_START}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": WORD_START}
# Gemma's pre-tokenizer, which finds no space once the normalizer has replaced them all.
_SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}


def stages(value: Any) -> list[JsonObject]:
    """List the parts of a normalizer, pre-tokenizer, post-processor or decoder, with sequences unpacked."""
    found: list[JsonObject] = []
    pending = [value]
    while pending:
        stage = as_object(pending.pop())
        if stage.get("type") == "Sequence":
            pending += reversed([part for key in _SEQUENCE_KEYS for part in as_list(stage.get(key))])
        elif stage:
            found.append(explicit_options(stage))
    return found


def explicit_options(stage: JsonObject) -> JsonObject:
    """Drop the options that have their default value. For most, that is null, false or empty."""
    options = {key: value for key, value in stage.items() if key not in _WITHOUT_EFFECT}
    if options.get("type") == "Metaspace":
        prepends = options.pop("add_prefix_space", True)
        options.setdefault("prepend_scheme", "always" if prepends else "never")
    return {key: value for key, value in options.items() if not _is_default(key, value)}


def _is_default(key: str, value: Any) -> bool:
    if key in _DEFAULTS:
        return bool(value == _DEFAULTS[key])
    return value is None or value is False or value == ""


def text_stages(pipeline: JsonObject) -> dict[str, list[JsonObject]]:
    """Give the normalizer and the pre-tokenizer, which together decide what the model splits into tokens."""
    normalizer = stages(pipeline.get("normalizer"))
    pre_tokenizer = stages(pipeline.get("pre_tokenizer"))
    only_marks_spaces = normalizer in ([_PREPEND_SPACE, _REPLACE_SPACES], [_REPLACE_SPACES])
    if only_marks_spaces and pre_tokenizer in ([], [_SPLIT_AT_SPACES]):
        scheme = "always" if _PREPEND_SPACE in normalizer else "never"
        normalizer = []
        pre_tokenizer = [{"type": "Metaspace", "replacement": WORD_START, "split": False, "prepend_scheme": scheme}]
    return {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}


def model_options(pipeline: JsonObject) -> JsonObject:
    """Give the settings of the model. Early files leave its type out, and the vocabulary shows it."""
    options = explicit_options(as_object(pipeline.get("model")))
    return {key: value for key, value in options.items() if key not in ("type", "vocab", "merges")}


def stage_types(found: list[JsonObject]) -> str:
    """`Digits + ByteLevel`."""
    return " + ".join(str(stage.get("type"))[:30] for stage in found[:8]) or "absent"


def post_processor_pieces(pipeline: JsonObject, form: str) -> list[str | None]:
    """List the special tokens of the form `single` or `pair`, with None in the place of each text."""
    for stage in stages(pipeline.get("post_processor")):
        if stage.get("type") == "TemplateProcessing":
            special = (as_object(as_object(piece).get("SpecialToken")) for piece in as_list(stage.get(form)))
            return [str(piece["id"]) if "id" in piece else None for piece in special]
        if stage.get("type") in ("BertProcessing", "RobertaProcessing"):  # each gives [token, id]
            first, last = ([str(text) for text in as_list(stage.get(key))[:1]] for key in ("cls", "sep"))
            between = last if stage["type"] == "RobertaProcessing" else []
            second = [*between, None, *last] if form == "pair" else []
            return [*first, None, *last, *second]
    return [None, None] if form == "pair" else [None]


def added_token_options(pipeline: JsonObject) -> list[JsonObject]:
    """List the added tokens that swallow the spaces beside them, or match only as a word."""
    entries = map(as_object, as_list(pipeline.get("added_tokens")))
    options = ((entry, [key for key in ("lstrip", "rstrip", "single_word") if entry.get(key)]) for entry in entries)
    return [{"content": entry.get("content"), "options": keys} for entry, keys in options if keys]
