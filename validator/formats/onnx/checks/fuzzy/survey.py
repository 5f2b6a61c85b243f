"""Which layers of a model are quantized, and which types its float weights were narrowed to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.graph.walk import dead_nodes
from validator.formats.onnx.schemes import float_op, sites
from validator.formats.onnx.schemes.site import Site
from validator.tensors import dtypes
from validator.tensors.dtypes import DType

# Bits. A float type up to this width counts as quantization.
_NARROW = 16


@dataclass
class Survey:
    weights: list[Site] = field(default_factory=list)
    """For each layer with a quantized weight, the site that decodes it."""
    tables: list[DType] = field(default_factory=list)
    """The types of the tables that are looked up first and dequantized afterwards."""
    others: list[Site] = field(default_factory=list)
    """A site of each other quantized operator: mostly those of activations."""
    unknown_ops: list[str] = field(default_factory=list)
    """Quantized operators that we cannot see into."""
    quantized_layers: Counter[str] = field(default_factory=Counter)
    float_layers: dict[str, list[Node]] = field(default_factory=dict)
    """Both by float operator."""


def survey(model: OnnxModel) -> Survey:
    found = Survey()
    # Quantizers leave dead nodes behind, and those quantize nothing.
    dead = model.derived(dead_nodes)
    if not any(node.is_quantized for node in model.nodes if node not in dead):
        return found
    known = model.derived(sites)
    constants = model.derived(Constants)
    for node in model.nodes:
        if node in constants.absorbed:
            continue
        if node in known:
            _add_quantized_operator(found, node, known[node], constants)
        elif node.op in traits.WEIGHT_INPUTS:
            _add_float_operator(found, node, constants)
        elif node.is_quantized:
            found.unknown_ops.append(node.op)
    if not any((found.weights, found.tables, found.others, found.unknown_ops)):
        found.others += [listed[0] for listed in known.values() if listed]  # constants that are no layer's weight
    return found


def _add_quantized_operator(found: Survey, node: Node, node_sites: list[Site], constants: Constants) -> None:
    if table_type := _looked_up_type(node):
        found.tables.append(table_type)
        found.quantized_layers["Gather"] += 1
        return
    op = float_op(node)
    if op in traits.WEIGHT_INPUTS:
        for site in node_sites:
            if constants.is_constant(site.data):
                found.weights.append(site)
                found.quantized_layers[op] += 1
                return
    found.others += node_sites[-1:]


def _looked_up_type(node: Node) -> DType | None:
    if node.op != "DequantizeLinear":
        return None
    match node.input(0):
        case Value(producer=Node(op="Gather", inputs=[Value(tensor=table), *_])) if table is not None:
            return table.dtype
    return None


def _add_float_operator(found: Survey, node: Node, constants: Constants) -> None:
    for slot in traits.WEIGHT_INPUTS[node.op]:
        weight = constants.get(node.input(slot))
        if weight is None or len(weight.shape) < 2:
            continue
        if weight.site:
            found.weights.append(weight.site)
            found.quantized_layers[node.op] += 1
        elif weight.is_weight:
            found.float_layers.setdefault(node.op, []).append(node)
        return


def narrowed_types(model: OnnxModel, source: OnnxModel | None) -> list[DType]:
    """Return the narrow types that weights were converted to without a quantized operator, the commonest first."""
    after = _values_by_type(model)
    narrow = [dtype for dtype, _ in after.most_common() if dtype.bits <= _NARROW]
    if source is None or not narrow:
        return narrow
    before = _values_by_type(source)

    def gained_from_others(dtype: DType) -> bool:
        others_shrank = after.total() - after[dtype] < max(1, before.total() - before[dtype])
        return after[dtype] > before[dtype] and others_shrank

    return list(filter(gained_from_others, narrow))


def _values_by_type(model: OnnxModel) -> Counter[DType]:
    """Count the values of the matrices; failing those, of all float constants; failing those, count the Casts."""
    for min_rank in (2, 0):
        if counts := _constant_values_by_type(model, min_rank):
            return counts
    codes = [node.integer("to", 0) for node in model.nodes if node.op == "Cast"]
    codes += [info.type.tensor_type.elem_type for info in model.proto.graph.input]
    return Counter(dtype for dtype in map(dtypes.by_code, codes) if dtype.is_float)


def _constant_values_by_type(model: OnnxModel, min_rank: int) -> Counter[DType]:
    by_code: Counter[int] = Counter()
    for value in model.constants:
        tensor = value.tensor
        assert tensor is not None
        if len(tensor.shape) >= min_rank and (dtype := _effective_type(value, tensor.dtype)):
            by_code[dtype.code] += tensor.size
    return Counter({dtypes.BY_CODE[code]: count for code, count in by_code.items()})


def _effective_type(value: Value, stored: DType) -> DType | None:
    """Return a float's type, or the narrower one that it is cast to. Integers count if they are cast and scaled."""
    if not value.consumers:
        return None
    reader = value.consumers[0]
    if reader.op == "Cast":
        return _type_before_cast(stored, reader)
    if stored.is_float and not reader.is_quantized:
        return stored
    return None


def _type_before_cast(stored: DType, cast: Node) -> DType | None:
    target = dtypes.by_code(cast.integer("to", 0))
    if stored.is_float:
        return target if target.is_float and target.bits < stored.bits else stored
    could_be_codes = stored.is_integer and stored.bits <= 8
    if could_be_codes and target.is_float and _is_scaled(cast.output):
        return stored
    return None


def _is_scaled(value: Value | None) -> bool:
    return value is not None and any(node.op in ("Mul", "Sub") for node in value.consumers)
