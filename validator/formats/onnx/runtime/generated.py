"""Made-up inputs that a model can make sense of, going by its graph and the names of its inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.graph.ranges import Range, fixed_range
from validator.formats.onnx.runtime.input_shapes import ShapeChooser, Sizes
from validator.formats.onnx.runtime.inputs import required_inputs
from validator.formats.onnx.schemes import sites
from validator.runners.samples import Input, Sample
from validator.runners.side_files import Dimensions
from validator.tensors import dtypes
from validator.tensors.lazy import Array, Shape

MAX_ELEMENTS = 2**28
# Tried in turn until the source runs. Exports often hold for one batch size, one image size, an empty cache or a
# single new token only, and a waveform has to outlast the first convolution.
SIZES = (
    Sizes(batch=2, sequence=16, past=4, side=64),
    Sizes(batch=1, sequence=8, past=0, side=224),
    Sizes(batch=1, sequence=1, past=4, side=32),
    Sizes(batch=1, sequence=4096, past=0, side=256),
)
# A range that was calibrated on normal values spans about this many standard deviations.
RANGE_IN_DEVIATIONS = 8
_CARRIERS = traits.KEEP_VALUES | traits.REPEATS | {"Slice"}
# For an operator and the input that takes indices, the input that holds the table.
_TABLE_INPUTS = {
    ("Gather", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
}


class CannotGenerate(Exception):
    """The message says which input is the obstacle."""


class Generator:
    def __init__(self, source: OnnxModel, quantized: OnnxModel, dims: Mapping[str, int], stated: Dimensions) -> None:
        """`dims` sets the length of named axes."""
        self.source = source
        self.inputs = required_inputs(source)
        self.stated = stated
        self._quantized = quantized
        self._dims = dims

    @property
    def has_fused_attention(self) -> bool:
        return any("Attention" in node.op for model in (self.source, self._quantized) for node in model.nodes)

    def use_frozen_shapes(self) -> None:
        """Fit the samples to the axes that the quantized model has fixed."""
        frozen = {wanted.name: wanted.shape for wanted in required_inputs(self._quantized)}
        self.inputs = [wanted._replace(shape=frozen.get(wanted.name, wanted.shape)) for wanted in self.inputs]

    def sample(self, index: int, sizes: Sizes, *, may_pad: bool = True) -> Sample:
        """Make the sample with this number. Odd ones pad their masks and turn flags off, as an empty cache does."""
        shapes = ShapeChooser(self.source, sizes, self._dims, self.stated).choose(self.inputs)
        if sum(map(prod, shapes.values())) > MAX_ELEMENTS:
            raise CannotGenerate(f"the inputs would have more than {MAX_ELEMENTS:,} values")
        caches = [shapes[wanted.name] for wanted in self.inputs if wanted.is_own_cache]
        sizes = sizes._replace(past=max((shape[-2] for shape in caches), default=0))
        is_odd = index % 2 == 1
        rng = np.random.default_rng(index)
        sample = {}
        for wanted in self.inputs:
            if wanted.dtype is dtypes.STRING or wanted.shape is None:
                raise CannotGenerate(f"the input {wanted.name} is text, or has no stated shape")
            shape = shapes[wanted.name]
            if wanted.is_mask and shape:
                values = _mask(wanted, shape, is_padded=is_odd and may_pad)
            else:
                is_on = not is_odd and not (wanted.is_cache and caches and sizes.past == 0)
                values = self._values(wanted, shape, sizes, rng, flag=is_on)
            sample[wanted.name] = np.asarray(values, wanted.numpy_type)
        return sample

    def _values(self, wanted: Input, shape: Shape, sizes: Sizes, rng: np.random.Generator, *, flag: bool) -> Array:
        if wanted.dtype.is_float:
            return self._floats(wanted, shape, rng)
        if wanted.dtype is not dtypes.BOOL and (values := self._integers(wanted, shape, sizes, rng)) is not None:
            return values
        if prod(shape) == 1:
            return np.full(shape, flag)
        if wanted.dtype is dtypes.BOOL:
            return rng.random(shape) < 0.5
        return rng.integers(0, 2, shape)

    def _floats(self, wanted: Input, shape: Shape, rng: np.random.Generator) -> Array:
        """Draw normal values, inside the quantized model's range for the input if it has one."""
        values = rng.standard_normal(shape, np.float32)
        if _is_control(wanted):
            return np.ones(shape)
        calibrated = self._calibrated_range(wanted)
        if calibrated is None:
            return values
        width = calibrated.high - calibrated.low
        mean = (calibrated.low + calibrated.high) / 2
        if abs(mean) <= width / 4:  # a range about zero is lopsided only by chance
            mean = 0
        return np.clip(mean + values * width / RANGE_IN_DEVIATIONS, calibrated.low, calibrated.high)

    def _calibrated_range(self, wanted: Input) -> Range | None:
        known = self._quantized.derived(sites)
        for node, value in _readers(self._quantized.graph.values.get(wanted.name)):
            if node.input(0) is not value:
                continue
            for site in known.get(node, ()):
                fixed = fixed_range(site, self._quantized) if site.writes else None
                if fixed and not fixed.grid.dtype.is_wide_float:  # those have a range, but no calibration
                    return fixed
        return None

    def _integers(self, wanted: Input, shape: Shape, sizes: Sizes, rng: np.random.Generator) -> Array | None:
        """Make positions, indices, lengths or pixels; None if the input seems to be none of these."""
        name = wanted.name.lower()
        rows = table_rows(self.source, wanted)
        lowest, highest = map(int, wanted.dtype.range)
        if "pos" in name and shape:
            positions = np.arange(sizes.past, sizes.past + shape[-1])
            return np.broadcast_to(positions % (rows or 2**31), shape)
        if rows:
            return rng.integers(0, min(rows, highest + 1), shape)
        if "len" in name:
            return np.full(shape, sizes.sequence)
        if wanted.dtype.bits == 8 and len(shape) > 2:
            return rng.integers(lowest, highest + 1, shape)
        return None


def table_rows(model: OnnxModel, wanted: Input) -> int:
    """Return the length of the shortest table that an input indexes, or 0."""
    lengths = []
    for node, value in _readers(model.graph.values[wanted.name]):
        table_slot = _TABLE_INPUTS.get((node.op, node.inputs.index(value)))
        table = model.derived(Constants).get(node.input(table_slot))
        axis = node.integer("axis", 0)
        if table and -len(table.shape) <= axis < len(table.shape):
            lengths.append(table.shape[axis])
    return min(lengths, default=0)


def _is_control(wanted: Input) -> bool:
    """Whether it is a few factors that steer a model, such as a voice's speed. Those must be positive."""
    is_named_so = any(word in wanted.name.lower() for word in ("scale", "speed", "temperature"))
    return is_named_so and wanted.rank <= 1


def _readers(start: Value | None) -> Iterator[tuple[Node, Value]]:
    """Yield the nodes that read a value, as it is or rearranged, each with the input that it arrives as."""
    pending = list(filter(None, [start]))
    seen = set(pending)
    while pending:
        value = pending.pop()
        for node in value.consumers:
            yield node, value
            carries_it = node.op in _CARRIERS and node.input(0) is value
            if carries_it and node.output and node.output not in seen:
                seen.add(node.output)
                pending.append(node.output)


def _mask(wanted: Input, shape: Shape, *, is_padded: bool) -> Array:
    """Every row attends to something: a row of nothing but padding makes NaN in sound models."""
    attends = np.ones(shape, bool)
    if is_padded and attends.size:
        last_row = attends[-1] if len(shape) > 1 else attends
        last_row[..., shape[-1] - shape[-1] // 4 :] = False
    return as_mask(wanted, attends)


def as_mask(wanted: Input, attends: Array) -> Array:
    """A mask is true at the tokens to attend to, but PyTorch's `key_padding_mask` at those to leave out."""
    if "padding" in wanted.name.lower() and wanted.dtype is dtypes.BOOL:
        return ~attends
    return attends
