"""What exporters make of a BatchNorm: they fold it into the convolution before it, or into two vectors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from validator.architectures.config import ModelConfig
from validator.bridges.onnx.candidates import Candidate
from validator.bridges.onnx.settings import numbers_under
from validator.bridges.onnx.slots import Slot
from validator.formats.onnx.match.operands import Affine, normalizing, shifting
from validator.tensors.lazy import Array, InMemory
from validator.tensors.tensor import Tensor
from validator.weights.pair import Hypothesis

PYTORCH_EPSILON = 1e-5
TENSORFLOW_EPSILON = 1e-3
# Real blocks have a handful of norms, a dozen modules deep at most. These bounds keep the search linear.
MAX_NEIGHBOURS = 32
MAX_NESTING = 32
_VARIANCE = ".running_var"
_NUMBER = re.compile(r"[0-9]+")


@dataclass(frozen=True, eq=False)
class BatchNorm:
    module: str
    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    epsilon: float

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.weight, self.bias, self.mean, self.variance

    @cached_property
    def affine(self) -> Affine:
        return normalizing(*(tensor.array().astype(np.float64) for tensor in self.tensors), epsilon=self.epsilon)


class BatchNorms:
    """A checkpoint's BatchNorms, each once for every epsilon that it may have."""

    def __init__(self, parameters: Mapping[str, Tensor], config: ModelConfig) -> None:
        self._below: dict[tuple[str, int], list[BatchNorm]] = {}
        self._all = list(_find(parameters, _epsilons(config)))
        for norm in self._all:
            for module in _enclosing_modules(norm.module):
                self._below.setdefault((module, norm.weight.size), []).append(norm)

    def __bool__(self) -> bool:
        return bool(self._below)

    def frozen(self) -> Iterator[Candidate]:
        """A frozen BatchNorm, as in DETR's backbone, is exported as a Mul by its gain and an Add of its shift."""
        for norm in self._all:
            gain = InMemory(norm.affine.gain)
            yield Candidate(norm.weight.name, gain, (norm.weight, norm.variance), "folded", gain, reader="Mul")
            yield replace(folded_bias(None, norm), reader="Add")

    def near(self, layer: str, channels: int) -> list[BatchNorm]:
        """List the norms in the smallest module around a layer that has any. Those with its number come first."""
        for module in _enclosing_modules(layer):
            if norms := self._below.get((module, channels)):
                return sorted(norms[:MAX_NEIGHBOURS], key=lambda norm: _own_number(norm.module) != _own_number(layer))
        return []


def _epsilons(config: ModelConfig) -> list[float]:
    """No tensor holds the epsilon. transformers' configs name one that is not PyTorch's default; timm's do not."""
    declared = numbers_under("norm_eps", config.values) | numbers_under("bn_eps", config.values)
    if others := declared - {PYTORCH_EPSILON}:
        return [PYTORCH_EPSILON, max(others)]
    return [PYTORCH_EPSILON, TENSORFLOW_EPSILON] if config.model_type in ("", "timm_wrapper") else [PYTORCH_EPSILON]


def _find(parameters: Mapping[str, Tensor], epsilons: list[float]) -> Iterator[BatchNorm]:
    for name, variance in parameters.items():
        if not name.endswith(_VARIANCE) or len(variance.shape) != 1:
            continue
        module = name.removesuffix(_VARIANCE)
        weight, bias, mean = (parameters.get(f"{module}.{part}") for part in ("weight", "bias", "running_mean"))
        if weight and bias and mean and weight.shape == bias.shape == mean.shape == variance.shape:
            yield from (BatchNorm(module, weight, bias, mean, variance, epsilon) for epsilon in epsilons)


def _enclosing_modules(module: str) -> list[str]:
    """List from the innermost outwards."""
    parts = module.split(".", MAX_NESTING)
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _own_number(module: str) -> list[str]:
    return _NUMBER.findall(module.rpartition(".")[2])


def folded_weight(kernel: Candidate, norm: BatchNorm, slot: Slot) -> Candidate:
    def times(gain: Array) -> Candidate:
        return kernel.times(InMemory(slot.by_output(gain.astype(np.float32)), kernel.shape), "folded")

    def mistakes() -> Iterator[Hypothesis]:
        yield Hypothesis(expected=kernel.values, sentence=f"{norm.module} was not folded in")
        for term, gain in (
            (f"a variance of 1, not with {norm.variance.name}", norm.weight.array()),
            (f"an epsilon of {TENSORFLOW_EPSILON}", replace(norm, epsilon=TENSORFLOW_EPSILON).affine.gain),
        ):
            yield Hypothesis(expected=times(gain).values, sentence=f"it was folded with {term}")

    return replace(times(norm.affine.gain), sources=(*kernel.sources, norm.weight, norm.variance), mistakes=mistakes)


def folded_bias(bias: Tensor | None, norm: BatchNorm) -> Candidate:
    folded = norm.affine if bias is None else shifting(bias.array().astype(np.float64)).then(norm.affine)
    sources = (norm.bias, norm.mean) if bias is None else (bias, norm.bias, norm.mean)
    return Candidate(norm.bias.name, InMemory(folded.shift), sources, "folded", InMemory(folded.magnitude))
