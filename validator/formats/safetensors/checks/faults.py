"""The finding for each way in which tensors can depart from the config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from validator.formats.safetensors.layout import Layout
from validator.formats.safetensors.schemes.base import Fault
from validator.report import Finding, Rule
from validator.rules import invariants, safetensors

STRUCTURE = {
    Fault.MISSING: safetensors.TENSOR_ABSENT,
    Fault.LEFT_OVER: safetensors.TENSOR_LEFT_OVER,
}
TARGETS = {
    Fault.EXEMPT_BUT_QUANTIZED: safetensors.IGNORE_LIST_MISMATCH,
    Fault.LEFT_FLOAT: safetensors.IGNORE_LIST_MISMATCH,
}
PARAMETERS = {
    Fault.PACKING: invariants.PACKING_INVALID,
    Fault.SCALE: invariants.SCALE_INVALID,
    Fault.ZERO_POINT: invariants.ZERO_POINT_INVALID,
    Fault.GROUP_INDEX: safetensors.GROUP_INDEX_INVALID,
}
CONFIG_HINT = "Keep the `quantization_config` that the quantizer wrote, or export the model again."


def findings_for(layout: Layout, rules: Mapping[Fault, Rule], hint: str | None = None) -> Iterator[Finding]:
    for error in layout.errors:
        if error.fault in rules:
            yield rules[error.fault].at(error.subject, error.message, hint)
