"""Step 3 for an ONNX model and its checkpoint: node attributes and the configs beside it, against config.json."""

from __future__ import annotations

from collections.abc import Iterator

from validator.architectures.config import ModelConfig, Setting, first_number
from validator.bridges.onnx.attention import FUSED_ATTENTIONS, check_attention
from validator.bridges.onnx.norms import check_epsilons
from validator.bridges.onnx.rotary import check_rotary
from validator.bridges.onnx.settings import numbers_under
from validator.formats.onnx.file.model import Node, OnnxModel
from validator.formats.onnx.match.layers import Layers
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.loaders.transformers import effective_config
from validator.report import Finding, StepResult
from validator.rules.conversion import HYPERPARAMETER_CHANGED
from validator.steps.auxiliary.listing import folders_of
from validator.steps.metadata import metadata_result
from validator.steps.side_files import folder
from validator.steps.side_files.config import config_changes
from validator.steps.side_files.folder import SideFiles
from validator.system.documents import as_object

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
    config = ModelConfig(effective_config(values))
    layers = job.quantized.derived(Layers)
    findings = [
        finding
        for check in (_head_counts, check_attention, check_epsilons, check_rotary)
        for finding in check(layers, config)
    ]
    folders = folders_of(job.pair)
    if not isinstance(folders, str):
        files = SideFiles(folders[1], job.settings.workspace)
        if exported := files.json(folder.CONFIG):
            # An exporter marks the half of an encoder and decoder that it wraps.
            findings += [change.finding for change in config_changes(values, exported, ignored=["is_decoder"])]
        findings += _genai_settings(files, config)
    return metadata_result(job.pair, findings)


def _head_counts(layers: Layers, config: ModelConfig) -> Iterator[Finding]:
    of_towers = _head_counts_of_towers(config)
    for node in layers.nodes:
        if node.op not in FUSED_ATTENTIONS:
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
        return list(numbers_under("heads", config.values))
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
