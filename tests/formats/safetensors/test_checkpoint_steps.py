"""One fault at a time in a real tool's output, and the nearest sound checkpoint."""

import json
import shutil

import numpy as np
import pytest

from tests.support.checkpoints import (
    BF16,
    CONFIG,
    FIXTURES,
    SOURCE,
    Checked,
    compressed_tensors_config,
    copy_fixture,
    edit_config,
    edit_declaration,
    edit_json,
    edit_tensors,
    load,
    round_to_nearest,
    save,
    split_in_two,
)

BLOCK = "model.layers.0"
LAYER = f"{BLOCK}.mlp.up_proj"


@pytest.fixture
def model(tmp_path):
    return copy_fixture("ct_w4a16", tmp_path)


def plain_pair(folder, source, stored=None, **config):
    """Save a source, and the int8 rounding of it or of `stored`."""
    quantized_config = CONFIG | config | {"quantization_config": compressed_tensors_config(8)}
    quantized = save(folder / "model", round_to_nearest(stored or source, 8), quantized_config)
    return quantized, save(folder / "source", source, CONFIG | config)


class TestShards:
    def test_sound(self, model):
        split_in_two(model)
        assert Checked(model).status == "success"

    def test_missing_shard_is_the_only_error(self, model):
        first, _, _ = split_in_two(model)
        first.unlink()
        checked = Checked(model)
        assert checked.errors == {"safetensors_shard_missing"}
        assert checked.subjects("safetensors_shard_missing") == {first.name}

    def test_missing_shard_of_the_source_is_no_pass(self, model, tmp_path):
        source = shutil.copytree(FIXTURES / "source", tmp_path / "source")
        split_in_two(source)[0].unlink()
        checked = Checked(model, source)
        assert (checked.status, checked.errors) == ("partial", set())

    def test_truncated_shard(self, model):
        first, _, _ = split_in_two(model)
        first.write_bytes(first.read_bytes()[:-10])
        assert Checked(model).errors == {"file_truncated"}

    def test_trailing_bytes(self, model):
        with (model / "model.safetensors").open("ab") as file:
            file.write(b"\n")
        assert Checked(model).errors == {"file_malformed"}

    @pytest.mark.parametrize("fault", ["lacks", "no shard holds", "wrong shard"])
    def test_index_disagrees(self, model, fault):
        first, second, index = split_in_two(model)
        with edit_json(index) as document:
            if fault == "lacks":
                del document["weight_map"]["lm_head.weight"]
            else:
                document["weight_map"]["lm_head.weight" if fault == "wrong shard" else "gone"] = second.name
        assert "lm_head.weight" in load(first)
        checked = Checked(model)
        assert checked.errors == {"safetensors_index_mismatch"}
        assert fault in checked.message("safetensors_index_mismatch")

    def test_index_of_an_earlier_save(self, model):
        weight_map = dict.fromkeys(SOURCE, "model-00001-of-00003.safetensors")
        (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        checked = Checked(model)
        assert (checked.errors, checked.verified) == ({"safetensors_index_mismatch"}, 1)

    def test_index_is_absent(self, model):
        split_in_two(model)[2].unlink()
        assert Checked(model).errors == {"safetensors_index_mismatch"}

    def test_tensor_in_two_shards(self, model):
        _, second, _ = split_in_two(model)
        save(model, load(second) | {"lm_head.weight": SOURCE["lm_head.weight"]}, name=second.name)
        assert Checked(model).errors == {"safetensors_tensor_repeated"}

    @pytest.mark.parametrize(
        ("name", "warnings"),
        [("model-00001-of-00003.safetensors", {"safetensors_file_unused"}), ("original.safetensors", set())],
    )
    def test_other_weight_files(self, model, name, warnings):
        split_in_two(model)
        save(model, SOURCE, name=name)
        checked = Checked(model)
        assert (checked.errors, checked.warnings) == (set(), warnings)


class TestTensors:
    @pytest.mark.parametrize(
        ("fixture", "name"),
        [
            ("ct_w4a16", f"{LAYER}.weight_scale"),
            ("ct_w3a16_asymmetric", f"{LAYER}.weight_zero_point"),
            ("ct_act_order", f"{LAYER}.weight_g_idx"),
            ("ct_fp8_static", f"{LAYER}.input_scale"),
            ("ct_fp8_static", f"{BLOCK}.self_attn.k_scale"),
            ("ct_nvfp4", f"{LAYER}.input_global_scale"),
            ("quark_fp8", f"{BLOCK}.self_attn.v_proj.output_scale"),
            ("gptq", f"{LAYER}.qzeros"),
            ("bnb_fp4_double", f"{LAYER}.weight.nested_absmax"),
            ("mlx_4_bits", f"{LAYER}.biases"),
        ],
    )
    def test_part_of_a_layer_is_missing(self, tmp_path, fixture, name):
        model = copy_fixture(fixture, tmp_path)
        with edit_tensors(model) as tensors:
            del tensors[name]
        checked = Checked(model, source=None)
        assert (checked.errors, checked.subjects("safetensors_tensor_absent")) == (
            {"safetensors_tensor_absent"},
            {name},
        )

    @pytest.mark.parametrize("fixture", ["ct_w4a16", "mlx_4_bits"])
    @pytest.mark.parametrize("name", [f"{BLOCK}.self_attn.o_proj.bias", "model.norm.weight"])
    def test_float_tensor_is_missing(self, tmp_path, fixture, name):
        model = copy_fixture(fixture, tmp_path)
        with edit_tensors(model) as tensors:
            del tensors[name]
        checked = Checked(model)
        assert (checked.errors, checked.subjects("tensor_missing")) == ({"tensor_missing"}, {name})

    def test_float_weight_beside_its_codes(self, model):
        with edit_tensors(model) as tensors:
            tensors[f"{LAYER}.weight"] = SOURCE[f"{LAYER}.weight"]
        assert Checked(model).errors == {"safetensors_tensor_left_over"}

    @pytest.mark.parametrize(("value", "warnings"), [(0, set()), (1, {"safetensors_tensor_left_over"})])
    def test_added_bias(self, model, value, warnings):
        with edit_tensors(model) as tensors:
            tensors[f"{LAYER}.bias"] = np.full(96, value, BF16)
        checked = Checked(model)
        assert (checked.errors, checked.warnings) == (set(), warnings)

    @pytest.mark.parametrize(("value", "errors"), [(0, set()), (1, {"safetensors_tensor_left_over"})])
    def test_added_bias_that_the_config_switches_on(self, model, tmp_path, value, errors):
        source = copy_fixture("source", tmp_path / "bare")
        (source / "config.json").unlink()
        with edit_tensors(model) as tensors:
            tensors[f"{LAYER}.bias"] = np.full(96, value, BF16)
        edit_config(model, mlp_bias=True)
        assert Checked(model, source).errors == errors

    def test_float_tensors_renamed_to_qweight(self, tmp_path):
        model = copy_fixture("awq", tmp_path)
        with edit_tensors(model) as tensors:
            tensors["model.norm.qweight"] = tensors.pop("model.norm.weight")
        assert Checked(model).subjects("packing_invalid") == {"model.norm.qweight"}


class TestDeclaration:
    @pytest.mark.parametrize("fixture", ["ct_fp8_static", "gptq", "bnb_nf4", "quark_int4"])
    def test_lost(self, tmp_path, fixture):
        model = copy_fixture(fixture, tmp_path)
        edit_config(model, quantization_config=None)
        assert Checked(model).errors == {"quantization_config_missing"}

    def test_only_in_an_older_file(self, tmp_path):
        model = copy_fixture("gptq", tmp_path)
        with edit_json(model / "config.json") as config:
            (model / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
        checked = Checked(model)
        assert (checked.errors, checked.warnings, checked.verified) == (set(), {"quantization_config_missing"}, 1)

    @pytest.mark.parametrize(
        ("fixture", "setting", "value", "rule"),
        [
            ("awq", "group_size", 16, "scale_invalid"),
            ("awq", "bits", 8, "packing_invalid"),
            ("gptq", "bits", 8, "scale_invalid"),
            ("gptq", "bits", "four", "quantization_config_invalid"),
            ("gptq", "group_size", 0, "quantization_config_invalid"),
            ("fp8_block", "weight_block_size", [16, 16], "scale_invalid"),
            ("ct_w4a16", "ignore", ["lm_head", LAYER], "ignore_list_mismatch"),
            ("ct_w4a16", "ignore", ["lm_head", "re:.*up_proj"], "ignore_list_mismatch"),
            ("ct_w4a16", "ignore", [], "ignore_list_mismatch"),
            ("quark_int4", "exclude", ["lm_head", "*.up_proj"], "ignore_list_mismatch"),
            ("awq", "modules_to_not_convert", ["up_proj"], "ignore_list_mismatch"),
            ("gptq", "dynamic", {"-:.*up_proj": {}}, "ignore_list_mismatch"),
            ("gptq", "dynamic", {"+:.*up_proj": {"group_size": 16}}, "scale_invalid"),
            ("bnb_nf4", "llm_int8_skip_modules", [f"{BLOCK}.mlp"], "ignore_list_mismatch"),
            ("auto_round", "extra_config", {}, "scale_invalid"),
        ],
    )
    def test_disagrees_with_the_tensors(self, tmp_path, fixture, setting, value, rule):
        model = copy_fixture(fixture, tmp_path)
        with edit_declaration(model) as declaration:
            declaration[setting] = value
        assert Checked(model, source=None).errors == {rule}

    def test_a_router_in_the_skip_list_does_not_cover_gate_proj(self, tmp_path):
        model = copy_fixture("awq", tmp_path)
        with edit_declaration(model) as declaration:
            declaration["modules_to_not_convert"] = ["mlp.gate"]
        assert Checked(model).status == "success"

    @pytest.mark.parametrize(
        ("fixture", "setting", "value", "rule"),
        [
            ("ct_w4a16", "num_bits", 8, "packing_invalid"),
            ("ct_w4a16", "strategy", "channel", "scale_invalid"),
            ("ct_w3a16_asymmetric", "symmetric", True, "zero_point_invalid"),
            ("ct_act_order", "actorder", None, "group_index_invalid"),
        ],
    )
    def test_group_disagrees_with_the_tensors(self, tmp_path, fixture, setting, value, rule):
        model = copy_fixture(fixture, tmp_path)
        with edit_declaration(model) as declaration:
            declaration["config_groups"]["group_0"]["weights"][setting] = value
        assert Checked(model, source=None).errors == {rule}

    @pytest.mark.parametrize(("ignore", "errors"), [([LAYER], set()), ([], {"ignore_list_mismatch"})])
    def test_float_projection_must_be_listed(self, tmp_path, ignore, errors):
        config = CONFIG | {"quantization_config": compressed_tensors_config(8, ignore=["lm_head", *ignore])}
        model = save(tmp_path / "model", round_to_nearest(SOURCE, 8, ignore=["lm_head", LAYER]), config)
        assert Checked(model).errors == errors

    def test_declared_but_not_run(self, model):
        save(model, SOURCE)
        assert Checked(model).errors == {"quantization_did_not_run"}

    def test_folder_name_says_another_scheme(self, model):
        assert Checked(model.rename(model.with_name("tiny-FP8"))).warnings == {"name_contradicts_contents"}


class TestValues:
    @pytest.mark.parametrize(
        ("fixture", "part", "value", "rule"),
        [
            ("ct_w4a16", "weight_scale", np.nan, "scale_not_finite"),
            ("gptq", "scales", np.inf, "scale_not_finite"),
            ("ct_mxfp4", "weight_scale", 255, "scale_not_finite"),
            ("ct_nvfp4", "weight_global_scale", 0, "scale_zero"),
            ("ct_fp8_static", "input_scale", 0, "scale_zero"),
            ("ct_fp8_static", "input_scale", np.nan, "scale_not_finite"),
            ("ct_fp8_static", "weight", np.nan, "value_not_finite"),
            ("ct_act_order", "weight_g_idx", 5, "group_index_invalid"),
        ],
    )
    def test_one_bad_value(self, tmp_path, fixture, part, value, rule):
        model = copy_fixture(fixture, tmp_path)
        with edit_tensors(model) as tensors:
            tensors[f"{LAYER}.{part}"].flat[0] = value
        assert Checked(model, source=None).errors == {rule}

    def test_static_scale_of_another_shape(self, tmp_path):
        model = copy_fixture("ct_fp8_static", tmp_path)
        with edit_tensors(model) as tensors:
            tensors[f"{LAYER}.input_scale"] = np.ones(64, BF16)
        assert Checked(model).errors == {"scale_invalid"}

    def test_negative_gptq_scales_are_sound(self):
        assert (load(FIXTURES / "gptq/model.safetensors")[f"{LAYER}.scales"] < 0).any()
        assert Checked(FIXTURES / "gptq").status == "success"

    @pytest.mark.parametrize("ending", ["weight_packed", "weight_scale"])
    def test_all_weights_zeroed(self, model, ending):
        with edit_tensors(model) as tensors:
            for name in tensors:
                if name.endswith(ending):
                    tensors[name][...] = 0
        assert Checked(model, source=None).errors == {"weights_constant"}

    @pytest.mark.parametrize(
        ("setting", "value", "rule"),
        [
            ("num_hidden_layers", 2, "declared_size_mismatch"),
            ("num_attention_heads", 4, "declared_size_mismatch"),
            ("num_key_value_heads", 2, "declared_size_mismatch"),
            ("vocab_size", 33, "declared_size_mismatch"),
            ("eos_token_id", [1, 32], "token_id_out_of_range"),
        ],
    )
    def test_config_contradicts_the_tensors(self, model, setting, value, rule):
        edit_config(model, **{setting: value})
        assert Checked(model, source=None).errors == {rule}

    def test_one_block_lacks_a_tensor_that_the_others_have(self, tmp_path):
        second = {name.replace(".0.", ".1."): values for name, values in SOURCE.items() if "o_proj.bias" not in name}
        model, _ = plain_pair(tmp_path, SOURCE | second, num_hidden_layers=2)
        checked = Checked(model, source=None)
        assert (checked.errors, checked.subjects("safetensors_tensor_absent")) == (
            set(),
            {"model.layers.1.self_attn.o_proj.bias"},
        )

    def test_another_checkpoint(self, model, tmp_path):
        rng = np.random.default_rng(0)
        moved = {name: (values + rng.normal(0, 0.004, values.shape)).astype(BF16) for name, values in SOURCE.items()}
        source = save(
            tmp_path / "source", SOURCE | {name: moved[name] for name in moved if "proj.weight" in name}, CONFIG
        )
        checked = Checked(model, source)
        assert checked.errors == {"weight_mismatch"}
        assert "checkpoint" in checked.message("weight_mismatch")

    def test_rotated_weights_are_unverified(self, model):
        (model / "recipe.yaml").write_text("stage:\n  SpinQuantModifier: {}\n  QuantizationModifier: {}\n")
        assert Checked(model).status == "success"  # what is sound needs no excuse
        with edit_tensors(model) as tensors:
            noise = np.random.default_rng(0).normal(0, 0.02, tensors["model.embed_tokens.weight"].shape)
            tensors["model.embed_tokens.weight"][:] = noise
        checked = Checked(model)
        assert (checked.status, checked.errors) == ("partial", set())
        assert "SpinQuant rotated the weights" in checked.message("weights_unverified")


class TestMd5:
    def test_the_ignore_list_is_the_default_rule(self, model):
        assert Checked(model).steps["md5"].facts["matched_samples"] == ["lm_head.weight"]
        with edit_tensors(model) as tensors:
            tensors["lm_head.weight"][0, 0] = 1
        assert Checked(model).errors == {"excluded_tensor_changed", "tensor_changed"}

    def test_an_ignored_tensor_may_be_cast(self, model):
        with edit_tensors(model) as tensors:
            tensors["lm_head.weight"] = tensors["lm_head.weight"].astype(np.float16)
        assert Checked(model).status == "success"


class TestNames:
    @pytest.mark.parametrize("written_out", [True, False])
    def test_tied_head(self, tmp_path, written_out):
        tied = {name: values for name, values in SOURCE.items() if name != "lm_head.weight"}
        untied = tied | {"lm_head.weight": tied["model.embed_tokens.weight"]}
        sides = (tied, untied) if written_out else (untied, tied)
        checked = Checked(*plain_pair(tmp_path, *sides, tie_word_embeddings=True))
        assert (checked.status, checked.warnings, checked.verified) == ("success", set(), 1)

    def test_written_out_head_must_equal_the_embedding(self, tmp_path):
        tied = {name: values for name, values in SOURCE.items() if name != "lm_head.weight"}
        assert Checked(*plain_pair(tmp_path, tied, SOURCE, tie_word_embeddings=True)).errors == {"tensor_changed"}

    @pytest.mark.parametrize("has_source", [True, False])
    def test_untied_head_must_be_stored(self, tmp_path, has_source):
        tied = {name: values for name, values in SOURCE.items() if name != "lm_head.weight"}
        model, source = plain_pair(tmp_path, tied, tie_word_embeddings=True)
        edit_config(model, tie_word_embeddings=False)
        assert Checked(model, source if has_source else None).errors == {"safetensors_tensor_absent"}

    @pytest.mark.parametrize(("task", "errors"), [("MaskedLM", set()), ("SequenceClassification", {"tensor_missing"})])
    def test_pooler_may_be_left_out_where_it_is_unused(self, tmp_path, task, errors):
        source = SOURCE | {"bert.pooler.dense.bias": np.ones(16, np.float32)}
        assert Checked(*plain_pair(tmp_path, source, SOURCE, architectures=[f"BertFor{task}"])).errors == errors

    def test_wrappers_of_a_multimodal_model(self, tmp_path):
        older = {f"language_model.{name}": values for name, values in SOURCE.items()}
        newer = {name.replace("model.", "model.language_model."): values for name, values in SOURCE.items()}
        checked = Checked(*plain_pair(tmp_path, older, newer))
        assert (checked.status, checked.verified) == ("success", 1)

    def test_buffers_need_not_be_saved(self, tmp_path):
        source = SOURCE | {f"{BLOCK}.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
        assert Checked(*plain_pair(tmp_path, source, SOURCE)).status == "success"

    @pytest.mark.parametrize("swapped", [False, True])
    @pytest.mark.parametrize("layout", ["rows", "columns", "interleaved columns"])
    def test_fused_experts(self, tmp_path, layout, swapped):
        gate, up = np.random.default_rng(0).normal(0, 0.02, (2, 3, 32, 64)).astype(BF16)
        fused = np.stack([gate, up], axis=2 if "interleaved" in layout else 1).reshape(3, 64, 64)
        experts = f"{BLOCK}.mlp.experts"
        source = SOURCE | {f"{experts}.gate_up_proj": fused if layout == "rows" else fused.transpose(0, 2, 1)}
        stored = dict(SOURCE)
        for number, origin in enumerate((0, 2, 1) if swapped else (0, 1, 2)):
            stored[f"{experts}.{number}.gate_proj.weight"] = gate[origin]
            stored[f"{experts}.{number}.up_proj.weight"] = up[origin]
        checked = Checked(*plain_pair(tmp_path, source, stored))
        assert (checked.errors, checked.verified) == ({"weight_mismatch"} if swapped else set(), 1)

        model = tmp_path / "model"
        save(
            model,
            {name: values for name, values in load(model / "model.safetensors").items() if "experts.2.up" not in name},
        )
        assert "tensor_missing" in Checked(model, tmp_path / "source").errors

    @pytest.mark.parametrize(
        ("mistake", "wrong"), [(None, set()), ("cut in halves", {"gate", "up"}), ("not transposed", {"down"})]
    )
    def test_a_known_architecture_says_how_experts_are_cut(self, tmp_path, mistake, wrong):
        rng = np.random.default_rng(0)
        gate_up = rng.normal(0, 0.02, (1, 64, 128)).astype(BF16)
        down = rng.normal(0, 0.02, (1, 64, 64)).astype(BF16)
        parts = {"gate": gate_up[0].T[0::2], "up": gate_up[0].T[1::2], "down": down[0].T}
        if mistake == "cut in halves":
            parts["gate"], parts["up"] = np.split(gate_up[0].T, 2)
        elif mistake == "not transposed":
            parts["down"] = down[0]
        experts = f"{BLOCK}.mlp.experts"
        source = SOURCE | {f"{experts}.gate_up_proj": gate_up, f"{experts}.down_proj": down}
        stored = SOURCE | {f"{experts}.0.{part}_proj.weight": values for part, values in parts.items()}
        checked = Checked(*plain_pair(tmp_path, source, stored, model_type="gpt_oss"))
        assert checked.subjects("weight_mismatch") == {f"{experts}.0.{part}_proj.weight" for part in wrong}
        assert checked.verified == 1

    @pytest.mark.parametrize(("order", "errors"), [((0, 1), set()), ((1, 0), {"weight_mismatch"})])
    def test_granites_fused_experts(self, tmp_path, order, errors):
        gate, up, down = np.random.default_rng(0).normal(0, 0.02, (3, 2, 64, 64)).astype(BF16)
        block = f"{BLOCK}.block_sparse_moe"
        source = {f"{block}.input_linear.weight": np.hstack([gate, up]), f"{block}.output_linear.weight": down}
        stored = {
            f"{block}.experts.{number}.{part}_proj.weight": values[origin]
            for number, origin in enumerate(order)
            for part, values in {"gate": gate, "up": up, "down": down}.items()
        }
        checked = Checked(*plain_pair(tmp_path, SOURCE | source, SOURCE | stored))
        assert (checked.errors, checked.warnings, checked.verified) == (errors, set(), 1)

    @pytest.mark.parametrize(
        ("stored_as", "status", "errors"),
        [
            ("one stack", "partial", set()),
            ("nothing", "failed", {"tensor_missing"}),
            ("misnumbered", "failed", {"tensor_missing"}),
        ],
    )
    def test_experts_in_an_unknown_arrangement_are_unverified(self, tmp_path, stored_as, status, errors):
        down = np.random.default_rng(0).normal(0, 0.02, (2, 64, 64)).astype(BF16)
        name = f"{BLOCK}.mlp.experts.{{}}.down_proj.weight".format
        stored = {
            "one stack": {f"{BLOCK}.mlp.experts.second_layer": down},
            "nothing": {},
            "misnumbered": {name(0): down[0], name(2): down[1]},
        }
        source = SOURCE | {name(0): down[0], name(1): down[1]}
        checked = Checked(*plain_pair(tmp_path, source, SOURCE | stored[stored_as]))
        assert (checked.status, checked.errors) == (status, errors)

    @pytest.mark.parametrize("exchanged", [False, True])
    def test_float_experts_that_the_model_fuses(self, tmp_path, exchanged):
        gate, up, down = np.random.default_rng(0).normal(0, 0.02, (3, 2, 64, 64)).astype(BF16)
        source = {
            f"{BLOCK}.block_sparse_moe.experts.{number}.{part}.weight": values[number]
            for number in range(2)
            for part, values in {"w1": gate, "w3": up, "w2": down}.items()
        }
        gate_up = np.hstack([up, gate] if exchanged else [gate, up])
        stored = {f"{BLOCK}.mlp.experts.gate_up_proj": gate_up, f"{BLOCK}.mlp.experts.down_proj": down}
        checked = Checked(*plain_pair(tmp_path, SOURCE | source, SOURCE | stored))
        wrong = {name for name in source if exchanged and ".w2." not in name}
        assert (checked.subjects("tensor_changed"), checked.warnings, checked.verified) == (wrong, set(), 1)

    def test_a_norm_in_a_wider_type_is_not_called_rounded(self, model):
        with edit_tensors(model) as tensors:
            tensors["model.norm.weight"] = tensors["model.norm.weight"].astype(np.float32)
        checked = Checked(model)
        assert checked.status == "success"
        assert not checked.steps["weights"].facts["explained"]

    def test_a_quantized_source_is_decoded(self, tmp_path):
        fp8 = load(FIXTURES / "ct_fp8_static/model.safetensors")
        decoded = {
            name: fp8[name].astype(np.float32) * fp8.get(f"{name}_scale", np.ones(1)).astype(np.float32)
            for name in SOURCE
        }
        model, _ = plain_pair(tmp_path, decoded)
        checked = Checked(model, FIXTURES / "ct_fp8_static")
        assert (checked.errors, checked.verified) == (set(), 1)
