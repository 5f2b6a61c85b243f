"""The pieces of a SentencePiece model, such as tokenizer.model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from validator.steps.side_files.folder import SideFiles


@dataclass(frozen=True)
class Pieces:
    """Both lists are in the order of the token ids."""

    texts: list[str]
    scores: list[float]


def read_pieces(files: SideFiles, name: str) -> Pieces | None:
    """Give None for a file that is absent or of another kind: Llama 3's tokenizer.model is tiktoken's text."""
    from google.protobuf.message import DecodeError

    data = files.data(name)
    if data is None:
        return None
    try:
        pieces = _model_proto().FromString(data).pieces
    except DecodeError:
        return None
    if not pieces:
        return None
    return Pieces([piece.text.decode(errors="replace") for piece in pieces], [piece.score for piece in pieces])


@cache
def _model_proto() -> Any:
    """Declare the three fields of sentencepiece_model.proto that are read. protobuf skips the others."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="sentencepiece_model.proto")
    piece = schema.message_type.add(name="Piece")
    piece.field.add(name="text", number=1, type=field.TYPE_BYTES, label=field.LABEL_OPTIONAL)
    piece.field.add(name="score", number=2, type=field.TYPE_FLOAT, label=field.LABEL_OPTIONAL)
    model = schema.message_type.add(name="Model")
    model.field.add(name="pieces", number=1, type=field.TYPE_MESSAGE, label=field.LABEL_REPEATED, type_name="Piece")
    return message_factory.GetMessages([schema], descriptor_pool.DescriptorPool())["Model"]
