"""A LoRA file against the PEFT adapter that convert_lora_to_gguf.py made it from.

The converter moves the rows and columns of each change as it moves those of the weight. So the rows of B follow the
weight's rows, and the columns of A its columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import isclose

import numpy as np

from validator.architectures.config import ModelConfig
from validator.architectures.llama_cpp.catalogue import ARCHITECTURES, CONFIRMED, Architecture, converted_to
from validator.architectures.llama_cpp.operations import span
from validator.bridges.gguf.converter.conversion import Conversion, convert, is_of_a_tower
from validator.bridges.gguf.converter.converted import Converted
from validator.bridges.gguf.weights import obstacle
from validator.bridges.parameters import parameters
from validator.formats.gguf.checks.companions import ALPHA, DOWN, UP, adapted_weights
from validator.formats.gguf.checks.weights.tensors import added_tensor, check_tensors
from validator.formats.gguf.expected import Expectation
from validator.formats.gguf.file.reader import EMBEDDING, GgufModel
from validator.formats.safetensors.adapter import Adapter, NotMergeable, Update
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.modules import unwrapped
from validator.formats.safetensors.source import Source
from validator.job import Job
from validator.loaders.transformers import effective_config
from validator.report import Finding, StepName, StepResult, first_few
from validator.rules.conversion import ADAPTER_SCALE_WRONG, HYPERPARAMETER_CHANGED
from validator.steps.metadata import metadata_result
from validator.steps.side_files.differences import quote
from validator.tensors.computed import Computed, Margin
from validator.tensors.dtypes import BFLOAT16, FLOAT16, as_float32
from validator.tensors.lazy import Array, InMemory, Joined, Lazy, Taken
from validator.tensors.tensor import Tensor
from validator.weights.correspond import Correspondence, Line, Unpaired
from validator.weights.pair import Hypothesis
from validator.weights.summary import FileSizes

CONVERT_AGAIN = "Convert the adapter again with a current convert_lora_to_gguf.py, and the right --base."
MERGE_INSTEAD = "A LoRA file cannot hold this. Merge the adapter into its base, and convert the merged model."
NO_ADAPTER = "the file is a LoRA adapter and its source is none; name the folder with adapter_config.json as the source"
NO_BASE = "the adapter's base is not beside it, in the workspace or in the Hub's cache"
# Whoever corrects alpha by hand types a few digits. A change that is 0.1% off is within bfloat16's rounding of it.
SCALE_TOLERANCE = 1e-3


class _Followed:
    """An adapter's changes, by the GGUF names of the weights that they go to."""

    def __init__(self, adapter: Adapter, source: Source, model: GgufModel) -> None:
        """It raises NotMergeable."""
        self.adapter = adapter
        self.base = {} if source.stored.is_adapter else parameters(source.base)
        self.architecture = (model.metadata and model.metadata.architecture) or ""
        self.config = ModelConfig(effective_config(source.config) if self.base else {})
        self.is_known = self.architecture in ARCHITECTURES
        self.updates = {self._stand_in(module, update): update for module, update in adapter.updates.items()}
        changed = {unwrapped(tensor.name) for tensor in self.updates}
        # What the converter does to one tensor can depend on which others there are.
        others = [tensor for name, tensor in self.base.items() if unwrapped(name) not in changed]
        conversion = Conversion(self.config, self.is_known)
        architecture = ARCHITECTURES.get(self.architecture, Architecture())
        convert(conversion, [*self.updates, *others], self.architecture, architecture, _weight_shapes(model))
        self.weights = {
            name: converted
            for name, converted in conversion.tensors.items()
            if all(tensor in self.updates for tensor in converted.sources) and _can_follow(converted)
        }

    def _is_transposed(self, update: Update) -> bool:
        return update.is_embedding or self.adapter.config.has("fan_in_fan_out")

    def _stand_in(self, module: str, update: Update) -> Tensor:
        """Give a tensor with the name and the shape of the weight. Its values are never used."""
        shape = (update.up.shape[0], update.down.shape[1])
        values = InMemory(np.zeros((), np.float32), shape[::-1] if self._is_transposed(update) else shape)
        return Computed(f"{module}.weight", values, Margin)

    @property
    def unfollowed(self) -> list[Update]:
        followed = {tensor for converted in self.weights.values() for tensor in converted.sources}
        return [update for tensor, update in self.updates.items() if tensor not in followed]

    def expectations(self, name: str) -> dict[str, Expectation]:
        converted = self.weights[name]
        updates = [self.updates[tensor] for tensor in converted.sources]
        downs, ups = [each.down for each in updates], [each.up for each in updates]
        if converted.how == "stacked":
            return {name + DOWN: self._expect(downs, _stack(downs)), name + UP: self._expect(ups, _stack(ups))}
        if name == EMBEDDING:  # its rows are looked up by token
            return {name + DOWN: self._expect(downs, downs[0].transposed((1, 0))), name + UP: self._expect(ups, ups[0])}
        rows, columns = (self._order(converted, axis) for axis in (0, 1))
        omission = converted.transform.omission if converted.transform else ""
        return {
            name + DOWN: self._expect(downs, _taken(downs[0], 1, columns), converted.how, omission),
            name + UP: self._expect(ups, _taken(ups[0], 0, rows), converted.how, omission),
        }

    def _order(self, converted: Converted, axis: int) -> Array:
        """List the outputs (axis 0) or the inputs (axis 1) of a layer in the order that the file has them."""
        source = converted.sources[0]
        source_axis = 1 - axis if self._is_transposed(self.updates[source]) else axis
        numbers = np.expand_dims(np.arange(source.shape[source_axis]), 1 - source_axis)
        arranged = converted.arrange(lambda tensor: InMemory(numbers, source.shape))
        return span(arranged, 1 - axis, 0, 1).array().ravel()

    def _expect(self, parts: list[Tensor], values: Lazy, how: str = "", omission: str = "") -> Expectation:
        first = parts[0]
        is_moved = values is not first
        has_omission = is_moved and omission and values.shape == first.shape
        mistakes = [Hypothesis(expected=first, sentence=omission, hint=CONVERT_AGAIN)] if has_omission else []
        how = how if is_moved else ""
        return Expectation(first.name, values, tuple(parts), how, mistakes=mistakes.copy, is_guessed=not self.is_known)


def _can_follow(converted: Converted) -> bool:
    shapes = {source.shape for source in converted.sources}
    if converted.how == "stacked":
        return len(shapes) == 1
    is_one_matrix = len(converted.sources) == 1 and len(converted.values.shape) == 2
    return is_one_matrix and converted.arithmetic is None


def _stack(parts: list[Tensor]) -> Lazy:
    if len({part.shape for part in parts}) > 1:
        raise NotMergeable("the experts of one layer have different ranks")
    return Joined([part.reshaped((1, *part.shape)) for part in parts], 0)


def _taken(matrix: Tensor, axis: int, order: Array) -> Lazy:
    return matrix if np.array_equal(order, np.arange(matrix.shape[axis])) else Taken(matrix, axis, order)


def _weight_shapes(model: GgufModel) -> dict[str, tuple[int, ...]]:
    pairs = {name: (model.tensors.get(name + DOWN), model.tensors.get(name + UP)) for name in adapted_weights(model)}
    return {name: (*up.shape[:-1], down.row_length) for name, (down, up) in pairs.items() if down and up}


def _follow(job: Job[GgufModel, Checkpoint]) -> _Followed | str:
    """Give the adapter's changes, or the reason why they cannot be compared."""
    source = job.reference
    if not isinstance(source, Source) or source.adapter is None:
        return NO_ADAPTER
    if reason := obstacle(job):
        return reason
    try:
        return _Followed(source.adapter, source, job.quantized)
    except NotMergeable as error:
        return f"the source's adapter cannot be followed: {error}"


def check_metadata(job: Job[GgufModel, Checkpoint]) -> StepResult:
    followed = _follow(job)
    if isinstance(followed, str):
        return StepResult.blocked(StepName.METADATA, followed)
    findings = [*_other_architecture(followed), *_wrong_scales(followed, job.quantized)]
    undone = None if followed.base else f"{NO_BASE}, so the architecture was not compared"
    return metadata_result(job.pair, findings, undone)


def _other_architecture(followed: _Followed) -> Iterator[Finding]:
    usual = converted_to(followed.config)
    if usual and followed.architecture in CONFIRMED and followed.architecture not in usual:
        message = (
            f"it is {quote(followed.architecture)}, but the adapter's base is converted to {usual[0]}, "
            "and llama.cpp applies no adapter of another architecture"
        )
        yield HYPERPARAMETER_CHANGED.at("general.architecture", message, CONVERT_AGAIN)


def _wrong_scales(followed: _Followed, model: GgufModel) -> Iterator[Finding]:
    """llama.cpp multiplies each change by alpha over its rank, or by 1 if alpha is 0 or absent."""
    alpha = (model.metadata and model.metadata.number(ALPHA)) or 0
    updates = followed.adapter.updates
    applied = {module: alpha / update.down.shape[0] if alpha else 1 for module, update in updates.items()}
    wrong = [
        name for name, each in updates.items() if not isclose(applied[name], each.scaling, rel_tol=SCALE_TOLERANCE)
    ]
    if not wrong:
        return
    message = (
        f"it is {alpha:g}, so llama.cpp multiplies the change of {first_few(wrong, 2)} by {applied[wrong[0]]:.4g}, "
        f"where PEFT multiplies it by {updates[wrong[0]].scaling:.4g}"
    )
    right, *others = {f"{each.scaling * each.down.shape[0]:.6g}" for each in updates.values()}
    yield ADAPTER_SCALE_WRONG.at(ALPHA, message, MERGE_INSTEAD if others else f"Set {ALPHA} to {right} in the file.")


def check_weights(job: Job[GgufModel, Checkpoint]) -> StepResult:
    followed = _follow(job)
    if isinstance(followed, str):
        return StepResult.blocked(StepName.WEIGHTS, followed)
    model = job.quantized
    try:
        wanted = {name: each for weight in followed.weights for name, each in followed.expectations(weight).items()}
    except NotMergeable as error:
        return StepResult.blocked(StepName.WEIGHTS, f"the source's adapter cannot be followed: {error}")
    expectations = {name: each for name, each in wanted.items() if name in model.tensors}
    is_accounted = followed.is_known and not followed.unfollowed
    spare = [tensor for name, tensor in model.tensors.items() if name not in wanted and name.endswith((DOWN, UP))]
    reason = "the adapter changes no such weight"
    unknown = f"the converter of {quote(followed.architecture)} is not known, so the order of rows was not checked"
    rest = Correspondence(
        absent=[*_lost_changes(followed, wanted, model), *_beyond_lora(followed)],
        added=[
            added_tensor(each, reason) if is_accounted else Unpaired(Line(each.name, each.size, each.nbytes), None)
            for each in spare
        ],
        sizes=FileSizes(followed.adapter.weights.size, model.size),
        gap=None if followed.is_known else unknown,
    )
    return check_tensors(job, expectations, rest)


def _lost_changes(followed: _Followed, wanted: Mapping[str, Expectation], model: GgufModel) -> Iterator[Unpaired]:
    for name, each in wanted.items():
        if name not in model.tensors:
            is_certain = followed.is_known and not model.gap
            reason = f"the adapter has {each.name}, but the file has no tensor for it"
            yield Unpaired(Line(name, each.size, each.nbytes), is_certain or None, reason, CONVERT_AGAIN)
    unknown = "it is not known what the converter makes of it" if followed.base else NO_BASE
    for update in followed.unfollowed:
        reason = "llama.cpp applies no adapter to a tower" if is_of_a_tower(update.down.name) else unknown
        yield from (Unpaired(Line.of(matrix), None, reason) for matrix in (update.down, update.up))


def _beyond_lora(followed: _Followed) -> Iterator[Unpaired]:
    """Rule on what an adapter has besides pairs of matrices. llama.cpp applies none of it, even if the file has it."""
    reason = "the adapter trained it, but llama.cpp applies only the two matrices of each change"
    for update in followed.updates.values():
        extras = filter(None, (update.bias, update.magnitude))
        yield from (Unpaired(Line.of(tensor), True, reason, MERGE_INSTEAD) for tensor in extras)
    base = {unwrapped(name): tensor for name, tensor in followed.base.items()}
    for name, tensor in followed.adapter.replacements.items():
        original = base.get(unwrapped(name))
        if original is None:
            yield Unpaired(Line.of(tensor), None, "there is no tensor of the base to compare it with")
        elif _is_cast_of(tensor, original):
            yield Unpaired(Line.of(tensor), False, "it is a copy of the base's tensor")
        else:
            yield Unpaired(Line.of(tensor), True, reason, MERGE_INSTEAD)


def _is_cast_of(tensor: Tensor, original: Tensor) -> bool:
    """PEFT saves an embedding along with its change, in the type that the base was loaded in."""
    return tensor.shape == original.shape and all(
        np.allclose(as_float32(ours), as_float32(theirs), 2 * BFLOAT16.roundoff, FLOAT16.underflow)
        for ours, theirs in zip(tensor.chunks(), original.chunks(), strict=True)
    )
