"""Each decoder against the tool that wrote its fixture, and each fixture through all steps."""

from contextlib import closing

import numpy as np
import pytest

from tests.support.checkpoint_mutations import QUANTIZED
from tests.support.checkpoints import FIXTURES, Checked, copy_fixture, edit_declaration, edit_tensors, load
from validator.formats.safetensors.file.checkpoint import read_checkpoint
from validator.formats.safetensors.layout import layout_of
from validator.formats.safetensors.modules import CODE_PARTS
from validator.formats.safetensors.schemes import packing
from validator.tensors.lazy import InMemory

LAYER = "model.layers.0.self_attn.k_proj"
# The tools decode in bfloat16, and round up to three times on the way.
TOLERANCE = 3 * 2.0**-8


def decoded(folder):
    with closing(read_checkpoint(folder)) as checkpoint:
        values = layout_of(checkpoint).weights[f"{LAYER}.weight"].encoded.values()
        whole = values.array()
        assert np.array_equal(values.full(((3, 20), (5, 47))), whole[3:20, 5:47])
        assert np.array_equal(values.transposed((1, 0)).array(), whole.T)
        return whole


@pytest.mark.parametrize("name", QUANTIZED)
def test_decodes_as_the_tool_does(name):
    theirs = load(FIXTURES / "decoded" / f"{name}.safetensors")[LAYER].astype(np.float32)
    # MLX and quanto add an offset as large as the group's largest weight, so their rounding is relative to that.
    magnitude = np.abs(theirs).max() if name.startswith(("mlx", "quanto_int")) else np.abs(theirs)
    assert np.all(np.abs(decoded(FIXTURES / name) - theirs) <= TOLERANCE * magnitude)


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_tools_output_passes(name):
    checked = Checked(FIXTURES / name)
    assert (checked.status, checked.errors | checked.warnings, checked.verified) == ("success", set(), 1)
    alone = Checked(FIXTURES / name, source=None)
    assert (alone.errors, alone.warnings - {"source_not_found"}) == (set(), set())


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_run_of_damaged_codes_fails(name, tmp_path):
    model = copy_fixture(name, tmp_path)
    with edit_tensors(model) as tensors:
        codes = next(tensors[key] for part in (*CODE_PARTS, "weight") if (key := f"{LAYER}.{part}") in tensors)
        codes.reshape(-1).view(np.uint8)[:256] ^= 0xAA
    checked = Checked(model)
    errors = checked.errors - {"value_not_finite"}  # some float8 codes turn into NaN
    assert (errors, checked.subjects("weight_mismatch")) == ({"weight_mismatch"}, {f"{LAYER}.weight"})


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("axis", [0, 1])
def test_unpacks_any_width_along_either_axis(bits, axis):
    fields = np.random.default_rng(bits).integers(0, 2**bits, (3, 96), np.uint8)
    stream = np.unpackbits(fields[..., None], axis=2, count=bits, bitorder="little").reshape(3, -1)
    words = np.packbits(stream, axis=1, bitorder="little").view("<i4")
    if axis == 0:
        words, fields = words.T, fields.T
    assert np.array_equal(packing.unpacked(InMemory(words), bits, axis=axis, length=96).array(), fields)


def test_gptq_v2_stores_the_zero_points_as_they_are(tmp_path):
    model = copy_fixture("gptq", tmp_path)
    with edit_tensors(model) as tensors:
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] = (tensors[name].view(np.uint32) + 0x11111111).view(np.int32)
    as_v1 = Checked(model)
    assert as_v1.errors == {"zero_point_invalid", "weight_mismatch"}
    assert "qzeros holds GPTQ v2's, but the config declares v1" in as_v1.message("weight_mismatch")

    with edit_declaration(model) as declaration:
        declaration["checkpoint_format"] = "gptq_v2"
    assert Checked(model).status == "success"
    assert np.array_equal(decoded(model), decoded(FIXTURES / "gptq"))


@pytest.mark.parametrize(("name", "declared"), [("quark_int4", "order"), ("quark_uint4_order", "reorder")])
def test_names_the_pack_order(tmp_path, name, declared):
    model = copy_fixture(name, tmp_path)
    with edit_declaration(model) as declaration:
        declaration["export"]["pack_method"] = declared
    checked = Checked(model)
    assert checked.errors == {"weight_mismatch"}
    assert f"the pack order is wrong: pack_method says `{declared}`" in checked.message("weight_mismatch")


def test_names_awq_packed_in_plain_order(tmp_path):
    model = copy_fixture("awq", tmp_path)
    with edit_tensors(model) as tensors:
        for name in (f"{LAYER}.qweight", f"{LAYER}.qzeros"):
            words = tensors[name].view(np.uint32)
            moves = enumerate((0, 2, 4, 6, 1, 3, 5, 7))
            tensors[name] = sum((words >> 4 * nibble & 15) << 4 * element for nibble, element in moves).view(np.int32)
    assert "the nibbles are in plain order" in Checked(model).message("weight_mismatch")


def test_names_an_inverted_global_scale(tmp_path):
    model = copy_fixture("ct_nvfp4", tmp_path)
    with edit_tensors(model) as tensors:
        tensors[f"{LAYER}.weight_global_scale"] **= -1
    assert "the scale is inverted" in Checked(model).message("weight_mismatch")


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("gptq", "quant_method", "aqlm"), ("awq", "version", "gemv"), ("gptq", "checkpoint_format", "marlin")],
)
def test_an_unknown_method_or_layout_is_partial_by_name(tmp_path, name, setting, value):
    model = copy_fixture(name, tmp_path)
    with edit_declaration(model) as declaration:
        declaration[setting] = value
    checked = Checked(model)
    assert (checked.status, checked.errors) == ("partial", set())
    assert value in checked.message("quantization_method_unknown")
    assert checked.verified < 0.2


def test_an_unknown_method_may_name_its_tensors_as_it_likes(tmp_path):
    model = copy_fixture("gptq", tmp_path)
    with edit_declaration(model) as declaration:
        declaration["quant_method"] = "aqlm"
    with edit_tensors(model) as tensors:
        for name in [name for name in tensors if name.endswith("qweight")]:
            tensors[name.replace("qweight", "codes")] = tensors.pop(name)
    checked = Checked(model)
    assert (checked.status, checked.errors) == ("partial", set())
    assert checked.steps["weights"].reason == "there is no decoder for the quant_method aqlm"


def test_a_sparse_layer_is_unverified(tmp_path):
    model = copy_fixture("ct_fp8_static", tmp_path)
    with edit_tensors(model) as tensors:
        tensors[f"{LAYER}.compressed"] = tensors.pop(f"{LAYER}.weight")[:, ::2]
        tensors[f"{LAYER}.bitmask"] = np.full((32, 8), 0b01010101, np.uint8)
        tensors[f"{LAYER}.shape"] = np.array([[32], [64]], np.int64)
    checked = Checked(model)
    assert (checked.status, checked.errors) == ("partial", set())
    assert checked.subjects("quantization_method_unknown") == {LAYER}
