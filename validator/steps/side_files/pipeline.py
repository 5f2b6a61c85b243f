"""The stages of tokenizer.json in one spelling, so that only a change in behaviour shows as a difference."""

from __future__ import annotations

from typing import Any

from validator.steps.side_files.folder import JsonObject, as_list, as_object
from validator.steps.side_files.tokenizer import Tokenizer

TEXT = "$A"
"""Stands for the user's text among the special tokens that frame it."""

_SEQUENCE_KEYS = ("normalizers", "pretokenizers", "processors", "decoders")
_METASPACE = "\u2581"
# Options that later versions of tokenizers write out, with the value that their absence means.
_DEFAULTS = {"use_regex": True, "split": True, "max_input_chars_per_word": 100}
# These move only the character offsets of tokens, or repeat another option.
_WITHOUT_EFFECT = ("trim_offsets", "str_rep")
# How Llama's tokenizer marked spaces before the Metaspace pre-tokenizer could.
_PREPEND_SPACE = {"type": "Prepend", "prepend": _METASPACE}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _METASPACE}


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


def text_stages(tokenizer: Tokenizer) -> dict[str, list[JsonObject]]:
    """Give the normalizer and the pre-tokenizer, which together decide what the model splits into tokens."""
    normalizer = stages(tokenizer.pipeline.get("normalizer"))
    pre_tokenizer = stages(tokenizer.pipeline.get("pre_tokenizer"))
    if normalizer == [_PREPEND_SPACE, _REPLACE_SPACES] and not pre_tokenizer:
        normalizer = []
        pre_tokenizer = [{"type": "Metaspace", "replacement": _METASPACE, "split": False, "prepend_scheme": "always"}]
    return {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}


def framings(tokenizer: Tokenizer) -> set[tuple[str, ...]]:
    """List the ways in which one text may be framed by special tokens, such as ("<s>", TEXT).

    transformers 4 rebuilds the post-processor of some classes from `add_bos_token` and `add_eos_token`. Version 5
    saves the result and drops those options. So either may be the one that counts.
    """
    found = {_post_processor_framing(tokenizer)}
    if "add_bos_token" in tokenizer.options or "add_eos_token" in tokenizer.options:
        found.add((*_if_added(tokenizer, "bos_token"), TEXT, *_if_added(tokenizer, "eos_token")))
    return found


def _if_added(tokenizer: Tokenizer, role: str) -> list[str]:
    if tokenizer.options.get(f"add_{role}") and role in tokenizer.special:
        return [tokenizer.special[role]]
    return []


def _post_processor_framing(tokenizer: Tokenizer) -> tuple[str, ...]:
    for stage in stages(tokenizer.pipeline.get("post_processor")):
        if stage.get("type") == "TemplateProcessing":
            pieces = (as_object(as_object(piece).get("SpecialToken")) for piece in as_list(stage.get("single")))
            return tuple(str(piece.get("id", TEXT)) for piece in pieces)
        if stage.get("type") in ("BertProcessing", "RobertaProcessing"):  # each gives [token, id]
            return (*map(str, as_list(stage.get("cls"))[:1]), TEXT, *map(str, as_list(stage.get("sep"))[:1]))
    return (TEXT,)
