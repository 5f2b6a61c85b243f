"""Do the config, tokenizer and template files beside a model parse? This needs no source."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path, PurePath

from validator.report import Finding, Severity
from validator.rules import auxiliary as rules
from validator.settings import Settings
from validator.steps.auxiliary.contents import LFS_HINT
from validator.steps.auxiliary.listing import side_file_filter
from validator.steps.side_files.folder import GENAI_CONFIG, KNOWN_FILES, SideFiles
from validator.steps.side_files.templates import read_templates
from validator.system.errors import Damage, ReadError

# Only names that a loader reads: any other JSON file in the folder may be some tool's, with comments in it.
_JSON_FILES = tuple(name for name in KNOWN_FILES if name.endswith(".json"))


def malformed_files(
    root: Path, settings: Settings, *, reported: Collection[str] = (), as_in_source: Collection[str] = ()
) -> Iterator[Finding]:
    """Report the files that do not parse, other than those `reported` already."""
    counts = side_file_filter(settings.ignore)
    for name in _JSON_FILES:
        if not counts(PurePath(name)):
            continue
        problem = None if name in reported else _problem(root, name, settings.workspace)
        problem = problem or _wrong_encoding(SideFiles(root, settings.workspace), name)
        if problem is None:
            continue
        if problem.damage is Damage.LFS_POINTER:
            yield rules.SIDE_FILE_NOT_COMPARED.at(name, "it is a Git LFS pointer, so it was not parsed", LFS_HINT)
        elif problem.damage is not Damage.MALFORMED:
            yield rules.SIDE_FILE_NOT_COMPARED.at(name, f"it was not parsed: {problem.message}")
        elif name in as_in_source and name not in reported:
            message = f"{problem.message}; the source's copy is the same"
            yield rules.SIDE_FILE_MALFORMED.at(name, message, severity=Severity.WARNING)
        else:
            yield rules.SIDE_FILE_MALFORMED.at(name, problem.message)
    templates, files = read_templates(SideFiles(root, settings.workspace))
    counted = [(files[name], template) for name, template in templates.items() if counts(PurePath(files[name]))]
    if counted:
        from validator.text.faults import template_faults

        yield from template_faults(counted, for_llama_cpp=False)


def _wrong_encoding(files: SideFiles, name: str) -> ReadError | None:
    """Our reader takes any encoding that JSON allows. transformers and tokenizers take plain UTF-8 alone."""
    try:
        with closing(files.open(name)) as file:
            encoding = json.detect_encoding(file.read(0, min(file.size, 4)))
    except ReadError:
        return None
    # onnxruntime-genai has a parser of its own, which was not asked.
    if encoding == "utf-8" or name == GENAI_CONFIG:
        return None
    what = "starts with a byte order mark" if encoding == "utf-8-sig" else f"is saved as {encoding[:6].upper()}"
    return ReadError(Damage.MALFORMED, f"it {what}, and transformers reads only UTF-8 without a mark")


def _problem(root: Path, name: str, workspace: Path) -> ReadError | None:
    try:
        status = (root / name).stat()
    except OSError:
        return None
    return _parse(root, name, workspace, (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=256)
def _parse(root: Path, name: str, workspace: Path, version: tuple[int, ...]) -> ReadError | None:
    """Cached for each `version` of the file, since all the variants of a model share one large tokenizer."""
    files = SideFiles(root, workspace)
    files.json(name)
    return files.problems.get(name)
