"""The first link of a release's chain: from a checkpoint to the float file that the quantized ones were made from.

A converter's fault is in the float file and in all its variants, so comparing those with each other cannot show it.
"""

from __future__ import annotations

from dataclasses import replace

from validator.formats import Purpose
from validator.plan.address import is_remote
from validator.plan.companions import Companions
from validator.plan.conventions import Conventions, Match
from validator.plan.drafts import Draft
from validator.plan.inspection import Inspector
from validator.plan.names import Container, container_of, is_checkpoint
from validator.plan.search import SourceSearch
from validator.report import Severity, StepName
from validator.rules.settings import SETTING_NOT_ACCOUNTED_FOR
from validator.rules.weights import WEIGHT_UNEXPLAINED, WEIGHTS_UNVERIFIED
from validator.settings import Override, Pair, QuantConfig, Settings
from validator.system.errors import Damage, ReadError

# These say only that something was left undone, which must not fail an export under `strict` either.
_UNDONE_AS_NOTES = tuple(
    Override(rule.id, Severity.NOTE) for rule in (WEIGHTS_UNVERIFIED, WEIGHT_UNEXPLAINED, SETTING_NOT_ACCOUNTED_FOR)
)


class Chain:
    def __init__(
        self, inspector: Inspector, conventions: Conventions, search: SourceSearch, companions: Companions
    ) -> None:
        self._inspector = inspector
        self._conventions = conventions
        self._search = search
        self._companions = companions

    def followed(self, draft: Draft) -> Pair:
        """Give a converted file its checkpoint or its PEFT adapter, if it has no source yet and one is at hand."""
        pair = draft.pair
        if draft.is_open and draft.named is None and not draft.rivals and (match := self._origin(draft)):
            is_float = draft.is_source or not (pair.claimed or self._inspector.holds_quantization(pair.quantized))
            pair = draft.matched(match).pair
            if is_float:
                settings = _for_a_float_file(pair.settings)
                pair = replace(pair, settings=settings, optional_steps=frozenset({StepName.OUTPUTS}))
        is_export = container_of(pair.quantized) is Container.ONNX and not pair.named_quantized
        if draft.is_source and is_export and pair.source and is_checkpoint(pair.source):
            # A checkpoint has no graph, so this link is never whole. The variants are no less checked for that.
            settings = replace(pair.settings, overrides=(*_UNDONE_AS_NOTES, *pair.settings.overrides))
            pair = replace(pair, settings=settings, optional_steps=frozenset(StepName))
        return pair

    def _origin(self, draft: Draft) -> Match | None:
        model = draft.pair.quantized
        if not (draft.is_source or container_of(model) is Container.GGUF):
            return None
        purpose = self._companions.purpose(model)
        if purpose is Purpose.ADAPTER:
            return self._companions.adapter_of(model)
        match = self._checkpoint_of(draft)
        if match is None and purpose is Purpose.PROJECTOR and (text_model := self._companions.text_model_of(model)):
            match = self._checkpoint_of(replace(draft, pair=replace(draft.pair, quantized=text_model)))
            return match and Match(match.source, f"the checkpoint of {text_model.name} beside it")
        return match

    def _checkpoint_of(self, draft: Draft) -> Match | None:
        match = self._conventions.checkpoint_of(draft.pair.quantized)
        if match is None or match.rivals:
            match = self._search.by_content(replace(draft, is_source=True, rivals=match.rivals if match else ()))
        if match.source is None:
            return None
        if is_remote(match.source) and not match.by_content:
            return match
        # A checkout of only the converted files leaves the checkpoint as pointers.
        answer = self._inspector.quantization(match.source)
        is_absent = isinstance(answer, ReadError) and answer.damage is Damage.LFS_POINTER
        return None if is_absent or answer is True else match


def _for_a_float_file(settings: Settings) -> Settings:
    """Leave out what the user asked of quantized models."""
    unbounded = replace(settings.run, rtol=None, atol=None, min_sqnr=None, min_cosine=None, max_kl=None, advise=False)
    return replace(
        settings,
        quant_config=QuantConfig(),
        source_model_dir=None,
        quantized_model_dir=None,
        min_verified_fraction=None,
        min_weight_sqnr=None,
        targets=(),
        imatrix=None,
        run=unbounded,
    )
