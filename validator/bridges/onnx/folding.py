"""Decides whether a layer of an export has a BatchNorm folded in, and which."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from validator.bridges.onnx.batch_norms import BatchNorm, BatchNorms, folded_bias, folded_weight
from validator.bridges.onnx.candidates import Candidate
from validator.bridges.onnx.search import Search
from validator.bridges.onnx.slots import Role, Slot
from validator.bridges.samples import MAX_DISTANCE
from validator.formats.onnx.match.layers import Layers
from validator.tensors.lazy import Array
from validator.tensors.tensor import Tensor


@dataclass(frozen=True)
class Fold:
    weight: Candidate
    bias: Candidate
    fits: bool
    """The layer's values resemble it. Otherwise it is only what the layer was meant to hold."""


class Folds:
    def __init__(self, layers: Layers, parameters: Mapping[str, Tensor], norms: BatchNorms, search: Search) -> None:
        self._layers = layers
        self._parameters = parameters
        self._norms = norms
        self._search = search

    def may_have_one(self, weight: Slot, bias: Slot | None) -> bool:
        if not self._norms or weight.role not in (Role.KERNEL, Role.MATRIX):
            return False
        if bias and bias.shape != (weight.layer.channels,):
            return False
        reader = self._layers.reader(weight.layer.output)
        return reader is None or reader[0].op != "BatchNormalization"

    def choose(self, weight: Slot, bias: Slot | None, kernels: Sequence[Candidate]) -> Fold | None:
        """Pick one of the kernels and a norm near it. Give None if a kernel alone is the better match."""
        channels = weight.layer.channels
        options = [(kernel, norm) for kernel in kernels for norm in self._norms.near(kernel.module, channels)]
        if not options:
            return None
        weights = [folded_weight(kernel, norm, weight) for kernel, norm in options]
        distances = self._search.distances(weight, weights)
        folded = distances.min()
        alone = self._search.distances(weight, kernels).min()
        gained_bias = bias is not None and not any(map(self._bias_of, kernels))
        if not _is_folded(folded, alone, gained_bias=gained_bias):
            return None

        biases = [self._folded_bias(kernel, norm) for kernel, norm in options]
        if folded >= MAX_DISTANCE:
            return Fold(weights[0], biases[0], fits=False)
        if bias:
            distances = _joint_distances(distances, self._search.distances(bias, biases))
        best = int(distances.argmin())
        return Fold(weights[best], biases[best], fits=True)

    def _bias_of(self, kernel: Candidate) -> Tensor | None:
        return self._parameters.get(f"{kernel.module}.bias")

    def _folded_bias(self, kernel: Candidate, norm: BatchNorm) -> Candidate:
        bias = self._bias_of(kernel)
        if bias is not None and bias.shape == norm.bias.shape:
            return folded_bias(bias, norm)
        return folded_bias(None, norm)


def _joint_distances(of_weights: Array, of_biases: Array) -> Array:
    """Rank the folds whose weights fit.

    A bias is stored more finely than the weights, so only it tells two epsilons apart. In a product each distance
    counts by its ratio to its rivals'; in a sum the rounding of the weights would drown the bias.
    """
    least = np.finfo(np.float32).tiny
    joint = np.log(of_weights.clip(min=least)) + np.log(of_biases.clip(least, MAX_DISTANCE))
    return np.where(of_weights < MAX_DISTANCE, joint, np.inf)


def _is_folded(folded: float, alone: float, *, gained_bias: bool) -> bool:
    """Decide by the distances to the best kernel with a norm and without.

    Folding makes a bias. So a layer that has one, where the checkpoint has none, was meant to be folded.
    """
    if folded < MAX_DISTANCE:
        return gained_bias or folded <= alone
    return gained_bias and alone >= MAX_DISTANCE
