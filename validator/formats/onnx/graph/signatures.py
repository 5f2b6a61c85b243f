"""The types that operators take and give: onnx's schemas, and a table for the contrib operators that it lacks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from validator.formats.onnx.file.native import cpp
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS

# Inputs, then outputs. A capital is a type variable, `_` is any type, `?` marks an optional parameter and `*` the
# rest. Which types a variable admits is left open, since each release of onnxruntime admits more.
_QLINEAR_UNARY = "Q float Q? float Q? > Q"
_QLINEAR_BINARY = "Q float Q? Q float Q? float Q? > Q"
_MICROSOFT = {
    "QuantizeLinear": "T T Q? > Q",
    "DequantizeLinear": "Q T Q? > T",
    "QGemm": "A float A B float B int32? float? _? > _",
    "QLinearConv": "A float A B float B float Y int32? > Y",
    "QLinearConcat": "float Q _* > Q",
    "QLinearWhere": "bool Q float Q Q float Q float Q > Q",
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), _QLINEAR_BINARY),
    **{f"QLinear{op}": _QLINEAR_UNARY for op in ("Sigmoid", "LeakyRelu", "Softmax", "ReduceMean")},
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), _QLINEAR_UNARY),
    "DynamicQuantizeMatMul": "T B T B? T? > T",
    "MatMulIntegerToFloat": "A B T T A? B? T? > T",
    "DynamicQuantizeLSTM": "T Q Q T? int32? T? T? T? T Q T Q > T? T? T?",
    "QAttention": "A B T T T int32? A? B? T? > T T?",
    "MatMulNBits": "T uint8 T _? int32? T? > T",
    "MatMulBnb4": "T uint8 T > T",
    "GatherBlockQuantized": "Q _ T Q? > T",
    "MatMulPacked": "T _ _? > T",
    "GatherPacked": "_ _ > _",
    "Attention": "T T T? > T",
    "MultiHeadAttention": "T T? T? T? > T",
    "GroupQueryAttention": "T T? T? > T",
    "RotaryEmbedding": "T _ T T > T",
    "EmbedLayerNormalization": "int32 int32? T T T? T T > T",
    "SkipLayerNormalization": "T T T T? T? > T _? _? T?",
    "SkipSimplifiedLayerNormalization": "T T T T? > T _? _? T?",
    **dict.fromkeys(("Gelu", "QuickGelu"), "T > T"),
    **dict.fromkeys(("FastGelu", "BiasGelu"), "T T? > T"),
    **dict.fromkeys(("FusedConv", "FusedGemm", "FusedMatMul"), "T T T? > T"),
}
_QUARK = {
    **dict.fromkeys(("ExtendedQuantizeLinear", "VitisQuantizeLinear"), "_ _ Q? > Q"),
    **dict.fromkeys(("ExtendedDequantizeLinear", "VitisDequantizeLinear"), "Q _ Q? > _"),
}
CONTRIB = {
    **{("com.microsoft", op): spec for op, spec in _MICROSOFT.items()},
    **{(domain, op): spec for domain in QUARK_DOMAINS for op, spec in _QUARK.items()},
    ("", "SimplifiedLayerNormalization"): "T V > V",
    ("", "LayerNormalization"): "T V V? > V",
}

_ALWAYS = 2**31
_EXPERIMENTAL = ("Affine", "Crop", "DynamicSlice", "GRUUnit", "GivenTensorFill", "ImageScaler", "ParametricSoftplus")
_TENSORRT = ("DisentangledAttention", "EfficientNMS", "MultilevelCropAndResize", "PyramidROIAlign")
RUNTIME_ONLY = {
    **dict.fromkeys((*_EXPERIMENTAL, "Scale", "ScaledTanh", "ThresholdedRelu"), 9),
    **dict.fromkeys(("SimplifiedLayerNormalization", "MemcpyFromHost", "MemcpyToHost"), _ALWAYS),
    **{f"{op}_TRT": _ALWAYS for op in _TENSORRT},
    "MeanVarianceNormalization": 8,
    "LayerNormalization": 16,
    "GroupNormalization": 20,
}
"""Operators that onnxruntime runs in the default domain where the standard has none, and up to which opset."""


class Parameter(NamedTuple):
    variable: str
    """Parameters of one variable have one type. Empty if this one is tied to no other."""
    allowed: frozenset[str] | None
    """None if any type will do."""
    required: bool
    variadic: bool

    def admits(self, type_name: str) -> bool:
        return self.allowed is None or type_name in self.allowed


class Signature(NamedTuple):
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]


_ANY = Parameter(variable="", allowed=None, required=False, variadic=True)


def parameter_at(parameters: Sequence[Parameter], slot: int) -> Parameter:
    """Return the parameter that an input or output belongs to. Past the last, anything goes."""
    if slot < len(parameters):
        return parameters[slot]
    if parameters and parameters[-1].variadic:
        return parameters[-1]
    return _ANY


@cache
def newest_opsets() -> dict[str, int]:
    """Return the last opset of each domain that the installed onnx defines."""
    return {domain: last for domain, (_, last) in cpp().defs.schema_version_map().items()}


def schema_of(op: str, domain: str, version: int) -> Any | None:
    """Return onnx's `OpSchema`, unless the operator does not exist in that opset or is deprecated there."""
    defs = cpp().defs
    version = min(version, newest_opsets().get(domain, 0))
    if version < 1 or not defs.has_schema(op, version, domain):
        return None
    schema = defs.get_schema(op, version, domain)
    if schema.deprecated:
        return None
    return schema


@cache
def standard_signature(op: str, domain: str, version: int) -> Signature | None:
    schema = schema_of(op, domain, version)
    if schema is None:
        return None
    return Signature(tuple(map(_from_schema, schema.inputs)), tuple(map(_from_schema, schema.outputs)))


def _from_schema(formal: Any) -> Parameter:
    variable = ""
    if formal.is_homogeneous:
        variable = formal.type_str
    option = formal.option.name
    return Parameter(variable, frozenset(formal.types), required=option == "Single", variadic=option == "Variadic")


def contrib_signature(op: str, domain: str) -> Signature | None:
    spec = CONTRIB.get((domain, op))
    if spec is None:
        return None
    inputs, outputs = spec.split(">")
    return Signature(tuple(map(_from_word, inputs.split())), tuple(map(_from_word, outputs.split())))


def _from_word(word: str) -> Parameter:
    name = word.rstrip("?*")
    parameter = Parameter(variable="", allowed=None, required=word == name, variadic=word.endswith("*"))
    if name.isupper():
        return parameter._replace(variable=name)
    if name.islower():
        return parameter._replace(allowed=frozenset({f"tensor({name})"}))
    return parameter
