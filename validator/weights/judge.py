"""The `weights` step for any format that can build its pairs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from validator.job import Job
from validator.report import Finding, StepResult
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import release_buffers
from validator.weights.decide import decide
from validator.weights.describe import error_map
from validator.weights.ledger import Class, Entry, FileSizes, conclude
from validator.weights.outcomes import Outcome, mismatch, outcome_of
from validator.weights.pair import BlockEvidence, WeightPair
from validator.weights.parts import is_first, names_in_part
from validator.weights.peers import Peers
from validator.weights.summary import MAX_ERROR_MAPS
from validator.weights.verdict import State, Verdict
from validator.weights.workers import in_parallel


@dataclass(frozen=True, slots=True)
class Ruling:
    """A source tensor's line in the ledger, and its finding if it has one."""

    entry: Entry
    finding: Finding | None = None
    evidence: BlockEvidence | None = None
    """What the tensor found, if it measured itself."""


def check_weights(
    job: Job[Any, Any],
    pairs: Sequence[WeightPair],
    *,
    sizes: FileSizes,
    settled: Iterable[Ruling] = (),
    findings: Iterable[Finding] = (),
) -> StepResult:
    """Judge the pairs and give the step's result.

    `settled` are the source tensors that the format could rule on without their values: missing, unreadable or
    unused ones. `findings` are any that concern no single source tensor.
    """
    rulings = judge_pairs(job, pairs, settled)
    found = [ruling.finding for ruling in rulings if ruling.finding]
    if is_first(job.settings.tensor_shard):
        found.extend(findings)
    return conclude([ruling.entry for ruling in rulings], found, job.settings, sizes)


def judge_pairs(job: Job[Any, Any], pairs: Sequence[WeightPair], settled: Iterable[Ruling] = ()) -> list[Ruling]:
    """Rule on the pairs in their order, and append `settled`. A split run gets only its own part of both."""
    members = [_Member(pair, position) for position, pair in enumerate(pairs)]
    own = members
    part = job.settings.tensor_shard
    if part:
        names = names_in_part(((member.name, member.size) for member in members), part)
        own = [member for member in members if member.name in names]

    measurable = [member for member in own if member.shapes_agree]
    progress = partial(job.progress, f"{job.quantized.path.as_posix()}: weights")
    in_parallel(lambda member: member.verdict, measurable, [member.size for member in measurable], progress)
    with np.errstate(all="ignore"):
        rulings = _rule(own, Peers([member for member in members if member.shapes_agree]))

    if is_first(part):
        for position, ruling in enumerate(settled, len(members)):
            rulings.append(replace(ruling, entry=replace(ruling.entry, position=position)))
    return rulings


class _Member:
    """A pair, and its verdict once that was asked for."""

    __slots__ = ("_verdict", "name", "pair", "position", "size")

    def __init__(self, pair: WeightPair, position: int) -> None:
        self.pair = pair
        self.position = position
        self.name = pair.name
        self.size = pair.size
        self._verdict: Verdict | None = None

    @property
    def shapes_agree(self) -> bool:
        return self.pair.stored.shape == self.pair.expected.shape

    @property
    def is_weight(self) -> bool:
        return self.pair.is_matrix and not self.pair.kept_its_type

    @property
    def has_failed(self) -> bool:
        return self._verdict is not None and not self._verdict.sound

    @property
    def verdict(self) -> Verdict:
        if self._verdict is None:
            self._verdict = decide(self.pair)
            release_buffers()
        return self._verdict


def _rule(members: Iterable[_Member], peers: Peers) -> list[Ruling]:
    rulings = []
    maps = 0
    for member in members:
        pair = member.pair
        if not member.shapes_agree:
            shapes = f"{list(pair.stored.shape)} where the source has {list(pair.expected.shape)}"
            outcome = mismatch(pair, f"its counterpart has the shape {shapes}")
            rulings.append(Ruling(_entry(member, Verdict(State.WRONG), outcome), outcome.finding))
            continue
        outcome = outcome_of(pair, member.verdict, peers)
        entry = _entry(member, member.verdict, outcome)
        if outcome.kind is Class.WRONG and maps < MAX_ERROR_MAPS:
            maps += 1
            entry = replace(entry, error_map=error_map(pair))
        release_buffers()
        rulings.append(Ruling(entry, outcome.finding, member.verdict.evidence))
    return rulings


def _entry(member: _Member, verdict: Verdict, outcome: Outcome) -> Entry:
    pair = member.pair
    stored = pair.stored
    is_plain = stored.is_float if isinstance(stored, Encoded) else stored.dtype.is_wide_float
    is_exact = verdict.evidence.exact if verdict.evidence else True
    return Entry(
        name=pair.name,
        elements=member.size,
        source_bytes=pair.source_bytes or pair.source_dtype.nbytes(member.size),
        verdict=outcome.kind,
        detail=outcome.detail,
        stored_bits=pair.stored_bits or 8 * stored.dtype.nbytes(member.size),
        left_float=is_plain and stored.dtype.bits >= pair.source_dtype.bits,
        sqnr_db=outcome.sqnr_db,
        max_steps=None if is_plain else verdict.max_steps,
        exact=verdict.state is State.EXACT and is_exact,
        is_matrix=pair.is_matrix,
        layer=pair.label.layer,
        kind=pair.label.kind,
        stored_as=pair.label.scheme or stored.dtype.name,
        position=member.position,
    )
