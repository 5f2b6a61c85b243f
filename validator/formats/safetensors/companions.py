"""Weights that share a checkpoint's folder without being part of it, and that vLLM reads all the same."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum

from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint, holds_quantized_data, read_checkpoint
from validator.system.errors import ReadError


class State(StrEnum):
    DAMAGED = "damaged"
    STALE = "stale"
    """It holds float weights beside a quantized model, as when the source's file was copied along."""
    UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Consolidated:
    """Mistral's own copy of the weights, which vLLM loads in place of the shards."""

    name: str
    state: State
    description: str


def consolidated(model: Checkpoint) -> Consolidated | None:
    name = min(filter(names.is_consolidated, model.file_names), default=None)
    if name is None or names.is_consolidated(model.shards[0].name):
        return None
    try:
        with closing(read_checkpoint(model.folder / name, model.workspace)) as copy:
            problem = copy.gap or next((each.problem.message for each in copy.tensors.values() if each.problem), None)
            holds_codes = any(map(holds_quantized_data, copy.tensors.values()))
    except ReadError as error:
        problem, holds_codes = error.message, False
    if problem:
        return Consolidated(name, State.DAMAGED, f"{name} cannot be read: {problem}")
    if model.is_quantized and not holds_codes:
        return Consolidated(name, State.STALE, f"{name} holds float weights")
    return Consolidated(name, State.UNCHECKED, f"{name} is another copy of the weights, and was not checked")


def unindexed_files(model: Checkpoint) -> list[str]:
    """List the other weights files, unless an index tells a loader which to read."""
    if model.index or any(map(names.is_consolidated, model.file_names)):
        return []
    return sorted(filter(names.is_weights, model.file_names - {shard.name for shard in model.shards}))
