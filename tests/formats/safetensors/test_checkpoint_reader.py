"""The reader, against the safetensors package and against damaged files."""

import json
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save_file

from validator import registry
from validator.formats.safetensors.file.checkpoint import read_checkpoint
from validator.formats.safetensors.format import SAFETENSORS
from validator.system.errors import Damage, ReadError

INDEX = "model.safetensors.index.json"
FIRST = "model-00001-of-00002.safetensors"
SECOND = "model-00002-of-00002.safetensors"
TYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
TYPES += [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64, np.bool_]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"hidden_size": 4}')
    return tmp_path / "model"


@pytest.fixture
def sharded(folder):
    save_file({"a": np.ones(3, np.float32)}, folder / FIRST)
    save_file({"b": np.zeros((2, 2), np.float16)}, folder / SECOND)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}))
    return folder


def opened(path):
    return closing(read_checkpoint(path, path.parent))


def refusal(path):
    with pytest.raises(ReadError) as caught:
        registry.open_model(path, path.parent)
    return caught.value


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize("dtype", TYPES)
def test_reads_what_the_safetensors_package_wrote(folder, dtype):
    rng = np.random.default_rng(0)
    shapes = [(), (0, 3), (7,), (5, 9), (2, 3, 4)]
    arrays = {f"t{shape}é": np.asarray(rng.uniform(0, 100, shape)).astype(dtype) for shape in shapes}
    save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
    with opened(folder) as checkpoint:
        assert checkpoint.config == {"hidden_size": 4}
        assert checkpoint.size == (folder / "model.safetensors").stat().st_size
        assert checkpoint.tensors.keys() == arrays.keys()
        for name, array in arrays.items():
            tensor = checkpoint.tensors[name]
            assert tensor.shape == array.shape
            assert np.array_equal(tensor.array().ravel(), array.astype(np.float64).ravel())


@pytest.mark.parametrize("name", ["", "config.json", INDEX, FIRST, SECOND])
def test_any_of_its_files_opens_the_whole_checkpoint(sharded, name):
    assert registry.format_of(sharded / name, sharded) is SAFETENSORS
    with opened(sharded / name) as checkpoint:
        assert list(checkpoint.tensors) == ["a", "b"]
        assert checkpoint.folder == sharded
        assert checkpoint.gap is None
        assert not checkpoint.is_quantized


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_a_gap(sharded, has_index):
    (sharded / FIRST).unlink()
    if not has_index:
        (sharded / INDEX).unlink()
    with opened(sharded) as checkpoint:
        assert list(checkpoint.tensors) == ["b"]
        assert checkpoint.gap == f"the shard {FIRST} cannot be read: the file does not exist"
        assert sharded / FIRST in checkpoint.data_paths


def test_a_second_copy_of_the_weights_is_read_only_when_named(sharded):
    save_file({"c": np.ones(1, np.float32)}, sharded / "consolidated.safetensors")
    with opened(sharded) as standard, opened(sharded / "consolidated.safetensors") as named:
        assert list(standard.tensors) == ["a", "b"]
        assert list(named.tensors) == ["c"]


def test_follows_the_links_of_a_hub_cache(sharded, tmp_path):
    snapshot = tmp_path / "cache/models--a--b/snapshots/abc"
    blobs = tmp_path / "cache/models--a--b/blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, file in enumerate(sorted(sharded.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    with closing(read_checkpoint(snapshot, sharded)) as checkpoint:
        assert checkpoint.tensors["a"].array().tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["../outside.safetensors", "..\\outside.safetensors", "ABSOLUTE", "link.safetensors"])
def test_the_index_cannot_lead_out_of_the_folder(sharded, name):
    outside = sharded.parent / "outside.safetensors"
    save_file({"secret": np.ones(1, np.float32)}, outside)
    (sharded / "link.safetensors").symlink_to(outside)
    weight_map = {"a": FIRST, "secret": name.replace("ABSOLUTE", str(outside))}
    (sharded / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with closing(read_checkpoint(sharded, sharded)) as checkpoint:
        assert list(checkpoint.tensors) == ["a"]
        assert "out" in checkpoint.gap


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt"])
def test_pickles_are_refused_with_advice(folder, name):
    (folder / name).write_bytes(b"PK\x03\x04 and so on")
    for path in (folder, folder / name):
        assert "save_pretrained" in refusal(path).message


@pytest.mark.parametrize(
    ("content", "damage"),
    [
        (b"abc", Damage.TRUNCATED),
        (b"version https://git-lfs.github.com/spec/v1", Damage.LFS_POINTER),
        (b"\xff" * 8 + b"{}", Damage.LIMIT),
        (raw_file({"a": entry(0, 4)})[:20], Damage.TRUNCATED),
        (raw_file(b"[]"), Damage.MALFORMED),
        (raw_file(b'{"\xff": 1}'), Damage.MALFORMED),
        (raw_file(b'{"a":' + b"[" * 100_000), Damage.LIMIT),
        (raw_file({"__metadata__": {"a": 1}}), Damage.MALFORMED),
        (raw_file({"\ud800": entry(0, 4)}, bytes(4)), Damage.MALFORMED),
        (raw_file({"a": entry(4, 0)}, bytes(4)), Damage.MALFORMED),
        (raw_file({"a": entry(0, 4, [-1])}, bytes(4)), Damage.MALFORMED),
        (raw_file({"a": entry(0, 4, [True])}, bytes(4)), Damage.MALFORMED),
        (raw_file({"a": entry(0, 4), "b": entry(4, 8)}, bytes(8)).replace(b'"b"', b'"a"'), Damage.MALFORMED),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refuses_the_headers_that_the_package_refuses(folder, content, damage):
    with pytest.raises(SafetensorError):
        deserialize(content)
    (folder / "model.safetensors").write_bytes(content)
    assert refusal(folder).damage is damage


@pytest.mark.parametrize(
    ("second", "damage"),
    [
        (entry(4, 12, [2]), Damage.TRUNCATED),
        (entry(2, 6), Damage.MALFORMED),
        (entry(4, 8, [2**40, 2**40]), Damage.PAYLOAD_SIZE),
        (entry(4, 8, dtype="F128"), Damage.UNREADABLE),
    ],
)
def test_one_bad_tensor_leaves_the_others_readable(folder, second, damage):
    content = raw_file({"a": entry(0, 4), "b": second}, bytes(8))
    with pytest.raises(SafetensorError):
        deserialize(content)
    (folder / "model.safetensors").write_bytes(content)
    with opened(folder) as checkpoint:
        assert checkpoint.tensors["a"].array().tolist() == [0]
        assert checkpoint.tensors["b"].problem.damage is damage


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("text", ["", "{", "[]"])
def test_damaged_json_is_refused_by_name(sharded, name, text):
    (sharded / name).write_text(text)
    assert refusal(sharded).file == name
