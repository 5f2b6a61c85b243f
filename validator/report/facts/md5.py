"""The facts of the `md5` step."""

from __future__ import annotations

from validator.report.facts.record import Facts, Record, nullable, record


@record
class TensorMismatch(Record):
    name: str = ""
    reason: str = ""
    """`missing_in_output`, `header_mismatch`, `read_error` or, with both digests, `md5_mismatch`."""
    source_md5: str | None = None
    output_md5: str | None = None


@record
class Md5Facts(Facts):
    candidate_count: int = 0
    checked_count: int = 0
    sampled: bool = False
    max_samples: int = 0
    random_seed: int | None = nullable()
    exclude_patterns: tuple[str, ...] = ()
    matched_samples: tuple[str, ...] = ()
    mismatches: tuple[TensorMismatch, ...] = ()
    external_data_missing: tuple[str, ...] = ()
