"""Joins the reports of several runs, such as the shards of a job matrix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from validator.report.findings import Finding
from validator.report.names import MERGE_STEP
from validator.report.types import ModelReport, Report, StepResult
from validator.rules.reports import SHARD_MISSING, SHARDS_DISAGREE


def merge(reports: Sequence[Report]) -> Report:
    """List each model once, in order of path, whatever the order of the reports. Shards that leave a gap fail."""
    by_pair: dict[tuple[str, str], list[ModelReport]] = {}
    for report in reports:
        for model in report.models:
            # Two different results for one pair, as from a job that was run again, both stay: neither may hide a fault.
            results = by_pair.setdefault((model.quantized, model.source or ""), [])
            if model not in results:
                results.append(model)
    pairs = sorted(by_pair) if len(reports) > 1 else list(by_pair)
    models = [model for pair in pairs for model in by_pair[pair]]
    return Report((*models, *_gaps(reports)))


def _gaps(reports: Sequence[Report]) -> Iterator[ModelReport]:
    # For each number of shards, the indexes that reported under each digest. The first release wrote no digest.
    runs: dict[int, dict[str | None, set[int]]] = {}
    for report in reports:
        if report.shard:
            index, count = report.shard
            runs.setdefault(count, {}).setdefault(report.dealt_from, set()).add(index)
    for count, by_digest in sorted(runs.items()):
        reported = set().union(*by_digest.values())
        missing = [f"shard {index}/{count}" for index in range(1, count + 1) if index not in reported]
        if missing:
            message = f"only {len(reported)} of {count} shards reported, so some models have no verdict"
            yield placeholder("(missing shards)", missing_shards(missing, message))
        elif disagreement := _disagreement(count, by_digest):
            yield placeholder("(shards that disagree)", disagreement)


def _disagreement(count: int, by_digest: dict[str | None, set[int]]) -> Finding | None:
    """Several matrices of one size may be merged, as long as each is whole."""
    without_digest = by_digest.get(None, set())
    groups = sorted(sorted(indexes) for digest, indexes in by_digest.items() if digest is not None)
    broken = [group for group in groups if len(without_digest.union(group)) < count]
    if not broken:
        return None
    present = ", ".join(f"{index}/{count}" for index in broken[0])
    message = (
        f"no other shard had the models, files, settings and version that {present} had, so some may have no verdict"
    )
    return SHARDS_DISAGREE.at(f"shard {broken[0][0]}/{count}", message)


def missing_shards(names: Sequence[str], message: str) -> Finding:
    return replace(SHARD_MISSING.at(names[0], message), also=tuple(names[1:]))


def placeholder(name: str, finding: Finding) -> ModelReport:
    """An entry that is no model, but fails the merged report whatever its baseline."""
    return ModelReport(name, None, (StepResult(MERGE_STEP, (finding,)),))
