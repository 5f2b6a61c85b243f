"""The `weights` step, for every route: measure each pair, let the excuses speak, and account for every tensor."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from validator.job import Job, Progress
from validator.report import StepResult
from validator.system.files import STREAMED
from validator.tensors.lazy import CHUNK, release_buffers
from validator.weights.correspond import Correspondence, Counterpart
from validator.weights.explain import bias, mask, padding, rescale, rotation, tuning
from validator.weights.ledger import Ledger
from validator.weights.outcomes import Outcome, outcome_of, outcome_of_absent, outcome_of_added
from validator.weights.parts import is_first
from validator.weights.peers import Peers
from validator.weights.stacks import measure_stacked
from validator.weights.summary import Class
from validator.weights.workers import in_parallel


def check_weights(job: Job[Any, Any], found: Correspondence) -> StepResult:
    """Give the step's result. A split run judges its own part, and measures other tensors only to understand that."""
    ledger = Ledger(found, job.settings.tensor_shard)
    own = [each for each in found.pairs if ledger.covers(each)]
    measure = partial(_measure, own, found, f"{job.quantized.path.as_posix()}: weights", job.progress)
    peers = Peers(found.pairs)
    with np.errstate(all="ignore"):
        # These two change what a tensor should hold. They come first, so that it is read once.
        padding.explain(found)
        rescale.explain(found, measure)
        for each in own:
            if each.has_failed:
                _excuse(each, found, peers)
        rotation.explain(found, own, peers)
        for each in own:
            ledger.enter(each, _outcome(each, found, peers))
        for absent in found.absent:
            ledger.enter_unpaired(absent, outcome_of_absent)
        for added in found.added:
            ledger.enter_unpaired(added, outcome_of_added)
    result = ledger.conclude(found.findings if is_first(job.settings.tensor_shard) else (), job.settings)
    return replace(result, reason=found.gap, incomplete=True) if found.gap else result


def _measure(pairs: Sequence[Counterpart], found: Correspondence, what: str, progress: Progress) -> bool:
    """Measure what is not yet, and tell whether all is settled. A weight that several layers share is read once."""
    measure_stacked([each for each in pairs if not each.is_measured])
    firsts: dict[Hashable, Counterpart] = {}
    originals = {each: firsts.setdefault(each.identity(), each) for each in pairs if not each.is_measured}
    if fresh := list(firsts.values()):
        with _fetched_ahead(fresh, found):
            in_parallel(lambda each: each.verdict, {each: each.size for each in fresh}, partial(progress, what))
    for each, original in originals.items():
        each.verdict = original.verdict
    return all(each.is_settled for each in pairs)


def _fetched_ahead(pairs: Sequence[Counterpart], found: Correspondence) -> AbstractContextManager[None]:
    if not STREAMED:
        return nullcontext()
    from validator.tensors.prefetch import in_this_order

    arrays = []
    for each in sorted(pairs, key=lambda each: each.size < CHUNK):  # as `in_parallel` takes them
        with suppress(*found.decode_errors):
            arrays.append((each.pair.expected, each.pair.stored.values()))
    return in_this_order(arrays)


def _excuse(each: Counterpart, found: Correspondence, peers: Peers) -> None:
    """Ask the excuses that concern one tensor. The first that applies holds."""
    if each.excuse or each.fault:
        return
    try:
        if tuning.explain(each):
            return
        use = each.use()
        each.excuse = mask.explain(each, use) or bias.explain(each, use, found.quantizer, peers) or use.doubt
    except found.decode_errors:
        return  # its outcome says so


def _outcome(each: Counterpart, found: Correspondence, peers: Peers) -> Outcome:
    try:
        return outcome_of(each, peers)
    except found.decode_errors as error:
        return Outcome(Class.UNVERIFIED, f"it cannot be decoded: {error}")
    finally:
        release_buffers()
