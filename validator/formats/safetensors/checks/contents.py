"""What a checkpoint shows without its source: sizes in config.json that its tensors contradict, and lost tensors."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import Layout, Weight
from validator.formats.safetensors.match import is_token_embedding
from validator.report import Finding, Severity
from validator.rules.contents import DECLARED_SIZE_MISMATCH, TOKEN_ID_OUT_OF_RANGE
from validator.rules.safetensors import TENSOR_ABSENT
from validator.steps.side_files.config import ModelConfig, Setting, token_ids

_IN_BLOCK = re.compile(r"(?P<stack>(?:.*?\.)??(?:layers?|h|blocks?))\.(?P<number>[0-9]{1,6})\.(?P<rest>.+)", re.DOTALL)
_OTHER_MODALITY = re.compile(r"vision|visual|audio|speech")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# With any of these, the stored blocks are not one for each declared layer.
_IRREGULAR_DEPTH = ("num_nextn_predict_layers", "num_mtp_modules", "num_hidden_groups", "block_configs", "block_sizes")
# With any of these, the embedding has more rows than `vocab_size`.
_PADDED_VOCABULARY = ("padded_vocab_size", "cross_attention_layers", "additional_vocab_size", "num_codebooks")

Stack = dict[int, set[str]]
"""The names of the tensors in each numbered block."""


def contradictions(model: Checkpoint, layout: Layout) -> Iterator[Finding]:
    config = ModelConfig(dict(model.config))
    weights = [weight for weight in layout.weights.values() if not _OTHER_MODALITY.search(weight.name)]
    stacks = _stacks(weights)
    for name, stack in stacks.items():
        yield from _odd_block(name, stack)
    if "auto_map" in config.values:  # the model's own code may read its settings in any way
        return
    readable = [weight for weight in weights if weight.obstacle is None and len(weight.shape) == 2]
    yield from _layer_count(config, stacks)
    yield from _head_counts(config, readable)
    yield from _vocabulary(config, readable)


def _stacks(weights: list[Weight]) -> dict[str, Stack]:
    stacks: dict[str, Stack] = defaultdict(lambda: defaultdict(set))
    for weight in weights:
        if place := _IN_BLOCK.fullmatch(weight.name):
            stacks[place["stack"]][int(place["number"])].add(place["rest"])
    return stacks


def _odd_block(stack_name: str, stack: Stack) -> Iterator[Finding]:
    """Find a block that lacks a tensor which all the others have, and that has nothing in its place."""
    counts = Counter(name for block in stack.values() for name in block)
    lacking = [(number, block) for number, block in stack.items() if len(block) < len(counts)]
    if len(lacking) != 1:
        return
    [(number, block)] = lacking
    for name in sorted(counts.keys() - block):
        message = f"each of the other {len(stack) - 1} blocks has such a tensor"
        yield TENSOR_ABSENT.at(f"{stack_name}.{number}.{name}", message, severity=Severity.WARNING)


def _layer_count(config: ModelConfig, stacks: dict[str, Stack]) -> Iterator[Finding]:
    declared = config.declared(Setting.LAYERS)
    if not declared or not stacks or any(map(config.values.get, _IRREGULAR_DEPTH)):
        return
    if any(len(stack) == declared.value == max(stack) + 1 for stack in stacks.values()):
        return
    name, stack = max(stacks.items(), key=lambda item: len(item[1]))
    message = f"{declared}, but {name} has {len(stack)} blocks, numbered {min(stack)} to {max(stack)}"
    yield DECLARED_SIZE_MISMATCH.at(names.CONFIG, message)


def _head_counts(config: ModelConfig, weights: list[Weight]) -> Iterator[Finding]:
    queries = [weight for weight in weights if weight.name.endswith("self_attn.q_proj.weight")]
    keys = [weight for weight in weights if weight.name.endswith("self_attn.k_proj.weight")]
    heads = config.declared(Setting.HEADS)
    head_size = config.head_size
    if not (queries and keys and heads and head_size):
        return
    rows, width = queries[0].shape
    if not config.count(Setting.HEAD_SIZE) and rows != width:  # the architecture has a head size of its own
        return
    # Some architectures keep a gate beside each query.
    if not any(weight.shape[0] in (heads.value * head_size, 2 * heads.value * head_size) for weight in queries):
        message = f"{heads} with heads of {head_size}, but {queries[0].name} has {rows} rows"
        yield DECLARED_SIZE_MISMATCH.at(names.CONFIG, message)
    kv_heads = config.declared(Setting.KV_HEADS)
    if kv_heads and not any(weight.shape[0] == kv_heads.value * head_size for weight in keys):
        message = f"{kv_heads} with heads of {head_size}, but {keys[0].name} has {keys[0].shape[0]} rows"
        yield DECLARED_SIZE_MISMATCH.at(names.CONFIG, message)


def _vocabulary(config: ModelConfig, weights: list[Weight]) -> Iterator[Finding]:
    embeddings = [weight for weight in weights if is_token_embedding(weight.name)]
    if not embeddings:
        return
    largest = max(embeddings, key=lambda weight: weight.shape[0])
    rows = largest.shape[0]
    declared = config.declared(Setting.VOCABULARY_SIZE)
    if declared and not any(weight.shape[0] == declared.value for weight in embeddings):
        is_padded = rows > declared.value and any(map(config.values.get, _PADDED_VOCABULARY))
        if not is_padded:
            yield DECLARED_SIZE_MISMATCH.at(names.CONFIG, f"{declared}, but {largest.name} has {rows:,} rows")
    for key in _TOKEN_KEYS:
        outside = [token for token in token_ids(config.values.get(key)) if token >= rows]
        if outside:
            message = f"{key} is {str(outside[0])[:20]}, but {largest.name} has only {rows:,} rows"
            yield TOKEN_ID_OUT_OF_RANGE.at(names.CONFIG, message)
