"""The child process, the copies of models that it runs, and `verify_outputs`."""

import dataclasses
import os
import sys
import tempfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support import models
from tests.support.cli import json_of
from tests.support.running import chain, message, outputs, verdict
from validator import VerificationReport, verify_outputs
from validator.engine import check_pairs
from validator.formats.onnx.runtime import process
from validator.runners import worker
from validator.runners.child import onnx_backend
from validator.settings import Pair, RunSettings, Settings

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


def run_files(quantized, source, workspace):
    return check_pairs(
        [Pair(quantized, source, Settings(workspace=workspace, run=RunSettings(True)))], only=["outputs"]
    )


def stand_in_child(monkeypatch, folder, code):
    """The real child, but `code` runs first each time that it is to run a model."""
    script = folder / "stand_in.py"
    script.write_text(
        f"import os, runpy, sys\nreal = runpy.run_path({onnx_backend.__file__!r})\nrun = real['Backend'].run\n"
        f"def wrapped(self, sample):\n    {code}\n    return run(self, sample)\n"
        "real['Backend'].run = wrapped\nBackend = real['Backend']\n"
    )
    monkeypatch.setattr(onnx_backend, "__file__", str(script))


def test_the_command_reports_the_contracts_facts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.save(models.mlp(), tmp_path / "f/model.onnx")
    models.save(models.nbits(models.mlp()), tmp_path / "q/model.onnx")
    first, second = (json_of("check", "q/model.onnx", "--source", "f/model.onnx", "--run") for _ in range(2))
    facts = first["models"][0]["steps"][-1]["facts"]
    assert first == second and first["status"] == "success"
    assert facts.keys() >= {field.name for field in dataclasses.fields(VerificationReport)}
    assert facts["output_details"][0].keys() >= {"index", "shape", "is_close", "max_diff", "mean_diff"}


def test_a_model_that_does_not_load(tmp_path):
    result = outputs(tmp_path, chain("Unheard\x1b[31mOf"), chain("Neg"))
    assert verdict(result) == {"model_does_not_load": "error"}
    assert "Unheard" in result.facts["error_message"] and result.facts["error_message"].isprintable()


def test_a_source_that_does_not_load_blocks_the_step(tmp_path):
    result = outputs(tmp_path, chain("Neg"), chain("UnheardOf"))
    assert (result.status, result.incomplete, result.findings) == ("skipped", True, ())
    assert result.reason.startswith("the source does not load")


def test_a_frozen_axis_fails_to_run(tmp_path):
    assert verdict(outputs(tmp_path, chain("Neg", shape=(1, 8)), chain("Neg"))) == {"inference_failed": "error"}


def test_the_time_limit(tmp_path):
    scalars = [("i", TensorProto.INT64), ("go", TensorProto.BOOL), ("a", TensorProto.FLOAT)]
    i, go, a = (helper.make_tensor_value_info(name, kind, None if name == "a" else []) for name, kind in scalars)
    steps = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Neg", ["a"], ["b"])]
    ends = [helper.make_tensor_value_info("on", TensorProto.BOOL, None), helper.make_tensor_value_info("b", 1, None)]
    endless = chain("Neg", count=np.int64(2**62))
    loop = helper.make_node("Loop", ["count", "", "x"], ["y"], body=helper.make_graph(steps, "body", [i, go, a], ends))
    endless.graph.node[0].CopyFrom(loop)
    result = outputs(tmp_path, endless, chain("Neg"), timeout_seconds=2)
    assert verdict(result) == {"inference_limit_exceeded": "error"} and "limit of 2 s" in result.findings[0].message


@linux_only
def test_the_memory_limit(tmp_path):
    result = outputs(tmp_path, chain("Tile times", times=np.array([2**12, 2**12])), chain("Neg"), memory_mib=512)
    assert verdict(result) == {"inference_limit_exceeded": "error"} and "512 MiB" in result.findings[0].message


def test_a_crash_is_a_finding_and_its_noise_stays_inside(tmp_path, monkeypatch, capfd):
    stand_in_child(monkeypatch, tmp_path, r"os.write(1, b'\x1b[2J\n::error::last words'); os.abort()")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = outputs(tmp_path, chain("Neg"), chain("Neg"))
    assert verdict(result) == {"inference_failed": "error"}
    assert "crashed" in result.findings[0].message and result.findings[0].message.endswith("?[2J ::error::last words")
    assert capfd.readouterr() == ("", "") and not list(tmp_path.glob("quantvet-*"))


def test_the_child_sees_no_token_and_not_the_working_directory(tmp_path, monkeypatch):
    seen, here = tmp_path / "seen.txt", tmp_path / "checkout"
    here.mkdir()
    (here / "onnxruntime.py").write_text("raise SystemExit('imported from the checkout')")
    monkeypatch.chdir(here)
    monkeypatch.setattr(sys, "path", ["", str(here), *sys.path])
    for name in ("GITHUB_TOKEN", "INPUT_GITHUB-TOKEN", "ANY_OTHER_NAME", "PYTHONPATH"):
        monkeypatch.setenv(name, "made-up-secret")
    stand_in_child(monkeypatch, tmp_path, f"open({str(seen)!r}, 'w').write(repr(dict(os.environ)))")
    assert outputs(tmp_path, chain("Neg"), chain("Neg")).status == "ok"
    assert "TMPDIR" in seen.read_text() and "made-up-secret" not in seen.read_text()


def test_without_onnxruntime_the_step_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "find_spec", lambda name: None)
    result = outputs(tmp_path, chain("Neg"), chain("Neg"))
    assert (result.status, result.incomplete) == ("skipped", True) and "quantvet[run]" in result.reason


def test_quarks_operators_need_their_library(tmp_path):
    quark = chain("BFPQuantizeDequantize")
    quark.graph.node[0].domain = "com.amd.quark"
    result = outputs(tmp_path, quark, chain("Identity"))
    assert (result.status, result.incomplete) == ("skipped", True) and "--custom-op-library" in result.reason
    (tmp_path / "ops.so").write_text("no library")
    result = outputs(tmp_path, quark, chain("Identity"), custom_op_library=tmp_path / "ops.so")
    assert (result.status, result.incomplete) == ("skipped", True) and "library does not load" in result.reason


def test_refused_external_data_never_reaches_onnxruntime(tmp_path, monkeypatch):
    monkeypatch.setattr(process.Runtime, "load", lambda *_, **__: pytest.fail("a model was loaded"))
    path = models.save(models.mlp(), tmp_path / "q/model.onnx", external=True)
    model = onnx.load(path, load_external_data=False)
    models.initializer(model, "dense1.weight").external_data[0].value = "../q/model.onnx.data"
    path.write_bytes(model.SerializeToString())
    report = run_files(path, models.save(models.mlp(), tmp_path / "f/model.onnx"), tmp_path)
    assert report.status == "partial" and "dense1.weight" in report.models[0].steps[0].reason


@pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")
def test_a_model_in_the_hugging_face_cache(tmp_path):
    saved, repo = models.save(models.nbits(models.mlp()), tmp_path / "model.onnx", external=True), tmp_path / "repo"
    for folder in ("blobs", "snapshots/main"):
        (repo / folder).mkdir(parents=True)
    for index, file in enumerate((saved, saved.with_suffix(".onnx.data"))):
        file.rename(repo / f"blobs/{index}")
        (repo / "snapshots/main" / file.name).symlink_to(f"../../blobs/{index}")
    source = models.save(models.mlp(), tmp_path / "f/model.onnx")
    result = run_files(repo / "snapshots/main/model.onnx", source, tmp_path / "f").models[0].steps[0]
    assert (result.status, result.incomplete) == ("ok", False)


def test_weights_in_every_place_that_onnx_has_for_them(tmp_path):
    """A Constant node, a typed field, a sparse initializer, a subgraph and a function."""
    rng = np.random.default_rng(0)
    w = [rng.standard_normal((64, 64)).astype(np.float32) for _ in range(5)]
    node, info = helper.make_node, lambda name: helper.make_tensor_value_info(name, TensorProto.FLOAT, None)

    def constant(values):
        return node("Constant", [], ["k"], value=numpy_helper.from_array(values))

    branch = helper.make_graph([node("MatMul", ["c", "inner"], ["o"])], "b", [], [info("o")])
    branch.initializer.append(numpy_helper.from_array(w[3], "inner"))
    model = chain("MatMul k", "MatMul typed", "MatMul sparse", shape=(2, 64), flag=np.array(True))
    model.graph.node[-1].output[0] = "c"
    model.graph.node.insert(0, constant(w[0]))
    model.graph.node.append(node("If", ["flag"], ["d"], then_branch=branch, else_branch=branch))
    model.graph.node.append(node("Last", ["d"], ["y"], domain="local"))
    model.graph.initializer.append(helper.make_tensor("typed", TensorProto.FLOAT, (64, 64), w[1].ravel()))
    parts = numpy_helper.from_array(w[2].ravel(), "sparse"), numpy_helper.from_array(np.arange(64 * 64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, (64, 64)))
    body = [constant(w[4]), node("MatMul", ["p", "k"], ["q"])]
    model.functions.append(helper.make_function("local", "Last", ["p"], ["q"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    plain = chain("MatMul w", shape=(2, 64), w=np.linalg.multi_dot(w))
    paths = [models.save(each, tmp_path / f"{name}.onnx") for name, each in (("plain", plain), ("model", model))]
    ok, report = verify_outputs(*paths, rtol=1e-3, atol=1.0)
    assert ok, report.error_message


def test_verify_outputs(tmp_path):
    source = models.save(chain("Identity"), tmp_path / "source.onnx")
    shifted = models.save(chain("Add c", c=np.float32([0.5] + [0] * 7)), tmp_path / "shifted.onnx")
    sample = {"x": np.zeros((2, 8))}
    np.savez(tmp_path / "x.npz", **sample)
    assert verify_outputs(str(source), str(source))[0]
    assert verify_outputs(source, shifted, tmp_path / "x.npz", atol=0.5)[0]
    ok, report = verify_outputs(source, shifted, [sample, sample])
    assert (ok, report.is_valid, report.max_diff, report.mean_diff, report.num_outputs) == (
        False,
        False,
        0.5,
        1 / 16,
        1,
    )
    assert report.output_details[0].items() >= {"index": 0, "is_close": False, "max_diff": 0.5}.items()
    assert report.output_details[0]["shape"] == [2, 8] and "4 values differ" in report.error_message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"quantized": "absent.onnx"}, "does not exist"),
        ({"quantized": os.devnull}, "cannot be read"),
        ({"source": None}, "TypeError"),
        ({"inputs": {"z": 1}}, "no array for the input 'x'"),
        ({"inputs": []}, "one or more"),
        ({"inputs": "absent.npz"}, "does not exist"),
        ({"rtol": float("nan")}, "0 or more"),
    ],
)
def test_verify_outputs_never_raises(tmp_path, arguments, words):
    path = models.save(chain("Neg"), tmp_path / "model.onnx")
    ok, report = verify_outputs(**{"source": path, "quantized": path, **arguments})
    assert not ok and not report.is_valid and words in report.error_message


def test_a_model_that_draws_noise_is_seeded(tmp_path):
    noisy = chain("RandomNormalLike", "Add x")
    assert outputs(tmp_path, noisy, noisy).facts["max_diff"] == 0


def test_labels_and_maps_are_compared(tmp_path):
    def classifier(op):
        model = chain(op, "Softmax")
        model.graph.node.append(helper.make_node("ArgMax", ["y"], ["label"], axis=1))
        names = {"classlabels_strings": list("abcdefgh"), "domain": "ai.onnx.ml"}
        model.graph.node.append(helper.make_node("ZipMap", ["y"], ["scores"], **names))
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("label", "scores"))
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
        return model

    assert outputs(tmp_path, classifier("Identity"), classifier("Identity")).facts["top1_agreement"] == 1
    result = outputs(tmp_path, classifier("Neg"), classifier("Identity"))
    assert [(found.rule, found.subject) for found in result.findings] == [
        ("output_diverges", "label"),
        ("output_diverges", "scores"),
    ]
    assert "0% equal" in message(result, "output_diverges")
