"""Several saved reports as one."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from validator.report import MERGE_STEP, ModelReport, Report, StepResult
from validator.report.baseline import against
from validator.report.json_v1.read import MAX_REPORT_BYTES, MAX_SHARDS, load_report
from validator.rules.reports import SHARD_MISSING
from validator.system.errors import UsageError


def load_merged(patterns: Sequence[str], baseline: str | None = None, fail_on: str = "any") -> Report:
    """The reports that these files, folders or globs name, merged and set against a baseline if one is given."""
    if fail_on == "new" and not baseline:
        raise UsageError("Failing on new findings only needs a baseline.")
    paths = list(dict.fromkeys(path for pattern in patterns for path in _expand(pattern)))
    if len(paths) > MAX_SHARDS or (len(paths) > 1 and sum(path.stat().st_size for path in paths) > MAX_REPORT_BYTES):
        raise UsageError(f"The reports exceed the limit of {MAX_SHARDS:,} files or {MAX_REPORT_BYTES // 2**20} MiB.")
    report = merge([load_report(path) for path in paths])
    return against(report, load_report(Path(baseline)), fail_on) if baseline else report


def _expand(pattern: str) -> list[Path]:
    literal = Path(pattern)
    matches = [literal] if os.path.exists(pattern) else sorted(map(Path, glob.glob(pattern, recursive=True)))
    files = [
        file
        for match in matches
        for file in (sorted(match.rglob("*.json")) if match.is_dir() else [match])
        if file.is_file()
    ]
    if not files:
        raise UsageError(f"No report matches {pattern}.")
    return files


def merge(reports: Sequence[Report]) -> Report:
    """Models in order of path, each once, whatever the order of the reports. A missing shard is a failure."""
    by_path: dict[tuple[str, str], list[ModelReport]] = {}
    for model in (model for report in reports for model in report.models):
        # The same pair with two results, as from a job that was run again, keeps both: neither may hide a failure.
        if model not in (same := by_path.setdefault((model.quantized, model.source or ""), [])):
            same.append(model)
    order = sorted(by_path) if len(reports) > 1 else by_path
    models = [model for key in order for model in by_path[key]]
    shards = {report.shard for report in reports if report.shard}
    for count in sorted({count for _, count in shards}):
        if lost := [f"shard {index}/{count}" for index in range(1, count + 1) if (index, count) not in shards]:
            message = f"only {count - len(lost)} of {count} shards reported, so some models have no verdict"
            finding = replace(SHARD_MISSING.at(lost[0], message), also=tuple(lost[1:]))
            models.append(ModelReport("(missing shards)", None, (StepResult(MERGE_STEP, (finding,)),)))
    return Report(tuple(models))
