"""Is each weight in its place? Two that changed places keep every value, and an export may have no name to tell by."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from validator.bridges.onnx.matching import Basis, Match, Matching
from validator.bridges.onnx.slots import Role
from validator.bridges.parameters import is_filled_with
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits, walk
from validator.formats.onnx.match.layers import Layers
from validator.report import Finding
from validator.rules.conversion import WEIGHT_MISPLACED

# The list of a transformer's blocks, and a block's number. Other lists, such as a U-Net's, may run in any order.
_BLOCK = re.compile(r"^((?:[^.0-9][^.]*\.)*?(?:layers?|h|blocks?))\.([0-9]{1,6})\.")
# From a projection to the attention's product lie reshapes, norms, rotary arithmetic and the cache: 40 nodes at most.
MAX_NODES_TO_ATTENTION = 128
MAX_NODES_FROM_SOFTMAX = 8
# A model has a few stacks of blocks. The bound keeps what is carried along each edge small.
MAX_STACKS = 16
_PRODUCTS = traits.ATTENTIONS | traits.MATRIX_PRODUCTS


class Part(StrEnum):
    QUERY = "query"
    KEY = "key"
    VALUE = "value"


_PARTS = {
    **dict.fromkeys(("q_proj", "query", "q_lin", "q"), Part.QUERY),
    **dict.fromkeys(("k_proj", "key", "k_lin", "k"), Part.KEY),
    **dict.fromkeys(("v_proj", "value", "v_lin", "v"), Part.VALUE),
}


def misplaced_weights(matching: Matching) -> Iterator[Finding]:
    yield from _out_of_order(matching)
    yield from _added_twice(matching)
    for match in matching.matches.values():
        if match.basis is Basis.VALUE and match.slot.role is Role.MATRIX and (use := _wrong_use(match, matching)):
            yield WEIGHT_MISPLACED.at(match.candidate.source_name, f"{match.slot.node.label} holds it, and {use}")


def _added_twice(matching: Matching) -> Iterator[Finding]:
    """A tool may fuse a bias into its layer, and leave the Add behind it."""
    biases = [match for match in matching.matches.values() if match.slot.role is Role.BIAS and match.slot.layer.weight]
    times = Counter((match.slot.layer, match.candidate.sources) for match in biases)
    for (layer, sources), count in times.items():
        if count > 1 and not all(is_filled_with(tensor, 0) for tensor in sources):
            yield WEIGHT_MISPLACED.at(sources[0].name, f"it is added {count} times to the result of {layer.node.label}")


def _out_of_order(matching: Matching) -> Iterator[Finding]:
    """Follow the data. No block's weight may come after a weight of a later block."""
    blocks = _blocks(matching)
    latest_before: dict[Node | None, dict[str, tuple[int, Match]]] = {}
    for node in matching.layers.nodes:
        latest = _latest_of([latest_before.get(value.producer, {}) for value in walk.dependencies(node) if value])
        if node in blocks:
            stack, number, match = blocks[node]
            later_number, later = latest.get(stack, (number, match))
            if later_number > number:
                message = (
                    f"{node.label} holds it, but comes after {later.slot.node.label}, "
                    f"which holds {later.candidate.source_name}"
                )
                yield WEIGHT_MISPLACED.at(match.candidate.source_name, message)
            latest = {**latest, stack: (number, match)}
        # A shape says nothing of the order: a mask may take its length from any layer.
        latest_before[node] = {} if node.op in traits.SHAPE_ONLY else latest


def _latest_of(inputs: list[dict[str, tuple[int, Match]]]) -> dict[str, tuple[int, Match]]:
    known = [latest for latest in inputs if latest]
    if len(known) == 1:
        return known[0]
    merged: dict[str, tuple[int, Match]] = {}
    for latest in known:
        for stack, entry in latest.items():
            if stack not in merged or entry[0] > merged[stack][0]:
                merged[stack] = entry
    return merged


def _blocks(matching: Matching) -> dict[Node, tuple[str, int, Match]]:
    """Find the nodes whose weight belongs to one block of a transformer, and is used once."""
    matches = [match for match in matching.matches.values() if match.basis in (Basis.NAME, Basis.VALUE)]
    times_used = Counter(match.candidate.name for match in matches)
    stacks = _transformer_stacks(times_used)
    found = {}
    for match in matches:
        block = _BLOCK.match(match.candidate.name)
        is_used_once = times_used[match.candidate.name] == 1
        if block and block[1] in stacks and is_used_once and _is_own_weight(match, matching):
            found[match.slot.node] = (block[1], int(block[2]), match)
    return found


def _transformer_stacks(names: Iterable[str]) -> set[str]:
    blocks = (_BLOCK.match(name) for name in names if re.search("attn|attention", name.lower()))
    return set(sorted({block[1] for block in blocks if block})[:MAX_STACKS])


def _is_own_weight(match: Match, matching: Matching) -> bool:
    """T5's first block holds the position bias of all blocks, and a stored constant may stand for its equals."""
    slot = match.slot
    return slot.role is Role.MATRIX or (slot.role is Role.GAIN and matching.uses[slot.constant.stored] == 1)


def _wrong_use(match: Match, matching: Matching) -> str | None:
    """Say what the graph does with a projection, if that contradicts the module's name."""
    module = match.candidate.name.removesuffix(".weight").rpartition(".")[2]
    output = match.slot.layer.output
    if output is None:
        return None
    if module in _PARTS:
        parts = set(_attention_parts(output, matching.layers))
        if parts and _PARTS[module] not in parts:
            return f"its result is the attention's {min(parts)}"
    has_gate = module == "up_proj" and matching.names.find(match.candidate.name.replace("up_proj", "gate_proj"))
    if has_gate and _is_activated(output):
        return "its result goes through the activation, as only gate_proj's should"
    return None


def _is_activated(output: Value) -> bool:
    readers = walk.final_readers(output, traits.PASS_THROUGH)
    return any(node.op in traits.SIGMOIDS | traits.CURVES | traits.CLAMPS for node, _ in readers)


def _attention_parts(output: Value, layers: Layers) -> Iterator[Part]:
    """Follow a projection's result to the products of attention, and yield what it is to each."""
    pending = [output]
    seen: set[Node] = set()
    while pending and len(seen) < MAX_NODES_TO_ATTENTION:
        value = pending.pop(0)
        for node in value.consumers:
            if node in seen or _ends_the_search(node, layers):
                continue
            seen.add(node)
            op, inputs = layers.acts_as(node)
            if op not in _PRODUCTS:
                pending += filter(None, node.outputs)
            elif value in inputs and (part := _part_at(op, inputs, inputs.index(value), node)):
                yield part


def _ends_the_search(node: Node, layers: Layers) -> bool:
    """What comes out of the next projection, or of a Shape, is no longer this projection's result."""
    layer = layers.at(node)
    has_weight = layer is not None and layer.weight is not None
    return has_weight or node.op in traits.SHAPE_ONLY


def _part_at(op: str, inputs: Sequence[Value | None], index: int, node: Node) -> Part | None:
    if op in traits.ATTENTIONS:
        return list(Part)[index] if index < len(Part) else None
    if index == 1 and _comes_from_softmax(inputs[0]):
        return Part.VALUE
    passing = traits.KEEP_VALUES | traits.SCALINGS | traits.SUMS | traits.CHOICES | {"Tanh"}
    leads_to_softmax = any(reader.op == "Softmax" for reader in walk.downstream(node.output, passing))
    return list(Part)[index] if leads_to_softmax and index < 2 else None


def _comes_from_softmax(value: Value | None) -> bool:
    """The exported form of scaled_dot_product_attention ends in a Where, which zeroes rows that are all NaN."""
    pending = [value]
    for _ in range(MAX_NODES_FROM_SOFTMAX):
        for node in walk.upstream(pending.pop(), traits.KEEP_VALUES):
            if node.op == "Softmax":
                return True
            if node.op in traits.CHOICES:
                pending += node.inputs[1:]
        if not pending:
            break
    return False
