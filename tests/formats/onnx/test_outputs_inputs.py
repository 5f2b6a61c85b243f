"""Sample inputs: those that are read, and those that are made up."""

import io
import sys
import zipfile
from contextlib import closing

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.support import models
from tests.support.running import chain, outputs
from validator.formats.onnx.runtime.generated import SIZES, Generator
from validator.registry import open_model
from validator.runners import samples
from validator.runners.samples import Input, read_samples
from validator.runners.side_files import Dimensions
from validator.system.errors import UsageError
from validator.tensors import dtypes

INPUTS = [Input("x", dtypes.FLOAT, ("batch", 2)), Input("ids", dtypes.INT32, None)]


def sample(value=0):
    return {"x": np.full((3, 2), value, np.float64), "ids": np.array([value])}


def read(path):
    return list(read_samples(path, INPUTS, path.parent))


def test_a_folder_of_archives_in_numeric_order_and_in_the_models_types(tmp_path):
    for index in (10, 2):
        np.savez_compressed(tmp_path / f"{index}.npz", **sample(index), label=np.zeros(1))
    found = read(tmp_path)
    assert [each["ids"].item() for each in found] == [2, 10]
    assert {name: array.dtype.name for name, array in found[0].items()} == {"x": "float32", "ids": "int32"}


def test_an_archive_of_unnamed_arrays_in_fortran_order(tmp_path):
    x = np.asfortranarray(np.arange(6.0).reshape(3, 2))
    np.savez(tmp_path / "one.npz", x, np.array([1]))
    assert np.array_equal(read(tmp_path / "one.npz")[0]["x"], x)


def test_onnx_test_data_by_name_or_by_position(tmp_path):
    for index, names in enumerate([("ids", "x"), ("", "")]):
        (tmp_path / f"test_data_set_{index}").mkdir()
        for slot, name in enumerate(names):
            tensor = numpy_helper.from_array(sample(index)[name or INPUTS[slot].name], name)
            (tmp_path / f"test_data_set_{index}/input_{slot}.pb").write_bytes(tensor.SerializeToString())
    assert [(each["x"].shape, each["ids"].item()) for each in read(tmp_path)] == [((3, 2), 0), ((3, 2), 1)]
    assert len(read(tmp_path / "test_data_set_1")) == 1


def lying_header(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 2)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: np.savez(path, x=np.array([{}], object)), "pickled"),
        (lying_header, "does not fit its shape"),
        (lambda path: path.write_text("no archive"), "not a zip file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
        (lambda path: path.mkdir(), "holds no .npz"),
        (lambda path: np.savez(path, x=np.zeros((3, 2))), "no array for the input 'ids'"),
        (lambda path: np.savez(path, **sample() | {"x": np.zeros((3, 5))}), r"shape \[3, 5\]"),
        (lambda path: np.savez(path, **sample(0.5)), "do not fit INT32"),
        (lambda path: np.savez_compressed(path, x=np.zeros((2**16, 2))), "unpack to more than"),
    ],
)
def test_bad_inputs_are_refused_in_a_sentence(tmp_path, monkeypatch, write, words):
    monkeypatch.setattr(samples, "MAX_INPUT_BYTES", 2**16)
    write(tmp_path / "bad.npz")
    with pytest.raises(UsageError, match=words):
        read(tmp_path / "bad.npz")


@pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")
def test_a_link_out_of_the_workspace_is_refused(tmp_path):
    np.savez(tmp_path / "outside.npz", **sample())
    (tmp_path / "work").mkdir()
    (tmp_path / "work/in.npz").symlink_to(tmp_path / "outside.npz")
    with pytest.raises(UsageError, match="symlink"):
        read(tmp_path / "work/in.npz")


def generated(folder, source, quantized=None, **dims):
    paths = models.save(source, folder / "f.onnx"), models.save(quantized or source, folder / "q.onnx")
    with closing(open_model(paths[0], folder)) as ours, closing(open_model(paths[1], folder)) as theirs:
        return [Generator(ours, theirs, dims, Dimensions()).sample(index, SIZES[0]) for index in range(2)]


def decoder():
    b = models.Builder()
    b.node("Gather", [b.random("table", (5, 8)), b.node("Identity", ["input_ids"], "ids")], "embed")
    inputs = {
        "attention_mask": (TensorProto.INT64, ["batch", "total_length"]),
        "input_ids": (TensorProto.INT64, ["batch", "tokens"]),
        "position_ids": (TensorProto.INT64, ["batch", "tokens"]),
        "past_key_values.0.key": (TensorProto.FLOAT16, ["batch", 2, "past_length", 4]),
        "use_cache_branch": (TensorProto.BOOL, [1]),
    }
    return b.model(inputs, "y", None)


def test_a_decoders_inputs_fit_each_other(tmp_path):
    first, second = generated(tmp_path, decoder(), tokens=20, past_length=3)
    assert {name: array.shape for name, array in first.items()} == {
        "attention_mask": (2, 23),
        "input_ids": (2, 20),
        "position_ids": (2, 20),
        "past_key_values.0.key": (2, 2, 3, 4),
        "use_cache_branch": (1,),
    }
    assert set(first["input_ids"].flat) == set(range(5)) and first["position_ids"][1].tolist() == list(range(3, 23))
    assert first["attention_mask"].all() and second["attention_mask"].sum(1).tolist() == [23, 18]
    assert (first["use_cache_branch"].item(), second["use_cache_branch"].item()) == (True, False)


def test_floats_fill_the_inputs_quantization_range(tmp_path):
    quantized = models.static(models.cnn(), activation_type="QUInt8")
    models.edit(models.replace(quantized, "image_scale", np.float32(1)), "image_zero_point", np.zeros_like)
    image = generated(tmp_path, models.cnn(), quantized)[0]["image"]
    assert 0 <= image.min() < 50 and 205 < image.max() <= 255


def test_other_sizes_are_tried_until_the_source_runs(tmp_path):
    one_at_a_time = chain("Reshape to", to=np.array([1, 8]))
    assert outputs(tmp_path, one_at_a_time, one_at_a_time, samples=None).facts["num_samples"] == 4
    odd = chain("Reshape to", to=np.array([7, 8]))
    result = outputs(tmp_path, odd, odd, samples=None)
    assert (result.status, result.incomplete) == ("skipped", True) and "--inputs" in result.reason
    assert outputs(tmp_path, odd, odd, samples=None, dims={"batch": 7}).status == "ok"
