"""The spellings that loaders accept for one layout, and the layouts that have no fixture of their own."""

import json
import shutil
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from tests.support.checkpoints import (
    BF16,
    CONFIG,
    FIXTURES,
    SOURCE,
    Checked,
    copy_fixture,
    edit_config,
    edit_declaration,
    edit_json,
    edit_tensors,
    load,
    save,
)
from validator.formats.safetensors.source import open_source

FP8 = ml_dtypes.float8_e4m3fn
MODULES = [name.removesuffix(".weight") for name in sorted(SOURCE) if name.endswith("_proj.weight")]
LAYER = "model.layers.0.mlp.down_proj"
GPT_OSS = FIXTURES / "gpt_oss"


def is_clean(checked):
    return (checked.status, checked.errors | checked.warnings, checked.verified) == ("success", set(), 1)


def written(folder, encode, declaration=None, metadata=None):
    """Write the source with each projection as the parts that `encode` makes of it."""
    tensors = dict(SOURCE)
    for module in MODULES:
        parts = encode(tensors.pop(f"{module}.weight").astype("f4"))
        tensors |= {f"{module}.{part}": values for part, values in parts.items()}
    config = CONFIG | ({"quantization_config": declaration} if declaration else {})
    return save(folder, tensors, config, metadata=metadata)


def renamed(model, old, new):
    with edit_tensors(model) as tensors:
        for name in [name for name in tensors if name.endswith(old)]:
            tensors[name.removesuffix(old) + new] = tensors.pop(name)


@pytest.mark.parametrize("scale", ["scale", "qscale_weight"])
def test_block_scales_under_another_name(tmp_path, scale):
    model = copy_fixture("fp8_block", tmp_path)
    renamed(model, "weight_scale_inv", scale)
    assert is_clean(Checked(model))


@pytest.mark.parametrize(
    ("part", "errors"), [("input_scale", set()), ("activation_scale", set()), (None, {"safetensors_tensor_absent"})]
)
def test_static_fp8_needs_a_scale_under_either_name(tmp_path, part, errors):
    def encode(weight):
        scale = np.abs(weight).max() / np.float32(448)
        return {"weight": (weight / scale).astype(FP8), "weight_scale_inv": scale} | ({part: 9 * scale} if part else {})

    checked = Checked(written(tmp_path, encode, {"quant_method": "fp8", "activation_scheme": "static"}))
    assert (checked.errors, checked.warnings) == (errors, set())


def test_compressed_tensors_takes_a_preset_and_a_block_as_text(tmp_path):
    model = copy_fixture("ct_fp8_static", tmp_path / "preset")
    with edit_declaration(model) as declaration:
        declaration["config_groups"] = {"FP8": ["Linear"]}
    assert is_clean(Checked(model))
    with edit_declaration(model) as declaration:
        declaration["config_groups"] = {"FP9": ["Linear"]}
    assert Checked(model).errors == {"quantization_config_invalid"}

    model = copy_fixture("ct_fp8_block", tmp_path / "text")
    with edit_declaration(model) as declaration:
        declaration["config_groups"]["group_0"]["weights"]["block_structure"] = "16x32"
    assert is_clean(Checked(model))


def packed(fields, bits, word):
    count = 8 * np.dtype(word).itemsize // bits
    runs = fields.astype("u8").reshape(len(fields), -1, count)
    return (runs << (np.arange(count) * bits).astype("u8")).sum(-1).astype(word)


@pytest.mark.parametrize(("bits", "word", "version"), [(2, "u4", 1), (4, "u2", 1), (4, "u1", 2), (8, "u2", 2)])
def test_gptqmodels_words_and_its_zero_points_of_zero(tmp_path, bits, word, version):
    def encode(weight):
        groups = weight.reshape(len(weight), -1, 4)  # so few that some have no negative weight
        low, high = groups.min(2).clip(max=0), groups.max(2).clip(min=0)
        scales = ((high - low) / (2**bits - 1)).astype("f4")
        zeros = np.rint(-low / scales)
        assert not zeros.all()
        codes = (np.rint(groups / scales[..., None]) + zeros[..., None]).clip(0, 2**bits - 1).reshape(weight.shape)
        less_one = packed(np.full((1, 32), 2 - version), bits, word)[0, 0]
        words = {"qweight": packed(codes, bits, word).T, "qzeros": packed(zeros.T, bits, word) - less_one}
        return {part: each.astype(word.replace("u", "i")) for part, each in words.items()} | {"scales": scales.T}

    declaration = {"quant_method": "gptq", "bits": bits, "group_size": 4, "pack_dtype": f"int{8 * int(word[1])}"}
    declaration["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    assert is_clean(Checked(written(tmp_path, encode, declaration)))


@pytest.mark.parametrize(
    ("settings", "is_exempt"),
    [
        ({}, False),
        ({"dynamic": {r"-:.*down_proj": {}}}, True),
        ({"modules_to_not_convert": ["visual.*"]}, False),
        ({"modules_to_not_convert": [r"model\.layers\.0\..*down_proj"]}, True),
        ({"modules_to_not_convert": ["*.down_proj"]}, True),
    ],
)
def test_a_float_layer_needs_an_entry_that_fits_it(tmp_path, settings, is_exempt):
    model = copy_fixture("awq", tmp_path)
    with edit_tensors(model) as tensors:
        for part in ("qweight", "qzeros", "scales"):
            second = f"model.layers.1.mlp.down_proj.{part}"
            tensors[second] = tensors.pop(f"{LAYER}.{part}")
        tensors[f"{LAYER}.weight"] = SOURCE[f"{LAYER}.weight"]
    with edit_declaration(model) as declaration:
        declaration |= settings
    assert (LAYER not in Checked(model, None).subjects("ignore_list_mismatch")) == is_exempt


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awq", {"modules_to_not_convert": ["model.layers.0.mlp."]}),
        ("fp8_block", {"ignored_layers": [r"model.layers.*.mlp"]}),
        ("gptq", {"modules_in_block_to_quantize": [[f"self_attn.{part}_proj" for part in "qkvo"]]}),
        ("modelopt_fp8", {"ignore": ["lm_head", "*mlp*"]}),
    ],
)
def test_quantized_layers_that_the_config_exempts(tmp_path, name, settings):
    model = copy_fixture(name, tmp_path)
    with edit_declaration(model) as declaration:
        declaration |= settings
    checked = Checked(model)
    assert checked.errors - {"excluded_tensor_quantized"} == {"ignore_list_mismatch"}
    assert checked.subjects("ignore_list_mismatch") == {module for module in MODULES if "mlp" in module}


def test_gptq_that_declares_its_head_quantized_must_store_it_so(tmp_path):
    model = copy_fixture("gptq", tmp_path)
    with edit_declaration(model) as declaration:
        declaration["lm_head"] = True
    assert Checked(model).subjects("ignore_list_mismatch") == {"lm_head"}


def test_modelopt_is_read_from_its_own_file(tmp_path):
    model = copy_fixture("modelopt_nvfp4", tmp_path)
    edit_config(model, quantization_config=None)
    assert is_clean(Checked(model))
    with edit_json(model / "hf_quant_config.json") as config:
        config["quantization"]["quant_algo"] = "W4A8_AWQ"
    checked = Checked(model)
    assert (checked.status, checked.errors) == ("partial", set())
    assert "W4A8_AWQ" in checked.message("quantization_method_unknown")


def test_names_modelopts_inverted_global_scale(tmp_path):
    model = copy_fixture("modelopt_nvfp4", tmp_path)
    with edit_tensors(model) as tensors:
        tensors[f"{LAYER}.weight_scale_2"] = 1 / tensors[f"{LAYER}.weight_scale_2"]
    assert "weight_scale_2 holds a divisor" in Checked(model).message("weight_mismatch")


def test_comfys_older_mark_and_its_header(tmp_path):
    model = copy_fixture("comfy_fp8", tmp_path)
    with edit_tensors(model) as tensors:
        for module in MODULES:
            del tensors[f"{module}.comfy_quant"]
    assert "quantization_config_missing" in Checked(model).errors

    layers = {module: {"format": "float8_e4m3fn"} for module in MODULES}
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})}
    assert is_clean(Checked(save(tmp_path / "header", tensors, CONFIG, metadata=metadata)))

    save(
        model, tensors | {"scaled_fp8": np.zeros(2, FP8), "model.norm.weight": SOURCE["model.norm.weight"].astype(FP8)}
    )
    renamed(model, "weight_scale", "scale_weight")
    assert is_clean(Checked(model))


def test_quanto_groups_take_the_sources_shape(tmp_path):
    def encode(weight):
        groups = weight.reshape(-1, 32)
        shift = -groups.min(1, keepdims=True)
        scale = (groups.max(1, keepdims=True) + shift) / 3
        slabs = np.split(np.rint((groups + shift) / scale).astype("u1"), 4)
        codes = slabs[0] | slabs[1] << 2 | slabs[2] << 4 | slabs[3] << 6
        return {"weight._data._data": codes, "weight._scale": scale, "weight._shift": shift}

    model = written(tmp_path, encode)
    (model / "quanto_qmap.json").write_text(json.dumps({module: {"weights": "qint2"} for module in MODULES}))
    assert is_clean(Checked(model))
    assert Checked(model, None).errors == set()


def test_torchaos_packed_int4(tmp_path):
    def encode(weight):
        groups = weight.reshape(len(weight), -1, 32)
        scales = (groups.max(2) - groups.min(2)) / 15
        offsets = groups.min(2) + 8 * scales
        codes = np.rint((groups - offsets[..., None]) / scales[..., None]).astype("i1").reshape(weight.shape)
        pairs = codes[:, ::2] & 15 | codes[:, 1::2] << 4
        return {
            "_weight_qdata": pairs,
            "_weight_scale": scales.T.astype(BF16),
            "_weight_zero_point": offsets.T.astype(BF16),
        }

    description = json.dumps({"_type": "Int4Tensor", "_data": {"block_size": [1, 32]}})
    metadata = {f"{module}.weight": description for module in MODULES}
    assert is_clean(Checked(written(tmp_path, encode, {"quant_method": "torchao"}, metadata)))
    assert Checked(written(tmp_path, encode, {"quant_method": "torchao"})).errors == {"safetensors_tensor_absent"}


def test_gpt_oss_decodes_as_transformers_does():
    with closing(open_source(GPT_OSS / "mxfp4")) as source:
        assert source.tensors.keys() == load(GPT_OSS / "source" / "model.safetensors").keys()
        for name, theirs in load(GPT_OSS / "decoded.safetensors").items():
            assert np.array_equal(source.tensors[name].array(), theirs.astype("f4"))
            assert np.array_equal(source.tensors[name].transposed((0, 2, 1)).array(), theirs.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("part", "error"), [(None, None), ("blocks", "weight_mismatch"), ("scales", "safetensors_tensor_absent")]
)
def test_gpt_oss_against_its_float_source(tmp_path, part, error):
    model = shutil.copytree(GPT_OSS / "mxfp4", tmp_path / "model")
    name = f"model.layers.0.mlp.experts.down_proj_{part}"
    with edit_tensors(model) as tensors:
        if part == "blocks":
            tensors[name] = tensors[name] >> 4 | tensors[name] << 4
        tensors.pop(name if part == "scales" else None, None)
    checked = Checked(model, GPT_OSS / "source")
    assert checked.errors == {error} if error else is_clean(checked)


def test_stacked_experts_in_block_fp8(tmp_path):
    tensors = load(GPT_OSS / "source" / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, rows, columns = tensors[name].shape
        blocks = tensors[name].astype("f4").reshape(experts, rows // 16, 16, columns // 32, 32)
        scales = np.abs(blocks).max((2, 4), keepdims=True) / 448
        tensors[name] = (blocks / scales).astype(FP8).reshape(experts, rows, columns)
        tensors[f"{name}_scale_inv"] = scales.squeeze((2, 4))
    config = json.loads((GPT_OSS / "source" / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    assert is_clean(Checked(save(tmp_path, tensors, config), GPT_OSS / "source"))


def test_experts_in_fp4_under_the_method_fp8(tmp_path):
    tensors = {"layers.0.ffn.experts.0.w1.weight": np.full((2, 32), 0x72, "i1")}
    tensors["layers.0.ffn.experts.0.w1.scale"] = np.array([[127, 128], [126, 127]], "u1")
    save(tmp_path, tensors, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})
    with closing(open_source(tmp_path)) as source:
        [weight] = source.tensors.values()
        assert weight.array()[:, [0, 1, 32, 33]].tolist() == [[1, 6, 2, 12], [0.5, 3, 1, 6]]
