"""Is each weight a faithful quantization of the source's? This builds the pairs, and the shared judge decides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from validator.architectures.config import ModelConfig
from validator.formats.safetensors.dispensable import Dispensable
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.file.header import describe, spelling
from validator.formats.safetensors.layout import Layout, layout_of
from validator.formats.safetensors.match.by_name import match_weights
from validator.formats.safetensors.match.types import Match, Matching
from validator.formats.safetensors.modules import is_embedding, parent, serves_another_modality
from validator.formats.safetensors.rescaling.gains import is_rounded_as_gain
from validator.formats.safetensors.rescaling.scaling import Scaling, scaled, uncertainty
from validator.formats.safetensors.rescaling.undo import Mismatch, Rescaling, find_rescaling
from validator.formats.safetensors.weight import Weight
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.rules import safetensors as rules
from validator.rules.weights import TENSOR_CHANGED, TENSOR_MISSING, WEIGHT_UNEXPLAINED
from validator.weights.judge import Ruling, check_weights
from validator.weights.ledger import Class, Entry, FileSizes
from validator.weights.pair import Channels, Label, WeightPair, is_matrix

SMOOTHED = "smoothed"
HINT = "Quantize this source again, and publish the folder as the quantizer wrote it."
MISSING_HINT = "Save the model again. Loaders fill a missing tensor with random values, or refuse the checkpoint."
DOUBT_HINT = "If the quantizer tuned or rewrote the weights, keep its recipe.yaml in the folder and measure accuracy."


def run(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    source = job.reference
    model = job.quantized
    layout = layout_of(model)
    if not source.tensors:
        return StepResult.blocked(StepName.WEIGHTS, "the source has no tensors")
    matching = match_weights(source, model)
    rescaling = find_rescaling(matching, ModelConfig(dict(source.config)), declared=layout.recipe.rescales)
    undecoded = _undecoded_modules(layout, matching)
    comparison = _Comparison(model, layout, rescaling, Dispensable(source), undecoded, matching)

    pairs: list[WeightPair] = []
    settled: list[Ruling] = []
    for match in matching.matches:
        if ruling := comparison.settle(match):
            settled.append(ruling)
        else:
            pairs.append(comparison.pair(match))
    findings = [] if source.gap else comparison.left_over(matching.added)
    result = check_weights(job, pairs, sizes=FileSizes(source.size, model.size), settled=settled, findings=findings)
    if layout.no_decoder:
        return replace(result, reason=layout.no_decoder, incomplete=True)
    if source.gap:
        return replace(result, reason=f"the source is not whole: {source.gap}", incomplete=True)
    return result


def _undecoded_modules(layout: Layout, matching: Matching) -> dict[str, str]:
    """Find the modules that hold tensors under names that are not understood, and say why not."""
    reasons = {parent(weight.name): layout.no_decoder or weight.obstacle for weight in matching.added}
    return {module: reason for module, reason in reasons.items() if reason}


@dataclass(frozen=True)
class _Comparison:
    model: Checkpoint
    layout: Layout
    rescaling: Rescaling
    dispensable: Dispensable
    undecoded: dict[str, str]
    matching: Matching

    def settle(self, match: Match) -> Ruling | None:
        """Rule on a weight that the judge cannot be given, or need not be."""
        stored = match.stored
        if stored is None:
            return self._without_counterpart(match)
        if match.source.obstacle:
            return _ruling(match, Class.UNVERIFIED, f"in the source, {match.source.obstacle}")
        if stored.obstacle:
            return _ruling(match, Class.UNVERIFIED, stored.obstacle)
        if not match.source.value_type.is_float:
            return _compare_buffers(match, stored)
        if self.layout.recipe.rewrite and stored.layer:
            return _ruling(match, Class.UNVERIFIED, self.layout.recipe.rewrite)
        return self._settle_rescaled(match, stored)

    def _settle_rescaled(self, match: Match, stored: Weight) -> Ruling | None:
        if is_rounded_as_gain(match):
            return _ruling(match, Class.EXPLAINED, "rounded as 1 + w")
        if mismatch := self.rescaling.mismatches.get(stored.name):
            finding = rules.RESCALING_MISMATCH.at(match.name, _mismatch_message(mismatch))
            return _ruling(match, Class.WRONG, finding=finding)
        if stored.name not in self.rescaling.norms:
            return None
        if self.rescaling.norms[stored.name]:
            return _ruling(match, Class.EXPLAINED, SMOOTHED)
        doubt = "it was rescaled along with some matrices, but which ones read it is not known for this architecture"
        return _ruling(match, Class.UNVERIFIED, doubt, WEIGHT_UNEXPLAINED.at(match.name, doubt, DOUBT_HINT))

    def _without_counterpart(self, match: Match) -> Ruling:
        if match.source.tensor in self.dispensable:
            return _ruling(match, Class.REMOVED, "loaders do without it")
        if reason := self.model.gap or self.undecoded.get(parent(match.name)):
            return _ruling(match, Class.UNVERIFIED, reason)
        if match.name in self.matching.regrouped:
            return _ruling(match, Class.UNVERIFIED, "the model arranges its experts in a way that is not known")
        if self._may_be_renamed(match.name):
            return _ruling(match, Class.UNVERIFIED, "the tool saves it under a name of its own, or leaves it out")
        place = f"as {describe(match.source.tensor)}" if match.name == match.source.name else f"in {match.source.name}"
        message = f"the source has it {place}, and the model has nothing in its place"
        return _ruling(match, Class.WRONG, finding=TENSOR_MISSING.at(match.name, message, MISSING_HINT))

    def _may_be_renamed(self, name: str) -> bool:
        """Tell a layer that the tool renamed, or a tower that it leaves out, from a tensor that was lost."""
        if not (self.layout.method and self.layout.method.renames_modules):
            return False
        return bool(self.matching.added) or serves_another_modality(name)

    def pair(self, match: Match) -> WeightPair:
        stored = match.stored
        assert stored is not None
        shape = match.expected.shape
        module = parent(match.name)
        is_linear = len(shape) == 2 and not is_embedding(module)
        label = Label(
            layer=module,
            kind="Linear" if is_linear else "",
            scheme=stored.layer.scheme if stored.layer else spelling(stored.tensor.dtype),
            stored_name="" if stored.name == match.name else stored.name,
        )
        pair = WeightPair(
            match.name,
            match.expected,
            match.source.value_type,
            stored.encoded,
            Channels((1, shape[1]), (shape[0], 1)) if is_linear else None,
            rounding=self.layout.recipe.rounding,
            magnitude=match.expected if match.source.layer else None,
            doubt=self._doubt(stored),
            hypotheses=stored.layer.hypotheses if stored.layer else tuple,
            label=label,
            hint=HINT,
            doubt_hint=DOUBT_HINT,
            stored_bits=8 * stored.nbytes,
            source_bytes=_source_bytes(match),
        )
        scalings = self.rescaling.scalings.get(stored.name)
        return _with_scalings(pair, scalings) if scalings else pair

    def _doubt(self, stored: Weight) -> str:
        is_target = is_matrix(stored.shape) and parent(stored.name) not in self.layout.listed
        if self.layout.method and self.layout.method.stores_floats and is_target:
            return "the config says that weights are saved as floats, which may hold rounded values"
        return self.layout.recipe.rewrite

    def left_over(self, added: Sequence[Weight]) -> Iterator[Finding]:
        for weight in added:
            if not self._is_accounted_for(weight):
                message = f"the model has it as {describe(weight.tensor)}, and the source has no such tensor"
                yield rules.TENSOR_LEFT_OVER.at(weight.name, message, severity=Severity.WARNING)

    def _is_accounted_for(self, added: Weight) -> bool:
        if parent(added.name) in self.undecoded or added.name in self.rescaling.divisors:
            return True
        return added.tensor in self.dispensable or _is_zero_bias(added)


def _is_zero_bias(weight: Weight) -> bool:
    """AutoGPTQ gives every layer a bias."""
    return weight.name.endswith(".bias") and weight.is_plain and not any(each.any() for each in weight.tensor.chunks())


def _source_bytes(match: Match) -> int:
    """Give the match's share of the source's float bytes."""
    if not match.source.value_type.is_float and not match.source.obstacle:
        return 0
    return match.source.nbytes * prod(match.expected.shape) // max(1, prod(match.source.shape))


def _ruling(match: Match, verdict: Class, detail: str = "", finding: Finding | None = None) -> Ruling:
    shape = match.expected.shape
    stored = match.stored
    entry = Entry(
        match.name,
        prod(shape),
        _source_bytes(match),
        verdict,
        detail,
        stored_bits=8 * stored.nbytes if stored else 0,
        left_float=bool(stored and stored.is_plain),
        is_matrix=is_matrix(shape),
        layer=parent(match.name),
    )
    return Ruling(entry, finding)


def _compare_buffers(match: Match, stored: Weight) -> Ruling:
    """Compare a tensor of integers, such as a table of positions, which no quantizer has a reason to change."""
    before = match.source.tensor
    if stored.is_plain and stored.shape == before.shape:
        chunks = zip(before.chunks(), stored.tensor.chunks(), strict=True)
        if all(np.array_equal(ours, theirs) for ours, theirs in chunks):
            return _ruling(match, Class.IDENTICAL)
    message = f"it is {describe(stored.tensor)}, with other values than the source's {describe(before)}"
    return _ruling(match, Class.WRONG, finding=TENSOR_CHANGED.at(match.name, message, HINT))


def _with_scalings(pair: WeightPair, scalings: list[Scaling]) -> WeightPair:
    expected = scaled(pair.expected, scalings)
    margin = uncertainty(expected, scalings)
    return replace(pair, expected=expected, magnitude=expected, uncertainty=margin, explanation=SMOOTHED)


def _mismatch_message(mismatch: Mismatch) -> str:
    if not mismatch.feeder_changed:
        cause = f"its columns were rescaled, but {mismatch.feeder}, which feeds it, has the source's values"
    elif not mismatch.reader_changed:
        cause = f"{mismatch.feeder}, which feeds it, was rescaled, but its own columns were not"
    else:
        cause = f"its columns and {mismatch.feeder}, which feeds it, were rescaled by different factors"
    return f"{cause}; that leaves channels off by a factor of {mismatch.ratio:.3g}"
