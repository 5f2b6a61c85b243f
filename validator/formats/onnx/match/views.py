"""Brings two models to the same stage of optimization, so that their layers can be paired.

Tools inline functions and fold constants before they quantize, each to another extent.
"""

from __future__ import annotations

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph import arithmetic, inlining
from validator.formats.onnx.graph.arithmetic import FoldedConstants
from validator.formats.onnx.match.layers import Layer, Layers
from validator.formats.onnx.match.skeleton import Skeleton

# A model that calls one function for each of its blocks grows with its depth. Past both of these bounds, functions
# call each other without end, and are left as they are.
_MAX_INLINING_GROWTH = 16
_SMALL_MODEL_NODES = 2**16


def comparable_skeletons(source: OnnxModel, quantized: OnnxModel) -> tuple[Skeleton, Skeleton]:
    max_nodes = max(_MAX_INLINING_GROWTH * (len(source.nodes) + len(quantized.nodes)), _SMALL_MODEL_NODES)
    source = inlining.inlined(source, max_nodes)
    quantized = inlining.inlined(quantized, max_nodes)
    return _folded_like(source, quantized), _skeleton(quantized)


def _skeleton(model: OnnxModel) -> Skeleton:
    return Skeleton(model.derived(Layers))


def _folded_like(source: OnnxModel, quantized: OnnxModel) -> Skeleton:
    """Fold the source's arithmetic on constants, but for the operators that still do such in the quantized model."""
    layers = source.derived(Layers)
    if any(_may_fold(layers, layer) for layer in layers.all):
        constants = FoldedConstants(source, keep=_ops_on_constants(quantized))
        if constants.folded_ops:
            return Skeleton(Layers(source, constants))
    return source.derived(_skeleton)  # a source may serve many models


def _may_fold(layers: Layers, layer: Layer) -> bool:
    op, inputs = layers.acts_as(layer.node)
    if op in arithmetic.ONE_TERM:
        return 0 in layer.operands
    return op in arithmetic.OPERATORS and all(map(layers.constants.is_constant, inputs))


def _ops_on_constants(model: OnnxModel) -> set[str]:
    layers = model.derived(Layers)
    candidates = {layers.acts_as(layer.node)[0] for layer in layers.all if _may_fold(layers, layer)}
    if not candidates:
        return set()
    # Quantized operators are never folded, and those with one term only if their sizes are fixed.
    return FoldedConstants(model).folded_ops | (candidates - arithmetic.ONE_TERM)
