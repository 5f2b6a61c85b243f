"""Step 3 for an ONNX model and its checkpoint: node attributes and the configs beside it, against config.json."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from validator.architectures.config import ModelConfig, Setting, first_number
from validator.architectures.families import family_of
from validator.bridges.onnx.batch_norms import PYTORCH_EPSILON
from validator.bridges.onnx.rotary import check_rotary
from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.match.layers import Layers
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import Finding, Severity, StepResult
from validator.rules.conversion import HYPERPARAMETER_CHANGED
from validator.steps.auxiliary.listing import folders_of
from validator.steps.metadata import metadata_result
from validator.steps.side_files import folder
from validator.steps.side_files.config import config_changes
from validator.steps.side_files.folder import SideFiles, as_list, as_object
from validator.tensors.dtypes import FLOAT

_FUSED_ATTENTIONS = traits.ATTENTIONS | {"QAttention"}
_LAYER_NORMS = {op for op in traits.NORMALIZATIONS if "Layer" in op or "RMS" in op} | {"EmbedLayerNormalization"}
# The keys of genai_config.json's `model` and `model.decoder` that repeat a setting.
_GENAI_SETTINGS = {
    "vocab_size": Setting.VOCABULARY_SIZE,
    "hidden_size": Setting.HIDDEN_SIZE,
    "num_hidden_layers": Setting.LAYERS,
    "num_attention_heads": Setting.HEADS,
    "num_key_value_heads": Setting.KV_HEADS,
    "head_size": Setting.HEAD_SIZE,
}


def run(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    values = job.reference.config
    if not values:
        return metadata_result(job.pair, (), "the checkpoint has no config.json, so no setting was compared")
    config = ModelConfig(values)
    layers = job.quantized.derived(Layers)
    findings = [*_head_counts(layers, config), *_epsilons(layers, config), *check_rotary(layers, config)]
    folders = folders_of(job.pair)
    if not isinstance(folders, str):
        files = SideFiles(folders[1], job.settings.workspace)
        if exported := files.json(folder.CONFIG):
            findings += [change.finding for change in config_changes(values, exported)]
        findings += _genai_settings(files, config)
    return metadata_result(job.pair, findings)


def _numbers_under(word: str, values: Mapping[str, Any]) -> dict[float, str]:
    """Collect the numbers of all keys that contain a word, with those of each tower's own config."""
    sections = [values, *(value for value in values.values() if isinstance(value, Mapping))]
    return {
        number: key
        for section in sections
        for key, value in section.items()
        if word in key
        for number in as_list(value) or [value]
        if type(number) in (int, float) and 0 < number < 2**63
    }


def _head_counts(layers: Layers, config: ModelConfig) -> Iterator[Finding]:
    of_towers = _head_counts_of_towers(config)
    for node in layers.nodes:
        if node.op not in _FUSED_ATTENTIONS:
            continue
        for attribute, expected in _expected_head_counts(node, config):
            found = node.integer(attribute, 0)
            if found and found not in (*expected, *of_towers):
                message = f"its {attribute} is {found}, but config.json gives {expected[0]}"
                yield HYPERPARAMETER_CHANGED.at(node.label, message)


def _head_counts_of_towers(config: ModelConfig) -> list[float]:
    """An encoder, a decoder and a vision tower may each have their own count."""
    has_sections = any(key.endswith("_config") and key != "transformers.js_config" for key in config.values)
    if has_sections or config.values.get("is_encoder_decoder"):
        return list(_numbers_under("heads", config.values))
    return []


def _expected_head_counts(node: Node, config: ModelConfig) -> Iterator[tuple[str, list[int]]]:
    heads = config.count(Setting.HEADS)
    if heads is None or config.kv_heads is None:
        return
    yield "num_heads", [heads]
    yield "q_num_heads", [heads]
    if node.op == "Attention":  # torch may repeat the keys and values for every head before it
        yield "kv_num_heads", [config.kv_heads, heads]
    else:
        yield "kv_num_heads", [config.kv_heads]


def _epsilons(layers: Layers, config: ModelConfig) -> Iterator[Finding]:
    declared = config.declared(Setting.NORM_EPSILON)
    if declared is None:
        return
    allowed = {float(np.float32(number)) for number in _numbers_under("eps", config.values)}
    found = dict(_norm_epsilons(layers))
    odd = [node for node, epsilon in found.items() if epsilon not in allowed]
    if odd:
        message = (
            f"{len(odd):,} of {len(found):,} norms have another epsilon than config.json: "
            f"this one has {found[odd[0]]:.6g}, and {declared}"
        )
        severity = _severity_of_epsilons(set(found.values()), allowed, config)
        yield HYPERPARAMETER_CHANGED.at(odd[0].label, message, severity=severity)


def _severity_of_epsilons(found: set[float], allowed: set[float], config: ModelConfig) -> Severity:
    """Many models leave a few norms at PyTorch's default. Some, such as SegFormer, never read the setting at all."""
    if found & allowed or "vision_config" in config.values:
        return Severity.NOTE
    all_at_default = found == {float(np.float32(PYTORCH_EPSILON))}
    reads_the_setting = "rms_norm_eps" in config.values or family_of(config).is_known
    if all_at_default and not reads_the_setting:
        return Severity.WARNING
    return Severity.ERROR


def _norm_epsilons(layers: Layers) -> Iterator[tuple[Node, float]]:
    for node in layers.nodes:
        if node.op in _LAYER_NORMS and "epsilon" in node.attributes:
            yield node, node.number("epsilon", 0)
        elif node.op == "Sqrt" and (epsilon := _added_before(node, layers)) is not None:
            yield node, epsilon


def _added_before(root: Node, layers: Layers) -> float | None:
    """Read the epsilon of a norm that is spelt out: Sqrt(ReduceMean(...) + epsilon)."""
    addition = layers.at(_producer(root.input(0), layers))
    if addition is None or addition.kind != "Add":
        return None
    mean = _producer(addition.data, layers)
    if mean is None or mean.op != "ReduceMean":
        return None
    return _float32_scalar(addition.constants[0])


def _producer(value: Value | None, layers: Layers) -> Node | None:
    origin = layers.origin(value)
    return origin.producer if origin else None


def _float32_scalar(constant: Constant) -> float | None:
    """Half precision cannot hold a small epsilon, so such a constant says nothing."""
    if constant.is_quantized or constant.tensor.dtype is not FLOAT:
        return None
    if constant.size != 1 or not constant.tensor.readable:
        return None
    return float(constant.array().item())


def _genai_settings(files: SideFiles, config: ModelConfig) -> Iterator[Finding]:
    model = as_object(files.json(folder.GENAI_CONFIG).get("model"))
    values = {**model, **as_object(model.get("decoder"))}
    for key, setting in _GENAI_SETTINGS.items():
        found = first_number(values, key)
        expected = config.declared(setting)
        if found and expected and found.value != expected.value:
            yield HYPERPARAMETER_CHANGED.at(
                folder.GENAI_CONFIG, f"{found}, but in the checkpoint's config.json {expected}"
            )
