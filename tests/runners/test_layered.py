"""A layer at a time gives what transformers gives with the whole model in memory."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.support.tools import needs_torch
from validator.formats.safetensors.network import float_network
from validator.formats.safetensors.source import open_source
from validator.runners import layered
from validator.runners.rounding import Rounding, StaticRange
from validator.runners.worker import Limits
from validator.tensors.dtypes import FLOAT8E4M3FN
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Lazy

pytestmark = needs_torch
TOKENS = tuple(range(3, 43))
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
EXPERTS = {"intermediate_size": 48, "num_key_value_heads": 1, "num_local_experts": 4, "num_experts_per_tok": 2}


class Watched(Lazy):
    def __init__(self, inner, sizes):
        self.inner, self.shape, self.sizes = inner, inner.shape, sizes

    def read(self, box):
        values = self.inner.read(box)
        self.sizes.append(values.size)
        return values


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with closing(layered.Transformers(tmp_path_factory.mktemp("runner"), Limits(600))) as runner:
        yield runner


def saved(folder, model_type, **config):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **config)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def predict(runner, network, folder):
    prediction = runner.predict(network, [TOKENS], folder, lambda done: None)
    return next(prediction.logits[0].rows(len(TOKENS))), prediction


@pytest.mark.parametrize(("model_type", "config"), [("mixtral", EXPERTS), ("gpt_oss", EXPERTS), ("gpt2", {})])
def test_the_logits_are_those_of_transformers(runner, tmp_path, model_type, config):
    expected = saved(tmp_path, model_type, **config)
    with closing(open_source(tmp_path, tmp_path)) as source:
        found, _ = predict(runner, float_network(source, "source"), tmp_path)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_no_matrix_is_read_whole_and_each_expert_has_its_own_range(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(layered, "BAND", 256)
    expected = saved(tmp_path, "mixtral", **EXPERTS)
    sizes = []
    with closing(open_source(tmp_path, tmp_path)) as source:
        network = float_network(source, "source")
        experts = [name for name in network.tensors if ".experts." in name]
        scale = np.array(0.05, np.float32)
        network = replace(
            network,
            tensors={name: Watched(tensor, sizes) for name, tensor in network.tensors.items()},
            input_roundings={name: Rounding(Grid(FLOAT8E4M3FN), StaticRange(name, scale)) for name in experts},
            cache_roundings={(1, "k"): Rounding(Grid(FLOAT8E4M3FN), StaticRange("keys", scale))},
        )
        found, prediction = predict(runner, network, tmp_path)
    assert max(sizes) <= 256
    assert set(prediction.usage) == {*experts, "keys"}
    assert 0 < np.median(np.abs(found - expected)) < 0.1 * expected.std()
