"""Builds a tiny seeded model with transformers, and saves it as such models are published."""

from __future__ import annotations

import copy
import json
import re
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.architectures import vocabularies
from benchmarks.architectures.recipes import SIZES, TOWER_SIZES, Recipe

MAX_PARAMETERS = 20_000_000
CONTEXT_LENGTH = 512
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
_TEXT_CONFIG = "text_config"


def build(recipe: Recipe, folder: Path) -> torch.nn.Module:
    """Write the checkpoint in bfloat16, and give the model in float32 with the same values."""
    folder.mkdir(parents=True)
    token_ids = vocabularies.WRITERS[recipe.vocabulary](folder)
    model_class = getattr(transformers, recipe.made_as or recipe.architecture)
    config = _tiny_config(model_class.config_class, recipe, token_ids)
    with torch.device("meta"):
        count = model_class(copy.deepcopy(config)).num_parameters()
    if count > MAX_PARAMETERS:
        raise ValueError(f"the model still has {count:,} parameters")
    torch.manual_seed(0)
    model = model_class(config).eval()
    _randomize(model, recipe.spread)
    copy.deepcopy(model).to(torch.bfloat16).save_pretrained(folder)
    _respell_config(folder / "config.json", recipe)
    _respell_weights(folder / "model.safetensors", recipe, config.get_text_config())
    return model


def _tiny_config(config_class: Any, recipe: Recipe, token_ids: dict[str, int]) -> Any:
    default = config_class()
    if _TEXT_CONFIG not in config_class.sub_configs:
        return config_class(**_text_settings(default, recipe, token_ids))
    wrapper = dict(recipe.wrapper)
    for name in config_class.sub_configs:
        inner = getattr(default, name, None)
        if name == _TEXT_CONFIG:
            if kind := recipe.settings.get("model_type"):
                inner = transformers.AutoConfig.for_model(kind)
            wrapper[name] = {"model_type": inner.model_type, **_text_settings(inner, recipe, token_ids)}
        elif inner is not None:
            wrapper[name] = {"model_type": inner.model_type, **_shrunk(inner, TOWER_SIZES), **wrapper.get(name, {})}
    own_ids = {key: value for key, value in token_ids.items() if hasattr(default, key)}
    return config_class(**_shrunk(default, SIZES) | own_ids | wrapper)


def _text_settings(default: Any, recipe: Recipe, token_ids: dict[str, int]) -> dict[str, Any]:
    settings = _shrunk(default, SIZES) | {"bos_token_id": None, "eos_token_id": None} | token_ids
    rope = getattr(default, "rope_parameters", None) or {}
    if "factor" not in rope:  # or else the length must agree with it
        settings |= _shrunk(default, dict.fromkeys(_CONTEXT_KEYS, CONTEXT_LENGTH))
    return settings | copy.deepcopy(recipe.settings)


def _shrunk(default: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    """Take the sizes for which the config has a setting that is in use."""
    values = vars(default)
    return {key: size for key, size in sizes.items() if type(values.get(key)) is int and values[key] > 0}


def _randomize(model: torch.nn.Module, spread: float) -> None:
    """Give every value its own, large enough to matter. A fresh model's norms are all 1, and its biases 0."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            noise = torch.randn(tensor.shape)
            if tensor.ndim > 1 and "norm" not in name and "A_log" not in name:
                tensor.copy_(spread * noise)
            elif tensor.ndim:
                tensor.copy_(tensor.nan_to_num(0, 0, 0) + 0.2 * noise)
            tensor.copy_(tensor.to(torch.bfloat16))


def _respell_config(path: Path, recipe: Recipe) -> None:
    config = json.loads(path.read_text())
    config["architectures"] = [recipe.architecture]
    text = config.get(_TEXT_CONFIG) or config
    for key, value in recipe.published.items():
        text[key] = None if value == "null" else value
        if value == "absent":
            del text[key]
    path.write_text(json.dumps(config, indent=2))


def _respell_weights(path: Path, recipe: Recipe, text_config: Any) -> None:
    tensors = load_file(path)
    if recipe.mtp:
        tensors |= _mtp_layer(tensors, recipe.mtp, text_config)
    if recipe.repeats:
        pattern, first, stop = recipe.repeats
        for name, layer in product(filter(re.compile(pattern).search, list(tensors)), range(first, stop)):
            tensors[re.sub(r"[0-9]+", str(layer), name, count=1)] = torch.randn_like(tensors[name])
    for pattern, replacement in recipe.renames:
        tensors = {re.sub(pattern, replacement, name): values for name, values in tensors.items()}
    for name in filter(re.compile(recipe.transposes or "^$").search, list(tensors)):
        tensors[name] = tensors[name].mT.contiguous()
    save_file({name: values.clone() for name, values in tensors.items()}, path, {"format": "pt"})


def _mtp_layer(tensors: dict[str, torch.Tensor], style: str, config: Any) -> dict[str, torch.Tensor]:
    """transformers builds no such layer. It is one more like the last, behind a projection of two normed inputs."""
    width = config.hidden_size
    last = re.compile(rf"(.*(?<!visual\.)layers\.){config.num_hidden_layers - 1}\.(.+)")
    found = [match for match in map(last.fullmatch, tensors) if match]
    if style == "appended":
        prefix = outer = f"{found[0][1]}{config.num_hidden_layers}."
        norms, projection = ("enorm", "hnorm", "shared_head.norm"), "eh_proj"
        shapes = {f"{outer}{name}.weight": (config.vocab_size, width) for name in ("embed_tokens", "shared_head.head")}
    else:
        prefix, outer = "mtp.layers.0.", "mtp."
        norms, projection = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), "fc"
        shapes = {}
    shapes |= {prefix + match[2]: tensors[match[0]].shape for match in found}
    shapes |= {f"{outer}{norm}.weight": (width,) for norm in norms} | {
        f"{outer}{projection}.weight": (width, 2 * width)
    }
    return {name: (Recipe.spread * torch.randn(shape)).to(torch.bfloat16) for name, shape in shapes.items()}


def last_output(model: torch.nn.Module, tokens: list[int], *, embeds: bool) -> Any:
    """Give the logits, or the embedding, of the last token."""
    ids = torch.tensor([tokens])
    with torch.no_grad():
        if embeds:
            return model.base_model(input_ids=ids).last_hidden_state[0, -1].numpy()
        return model(input_ids=ids, use_cache=False).logits[0, -1].numpy()
