"""Giving each model its source and its settings.

A flag wins over the config, the config over names, and names over contents. What names settle is settled at once, in
a draft. Opening models and asking the Hub wait until a draft is finished, which a commit does for few or none.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from validator.formats.safetensors.file.names import CONFIG, entry_file
from validator.plan.config.project import Entry, Project
from validator.plan.conventions import FLOAT_NAME, Conventions, Match
from validator.plan.discovery import Discovery, why_unavailable
from validator.plan.globs import PatternSet, is_glob
from validator.plan.hub.address import is_remote, spelled
from validator.plan.inspection import Inspector
from validator.plan.layers import Layer
from validator.plan.names import (
    Container,
    Precision,
    can_be_source,
    container_of,
    first_shard,
    is_model,
    is_named_imatrix,
    model_name,
)
from validator.plan.selection import refuse_pickle, why_no_model
from validator.rules.sources import SOURCE_NOT_USED
from validator.settings import Pair, Settings
from validator.system.errors import Damage, ReadError, UsageError
from validator.system.paths import absolute, within

NOT_CALLED_QUANTIZED = "its name does not say that it is quantized"


@dataclass(frozen=True)
class NamedSource:
    path: Path
    """A model, or a folder or a glob in which to find one."""
    reason: str
    is_shared: bool
    """It was named for several models, among which there may be float ones."""


@dataclass(frozen=True)
class Draft:
    pair: Pair
    settings_files: tuple[Path, ...]
    named: NamedSource | None
    is_final: bool = False
    rivals: tuple[Path, ...] = ()
    search_in: Path | None = None
    """Where to look for the source by content, if not in the workspace."""


class Pairer:
    def __init__(self, models: Sequence[Path], project: Project, discovery: Discovery, inspector: Inspector) -> None:
        self._models = list({absolute(model): model for model in models}.values())
        self._project = project
        self._discovery = discovery
        self._inspector = inspector
        self._conventions = Conventions(discovery, inspector, self._models)
        self._workspace = discovery.workspace

    def drafts(self, source: Path | None, flags: Layer, called_quantized: Iterable[Path]) -> list[Draft]:
        """Pair every model as far as names allow. `called_quantized` are the models that the user said are."""
        entries = self._entries_by_model()
        named = self._named_sources(source, entries)
        claims = set(map(absolute, called_quantized))
        drafts = []
        for model in self._models:
            layers = [self._project.layer, *(entry.layer for entry in entries[model]), flags]
            settings = Settings(workspace=self._workspace)
            for layer in layers:
                settings = layer.over(settings)
            named_quantized = self._conventions.is_called_quantized(model)
            claimed = named_quantized or absolute(model) in claims
            pair = Pair(model, None, settings, claimed, named_quantized=named_quantized)
            files = tuple(file for layer in layers for file in layer.files)
            drafts.append(self._by_names(Draft(pair, files, named.get(model))))
        needed = set(without_sources([draft.pair for draft in drafts]))
        return [draft for draft in drafts if draft.pair.quantized in needed]

    def _entries_by_model(self) -> dict[Path, list[Entry]]:
        """Find the `[[models]]` tables that cover each model, in the config's order."""
        entries = self._project.entries
        numbers: dict[Path, list[int]] = {}
        for number, entry in enumerate(entries):
            for pattern in entry.patterns:
                numbers.setdefault(pattern, []).append(number)
        patterns = PatternSet(numbers)
        by_model = {}
        for model in self._models:
            covering = (pattern for file in self._spellings(model) for pattern in patterns.covering(file))
            by_model[model] = [entries[number] for number in sorted({n for each in covering for n in numbers[each]})]
        return by_model

    def _spellings(self, model: Path) -> list[Path]:
        """List the paths by which a config may name a model: a checkpoint also goes by any of its own files."""
        if container_of(model) is not Container.CHECKPOINT or not self._project.entries:
            return [model]
        files = (model / name for name in self._discovery.names_in(model))
        return [model, *(file for file in files if self._discovery.model_of(file) == model)]

    def _named_sources(self, flag: Path | None, entries: dict[Path, list[Entry]]) -> dict[Path, NamedSource]:
        paths = {}
        for model, covering in entries.items():
            in_config = [entry.source for entry in covering if entry.source]
            if flag or in_config:
                paths[model] = flag or in_config[-1]
        # A float checkpoint that lies among exported models does not take the source away from them.
        sharing = Counter(paths.values())
        exports = Counter(path for model, path in paths.items() if not self._may_be_float_checkpoint(model))
        reason = "named as its source" if flag else "named in the config"
        named = {}
        for model, path in paths.items():
            others = sharing if self._may_be_float_checkpoint(model) else exports
            named[model] = NamedSource(path, reason, is_shared=others[path] > 1)
        return named

    def _may_be_float_checkpoint(self, model: Path) -> bool:
        return container_of(model) is Container.CHECKPOINT and not self._conventions.is_called_quantized(model)

    def _by_names(self, draft: Draft) -> Draft:
        if draft.named is None:
            return self._by_convention(draft)
        if is_remote(draft.named.path):
            return replace(draft, pair=replace(draft.pair, source=draft.named.path, reason=draft.named.reason))
        return self._against(draft, draft.named)

    def _by_convention(self, draft: Draft) -> Draft:
        model = draft.pair.quantized
        if self._conventions.is_called_source(model) and not draft.pair.claimed:
            return self._with(draft, Match(None, FLOAT_NAME))
        return self._with(draft, self._conventions.source_of(model) or Match(None, NOT_CALLED_QUANTIZED))

    def _against(self, draft: Draft, named: NamedSource) -> Draft:
        """Pair a model with the source that was named."""
        model = draft.pair.quantized
        draft = replace(draft, pair=replace(draft.pair, source=None, source_was_named=True))
        source = self._one_model_at(named.path, model)
        if named.is_shared and self._is_float_bystander(model, source):
            return replace(self._with(draft, Match(None, FLOAT_NAME)), is_final=True)
        if source is None:
            match = self._conventions.source_among(model, named.path, alone=not named.is_shared)
            lacking = Match(None, f"{spelled(named.path)} has no float model of that name or content")
            return replace(self._with(draft, match or lacking), search_in=named.path)
        if named.is_shared and not _can_serve(source, model):
            return self._by_convention(draft)
        return self._with(draft, Match(source, named.reason))

    def _one_model_at(self, named: Path, model: Path) -> Path | None:
        """Give the model that a named source is, or None if it is a place to search."""
        discovery = self._discovery
        if is_remote(named) and not is_glob(named) and not discovery.exists(named):
            raise UsageError(why_no_model(named, discovery))
        if is_glob(named):
            return None
        if not discovery.is_folder(named):
            refuse_pickle(named, discovery)
            return discovery.model_of(named)
        if not discovery.is_checkpoint(named):
            refuse_pickle(named, discovery)
            return None
        # An ONNX export that lies beside its checkpoint is the better source: its graph and outputs can be compared.
        if container_of(model) is Container.ONNX and not is_remote(named):
            exports = [path for path in self._conventions.namesakes_in(named, model) if is_model(path)]
            if exports and absolute(model.parent) != absolute(named):
                return None
        return named

    def _is_float_bystander(self, model: Path, source: Path | None) -> bool:
        """Tell whether a model that came along with others is the source itself, or a float model like it."""
        if source is not None and absolute(model) == absolute(source):
            return True
        if source is not None and _is_conversion(model, source):
            return False  # a float conversion of a checkpoint is worth checking too
        is_half_gguf = container_of(model) is Container.GGUF and model_name(model).precision is Precision.HALF
        looks_float = (
            is_half_gguf
            or is_named_imatrix(model)
            or self._conventions.is_called_source(model)
            or self._may_be_float_checkpoint(model)
        )
        return looks_float and not self._inspector.holds_quantization(model)

    @staticmethod
    def _with(draft: Draft, match: Match) -> Draft:
        claimed = draft.pair.claimed or match.source is not None
        pair = replace(
            draft.pair, source=match.source, reason=match.reason, claimed=claimed, found_by_content=match.by_content
        )
        return replace(draft, pair=pair, is_final=match.source is not None, rivals=match.rivals)

    def finish(self, draft: Draft) -> Pair | None:
        """Do what a draft left open. None stands for a file that turns out to be no concern of this check."""
        model = draft.pair.quantized
        if reason := why_unavailable(model):
            return Pair(model, None, draft.pair.settings, claimed=False, reason=reason, unavailable=reason)
        if len(self._models) > 1 and self._is_beside_the_point(draft.pair):
            return None
        if draft.named and is_remote(draft.named.path):
            draft = self._against(draft, draft.named)
        if not draft.is_final and self._wants_source(draft):
            draft = self._with(draft, self._by_content(draft))
        return _with_unused_source_noted(draft)

    def _is_beside_the_point(self, pair: Pair) -> bool:
        """Tell an importance matrix, and a float checkpoint that a checkout of only the exports left as pointers."""
        model = pair.quantized
        if is_named_imatrix(model):
            return not self._inspector.holds_quantization(model)
        if pair.claimed or is_remote(model) or container_of(model) is not Container.CHECKPOINT:
            return False
        answer = self._inspector.quantization(model)
        is_pointer = isinstance(answer, ReadError) and answer.damage is Damage.LFS_POINTER
        return is_pointer and not self._inspector.declares_quantization(model / CONFIG)

    def _wants_source(self, draft: Draft) -> bool:
        return draft.pair.claimed or bool(draft.rivals) or self._inspector.holds_quantization(draft.pair.quantized)

    def _by_content(self, draft: Draft) -> Match:
        model = draft.pair.quantized
        candidates = self.candidates(draft)
        match = None
        if candidates:
            from validator.plan import contents  # it needs numpy

            choose = contents.source_among_namesakes if draft.rivals else contents.source_by_content
            match = choose(model, candidates, self._inspector)
        if match:
            return match
        if draft.rivals or draft.search_in:
            return Match(None, draft.pair.reason)
        reason = "no float model in the workspace fits it by name or by content"
        unreadable = [path for path in candidates if isinstance(self._inspector.sketch(path), ReadError)]
        if unreadable and not isinstance(self._inspector.sketch(model), ReadError):
            reason += f", and {spelled(unreadable[0])} cannot be read"
        return Match(None, reason)

    def candidates(self, draft: Draft) -> list[Path]:
        """List the models that an unfinished draft's source may be."""
        model = draft.pair.quantized
        if draft.rivals:
            return list(draft.rivals)
        if draft.search_in:
            nearby = self._float_named(self._discovery.models_at(draft.search_in))
        elif is_remote(model):
            nearby = [*self._float_named(filter(is_remote, self._models)), *self.workspace_floats]
        else:
            nearby = self._float_named(self._beside(model))
            # A file elsewhere is no reason to search a working directory that may be the user's whole home.
            if within(model, self._workspace) or os.path.lexists(self._workspace / ".git"):
                nearby = [*self.workspace_floats, *nearby]
        distinct = {absolute(path): path for path in reversed(nearby)}
        distinct.pop(absolute(model), None)
        container = container_of(model)
        return sorted(path for path in distinct.values() if can_be_source(container_of(path), container))

    @cached_property
    def workspace_floats(self) -> list[Path]:
        skip = PatternSet(self._project.skip)
        return [
            path for path in self._float_named(self._discovery.models_at(self._workspace)) if not skip.covering(path)
        ]

    def _float_named(self, models: Iterable[Path]) -> list[Path]:
        is_called_quantized = self._conventions.is_called_quantized
        return [model for model in models if not is_called_quantized(model) and not is_named_imatrix(model)]

    def _beside(self, model: Path) -> list[Path]:
        """List the files of a model's folder, and the checkpoints that it lies in or next to."""
        entries = [model.parent / name for name in self._discovery.names_in(model.parent)]
        folders = [*model.parents[:2], *entries]
        checkpoints = [folder for folder in folders if not is_model(folder) and self._discovery.is_checkpoint(folder)]
        return [
            *(first_shard(path) for path in entries if is_model(path) and entry_file([path.name]) is None),
            *checkpoints,
        ]


def _is_conversion(model: Path, source: Path) -> bool:
    return container_of(source) is Container.CHECKPOINT and container_of(model) is not Container.CHECKPOINT


def _can_serve(source: Path, model: Path) -> bool:
    """A file without a model's suffix gets the benefit of the doubt: opening it will tell its format."""
    are_known = all(is_model(path) or container_of(path) is Container.CHECKPOINT for path in (source, model))
    return not are_known or can_be_source(container_of(source), container_of(model))


def _with_unused_source_noted(draft: Draft) -> Pair:
    pair = draft.pair
    named = draft.named
    if named is None or pair.source is None or draft.search_in or pair.reason == named.reason:
        return pair
    message = f"{spelled(named.path)} is of another format, so the model was compared with {spelled(pair.source)}"
    return replace(pair, findings=(SOURCE_NOT_USED.at(spelled(pair.quantized), message),))


def without_sources(pairs: Sequence[Pair]) -> list[Path]:
    """List the models that need an entry. A float model that is some pair's source is read with that pair."""
    sources = {absolute(pair.source) for pair in pairs if pair.source}
    return [
        pair.quantized
        for pair in pairs
        if pair.source or pair.named_quantized or absolute(pair.quantized) not in sources
    ]
