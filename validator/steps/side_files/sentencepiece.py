"""A SentencePiece model, such as tokenizer.model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from validator.steps.side_files.folder import SENTENCEPIECE_MODELS, SideFiles
from validator.system import limits
from validator.text.tokenizer import MAX_TOKENS, Algorithm, Normalization

# The values of `SentencePiece.Type` whose pieces are matched whole, and whether each is hidden in output.
_MATCHED_WHOLE = {2: True, 3: True, 4: False}
_ALGORITHMS = {1: Algorithm.UNIGRAM, 2: Algorithm.PIECE_BPE}
# The largest published model has 5 MB. Parsed, a file of empty pieces takes twenty times its size.
MAX_MODEL_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Pieces:
    file: str
    algorithm: Algorithm | None
    texts: list[str]
    """By id, as are the scores."""
    scores: list[float]
    added: dict[int, bool]
    normalization: Normalization


def read_pieces(files: SideFiles) -> Pieces | None:
    """Give None if there is no such model: Llama 3's tokenizer.model is tiktoken's text. Raises ReadError."""
    return next(filter(None, (_read(files, name) for name in SENTENCEPIECE_MODELS if files.has(name))), None)


def as_fairseq_numbers(pieces: Pieces) -> Pieces:
    """XLM-RoBERTa puts four special tokens in the place of SentencePiece's three."""
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    added = dict.fromkeys(range(len(special)), True) | {index + 1: kind for index, kind in pieces.added.items()}
    scores = [0.0] * len(special) + pieces.scores[3:]
    return replace(pieces, texts=special + pieces.texts[3:], scores=scores, added=added)


def _read(files: SideFiles, name: str) -> Pieces | None:
    from google.protobuf.message import DecodeError

    data = files.data(name) or b""
    limits.enforce(f"the size of {name}", len(data), MAX_MODEL_BYTES)
    try:
        model = _model_proto().FromString(data)
    except DecodeError:
        return None
    if not model.pieces:
        return None
    limits.enforce(f"the number of pieces in {name}", len(model.pieces), MAX_TOKENS)
    texts, scores, types = zip(*((piece.text, piece.score, piece.type) for piece in model.pieces), strict=True)
    spec = model.normalizer
    return Pieces(
        file=name,
        algorithm=_ALGORITHMS.get(model.trainer.model_type),
        texts=[text.decode(errors="replace") for text in texts],
        scores=list(scores),
        added={index: _MATCHED_WHOLE[kind] for index, kind in enumerate(types) if kind in _MATCHED_WHOLE},
        normalization=Normalization(spec.add_dummy_prefix, spec.remove_extra_whitespaces, character_map=spec.charsmap),
    )


@cache
def _model_proto() -> Any:
    """Declare the fields of sentencepiece_model.proto that are read. protobuf skips the others."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="sentencepiece_model.proto")
    piece = schema.message_type.add(name="Piece").field
    piece.add(name="text", number=1, type=field.TYPE_BYTES)
    piece.add(name="score", number=2, type=field.TYPE_FLOAT)
    piece.add(name="type", number=3, type=field.TYPE_INT32, default_value="1")
    trainer = schema.message_type.add(name="Trainer").field
    trainer.add(name="model_type", number=3, type=field.TYPE_INT32, default_value="1")
    normalizer = schema.message_type.add(name="Normalizer").field
    normalizer.add(name="charsmap", number=2, type=field.TYPE_BYTES)
    normalizer.add(name="add_dummy_prefix", number=3, type=field.TYPE_BOOL, default_value="true")
    normalizer.add(name="remove_extra_whitespaces", number=4, type=field.TYPE_BOOL, default_value="true")
    model = schema.message_type.add(name="Model").field
    model.add(name="pieces", number=1, type=field.TYPE_MESSAGE, label=field.LABEL_REPEATED, type_name="Piece")
    model.add(name="trainer", number=2, type=field.TYPE_MESSAGE, type_name="Trainer")
    model.add(name="normalizer", number=3, type=field.TYPE_MESSAGE, type_name="Normalizer")
    return message_factory.GetMessages([schema], descriptor_pool.DescriptorPool())["Model"]
