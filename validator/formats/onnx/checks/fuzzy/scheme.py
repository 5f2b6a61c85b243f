"""A model's quantization in words that tell its variants apart, such as `INT8 dynamic, per-channel`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from validator.formats.onnx.checks.fuzzy.survey import Survey
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.schemes import OPERATORS, block_float, weight_only
from validator.formats.onnx.schemes.site import Family, Site
from validator.steps.contents import Storage
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.tensor import Tensor

_MAX_ENCODINGS = 3
# Weights whose codes are read to see whether the range was halved. Any one scaled to the full range settles it.
_RANGE_SAMPLES = 3
# The codes that onnxruntime's `reduce_range` keeps to.
_REDUCED_RANGES = {dtypes.INT8: (-64, 64), dtypes.UINT8: (0, 127)}


class Encoding(NamedTuple):
    codes: str
    """`INT8`, `NF4`, `BFP16`."""
    form: str = ""
    """The family or the operator: `QDQ`, `MatMulNBits`."""
    storage: Storage | None = None
    """None if only the operator's runtime knows it."""

    def __str__(self) -> str:
        return f"{self.codes} {self.form}".strip()


class Scheme(NamedTuple):
    words: str
    """Empty if nothing is quantized."""
    storages: set[Storage | None]


def describe(found: Survey, narrowed: list[DType], constants: Constants) -> Scheme:
    weights = _by_encoding(found.weights)
    others = Counter({encoding: len(listed) for encoding, listed in _by_encoding(found.others).items()})
    if not weights:
        others.update(_of_type(dtype, Family.QDQ.value) for dtype in found.tables)
    others.update(Encoding("", op) for op in found.unknown_ops)
    floats = [_of_type(dtype) for dtype in narrowed]
    if weights:
        parts = _weight_words(weights, others, constants)
    else:
        parts = [str(encoding) for encoding, _ in others.most_common(_MAX_ENCODINGS)]
    words = " + ".join(dict.fromkeys([*parts, *map(str, floats)]))
    return Scheme(words, {encoding.storage for encoding in (*weights, *others, *floats, *map(_of_type, found.tables))})


def _weight_words(weights: dict[Encoding, list[Site]], others: Counter[Encoding], constants: Constants) -> list[str]:
    """Describe the commonest encoding in full, and name the next ones."""
    main, *rest = sorted(weights, key=lambda encoding: -len(weights[encoding]))
    details = [str(main), _granularity(weights[main], constants)]
    if _has_reduced_range(weights[main]):
        details.append("7-bit range")
    if main.form == Family.DYNAMIC and not any(encoding.form == Family.QDQ for encoding in others):
        # It stores the tables that are not looked up behind a DequantizeLinear, which is no second scheme.
        rest = [encoding for encoding in rest if encoding.form != Family.QDQ]
    for activations, _ in others.most_common(1):
        # Dynamic quantization has no choice of type for them.
        if activations.form == main.form != Family.DYNAMIC and activations.codes != main.codes:
            details.append(f"{activations.codes} activations")
    return [", ".join(filter(None, details)), *map(str, rest[: _MAX_ENCODINGS - 1])]


def _by_encoding(sites: Iterable[Site]) -> dict[Encoding, list[Site]]:
    groups: dict[Encoding, list[Site]] = {}
    encodings: dict[Hashable, Encoding] = {}
    for site in sites:
        node = site.node
        case = (node.op, node.domain, _code_type(site).code, repr(node.attributes))
        if case not in encodings:
            encodings[case] = _encoding(site)
        groups.setdefault(encodings[case], []).append(site)
    return groups


def _encoding(site: Site) -> Encoding:
    node = site.node
    family = OPERATORS[node.domain, node.op].family
    dtype = _code_type(site)
    if family is Family.BLOCK_FLOAT:
        return _block_float_encoding(node)
    if family is not Family.WEIGHT_ONLY:
        return _of_type(dtype, family.value)
    if node.op in weight_only.PACKED_OPS:
        return Encoding("", node.op)
    if node.op == "MatMulBnb4":
        return Encoding("NF4" if node.integer("quant_type", 0) else "FP4", node.op, Storage(4))
    if dtype is dtypes.UINT8:  # bytes that hold packed codes
        bits = node.integer("bits", 4)
        return Encoding(f"INT{bits}", node.op, Storage(bits, is_float=False))
    return _of_type(dtype, node.op)


def _code_type(site: Site) -> DType:
    for value in (site.data, site.zero_point):
        if value is not None and value.tensor is not None:
            return value.tensor.dtype
    quantizer = site.data.producer
    if quantizer and (code := quantizer.integer("output_dtype", 0)):
        return dtypes.by_code(code)
    return dtypes.UINT8


def _of_type(dtype: DType, form: str = "") -> Encoding:
    name = dtype.name
    if dtype is dtypes.BFLOAT16:
        name = "BF16"
    elif dtype.is_float:
        name = f"FP{dtype.bits}"
    return Encoding(name, form, Storage(dtype.bits, dtype.is_float))


def _block_float_encoding(node: Node) -> Encoding:
    if node.op in block_float.MX_OPS:
        element = str(node.attributes.get("element_dtype", "int8"))
        return Encoding("MX" + element.partition("_")[0][:8].upper())
    if node.attributes.get("bfp_method", "to_bfp") == "to_bfp":
        return Encoding(f"BFP{node.integer('bit_width', 16)}")
    return Encoding(f"MX{block_float.bits_per_value(node.op, node.attributes):.0f}")


def _granularity(sites: list[Site], constants: Constants) -> str:
    """Say how many values share a scale in the weight with the finest scales. Block float has no scales."""
    scaled = [site for site in sites if site.scale is not None]
    for site in scaled:
        if site.block and site.zero_point:
            return f"asymmetric blocks of {site.block}"
        if site.block:
            return f"blocks of {site.block}"
        scale = constants.get(site.scale)
        if scale and scale.size > 1:
            return "per-channel"
    return "per-tensor" if scaled else ""


def _has_reduced_range(sites: list[Site]) -> bool:
    """Tell whether 8-bit codes keep to half their range, as for CPUs whose integer sums would saturate."""
    if OPERATORS[sites[0].node.domain, sites[0].node.op].family is Family.WEIGHT_ONLY:
        return False
    return all(_keeps_to_half_range(site.data.tensor) for site in sites[-_RANGE_SAMPLES:])


def _keeps_to_half_range(codes: Tensor | None) -> bool:
    if codes is None or codes.dtype not in _REDUCED_RANGES or not (codes.readable and codes.size):
        return False
    lowest, highest = _REDUCED_RANGES[codes.dtype]
    reaches_limit = False
    for chunk in codes.chunks():
        if chunk.min() < lowest or chunk.max() > highest:
            return False
        reaches_limit |= bool(max(-int(chunk.min()), chunk.max()) >= highest - 1)
    return reaches_limit
