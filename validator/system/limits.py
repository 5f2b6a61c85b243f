"""Limits on untrusted input. Each lies far above real models; past one, the file is refused by name."""

from __future__ import annotations

from validator.system.errors import Damage, ReadError

# protobuf stops at 100 nested messages, and a subgraph takes three (node, attribute, graph).
MAX_NESTING = 30
MAX_NODES = 2_000_000
MAX_TENSORS = 2_000_000
MAX_RANK = 32
MAX_NAME_LENGTH = 16_384
# What is left of a model without its weights; this is all that is held in memory.
MAX_GRAPH_BYTES = 512 * 2**20
MAX_CONFIG_BYTES = 4 * 2**20


def enforce(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise ReadError(Damage.LIMIT, f"{what} is {found:,}, above the limit of {limit:,}")
