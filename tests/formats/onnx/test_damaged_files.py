"""Whatever happens to an ONNX file, the result is a report."""

import random

import numpy as np
import onnx
import pytest

from tests.support import models
from tests.support.damaged import SEEDS, check_bytes


def _structural(message, rng):
    """Change one field of a random message, keeping the file well-formed."""
    graph = message.graph
    node, tensor = rng.choice(graph.node), rng.choice(graph.initializer)
    names = ["", *(name for other in graph.node for name in (*other.input, *other.output))]
    number = rng.choice([-(2**40), -2, -1, 0, 1, 2, 3, 4, 16, 2**40])
    change = rng.randrange(9)
    if change == 0 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(names)
    elif change == 1:
        del (node.input if rng.random() < 0.7 else node.output)[rng.randrange(3) :]
    elif change == 2:
        key = rng.choice([*(a.name for a in node.attribute), "axis", "group", "block_size", "transB", "bits", "to"])
        kept = [attribute for attribute in node.attribute if attribute.name != key]
        del node.attribute[:]
        node.attribute.extend([*kept, onnx.helper.make_attribute(key, rng.choice([number, number, 0.0, [number]]))])
    elif change == 3:
        tensor.data_type = rng.choice([rng.randrange(30), {1: 6, 6: 1, 2: 3, 3: 17, 10: 16}.get(tensor.data_type, 1)])
    elif change == 4:
        tensor.dims[:] = rng.choice([tensor.dims[::-1], [1, *tensor.dims], [*tensor.dims, 1], [number], []])
    elif change == 5:
        tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0, *tensor.dims[1:]]))
    elif change == 6:
        other = rng.choice(graph.node)
        node.op_type, node.domain = other.op_type, other.domain
    elif change == 7:
        tensor.raw_data = rng.choice([b"\0", b"\xff", b"\x7f", b"\x01"]) * len(tensor.raw_data)
    elif node.output:
        node.output[0] = rng.choice(names)


def damaged_copies(seed, count, salt=0):
    rng = random.Random(f"{seed} {salt}")
    for index in range(count):
        model = onnx.ModelProto()
        model.CopyFrom(SEEDS[seed]()[index % 8 != 7])
        if index % 4:
            for _ in range(rng.randint(1, 3)):
                _structural(model, rng)
        data = bytearray(model.SerializeToString())
        if index % 8 == 0:
            del data[rng.randrange(len(data)) :]
        elif index % 8 == 4:  # the graph's structure is at the two ends, and the weights between them
            for _ in range(rng.randint(1, 4)):
                data[rng.randrange(-600, 2000) % len(data)] ^= 1 << rng.randrange(8)
        yield bytes(data)


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_truncated_flipped_and_rewired_files_give_a_report(tmp_path, seed):
    verdicts = [check_bytes(tmp_path, seed, data)["ok"] for data in damaged_copies(seed, 32)]
    assert not any(verdicts[::8]), "a truncated file passed"


def test_scales_that_are_dequantized_from_one_another_have_a_bound(tmp_path):
    b, scale = models.Builder(), "one"
    b.constant("one", np.float32(1))
    b.constant("code", np.int8(1))
    for level in range(500):
        scale = b.node("DequantizeLinear", ["code", scale, scale], str(level))
    b.node("MatMul", ["x", b.node("DequantizeLinear", [b.constant("w", np.ones((64, 64), np.int8)), scale], "w")], "y")
    quantized = b.model({"x": (onnx.TensorProto.FLOAT, ["batch", 64])}, "y", ["batch", 64])
    assert models.check(tmp_path, quantized, models.mlp(widths=(64, 64))).step("weights").incomplete


def test_channels_that_are_only_declared_are_not_allocated(tmp_path):
    pair = [models.static(models.preprocessed(models.cnn(batch_norm=True))), models.cnn()]
    for model in pair:
        next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [16, 3, 3, 3]).dims[0] = 2**36
    assert "payload_size_mismatch" in models.rules(models.check(tmp_path, *pair))
