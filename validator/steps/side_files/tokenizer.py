"""A tokenizer as one value, gathered from whichever files transformers spread it over."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from validator.steps.side_files import folder
from validator.steps.side_files.folder import JsonObject, SideFiles, as_list, as_object

DEFAULT_TEMPLATE = "default"
SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class AddedToken:
    text: str
    special: bool


@dataclass(frozen=True)
class Tokenizer:
    vocabulary_file: str | None
    """The file that `base` came from; None if there is none that lists the tokens by id."""
    base: Mapping[int, str]
    scores: list[Any]
    """Of a Unigram model, by id."""
    merges: list[str]
    """Of a BPE model, by rank, each as "left right"."""
    added: Mapping[int, AddedToken]
    special: Mapping[str, str]
    """The token that plays each role, such as `eos_token`."""
    chat_templates: Mapping[str, str]
    has_pipeline: bool
    pipeline: JsonObject
    """tokenizer.json, less its vocabulary, merges and added tokens."""
    options: JsonObject
    """tokenizer_config.json."""

    @property
    def model_type(self) -> str:
        """`BPE`, `WordPiece`, `Unigram` or `WordLevel`; empty if the files do not say."""
        implied = {folder.BPE_VOCABULARY: "BPE", folder.WORDPIECE_VOCABULARY: "WordPiece"}
        declared = as_object(self.pipeline.get("model")).get("type")
        return str(declared or implied.get(self.vocabulary_file or "", ""))

    def tokens(self) -> dict[int, str]:
        return {**self.base, **{index: token.text for index, token in self.added.items()}}


def read_tokenizer(files: SideFiles) -> Tokenizer:
    options = files.json(folder.TOKENIZER_CONFIG)
    pipeline = dict(files.json(folder.TOKENIZER))
    added = dict(_added_tokens(files, options, as_list(pipeline.pop("added_tokens", None))))
    model = dict(as_object(pipeline.get("model")))
    vocabulary = model.pop("vocab", None)
    merges = as_list(model.pop("merges", None))
    vocabulary_file: str | None = folder.TOKENIZER
    if model:
        pipeline["model"] = model
    if vocabulary is None:
        vocabulary_file, vocabulary = _older_vocabulary(files)
        merges = _older_merges(files)
    return Tokenizer(
        vocabulary_file=vocabulary_file,
        base=_by_id(vocabulary),
        scores=[entry[1] for entry in as_list(vocabulary) if len(as_list(entry)) == 2],
        merges=[_merge_text(merge) for merge in merges],
        added=added,
        special=_special_tokens(files.json(folder.SPECIAL_TOKENS), options),
        chat_templates=_chat_templates(files, options),
        has_pipeline=files.has(folder.TOKENIZER),
        pipeline=pipeline,
        options=options,
    )


def _older_vocabulary(files: SideFiles) -> tuple[str | None, Any]:
    if vocabulary := files.json(folder.BPE_VOCABULARY):
        return folder.BPE_VOCABULARY, vocabulary
    if text := files.text(folder.WORDPIECE_VOCABULARY):
        return folder.WORDPIECE_VOCABULARY, [[line] for line in text.removesuffix("\n").split("\n")]
    return None, None


def _older_merges(files: SideFiles) -> list[str]:
    lines = (files.text(folder.BPE_MERGES) or "").split("\n")
    return [line for line in lines if line and not line.startswith("#version")]


def _by_id(vocabulary: Any) -> dict[int, str]:
    """A vocabulary maps each token to its id, or lists [token, score] in the order of the ids."""
    if isinstance(vocabulary, Mapping):
        return {index: token for token, index in vocabulary.items() if type(index) is int}
    return {index: str(entry[0]) for index, entry in enumerate(as_list(vocabulary)) if as_list(entry)}


def _merge_text(merge: Any) -> str:
    """tokenizers 0.20 went from "left right" to ["left", "right"]."""
    return " ".join(map(str, merge)) if isinstance(merge, list) else str(merge)


def _added_tokens(files: SideFiles, options: JsonObject, listed: list[Any]) -> Iterator[tuple[int, AddedToken]]:
    """Yield from the oldest place to the newest, which overrides it."""
    for text, index in files.json(folder.ADDED_TOKENS).items():
        if type(index) is int:
            yield index, AddedToken(text, special=False)
    entries = [(as_object(entry).get("id"), as_object(entry)) for entry in listed]
    for key, entry in as_object(options.get("added_tokens_decoder")).items():
        if key.isdecimal() and len(key) < 20:
            entries.append((int(key), as_object(entry)))
    for index, entry in entries:
        if type(index) is int and isinstance(entry.get("content"), str):
            yield index, AddedToken(entry["content"], special=entry.get("special") is True)


def _special_tokens(older: JsonObject, options: JsonObject) -> dict[str, str]:
    """transformers reads special_tokens_map.json last, and only where tokenizer_config.json lists no added tokens."""
    layers = (older, options) if "added_tokens_decoder" in options else (options, older)
    found: dict[str, str] = {}
    for layer in layers:
        for role in SPECIAL_ROLES:
            token = layer.get(role)
            text = token.get("content") if isinstance(token, Mapping) else token
            if isinstance(text, str):
                found[role] = text
    return found


def _chat_templates(files: SideFiles, options: JsonObject) -> dict[str, str]:
    """A template in a file of its own overrides one inside a config."""
    inside = options.get("chat_template") or files.json(folder.PROCESSOR_CHAT_TEMPLATE).get("chat_template")
    templates = {str(as_object(entry).get("name")): as_object(entry).get("template") for entry in as_list(inside)}
    if isinstance(inside, str):
        templates[DEFAULT_TEMPLATE] = inside
    if (own_file := files.text(folder.CHAT_TEMPLATE)) is not None:
        templates[DEFAULT_TEMPLATE] = own_file
    for name in files.names_in(folder.NAMED_CHAT_TEMPLATES):
        if name.endswith(".jinja"):
            templates[name.removesuffix(".jinja")] = files.text(f"{folder.NAMED_CHAT_TEMPLATES}/{name}")
    return {name: as_rendered(text) for name, text in templates.items() if isinstance(text, str) and text}


def as_rendered(template: str) -> str:
    """Jinja reads any line end as a newline, and drops one at the very end."""
    return template.replace("\r\n", "\n").removesuffix("\n")
