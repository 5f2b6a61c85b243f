"""Gives each operator and its attributes one spelling, so that equal nodes get equal forms."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any

from validator.formats.onnx.equivalence.terms import Form
from validator.formats.onnx.file.native import attribute_defaults, pb, text
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.signatures import schema_of
from validator.tensors.tensor import Tensor

# The opsets in which an operator began to compute something else from the same inputs and attributes.
_REDEFINED_IN = {
    "Softmax": 13,
    "LogSoftmax": 13,
    "Hardmax": 13,
    "Resize": 11,
    "RoiAlign": 16,
    "GroupNormalization": 21,
}
# onnxruntime has had these in the default domain since before the standard did.
_STANDARD_SINCE = {"LayerNormalization": 17, "RMSNormalization": 23, "Gelu": 20}
# These choose a precision or affect only training.
_IMMATERIAL = frozenset({"stash_type", "momentum", "saturate", "round_mode"})
# A list that holds only this value says the same as no list.
_NEUTRAL_ENTRY = {"pads": 0, "output_padding": 0, "strides": 1, "dilations": 1}


class Forms:
    """The forms of both models."""

    def __init__(self) -> None:
        self._by_spelling: dict[Hashable, Form] = {}
        self._meanings: dict[Hashable, int] = {}

    def get(self, op: str, domain: str, opset: int, attributes: Mapping[str, Any], output_count: int = 1) -> Form:
        spelling = (op, domain, opset, output_count, _frozen(attributes))
        form = self._by_spelling.get(spelling)
        if form is None:
            form = self._by_spelling[spelling] = self._create(op, domain, opset, attributes, output_count)
        return form

    def _create(self, op: str, domain: str, opset: int, attributes: Mapping[str, Any], output_count: int) -> Form:
        if not domain:
            opset = max(opset, _STANDARD_SINCE.get(op, 0))
        normal = normalized(op, domain, opset, attributes)
        is_redefined = opset >= _REDEFINED_IN.get(op, 0)
        parts = output_count if op == "Split" else None
        meaning = self._meanings.setdefault((op, domain, is_redefined, parts, _frozen(normal)), len(self._meanings))
        return Form(op, domain, opset, normal, output_count, meaning)


def normalized(op: str, domain: str, opset: int, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes by name, with the defaults filled in and without those that say nothing."""
    filled = {**default_attributes(op, domain, opset), **attributes}
    if op == "Pad":
        return dict(sorted(filled.items()))
    if op in traits.CONVOLUTIONS:  # it repeats the weight's shape
        filled.pop("kernel_shape", None)
    return {name: value for name, value in sorted(filled.items()) if not _says_nothing(name, value)}


def _says_nothing(name: str, value: Any) -> bool:
    if name in _NEUTRAL_ENTRY and isinstance(value, list):
        return all(entry == _NEUTRAL_ENTRY[name] for entry in value)
    return name in _IMMATERIAL


def known_attributes(op: str, opset: int, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Keep those attributes of a quantized or fused node that its standard operator has."""
    names = _attribute_names(op, opset)
    return {name: value for name, value in attributes.items() if name in names}


@cache
def _attribute_names(op: str, opset: int) -> frozenset[str]:
    schema = schema_of(op, "", opset)
    if schema is None:
        return frozenset()
    return frozenset(schema.attributes)


@cache
def default_attributes(op: str, domain: str, opset: int) -> dict[str, Any]:
    schema = schema_of(op, domain, opset)
    if schema is None:
        return {}
    values = {
        name: plain_value(pb.AttributeProto.FromString(data)) for name, data in attribute_defaults(schema).items()
    }
    return {name: value for name, value in values.items() if value is not None}


def plain_value(attribute: pb.AttributeProto) -> Any:
    """Return an attribute's number, string or list of them, or None if it holds something else."""
    kinds = pb.AttributeProto
    values = {
        kinds.INT: attribute.i,
        kinds.FLOAT: attribute.f,
        kinds.STRING: text(attribute.s),
        kinds.INTS: list(attribute.ints),
        kinds.FLOATS: list(attribute.floats),
        kinds.STRINGS: [text(item) for item in attribute.strings],
    }
    return values.get(attribute.type)


def _frozen(attributes: Mapping[str, Any]) -> Hashable:
    if not attributes:
        return ()
    return tuple([(name, _hashable(value)) for name, value in attributes.items()])


def _hashable(value: Any) -> Hashable:
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, Tensor) and value.readable:
        return value.header, tuple(hash(chunk.tobytes()) for chunk in value.byte_chunks())
    hashable: Hashable = value
    return hashable
