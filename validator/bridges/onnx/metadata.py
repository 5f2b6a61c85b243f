"""Step 3 for an ONNX model and its checkpoint: node attributes and the configs beside it, against config.json."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from validator.architectures.attention import ROTARIES
from validator.architectures.config import ModelConfig, Setting, first_number
from validator.bridges.onnx.attention import FUSED_ATTENTIONS, check_attention
from validator.bridges.onnx.norms import check_epsilons
from validator.bridges.onnx.rotary import check_rotary
from validator.bridges.onnx.settings import numbers_under
from validator.formats.onnx.file.model import OnnxModel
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

# The keys of genai_config.json's `model` and `model.decoder` that repeat a setting, and its keys in config.json.
_GENAI_SETTINGS = {
    "vocab_size": Setting.VOCABULARY_SIZE.value,
    "hidden_size": Setting.HIDDEN_SIZE.value,
    "num_hidden_layers": ("decoder_layers", *Setting.LAYERS.value),
    "num_attention_heads": ("decoder_attention_heads", *Setting.HEADS.value),
    "num_key_value_heads": Setting.KV_HEADS.value,
    "head_size": Setting.HEAD_SIZE.value,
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
    heads = config.count(Setting.HEADS)
    if heads is None or config.values.get("pruned_heads"):
        return
    expected = {"num_heads": heads, "q_num_heads": heads}
    # Falcon and ChatGLM count their keys' heads under names of their own.
    if config.count(Setting.KV_HEADS) or config.text_model_type in ROTARIES:
        expected["kv_num_heads"] = config.kv_heads or heads
    of_towers = _head_counts_of_towers(config)
    for node in layers.nodes:
        # torch may repeat the keys and values for every head before an Attention.
        allowed = of_towers | {heads} if node.op == "Attention" else of_towers
        for attribute, count in expected.items() if node.op in FUSED_ATTENTIONS else ():
            found = node.integer(attribute, count)
            if found != count and found not in allowed:
                yield HYPERPARAMETER_CHANGED.at(
                    node.label, f"its {attribute} is {found}, but config.json gives {count}"
                )


def _head_counts_of_towers(config: ModelConfig) -> set[float]:
    """An encoder, a decoder and a vision tower may each have their own count."""
    sections = {key: value for key, value in config.values.items() if isinstance(value, Mapping)}
    return numbers_under("heads", config.values if config.values.get("is_encoder_decoder") else sections)


def _genai_settings(files: SideFiles, config: ModelConfig) -> Iterator[Finding]:
    model = as_object(files.json(folder.GENAI_CONFIG).get("model"))
    values = {**model, **as_object(model.get("decoder"))}
    for key, spellings in _GENAI_SETTINGS.items():
        found = first_number(values, key)
        expected = first_number(config.values, *spellings)
        if found and expected and found.value != expected.value:
            yield HYPERPARAMETER_CHANGED.at(
                folder.GENAI_CONFIG, f"{found}, but in the checkpoint's config.json {expected}"
            )
