"""From the saved reports that the user named to one report."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from validator.api.tensor_parts import join_parts
from validator.report import Report
from validator.report.json_v1_reader import MAX_REPORT_BYTES, MAX_SHARDS, load_report
from validator.saved.baseline import against
from validator.saved.merge import merge
from validator.system.errors import UsageError


def load_merged(patterns: Sequence[str], baseline: str | None = None, fail_on: str = "any") -> Report:
    """Merge the reports that these files, folders or globs name, and set them against a baseline if one is given."""
    if fail_on == "new" and not baseline:
        raise UsageError("Failing on new findings only needs a baseline.")
    paths = list(dict.fromkeys(path for pattern in patterns for path in _expand(pattern)))
    _require_within_limits(paths)
    report = join_parts(merge([load_report(path) for path in paths]))
    if baseline:
        return against(report, load_report(Path(baseline)), fail_on)
    return report


def _expand(pattern: str) -> list[Path]:
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    files: list[Path] = []
    for match in sorted(map(Path, matches)):
        candidates = sorted(match.rglob("*.json")) if match.is_dir() else [match]
        files += filter(Path.is_file, candidates)
    if not files:
        raise UsageError(f"No report matches {pattern}.")
    return files


def _require_within_limits(paths: Sequence[Path]) -> None:
    if len(paths) == 1:
        return  # its reader names it
    if len(paths) > MAX_SHARDS or sum(path.stat().st_size for path in paths) > MAX_REPORT_BYTES:
        raise UsageError(f"The reports exceed the limit of {MAX_SHARDS:,} files or {MAX_REPORT_BYTES // 2**20} MiB.")
