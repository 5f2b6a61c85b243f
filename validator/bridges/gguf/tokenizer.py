"""The tokenizer inside a GGUF model against the checkpoint's tokenizer files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from validator.architectures.config import ModelConfig, Setting, token_ids
from validator.bridges.gguf.architectures import Architecture
from validator.bridges.gguf.vocabulary import MODEL, TOKENS, Vocabulary, compare_merges, compare_scores, compare_tokens
from validator.formats.gguf.file.metadata import Metadata
from validator.report import Finding, Rule, Severity
from validator.rules.auxiliary import CHAT_TEMPLATE_CHANGED, STOP_TOKENS_CHANGED, TOKENIZER_CHANGED
from validator.steps.side_files import folder, pipeline
from validator.steps.side_files.differences import quote
from validator.steps.side_files.folder import SideFiles
from validator.steps.side_files.sentencepiece import read_pieces
from validator.steps.side_files.tokenizer import DEFAULT_TEMPLATE, Tokenizer, as_rendered, read_tokenizer
from validator.steps.side_files.tokenizer_changes import template_difference

ADD_BOS = "tokenizer.ggml.add_bos_token"
PRE_TOKENIZER = "tokenizer.ggml.pre"
CHAT_TEMPLATE = "tokenizer.chat_template"


@dataclass(frozen=True)
class _SpecialId:
    key: str
    roles: tuple[str, ...]
    """The tokenizer's roles that the converter takes it from, in that order."""
    rule: Rule
    severity: Severity
    defaults: tuple[tuple[str, int], ...] = ()
    """The id that llama.cpp takes if the key is absent, by tokenizer model."""


_SPECIAL_IDS = (
    _SpecialId(
        "tokenizer.ggml.eos_token_id",
        ("eos_token", "sep_token"),
        STOP_TOKENS_CHANGED,
        Severity.ERROR,
        (("llama", 2), ("gpt2", 11)),
    ),
    _SpecialId("tokenizer.ggml.bos_token_id", ("bos_token", "cls_token"), TOKENIZER_CHANGED, Severity.ERROR),
    _SpecialId(
        "tokenizer.ggml.seperator_token_id", ("sep_token",), TOKENIZER_CHANGED, Severity.ERROR
    ),  # GGUF's spelling
    _SpecialId("tokenizer.ggml.unknown_token_id", ("unk_token",), TOKENIZER_CHANGED, Severity.WARNING),
    _SpecialId("tokenizer.ggml.padding_token_id", ("pad_token",), TOKENIZER_CHANGED, Severity.WARNING),
)


def compare_tokenizer(
    metadata: Metadata, files: SideFiles, config: ModelConfig, architecture: Architecture | None
) -> tuple[list[Finding], str | None]:
    """Give the findings, and the reason if the tokenizers could not be compared."""
    tokenizer = read_tokenizer(files)
    pieces = next(filter(None, (read_pieces(files, name) for name in folder.SENTENCEPIECE_MODELS)), None)
    tokens = metadata.texts(TOKENS)
    if files.problems:
        name, problem = next(iter(files.problems.items()))
        return [], f"the tokenizers were not compared, as the checkpoint's {name} cannot be read: {problem.message}"
    source = Vocabulary(tokenizer, pieces, config.count(Setting.VOCABULARY_SIZE))
    if tokens is None:
        return list(_lost_tokenizer(metadata, source, architecture)), None
    if obstacle := _why_incomparable(metadata, source):
        return [], obstacle

    known = architecture or Architecture((), keeps_added_tokens=False)
    findings = [
        *compare_tokens(metadata, tokens, source, keeps_added_tokens=known.keeps_added_tokens),
        *compare_scores(metadata, tokens, source),
        *compare_merges(metadata, source),
        *_special_ids(metadata, tokens, source, config, files),
        *(() if ADD_BOS in known.fixed_keys else _leading_token(metadata, tokenizer)),
        *_pre_tokenizer(metadata),
    ]
    if architecture is None:  # many converters respell tokens and pick special ids in ways of their own
        findings = [replace(finding, severity=Severity.WARNING) for finding in findings]
    return [*findings, *_chat_templates(metadata, tokenizer)], None


def _lost_tokenizer(metadata: Metadata, source: Vocabulary, architecture: Architecture | None) -> Iterator[Finding]:
    """A file may declare that it has no vocabulary, and a vision tower's file has none."""
    if source.ids():
        may_be_meant = MODEL in metadata or architecture is None
        severity = Severity.WARNING if may_be_meant else Severity.ERROR
        yield TOKENIZER_CHANGED.at(TOKENS, "the checkpoint has a tokenizer, but the model has none", severity=severity)


def _why_incomparable(metadata: Metadata, source: Vocabulary) -> str | None:
    if source.tokenizer.base:
        return None
    if source.pieces is None:
        return "the checkpoint has no tokenizer to compare the model's with"
    if metadata.architecture == "bert":  # XLM-RoBERTa renumbers the pieces
        return "the tokenizers were not compared: without tokenizer.json, the ids of the pieces are not known"
    return None


def _special_ids(
    metadata: Metadata, tokens: list[str], source: Vocabulary, config: ModelConfig, files: SideFiles
) -> Iterator[Finding]:
    generation = files.json(folder.GENERATION_CONFIG)
    for special in _SPECIAL_IDS:
        role = special.roles[0]
        configured = token_ids(config.values.get(f"{role}_id"))
        expected = _ids_of_roles(special.roles, source) or configured
        found = _id_in_effect(special, metadata)
        if not expected or found is None or found in expected:
            continue
        # A checkpoint's files can disagree among themselves, and converters differ in which they believe.
        is_declared = found in (*configured, *token_ids(generation.get(f"{role}_id")))
        state = "it is" if special.key in metadata else "the key is missing, so llama.cpp takes"
        message = f"{state} {_token(found, tokens)}, but the checkpoint's {role} is {_token(expected[0], tokens)}"
        yield special.rule.at(special.key, message, severity=Severity.WARNING if is_declared else special.severity)


def _ids_of_roles(roles: tuple[str, ...], source: Vocabulary) -> list[int]:
    special = source.tokenizer.special
    ids = (source.id_of(special[role]) for role in roles if role in special)
    return [index for index in ids if index is not None]


def _id_in_effect(special: _SpecialId, metadata: Metadata) -> int | None:
    if special.key in metadata:
        return metadata.integer(special.key)
    return dict(special.defaults).get(metadata.text(MODEL) or "")


def _token(index: int, tokens: list[str]) -> str:
    return f"{index} ({quote(tokens[index])})" if 0 <= index < len(tokens) else str(index)


def _leading_token(metadata: Metadata, tokenizer: Tokenizer) -> Iterator[Finding]:
    adds_one = metadata.boolean(ADD_BOS)
    if adds_one is None or not tokenizer.has_pipeline:
        return
    possible = {framing[:1] != (pipeline.TEXT,) for framing in pipeline.framings(tokenizer)}
    if adds_one not in possible:
        does = "puts no token" if adds_one else "puts a special token"
        yield TOKENIZER_CHANGED.at(ADD_BOS, f"it is {quote(adds_one)}, but the checkpoint's tokenizer {does} first")


def _pre_tokenizer(metadata: Metadata) -> Iterator[Finding]:
    """The key is a name for a pattern inside llama.cpp, so only its absence can be judged."""
    if metadata.text(MODEL) == "gpt2" and PRE_TOKENIZER not in metadata:
        message = "the key is missing, so llama.cpp splits text by a default pattern and not by the checkpoint's"
        yield TOKENIZER_CHANGED.at(PRE_TOKENIZER, message, severity=Severity.WARNING)


def _chat_templates(metadata: Metadata, tokenizer: Tokenizer) -> Iterator[Finding]:
    for name, expected in tokenizer.chat_templates.items():
        key = CHAT_TEMPLATE
        if name != DEFAULT_TEMPLATE:
            key += "." + re.sub(r"[^A-Za-z0-9]", "_", name)
        found = metadata.text(key)
        if difference := template_difference(name, expected, found and as_rendered(found)):
            yield CHAT_TEMPLATE_CHANGED.at(key, difference)
