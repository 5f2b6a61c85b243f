"""Giving each model its source and its settings.

A flag wins over the config, the config over names, and names over contents. What names settle is settled at once, in
a draft. Opening models and asking the Hub wait until a draft is finished, which a commit does for few or none.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from validator.formats.safetensors.file.names import ADAPTER_CONFIG, CONFIG
from validator.plan.address import is_remote, spelled
from validator.plan.chain import Chain
from validator.plan.companions import Companions
from validator.plan.config.layers import Layer
from validator.plan.config.project import Entry, Project
from validator.plan.conventions import FLOAT_NAME, Conventions, Match
from validator.plan.discovery import Discovery, why_unavailable
from validator.plan.drafts import Draft, NamedSource
from validator.plan.globs import PatternSet, is_glob
from validator.plan.inspection import Inspector
from validator.plan.names import (
    Container,
    Precision,
    can_be_source,
    container_of,
    has_known_container,
    is_checkpoint,
    is_named_imatrix,
    model_name,
)
from validator.plan.search import SourceSearch
from validator.plan.selection import refuse_foreign, refuse_pickle, why_no_model
from validator.rules.sources import SOURCE_NOT_USED
from validator.settings import Pair, Settings
from validator.system.errors import Damage, ReadError, UsageError
from validator.system.paths import absolute


class Pairer:
    def __init__(self, models: Sequence[Path], project: Project, discovery: Discovery, inspector: Inspector) -> None:
        self._models = list({absolute(model): model for model in models}.values())
        self._project = project
        self._discovery = discovery
        self._inspector = inspector
        self._conventions = Conventions(discovery, inspector, self._models)
        self.search = SourceSearch(self._models, project, discovery, inspector, self._conventions)
        self.companions = Companions(self._models, discovery, inspector)
        self._chain = Chain(inspector, self._conventions, self.search, self.companions)

    def drafts(self, source: Path | None, flags: Layer, called_quantized: Iterable[Path]) -> list[Draft]:
        """Pair every model as far as names allow. `called_quantized` are the models that the user said are."""
        entries = self._entries_by_model()
        named = self._named_sources(source, entries)
        claims = set(map(absolute, called_quantized))
        drafts = []
        for model in self._models:
            layers = [self._project.layer, *(entry.layer for entry in entries[model]), flags]
            pair = self._without_source(model, layers, is_claimed=absolute(model) in claims)
            files = tuple(file for layer in layers for file in layer.files)
            drafts.append(self._by_names(Draft(pair, files, named.get(model))))
        return _with_sources_marked(drafts)

    def finish(self, drafts: list[Draft]) -> Iterator[tuple[Draft, Pair]]:
        """Do what the drafts left open, and leave out the files that turn out to need no entry."""
        drafts = _with_sources_marked(list(filter(None, map(self._with_source, drafts))))
        pairs = [draft.pair if draft.pair.unavailable else self._chain.followed(draft) for draft in drafts]
        sources = {absolute(pair.quantized): pair.source for pair in pairs if pair.source}
        for draft, pair in zip(drafts, pairs, strict=True):
            if pair.source and self.companions.ships_adapter(pair.quantized, pair.source, sources):
                pair = replace(pair, ships_adapter=True)
            if not (draft.is_source and pair.source is None):
                yield draft, pair

    def candidates(self, draft: Draft) -> list[Path]:
        """List what an open draft's source may be."""
        model = draft.pair.quantized
        adapters = self.companions.adapters_near(model.parent) if container_of(model) is Container.GGUF else []
        if draft.is_source and (match := self._conventions.checkpoint_of(model)) and match.source:
            return [match.source, *adapters]
        return [*self.search.candidates(draft), *adapters]

    def _with_source(self, draft: Draft) -> Draft | None:
        """None stands for a file that turns out to be no concern of this check."""
        model = draft.pair.quantized
        if reason := why_unavailable(model):
            pair = Pair(model, None, draft.pair.settings, claimed=False, reason=reason, unavailable=reason)
            return replace(draft, pair=pair)
        if len(self._models) > 1 and self._is_beside_the_point(draft.pair):
            return None
        if draft.named and is_remote(draft.named.path):
            draft = self._against(draft, draft.named)
        if draft.named and draft.named.is_shared and self._is_for_another_purpose(draft.pair):
            unpaired = replace(draft.pair, source=None, source_was_named=False, claimed=draft.pair.named_quantized)
            draft = self._by_convention(replace(draft, pair=unpaired, named=None))
        if draft.is_open and not draft.is_source and (draft.rivals or self.needs_source(draft.pair)):
            draft = draft.matched(self.search.by_content(draft))
        return replace(draft, pair=_with_unused_source_noted(draft))

    def _is_for_another_purpose(self, pair: Pair) -> bool:
        """Tell a projector or an adapter that came along with the models for which a float GGUF was named."""
        if pair.source is None or container_of(pair.source) is not Container.GGUF:
            return False
        return self.companions.purpose(pair.quantized) is not self.companions.purpose(pair.source)

    def needs_source(self, pair: Pair) -> bool:
        return pair.claimed or self._inspector.holds_quantization(pair.quantized)

    def settings_outside_entries(self, flags: Layer) -> Settings:
        return flags.over(self._project.layer.over(Settings(workspace=self._discovery.workspace)))

    def _without_source(self, model: Path, layers: list[Layer], *, is_claimed: bool) -> Pair:
        settings = Settings(workspace=self._discovery.workspace)
        for layer in layers:
            settings = layer.over(settings)
        named_quantized = self._conventions.is_called_quantized(model)
        return Pair(model, None, settings, claimed=is_claimed or named_quantized, named_quantized=named_quantized)

    def _entries_by_model(self) -> dict[Path, list[Entry]]:
        """Find the `[[models]]` tables that cover each model, in the config's order."""
        entries = self._project.entries
        positions: dict[Path, list[int]] = {}
        for position, entry in enumerate(entries):
            for pattern in entry.patterns:
                positions.setdefault(pattern, []).append(position)
        patterns = PatternSet(positions)

        def entries_of(model: Path) -> list[Entry]:
            covering = {pattern for path in self._spellings(model) for pattern in patterns.covering(path)}
            found = {position for pattern in covering for position in positions[pattern]}
            return [entries[position] for position in sorted(found)]

        return {model: entries_of(model) for model in self._models}

    def _spellings(self, model: Path) -> list[Path]:
        """List the paths by which a config may name a model: a checkpoint also goes by any of its own files."""
        if not is_checkpoint(model):
            return [model]
        files = self._discovery.entries_of(model)
        return [model, *(file for file in files if self._discovery.model_of(file) == model)]

    def _named_sources(self, flag: Path | None, entries: dict[Path, list[Entry]]) -> dict[Path, NamedSource]:
        if flag:
            return self._shared(dict.fromkeys(entries, flag), "named as its source")
        # Of several tables that name one, the last wins.
        paths = {model: entry.source for model, covering in entries.items() for entry in covering if entry.source}
        return self._shared(paths, "named in the config")

    def _shared(self, sources: dict[Path, Path], reason: str) -> dict[Path, NamedSource]:
        """Count the models of each source. A float checkpoint beside one export does not take its source away."""
        everyone = Counter(sources.values())
        exports = Counter(path for model, path in sources.items() if not self._may_be_float_checkpoint(model))
        named = {}
        for model, path in sources.items():
            counts = everyone if self._may_be_float_checkpoint(model) else exports
            named[model] = NamedSource(path, reason, is_shared=counts[path] > 1)
        return named

    def _may_be_float_checkpoint(self, model: Path) -> bool:
        return is_checkpoint(model) and not self._conventions.is_called_quantized(model)

    def _by_names(self, draft: Draft) -> Draft:
        if draft.named is None:
            return self._by_convention(draft)
        if is_remote(draft.named.path):  # which of its files is the source is asked only if the pair is checked
            return replace(draft, pair=replace(draft.pair, source=draft.named.path, source_was_named=True))
        return self._against(draft, draft.named)

    def _by_convention(self, draft: Draft) -> Draft:
        model = draft.pair.quantized
        if self._conventions.is_called_source(model):
            return draft.matched(Match(None, FLOAT_NAME))
        match = self._conventions.source_of(model)
        return draft.matched(match or Match(None, "its name does not say that it is quantized"))

    def _against(self, draft: Draft, named: NamedSource) -> Draft:
        """Pair a model with the source that was named."""
        model = draft.pair.quantized
        draft = replace(draft, pair=replace(draft.pair, source_was_named=True))
        source = self._one_model_at(named.path, model)
        if named.is_shared and self._is_bystander(model, source):
            return replace(draft.matched(Match(None, FLOAT_NAME)), is_bystander=True)
        if source is None:
            match = self._conventions.source_among(model, named.path, alone=not named.is_shared)
            lacking = Match(None, f"{spelled(named.path)} has no float model of that name or content")
            return replace(draft.matched(match or lacking), search_in=named.path)
        if named.is_shared and not _can_serve(source, model):
            return self._by_convention(draft)
        return draft.matched(Match(source, named.reason))

    def _one_model_at(self, named: Path, model: Path) -> Path | None:
        """Give the model that a named source is, or None if it is a place to search."""
        discovery = self._discovery
        if is_glob(named):
            return None
        if is_remote(named) and not discovery.exists(named):
            raise UsageError(why_no_model(named, discovery))
        refuse_pickle(named, discovery)
        refuse_foreign(named)
        if not discovery.is_folder(named):
            return discovery.model_of(named)
        is_adapter = ADAPTER_CONFIG in discovery.names_in(named)  # it stands for the merged model
        if not (is_adapter or discovery.is_checkpoint(named)) or self._holds_export_of(named, model):
            return None
        return named

    def _holds_export_of(self, checkpoint: Path, model: Path) -> bool:
        """Tell whether a float ONNX export lies in the checkpoint's folder. With it, graphs can be compared too."""
        if container_of(model) is not Container.ONNX or absolute(model.parent) == absolute(checkpoint):
            return False
        return bool(self._conventions.namesakes_in(checkpoint, model))

    def _is_bystander(self, model: Path, source: Path | None) -> bool:
        """Tell whether a model that came along with others is the source itself, or a float model like it."""
        if source is not None:
            if absolute(model) == absolute(source):
                return True
            if is_checkpoint(source) and not is_checkpoint(model):
                return False  # a float conversion of a checkpoint is worth checking too
        return self._looks_float(model) and not self._inspector.holds_quantization(model)

    def _looks_float(self, model: Path) -> bool:
        if container_of(model) is Container.GGUF and model_name(model).precision is Precision.HALF:
            return True
        return self._conventions.is_called_source(model) or self._may_be_float_checkpoint(model)

    def _is_beside_the_point(self, pair: Pair) -> bool:
        """Tell an importance matrix, and a float checkpoint that a checkout of only the exports left as pointers."""
        model = pair.quantized
        if is_named_imatrix(model):
            return not self._inspector.holds_quantization(model)
        if pair.claimed or is_remote(model) or not is_checkpoint(model):
            return False
        answer = self._inspector.quantization(model)
        is_pointer = isinstance(answer, ReadError) and answer.damage is Damage.LFS_POINTER
        return is_pointer and not self._inspector.declares_quantization(model / CONFIG)


def _can_serve(source: Path, model: Path) -> bool:
    if not (has_known_container(source) and has_known_container(model)):
        return True  # opening it will tell its format
    return can_be_source(container_of(source), container_of(model))


def _with_unused_source_noted(draft: Draft) -> Pair:
    pair = draft.pair
    if draft.named is None or pair.source is None:
        return pair
    if draft.search_in or pair.reason == draft.named.reason:
        return pair
    message = f"{spelled(draft.named.path)} is of another format, so the model was compared with {spelled(pair.source)}"
    return replace(pair, findings=(SOURCE_NOT_USED.at(spelled(pair.quantized), message),))


def _with_sources_marked(drafts: list[Draft]) -> list[Draft]:
    """Mark the float files that are some model's source, and drop the sources that can have none of their own."""
    sources = {absolute(draft.pair.source) for draft in drafts if draft.pair.source}
    kept = []
    for draft in drafts:
        model = draft.pair.quantized
        if absolute(model) not in sources or draft.pair.named_quantized:
            kept.append(draft)
        elif draft.pair.source or not (draft.named or is_checkpoint(model)):
            kept.append(replace(draft, is_source=True))
    return kept


def only_sources(pairs: Sequence[Pair]) -> set[Path]:
    """Find the models that are just some pair's source. They are read with that pair, and need no entry."""
    sources = {absolute(pair.source) for pair in pairs if pair.source}
    unpaired = (pair.quantized for pair in pairs if pair.source is None and not pair.named_quantized)
    return {model for model in unpaired if absolute(model) in sources}
