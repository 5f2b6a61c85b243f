"""The epsilons of an export's norms, against config.json."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from validator.architectures.attention import ROTARIES
from validator.architectures.config import ModelConfig, Setting
from validator.architectures.families import family_of
from validator.bridges.onnx.batch_norms import PYTORCH_EPSILON
from validator.bridges.onnx.settings import numbers_under
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.norms import spelt_norms
from validator.formats.onnx.match.layers import Layers
from validator.report import Finding, Severity
from validator.rules.conversion import HYPERPARAMETER_CHANGED
from validator.tensors.dtypes import FLOAT

_LAYER_NORMS = {op for op in traits.NORMALIZATIONS if "Layer" in op or "RMS" in op} | {"EmbedLayerNormalization"}
_AS_STORED = float(np.float32(PYTORCH_EPSILON))


def check_epsilons(layers: Layers, config: ModelConfig) -> Iterator[Finding]:
    declared = config.declared(Setting.NORM_EPSILON)
    if declared is None:
        return
    # An optimizer that fuses the norms of a float16 model finds their epsilons rounded.
    numbers = [number for number in numbers_under("eps", config.values) if number < 1]
    allowed = {*np.array(numbers, np.float32).tolist(), *filter(None, np.array(numbers, np.float16).tolist())}
    found = dict(_epsilons(layers))
    odd = [node for node, epsilon in found.items() if epsilon not in allowed]
    if odd:
        worst = max(odd, key=found.__getitem__)
        message = (
            f"{len(odd):,} of {len(found):,} norms have another epsilon than config.json: "
            f"this one has {found[worst]:.6g}, and {declared}"
        )
        severity = _severity(set(found.values()), allowed, config)
        yield HYPERPARAMETER_CHANGED.at(worst.label, message, severity=severity)


def _severity(found: set[float], allowed: set[float], config: ModelConfig) -> Severity:
    """Many models give a few norms PyTorch's default, or less. SegFormer and ConvNeXt's trunk give that to all."""
    is_plain_decoder = "rms_norm_eps" in config.values and config.model_type in ROTARIES
    is_known = is_plain_decoder or family_of(config).reads_epsilon
    has_tower = "vision_config" in config.values
    may_be_hard_coded = all(0 < epsilon <= _AS_STORED for epsilon in found - allowed)
    if has_tower or (found & allowed and not is_plain_decoder):
        if may_be_hard_coded:
            return Severity.NOTE
        return Severity.ERROR if is_known and not has_tower else Severity.WARNING
    if may_be_hard_coded and not is_known and "rms_norm_eps" not in config.values:
        return Severity.WARNING
    return Severity.ERROR


def _epsilons(layers: Layers) -> Iterator[tuple[Node, float]]:
    """Half precision cannot hold a small epsilon, so such a constant says nothing."""
    for node in layers.nodes:
        if node.op in _LAYER_NORMS:
            default = traits.CONTRIB_EPSILON if node.domain else PYTORCH_EPSILON
            yield node, node.number("epsilon", float(np.float32(default)))
    for root, epsilon, _ in spelt_norms(layers.model):
        if not epsilon.is_quantized and epsilon.tensor.dtype is FLOAT and epsilon.tensor.readable:
            yield root, float(epsilon.array().item())
