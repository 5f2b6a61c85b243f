"""The route from a checkpoint to a quantized one: weights are matched by name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from validator.architectures.config import ModelConfig, Setting
from validator.architectures.families import family_of
from validator.architectures.links import LAST_MATRICES, links_of
from validator.architectures.roles import is_embedding, leaf, parent, serves_another_modality
from validator.formats.safetensors.dispensable import Dispensable
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.file.header import describe, spelling
from validator.formats.safetensors.layout import layout_of
from validator.formats.safetensors.match.by_name import match_weights
from validator.formats.safetensors.match.gains import is_rounded_as_gain
from validator.formats.safetensors.match.types import Match
from validator.formats.safetensors.weight import Weight
from validator.job import Job
from validator.report import StepName, StepResult
from validator.rules.safetensors import TENSOR_LEFT_OVER
from validator.rules.weights import TENSOR_CHANGED
from validator.tensors.encoded import Encoded
from validator.weights.correspond import Correspondence, Counterpart, Line, Quantizer, Unpaired
from validator.weights.excuse import Excuse, Grounds
from validator.weights.links import by_name
from validator.weights.pair import Label, WeightPair, channels_of, is_matrix
from validator.weights.scaling import Scaling, rescaled
from validator.weights.step import check_weights
from validator.weights.summary import FileSizes

HINT = "Quantize this source again, and publish the folder as the quantizer wrote it."
MISSING_HINT = "Save the model again. Loaders fill a missing tensor with random values, or refuse the checkpoint."
DOUBT_HINT = "If the quantizer tuned or rewrote the weights, keep its recipe.yaml in the folder and measure accuracy."

_SAVED_AS_FLOATS = Excuse(
    Grounds.REWRITE, "the config says that weights are saved as floats, which may hold rounded values"
)


def run(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    if not job.reference.tensors:
        return StepResult.blocked(StepName.WEIGHTS, "the source has no tensors")
    return check_weights(job, correspond(job))


def correspond(job: Job[Checkpoint, Checkpoint]) -> Correspondence:
    source = job.reference
    model = job.quantized
    route = _Route(source, model)
    found = [route.follow(match) for match in route.matching.matches]
    layout = route.layout
    config = ModelConfig(dict(source.config))
    declared = ModelConfig(dict(model.config))
    return Correspondence(
        pairs=[each for each in found if isinstance(each, Counterpart)],
        absent=[each for each in found if isinstance(each, Unpaired)],
        added=[] if source.gap else list(route.added()),
        sizes=FileSizes(source.size, model.size),
        quantizer=Quantizer(rescales=layout.recipe.rescales, rewrite=layout.recipe.rewrite),
        links=partial(by_name, partial(links_of, config=config)),
        gain_offsets=family_of(config).gain_offsets,
        feed_forward_widths={declared.count(Setting.FEED_FORWARD_SIZE), declared.count(Setting.EXPERT_SIZE)},
        gap=layout.no_decoder or (source.gap and f"the source is not whole: {source.gap}"),
    )


class _Route:
    def __init__(self, source: Checkpoint, model: Checkpoint) -> None:
        self.model = model
        self.layout = layout_of(model)
        self.matching = match_weights(source, model)
        self.dispensable = Dispensable(source)
        added = self.matching.added
        reasons = {parent(weight.name): self.layout.no_decoder or weight.obstacle for weight in added}
        self.undecoded = {module: reason for module, reason in reasons.items() if reason}
        """The modules that hold tensors under names that are not understood, and why they are not."""
        self.divisors = dict(_activation_divisors(added))
        self.applied: set[str] = set()

    def follow(self, match: Match) -> Counterpart | Unpaired:
        stored = match.stored
        if stored is None:
            return self._without_counterpart(match)
        if match.source.obstacle:
            return Unpaired(_line(match), None, f"in the source, {match.source.obstacle}")
        if stored.obstacle:
            return Unpaired(_line(match), None, stored.obstacle)
        if not match.source.value_type.is_float:
            return _compare_buffers(match, stored)
        pair = self._pair(match, stored)
        if is_rounded_as_gain(match):
            pair = pair.expecting(stored.tensor, "rounded as 1 + w")
        divisor = self.divisors.get(stored.name)
        if divisor and divisor.shape == match.shape[1:]:
            self.applied.add(divisor.name)
            tolerance = np.full(divisor.shape, divisor.tensor.dtype.roundoff, np.float32)
            pair = rescaled(pair, [Scaling(divisor.tensor.array().astype(np.float32), tolerance)])
        return Counterpart.of(pair)

    def _without_counterpart(self, match: Match) -> Unpaired:
        line = _line(match)
        if match.source.tensor in self.dispensable:
            return Unpaired(line, False, "loaders do without it")
        if reason := self.model.gap or self.undecoded.get(parent(match.name)):
            return Unpaired(line, None, reason)
        if match.name in self.matching.regrouped:
            return Unpaired(line, None, "the model arranges its experts in a way that is not known")
        if self._may_be_renamed(match.name):
            return Unpaired(line, None, "the tool saves it under a name of its own, or leaves it out")
        place = f"as {describe(match.source.tensor)}" if match.name == match.source.name else f"in {match.source.name}"
        return Unpaired(line, True, f"the source has it {place}, and the model has nothing in its place", MISSING_HINT)

    def _may_be_renamed(self, name: str) -> bool:
        """Tell a layer that the tool renamed, or a tower that it leaves out, from a tensor that was lost."""
        if not (self.layout.method and self.layout.method.renames_modules):
            return False
        return bool(self.matching.added) or serves_another_modality(name)

    def _pair(self, match: Match, stored: Weight) -> WeightPair:
        shape = match.shape
        module = parent(match.name)
        is_linear = len(shape) == 2 and not is_embedding(module)
        label = Label(
            layer=module,
            kind="Linear" if is_linear else "",
            scheme=stored.layer.scheme if stored.layer else spelling(stored.tensor.dtype),
            stored_name="" if stored.name == match.name else stored.name,
            hint=HINT,
            doubt_hint=DOUBT_HINT,
        )
        method = self.layout.method
        is_rounded_float = method and method.stores_floats and is_matrix(shape)
        return match.beside(
            stored.encoded,
            channels=channels_of(shape) if is_linear else None,
            rounding=self.layout.recipe.rounding,
            doubt=_SAVED_AS_FLOATS if is_rounded_float and parent(stored.name) not in self.layout.listed else None,
            hypotheses=stored.layer.hypotheses if stored.layer else tuple,
            label=label,
            stored_bits=8 * stored.nbytes,
        )

    def added(self) -> Iterator[Unpaired]:
        """Whether a loader applies such a tensor depends on the quantizer's own layers, so that is left open."""
        for weight in self.matching.added:
            if parent(weight.name) in self.undecoded or weight.name in self.applied:
                continue
            if weight.tensor not in self.dispensable and not _is_zero_bias(weight):
                message = f"the model has it as {describe(weight.tensor)}, and the source has no such tensor"
                yield Unpaired(replace(Line.of(weight.tensor), name=weight.name), None, message, rule=TENSOR_LEFT_OVER)


def _activation_divisors(added: list[Weight]) -> Iterator[tuple[str, Weight]]:
    """Where GELU stands between two matrices, AutoAWQ divides its result by a tensor `scales` of its own.

    Yield it with each name that the second matrix may have.
    """
    for weight in added:
        if leaf(weight.name) == "scales" and weight.is_plain and len(weight.shape) == 1:
            yield from ((f"{parent(parent(weight.name))}.{name}.weight", weight) for name in LAST_MATRICES)


def _is_zero_bias(weight: Weight) -> bool:
    """AutoGPTQ gives every layer a bias."""
    return weight.name.endswith(".bias") and weight.is_plain and not any(each.any() for each in weight.tensor.chunks())


def _line(match: Match) -> Line:
    shape = match.shape
    stored = match.stored
    return Line(
        match.name,
        prod(shape),
        match.nbytes if match.dtype.is_float or match.source.obstacle else 0,
        is_matrix(shape),
        stored_bits=8 * stored.nbytes if stored else 0,
        left_float=bool(stored and stored.is_plain),
        layer=parent(match.name),
    )


def _compare_buffers(match: Match, stored: Weight) -> Counterpart | Unpaired:
    """Compare a tensor of integers, such as a table of positions, which no quantizer has a reason to change."""
    before = match.source.tensor
    after = stored.tensor
    if stored.is_plain and stored.shape == before.shape:
        chunks = zip(before.chunks(), after.chunks(), strict=True)
        if all(np.array_equal(ours, theirs) for ours, theirs in chunks):
            return Counterpart.of(WeightPair(match.name, after, after.dtype, Encoded.plain(after)))
    message = f"it is {describe(after)}, with other values than the source's {describe(before)}"
    return Unpaired(_line(match), True, message, HINT, TENSOR_CHANGED)
