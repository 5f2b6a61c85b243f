"""The settings of an export's fused attention, against those that transformers takes from config.json."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from validator.architectures.attention import Attention, Rotary, attention_by_layer
from validator.architectures.config import ModelConfig, Setting
from validator.formats.onnx.file.model import Graph, Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.match.layers import Layers
from validator.report import Finding
from validator.rules.conversion import HYPERPARAMETER_CHANGED
from validator.tensors.dtypes import BFLOAT16

FUSED_ATTENTIONS = traits.ATTENTIONS | {"QAttention"}
# From a projection to its attention lie a bias, a norm, reshapes and rotary arithmetic: 40 nodes at most.
_MAX_NODES_FROM_PROJECTION = 64
_BIAS_OF_SCORES = 10
# Relative. An exporter may have held the number in bfloat16.
_ROUNDING = 2 * BFLOAT16.roundoff


class _Difference(NamedTuple):
    setting: str
    found: str
    expected: str


def check_attention(layers: Layers, config: ModelConfig) -> Iterator[Finding]:
    """Report each setting once, at the first node that has it wrong."""
    wrong: dict[str, list[tuple[Node, _Difference]]] = {}
    for node, expected in attentions(layers, config):
        for difference in _differences(node, expected, _before(node, layers), layers, config):
            wrong.setdefault(difference.setting, []).append((node, difference))
    for setting, places in wrong.items():
        node, difference = places[0]
        message = f"its {setting} is {difference.found}, but config.json gives {difference.expected}"
        if len(places) > 1:
            message += f"; the {setting} is wrong in {len(places):,} layers"
        yield HYPERPARAMETER_CHANGED.at(node.label, message, related=[node.label for node, _ in places])


def attentions(layers: Layers, config: ModelConfig) -> Iterator[tuple[Node, Attention]]:
    """Yield each fused attention whose layer is known, with what that layer does in transformers.

    Each branch of a merged decoder has all layers. In a part of a model, they can be told only if they are all alike.
    """
    expected = attention_by_layer(config)
    by_graph: dict[Graph, list[Node]] = {}
    for node in layers.nodes:
        if node.op in FUSED_ATTENTIONS:
            by_graph.setdefault(node.graph, []).append(node)
    has_towers = "vision_config" in config.values or "audio_config" in config.values
    for nodes in by_graph.values():
        if has_towers:  # a tower has settings of its own, and no cache
            nodes = [node for node in nodes if node.op == "GroupQueryAttention"]
        if len(nodes) == len(expected):
            yield from zip(nodes, expected, strict=True)
        elif len(set(expected)) == 1:
            yield from ((node, expected[0]) for node in nodes)


def rotary_nodes(attention: Node, layers: Layers) -> list[Node]:
    """Return the fused nodes that turn an attention's query, itself included."""
    own = [attention] if attention.integer("do_rotary", 0) else []
    return [*own, *(node for node in _before(attention, layers) if "Rotary" in node.op)]


def _before(attention: Node, layers: Layers) -> list[Node]:
    """Return the nodes between the query's projection and the attention."""
    found: dict[Node, None] = {}
    pending: list[Value | None] = [] if _has_weight(attention, layers) else [attention.input(0)]
    while pending and len(found) < _MAX_NODES_FROM_PROJECTION:
        value = pending.pop(0)
        node = value.producer if value else None
        if node is None or node in found or node.op in traits.SHAPE_ONLY or _has_weight(node, layers):
            continue
        found[node] = None
        pending += node.inputs if node.op in traits.ARITHMETIC | traits.CONCATS else node.inputs[:1]
    return [node for node in found if node not in layers.plumbing]


def _has_weight(node: Node, layers: Layers) -> bool:
    layer = layers.at(node)
    return layer is not None and layer.weight is not None


def _differences(
    node: Node, expected: Attention, before: list[Node], layers: Layers, config: ModelConfig
) -> Iterator[_Difference]:
    products = [each for each in before if each.op in traits.SCALINGS]
    scale = node.number("scale", 0) or (config.head_size or 1) ** -0.5
    # A factor on the query counts once, or twice if the key has it too, as PyTorch spells the scale out.
    totals = [scale * factor**power for factor in _factors(products, layers) for power in (1, 2)]
    if not any(_is_close(total, expected.scale) for total in (scale, *totals)):
        yield _Difference("scale", f"{scale:.6g}", f"{expected.scale:.6g}")

    softcap = node.number("softcap", 0)
    if not _is_close(softcap, expected.softcap):
        yield _Difference("softcap", *(f"{cap:.6g}" if cap else "none" for cap in (softcap, expected.softcap)))

    if not expected.is_causal and (node.integer("unidirectional", 0) or node.integer("is_causal", 0)):
        yield _Difference("mask", "causal", "a model that attends both ways")

    if node.op == "GroupQueryAttention" and node.input(_BIAS_OF_SCORES) is None:  # the others take a window by mask
        yield from _window_difference(max(node.integer("local_window_size", 0), 0), expected.window, config)

    turns = [_rotary_of(each).value for each in rotary_nodes(node, layers)]
    may_be_spelt_out = not turns and bool(products)
    if (turns or [Rotary.NONE.value]) != [expected.rotary.value] and not may_be_spelt_out:
        yield _Difference("rotary embedding", " and then ".join(turns) or Rotary.NONE.value, expected.rotary.value)


def _is_close(found: float, expected: float) -> bool:
    return math.isclose(found, expected, rel_tol=_ROUNDING)


def _factors(products: list[Node], layers: Layers) -> Iterator[float]:
    """Yield each single number that a Mul or a Div scales by."""
    for product in products:
        layer = layers.at(product)
        constant = layer.operands.get(1) if layer else None
        if constant and constant.size == 1:
            with suppress(*DECODE_ERRORS):
                number = np.float64(constant.array().item())
                yield number if product.op == "Mul" else 1 / number


def _rotary_of(node: Node) -> Rotary:
    is_interleaved = node.integer("rotary_interleaved", 0) or node.integer("interleaved", 0)
    return Rotary.INTERLEAVED if is_interleaved else Rotary.HALVES


def _window_difference(found: int, expected: int | None, config: ModelConfig) -> Iterator[_Difference]:
    """A window that holds the whole context is none. onnxruntime once counted a window without its query."""
    if expected is None:
        return
    context = config.count(Setting.CONTEXT_LENGTH) or math.inf
    ours, theirs = (min(window or math.inf, context) for window in (found, expected))
    if ours not in (theirs, theirs - 1):
        yield _Difference("sliding window", *(f"{size:,} tokens" if size else "none" for size in (found, expected)))
