"""Finds the first node at which two models diverge, by comparing the inner values that they name alike."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constants
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.formats.onnx.runtime.bench import Bench
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.runtime.unrounded import unround
from validator.runners.arrays import Arrays
from validator.runners.failures import RunFailure
from validator.runners.metrics import Difference
from validator.tensors.lazy import Array

MERGED_INTO_LAYER = traits.CLAMPS | {"BatchNormalization"}
"""Quantizers merge these into the layer before them, which leaves nothing in between to compare."""
# Later layers can amplify a fault, so the search is for one that is 20 dB fainter than at the output.
AMPLIFICATION = 100


class Symptom(NamedTuple):
    """How an output went wrong."""

    output: str
    difference: Difference
    noise: float = 0.0
    """The error, as a share of the power, that sound layers may have."""

    def shows_in(self, reference: Array, other: Array) -> bool | None:
        """Whether an inner value went wrong in the same way; None if the two cannot be compared."""
        at_output = self.difference
        if at_output.shape_mismatch:
            return reference.shape != other.shape
        if reference.shape != other.shape:
            return None
        if reference.dtype.kind in "iu" and reference.size:  # codes, whose zero point is no signal
            mean = reference.mean()
            reference = reference - mean
            other = other - mean
        inner = Difference()
        inner.add(reference, other)
        if at_output.not_finite or inner.not_finite:
            return inner.not_finite > 0
        faintest = min(at_output.share_of_signal(at_output.error), 1) / AMPLIFICATION
        return inner.error > max(faintest, self.noise) * inner.signal


class Divergence(NamedTuple):
    node: Node
    compared: Collection[str]
    """The names of the values that both models have."""

    def uncompared_chain(self) -> list[Node]:
        """Return the node, and those before it along first inputs up to the last value that was compared."""
        chain = [self.node]
        while (value := chain[-1].input(0)) and value.producer and value.name not in self.compared:
            chain.append(value.producer)
        return chain


def computed_values(model: OnnxModel) -> list[str]:
    """Name the values of the main graph that do not follow from stored tensors alone."""
    constants = model.derived(Constants)
    return [name for name, value in model.graph.values.items() if value.producer and not constants.get(value)]


def first_divergence(
    bench: Bench, symptom: Symptom, reference: Draft, other: Draft, names: Mapping[str, str], walked: OnnxModel
) -> Divergence | None:
    """Find the node of `walked` at which the symptom begins. `names` maps values of `reference` to the other's.

    `walked` is one of the two models, and has the names of `reference`.
    Only a difference that reaches the output counts, so one that a later layer undoes, as after equalization, does not.
    """
    sample = bench.samples[symptom.difference.worst_sample]
    try:
        expected = _run_watching(bench, reference, names.keys(), sample)
        found = _run_watching(bench, other, names.values(), sample)
    except RunFailure:
        return None
    offsets = found.offsets()
    differs: dict[str, bool] = {}
    for name, values in expected.items():
        if names.get(name) in offsets:
            shows = symptom.shows_in(values, found.at(offsets[names[name]]))
            if shows is not None:
                differs[name] = shows
    expected.path.unlink()
    found.path.unlink()
    differs[symptom.output] = True
    node = _earliest_cause(walked, differs, symptom.output)
    if node is None:
        return None
    return Divergence(node, differs)


def _run_watching(bench: Bench, draft: Draft, names: Collection[str], sample: Arrays) -> Arrays:
    bench.runtime.load(draft.write(names))
    return bench.runtime.run(sample)


def _earliest_cause(model: OnnxModel, differs: Mapping[str, bool], output: str) -> Node | None:
    """Follow differing values back from the output. One that was not compared differs if its node's inputs do."""
    nodes = [node for node in model.derived(sorted_nodes) if node.graph is model.graph]
    cause_positions: dict[Value | None, int] = {}
    for position, node in enumerate(nodes):
        inner_inputs = [value for graph in node.subgraphs for child in graph.walk() for value in child.inputs]
        causes = [cause_positions[value] for value in (*node.inputs, *inner_inputs) if value in cause_positions]
        for value in filter(None, node.outputs):
            if differs.get(value.name, bool(causes)):
                cause_positions[value] = min(causes, default=position)
    found = cause_positions.get(model.graph.values.get(output))
    if found is None:
        return None
    return nodes[found]


def layer_in_source(bench: Bench, symptom: Symptom, reference: Draft, *, keep_rounding: bool) -> Node | None:
    """Find the layer at which the quantized model diverges from `reference`, which is a draft of the source."""
    try:
        other = unround(bench.draft(bench.quantized), bench.source, only=() if keep_rounding else None)
    except DECODE_ERRORS:
        return None
    in_quantized = {name: name for name in computed_values(bench.quantized)}
    in_quantized |= {activation.origin.name: activation.floats for activation in reversed(other.activations)}
    names = {name: in_quantized[name] for name in computed_values(reference.model) if name in in_quantized}
    found = first_divergence(bench, symptom, reference, other.draft, names, reference.model)
    if found is None:
        return None
    chain = found.uncompared_chain()
    return next((node for node in chain if node.op not in MERGED_INTO_LAYER), chain[-1])
