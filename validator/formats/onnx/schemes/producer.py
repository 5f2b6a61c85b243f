"""Which quantizer made a file, as far as the file says. A later tool may have tuned it and kept the stamp."""

from __future__ import annotations

from enum import Enum, auto

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.file.native import text
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS


class Producer(Enum):
    ONNXRUNTIME = auto()
    """Its static and dynamic quantizers. Its weight-only ones keep the exporter's stamp."""
    QUARK = auto()
    UNKNOWN = auto()


def producer_of(model: OnnxModel) -> Producer:
    stamp = text(model.proto.producer_name)
    # Quark imports its domain even where it uses none of its operators, and that outlasts another tool's stamp.
    if stamp.startswith("quark") or any(domain in model.opsets for domain in QUARK_DOMAINS):
        return Producer.QUARK
    if stamp == "onnx.quantize":
        return Producer.ONNXRUNTIME
    return Producer.UNKNOWN
