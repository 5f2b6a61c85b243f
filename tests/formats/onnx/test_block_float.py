import json
from pathlib import Path

import numpy as np
import pytest

from validator.formats.onnx.schemes.block_float import bits_per_value, problems, round_trip

BFP, MX = "BFPQuantizeDequantize", "MXQuantizeDequantize"
PRIME = {"bfp_method": "to_bfp_prime", "block_size": 16}
MATRIX = np.random.default_rng(0).normal(size=(4, 20)).astype(np.float32)


def recorded():
    with np.load(Path(__file__).parents[2] / "fixtures/block_float/recorded.npz") as file:
        outputs = file["outputs"]
        for name, op_type, attributes in json.loads(file["cases"].tobytes()):
            values = file[name]
            expected, outputs = np.split(outputs, [values.size])
            label = "-".join(map(str, [name, op_type[:3], *attributes.values()]))
            yield pytest.param(values, op_type, attributes, expected.reshape(values.shape), id=label)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("values", "op_type", "attributes", "expected"), list(recorded()))
def test_equals_the_output_of_quarks_library(values, op_type, attributes, expected):
    before = values.tobytes()
    np.testing.assert_array_equal(round_trip(values, op_type, attributes), expected, strict=True)
    assert problems(op_type, attributes) == []
    assert values.tobytes() == before


@pytest.mark.parametrize(
    ("op_type", "attributes", "culprit"),
    [
        (BFP, {"bfp_method": "to_fp8"}, "bfp_method is 'to_fp8'"),
        (BFP, {"bit_width": 9}, "bit_width is 9"),
        (BFP, {"bit_width": 2**62}, "bit_width is"),
        (BFP, {"block_size": 0}, "block_size is 0"),
        (BFP, {"block_size": 8.0}, "block_size is 8.0"),
        (BFP, {"rounding_mode": 3}, "rounding_mode is 3"),
        (BFP, PRIME | {"sub_block_size": 0}, "sub_block_size is 0"),
        (BFP, PRIME | {"sub_block_size": 3}, "sub_block_size is 3"),
        (BFP, PRIME | {"sub_block_shift_bits": -1}, "sub_block_shift_bits is -1"),
        (MX, {"element_dtype": "int4"}, "element_dtype is 'int4'"),
        (MX, {"element_dtype": 8}, "element_dtype is 8"),
        (MX, {"block_size": -32}, "block_size is -32"),
    ],
)
def test_a_bad_attribute_is_named_and_never_computed_with(op_type, attributes, culprit):
    (problem,) = problems(op_type, attributes)
    assert problem.startswith(culprit)
    assert round_trip(MATRIX, op_type, attributes) is None
    assert bits_per_value(op_type, attributes) == 32


def test_attributes_that_the_method_does_not_read_are_no_problem():
    assert problems(BFP, {"block_size": 3, "sub_block_size": 2}) == []
    assert problems(MX, {"bit_width": 0}) == []


def test_an_absent_axis_or_another_operator_has_no_result():
    assert round_trip(MATRIX, BFP, {"axis": 2}) is None
    assert round_trip(MATRIX, MX, {"axis": -3}) is None
    assert round_trip(MATRIX, "Relu", {}) is None


def test_a_huge_block_is_one_block_a_row():
    huge = round_trip(MATRIX, BFP, PRIME | {"block_size": 2**62, "sub_block_size": 2**61})
    np.testing.assert_array_equal(huge, round_trip(MATRIX, BFP, {"block_size": 20}))


@pytest.mark.parametrize(
    ("op_type", "attributes", "bits"),
    [
        (BFP, {}, 9),
        (BFP, PRIME | {"bit_width": 11}, 4),
        (BFP, PRIME | {"bit_width": 13}, 6),
        ("BFPFixNeuron", PRIME, 9),
        (MX, {}, 8.25),
        (MX, {"element_dtype": "fp4_e2m1"}, 4.25),
    ],
)
def test_bits_per_value_are_those_that_name_the_format(op_type, attributes, bits):
    assert bits_per_value(op_type, attributes) == bits
