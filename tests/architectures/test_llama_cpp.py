"""Our account of llama.cpp's converter against the record of what it made of each architecture."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.conversions import check, edit_gguf, errors, messages, read_gguf, verified, warnings
from tests.support.fingerprints import fingerprint, recorded, values_for, write_weights
from tests.support.gguf_models import write
from validator.architectures.llama_cpp.catalogue import ARCHITECTURES, CONFIRMED
from validator.bridges.gguf.converter.conversion import conversion_of
from validator.bridges.gguf.converter.restore import restore
from validator.formats.safetensors.file.checkpoint import read_checkpoint
from validator.tensors.lazy import InMemory

KNOWN = [name for name, record in recorded().items() if record["keys"]["general.architecture"] in ARCHITECTURES]
QWEN3_5 = "Qwen3_5ForCausalLM"


def follow(folder, name, **settings):
    """Write the checkpoint, and follow the converter to a file of the recorded shapes."""
    record = recorded()[name]
    write_weights(folder, record["shapes"])
    (folder / "config.json").write_text(json.dumps(record["config"] | settings))
    metadata = SimpleNamespace(architecture=record["keys"]["general.architecture"], length=lambda key: None)
    tensors = {name: SimpleNamespace(name=name, shape=tuple(each[0])) for name, each in record["tensors"].items()}
    return conversion_of(read_checkpoint(folder, folder), SimpleNamespace(metadata=metadata, tensors=tensors))


def arrays(conversion):
    return {name: each.values.array() for name, each in conversion.tensors.items()} | conversion.computed


def converted(folder, name):
    """Write the converter's file again. The first test shows that these are its values."""
    record = recorded()[name]
    tensors = {
        name: values.reshape(record["tensors"][name][0]) for name, values in arrays(follow(folder, name)).items()
    }
    write(folder / "model.gguf", tensors, kind="F32", architecture=record["keys"]["general.architecture"])
    return folder / "model.gguf"


def weights(model):
    return check(model, model.parent, only=["weights"])


@pytest.mark.parametrize("name", KNOWN)
def test_each_tensor_is_the_converters_and_can_be_restored(tmp_path, name):
    conversion = follow(tmp_path, name)
    made = arrays(conversion)
    expected = recorded()[name]["tensors"]
    assert (made.keys(), conversion.unplaced) == (expected.keys(), [])
    for tensor, (shape, length, cosine) in expected.items():
        assert made[tensor].squeeze().shape == tuple(size for size in shape if size != 1), tensor
        assert np.allclose(fingerprint(made[tensor]), [length, cosine], rtol=1e-5, atol=1e-6), tensor

    # The file's values must come back, not the checkpoint's, so those are made to differ.
    plain = all(each.arithmetic is None and each.how != "cut" for each in conversion.tensors.values())
    restored = restore(conversion, {name: InMemory(-values if plain else values) for name, values in made.items()})
    assert restored.keys() == {source.name for each in conversion.tensors.values() for source in each.sources}
    for tensor, values in restored.items():
        source = values_for(tensor, values.shape)
        assert np.allclose(values.array(), -source if plain else source, atol=1e-6), tensor


def test_every_confirmed_architecture_has_a_record():
    assert {recorded()[name]["keys"]["general.architecture"] for name in KNOWN} == CONFIRMED


@pytest.mark.parametrize(
    "name",
    [QWEN3_5, "GptOssForCausalLM", "DeepseekV3ForCausalLM", "FalconH1ForCausalLM", "Gemma4ForCausalLM-experts"],
)
def test_the_file_is_verified_and_a_change_in_any_tensor_is_found(tmp_path, name):
    model = converted(tmp_path, name)
    report = weights(model)
    assert (errors(report), warnings(report), verified(report), report.incomplete) == (set(), set(), 1, False)
    tensors = read_gguf(model)[1]
    for values in tensors.values():
        values.flat[0 if values.ndim == 1 else -1] += 0.25  # in different channels, or it may be a rescale
    edit_gguf(model, tensors=tensors)
    assert {subject for _, subject in errors(weights(model))} == set(tensors)


@pytest.mark.parametrize(
    ("name", "tensor", "source", "cause"),
    [
        (QWEN3_5, "blk.0.ssm_out.weight", "model.layers.0.linear_attn.out_proj.weight", "heads were not reordered"),
        ("FalconH1ForCausalLM", "output.weight", "lm_head.weight", "multiplier was not folded"),
    ],
)
def test_a_step_that_was_left_out_is_named(tmp_path, name, tensor, source, cause):
    model = converted(tmp_path, name)
    edit_gguf(model, tensors={tensor: values_for(source, recorded()[name]["shapes"][source])})
    report = weights(model)
    assert (errors(report), cause in messages(report)) == ({("weight_mismatch", tensor)}, True)


@pytest.mark.parametrize(
    ("absent", "missing"),
    [
        (("blk.4.",), set()),
        (("blk.0.", "blk.1.", "blk.2.", "blk.3."), set()),
        (("blk.4.nextn.enorm",), {("tensor_missing", "blk.4.nextn.enorm.weight")}),
    ],
    ids=["--no-mtp", "--mtp", "in part"],
)
def test_the_layer_for_multi_token_prediction_is_whole_or_absent(tmp_path, absent, missing):
    model = converted(tmp_path, QWEN3_5)
    edit_gguf(model, tensors={name: None for name in read_gguf(model)[1] if name.startswith(absent)})
    assert errors(weights(model)) == missing


def test_an_earlier_converter_left_latent_attention_whole(tmp_path):
    model = converted(tmp_path, "DeepseekV2ForCausalLM")
    source = "model.layers.0.self_attn.kv_b_proj.weight"
    whole = values_for(source, recorded()["DeepseekV2ForCausalLM"]["shapes"][source])
    changes = {"blk.0.attn_kv_b.weight": whole, "blk.0.attn_k_b.weight": None, "blk.0.attn_v_b.weight": None}
    edit_gguf(model, tensors=changes)
    report = weights(model)
    assert (errors(report), verified(report)) == (set(), 1)


def test_trained_numbers_that_are_stored_as_keys(tmp_path):
    model = converted(tmp_path, "ApertusForCausalLM")
    keys = {key: values for key, values in recorded()["ApertusForCausalLM"]["keys"].items() if key.startswith("xielu")}
    edit_gguf(model, keys=keys)
    assert errors(weights(model)) == set()
    edit_gguf(model, keys={"xielu.alpha_p": keys["xielu.alpha_p"][::-1]})
    assert errors(weights(model)) == {("weight_mismatch", "xielu.alpha_p")}


@pytest.mark.parametrize("value", [0, 7, 2**62, "many", None])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        (QWEN3_5, "linear_num_value_heads"),
        ("Qwen3NextForCausalLM", "linear_key_head_dim"),
        ("DeepseekV2ForCausalLM", "v_head_dim"),
        ("FalconH1ForCausalLM", "mamba_d_ssm"),
    ],
)
def test_a_config_that_does_not_fit_the_tensors_leaves_them_unplaced(tmp_path, name, key, value):
    conversion = follow(tmp_path, name, **{key: value})
    assert conversion.unplaced or arrays(conversion).keys() == recorded()[name]["tensors"].keys()
    assert len(conversion.tensors) > len(recorded()[name]["tensors"]) / 2


def test_the_dense_modules_of_sentence_transformers(tmp_path):
    model = converted(tmp_path, "Gemma3TextModel")
    dense = values_for("linear.weight", (96, 64))
    edit_gguf(model, tensors={"dense_2.weight": dense})
    report = weights(model)
    assert (errors(report), report.incomplete) == (set(), True)
    (tmp_path / "2_Dense").mkdir()
    write_weights(tmp_path / "2_Dense", {"linear.weight": dense.shape})
    report = weights(model)
    assert (errors(report), report.incomplete) == (set(), False)
    edit_gguf(model, tensors={"dense_2.weight": dense[::-1]})
    assert {subject for _, subject in errors(weights(model))} == {"dense_2.weight"}
