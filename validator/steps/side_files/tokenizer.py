"""The tokenizer that transformers makes of a folder, gathered from whichever files it is spread over."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from validator.architectures.config import ModelConfig, token_ids
from validator.steps.side_files import folder
from validator.steps.side_files.folder import JsonObject, SideFiles
from validator.steps.side_files.generation import stop_tokens
from validator.steps.side_files.sentencepiece import Pieces, read_pieces
from validator.steps.side_files.templates import read_templates
from validator.steps.side_files.vocabulary import read_vocabulary
from validator.system.documents import as_object
from validator.system.errors import ReadError
from validator.text.pipeline import post_processor_pieces, text_stages
from validator.text.tokenizer import Algorithm, Framing, Normalization, Storage, Token, Tokenizer

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# Without tokenizer.json, the pattern is in the class. These have the one that llama.cpp knows by this name.
_PRE_TOKENIZERS = {
    **dict.fromkeys(("", "GPT2", "GPTNeoX", "Roberta", "Bart", "CodeGen", "Whisper"), "gpt-2"),
    "Qwen2": "qwen2",
}
_BERT_ROLES = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}


def read_tokenizer(files: SideFiles, *, with_pieces: bool = True) -> Tokenizer:
    """Read what can be read; `files.problems` says what could not. `with_pieces` includes a SentencePiece model."""
    options = files.json(folder.TOKENIZER_CONFIG)
    pipeline = files.json(folder.TOKENIZER)
    config = ModelConfig(files.json(folder.CONFIG)).values
    family = str(options.get("tokenizer_class", "")).partition("Tokenizer")[0]
    try:
        is_fairseq = family == "XLMRoberta" or config.get("model_type") == "xlm-roberta"
        pieces = read_pieces(files, is_fairseq=is_fairseq) if with_pieces else None
        found = read_vocabulary(files, pipeline, options, pieces)
    except ReadError as error:
        name = next(name for name in (*folder.VOCABULARY_FILES, folder.BPE_MERGES) if name in error.message)
        files.problems[name] = error.with_traceback(None)
        return Tokenizer(Storage(is_gguf=False, home=name))

    added_ids = {found.tokens[index]: index for index in found.added}

    def token(text: str) -> Token:
        return added_ids[text] if text in added_ids else found.ids.get(text, text)

    texts = _role_texts(files.json(folder.SPECIAL_TOKENS), options)
    if found.algorithm is Algorithm.WORDPIECE and not pipeline:
        texts = {**_BERT_ROLES, **texts}
    roles = {role: token(text) for role, text in texts.items()}
    templates, template_files = read_templates(files)
    places = {**found.storage.places, **dict.fromkeys((*ROLES, *Normalization._fields), folder.TOKENIZER_CONFIG)}
    if not pipeline:
        places |= dict.fromkeys(Framing._fields, folder.TOKENIZER_CONFIG)
    generation = files.json(folder.GENERATION_CONFIG)
    configured = {
        role: [*token_ids(config.get(f"{role}_id")), *token_ids(generation.get(f"{role}_id"))] for role in ROLES
    }
    configured["eos_token"] += token_ids(config.get("eod_token_id"))  # Hunyuan's name for it
    stops = stop_tokens(files)
    return replace(
        found,
        storage=replace(found.storage, places=places, templates=template_files),
        normalization=_normalization(found.algorithm, pipeline, options, pieces),
        pre_tokenizer=_PRE_TOKENIZERS.get(family) if found.algorithm is Algorithm.BYTE_BPE and not pipeline else None,
        pipeline=pipeline,
        roles=roles,
        configured=configured,
        framings=_framings(found.algorithm, pipeline, options, roles, token),
        pair=[piece and token(piece) for piece in post_processor_pieces(pipeline, "pair")] if pipeline else (),
        stops=frozenset(
            each for each in (*(stops.ids if stops else ()), roles.get("eos_token")) if isinstance(each, int)
        ),
        suppressed=frozenset(token_ids(generation.get("suppress_tokens"))),
        templates=templates,
    )


def _role_texts(older: JsonObject, options: JsonObject) -> dict[str, str]:
    """transformers reads special_tokens_map.json last, and only where tokenizer_config.json lists no added tokens."""
    layers = (older, options) if "added_tokens_decoder" in options else (options, older)
    found: dict[str, str] = {}
    for layer in layers:
        for role in ROLES:
            token = layer.get(role)
            text = token.get("content") if isinstance(token, Mapping) else token
            if isinstance(text, str):
                found[role] = text
    return found


def _first_flag(*values: Any) -> bool | None:
    return next((value for value in values if isinstance(value, bool)), None)


def _normalization(
    algorithm: Algorithm | None, pipeline: JsonObject, options: JsonObject, pieces: Pieces | None
) -> Normalization:
    """The options come first: transformers applies them to whatever it has loaded."""
    parts = {str(stage.get("type")): stage for stages in text_stages(pipeline).values() for stage in stages}
    if algorithm is Algorithm.WORDPIECE:
        bert = parts.get("BertNormalizer", {})
        lowers = not pipeline or "Lowercase" in parts or bert.get("lowercase") is True
        lowercase = _first_flag(options.get("do_lower_case"), lowers)
        stated = as_object(pipeline.get("normalizer")).get("strip_accents")
        usual = "StripAccents" in parts or (lowercase and (bool(bert) or not pipeline))
        return Normalization(
            lowercase=lowercase, strips_accents=_first_flag(options.get("strip_accents"), stated, usual)
        )
    if algorithm is Algorithm.BYTE_BPE:
        prepends = parts.get("ByteLevel", {}).get("add_prefix_space", False)
        return Normalization(_first_flag(options.get("add_prefix_space"), prepends))
    if algorithm is None:
        return Normalization()
    stored = pieces.normalization if pieces else _pipeline_normalization(parts)
    # For Llama's class, transformers 4 obeys a tokenizer.json that puts no space first, and version 5 puts one anyway.
    is_disputed = not (pieces or stored.leading_space) and str(options.get("tokenizer_class")).startswith("Llama")
    leading_space = _first_flag(options.get("add_prefix_space"), None if is_disputed else stored.leading_space)
    return (
        stored._replace(leading_space=leading_space) if algorithm is Algorithm.UNIGRAM else Normalization(leading_space)
    )


def _pipeline_normalization(parts: Mapping[str, JsonObject]) -> Normalization:
    prepends = "Prepend" in parts or parts.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
    table = None
    with suppress(KeyError, ValueError, TypeError):
        table = base64.b64decode(parts["Precompiled"]["precompiled_charsmap"])
    return Normalization(prepends, character_map=table)


def _framings(
    algorithm: Algorithm | None,
    pipeline: JsonObject,
    options: JsonObject,
    roles: Mapping[str, Token],
    token: Callable[[str], Token],
) -> list[Framing]:
    """transformers 4 rebuilds the post-processor of some classes from `add_bos_token` and `add_eos_token`. Version 5
    saves the result and drops those options. So either may be the one that counts.
    """
    found = []
    if pipeline:
        pieces = post_processor_pieces(pipeline, "single")
        place = pieces.index(None) if None in pieces else 0
        found.append(Framing(*(tuple(map(token, filter(None, side))) for side in (pieces[:place], pieces[place:]))))
    elif algorithm is Algorithm.WORDPIECE:
        found.append(Framing((roles["cls_token"],), (roles["sep_token"],)))
    if "add_bos_token" in options or "add_eos_token" in options:
        sides = ((roles[role],) if options.get(f"add_{role}") and role in roles else () for role in ROLES[:2])
        found.append(Framing(*sides))
    return found
