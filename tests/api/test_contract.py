"""Released names are still there. Add to these lists with each release; taking a name out breaks somebody's script."""

import dataclasses
import inspect
import json

import click
import pytest
import yaml

import quant_validation_onnx
import validator
from tests.support import models
from tests.support.cli import ROOT, json_of, quantvet, sound_pair, write
from validator.cli import main
from validator.plan.config import context, project, quant
from validator.rules.catalogue import all_rules

FUNCTIONS = {
    "validate": "quantized, source=None, *, config=None",
    "verify_outputs": "source, quantized, inputs=None, rtol=1e-05, atol=1e-05",
    "get_fuzzy_node_op_summary": "model_path",
    "check_auxiliary_files_copied": (
        "source_model_dir, quantized_model_dir, ignore=None, max_examples=50, max_hash_bytes=None"
    ),
    "check_model_metadata_equal_except_quantization": (
        "source_model_path, quantized_model_path, extra_excluded_domains=None"
    ),
    "check_non_quantized_initializers_md5_unchanged": "source_model_path, output_model_path, quant_config",
}
COMMANDS = {
    "check": """
        --source --config --context --changed --changed-since --shard --quant-config --source-model-dir
        --quantized-model-dir --ignore --ignore-rule --strict --run --inputs --rtol --atol --min-sqnr --min-cosine
        --custom-op-library --libggml --imatrix --baseline --fail-on --format --output
    """,
    "list": "--source --config --context --changed --changed-since --shard --format",
    "init": "--source --force",
    "report": "--format --output --baseline --fail-on --publish --comment --comment-key",
    "explain": "--all",
    "fuzzy": "--model-path",
    "auxiliary": "--source-model-dir --quantized-model-dir --ignore --max-examples --max-hash-bytes",
    "metadata": "--source-model-path --quantized-model-path --extra-excluded-domain",
    "md5": "--source-model-path --output-model-path --quant-config",
    "self-test": "--libggml --quick",
}
ACTION_INPUTS = """
    quantized-model-path source-model-path source-model-dir quantized-model-dir ignore quant-config config
    ignore-rules strict run sample-inputs rtol atol min-sqnr min-cosine custom-op-library libggml imatrix
    changed-only baseline fail-on shard reports comment comment-key github-token report-dir sarif
"""
ACTION_OUTPUTS = "ok status error-count warning-count report-path json-path sarif-path"
FACTS = {
    "integrity": "",
    "fuzzy": """
        model_path op_type_counts qdq_op_count quark_custom_op_count quark_opset_domains quantization_signal
        node_patterns node_patterns_count node_patterns_mixed_op initializer_patterns initializer_patterns_count
        initializer_patterns_mixed_dtype
    """,
    "auxiliary": """
        source_model_dir quantized_model_dir ignored_patterns source_auxiliary_file_count output_auxiliary_file_count
        missing_file_count mismatched_file_count extra_file_count source_auxiliary_dirs missing_dirs missing_files
        mismatched_files extra_files hash_skipped_files
    """,
    "metadata": """
        source_model_path quantized_model_path mismatches mismatch_count quark_injected_domains stripped_domains
    """,
    "md5": """
        candidate_count checked_count sampled max_samples random_seed exclude_patterns matched_samples mismatches
        external_data_missing
    """,
    "invariants": "",
    "weights": "verified_fraction",
    "graph": "compared_fraction",
    "target": "",
    "outputs": "is_valid max_diff mean_diff num_outputs error_message output_details",
}
RULES = """
    activation_range_clips activation_range_too_wide attention_scores_erased axis_invalid axis_mismatch
    bias_saturated bias_scale_mismatch bias_zero_point_nonzero block_size_invalid clamp_removed dangling_input
    declaration_invalid domain_not_imported domains_changed duplicate_node_name duplicate_value dynamic_axis_frozen
    exclude_rule_unused exclude_rules_match_nothing excluded_tensor_changed excluded_tensor_missing
    excluded_tensor_quantized excluded_tensor_rewritten excluded_tensor_unreadable excluded_tensors_sampled
    external_data_missing external_data_outside external_data_overlap external_data_truncated
    external_data_unreferenced file_empty file_html file_lfs_pointer file_malformed file_truncated file_unreadable
    format_mismatch gguf_blocks_differ gguf_description_changed gguf_libggml_failed gguf_metadata_changed
    gguf_name_repeated gguf_not_loadable gguf_reference_partial gguf_scale_not_finite gguf_shard_mismatch
    gguf_shard_missing gguf_tensor_added gguf_tensor_misplaced gguf_trailing_bytes gguf_unsupported
    gguf_value_not_finite graph_cycle header_changed inference_failed inference_limit_exceeded
    initializer_inputs_dropped inputs_generated integer_kernel_saturates invariant_unchecked io_added io_removed
    io_renamed io_reordered io_shape_changed io_shape_refined io_type_changed ir_version_changed ir_version_raised
    ir_version_too_old limit_exceeded metadata_props_lost model_does_not_load node_invalid nodes_not_sorted
    operator_not_in_opset operator_not_standard opset_changed opset_raised optimization_changes_output
    output_diverges output_not_finite output_out_of_bounds output_ruined output_shape_changed output_slice_collapsed
    output_unexplained packing_invalid payload_size_mismatch probabilities_collapsed producer_changed qdq_mismatch
    source_already_quantized
    quantization_did_not_run quantization_partial scale_denormal scale_invalid scale_negative scale_not_finite
    scale_zero shape_mismatch shard_missing side_file_changed side_file_extra side_file_missing
    side_file_not_compared side_file_reformatted subgraph_left_float symlink_escapes tensor_changed tensor_missing
    type_mismatch type_not_in_opset value_not_finite verified_fraction_low version_unknown weight_mismatch
    weight_ruined weight_sqnr_low weight_stored_twice weight_unexplained weights_unverified zero_point_invalid
"""


def lost(released, present):
    return set(released.split()) - set(present)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures(name):
    parameters = inspect.signature(getattr(validator, name)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == f"({FUNCTIONS[name]})"


def test_exports():
    assert set(validator.__all__) == {*FUNCTIONS, "Report", "VerificationReport"}
    assert set(quant_validation_onnx.__all__) == set(FUNCTIONS) - {"validate", "verify_outputs"}
    assert all(
        getattr(quant_validation_onnx, name) is getattr(validator, name) for name in quant_validation_onnx.__all__
    )
    assert not lost("ok status summary models to_dict", dir(validator.Report(())))
    assert not lost(FACTS["outputs"], (field.name for field in dataclasses.fields(validator.VerificationReport)))


@pytest.mark.parametrize("name", COMMANDS)
def test_commands_and_flags(name):
    command = main.get_command(click.Context(main), name)
    assert not lost(COMMANDS[name], (flag for parameter in command.params for flag in parameter.opts))


def test_keys_of_settings_files():
    shared = "quant-config ignore strict min-verified-fraction min-weight-sqnr imatrix rules run"
    assert not lost(f"models skip {shared}", project.TOP_KEYS)
    assert not lost(f"quantized source source-model-dir quantized-model-dir {shared}", project.MODEL_KEYS)
    assert not lost("enabled inputs rtol atol min-sqnr min-cosine dims timeout-seconds memory-mib", project.RUN_KEYS)
    assert not lost("exclude exclude_initializers nodes_to_exclude op_types_to_quantize", quant.KEYS)
    assert not lost("max_samples random_seed seed exclude_layers onnx_specific", quant.KEYS)
    assert not lost("source_model_path quantized_model_path source_model_dir quantized_model_dir", context.KEYS)


@pytest.mark.parametrize("path", ["action.yml", "composite/action.yml"])
def test_action_inputs_and_outputs(path):
    action = yaml.safe_load((ROOT / path).read_text("utf-8"))
    assert not lost(ACTION_INPUTS, action["inputs"])
    assert not lost(ACTION_OUTPUTS, action["outputs"])


def test_hook_ids():
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text("utf-8"))
    assert not lost("quantvet quantvet-docker", (hook["id"] for hook in hooks))


def test_rule_ids():
    assert not lost(RULES, all_rules())


def test_exit_codes_and_formats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sound_pair()
    assert [quantvet("check", "--format", name).exit_code for name in ("text", "markdown", "json", "sarif")] == [0] * 4
    assert [quantvet("check", path).exit_code for path in (write("empty.onnx"), "gone.onnx")] == [1, 2]
    monkeypatch.setattr("validator.api.run.check_pairs", None)
    assert quantvet("check").exit_code == 3


def test_json_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sound_pair("fp32/model.onnx", "int8/model.onnx")
    changed = models.edit(models.dynamic(models.mlp()), "dense1.bias", lambda bias: bias * 1.001)
    models.save(changed, tmp_path / "int8/model.onnx")
    write("fp32/vocab.txt", "a")
    write("int8/vocab.txt", "b")
    report = json_of("check", "--run", "--quant-config", json.dumps({"exclude": ["*.bias"]}))
    assert (report["schema"], report["ok"], report["status"]) == (1, False, "failed")
    assert not lost("summary evidence next_actions models", report)
    assert not lost("quantized source ok steps", report["models"][0])
    steps = {step["step"]: step for step in report["models"][0]["steps"]}
    assert list(steps) == list(FACTS)
    for name, step in steps.items():
        assert not lost("status ok reason findings facts", step)
        assert not lost(FACTS[name], step["facts"])
    assert not lost("rule severity subject message hint", steps["md5"]["findings"][0])
    for name, key, keys in (
        ("fuzzy", "node_patterns", "pattern op_type_counts"),
        ("fuzzy", "initializer_patterns", "pattern dtype_counts"),
        ("auxiliary", "mismatched_files", "path reason"),
        ("md5", "mismatches", "name reason source_md5 output_md5"),
        ("outputs", "output_details", "index shape is_close max_diff mean_diff"),
    ):
        assert not lost(keys, steps[name]["facts"][key][0])
    assert not lost("quantized source reason", json_of("list")["models"][0])
    assert not lost("ok errors warnings", validator.get_fuzzy_node_op_summary("int8/model.onnx"))
