"""What a checkpoint shows without its source: sizes in config.json that its tensors contradict, and lost tensors."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from validator.architectures.config import Declared, ModelConfig, Setting, token_ids
from validator.architectures.roles import is_embedding, is_token_embedding, parent, serves_another_modality
from validator.formats.safetensors.config import shown
from validator.formats.safetensors.dispensable import ties_embeddings
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import Layout
from validator.formats.safetensors.weight import Weight
from validator.loaders.transformers import effective_config
from validator.report import Finding, Severity
from validator.rules.contents import DECLARED_SIZE_MISMATCH, TOKEN_ID_OUT_OF_RANGE
from validator.rules.safetensors import TENSOR_ABSENT

_IN_BLOCK = re.compile(r"(?P<stack>(?:.*?\.)??(?:layers?|h|blocks?))\.(?P<number>[0-9]{1,6})\.(?P<rest>.+)", re.DOTALL)
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# With any of these, the stored blocks are not one for each declared layer.
_IRREGULAR_DEPTH = ("num_nextn_predict_layers", "num_mtp_modules", "num_hidden_groups", "block_configs", "block_sizes")
# With any of these, the embedding has more rows than `vocab_size`.
_PADDED_VOCABULARY = ("padded_vocab_size", "cross_attention_layers", "additional_vocab_size", "num_codebooks")

Stack = dict[int, set[str]]
"""The names of the tensors in each numbered block."""


def contradictions(model: Checkpoint, layout: Layout) -> Iterator[Finding]:
    config = ModelConfig(dict(model.config))
    weights = [weight for weight in layout.weights.values() if not serves_another_modality(weight.name)]
    stacks = _stacks(weights)
    for name, stack in stacks.items():
        yield from _odd_block(name, stack)
    if "auto_map" in config.values:  # the model's own code may read its settings in any way
        return
    readable = [weight for weight in weights if weight.has_known_shape and len(weight.shape) == 2]
    yield from _layer_count(config, stacks)
    yield from _head_counts(config, readable)
    yield from _vocabulary(config, readable)


def _stacks(weights: list[Weight]) -> dict[str, Stack]:
    stacks: dict[str, Stack] = defaultdict(lambda: defaultdict(set))
    for weight in weights:
        place = _IN_BLOCK.fullmatch(weight.name)
        if place and not is_embedding(parent(weight.name)):  # T5's first block has the table of positions for all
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


def _ending_with(ending: str, weights: list[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.name.endswith(ending)]


def _head_counts(config: ModelConfig, weights: list[Weight]) -> Iterator[Finding]:
    queries = _ending_with("self_attn.q_proj.weight", weights)
    keys = _ending_with("self_attn.k_proj.weight", weights)
    head_size = config.head_size
    if not (queries and keys and head_size):
        return
    rows, width = queries[0].shape
    if rows != width and not config.count(Setting.HEAD_SIZE):  # the architecture has a head size of its own
        return
    # Some architectures keep a gate beside each query.
    yield from _rows_for_heads(config.declared(Setting.HEADS), (head_size, 2 * head_size), queries)
    yield from _rows_for_heads(config.declared(Setting.KV_HEADS), (head_size,), keys)


def _rows_for_heads(heads: Declared | None, head_sizes: tuple[int, ...], weights: list[Weight]) -> Iterator[Finding]:
    if heads is None:
        return
    if {weight.shape[0] for weight in weights}.isdisjoint(heads.value * size for size in head_sizes):
        message = f"{heads} with heads of {head_sizes[0]}, but {weights[0].name} has {weights[0].shape[0]} rows"
        yield DECLARED_SIZE_MISMATCH.at(names.CONFIG, message)


def _vocabulary(config: ModelConfig, weights: list[Weight]) -> Iterator[Finding]:
    embeddings = {weight.shape[0]: weight.name for weight in weights if is_token_embedding(weight.name)}
    if not embeddings:
        return
    rows = max(embeddings)
    declared = config.declared(Setting.VOCABULARY_SIZE)
    if declared and declared.value not in embeddings:
        is_padded = rows > declared.value and any(map(config.values.get, _PADDED_VOCABULARY))
        if not is_padded:
            yield DECLARED_SIZE_MISMATCH.at(names.CONFIG, f"{declared}, but {embeddings[rows]} has {rows:,} rows")
    for key in _TOKEN_KEYS:
        highest = max(token_ids(config.values.get(key)), default=-1)
        if highest >= rows:
            message = f"{key} is {shown(highest)}, but {embeddings[rows]} has only {rows:,} rows"
            yield TOKEN_ID_OUT_OF_RANGE.at(names.CONFIG, message)


def _may_tie(checkpoint: Checkpoint) -> bool:
    """An absent key has the default of the model's class."""
    by_default = ModelConfig(effective_config(checkpoint.config)).values.get("tie_word_embeddings")
    return ties_embeddings(checkpoint) and (by_default is not False or "text_config" in checkpoint.config)


def lost_head(model: Checkpoint, source: Checkpoint | None) -> Iterator[Finding]:
    """Find a language model that declares a head of its own, and stores none.

    If the source has a head, the weights step misses it. If the source's config is the same, the fault is not new.
    """
    if _may_tie(model) or (source and not _may_tie(source)):
        return
    is_language_model = "ForCausalLM" in str(model.config.get("architectures"))
    outermost = {name.partition(".")[0] for name in model.tensors}
    if is_language_model and outermost == {"model"} and not any("head" in name for name in model.tensors):
        yield TENSOR_ABSENT.at(
            "lm_head.weight", "the config does not set tie_word_embeddings to true, but the checkpoint has no head"
        )
