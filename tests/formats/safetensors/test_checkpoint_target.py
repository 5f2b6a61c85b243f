"""`--target vllm`: each limit against a checkpoint that breaks it, and its nearest sound one."""

import shutil

import pytest

from tests.support.checkpoint_mutations import QUANTIZED
from tests.support.checkpoints import (
    CONFIG,
    FIXTURES,
    SOURCE,
    Checked,
    compressed_tensors_config,
    copy_fixture,
    edit_config,
    edit_declaration,
    edit_tensors,
    round_to_nearest,
    save,
)
from tests.support.cli import quantvet
from validator.formats.safetensors.checks import target
from validator.profiles import Scope, load_profile

BLOCK = "model.layers.0"
REFUSED = {"ct_act_order": "activation order", "gptq_3_bits": "4 and 8 bits", "auto_round": "one scheme"}


def said(model, gpus=1):
    """Give the target step's findings by subject."""
    step = Checked(model, None, targets=("vllm",), tensor_parallel=gpus).steps["target"]
    assert not step.skipped
    return {(finding.rule.removeprefix("target_"), finding.subject) for finding in step.findings}


def test_each_limit_has_its_source_and_tests_a_known_property():
    parts = {
        Scope.CHECKPOINT: target.CheckpointPart,
        Scope.FILE: target.FilePart,
        Scope.LAYER: target.LayerPart,
        Scope.FUSED: target.FusedPart,
    }
    for limit in load_profile("vllm").limits:
        assert f"/vllm/blob/v{limit.versions}/" in limit.source
        known = {*dir(parts[limit.scope]), *parts[limit.scope].__annotations__}
        assert {condition.property for condition in limit.when} <= known


@pytest.mark.parametrize("name", QUANTIZED)
def test_what_the_tools_write(name):
    findings = Checked(FIXTURES / name, None, targets=("vllm",)).steps["target"].findings
    is_foreign = name.startswith(("bnb", "mlx", "hqq", "quanto", "comfy"))
    expected = "does not know this method" if is_foreign else REFUSED.get(name)
    assert [expected in finding.message for finding in findings] == ([True] if expected else [])


def test_a_runtime_for_another_format_does_not_apply():
    checked = Checked(FIXTURES / "ct_w4a16", targets=("qnn",))
    assert (checked.status, checked.steps["target"].skipped) == ("success", True)


@pytest.mark.parametrize(
    ("floats", "subjects"),
    [
        (["self_attn.v_proj"], {f"{BLOCK}.self_attn.k_proj"}),
        (["mlp.up_proj"], {f"{BLOCK}.mlp.gate_proj"}),
        (["mlp.experts.1.down_proj"], {f"{BLOCK}.mlp.experts.0.down_proj"}),
        (["mlp.up_proj", "mlp.gate_proj", "self_attn.o_proj"], set()),
    ],
)
def test_fused_layers_need_one_scheme(tmp_path, floats, subjects):
    experts = {f"{BLOCK}.mlp.experts.{number}.down_proj.weight": SOURCE["lm_head.weight"] for number in range(2)}
    ignore = ["lm_head", *(f"{BLOCK}.{name}" for name in floats)]
    config = CONFIG | {"quantization_config": compressed_tensors_config(8, ignore=ignore)}
    model = save(tmp_path, round_to_nearest(SOURCE | experts, 8, ignore=ignore), config)
    assert said(model) == {("refuses", subject) for subject in subjects}


@pytest.mark.parametrize(
    ("name", "part", "factor", "rule"),
    [
        ("ct_nvfp4", "weight_global_scale", 1.04, "computes_wrongly"),
        ("ct_nvfp4", "weight_global_scale", 1.02, "doubtful"),
        ("ct_nvfp4", "input_global_scale", 2, "doubtful"),
        ("modelopt_nvfp4", "weight_scale_2", 0.5, "computes_wrongly"),
    ],
)
def test_fused_layers_need_one_global_scale(tmp_path, name, part, factor, rule):
    model = copy_fixture(name, tmp_path)
    with edit_tensors(model) as tensors:
        tensors[f"{BLOCK}.mlp.up_proj.{part}"] *= factor
    assert said(model) == {(rule, f"{BLOCK}.mlp.gate_proj")}


def test_tensor_parallelism_must_leave_whole_groups_blocks_and_heads():
    down = ("refuses", f"{BLOCK}.mlp.down_proj")  # its 96 inputs are three groups
    assert said(FIXTURES / "awq", gpus=2) == said(FIXTURES / "ct_fp8_block", gpus=2) == {down}
    assert said(FIXTURES / "ct_nvfp4", gpus=2) == set()
    assert said(FIXTURES / "ct_fp8_static", gpus=4) == {("refuses", "config.json")}


def test_the_config_gives_the_number_of_gpus(tmp_path):
    (tmp_path / "quantvet.toml").write_text('targets = ["vllm"]\ntensor-parallel = 2\n')
    done = quantvet("check", FIXTURES / "awq", "--config", tmp_path / "quantvet.toml", "--format", "json")
    assert "96 inputs and 64 outputs, so 48 and 64 at tensor-parallel 2" in done.stdout


@pytest.mark.parametrize(("dtype", "found"), [("float16", {("doubtful", "config.json")}), ("bfloat16", set())])
def test_gemma_is_barred_from_float16(tmp_path, dtype, found):
    model = copy_fixture("gptq", tmp_path)
    edit_config(model, model_type="gemma2", dtype=dtype)
    assert said(model) == found


@pytest.mark.parametrize(("entry", "is_refused"), [(".*down_proj", True), ("down_proj", False)])
def test_the_skip_list_takes_no_patterns(tmp_path, entry, is_refused):
    model = copy_fixture("awq", tmp_path)
    layer = f"{BLOCK}.mlp.down_proj"
    with edit_tensors(model) as tensors:
        for part in ("qweight", "qzeros", "scales"):
            del tensors[f"{layer}.{part}"]
        tensors[f"{layer}.weight"] = SOURCE[f"{layer}.weight"]
    with edit_declaration(model) as declaration:
        declaration["modules_to_not_convert"] = [entry]
    assert said(model) == ({("refuses", layer)} if is_refused else set())


@pytest.mark.parametrize(
    ("origin", "name", "rule", "warnings"),
    [
        ("source", "consolidated.safetensors", "refuses", {"safetensors_file_unused"}),
        ("ct_w4a16", "consolidated.safetensors", "doubtful", set()),
        ("source", "backup.safetensors", "refuses", set()),
    ],
)
def test_other_weights_in_the_folder(tmp_path, origin, name, rule, warnings):
    model = copy_fixture("ct_w4a16", tmp_path)
    shutil.copyfile(FIXTURES / origin / "model.safetensors", model / name)
    assert said(model) == {(rule, name)}
    assert Checked(model).warnings == warnings


@pytest.mark.parametrize(("ignore", "status"), [((), "partial"), (("consolidated*",), "success")])
def test_a_copy_that_vllm_loads_instead_is_not_vouched_for(tmp_path, ignore, status):
    model = copy_fixture("ct_w4a16", tmp_path)
    shutil.copyfile(FIXTURES / "ct_awq" / "model.safetensors", model / "consolidated.safetensors")
    checked = Checked(model, ignore=ignore)
    assert checked.status == status
    assert ("vLLM loads it" in str(checked.steps["integrity"].reason)) == (status == "partial")
