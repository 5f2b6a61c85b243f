"""Single edits of a config.json, each labelled by what transformers then does."""

import json

import numpy as np

from tests.support.key_sweep import Edit
from validator.loaders.transformers import effective_config

# Other values that the class accepts, for the settings that are names.
OTHER_NAMES = {"silu": "gelu", "gelu": "relu", "gelu_new": "relu", "gelu_pytorch_tanh": "silu", "default": "linear"}
TOKENS = 48


def edits(config):
    """Drop and change each setting, and write out and change each default that is left out. A key is a path."""
    stated = dict(_leaves(config))
    for path, value in stated.items():
        if path not in ("model_type", "architectures", "transformers_version", "dtype", "torch_dtype"):
            yield Edit("dropped", path)
            if (other := _other(value)) is not None:
                yield Edit("changed", path, other)
    for path, value in _leaves(effective_config(config)):
        if path not in stated and value is not None and "rope_parameters" not in path:
            yield Edit("written out", path, value)
            if (other := _other(value)) is not None:
                yield Edit("added", path, other)


def _leaves(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and "label" not in key:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _other(value):
    if isinstance(value, list):
        return value[::-1] if value != value[::-1] else None
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value * 4 or 0.5 if isinstance(value, float) else value // 2 or 2
    return OTHER_NAMES.get(value) if isinstance(value, str) else None


def edited(config, edit):
    copy = section = json.loads(json.dumps(config))
    *parents, key = edit.key.split(".")
    for parent in parents:
        section = section.setdefault(parent, {})
    if edit.kind == "dropped":
        del section[key]
    else:
        section[key] = edit.value
    return copy


def behaviour(folder, most_parameters=10**7):
    """Give the model's first output on a fixed text; None if transformers refuses it or makes up weights for it."""
    import torch
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        kind = getattr(transformers, config.architectures[0])
        with torch.device("meta"):  # a lost size takes the default of a model with billions of weights
            if kind(config).num_parameters() > most_parameters:
                return None
        model, loaded = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        with torch.no_grad():
            output = model(input_ids=torch.arange(TOKENS)[None] * 5 % 7 + 3)
    except Exception:  # each class refuses a bad config in its own way
        return None
    return None if loaded["missing_keys"] else np.asarray(output.get("logits", output[0])).ravel()
