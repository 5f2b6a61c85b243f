"""Stored bytes against onnx's own decoding, and lazy views against numpy."""

import tracemalloc
from math import prod

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests.support import models
from validator.tensors import dtypes, lazy
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.tensor import DecodedBlocks, Tensor

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
KNOWN = [dtype for dtype in dtypes.BY_CODE.values() if dtype.name in TensorProto.DataType.keys()]  # noqa: SIM118
NUMERIC = [dtype for dtype in KNOWN if dtype.is_float or dtype.is_integer]
SUB_BYTE = [dtype for dtype in NUMERIC if dtype.bits < 8]


def theirs(proto):
    return numpy_helper.to_array(proto).astype(np.float64)


def stored(tmp_path, *tensors):
    graph = helper.make_graph([], "g", [], [], list(tensors))
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx")
    return models.opened(tmp_path / "m.onnx")


@seeded
@given(st.sampled_from(SUB_BYTE), st.integers(1, 41), st.data())
def test_sub_byte_values_unpack_as_onnx_unpacks_them(dtype, count, data):
    octets = data.draw(st.binary(min_size=dtype.nbytes(count), max_size=dtype.nbytes(count)))
    start = data.draw(st.integers(0, count - 1))
    stop = data.draw(st.integers(start + 1, count))
    expected = theirs(TensorProto(data_type=dtype.code, dims=[count], raw_data=octets))
    np.testing.assert_array_equal(Tensor("t", dtype, (count,), octets).flat(start, stop), expected[start:stop])


@pytest.mark.parametrize("count", [5, 150_001])
@pytest.mark.parametrize("dtype", NUMERIC, ids=lambda dtype: dtype.name)
def test_a_typed_field_reads_as_the_same_raw_bytes(tmp_path, dtype, count):
    rng = np.random.default_rng(0)
    low, high = (max(dtype.range[0], -1e9), min(dtype.range[1], 1e9)) if dtype.is_integer else (0.5, 4)
    values = rng.uniform(low, high, count).astype(helper.tensor_dtype_to_np_dtype(dtype.code))
    typed, raw = helper.make_tensor("typed", dtype.code, [count], values), numpy_helper.from_array(values, "raw")
    assert not typed.raw_data
    ours, reference = stored(tmp_path, typed, raw).tensors
    assert ours.same_bytes(reference)
    np.testing.assert_array_equal(ours.flat(count // 3, count - 1), theirs(raw)[count // 3 : -1])


def test_sign_extended_int4_entries(tmp_path):
    proto = TensorProto(name="t", data_type=TensorProto.INT4, dims=[5], int32_data=[16, -57, 8])
    assert stored(tmp_path, proto).tensors[0].array().tolist() == [0, 1, 7, -4, -8]


def test_every_half_widens_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for values in (halves, halves[np.isfinite(halves)], halves[:0x7C01], halves[0x8000:0xFC01]):  # one infinity
        assert dtypes.as_float32(values).tobytes() == values.astype(np.float32).tobytes()


@pytest.mark.parametrize("dtype", [d for d in NUMERIC if d.is_float and 1 <= d.mantissa <= 10], ids=lambda d: d.name)
def test_a_float_grid_rounds_as_its_type_does(dtype):
    values = np.random.default_rng(0).uniform(-1, 1, 4000).astype(np.float32) ** 5 * np.float32(dtype.largest)
    expected = values.astype(helper.tensor_dtype_to_np_dtype(dtype.code)).astype(np.float64)
    np.testing.assert_array_equal(Grid(dtype).nearest(values), expected)


@st.composite
def a_box(draw, shape):
    starts = [draw(st.integers(0, size - 1)) for size in shape]
    return tuple((start, draw(st.integers(start + 1, size))) for start, size in zip(starts, shape, strict=True))


@settings(seeded, max_examples=300)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple), st.data())
def test_any_chain_of_views_reads_as_numpy_does(shape, data):
    array = np.arange(prod(shape), dtype=np.uint8 if prod(shape) < 256 else np.int32).reshape(shape)
    view = Tensor("t", dtypes.UINT8 if array.itemsize == 1 else dtypes.INT32, shape, array.tobytes())
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (("CHUNK", 4), ("BAND", 24), ("SHORT_STRIDE", 5)):
            patch.setattr(lazy, name, size)
        changes = ["transpose", "reshape", "spread", "window", "take", "join", "unpack"]
        for change in data.draw(st.lists(st.sampled_from(changes), max_size=3)):
            axis = data.draw(st.integers(0, array.ndim - 1))
            if change == "transpose":
                perm = data.draw(st.permutations(range(array.ndim)))
                array, view = array.transpose(perm), view.transposed(perm)
            elif change == "reshape":
                array = array.reshape(-1, array.shape[axis])
                view = view.reshaped(array.shape)
            elif change == "spread":
                array = np.delete(np.repeat(array, 3, axis), -1, axis)
                view = lazy.Spread(view, array.shape, tuple(3 if i == axis else 1 for i in range(array.ndim)))
            elif change == "window":
                box = data.draw(a_box(array.shape))
                array, view = array[lazy.slices(box)], lazy.Window(view, box)
            elif change == "take":
                index = np.array(data.draw(st.lists(st.integers(0, array.shape[axis] - 1), min_size=1, max_size=7)))
                array, view = array.take(index, axis), lazy.Taken(view, axis, index)
            elif change == "join":
                array, view = (
                    np.concatenate([array, ~array], axis),
                    lazy.Joined([view, lazy.Mapped(np.invert, view)], axis),
                )
            else:
                word = 8 * array.itemsize
                fields = np.stack([array >> shift & 3 for shift in range(0, word, 2)], axis + 1).astype(np.uint8)
                array = np.delete(fields.reshape((*array.shape[:axis], -1, *array.shape[axis + 1 :])), -1, axis)
                view = lazy.Unpacked(view, word, 2, axis, array.shape[axis])
        for box in (data.draw(a_box(array.shape)), *lazy.boxes(array.shape, 50)):
            np.testing.assert_array_equal(view.full(box), array[lazy.slices(box)])


def test_a_block_tensor_reads_through_its_decoder():
    scaled = dtypes.block_type("SCALED", values=4, nbytes=5)
    blocks = np.arange(30, dtype=np.uint8).reshape(6, 5)
    tensor = Tensor("t", scaled, (3, 8), blocks.tobytes())
    values = DecodedBlocks(tensor, lambda rows: rows[:, 1:] * rows[:, :1].astype(np.float32))
    expected = (blocks[:, 1:] * blocks[:, :1].astype(int)).reshape(3, 8)
    assert tensor.nbytes == 30
    np.testing.assert_array_equal(values.full(((1, 3), (3, 6))), expected[1:, 3:6])
    with pytest.raises(TypeError):
        tensor.array()


def test_released_views_hold_no_buffers():
    tensor = Tensor("t", dtypes.UINT8, (512, 512), bytes(512 * 512))
    views = [tensor.transposed((1, 0)) for _ in range(20)]
    tracemalloc.start()
    for view in views:
        view.read(((0, 1), (0, 512)))
        lazy.release_buffers()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < tensor.nbytes


@pytest.mark.parametrize("dtype", [d for d in NUMERIC if d.is_float and d.bits <= 8], ids=lambda dtype: dtype.name)
def test_every_small_float_has_the_value_that_ml_dtypes_gives_it(dtype):
    patterns = np.arange(2**dtype.bits, dtype=np.uint8)
    expected = patterns.view(helper.tensor_dtype_to_np_dtype(dtype.code)).astype(np.float32)
    np.testing.assert_array_equal(dtypes.value_table(dtype), expected)
    if dtype.bits == 8:
        for chosen in (patterns, patterns[np.isfinite(expected)], patterns[:128], patterns[128:]):
            many = np.tile(chosen, 8)
            np.testing.assert_array_equal(dtypes.widen_float8(many, dtype), expected[many])


def test_every_bfloat16_widens_exactly():
    patterns = np.arange(2**16, dtype=np.uint16)
    assert dtypes.widen_bfloat16(patterns.view(np.uint8)).tobytes() == (patterns.astype(np.uint32) << 16).tobytes()


@pytest.mark.parametrize("block", [(4, 1), (1, 1024), (2, 1024), (1, 32)])
@pytest.mark.parametrize("box", [((0, 12), (0, 2048)), ((4, 8), (1024, 2048)), ((3, 9), (5, 1500))])
@pytest.mark.parametrize("zero_block", [None, (6, 512)])
def test_the_parts_of_a_box_decode_to_its_values(block, box, zero_block):
    rng = np.random.default_rng(0)
    shape = (12, 2048)

    def spread(shares):
        counts = [size // share for size, share in zip(shape, shares, strict=True)]
        return lazy.Spread(lazy.InMemory(rng.random(counts, np.float32)), shape, shares)

    codes = lazy.InMemory(rng.integers(-8, 8, shape, np.int8))
    encoded = Encoded(codes, Grid(dtypes.INT4), spread(block), spread(zero_block or block))
    parts = encoded.parts(box)
    decoded = (parts.codes - parts.zero) * parts.scale
    np.testing.assert_array_equal(decoded.reshape(lazy.extent(box)), encoded.decode(box))


@pytest.mark.parametrize(("start", "stop"), [(2**20 - 5, 2**20 + 7), (0, 2**20 + 7), (2**20 - 5, 2**21 + 7)])
def test_a_run_across_experts_reads_little_more_than_itself(start, stop):
    values = np.arange(3 * 2**20, dtype=np.int32).reshape(3, 2**10, 2**10)
    sizes = []
    counted = lazy.Mapped(lambda part: sizes.append(part.size) or part, lazy.InMemory(values))
    assert np.array_equal(counted.flat(start, stop), np.arange(start, stop))
    assert sum(sizes) <= stop - start + 2 * 2**10
