"""Names tensors by their layer. An exporter calls a weight `onnx::MatMul_1234`, which tells a reader nothing."""

from __future__ import annotations

import re
from functools import cached_property

from validator.report import ModelReport
from validator.report.facts.weights import TensorRow, WeightsFacts

# The name that torch gives a constant which it folded, and what a quantizer appends to it, such as `_scale`.
_GENERATED_NAME = re.compile(r"(onnx::[A-Za-z]+_\d+)(?:_(\w+))?")


def layer_of(tensor: TensorRow) -> str:
    return tensor.layer or tensor.name


class LayerNames:
    def __init__(self, model: ModelReport) -> None:
        self._weights = model.facts(WeightsFacts)

    @cached_property
    def _layers(self) -> dict[str, str]:
        if self._weights is None:
            return {}
        return {tensor.name: tensor.layer for tensor in self._weights.tensors or () if tensor.layer}

    def place(self, subject: str) -> str:
        """The layer of a finding's subject, or the subject itself."""
        return self._layers.get(subject) or self.reword(subject)

    def reword(self, text: str) -> str:
        """Put its layer in the place of each generated name."""
        return _GENERATED_NAME.sub(self._replacement, text)

    def _replacement(self, match: re.Match[str]) -> str:
        weight, part = match.groups()
        layer = self._layers.get(weight)
        if layer is None:
            return match[0]
        return f"{layer} ({part})" if part else layer
