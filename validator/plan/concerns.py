"""Keeping the pairs that a change concerns, without opening the models of the others."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from validator.plan.address import is_remote
from validator.plan.changes import Changes
from validator.plan.drafts import Draft
from validator.plan.names import Container, container_of
from validator.plan.pairs import Pairer
from validator.settings import Pair


class ChangeFilter:
    """Sifts twice: drafts, whose source may still be unknown, and then the pairs that they became."""

    def __init__(self, changes: Changes, pairer: Pairer) -> None:
        self._changes = changes
        self._pairer = pairer

    def sift(self, drafts: list[Draft]) -> list[Draft]:
        sides = {side for draft in drafts for side in (draft.pair.quantized, draft.pair.source)}
        self._changes.add_ignored(side for side in sides if side)
        return list(filter(self._may_concern, drafts))

    def concerns(self, pair: Pair, draft: Draft) -> bool:
        changes = self._changes
        if changes.touch_pair(pair, draft.settings_files):
            return True
        if self._touch_models(draft.rivals):  # a second candidate can leave a model without a source
            return True
        if draft.is_source or not self._pairer.needs_source(pair):
            return False
        if changes.took_source_of(pair):
            return True
        # A source that was found by content no longer fits once its values change, which must not go unnoticed.
        return pair.source is None and self._touch_models(self._pairer.search.candidates(draft))

    def _may_concern(self, draft: Draft) -> bool:
        changes = self._changes
        model = draft.pair.quantized
        if changes.touch_pair(draft.pair, draft.settings_files) or changes.took_source_of(draft.pair):
            return True
        if not draft.is_open or is_remote(model):
            return False
        if container_of(model) is Container.GGUF and self._touch_models(
            self._pairer.companions.adapters_near(model.parent)
        ):
            return True
        if draft.is_source:  # the first test opens nothing, and is all that most commits need
            search = self._pairer.search
            return self._touch_models(search.candidates(draft)) and self._touch_models(self._pairer.candidates(draft))
        if changes.touch_folder_of(model):
            return True
        if draft.rivals or draft.search_in:
            return self._come_near(self._pairer.search.candidates(draft))
        return self._come_near_any_float

    @cached_property
    def _come_near_any_float(self) -> bool:
        return self._come_near(self._pairer.search.workspace_floats)

    def _come_near(self, candidates: list[Path]) -> bool:
        """Tell whether a candidate changed, or what would be its side files."""
        return self._touch_models(candidates) or any(map(self._changes.touch_folder_of, candidates))

    def _touch_models(self, models: Iterable[Path]) -> bool:
        return any(self._changes.touch_model(model) for model in models if not is_remote(model))
