"""Which Linear layers transformers builds with a bias because a key of config.json says so."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from validator.loaders.checkpoints import model_class
from validator.loaders.transformers import config_class

_SWITCHES = {
    "attention_bias": re.compile(r"\.\d+\.self_attn\.[qkvo]_proj\.bias$"),
    "mlp_bias": re.compile(r"\.\d+\.mlp\.(gate|up|down)_proj\.bias$"),
}
# Each causal language model of transformers 5.27 that has such a key was built with it set. These leave some of those
# layers without a bias all the same, or cannot be built from their defaults. All others obey it.
_UNCONFIRMED = re.compile(
    r"bailing_hybrid|cohere_compass|deepseek_v32|dots|gemma3n|gemma4|glm|helium|hunyuan_v1|kimi_linear|mimo_v2_flash"
    r"|nemotron$|param2moe|qwen4_exp|sarvam|seed_oss|solar_open"
)


def switch_of(name: str, config: Mapping[str, Any]) -> str | None:
    """Name the key that makes transformers load this bias and add it. None proves nothing."""
    key = next((key for key, biases in _SWITCHES.items() if config.get(key) is True and biases.search(name)), None)
    if key is None:
        return None
    loaded = model_class(config)
    known = config_class(config.get("model_type"))
    if loaded is None or known is None or key not in known.defaults or _UNCONFIRMED.match(config["model_type"]):
        return None
    return key if loaded.describes(config) and loaded.name.endswith("ForCausalLM") else None
