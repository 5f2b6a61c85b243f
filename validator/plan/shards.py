"""Dealing the pairs to several runners."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from validator.plan.address import is_remote
from validator.plan.hub.fetching import Hub
from validator.plan.provenance import Identifier, effective_settings
from validator.registry import data_paths_of
from validator.report.types import FileIdentity
from validator.settings import Pair
from validator.system.garbage import free_closed_models
from validator.version import __version__


@dataclass(frozen=True)
class Deal:
    shard_of: dict[Path, int]
    """For each model, its shard, counted from 1."""
    digest: str
    """Runners whose digests agree have one version, and dealt the same files with the same settings alike."""


def deal(pairs: Sequence[Pair], count: int, workspace: Path, identifier: Identifier, hub: Hub) -> Deal:
    """Deal the pairs, largest first, each to the shard with the fewest bytes so far."""

    @cache
    def files(model: Path | None) -> list[FileIdentity]:
        if model is None:
            return []
        if is_remote(model):
            return [FileIdentity("", 0, hub.commit(model))]
        free_closed_models()
        return list(identifier.files_of(model, [model, *(data_paths_of(model, workspace) or ())]).values())

    sides = {pair.quantized: [*files(pair.quantized), *files(pair.source)] for pair in pairs}
    sizes = {model: 1 + sum(file.size for file in both) for model, both in sides.items()}
    loads = [0] * count
    shard_of = {}
    for model in sorted(sizes, key=lambda model: (-sizes[model], model.as_posix())):
        lightest = loads.index(min(loads))
        loads[lightest] += sizes[model]
        shard_of[model] = lightest + 1
    listing = [
        (pair.quantized.as_posix(), shard_of[pair.quantized], sides[pair.quantized], effective_settings(pair.settings))
        for pair in sorted(pairs, key=lambda pair: pair.quantized.as_posix())
    ]
    return Deal(shard_of, hashlib.sha256(json.dumps([__version__, listing]).encode()).hexdigest()[:16])
