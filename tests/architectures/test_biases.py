"""Which biases a config switches on, held to what transformers builds."""

import pytest

from validator.architectures.biases import switch_of

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "attention_bias": True, "mlp_bias": True}
UP = "model.layers.0.mlp.up_proj.bias"
OUT = "model.layers.0.self_attn.o_proj.bias"


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        (UP, {}, "mlp_bias"),
        (OUT, {}, "attention_bias"),
        (UP, {"mlp_bias": False}, None),
        ("model.layers.0.input_layernorm.bias", {}, None),
        ("lm_head.bias", {}, None),
        (UP, {"auto_map": {}}, None),
        (UP, {"architectures": ["LlamaModel"]}, None),
        (UP, {"architectures": ["OwnForCausalLM"]}, None),
        (UP, {"model_type": "own"}, None),
    ],
)
def test_only_a_key_that_the_loader_reads_switches_a_bias_on(name, changes, key):
    assert switch_of(name, LLAMA | changes) == key


@pytest.mark.parametrize(
    ("model_type", "switched"), [("llama", 7), ("qwen3", 4), ("gemma2", 4), ("mistral", 0), ("glm4", 0)]
)
def test_transformers_has_a_parameter_for_each_bias_that_is_switched_on(model_type, switched):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    flags = {"attention_bias": True, "mlp_bias": True}
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, **flags)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    values = {"model_type": model_type, "architectures": [type(model).__name__], **flags}
    biases = {f"{name}.bias" for name, _ in model.named_modules() if switch_of(f"{name}.bias", values)}
    assert len(biases) == switched
    assert biases <= dict(model.named_parameters()).keys()
