"""Released names are still there. Taking one out, here or in fixtures/contract.txt, breaks somebody's script."""

import dataclasses
import inspect
import json

import pytest

import quant_validation_onnx
import validator
from tests.api.promised import offered, pinned
from tests.support import models
from tests.support.cli import json_of, quantvet, sound_pair, write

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


def test_no_promised_name_is_lost():
    assert sorted(pinned() - offered()) == []


def test_every_name_is_pinned():
    assert sorted(offered() - pinned()) == [], "run `make contract`"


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
