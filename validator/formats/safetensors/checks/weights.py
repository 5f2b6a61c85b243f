"""The route from a checkpoint to a quantized one: weights are matched by name."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from validator.architectures.biases import switch_of
from validator.architectures.config import ModelConfig, Setting
from validator.architectures.families import family_of
from validator.architectures.links import LAST_MATRICES, links_of
from validator.architectures.roles import is_embedding, leaf, parent, serves_another_modality
from validator.formats.safetensors.dispensable import Dispensable
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.file.header import describe, spelling
from validator.formats.safetensors.layout import Layout, layout_of
from validator.formats.safetensors.match.by_name import match_weights
from validator.formats.safetensors.match.gains import is_rounded_as_gain
from validator.formats.safetensors.match.types import Match, Matching
from validator.formats.safetensors.weight import Weight
from validator.job import Job
from validator.report import StepName, StepResult
from validator.rules.safetensors import TENSOR_LEFT_OVER
from validator.rules.weights import TENSOR_CHANGED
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
    source = job.reference
    model = job.quantized
    layout = layout_of(model)
    matching = match_weights(source, model)
    dispensable = Dispensable(source)
    divisors = _activation_divisors(matching)
    # Why a module's tensors are not understood, if they are not.
    undecoded = {parent(weight.name): layout.no_decoder or weight.obstacle for weight in matching.added}
    pairs: list[WeightPair] = []
    absent: list[Unpaired] = []
    for match in matching.matches:
        stored = match.stored
        if stored is None and match.source.tensor in dispensable:
            absent.append(Unpaired(_line(match), False, "loaders do without it"))
        elif stored is None:
            absent.append(_rule_on_absent(match, matching, layout, model.gap or undecoded.get(parent(match.name))))
        elif obstacle := f"in the source, {match.source.obstacle}" if match.source.obstacle else stored.obstacle:
            absent.append(Unpaired(_line(match), None, obstacle))
        elif match.dtype.is_float:
            pairs.append(_pair(match, stored, layout, divisors.get(stored.name)))
        elif _has_same_integers(stored, match.source):
            pairs.append(WeightPair(match.name, stored.tensor, stored.tensor.dtype, stored.encoded))
        else:
            after, before = describe(stored.tensor), describe(match.source.tensor)
            message = f"it is {after}, with other values than the source's {before}"
            absent.append(Unpaired(_line(match), True, message, HINT, TENSOR_CHANGED))

    applied = {divisor.name for divisor in divisors.values()}
    spare = (each for each in matching.added if not (undecoded[parent(each.name)] or each.name in applied))
    added = (_rule_on_added(each, model) for each in spare if each.tensor not in dispensable and not _adds_zero(each))
    config = ModelConfig(dict(source.config))
    declared = ModelConfig(dict(model.config))
    found = Correspondence(
        pairs=[Counterpart.of(pair) for pair in pairs],
        absent=absent,
        added=[] if source.gap else list(added),
        sizes=FileSizes(source.size, model.size),
        quantizer=Quantizer(rescales=layout.recipe.rescales, rewrite=layout.recipe.rewrite),
        links=partial(by_name, partial(links_of, config=config)),
        gain_offsets=family_of(config).gain_offsets,
        feed_forward_widths={declared.count(Setting.FEED_FORWARD_SIZE), declared.count(Setting.EXPERT_SIZE)},
        gap=layout.no_decoder or (source.gap and f"the source is not whole: {source.gap}"),
    )
    return check_weights(job, found)


def _pair(match: Match, stored: Weight, layout: Layout, divisor: Weight | None) -> WeightPair:
    module = parent(match.name)
    is_linear = len(match.shape) == 2 and not is_embedding(module)
    is_rounded_float = layout.method and layout.method.stores_floats and is_matrix(match.shape)
    scheme = stored.layer.scheme if stored.layer else spelling(stored.tensor.dtype)
    pair = match.beside(
        stored.encoded,
        channels=channels_of(match.shape) if is_linear else None,
        rounding=layout.recipe.rounding,
        doubt=_SAVED_AS_FLOATS if is_rounded_float and parent(stored.name) not in layout.listed else None,
        hypotheses=stored.layer.hypotheses if stored.layer else tuple,
        label=Label(module, "Linear" if is_linear else "", scheme, stored.name, hint=HINT, doubt_hint=DOUBT_HINT),
        stored_bits=8 * stored.nbytes,
    )
    if is_rounded_as_gain(match):
        return pair.expecting(stored.tensor, "rounded as 1 + w")
    if divisor:
        tolerance = np.full(divisor.shape, divisor.tensor.dtype.roundoff, np.float32)
        return rescaled(pair, [Scaling(divisor.tensor.array().astype(np.float32), tolerance)])
    return pair


def _activation_divisors(matching: Matching) -> dict[str, Weight]:
    """Where GELU stands between two matrices, AutoAWQ divides its result by a tensor `scales` of its own.

    Give each by the name of the second matrix.
    """
    scales = (each for each in matching.added if leaf(each.name) == "scales" and each.is_plain and len(each.shape) == 1)
    found = {f"{parent(parent(each.name))}.{name}.weight": each for each in scales for name in LAST_MATRICES}
    inputs = {match.stored.name: match.shape[1:] for match in matching.matches if match.stored} if found else {}
    return {name: each for name, each in found.items() if inputs.get(name) == each.shape}


def _has_same_integers(stored: Weight, source: Weight) -> bool:
    """No quantizer has a reason to change a tensor of integers, such as a table of positions."""
    is_alike = stored.is_plain and stored.shape == source.tensor.shape
    return is_alike and all(map(np.array_equal, source.tensor.chunks(), stored.tensor.chunks()))


def _rule_on_absent(match: Match, matching: Matching, layout: Layout, obstacle: str | None) -> Unpaired:
    line = _line(match)
    if obstacle:
        return Unpaired(line, None, obstacle)
    if match.name in matching.regrouped:
        return Unpaired(line, None, "the model arranges its experts in a way that is not known")
    if layout.method and layout.method.renames_modules and (matching.added or serves_another_modality(match.name)):
        return Unpaired(line, None, "the tool saves it under a name of its own, or leaves it out")
    place = f"as {describe(match.source.tensor)}" if match.name == match.source.name else f"in {match.source.name}"
    return Unpaired(line, True, f"the source has it {place}, and the model has nothing in its place", MISSING_HINT)


def _adds_zero(weight: Weight) -> bool:
    """AutoGPTQ gives every layer a bias."""
    return weight.name.endswith(".bias") and weight.is_plain and weight.tensor.is_all(0)


def _rule_on_added(weight: Weight, model: Checkpoint) -> Unpaired:
    """transformers drops a tensor that it has no place for, and another loader may not, so few are known to matter."""
    line = replace(Line.of(weight.tensor), name=weight.name)
    message = f"the model has it as {describe(weight.tensor)}, and the source has no such tensor"
    if switch := switch_of(weight.name, model.config):
        return Unpaired(line, True, f"{message}; `{switch}` makes transformers add it", HINT, TENSOR_LEFT_OVER)
    return Unpaired(line, None, message, rule=TENSOR_LEFT_OVER)


def _line(match: Match) -> Line:
    nbytes = match.nbytes if match.dtype.is_float or match.source.obstacle else 0
    line = replace(Line.of(match), source_bytes=nbytes, layer=parent(match.name))
    stored = match.stored
    return replace(line, stored_bits=8 * stored.nbytes, left_float=stored.is_plain) if stored else line
