"""Dealing the pairs to several runners."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from validator.plan.address import is_remote
from validator.registry import data_paths_of
from validator.settings import Pair
from validator.system.garbage import free_closed_models


@dataclass(frozen=True)
class Deal:
    shard_of: dict[Path, int]
    """For each model, its shard, counted from 1."""

    @property
    def digest(self) -> str:
        """Runners whose digests agree dealt the same models alike, so together they leave none out."""
        listing = sorted((model.as_posix(), shard) for model, shard in self.shard_of.items())
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]


def deal(pairs: Sequence[Pair], count: int, workspace: Path) -> Deal:
    """Deal the pairs, largest first, each to the shard with the fewest bytes so far."""

    @cache
    def size(model: Path | None) -> int:
        if model is None or is_remote(model):
            return 0
        free_closed_models()
        files = {model, *(data_paths_of(model, workspace) or ())}
        return sum(os.path.getsize(file) for file in files if os.path.isfile(file))

    sizes = {pair.quantized: 1 + size(pair.quantized) + size(pair.source) for pair in pairs}
    loads = [0] * count
    shard_of = {}
    for model in sorted(sizes, key=lambda model: (-sizes[model], model.as_posix())):
        lightest = loads.index(min(loads))
        loads[lightest] += sizes[model]
        shard_of[model] = lightest + 1
    return Deal(shard_of)
