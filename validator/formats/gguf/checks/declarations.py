"""Do the tensors bear out the sizes and token ids that a model's metadata declares?

llama.cpp builds the network from the keys and then demands tensors of exactly those shapes. `loading` follows it
for each architecture that it knows. Here is what holds for all of them, and so for one that it does not know yet.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from validator.formats.gguf.checks.loading import are_tensors_followed, refusals
from validator.formats.gguf.file.metadata import Metadata
from validator.formats.gguf.file.reader import EMBEDDING, GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.tokenizer import TOKENS
from validator.loaders.llama_cpp import loaders
from validator.report import Finding, Severity, first_few
from validator.rules.contents import DECLARED_SIZE_MISMATCH, TOKEN_ID_OUT_OF_RANGE

PER_TOKEN_KEYS = ("tokenizer.ggml.scores", "tokenizer.ggml.token_type")
# Without these a prompt cannot start or a reply cannot end. llama.cpp only warns of another id that is out of range.
ESSENTIAL_TOKEN_IDS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos", "eot", "eom"))
# Converters write a config's -1, which stands for no token, as it is or as its unsigned twin.
NO_TOKEN = (-1, 2**32 - 1)
LISTED_LAYERS = 5
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


@dataclass(frozen=True)
class _Model:
    """A model's tensors, and the keys under its architecture's prefix."""

    tensors: Mapping[str, TensorInfo]
    metadata: Metadata
    architecture: str

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def size(self, name: str) -> int | None:
        """None if the key is absent, or has a value for each layer."""
        return self.metadata.integer(self.key(name))

    def matrix(self, name: str) -> TensorInfo | None:
        tensor = self.tensors.get(name)
        if tensor and len(tensor.shape) == 2:
            return tensor
        return None

    def mismatch(self, name: str, evidence: str, severity: Severity | None = None) -> Finding:
        message = f"it is {self.size(name):,}, but {evidence}"
        return DECLARED_SIZE_MISMATCH.at(self.key(name), message, severity=severity)


def contradicted_declarations(model: GgufModel) -> Iterator[Finding]:
    metadata = model.metadata
    if metadata is None:
        return
    yield from _token_ids(metadata)
    yield from _per_token_arrays(metadata)
    # An adapter or a control vector carries the keys of the model that it is for.
    if metadata.architecture and model.is_model and model.gap is None:
        declared = _Model(model.tensors, metadata, metadata.architecture)
        refused = list(refusals(model))
        is_loaded = are_tensors_followed(metadata) and all(each.severity is not Severity.ERROR for each in refused)
        # A wrong count of layers is one fault, and not as many as it makes tensors missing.
        yield from ([] if is_loaded else list(_layer_count(declared))) or refused
        if not loaders(metadata.architecture):
            yield from _embedding_sizes(declared)


def _token_ids(metadata: Metadata) -> Iterator[Finding]:
    token_count = metadata.length(TOKENS)
    if not token_count:
        return
    for key in metadata:
        if not (key.startswith("tokenizer.ggml.") and key.endswith("_token_id")):
            continue
        token_id = metadata.integer(key)
        if token_id is None or token_id in NO_TOKEN or 0 <= token_id < token_count:
            continue
        severity = Severity.ERROR if key in ESSENTIAL_TOKEN_IDS else Severity.WARNING
        message = f"it is {token_id:,}, but the vocabulary has {token_count:,} tokens"
        yield TOKEN_ID_OUT_OF_RANGE.at(key, message, severity=severity)


def _per_token_arrays(metadata: Metadata) -> Iterator[Finding]:
    """llama.cpp reads an item of each for every token, and ignores any more."""
    token_count = metadata.length(TOKENS) or 0
    for key in PER_TOKEN_KEYS:
        length = metadata.length(key)
        if length is not None and length < token_count:
            message = f"it has {length:,} items, but the vocabulary has {token_count:,} tokens"
            yield DECLARED_SIZE_MISMATCH.at(key, message)


def _layer_count(declared: _Model) -> Iterator[Finding]:
    count = declared.size("block_count")
    present = {int(match[1]) for match in map(_LAYER.match, declared.tensors) if match}
    if count is None or not present:
        return
    # The last layers may only predict further tokens, and a converter may leave those out or uncounted.
    optional = declared.size("nextn_predict_layers") or 0
    if beyond := sorted(layer for layer in present if layer >= count + optional):
        layers = first_few([f"blk.{layer}" for layer in beyond], LISTED_LAYERS)
        yield declared.mismatch("block_count", f"there are also tensors of {layers}")
        return
    # A model with sizes for each layer can have layers that do nothing, and have no tensors.
    varies_by_layer = declared.metadata.length(declared.key("feed_forward_length")) is not None
    has_only_predictors = min(present) >= count - optional  # they can ship in a file of their own
    if varies_by_layer or has_only_predictors:
        return
    first_absent = min(set(range(len(present) + 1)) - present)
    if first_absent < count - optional:
        evidence = f"blk.{first_absent} has no tensors (the file has tensors for {len(present):,} of the layers)"
        # An architecture may run its blocks several times, and count each pass. Then the file has no gap.
        may_loop = first_absent == len(present) and not loaders(declared.architecture)
        if may_loop:
            evidence += ", which is right only if this architecture reuses its blocks"
        yield declared.mismatch("block_count", evidence, Severity.WARNING if may_loop else None)


def _embedding_sizes(declared: _Model) -> Iterator[Finding]:
    """What holds of the embedding in an architecture that llama.cpp may learn later."""
    embedding = declared.matrix(EMBEDDING)
    if embedding is None or not declared.size("block_count"):
        return
    rows = embedding.shape[0]
    token_count = declared.metadata.length(TOKENS)
    if token_count and token_count != rows:
        message = f"it has {token_count:,} tokens, but {EMBEDDING} has {rows:,} rows"
        # Spare rows are harmless to a runtime that does not insist, and some architectures have them by design.
        severity = Severity.ERROR if token_count > rows else Severity.WARNING
        yield DECLARED_SIZE_MISMATCH.at(TOKENS, message, severity=severity)
    if declared.size("embedding_length") not in (None, embedding.row_length):
        yield declared.mismatch("embedding_length", f"the rows of {EMBEDDING} have {embedding.row_length:,} values")
