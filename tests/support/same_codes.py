"""One gated feed-forward layer, with the same symmetric codes and float16 scales on each of the five routes.

A model is a dict of tensors by the short names below. A matrix is [outputs, inputs], as an array or as `Quantized`.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from tests.support import checkpoints, gguf_models, models
from validator.engine import check_pairs
from validator.settings import Pair

BLOCK = 32
WIDTH = 128
LAYERS = ("gate", "up", "down")

# Each tensor's name in a checkpoint or an export, and in GGUF.
NAMES = {
    "norm": ("model.layers.0.post_attention_layernorm.weight", "blk.0.ffn_norm.weight"),
    **{name: (f"model.layers.0.mlp.{name}_proj.weight", f"blk.0.ffn_{name}.weight") for name in LAYERS},
    **{f"{name}_bias": (f"model.layers.0.mlp.{name}_proj.bias", f"blk.0.ffn_{name}.bias") for name in LAYERS},
    "last_norm": ("model.norm.weight", "output_norm.weight"),
}


class Quantized(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    bits: int


def source_weights(seed=0):
    """Heavy-tailed like trained weights, and exact in float16."""
    rng = np.random.default_rng(seed)
    weights = {name: rng.standard_t(6, (WIDTH, WIDTH)) * 0.02 for name in LAYERS}
    return {name: values.astype(np.float16).astype(np.float32) for name, values in weights.items()}


def source_vectors():
    rng = np.random.default_rng(1)
    vectors = {name: rng.uniform(0.5, 1.5, WIDTH) for name in ("norm", "last_norm")}
    vectors |= {name: rng.normal(0, 0.1, WIDTH) for name in ("up_bias", "down_bias")}
    return {name: values.astype(np.float32) for name, values in vectors.items()}


def source():
    return source_weights() | source_vectors()


def quantize(weight, bits, choose_codes=np.rint):
    """Take the scales of llama.cpp's Q8_0 or Q4_0. `choose_codes` gets the weight in steps."""
    blocks = weight.astype(np.float32).reshape(len(weight), -1, BLOCK)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2)
    scales = np.abs(peaks) / 127 if bits == 8 else peaks / -8
    low, high = (-127, 127) if bits == 8 else (-8, 7)
    with np.errstate(invalid="ignore"):
        codes = choose_codes(np.nan_to_num(blocks / scales).reshape(weight.shape)).clip(low, high)
    return Quantized(codes.astype(np.int8), scales[..., 0].astype(np.float16), bits)


def rounded(tensors, bits=8):
    return {
        name: quantize(values, bits) if name in LAYERS else values.astype(np.float32)
        for name, values in tensors.items()
    }


def _width(tensors):
    down = tensors.get("down")
    return WIDTH if down is None else (down.codes if isinstance(down, Quantized) else down).shape[1]


def _write_onnx(path, tensors, *, signed):
    builder = models.Builder()

    def constant(short):
        name, values = NAMES[short][0], tensors[short]
        if not isinstance(values, Quantized):
            return builder.constant(name, values)
        kind = helper.tensor_dtype_to_np_dtype(TensorProto.INT8 if values.bits == 8 else TensorProto.INT4)
        codes = builder.constant(f"{name}_quantized" if signed else name, values.codes.astype(kind))
        scales = builder.constant(f"{name}_scale", values.scales)
        weight = builder.node("DequantizeLinear", [codes, scales], short, axis=1, block_size=BLOCK)
        return builder.node("Cast", [weight], short, to=TensorProto.FLOAT)

    def linear(x, short):
        biases = [constant(f"{short}_bias")] if f"{short}_bias" in tensors else []
        return builder.node("Gemm", [x, constant(short), *biases], f"model/layers.0/mlp/{short}_proj", transB=1)

    normed = builder.node("LayerNormalization", ["x", constant("norm")], "model/layers.0/post_attention_layernorm")
    gated = builder.node("Mul", [builder.node("Sigmoid", [linear(normed, "gate")], "act"), linear(normed, "up")], "act")
    summed = builder.node("Add", ["x", linear(gated, "down")], "residual")
    builder.node("LayerNormalization", [summed, constant("last_norm")], "model/norm")
    model = builder.model({"x": (TensorProto.FLOAT, [1, WIDTH])}, "y", [1, WIDTH], opset=21)
    model.producer_name = "onnx.quantize" if signed else ""
    return models.save(model, path / "model.onnx")


def _gguf_blocks(layer):
    codes = layer.codes.reshape(-1, BLOCK)
    if layer.bits == 4:
        codes = (codes[:, :16] + 8) | (codes[:, 16:] + 8) << 4
    blocks = np.hstack([layer.scales.reshape(-1, 1).view(np.uint8), codes.view(np.uint8)])
    return blocks.reshape(len(layer.codes), -1), f"Q{layer.bits}_0"


def _write_gguf(path, tensors, *, signed):
    stored = {
        NAMES[name][1]: _gguf_blocks(each) if isinstance(each, Quantized) else each for name, each in tensors.items()
    }
    keys = {"llama.embedding_length": WIDTH, "llama.feed_forward_length": _width(tensors)}
    keys["quantize.imatrix.file"] = "imatrix.gguf" if signed else None
    path.mkdir(parents=True)
    return gguf_models.write(path / "model.gguf", stored, "F32", keys)


def _write_checkpoint(path, tensors, *, signed):
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": _width(tensors), "num_hidden_layers": 1}
    stored = {}
    for short, values in tensors.items():
        name = NAMES[short][0]
        stored[name] = values
        if isinstance(values, Quantized):
            stored |= {name: values.codes, f"{name}_scale": values.scales}
            config["quantization_config"] = checkpoints.compressed_tensors_config(values.bits, BLOCK, ignore=())
    path.mkdir(parents=True)
    if signed:
        (path / "recipe.yaml").write_text("stage:\n  modifiers:\n    QuantizationModifier:\n      targets: Linear\n")
    return checkpoints.save(path, stored, config)


# How the model and its source are written.
ROUTES = {
    "onnx": (_write_onnx, _write_onnx),
    "export": (_write_onnx, _write_checkpoint),
    "gguf": (_write_gguf, _write_gguf),
    "conversion": (_write_gguf, _write_checkpoint),
    "safetensors": (_write_checkpoint, _write_checkpoint),
}


def write(folder, route, tensors, *, signed=False):
    """Give the model and its source. A `signed` file bears the marks of a tool that rounds to nearest."""
    write_model, write_source = ROUTES[route]
    return write_model(folder / route / "q", tensors, signed=signed), write_source(
        folder / route / "f", source(), signed=False
    )


def judge(folder, route, tensors, *, signed=False):
    """Give the `weights` step."""
    pair = Pair(*write(folder, route, tensors, signed=signed))
    return check_pairs([pair], only=["weights"]).models[0].step("weights")


def classes(step):
    """Give each tensor's class in the ledger, by its short name."""
    short = {spelling: name for name, spellings in NAMES.items() for spelling in spellings}
    return {short[row["name"]]: row["verdict"] for row in step.facts["tensors"] if row["name"] in short}
