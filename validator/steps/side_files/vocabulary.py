"""The tokens of a checkpoint, from tokenizer.json, the older text files or a SentencePiece model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from validator.steps.side_files import folder
from validator.steps.side_files.folder import JsonObject, SideFiles
from validator.steps.side_files.sentencepiece import Pieces
from validator.system import limits
from validator.system.documents import as_list, as_object
from validator.text.pipeline import stages
from validator.text.tokenizer import MAX_TOKENS, WORD_START, Algorithm, Storage, Tokenizer

_MODEL_TYPES = {"WordPiece": Algorithm.WORDPIECE, "Unigram": Algorithm.UNIGRAM}


def read_vocabulary(files: SideFiles, pipeline: JsonObject, options: JsonObject, pieces: Pieces | None) -> Tokenizer:
    """Give a tokenizer that has only its algorithm, tokens, scores and merges. Raises ReadError past a limit."""
    if "vocab" in as_object(pipeline.get("model")):
        found = _from_pipeline(pipeline)
        found = _with_pieces(found, pieces) if pieces and not found.scores else found
    else:
        found = _from_pieces(pieces) if pieces else _from_older_files(files)
    added = list(_added_tokens(files, options, pipeline))
    return replace(
        found,
        tokens={**found.tokens, **{index: text for index, text, _ in added}},
        added={**found.added, **{index: is_special for index, _, is_special in added}},
    )


def _stored_in(name: str, **places: str) -> Storage:
    return Storage(is_gguf=False, home=name, places=places)


def _from_pipeline(pipeline: JsonObject) -> Tokenizer:
    model = pipeline["model"]
    vocabulary = model["vocab"]
    merges = as_list(model.get("merges"))
    limits.enforce(f"the number of merges in {folder.TOKENIZER}", len(merges), MAX_TOKENS)
    limits.enforce(f"the number of tokens in {folder.TOKENIZER}", len(as_list(vocabulary)), MAX_TOKENS)
    scored: list[Any] = [each if type(each) is list and len(each) == 2 else ["", 0.0] for each in as_list(vocabulary)]
    return Tokenizer(
        _stored_in(folder.TOKENIZER),
        _algorithm(pipeline),
        tokens=_by_id(as_object(vocabulary), folder.TOKENIZER) or dict(enumerate(str(text) for text, _ in scored)),
        scores={
            index: score for index, (_, score) in enumerate(scored) if type(score) in (float, int) and abs(score) < 1e30
        },
        merges=_merge_texts(merges),
        ignores_merges=model.get("ignore_merges") is True,
    )


def _merge_texts(merges: list[Any]) -> list[str]:
    """tokenizers 0.20 went from "left right" to ["left", "right"]."""
    try:
        return list(map(" ".join if merges and isinstance(merges[0], list) else str, merges))
    except TypeError:
        return list(map(str, merges))


def _algorithm(pipeline: JsonObject) -> Algorithm | None:
    model = pipeline["model"]
    if "merges" not in model:  # early files have no type
        implied = "Unigram" if isinstance(model["vocab"], list) else "WordPiece"
        return _MODEL_TYPES.get(str(model.get("type", implied)))
    parts = [stage for key in ("normalizer", "pre_tokenizer") for stage in stages(pipeline.get(key))]
    if any(stage.get("type") == "ByteLevel" for stage in parts):
        return Algorithm.BYTE_BPE
    marks_spaces = any(WORD_START in (stage.get("content"), stage.get("replacement")) for stage in parts)
    return Algorithm.PIECE_BPE if marks_spaces else None


def _by_id(vocabulary: Mapping[str, Any], name: str) -> dict[int, str]:
    limits.enforce(f"the number of tokens in {name}", len(vocabulary), MAX_TOKENS)
    return {index: token for token, index in vocabulary.items() if type(index) is int}


def _with_pieces(found: Tokenizer, pieces: Pieces) -> Tokenizer:
    """Add what only the SentencePiece model has, unless tokenizer.json numbers the pieces otherwise."""
    texts = pieces.texts()
    respellings = {index: text for index, text in texts.items() if found.tokens.get(index) != text}
    if len(respellings) > len(texts) / 2:
        return found
    return replace(found, respellings=respellings, scores=pieces.scores())


def _from_pieces(pieces: Pieces) -> Tokenizer:
    return Tokenizer(
        _stored_in(pieces.file), pieces.algorithm, pieces.texts(), added=pieces.added(), scores=pieces.scores()
    )


def _from_older_files(files: SideFiles) -> Tokenizer:
    if vocabulary := files.json(folder.BPE_VOCABULARY):
        merges = [line for line in _lines(files, folder.BPE_MERGES) if line and not line.startswith("#version")]
        storage = _stored_in(folder.BPE_VOCABULARY, merges=folder.BPE_MERGES)
        algorithm = Algorithm.BYTE_BPE if merges else None
        return Tokenizer(storage, algorithm, _by_id(vocabulary, folder.BPE_VOCABULARY), merges=merges)
    if lines := _lines(files, folder.WORDPIECE_VOCABULARY):
        return Tokenizer(_stored_in(folder.WORDPIECE_VOCABULARY), Algorithm.WORDPIECE, dict(enumerate(lines)))
    return Tokenizer(_stored_in(folder.TOKENIZER))


def _lines(files: SideFiles, name: str) -> list[str]:
    text = files.text(name) or ""
    limits.enforce(f"the number of lines in {name}", text.count("\n"), MAX_TOKENS)
    return text.removesuffix("\n").split("\n") if text else []


def _added_tokens(files: SideFiles, options: JsonObject, pipeline: JsonObject) -> Iterator[tuple[int, str, bool]]:
    """Yield each id with its text and whether it is special, from the oldest place to the newest, which wins."""
    for text, index in files.json(folder.ADDED_TOKENS).items():
        if type(index) is int:
            yield index, text, False
    entries = [(as_object(entry).get("id"), as_object(entry)) for entry in as_list(pipeline.get("added_tokens"))]
    for key, entry in as_object(options.get("added_tokens_decoder")).items():
        if key.isdecimal() and len(key) < 20:
            entries.append((int(key), as_object(entry)))
    for index, entry in entries:
        if type(index) is int and isinstance(entry.get("content"), str):
            yield index, entry["content"], entry.get("special") is True
