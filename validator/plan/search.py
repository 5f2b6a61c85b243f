"""Where to look for a source by content."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from validator.plan.address import is_remote, spelled
from validator.plan.config.project import Project
from validator.plan.conventions import Conventions, Match
from validator.plan.discovery import Discovery
from validator.plan.drafts import Draft
from validator.plan.globs import PatternSet
from validator.plan.inspection import Inspector
from validator.plan.names import Container, container_of, first_shard, is_checkpoint, is_model, is_named_imatrix
from validator.system.errors import ReadError
from validator.system.paths import absolute, within

if TYPE_CHECKING:
    from validator.plan.contents import Pool


class _Place(NamedTuple):
    """Where candidates lie. The models of a run share a few places, so each is listed and indexed once."""

    folder: Path | None
    """None for the whole workspace."""
    is_named: bool = False
    """The user named it, so all below it counts."""
    beyond_workspace: bool = False
    """Only what the search of the workspace did not find."""


def _containers(draft: Draft) -> list[Container]:
    """List the ways in which a draft's source may be stored."""
    own = Container.CHECKPOINT if draft.is_source else container_of(draft.pair.quantized)
    return list(dict.fromkeys((own, Container.CHECKPOINT)))


class SourceSearch:
    def __init__(
        self,
        models: Sequence[Path],
        project: Project,
        discovery: Discovery,
        inspector: Inspector,
        conventions: Conventions,
    ) -> None:
        self._named_on_hub = [model for model in models if is_remote(model)]
        self._skip = project.skip
        self._discovery = discovery
        self._inspector = inspector
        self._conventions = conventions
        self._group = cache(self._group_at)
        self._pool = cache(self._pool_at)

    def by_content(self, draft: Draft) -> Match:
        """Find the source of an open draft among its candidates, or say why there is none."""
        model = draft.pair.quantized
        if match := self._match(draft):
            return match
        if draft.rivals or draft.search_in:
            return Match(None, draft.pair.reason)
        reason = "no float model in the workspace fits it by name or by content"
        unreadable = min(filter(self._is_unreadable, self._candidates(draft)), default=None)
        if unreadable and not self._is_unreadable(model):
            reason += f", and {spelled(unreadable)} cannot be read"
        return Match(None, reason)

    def _match(self, draft: Draft) -> Match | None:
        if not (draft.rivals or any(self._candidates(draft))):
            return None
        from validator.plan import contents  # it needs numpy

        model = draft.pair.quantized
        if draft.rivals:
            return contents.source_among_namesakes(model, draft.rivals, self._inspector)
        places = self._places(draft)

        def pools(container: Container) -> list[Pool]:
            return [self._pool(place, container) for place in places if container in _containers(draft)]

        return contents.source_by_content(model, pools, self._inspector)

    def candidates(self, draft: Draft) -> list[Path]:
        """List the models that an open draft's source may be."""
        return list(draft.rivals) or sorted(self._candidates(draft))

    def _candidates(self, draft: Draft) -> Iterator[Path]:
        own = absolute(draft.pair.quantized)
        for container in _containers(draft):
            for place in self._places(draft):
                yield from (path for spelling, path in self._group(place, container).items() if spelling != own)

    @cached_property
    def workspace_floats(self) -> list[Path]:
        skip = PatternSet(self._skip)
        models = self._discovery.models_at(self._discovery.workspace)
        return [model for model in self._not_called_quantized(models) if not skip.covering(model)]

    def _places(self, draft: Draft) -> list[_Place]:
        model = draft.pair.quantized
        workspace = self._discovery.workspace
        if draft.search_in:
            return [_Place(draft.search_in, is_named=True)]
        # A model elsewhere is no reason to search a working directory that may be the user's whole home.
        lies_here = within(model, workspace) and not is_remote(model)
        if lies_here or os.path.lexists(workspace / ".git"):
            return [_Place(model.parent, beyond_workspace=True), _Place(None)]
        return [_Place(model.parent)]

    def _group_at(self, place: _Place, container: Container) -> dict[Path, Path]:
        """List the float models of a place by their absolute paths."""
        if place.folder is None:
            models = self.workspace_floats
        elif place.is_named:
            models = self._not_called_quantized(self._discovery.models_at(place.folder))
        else:
            nearby = self._named_on_hub if is_remote(place.folder) else self._in_and_around(place.folder)
            models = self._not_called_quantized(nearby)
        known = self._group(_Place(None), container) if place.beyond_workspace else {}
        by_spelling = {absolute(model): model for model in models if container_of(model) is container}
        return {spelling: model for spelling, model in by_spelling.items() if spelling not in known}

    def _pool_at(self, place: _Place, container: Container) -> Pool:
        from validator.plan.contents import Pool

        return Pool(list(self._group(place, container).values()), self._inspector)

    def _in_and_around(self, folder: Path) -> list[Path]:
        """List the files of a folder, and the checkpoints that it is, holds or lies in."""
        entries = self._discovery.entries_of(folder)
        files = [first_shard(path) for path in entries if is_model(path) and not is_checkpoint(path)]
        folders = [path for path in (folder, folder.parent, *entries) if not is_model(path)]
        return [*files, *filter(self._discovery.is_checkpoint, folders)]

    def _not_called_quantized(self, models: Iterable[Path]) -> list[Path]:
        is_called_quantized = self._conventions.is_called_quantized
        return [model for model in models if not is_called_quantized(model) and not is_named_imatrix(model)]

    def _is_unreadable(self, model: Path) -> bool:
        return isinstance(self._inspector.sketch(model), ReadError)
