"""Damage one random weight of a freshly quantized model in each usual way: the report names it, and the cause."""

import random

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.support import models
from tests.support.ledgers import weights
from tests.support.specimens import anonymous, fixture

SQUARE = ("query", "key", "value", "out")
LAYERS = (*SQUARE, "up", "down")
# How each scheme is made, and what it calls a weight's codes and scales.
SCHEMES = {
    "int8": (lambda model: models.dynamic(model, per_channel=True), "_quantized", "_scale"),
    "qdq": (
        lambda model: models.static(model, per_channel=True, op_types_to_quantize=["MatMul"]),
        "_quantized",
        "_scale",
    ),
    "nbits": (models.nbits, "_Q4", "_scales"),
    "int4": (lambda model: models.nbits(model, quant_format="QDQ", is_symmetric=True), "_DQ_Q4", "_DQ_scales"),
    "nf4": (models.bnb4, "_Bnb4", "_absmax"),
}


def on_bytes(model, name, change):
    tensor = models.initializer(models.replace(model, name, models.values(model, name)), name)
    tensor.raw_data = change(np.frombuffer(tensor.raw_data, np.uint8).copy()).tobytes()


def nibbles_swapped(model, codes, scales, rng):
    on_bytes(model, codes, lambda octets: octets >> 4 | octets << 4)


def signedness(model, codes, scales, rng):
    on_bytes(model, codes, lambda octets: octets)
    tensor = models.initializer(model, codes)
    tensor.data_type = {TensorProto.INT4: TensorProto.UINT4, TensorProto.INT8: TensorProto.UINT8}[tensor.data_type]


def transposed(model, codes, scales, rng):
    models.edit(model, codes, lambda values: values.T)


def wrong_axis(model, codes, scales, rng):
    [axis] = next(node for node in model.graph.node if codes in node.input).attribute
    axis.i = 0


def scales_permuted(model, codes, scales, rng):
    models.edit(model, scales, lambda values: np.roll(values, rng.randrange(1, 30)))


def shifted(model, codes, scales, rng):
    on_bytes(model, codes, lambda octets: np.roll(octets, -16))


def block_zeroed(model, codes, scales, rng):
    start = 32 * rng.randrange(60)
    on_bytes(model, codes, lambda octets: np.where((np.arange(len(octets)) - start) // 32 == 0, 0, octets).astype("u1"))


def bit_flipped(model, codes, scales, rng):
    at = rng.randrange(2000)
    on_bytes(model, codes, lambda octets: octets ^ (np.arange(len(octets)) == at).astype("u1") << 6)


def one_scale_doubled(model, codes, scales, rng):
    at = rng.randrange(60)
    models.edit(model, scales, lambda values: values * (1 + (np.arange(values.size) == at)).reshape(values.shape))


def all_scales_doubled(model, codes, scales, rng):
    models.edit(model, scales, lambda values: values * 2)


FAULTS = [
    (nibbles_swapped, "nibbles swapped", ["nbits", "int4", "nf4"]),
    (signedness, "signed codes are read as unsigned", ["int8", "int4"]),
    (transposed, "transposed", ["int8", "qdq", "int4"]),
    (wrong_axis, "wrong axis", ["qdq"]),
    (scales_permuted, "scales permuted", SCHEMES),
    (shifted, "shifted offset", ["int8", "qdq", "int4"]),
    (shifted, "", ["nbits", "nf4"]),
    (block_zeroed, "", SCHEMES),
    (bit_flipped, "1 of", SCHEMES),
    (one_scale_doubled, "", SCHEMES),
    (all_scales_doubled, "rescaled", SCHEMES),
]


def errors(result):
    return {finding.subject: finding.message for finding in result.findings if finding.severity == "error"}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("fault", "cause", "scheme"), [(f, c, s) for f, c, schemes in FAULTS for s in schemes])
def test_one_damaged_weight(tmp_path, fault, cause, scheme, seed):
    rng = random.Random(f"{fault.__name__} {scheme} {seed}")
    name = f"{rng.choice(SQUARE if fault in (transposed, wrong_axis) else LAYERS)}.weight"
    quantize, codes, scales = SCHEMES[scheme]
    source = models.transformer(seed)
    quantized = quantize(source)
    fault(quantized, name + codes, name + scales, rng)
    found = errors(weights(tmp_path, anonymous(quantized) if seed else quantized, source))
    assert list(found) == [name]
    assert cause in found[name]


@pytest.mark.parametrize("rewired", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_two_layers_hold_each_others_weights(tmp_path, scheme, rewired):
    """Rewired, each tensor still has its own name and values: only the graph shows the exchange."""
    first, second = (f"{name}.weight" for name in random.Random(scheme).sample(SQUARE, 2))
    quantized = SCHEMES[scheme][0](models.transformer())

    def exchanged(name):
        return name.replace(first, second) if name.startswith(first) else name.replace(second, first)

    stored = {tensor.name for tensor in quantized.graph.initializer}
    for node in quantized.graph.node if rewired else ():
        node.input[:] = [exchanged(name) if name in stored else name for name in node.input]
    for tensor in () if rewired else quantized.graph.initializer:
        tensor.name = exchanged(tensor.name)
    found = errors(weights(tmp_path, quantized, models.transformer()))
    assert set(found) == {first, second}
    assert f"another layer's weights, those of {second}" in found[first]


@pytest.mark.parametrize(("scheme", "drift"), [("int8", 0.1), ("qdq", 0.1), *((scheme, 1.0) for scheme in SCHEMES)])
def test_another_checkpoint(tmp_path, scheme, drift):
    other, name = models.transformer(), f"{random.Random(scheme).choice(LAYERS)}.weight"
    models.edit(other, name, lambda w: w + drift * w.std() * np.random.default_rng(0).standard_normal(w.shape))
    found = errors(weights(tmp_path, SCHEMES[scheme][0](other), models.transformer()))
    assert list(found) == [name]
    assert "another checkpoint" in found[name]


def test_a_zero_point_that_is_off_by_one(tmp_path):
    quantized = models.edit(models.dynamic(models.mlp()), "dense2.weight_zero_point", lambda zero: zero + 1)
    assert "zero points are off by one" in errors(weights(tmp_path, quantized, models.mlp()))["dense2.weight"]


def test_one_value_of_a_float16_weight(tmp_path):
    quantized = models.float16(models.mlp())
    on_bytes(quantized, "dense2.weight", lambda octets: octets ^ (np.arange(len(octets)) == 100).astype("u1") << 2)
    assert "1 of 6,144 values differ" in errors(weights(tmp_path, quantized, models.mlp()))["dense2.weight"]


def test_bfloat16_weights(tmp_path):
    converted = models.mlp()
    for tensor in converted.graph.initializer:
        models.replace(converted, tensor.name, models.values(converted, tensor.name).astype(ml_dtypes.bfloat16))
    assert weights(tmp_path, converted, models.mlp()).facts["exactly_rounded"] == 6
    assert list(errors(weights(tmp_path, models.edit(converted, "dense1.weight", np.transpose), models.mlp()))) == [
        "dense1.weight"
    ]


@pytest.mark.parametrize("name", ["cnn_quark_xint8", "cnn_quark_bf16", "cnn_quark_mxfp4"])
def test_damage_shows_through_folding_and_equalization(tmp_path, name):
    quantized = fixture(name)
    tensor = next(tensor for tensor in quantized.graph.initializer if list(tensor.dims) == [32, 24, 3, 3])
    values = onnx.numpy_helper.to_array(tensor).copy()
    values[9, 4:8] = 0
    assert list(errors(weights(tmp_path, models.replace(quantized, tensor.name, values), fixture("cnn")))) == [
        "b.0.weight"
    ]
