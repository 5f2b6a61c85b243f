"""Finds the first layer at which two models part, by comparing the inner values that they name alike."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.outputs.bench import Bench
from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constants
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.formats.onnx.runtime.metrics import Gap
from validator.formats.onnx.runtime.process import RunFailure
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.runtime.unrounded import unround
from validator.tensors.lazy import Array

_TRAILING = ("Relu", "Clip", "BatchNormalization")


class Symptom(NamedTuple):
    output: str
    gap: Gap
    noise: float = 0.0
    """The error, as a share of the power, that sound layers may have."""

    def shows_in(self, reference: Array, other: Array) -> bool | None:
        """None if the two cannot be compared."""
        if self.gap.misshapen or reference.shape != other.shape:
            return reference.shape != other.shape if self.gap.misshapen else None
        if reference.dtype.kind in "iu" and reference.size:  # codes, whose zero point is no signal
            reference, other = reference - reference.mean(), other - reference.mean()
        inner = Gap()
        inner.add(reference, other)
        if self.gap.not_finite or inner.not_finite:
            return inner.not_finite > 0
        # Later layers can amplify a fault, so look for one that is 20 dB fainter than at the output.
        share = min(self.gap.error / (self.gap.signal or np.inf), 1) / 100
        return inner.error > max(share, self.noise) * inner.signal


class Parting(NamedTuple):
    node: Node
    compared: Collection[str]
    """The names of the values that both models have."""


def computed(model: OnnxModel) -> list[str]:
    """The values of the main graph that do not follow from stored tensors alone."""
    constants = model.derived(Constants)
    return [name for name, value in model.graph.values.items() if value.producer and not constants.get(value)]


def parting(
    bench: Bench, symptom: Symptom, walked: OnnxModel, reference: Draft, other: Draft, names: Mapping[str, str]
) -> Parting | None:
    """`names` maps values of the reference to the other's. The node is one of `walked`, which has the former's names.

    Only a difference that reaches the output counts, so one that a later layer undoes, as after equalization, does not.
    """
    runtime, sample = bench.runtime, bench.samples[symptom.gap.worst_sample]
    try:
        results = []
        for draft, watch in ((reference, names.keys()), (other, names.values())):
            runtime.load(draft.write(watch))
            results.append(runtime.run(sample))
    except RunFailure:
        return None
    theirs = results[1].offsets()
    differs: dict[str, bool] = {}
    for name, ours in results[0].items():
        shows = symptom.shows_in(ours, results[1].at(theirs[names[name]])) if names.get(name) in theirs else None
        if shows is not None:
            differs[name] = shows
    for result in results:
        result.path.unlink()
    differs[symptom.output] = True
    node = _first(walked, differs, symptom.output)
    return Parting(node, differs) if node else None


def _first(model: OnnxModel, differs: Mapping[str, bool], output: str) -> Node | None:
    causes: dict[Value | None, tuple[int, Node]] = {}
    for position, node in enumerate(model.derived(sorted_nodes)):
        if node.graph is model.graph:
            inner = [value for graph in node.subgraphs for child in graph.walk() for value in child.inputs]
            earlier = [causes[value] for value in (*node.inputs, *inner) if value in causes]
            for value in filter(None, node.outputs):
                if differs.get(value.name, bool(earlier)):
                    causes[value] = min(earlier, key=lambda cause: cause[0], default=(position, node))
    found = causes.get(model.graph.values.get(output))
    return found and found[1]


def from_source(bench: Bench, symptom: Symptom, reference: Draft, rounded: bool) -> Node | None:
    """The layer of the source at which the quantized model, with or without its rounding, parts from `reference`."""
    try:
        other = unround(bench.quantized, bench.source, bench.runtime.new_path(), () if rounded else None)
    except DECODE_ERRORS:
        return None
    shared = set(computed(bench.quantized))
    aliases = {gauge.origin.name: gauge.floats for gauge in reversed(other.gauges)}
    names = {name: aliases.get(name, name) for name in computed(bench.source) if name in aliases or name in shared}
    found = parting(bench, symptom, bench.source, reference, other.draft, names)
    if found is None:
        return None
    # Quantizers merge a layer with the normalization and the Relu after it, which leaves nothing between to compare.
    node = found.node
    while node.op in _TRAILING and (value := node.input(0)) and value.producer and value.name not in found.compared:
        node = value.producer
    return node


def said(node: Node | None) -> str:
    return f"; the models first part at {node.label} ({node.op})" if node else ""
