"""Where to look for a source by content."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from validator.plan.address import is_remote, spelled
from validator.plan.config.project import Project
from validator.plan.conventions import Conventions, Match
from validator.plan.discovery import Discovery
from validator.plan.drafts import Draft
from validator.plan.globs import PatternSet
from validator.plan.inspection import Inspector
from validator.plan.names import can_be_source, container_of, first_shard, is_checkpoint, is_model, is_named_imatrix
from validator.system.errors import ReadError
from validator.system.paths import absolute, within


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

    def by_content(self, draft: Draft) -> Match:
        """Find the source of an open draft among its candidates, or say why there is none."""
        model = draft.pair.quantized
        candidates = self.candidates(draft)
        if candidates:
            from validator.plan import contents  # it needs numpy

            choose = contents.source_among_namesakes if draft.rivals else contents.source_by_content
            if match := choose(model, candidates, self._inspector):
                return match
        if draft.rivals or draft.search_in:
            return Match(None, draft.pair.reason)
        reason = "no float model in the workspace fits it by name or by content"
        unreadable = list(filter(self._is_unreadable, candidates))
        if unreadable and not self._is_unreadable(model):
            reason += f", and {spelled(unreadable[0])} cannot be read"
        return Match(None, reason)

    def candidates(self, draft: Draft) -> list[Path]:
        """List the models that an open draft's source may be."""
        if draft.rivals:
            return list(draft.rivals)
        model = draft.pair.quantized
        distinct = {absolute(path): path for path in self._floats_within_reach(draft)}
        distinct.pop(absolute(model), None)
        container = container_of(model)
        return sorted(path for path in distinct.values() if can_be_source(container_of(path), container))

    @cached_property
    def workspace_floats(self) -> list[Path]:
        skip = PatternSet(self._skip)
        models = self._discovery.models_at(self._discovery.workspace)
        return [model for model in self._not_called_quantized(models) if not skip.covering(model)]

    def _floats_within_reach(self, draft: Draft) -> list[Path]:
        model = draft.pair.quantized
        workspace = self._discovery.workspace
        if draft.search_in:
            return self._not_called_quantized(self._discovery.models_at(draft.search_in))
        if is_remote(model):
            nearby = self._not_called_quantized(self._named_on_hub)
        else:
            nearby = self._not_called_quantized(self._beside(model))
        # A model elsewhere is no reason to search a working directory that may be the user's whole home.
        lies_here = within(model, workspace) and not is_remote(model)
        if lies_here or os.path.lexists(workspace / ".git"):
            return [*nearby, *self.workspace_floats]
        return nearby

    def _beside(self, model: Path) -> list[Path]:
        """List the files of a model's folder, and the checkpoints that it lies in or next to."""
        entries = self._discovery.entries_of(model.parent)
        files = [first_shard(path) for path in entries if is_model(path) and not is_checkpoint(path)]
        folders = [path for path in (*model.parents[:2], *entries) if not is_model(path)]
        return [*files, *filter(self._discovery.is_checkpoint, folders)]

    def _not_called_quantized(self, models: Iterable[Path]) -> list[Path]:
        is_called_quantized = self._conventions.is_called_quantized
        return [model for model in models if not is_called_quantized(model) and not is_named_imatrix(model)]

    def _is_unreadable(self, model: Path) -> bool:
        return isinstance(self._inspector.sketch(model), ReadError)
