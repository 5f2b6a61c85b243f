"""A SentencePiece model, such as tokenizer.model."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from validator.steps.side_files.folder import SENTENCEPIECE_MODELS, SideFiles
from validator.system import limits
from validator.text.tokenizer import MAX_TOKENS, Algorithm, Normalization

# The values of `SentencePiece.Type` whose pieces are matched whole, and whether each is hidden in output.
_MATCHED_WHOLE = {2: True, 3: True, 4: False}
_ALGORITHMS = {1: Algorithm.UNIGRAM, 2: Algorithm.PIECE_BPE}
# The largest published model has 5 MB. Parsed, a file of empty pieces takes twenty times its size.
MAX_MODEL_BYTES = 16 * 2**20
# XLM-RoBERTa puts these in the place of SentencePiece's first three.
_FAIRSEQ_START = [(b"<s>", 0.0, 3), (b"<pad>", 0.0, 3), (b"</s>", 0.0, 3), (b"<unk>", 0.0, 2)]


@dataclass(frozen=True)
class Pieces:
    """The pieces are listed only when asked for, as tokenizer.json often has them too."""

    file: str
    model: Any
    is_fairseq: bool

    @property
    def algorithm(self) -> Algorithm | None:
        return _ALGORITHMS.get(self.model.trainer.model_type)

    @property
    def normalization(self) -> Normalization:
        spec = self.model.normalizer
        return Normalization(spec.add_dummy_prefix, spec.remove_extra_whitespaces, character_map=spec.charsmap)

    @cached_property
    def _entries(self) -> list[tuple[bytes, float, int]]:
        entries = [(piece.text, piece.score, piece.type) for piece in self.model.pieces]
        return _FAIRSEQ_START + entries[3:] if self.is_fairseq else entries

    def texts(self) -> dict[int, str]:
        return {index: text.decode(errors="replace") for index, (text, _, _) in enumerate(self._entries)}

    def scores(self) -> dict[int, float]:
        return {index: score for index, (_, score, _) in enumerate(self._entries)}

    def added(self) -> dict[int, bool]:
        return {
            index: _MATCHED_WHOLE[kind] for index, (_, _, kind) in enumerate(self._entries) if kind in _MATCHED_WHOLE
        }


def read_pieces(files: SideFiles, *, is_fairseq: bool) -> Pieces | None:
    """Give None if there is no such model: Llama 3's tokenizer.model is tiktoken's text. Raises ReadError."""
    for name in filter(files.has, SENTENCEPIECE_MODELS):
        from google.protobuf.message import DecodeError

        data = files.data(name) or b""
        limits.enforce(f"the size of {name}", len(data), MAX_MODEL_BYTES)
        with suppress(DecodeError):
            model = _model_proto().FromString(data)
            limits.enforce(f"the number of pieces in {name}", len(model.pieces), MAX_TOKENS)
            if model.pieces:
                return Pieces(name, model, is_fairseq)
    return None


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
