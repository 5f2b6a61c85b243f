"""Step 1: did the tokenizer, configs and other side files come along unchanged?"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from validator.job import DataPathsOf, Job, Model
from validator.report import Finding, Severity, StepName, StepResult
from validator.report.facts.auxiliary import AuxiliaryFacts, MismatchedFile
from validator.rules import auxiliary as rules
from validator.rules.reading import BY_DAMAGE
from validator.settings import Settings
from validator.steps.auxiliary.contents import Outcome, compare_file
from validator.steps.auxiliary.inventory import MAX_FILES, Inventory, Origin, TooManyFiles, take_inventory
from validator.steps.auxiliary.listing import LITTER, WEIGHTS, folders_of, home_of
from validator.steps.auxiliary.parsing import malformed_files
from validator.steps.metadata import unaccounted
from validator.steps.side_files.folder import SideFiles
from validator.system.errors import ReadError
from validator.system.files import resolve


def run(job: Job[Model, Model]) -> StepResult:
    """Check a model whose source, if it has one, is a float file of the same format."""
    return _run(job, Origin.COPIED)


def run_for_checkpoint(job: Job[Model, Model]) -> StepResult:
    """Check a quantized checkpoint against the float one."""
    return _run(job, Origin.SAVED_ANEW)


def run_for_export(job: Job[Model, Model]) -> StepResult:
    """Check a model that was exported from a checkpoint."""
    return _run(job, Origin.EXPORTED)


def _run(job: Job[Model, Model], origin: Origin) -> StepResult:
    settings = job.settings
    folders = folders_of(job.pair)
    if isinstance(folders, str):
        findings = malformed_files(settings.quantized_model_dir or home_of(job.pair.quantized), settings)
        return replace(StepResult.not_applicable(StepName.AUXILIARY, folders), findings=tuple(findings))
    opened = [model for model in (job.source, job.quantized) if model]
    return compare_folders(*folders, settings, job.data_paths_of, opened, origin)


def compare_folders(
    source_dir: Path,
    quantized_dir: Path,
    settings: Settings,
    data_paths_of: DataPathsOf,
    opened: Sequence[Model] = (),
    origin: Origin = Origin.COPIED,
) -> StepResult:
    """Compare two distinct folders. `opened` are models in them that need not be read again."""
    for root in (source_dir, quantized_dir):
        try:
            resolve(root, root, settings.workspace)
        except ReadError as error:
            return StepResult(StepName.AUXILIARY, (BY_DAMAGE[error.damage].at(root.as_posix(), error.message),))
    source = SideFiles(source_dir, settings.workspace)
    copy = SideFiles(quantized_dir, settings.workspace)
    try:
        of_checkpoint = origin is not Origin.COPIED
        inventory = take_inventory(source, copy, settings, data_paths_of, opened, of_checkpoint=of_checkpoint)
    except TooManyFiles:
        return StepResult.blocked(StepName.AUXILIARY, f"a model's folder holds more than {MAX_FILES:,} files")
    return _compare(inventory, settings, origin)


def _compare(inventory: Inventory, settings: Settings, origin: Origin) -> StepResult:
    from validator.steps.auxiliary.meaning import review  # models that share a folder never come here

    copy = inventory.copy
    compared = (compare_file(name, inventory.source, copy, settings.max_hash_bytes) for name in inventory.shared)
    by_bytes = [outcome for outcome in compared if outcome]
    by_meaning = review(inventory, by_bytes, origin)
    differing = {outcome.name for outcome in by_bytes}
    findings = (
        *by_meaning.missing,
        *(outcome.finding for outcome in by_meaning.outcomes),
        *by_meaning.changes,
        *malformed_files(copy.root, settings, reported=differing, as_in_source=inventory.shared),
        *(rules.SIDE_FILE_EXTRA.at(name, f"it is only in {copy.root.as_posix()}") for name in inventory.extra),
    )
    facts = _facts(inventory, by_bytes, findings, settings)
    if undone := _subjects(findings, rules.SIDE_FILE_NOT_COMPARED.id):
        reason = f"{len(undone)} of {len(inventory.expected)} side files were not compared"
        return StepResult(StepName.AUXILIARY, findings, facts, reason, incomplete=True)
    doubt = unaccounted(findings)
    return StepResult(StepName.AUXILIARY, findings, facts, doubt, incomplete=doubt is not None)


def _subjects(findings: Sequence[Finding], rule: str) -> list[str]:
    return [finding.subject for finding in findings if finding.rule == rule]


def _mismatches(by_bytes: list[Outcome], findings: Sequence[Finding]) -> list[MismatchedFile]:
    at_fault = {finding.subject for finding in findings if finding.severity is Severity.ERROR}
    return [
        MismatchedFile(path=outcome.name, reason="hash_mismatch" if outcome.same_size else "size_mismatch")
        for outcome in by_bytes
        if outcome.name in at_fault
    ]


def _facts(
    inventory: Inventory, by_bytes: list[Outcome], findings: Sequence[Finding], settings: Settings
) -> AuxiliaryFacts:
    examples = slice(settings.max_examples)
    missing = _subjects(findings, rules.SIDE_FILE_MISSING.id)
    mismatched = _mismatches(by_bytes, findings)
    subfolders = sorted({parent.as_posix() for name in inventory.expected for parent in PurePath(name).parents[:-1]})
    missing_subfolders = [name for name in subfolders if not os.path.isdir(inventory.copy.root / name)]
    return AuxiliaryFacts(
        source_model_dir=inventory.source.root.as_posix(),
        quantized_model_dir=inventory.copy.root.as_posix(),
        ignored_patterns=(*WEIGHTS, *LITTER, *settings.ignore),
        source_auxiliary_file_count=len(inventory.expected),
        output_auxiliary_file_count=len(inventory.shared) + len(inventory.extra),
        missing_file_count=len(missing),
        mismatched_file_count=len(mismatched),
        extra_file_count=len(inventory.extra),
        source_auxiliary_dirs=tuple(subfolders[examples]),
        missing_dirs=tuple(missing_subfolders[examples]),
        missing_files=tuple(missing[examples]),
        mismatched_files=tuple(mismatched[examples]),
        extra_files=tuple(inventory.extra[examples]),
        hash_skipped_files=tuple(_subjects(findings, rules.SIDE_FILE_NOT_COMPARED.id)[examples]),
    )
