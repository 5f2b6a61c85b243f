"""Do the tensors bear out the sizes and token ids that a model's metadata declares?

llama.cpp builds the network from the keys and then demands tensors of exactly those shapes. Its architectures differ
in much, so only what holds for all of them is demanded here, or else for the families that are named.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from validator.formats.gguf.file.metadata import Metadata
from validator.formats.gguf.file.reader import EMBEDDING, OUTPUT, GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.report import Finding, Severity, first_few
from validator.rules.contents import DECLARED_SIZE_MISMATCH, TOKEN_ID_OUT_OF_RANGE

TOKENS = "tokenizer.ggml.tokens"
PER_TOKEN_KEYS = ("tokenizer.ggml.scores", "tokenizer.ggml.token_type")
# Without these a prompt cannot start or a reply cannot end. llama.cpp only warns of another id that is out of range.
ESSENTIAL_TOKEN_IDS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos", "eot", "eom"))
# Converters write a config's -1, which stands for no token, as it is or as its unsigned twin.
NO_TOKEN = (-1, 2**32 - 1)
# In these, every layer's q, k and v have one row for each head and position in it, and the head size is
# `attention.key_length` or else the width over the heads. Others gate q, compress k and v, or vary by layer.
PLAIN_ATTENTION = frozenset({
    "bert", "command-r", "cohere2", "exaone", "gemma", "gemma2", "gemma3", "glm4", "granite", "granitemoe", "internlm2",
    "llama", "mistral3", "olmo", "olmo2", "olmoe", "phi2", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe",
    "smollm3", "stablelm", "starcoder2",
})  # fmt: skip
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

    def mismatch(self, name: str, evidence: str) -> Finding:
        return DECLARED_SIZE_MISMATCH.at(self.key(name), f"it is {self.size(name):,}, but {evidence}")


def contradicted_declarations(model: GgufModel) -> Iterator[Finding]:
    metadata = model.metadata
    if metadata is None:
        return
    yield from _token_ids(metadata)
    yield from _per_token_arrays(metadata)
    # An adapter or a control vector carries the keys of the model that it is for.
    is_whole_model = metadata.text("general.type") in (None, "model") and model.gap is None
    if metadata.architecture and is_whole_model:
        declared = _Model(model.tensors, metadata, metadata.architecture)
        yield from _layer_count(declared)
        yield from _vocabulary_size(declared)
        yield from _attention_sizes(declared)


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
        yield declared.mismatch("block_count", evidence)


def _vocabulary_size(declared: _Model) -> Iterator[Finding]:
    embedding = declared.matrix(EMBEDDING)
    if embedding is None or not declared.size("block_count"):
        return
    rows = embedding.shape[0]
    token_count = declared.metadata.length(TOKENS)
    if token_count and token_count != rows:
        message = f"it has {token_count:,} tokens, but {EMBEDDING} has {rows:,} rows"
        # Spare rows are harmless to a runtime that does not insist, and some architectures have them by design.
        is_refused = token_count > rows or declared.architecture in PLAIN_ATTENTION
        yield DECLARED_SIZE_MISMATCH.at(TOKENS, message, severity=Severity.ERROR if is_refused else Severity.WARNING)
    if declared.architecture not in PLAIN_ATTENTION:
        return
    if declared.size("vocab_size") not in (None, rows):
        yield declared.mismatch("vocab_size", f"{EMBEDDING} has {rows:,} rows")
    output = declared.matrix(OUTPUT)
    if output and output.shape != embedding.shape:
        yield DECLARED_SIZE_MISMATCH.at(OUTPUT, f"it is {output.describe()}, but {EMBEDDING} is {embedding.describe()}")


def _attention_sizes(declared: _Model) -> Iterator[Finding]:
    heads = declared.size("attention.head_count")
    width = declared.size("embedding_length")
    if declared.architecture not in PLAIN_ATTENTION or not heads or not width:
        return
    query = declared.matrix("blk.0.attn_q.weight")
    if query and query.row_length != width:
        yield declared.mismatch("embedding_length", f"the rows of {query.name} have {query.row_length:,} values")
    else:
        yield from islice(_head_counts(declared, heads, width), 1)


def _head_counts(declared: _Model, heads: int, width: int) -> Iterator[Finding]:
    key_length = declared.size("attention.key_length") or width // heads
    value_length = declared.size("attention.value_length") or width // heads
    kv_key = "attention.head_count_kv"
    if declared.key(kv_key) not in declared.metadata:
        kv_key = "attention.head_count"
    projections = (
        ("attention.head_count", "blk.0.attn_q.weight", key_length),
        (kv_key, "blk.0.attn_k.weight", key_length),
        (kv_key, "blk.0.attn_v.weight", value_length),
    )
    for key, name, head_size in projections:
        count = declared.size(key)
        tensor = declared.matrix(name)
        if count is not None and tensor and tensor.shape[0] != count * head_size:
            evidence = f"{name} has {tensor.shape[0]:,} rows, not {count:,} heads of {head_size:,}"
            yield declared.mismatch(key, f"{evidence} (a model of width {width:,} with {heads:,} query heads)")
