"""Asks transformers under which names each model looks for its tensors, and compressed-tensors for its presets.

Each model is built without memory, from its default config. Prints JSON.
"""

import json
import re
import sys
import warnings

import compressed_tensors
import torch
import transformers
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightTransform
from transformers.models.auto import modeling_auto as auto

# The classes that models are published as. Any other has the body of one of these, and a small head.
WITH_HEADS = (
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)
PRESET_KEYS = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic")


def classes_of(model_type):
    found = [table[model_type] for table in WITH_HEADS if model_type in table]
    found = found or [auto.MODEL_MAPPING_NAMES.get(model_type)]
    return [name for name in dict.fromkeys(found) if isinstance(name, str)]


def pattern(name, prefix):
    module = re.sub(r"\.(weight|bias)$", "", name.removeprefix(f"{prefix}."))
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", module)


def rule(transform):
    """Give a renaming as [whether it converts, where it applies, the expression, the replacement]."""
    if type(transform).rename_source_key is not WeightTransform.rename_source_key:
        raise NotImplementedError("it renames by code of its own")
    scopes = [""]
    if transform.scope_prefix is not None:
        scope = f"{transform.scope_prefix}." if transform.scope_prefix else ""
        scopes = [f"{transform.base_model_prefix}.{scope}" if transform.base_model_prefix else scope, scope]
    converts = isinstance(transform, WeightConverter)
    return [converts, scopes, transform.compiled_sources.pattern, transform.target_patterns[0]]


def describe(name):
    cls = getattr(transformers, name)
    config = cls.config_class()
    with torch.device("meta"):
        model = cls(config)
    prefix = model.base_model_prefix
    linear = {pattern(each, prefix) for each, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    others = {pattern(each, prefix) for each in model.state_dict()} - linear
    return {
        "prefix": prefix,
        "parts": {key: getattr(getattr(config, key, None), "model_type", None) for key in config.sub_configs},
        "linear": " ".join(sorted(linear)),
        "other": " ".join(sorted(others)),
        "rules": [rule(each) for each in get_model_conversion_mapping(model)],
    }


def presets():
    def plain(arguments):
        return {key: value for key, value in arguments.model_dump(mode="json").items() if key in PRESET_KEYS}

    sides = ("weights", "input_activations")
    return {
        name: {side: plain(scheme[side]) for side in sides if scheme.get(side)}
        for name, scheme in PRESET_SCHEMES.items()
    }


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    classes, by_model_type, rules, unbuilt = {}, {}, {}, []
    for model_type in sys.argv[1:] or sorted(transformers.CONFIG_MAPPING.keys()):
        for name in classes_of(model_type):
            try:
                if name not in classes:
                    entry = describe(name)
                    entry["rules"] = [rules.setdefault(json.dumps(each), len(rules)) for each in entry["rules"]]
                    classes[name] = entry
            except Exception:  # its default config may be incomplete, or it may need a package or code of its own
                unbuilt.append(name)
            else:
                by_model_type.setdefault(model_type, name)
    found = {
        "version": transformers.__version__,
        "compressed_tensors_version": compressed_tensors.__version__,
        "presets": presets(),
        "rules": {number: json.loads(text) for text, number in rules.items()},
        "by_model_type": by_model_type,
        "classes": classes,
        "unbuilt": sorted(set(unbuilt)),
    }
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
