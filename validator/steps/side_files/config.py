"""What changed between two config.json files, and how much that matters."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from validator.architectures.config import ModelConfig, Setting
from validator.report import Severity
from validator.rules import auxiliary as rules
from validator.steps.side_files.differences import QUANTIZER_STAMPS, Change, Difference, setting_differences
from validator.steps.side_files.folder import CONFIG, JsonObject

# How the model is stored, loaded or trained. None of these changes what it computes at inference.
_WITHOUT_EFFECT = frozenset(
    {"dtype", "torch_dtype", "use_cache", "attn_implementation", "_attn_implementation", "gradient_checkpointing"}
    | {"initializer_range", "pretraining_tp", "transformers.js_config", "unsloth_version", "unsloth_fixed"}
    | {"output_attentions", "output_hidden_states", "return_dict", "torchscript", "export_model_type"}
    | QUANTIZER_STAMPS
)
# Tools change these on purpose: a pad token for batched calibration, the class that an export wraps.
_ADJUSTED_BY_TOOLS = frozenset({"pad_token_id", "architectures", "auto_map", "is_decoder", "is_encoder_decoder"})
# transformers writes these whatever their value. If one is lost, the loader takes its class's default instead.
_ALWAYS_SAVED = frozenset(
    {"model_type", "hidden_act", "hidden_activation", "rope_theta", "rope_scaling"}
    | {spelling for setting in Setting for spelling in setting.value}
)


def config_changes(source: JsonObject, copy: JsonObject, ignored: Collection[str] = ()) -> Iterator[Change]:
    """Compare two config.json files. Keys named in `ignored` are left out at any depth."""
    left_out = _WITHOUT_EFFECT.union(ignored)
    for found in setting_differences(ModelConfig(source).canonical(), ModelConfig(copy).canonical()):
        if left_out.isdisjoint(found.keys):
            yield Change(rules.CONFIG_CHANGED, CONFIG, str(found), _severity(found))


def _severity(found: Difference) -> Severity:
    key = found.keys[-1]
    if key == "tie_word_embeddings" and found.copy is not True:
        return Severity.NOTE  # an untied head is a tensor, which is judged with the weights
    if found.is_added:
        return Severity.NOTE  # a later transformers writes out more of its defaults
    if found.is_lost:
        return Severity.NOTE if _ALWAYS_SAVED.isdisjoint(found.keys[-2:]) else Severity.ERROR
    if not _ADJUSTED_BY_TOOLS.isdisjoint(found.keys) or "dropout" in key:
        return Severity.WARNING
    return Severity.ERROR
