"""Runs the quantized model without the rounding of its activations, and measures how they sit in their ranges."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.runtime.bench import Bench, Run
from validator.formats.onnx.runtime.unrounded import Activation, Unrounded, unround
from validator.formats.onnx.schemes.producer import Producer, producer_of
from validator.runners.arrays import Arrays
from validator.runners.failures import RunFailure
from validator.runners.metrics import RangeUsage

# What Quark's options for NPUs and for equalization replace, and by what.
_QUARK_SUBSTITUTES = {"Sigmoid": "HardSigmoid", "Clip": "Relu", "Softmax": "Floor"}


class MeasuredRange(NamedTuple):
    activation: Activation
    usage: RangeUsage


class UnroundedRun(NamedTuple):
    outputs: Run
    """The quantized model's own, if the rounding could not be taken out."""
    ranges: list[MeasuredRange]
    caveats: list[str]
    """Why the outputs are not exactly those of a model that does not round."""
    may_lack_clamp: bool = False


def run_unrounded(bench: Bench, quantized: Run) -> UnroundedRun:
    caveats = []
    may_lack_clamp = False
    if bench.source and (substitute := _quark_substitute(bench.source, bench.quantized)):
        caveats.append(f"Quark put {substitute} in the place of another function, as some of its options do")
    try:
        model = unround(bench.draft(bench.quantized), bench.source)
        may_lack_clamp = model.may_lack_clamp
        if model.still_rounding:
            caveats.append(f"the rounding at {model.still_rounding[0].label} cannot be taken out")
        if not model.is_changed:
            return UnroundedRun(quantized, [], caveats, may_lack_clamp)
        outputs, ranges = _run_measuring(bench, model)
        if not any(difference.not_finite for difference in bench.differences(quantized, outputs).values()):
            return UnroundedRun(outputs, ranges, caveats, may_lack_clamp)
        caveats.append("without its rounding the model gives NaN or infinity")
    except (RunFailure, *DECODE_ERRORS) as error:
        caveats.append(f"the model cannot be run without its rounding: {error}")
    return UnroundedRun(quantized, [], caveats, may_lack_clamp)


def _run_measuring(bench: Bench, model: Unrounded) -> tuple[Run, list[MeasuredRange]]:
    """In the unrounded model, each range meets values that no earlier range has harmed."""
    ranges = {activation.steps: MeasuredRange(activation, _no_usage(activation)) for activation in model.activations}
    bench.runtime.load(model.draft.write(watch=ranges))
    run = []
    for sample in bench.samples:
        result = bench.runtime.run(sample)
        outputs = {}
        for name, array in result.items():
            if name in ranges:
                ranges[name].usage.add(array)
            else:
                outputs[name] = array
        run.append(Arrays.write(result.path, outputs))
    return run, [measured for measured in ranges.values() if measured.usage.count]


def _no_usage(activation: Activation) -> RangeUsage:
    fixed = activation.range
    return RangeUsage(fixed.low_steps, fixed.high_steps, finest_step=float(fixed.grid.gap(np.zeros(1))[0]))


def _quark_substitute(source: OnnxModel, quantized: OnnxModel) -> str | None:
    if producer_of(quantized) is not Producer.QUARK:
        return None
    before = Counter(node.op for node in source.nodes)
    after = Counter(node.op for node in quantized.nodes)
    for original, substitute in _QUARK_SUBSTITUTES.items():
        if after[original] < before[original] and after[substitute] > before[substitute]:
            return substitute
    return None
