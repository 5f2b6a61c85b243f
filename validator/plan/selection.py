"""Which models a call is about: those that were named, those that the config lists, or all in the workspace."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from validator.formats.gguf.format import GGUF
from validator.formats.safetensors.file.names import is_pickle
from validator.plan.address import is_remote, spelled
from validator.plan.changes import Changes
from validator.plan.config.project import Project
from validator.plan.discovery import Discovery
from validator.plan.globs import PatternSet, is_glob
from validator.plan.names import holds_pickled_checkpoint, is_model
from validator.plan.unread import kind_of
from validator.registry import format_of
from validator.report import Finding, Severity, first_few
from validator.rules.sources import PATH_NOT_CHECKED
from validator.system.errors import ReadError, UsageError
from validator.system.paths import absolute

ANY_MODEL = ".onnx or .gguf model or safetensors checkpoint"
PICKLE_ADVICE = (
    "pickled weights, which can run code and are never opened; convert them to safetensors by loading the model in "
    "transformers and calling `save_pretrained(FOLDER)`"
)
# What a shell's `models/*` brings along.
_COMPANION_SUFFIXES = (
    *(".json", ".txt", ".md", ".yaml", ".yml", ".toml", ".model", ".jinja", ".py", ".csv", ".png", ".jpg"),
    *(".data", ".onnx_data", ".bin", ".pt", ".pth", ".npy", ".npz", ".imatrix", ".dvc"),
)


class Selected(NamedTuple):
    models: list[Path]
    outright: frozenset[Path] = frozenset()
    """Those that a path stands for alone, as opposed to those that a search found."""
    findings: tuple[Finding, ...] = ()
    unread: Sequence[Path] = ()
    """The models in formats that cannot be read."""


def named_models(paths: Sequence[Path], project: Project, discovery: Discovery) -> Selected:
    """Take the models of the PATHs. The config's `skip` applies to a search, unless it covers the searched path."""
    skip = PatternSet(project.skip)
    foreign = [path for path in paths if kind_of(path) and discovery.exists(path)]
    if len(foreign) == len(paths):  # otherwise a shell's `*` brought them along
        refuse_foreign(foreign[0])
    paths = [path for path in paths if path not in foreign]
    found = discovery.find(paths)
    models = []
    for path in paths:
        if not found[path]:
            raise UsageError(why_no_model(path, discovery))
        if is_remote(path):
            refuse_pickle(path, discovery)
        waived = set(skip.covering(path))
        models += [model for model in found[path] if waived.issuperset(skip.covering(model))]
    companions = _companions(models, discovery)
    findings = tuple(_left_out(path) for path in sorted(companions) if is_pickle(path.name))
    models = [model for model in models if model not in companions]
    return Selected(models, _outright(found, discovery), findings, [*foreign, *_unread(paths, skip, discovery)])


def _unread(patterns: Iterable[Path], skip: PatternSet, discovery: Discovery) -> list[Path]:
    found = {model for pattern in patterns for model in discovery.unread.get(pattern, ())}
    return sorted(model for model in found if not skip.covering(model))


def only_unread(models: Iterable[Path]) -> str:
    """End a sentence that says that no model was found."""
    names = [spelled(model) for model in sorted(models)]
    return f"; quantvet cannot read {first_few(names)}" if names else ""


def refuse_foreign(path: Path) -> None:
    if kind := kind_of(path):
        raise UsageError(f"{spelled(path)} is {kind}, which quantvet cannot read; it takes an {ANY_MODEL}.")


def why_no_model(path: Path, discovery: Discovery) -> str:
    others = only_unread(discovery.unread.get(path, ()))
    if discovery.is_folder(path):
        refuse_pickle(path, discovery)
        return f"{spelled(path)} holds no {ANY_MODEL}{others}."
    if is_glob(path):
        return f"{spelled(path)} matches no {ANY_MODEL}{others}."
    return f"{spelled(path)} does not exist."


def refuse_pickle(path: Path, discovery: Discovery) -> None:
    """Stop the call if a folder has only pickled weights, or before a pickle would be downloaded."""
    if discovery.is_folder(path):
        is_pickled = holds_pickled_checkpoint(discovery.names_in(path)) and not discovery.models_at(path)
    else:
        is_pickled = is_remote(path) and is_pickle(path.name)
    if is_pickled:
        raise UsageError(f"{spelled(path)} holds only {PICKLE_ADVICE}.")


def _companions(named: list[Path], discovery: Discovery) -> set[Path]:
    """Find the files that a shell's `*` brought along. If nothing else was named, they were meant."""
    suspects = (path for path in named if path.suffix.lower() in _COMPANION_SUFFIXES)
    companions = {
        path for path in suspects if not discovery.is_folder(path) and not _is_gguf(path, discovery.workspace)
    }
    if companions.issuperset(named):
        return set()
    return companions


def _is_gguf(path: Path, workspace: Path) -> bool:
    """Tell by the first bytes, since llama.cpp used to call its files ggml-model-q4_0.bin."""
    try:
        return format_of(path, workspace) is GGUF
    except ReadError:
        return False


def _left_out(path: Path) -> Finding:
    message = "it was named along with models, and taken for their data or for pickled weights, which are never opened"
    return PATH_NOT_CHECKED.at(spelled(path), message, "If it is a model, check it alone.", Severity.NOTE)


def _outright(found: dict[Path, list[Path]], discovery: Discovery) -> frozenset[Path]:
    alone = {path: models[0] for path, models in found.items() if len(models) == 1}
    return frozenset(model for path, model in alone.items() if model == discovery.model_of(path))


def project_models(project: Project, discovery: Discovery, changes: Changes | None) -> Selected:
    """Take the models that the config lists; if it lists none, all in the workspace."""
    if project.entries:
        found = discovery.find(_listed_patterns(project, changes))
        _refuse_stale_entries(project, found, changes)
        outright = _outright(found, discovery)
    else:
        found = {discovery.workspace: discovery.models_at(discovery.workspace)}
        outright = frozenset()
    skip = PatternSet(project.skip)
    models = [model for model in chain.from_iterable(found.values()) if model in outright or not skip.covering(model)]
    for model in models:
        refuse_foreign(model)
    return Selected(models, outright, unread=_unread(found, skip, discovery))


def _listed_patterns(project: Project, changes: Changes | None) -> list[Path]:
    patterns = [pattern for entry in project.entries for pattern in entry.patterns]
    if changes is None or changes.touch_settings(project):
        return patterns
    # No other change can concern a model on the Hub, and a commit should not wait for the network.
    return [pattern for pattern in patterns if not is_remote(pattern)]


def _refuse_stale_entries(project: Project, found: dict[Path, list[Path]], changes: Changes | None) -> None:
    """Stop at a `quantized` that matches nothing, but not in a commit that has nothing to do with it."""
    stale = [pattern for pattern, models in found.items() if not models]
    if stale and changes and not changes.touch_settings(project):
        stale = _concerned(stale, found, project, changes.files)
    if stale:
        entry = next(entry for entry in project.entries if stale[0] in entry.patterns)
        entry.table.fail("quantized", f"is {spelled(stale[0])}, which matches no model")


def _concerned(stale: list[Path], patterns: Iterable[Path], project: Project, changed: Iterable[Path]) -> list[Path]:
    """List the stale patterns that a changed model fits, or all if it fits no pattern and one may be its typo."""
    sources = (entry.source for entry in project.entries if entry.source)
    known = PatternSet([*patterns, *sources, *project.skip])
    stale_set = set(stale)
    for model in sorted(filter(is_model, changed)):
        covering = known.covering(absolute(model))
        if concerned := [pattern for pattern in covering if pattern in stale_set]:
            return concerned
        if not covering and os.path.lexists(model):
            return stale
    return []
