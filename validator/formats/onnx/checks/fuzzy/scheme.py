"""Which layers are quantized and how, in words such as `INT8 QDQ` or `INT4 MatMulNBits + FP16`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.schemes import OPERATORS, block_float, sites
from validator.formats.onnx.schemes.site import Family, Site
from validator.tensors import dtypes
from validator.tensors.dtypes import DType

# The inputs at which a float operator can take a weight.
_WEIGHT_SLOTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Attention"), (1,)),
    **dict.fromkeys(("MatMul", "Gemm"), (1, 0)),
    "Gather": (0,),
}


@dataclass
class Survey:
    weights: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Layers by the format of their weight and the form of the operator: (`INT8`, `QDQ`)."""
    others: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The same for activations, and for operators that we do not know."""
    quantized_layers: Counter[str] = field(default_factory=Counter)
    float_layers: dict[str, list[Node]] = field(default_factory=dict)


def survey(model: OnnxModel) -> Survey:
    found, known, constants = Survey(), model.derived(sites), model.derived(Constants)
    if not _reaches_output([node for node in model.nodes if node in known or (node.domain and node.is_quantized)]):
        return found
    for node in model.nodes:
        if node in constants.absorbed:
            continue
        if node in known:
            _operator(found, node, known[node], constants)
        elif node.op in _WEIGHT_SLOTS:
            _layer(found, node, constants)
        elif node.domain and node.is_quantized:
            found.others["", node.op] += 1
    if not found.weights and not found.others:  # only constants that are no layer's weight
        found.others.update(_words(site) for listed in known.values() for site in listed[:1])
    return found


def _reaches_output(nodes: list[Node]) -> bool:
    """Quantizers leave dead nodes behind, and those quantize nothing."""
    seen, stack = set(nodes), list(nodes)
    while stack:
        for value in filter(None, stack.pop().outputs):
            if value.is_output:
                return True
            fresh = [reader for reader in value.consumers if reader not in seen]
            seen.update(fresh)
            stack += fresh
    return False


def _operator(found: Survey, node: Node, listed: list[Site], constants: Constants) -> None:
    role = OPERATORS[node.domain, node.op].acts_as
    if node.op == "DequantizeLinear" and (codes := node.input(0)) and codes.producer and codes.producer.op == "Gather":
        table = codes.producer.input(0)
        if table and table.tensor:  # a table is read first and dequantized afterwards
            found.quantized_layers["Gather"] += 1
            found.others[_format(table.tensor.dtype), "QDQ"] += 1
            return
    weight = next((site for site in listed if constants.get(site.data)), None) if role in _WEIGHT_SLOTS else None
    if weight:
        found.weights[_words(weight)] += 1
        found.quantized_layers[role] += 1
    elif listed:
        found.others[_words(listed[-1])] += 1


def _layer(found: Survey, node: Node, constants: Constants) -> None:
    for slot in _WEIGHT_SLOTS[node.op]:
        weight = constants.get(node.input(slot))
        if weight is None or len(weight.shape) < 2:
            continue
        if weight.site:
            found.weights[_words(weight.site)] += 1
            found.quantized_layers[node.op] += 1
        elif weight.is_weight:
            found.float_layers.setdefault(node.op, []).append(node)
        return


def _words(site: Site) -> tuple[str, str]:
    node = site.node
    family = OPERATORS[node.domain, node.op].family
    if family is Family.BLOCK_FLOAT:
        return _block_format(node), ""
    if node.op == "MatMulBnb4":
        return "NF4" if node.integer("quant_type", 0) else "FP4", node.op
    typed = site.data.tensor or (site.zero_point.tensor if site.zero_point else None)
    dtype = typed.dtype if typed else dtypes.UINT8
    if family is Family.WEIGHT_ONLY:
        return f"INT{node.integer('bits', 4)}" if dtype is dtypes.UINT8 else _format(dtype), node.op
    maker = site.data.producer
    if not typed and maker and maker.integer("output_dtype", 0):
        dtype = dtypes.by_code(maker.integer("output_dtype", 0))
    return _format(dtype), family.value


def _format(dtype: DType) -> str:
    if dtype is dtypes.BFLOAT16:
        return "BF16"
    return f"{'FP' if dtype.is_float else 'INT'}{dtype.bits}" if dtype.kind != "other" else dtype.name


def _block_format(node: Node) -> str:
    if node.op in block_float.MX_OPS:
        return "MX" + str(node.attributes.get("element_dtype", "int8")).partition("_")[0][:8].upper()
    if node.attributes.get("bfp_method", "to_bfp") == "to_bfp":
        return f"BFP{node.integer('bit_width', 16)}"
    return f"MX{block_float.bits_per_value(node.op, node.attributes):.0f}"


def narrowed_types(model: OnnxModel, source: OnnxModel | None) -> list[DType]:
    """The narrow types that weights have been converted to without a quantized operator."""
    ours = _storage(model)
    narrow = [dtype for dtype, _ in ours.most_common() if dtype.bits <= 16]
    if source is None or not narrow:
        return narrow
    theirs = _storage(source)
    return [d for d in narrow if ours[d] > theirs[d] and ours.total() - ours[d] < max(1, theirs.total() - theirs[d])]


def _storage(model: OnnxModel) -> Counter[DType]:
    """Elements by type: of the matrices; failing those, of all float constants; failing those, of the Casts."""
    for rank in (2, 0):
        sizes: Counter[int] = Counter()
        for value in model.constants:
            tensor = value.tensor
            if tensor and len(tensor.shape) >= rank and (dtype := _held_as(value, tensor.dtype)):
                sizes[dtype.code] += tensor.size
        if sizes:
            return Counter({dtypes.BY_CODE[code]: size for code, size in sizes.items()})
    codes = [node.integer("to", 0) for node in model.nodes if node.op == "Cast"]
    codes += [info.type.tensor_type.elem_type for info in model.proto.graph.input]
    return Counter(dtype for dtype in map(dtypes.by_code, codes) if dtype.is_float)


def _held_as(value: Value, dtype: DType) -> DType | None:
    """A float's type, or the narrower one that it is cast to. Integers count if they are cast and then scaled."""
    reader = value.consumers[0] if value.consumers else None
    if reader is None:
        return None
    if reader.op != "Cast":
        return dtype if dtype.is_float and not reader.is_quantized else None
    target = dtypes.by_code(reader.integer("to", 0))
    if dtype.is_float:
        return target if target.is_float and target.bits < dtype.bits else dtype
    scaled = reader.output is not None and any(node.op in ("Mul", "Sub") for node in reader.output.consumers)
    return dtype if dtype.is_integer and dtype.bits <= 8 and target.is_float and scaled else None


def scheme_in_words(found: Survey, narrowed: list[DType]) -> str:
    """Empty if nothing is quantized."""
    main = [words for words, _ in (found.weights or found.others).most_common(3)]
    parts = [" ".join(filter(None, words)) for words in main]
    if found.weights:
        for (name, form), _ in found.others.most_common(1):
            if name and name != main[0][0] and form == main[0][1]:
                parts[0] += f" with {name} activations"
    return " + ".join(dict.fromkeys([*parts, *map(_format, narrowed)]))
