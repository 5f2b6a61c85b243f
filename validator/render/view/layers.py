"""Names tensors by their layer. An exporter calls a weight `onnx::MatMul_1234`, which tells a reader nothing."""

from __future__ import annotations

import re
from functools import cached_property

from validator.report import ModelReport
from validator.report.facts.weights import TensorRow, WeightsFacts

# The name that torch gives a constant which it folded, and what a quantizer appends to it, such as `_scale`.
_GENERATED_NAME = re.compile(r"(onnx::[A-Za-z]+_\d+)(?:_(\w+))?")
# As in `layer.3.`, `blk.3.` and `Conv_3`.
_NUMBER = re.compile(r"(?<![^._/])[0-9]{1,9}(?![^._/])")


def layer_of(tensor: TensorRow) -> str:
    return tensor.layer or tensor.name


def number_of(layer: str) -> int | None:
    """Give the first number in a name. Later ones are such as an expert's."""
    match = _NUMBER.search(layer)
    return int(match[0]) if match else None


def kind_of(layer: str) -> str:
    return _NUMBER.sub("*", layer)


class LayerNames:
    def __init__(self, model: ModelReport) -> None:
        self._weights = model.facts(WeightsFacts)

    @cached_property
    def _layers(self) -> dict[str, str]:
        if self._weights is None:
            return {}
        return {tensor.name: tensor.layer for tensor in self._weights.tensors or () if tensor.layer}

    @cached_property
    def _indexes(self) -> dict[str, int]:
        tensors = self._weights.tensors or () if self._weights else ()
        return {tensor.name: index for index, tensor in enumerate(tensors)}

    def index_of(self, subject: str) -> int | None:
        """Which of the model's tensors a finding's subject is."""
        return self._indexes.get(subject)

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
