"""The tensors of a checkpoint that loaders do without, so that a quantizer may leave them out."""

from __future__ import annotations

import re

from validator.architectures.config import ModelConfig
from validator.architectures.roles import is_buffer, is_tied_copy, is_token_embedding, predicts_further_tokens
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.tensors.tensor import Tensor

# BERT is published with the heads of its pretraining, of which a masked language model uses only one.
_NEXT_SENTENCE_HEAD = re.compile(r"(?:^|\.)(?:seq_relationship|pooler)\.")


class Dispensable:
    def __init__(self, source: Checkpoint) -> None:
        self._config = ModelConfig(source.config)
        self._is_masked_language_model = "MaskedLM" in str(self._config.values.get("architectures"))
        self._embedding = tied_embedding(source)

    def __contains__(self, tensor: Tensor) -> bool:
        name = tensor.name
        if is_buffer(name) or predicts_further_tokens(name, self._config):  # the integrity step reports lost MTP layers
            return True
        if _NEXT_SENTENCE_HEAD.search(name):
            return self._is_masked_language_model
        return self._is_copy_of_embedding(tensor)

    def _is_copy_of_embedding(self, tensor: Tensor) -> bool:
        embedding = self._embedding
        if embedding is None or embedding.name == tensor.name or not is_tied_copy(tensor.name):
            return False
        return all(each.readable for each in (tensor, embedding)) and embedding.same_bytes(tensor)


def ties_embeddings(checkpoint: Checkpoint) -> bool:
    """Tell whether the head may be the embedding. config.json leaves the key out where true is the default."""
    return ModelConfig(dict(checkpoint.config)).values.get("tie_word_embeddings") is not False


def tied_embedding(checkpoint: Checkpoint) -> Tensor | None:
    """Find the embedding that the head shares. An encoder-decoder's own is called `shared`."""
    if not ties_embeddings(checkpoint):
        return None
    embeddings = (tensor for name, tensor in checkpoint.tensors.items() if is_token_embedding(name))
    return min(embeddings, key=lambda tensor: len(tensor.name), default=None)
