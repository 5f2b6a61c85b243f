"""One GGUF model as llama.cpp's programs see it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property

from validator.formats.gguf.file.metadata import Metadata
from validator.formats.gguf.file.reader import EMBEDDING, GgufModel
from validator.formats.gguf.file.types import PACKAGE_MISSING, block_types
from validator.formats.gguf.tokenizer import TOKENS
from validator.runners.failures import Blocked, blaming
from validator.runners.logits import Logits, Tokens
from validator.steps.outputs.passages import Passages, Prose, cut
from validator.steps.outputs.text import CONVERSATION
from validator.steps.outputs.trial import Trial

# llama-results reserves no room for padding, so it aborts unless its tokens or its logits fill whole 16 bytes.
RESULTS_MULTIPLE = 4


def metadata_to_run(model: GgufModel, role: str) -> Metadata:
    """Give a model's keys, or raise Blocked. Native code is not handed a file that our own reader refuses."""
    if not block_types():
        raise Blocked(PACKAGE_MISSING)
    metadata = model.metadata
    obstacles = (f"{name}: {tensor.obstacle}" for name, tensor in model.tensors.items() if tensor.obstacle)
    if (obstacle := model.gap or next(obstacles, None)) or metadata is None:
        raise Blocked(f"the {role} cannot be run: {obstacle}")
    has_encoder = any(name.startswith("enc.") for name in model.tensors)
    is_causal = metadata.boolean(f"{metadata.architecture}.attention.causal") is not False
    if EMBEDDING not in model.tensors or has_encoder or not is_causal:
        raise Blocked(f"only decoders that generate text are run, and the {role} is none")
    return metadata


def digest(metadata: Metadata, is_wanted: Callable[[str], bool]) -> bytes:
    """Hash some of the keys, with their values."""
    hashed = hashlib.sha256()
    for key in sorted(filter(is_wanted, metadata)):
        value = metadata[key]
        hashed.update(repr((key, value.type_name, value.stop - value.start)).encode())
        for chunk in value.byte_chunks():
            hashed.update(chunk)
    return hashed.digest()


class LlamaFile:
    """The methods raise Blocked or ModelFailed. Variants with the same tokenizer share their answers on text."""

    def __init__(self, trial: Trial, model: GgufModel, *, is_source: bool = False) -> None:
        role = "source" if is_source else "quantized model"
        self.model = model
        self.path = model.shards[0].path
        self.metadata = metadata_to_run(model, role)
        self._trial = trial
        self._is_source = is_source
        if self.metadata.text("tokenizer.ggml.model") in ("none", "no_vocab"):
            raise Blocked(f"the {role} has no vocabulary, so llama.cpp takes no text for it")
        with self._blaming():
            self._llama = trial.llama()

    @property
    def context_length(self) -> int | None:
        return self.metadata.integer(f"{self.metadata.architecture}.context_length")

    @cached_property
    def text_digest(self) -> bytes:
        """Of all that llama.cpp goes by to tokenize a text and to format a chat."""
        also = ("general.architecture", "general.name")
        return digest(self.metadata, lambda key: key.startswith("tokenizer.") or key in also)

    def tokenize(self, text: str, *, parse_special: bool = True) -> Tokens:
        key = (self._llama, self.text_digest, text, parse_special)
        with self._blaming():
            return self._trial.job.shared.once(
                key, lambda: self._llama.tokenize(self.path, text, parse_special=parse_special)
            )

    def passages(self, prose: Prose) -> Passages:
        vocabulary = self.metadata.length(TOKENS) or 0
        multiple = RESULTS_MULTIPLE if vocabulary % RESULTS_MULTIPLE else 1
        return cut(prose, lambda text: self.tokenize(text, parse_special=False), multiple)

    def predict(self, passages: Passages) -> list[Logits]:
        if self._is_source:
            return self._trial.source_in_llama(self.path, passages.items)
        with self._blaming():
            return self._trial.in_llama(self.path, passages.items, "the model")

    def chat(self) -> str:
        """Give the prompt that llama-server makes of the sample conversation. Raises RunFailure."""
        key = (self._llama, self.text_digest)
        return self._trial.job.shared.once(key, lambda: self._llama.render(self.path, CONVERSATION))

    def _blaming(self) -> AbstractContextManager[None]:
        return blaming(is_source=self._is_source)
