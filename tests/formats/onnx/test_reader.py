"""Opening ONNX files: what is indexed, what stays on disk, and what is refused."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support import models
from tests.support.cli import LFS_POINTER
from validator.engine import check_pairs
from validator.settings import Pair
from validator.system import limits
from validator.system.errors import ReadError

BIG = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)


def verdict(path, source=None, workspace=None):
    return check_pairs([Pair(path, source, models.settings_of(workspace=workspace or path.parent))]).models[0]


def nested(depth, inner):
    for level in range(depth):
        node = helper.make_node("If", ["c"], [f"y{level}"], then_branch=inner)
        inner = helper.make_graph([node], f"g{level}", [], [])
    return inner


def test_large_tensors_stay_on_disk_wherever_they_are(tmp_path):
    def constant(name):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(BIG))

    typed = helper.make_tensor("typed", TensorProto.FLOAT, BIG.shape, BIG.ravel())
    graph = nested(
        2, helper.make_graph([constant("deep")], "inner", [], [], [numpy_helper.from_array(BIG, "w"), typed])
    )
    function = helper.make_function("local", "F", [], ["held"], [constant("held")], [helper.make_opsetid("", 17)])
    model = models.opened(models.save(helper.make_model(graph, functions=[function]), tmp_path / "m.onnx"))
    assert model.proto.ByteSize() < 1000
    assert sorted(value.name for value in model.constants) == ["deep", "held", "typed", "w"]
    for value in model.constants:
        np.testing.assert_array_equal(value.tensor.array(), BIG)


@pytest.mark.parametrize(
    ("content", "rule", "words"),
    [
        (b"", "file_empty", "empty"),
        (LFS_POINTER.encode(), "file_lfs_pointer", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>404</html>", "file_html", "HTML"),
        (b"PK\x03\x04" + bytes(40), "file_malformed", "zip"),
        (b"Entry not found", "file_malformed", "not an ONNX model"),
        (bytes(100), "file_malformed", "not an ONNX model"),
    ],
)
def test_stand_ins_are_named(tmp_path, content, rule, words):
    (tmp_path / "m.onnx").write_bytes(content)
    report = verdict(tmp_path / "m.onnx")
    [finding] = report.findings
    assert finding.rule == rule
    assert words in finding.message + finding.hint
    assert all(step.incomplete for step in report.steps[1:])


def test_every_truncation_is_called_one(tmp_path):
    data = models.mlp().SerializeToString()
    for size in [*range(2, 40), *range(40, len(data), 997), *range(len(data) - 40, len(data))]:
        (tmp_path / "m.onnx").write_bytes(data[:size])
        assert models.rules(verdict(tmp_path / "m.onnx")) == {"file_truncated"}, size


def test_an_unreadable_source_fails_and_blocks_the_steps_that_need_it(tmp_path):
    (tmp_path / "source.onnx").write_text(LFS_POINTER)
    report = verdict(models.save(models.dynamic(models.mlp()), tmp_path / "m.onnx"), tmp_path / "source.onnx")
    assert models.rules(report) == {"file_lfs_pointer"}
    assert (report.step("invariants").ok, report.step("weights").incomplete) == (True, True)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "m.onnx")
    assert models.rules(verdict(tmp_path / "m.onnx")) == {"file_unreadable"}


def test_a_gguf_source_does_not_serve_an_onnx_model(tmp_path):
    header = b"GGUF" + (3).to_bytes(4, "little") + bytes(24)
    (tmp_path / "source.gguf").write_bytes(header)
    report = verdict(models.save(models.dynamic(models.mlp()), tmp_path / "m.onnx"), tmp_path / "source.gguf")
    assert models.rules(report) == {"format_mismatch"}


def external_pair(tmp_path, **entries):
    """dense1's codes get the given external data entries; None removes one."""
    source = models.save(models.mlp(), tmp_path / "f" / "model.onnx", external=True)
    path = models.save(models.dynamic(models.mlp()), tmp_path / "q" / "model.onnx", external=True)
    model = onnx.load(path, load_external_data=False)
    tensor = models.initializer(model, "dense1.weight_quantized")
    merged = {entry.key: entry.value for entry in tensor.external_data} | entries
    del tensor.external_data[:]
    for key, value in merged.items():
        if value is not None:
            tensor.external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())
    return path, source


@pytest.mark.parametrize(
    ("entries", "errors"),
    [
        ({}, set()),
        ({"offset": None, "length": None}, set()),
        ({"location": "./sub/../model.onnx.data"}, set()),
        ({"location": "other.data"}, {"external_data_missing"}),
        ({"location": "../f/model.onnx.data"}, {"external_data_outside"}),
        ({"location": "..\\f\\model.onnx.data"}, {"external_data_outside"}),
        ({"location": "/model.onnx.data"}, {"external_data_outside"}),
        ({"location": "C:model.onnx.data"}, {"external_data_outside"}),
        ({"offset": str(2**62)}, {"external_data_truncated"}),
        ({"offset": "-1"}, {"payload_size_mismatch"}),
        ({"length": "17"}, {"payload_size_mismatch"}),
    ],
)
def test_external_data(tmp_path, entries, errors):
    report = verdict(*external_pair(tmp_path, **entries), tmp_path)
    assert {finding.rule for finding in report.findings if finding.severity == "error"} == errors
    assert report.step("fuzzy").ok
    assert (report.step("weights").facts["verified_fraction"] == 1) == (not errors)


def test_a_data_file_that_is_an_lfs_pointer_is_named_as_one(tmp_path):
    path, source = external_pair(tmp_path)
    path.with_name("model.onnx.data").write_text(LFS_POINTER)
    assert models.rules(verdict(path, source, tmp_path).step("integrity")) == {"file_lfs_pointer"}


def test_links_of_the_hugging_face_cache_are_followed(tmp_path):
    path, _ = external_pair(tmp_path)
    snapshot, blobs = tmp_path / "hub" / "snapshots" / "rev" / "onnx", tmp_path / "hub" / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for index, file in enumerate(sorted(path.parent.iterdir())):
        (snapshot / file.name).symlink_to(os.path.relpath(file.rename(blobs / str(index)), snapshot))
    assert models.rules(verdict(snapshot / "model.onnx", workspace=tmp_path / "elsewhere")) == set()


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_link_is_followed_only_inside_the_workspace(tmp_path, name):
    path, _ = external_pair(tmp_path / "repo")
    link = path.with_name(name)
    link.symlink_to(link.rename(tmp_path / "outside"))
    assert models.rules(verdict(path, workspace=tmp_path / "repo")) == {"symlink_escapes"}
    assert models.rules(verdict(path, workspace=tmp_path)) == set()


def test_a_linked_folder_does_not_lead_out_of_the_workspace(tmp_path):
    path, _ = external_pair(tmp_path)
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "q").symlink_to(path.parent)
    assert models.rules(verdict(tmp_path / "repo/q/model.onnx", workspace=tmp_path / "repo")) == {"symlink_escapes"}


def test_a_file_that_shrinks_while_it_is_open_raises_a_read_error(tmp_path):
    model = models.opened(models.save(models.mlp(), tmp_path / "m.onnx"))
    os.truncate(tmp_path / "m.onnx", 100)
    with pytest.raises(ReadError, match="shrank"):
        model.tensors[0].array()


def test_more_data_files_than_stay_open(tmp_path):
    tensors = [numpy_helper.from_array(BIG + index, f"w{index}") for index in range(40)]
    model = helper.make_model(helper.make_graph([], "g", [], [], tensors))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    np.testing.assert_array_equal(models.opened(tmp_path / "m.onnx").tensors[39].array(), BIG + 39)


def test_a_declared_size_allocates_nothing(tmp_path):
    model = models.dynamic(models.mlp())
    models.initializer(model, "dense1.weight_quantized").dims[:] = [2**28, 2**28]
    assert "payload_size_mismatch" in models.rules(models.check(tmp_path, model, models.mlp()))


@pytest.mark.parametrize("limit", ["nesting", "name", "rank", "nodes"])
def test_limits_are_named(tmp_path, monkeypatch, limit):
    model = models.mlp()
    if limit == "nesting":
        model.graph.CopyFrom(nested(limits.MAX_NESTING + 1, helper.make_graph([], "inner", [], [])))
    elif limit == "name":
        model.graph.node[0].name = "n" * (limits.MAX_NAME_LENGTH + 1)
    elif limit == "rank":
        model.graph.initializer[0].dims.extend([1] * limits.MAX_RANK)
    else:
        monkeypatch.setattr(limits, "MAX_NODES", len(model.graph.node) - 1)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    [finding] = verdict(tmp_path / "m.onnx").findings
    assert (finding.rule, limit in finding.message) == ("limit_exceeded", True)


def test_names_that_are_not_utf8_become_text(tmp_path):
    data = models.dynamic(models.mlp()).SerializeToString().replace(b"dense2", b"dens\xff2")
    (tmp_path / "m.onnx").write_bytes(data)
    assert "dens\\xff2.bias" in models.opened(tmp_path / "m.onnx").graph.values
    assert verdict(tmp_path / "m.onnx", models.save(models.mlp(), tmp_path / "f.onnx")).ok


def test_a_linked_folder_is_seen_under_any_name_of_the_workspace(tmp_path):
    path, _ = external_pair(tmp_path)
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "q").symlink_to(path.parent)
    (tmp_path / "alias").symlink_to(tmp_path / "repo")
    assert models.rules(verdict(tmp_path / "alias/q/model.onnx", workspace=tmp_path / "repo")) == {"symlink_escapes"}
