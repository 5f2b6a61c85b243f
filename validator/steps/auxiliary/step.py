"""Step 1: did the tokenizer, configs and other side files come along unchanged?"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePath

from validator.job import DataPathsOf, Job, Model
from validator.report import Finding, StepResult
from validator.rules import auxiliary as rules
from validator.rules.reading import BY_DAMAGE
from validator.settings import Settings
from validator.steps.auxiliary.contents import explain, same_bytes
from validator.steps.auxiliary.listing import LITTER, WEIGHTS, folders_of, is_familiar, is_weights, side_file_filter
from validator.system.errors import ReadError
from validator.system.files import DataFile, resolve
from validator.system.paths import absolute, walk, within

STEP = "auxiliary"
# A model's folder holds tens of files, or one for each tensor. More means that it is somebody's home or data set.
MAX_FILES = 200_000


@dataclass(frozen=True)
class _Folder:
    root: Path
    files: frozenset[str]
    """Side files, relative to the root."""
    models: tuple[Path, ...]

    def open(self, name: str, workspace: Path) -> DataFile:
        return DataFile(resolve(self.root / name, self.root, workspace), name)


def run(job: Job[Model, Model]) -> StepResult:
    folders = folders_of(job.pair)
    if isinstance(folders, str):
        return StepResult.not_applicable(STEP, folders)
    opened = [model for model in (job.source, job.quantized) if model]
    return compare_folders(*folders, job.settings, job.data_paths_of, opened)


def compare_folders(
    source_dir: Path, quantized_dir: Path, settings: Settings, data_paths_of: DataPathsOf, opened: Sequence[Model] = ()
) -> StepResult:
    """Compare two distinct folders. `opened` are models in them that need not be read again."""
    counts = side_file_filter(settings.ignore)
    for root in (source_dir, quantized_dir):
        try:
            resolve(root, root, settings.workspace)
        except ReadError as error:
            return StepResult(STEP, (BY_DAMAGE[error.damage].at(root.as_posix(), error.message),))
    source = _list(source_dir, quantized_dir, counts, settings.workspace)
    copy = _list(quantized_dir, source_dir, counts, settings.workspace)
    if source is None or copy is None:
        return StepResult.blocked(STEP, f"a model's folder holds more than {MAX_FILES:,} files")

    weights = _weight_files([source, copy], opened, settings.workspace, data_paths_of)
    expected = sorted(source.files - weights)
    # Looked up by path, since a folder that two links lead to is listed under only one of its names.
    missing = [name for name in expected if name not in copy.files and not os.path.lexists(copy.root / name)]
    extra = sorted(copy.files - source.files - weights)
    where = quantized_dir.as_posix()
    findings = [rules.SIDE_FILE_MISSING.at(n, f"it is in {source_dir.as_posix()} but not in {where}") for n in missing]
    mismatched, not_compared = [], []
    for name in sorted(set(expected).difference(missing)):
        finding, reason = _compare(name, source, copy, settings)
        if finding is None:
            continue
        findings.append(finding)
        if reason:
            mismatched.append({"path": name, "reason": reason})
        elif finding.rule == rules.SIDE_FILE_NOT_COMPARED.id:
            not_compared.append(name)
    findings += [rules.SIDE_FILE_EXTRA.at(name, f"it is only in {where}") for name in extra]

    folders = sorted({folder.as_posix() for name in expected for folder in PurePath(name).parents[:-1]})
    examples: dict[str, Sequence[object]] = {
        "source_auxiliary_dirs": folders,
        "missing_dirs": [folder for folder in folders if not os.path.isdir(quantized_dir / folder)],
        "missing_files": missing,
        "mismatched_files": mismatched,
        "extra_files": extra,
        "hash_skipped_files": not_compared,
    }
    facts = {
        "source_model_dir": source_dir.as_posix(),
        "quantized_model_dir": where,
        "ignored_patterns": [*WEIGHTS, *LITTER, *settings.ignore],
        "source_auxiliary_file_count": len(expected),
        "output_auxiliary_file_count": len(expected) - len(missing) + len(extra),
        "missing_file_count": len(missing),
        "mismatched_file_count": len(mismatched),
        "extra_file_count": len(extra),
        **{key: values[: settings.max_examples] for key, values in examples.items()},
    }
    undone = f"{len(not_compared)} of {len(expected)} side files were not compared" if not_compared else None
    return StepResult(STEP, tuple(findings), facts, undone, incomplete=bool(not_compared))


def _list(root: Path, other: Path, counts: Callable[[PurePath], bool], workspace: Path) -> _Folder | None:
    inner = os.path.realpath(other)

    def enter(folder: Path) -> bool:
        return counts(folder.relative_to(root)) and (folder.is_symlink() or os.path.realpath(folder) != inner)

    paths = list(islice(walk(root, workspace, enter), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        return None
    names = (path.relative_to(root) for path in paths if not is_weights(path.name))
    models = tuple(path for path in paths if path.name.lower().endswith(".onnx"))
    return _Folder(root, frozenset(name.as_posix() for name in names if counts(name)), models)


def _weight_files(
    folders: list[_Folder], opened: Sequence[Model], workspace: Path, data_paths_of: DataPathsOf
) -> set[str]:
    """External data can have any name. If the open models do not account for an odd file, ask the others."""
    paths = [path for model in opened for path in (model.path, *model.data_paths)]

    def names() -> set[str]:
        inside = ((path, folder.root) for folder in folders for path in paths if within(path, folder.root))
        return {absolute(path).relative_to(absolute(root)).as_posix() for path, root in inside}

    found = names()
    if all(is_familiar(name) for folder in folders for name in folder.files - found):
        return found
    known, workspace = {model.path for model in opened}, absolute(workspace)
    for path in (path for folder in folders for path in folder.models if path not in known):
        with suppress(OSError):
            status = path.stat()
            paths += _data_paths(data_paths_of, path, workspace, (status.st_ino, status.st_size, status.st_mtime_ns))
    return names()


@lru_cache(maxsize=4096)
def _data_paths(data_paths_of: DataPathsOf, path: Path, workspace: Path, version: tuple[int, ...]) -> tuple[Path, ...]:
    """Cached for each `version` of the file, or every pair of a folder would read all the others again."""
    return tuple(data_paths_of(path, workspace) or ())


def _compare(name: str, source: _Folder, copy: _Folder, settings: Settings) -> tuple[Finding | None, str | None]:
    """What there is to say about a file that both folders have, and the reason if it is a mismatch."""
    with ExitStack() as stack:
        try:
            old = stack.enter_context(closing(source.open(name, settings.workspace)))
        except ReadError as error:
            return rules.SIDE_FILE_NOT_COMPARED.at(name, f"the source's copy cannot be read: {error.message}"), None
        try:
            new = stack.enter_context(closing(copy.open(name, settings.workspace)))
            limit = settings.max_hash_bytes
            if limit is not None and old.size == new.size > limit:
                message = f"the sizes agree, but its {old.size:,} bytes are above the limit of {limit:,}"
                return rules.SIDE_FILE_NOT_COMPARED.at(name, message), None
            if same_bytes(old, new):
                return None, None
            difference = explain(old, new)
        except ReadError as error:
            return rules.SIDE_FILE_CHANGED.at(name, f"this copy cannot be read: {error.message}"), "size_mismatch"
    if not difference.matters:
        return rules.SIDE_FILE_REFORMATTED.at(name, difference.message), None
    reason = "hash_mismatch" if old.size == new.size else "size_mismatch"
    return rules.SIDE_FILE_CHANGED.at(name, difference.message, difference.hint), reason
