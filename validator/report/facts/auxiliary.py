"""The facts of the `auxiliary` step."""

from __future__ import annotations

from validator.report.facts.record import Facts, Record, record


@record
class MismatchedFile(Record):
    path: str = ""
    reason: str = ""
    """`size_mismatch` or `hash_mismatch`."""


@record
class AuxiliaryFacts(Facts):
    """The counts are complete. The lists of files and folders stop at `Settings.max_examples`."""

    source_model_dir: str = ""
    quantized_model_dir: str = ""
    ignored_patterns: tuple[str, ...] = ()
    source_auxiliary_file_count: int = 0
    output_auxiliary_file_count: int = 0
    missing_file_count: int = 0
    mismatched_file_count: int = 0
    extra_file_count: int = 0
    source_auxiliary_dirs: tuple[str, ...] = ()
    missing_dirs: tuple[str, ...] = ()
    missing_files: tuple[str, ...] = ()
    mismatched_files: tuple[MismatchedFile, ...] = ()
    extra_files: tuple[str, ...] = ()
    hash_skipped_files: tuple[str, ...] = ()
