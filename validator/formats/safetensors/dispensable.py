"""The tensors of a checkpoint that loaders do without, so that a quantizer may leave them out."""

from __future__ import annotations

import re

from validator.architectures.config import ModelConfig, Setting
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.modules import is_tied_copy, is_token_embedding
from validator.tensors.tensor import Tensor

# Older versions of transformers saved these. Loaders compute them anew.
_BUFFER = re.compile(r"\.(?:inv_freq|position_ids|token_type_ids|masked_bias|num_batches_tracked|att\w*n\.bias)$")
_SPECULATIVE_HEAD = re.compile(r"(?:^|\.)mtp\.")
# BERT is published with the heads of its pretraining, of which a masked language model uses only one.
_NEXT_SENTENCE_HEAD = re.compile(r"(?:^|\.)(?:seq_relationship|pooler)\.")
_LAYER_NUMBER = re.compile(r"model\.layers\.([0-9]{1,6})\.")


class Dispensable:
    def __init__(self, source: Checkpoint) -> None:
        config = ModelConfig(dict(source.config))
        self._layer_count = config.count(Setting.LAYERS)
        self._is_masked_language_model = "MaskedLM" in str(config.values.get("architectures"))
        self._embedding = tied_embedding(source)

    def __contains__(self, tensor: Tensor) -> bool:
        name = tensor.name
        if _BUFFER.search(name) or _SPECULATIVE_HEAD.search(name):
            return True
        if _NEXT_SENTENCE_HEAD.search(name):
            return self._is_masked_language_model
        return self._is_past_the_last_layer(name) or self._is_copy_of_embedding(tensor)

    def _is_past_the_last_layer(self, name: str) -> bool:
        """DeepSeek and GLM keep their head for speculative decoding there."""
        number = _LAYER_NUMBER.match(name)
        if number is None or self._layer_count is None:
            return False
        return int(number[1]) >= self._layer_count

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
