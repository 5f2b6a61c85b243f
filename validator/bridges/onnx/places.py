"""Is each weight in its place? Two that changed places keep every value, and an export may have no name to tell by."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from validator.architectures.roles import leaf
from validator.bridges.onnx.matching import Basis, Match, Matching
from validator.bridges.onnx.slots import Role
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
_ACTIVATIONS = traits.SIGMOIDS | traits.CURVES | traits.CLAMPS
_BEFORE_SOFTMAX = traits.KEEP_VALUES | traits.SCALINGS | traits.SUMS | traits.CHOICES | {"Tanh"}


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
    anonymous = [each for each in matching.matches.values() if each.basis is Basis.VALUE]
    matrices = [match for match in anonymous if match.slot.role is Role.MATRIX]
    for match, use in (*_wrong_parts(matrices, matching.layers), *_wrongly_activated(matrices, matching)):
        yield WEIGHT_MISPLACED.at(match.candidate.source_name, f"{match.slot.node.label} holds it, and {use}")


def _added_twice(matching: Matching) -> Iterator[Finding]:
    """A tool may fuse a bias into its layer, and leave the Add behind it."""
    biases = [match for match in matching.matches.values() if match.slot.role is Role.BIAS]
    times = Counter((match.slot.layer, match.candidate.sources) for match in biases)
    for (layer, sources), count in times.items():
        if count > 1 and not all(tensor.is_all(0) for tensor in sources):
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


def _wrong_parts(matrices: Sequence[Match], layers: Layers) -> Iterator[tuple[Match, str]]:
    """Find the matrices that give an attention a part which another matrix of their block is named for."""
    named = {match: part for match in matrices if (part := _PARTS.get(leaf(match.candidate.module)))}
    given = {match: _attention_parts(match.slot.layer.output, layers) for match in named}
    neglected = {(_block_of(match), part) for match, part in named.items() if part not in given[match]}
    for match in matrices if neglected else ():
        parts = _attention_parts(match.slot.layer.output, layers)
        # A model may use one projection twice, or pool its last states by an attention that has no projections.
        taken = [part for part in Part if part in parts and (_block_of(match), part) in neglected]
        if taken and named.get(match) not in parts:
            yield match, f"its result is the attention's {taken[0]}"


def _block_of(match: Match) -> str:
    block = _BLOCK.match(match.candidate.name)
    return block[0] if block else ""


def _wrongly_activated(matrices: Sequence[Match], matching: Matching) -> Iterator[tuple[Match, str]]:
    for match in matrices:
        name, output = match.candidate.name, match.slot.layer.output
        if (
            output
            and leaf(match.candidate.module) == "up_proj"
            and matching.names.find(name.replace("up_proj", "gate_proj"))
        ):
            readers = walk.final_readers(output, traits.PASS_THROUGH)
            if any(node.op in _ACTIVATIONS for node, _ in readers):
                yield match, "its result goes through the activation, as only gate_proj's should"


def _attention_parts(output: Value | None, layers: Layers) -> set[Part]:
    """Follow a projection's result to the products of attention, and say what it is to each."""
    parts = set()
    pending = [output] if output else []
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
                parts.add(part)
    return parts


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
    leads_to_softmax = any(reader.op == "Softmax" for reader in walk.downstream(node.output, _BEFORE_SOFTMAX))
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
