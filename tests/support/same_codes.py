"""One set of symmetric codes, with a float16 scale for each 32 inputs, written as ONNX, GGUF and safetensors."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from tests.support import checkpoints, gguf_models, models
from validator.engine import check_pairs
from validator.settings import Pair

BLOCK = 32
WIDTH = 128
LAYERS = ("gate", "up", "down")


class Quantized(NamedTuple):
    """A matrix of [outputs, inputs]."""

    codes: np.ndarray
    scales: np.ndarray
    bits: int


def source_weights(seed=0):
    """Heavy-tailed like trained weights, and exact in float16."""
    rng = np.random.default_rng(seed)
    weights = {name: rng.standard_t(6, (WIDTH, WIDTH)) * 0.02 for name in LAYERS}
    return {name: values.astype(np.float16).astype(np.float32) for name, values in weights.items()}


GAIN = np.random.default_rng(1).uniform(0.5, 1.5, WIDTH).astype(np.float32)


def quantize(weight, bits, choose_codes=np.rint):
    """Take the scales of llama.cpp's Q8_0 or Q4_0. `choose_codes` gets the weight in steps."""
    blocks = weight.reshape(WIDTH, -1, BLOCK)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2)
    scales = np.abs(peaks) / 127 if bits == 8 else peaks / -8
    low, high = (-127, 127) if bits == 8 else (-8, 7)
    codes = choose_codes((blocks / scales).reshape(weight.shape)).clip(low, high)
    return Quantized(codes.astype(np.int8), scales[..., 0].astype(np.float16), bits)


def _onnx_model(layers, suffix=""):
    builder = models.Builder()
    x = builder.node("LayerNormalization", ["x", builder.constant("norm.weight", GAIN)], "norm")
    for name, layer in layers.items():
        if isinstance(layer, Quantized):
            kind = TensorProto.INT8 if layer.bits == 8 else TensorProto.INT4
            codes = builder.constant(
                f"{name}.weight{suffix}", layer.codes.astype(helper.tensor_dtype_to_np_dtype(kind))
            )
            scales = builder.constant(f"{name}.scale", layer.scales)
            weight = builder.node("DequantizeLinear", [codes, scales], name, axis=1, block_size=BLOCK)
            weight = builder.node("Cast", [weight], name, to=TensorProto.FLOAT)
        else:
            weight = builder.constant(f"{name}.weight", layer)
        x = builder.node("Tanh", [builder.node("Gemm", [x, weight], name, transB=1)], name)
    return builder.model({"x": (TensorProto.FLOAT, [1, WIDTH])}, "y", [1, WIDTH], opset=21)


def as_onnx(folder, layers, *, signed):
    model = _onnx_model(layers, "_quantized" if signed else "")
    if signed:
        model.producer_name = "onnx.quantize"
    source = _onnx_model(source_weights())
    return models.save(model, folder / "q" / "model.onnx"), models.save(source, folder / "f" / "model.onnx")


def _gguf_blocks(layer):
    codes = layer.codes.reshape(-1, BLOCK)
    if layer.bits == 4:
        codes = (codes[:, :16] + 8) | (codes[:, 16:] + 8) << 4
    blocks = np.hstack([layer.scales.reshape(-1, 1).view(np.uint8), codes.view(np.uint8)])
    return blocks.reshape(WIDTH, -1), f"Q{layer.bits}_0"


def as_gguf(folder, layers, *, signed):
    def write(file, matrices, keys=None):
        tensors = {f"blk.0.ffn_{name}.weight": matrix for name, matrix in matrices.items()}
        return gguf_models.write(folder / file, {**tensors, gguf_models.NORM: GAIN}, "F32", keys)

    keys = {"quantize.imatrix.file": "imatrix.gguf"} if signed else None
    blocks = {name: _gguf_blocks(layer) for name, layer in layers.items()}
    return write("q.gguf", blocks, keys), write("source.gguf", source_weights())


def as_safetensors(folder, layers, *, signed):
    source = {"norm.weight": GAIN}
    tensors = {"norm.weight": GAIN}
    for name, weight in source_weights().items():
        source[f"mlp.{name}.weight"] = weight
        tensors[f"mlp.{name}.weight"] = layers[name].codes
        tensors[f"mlp.{name}.weight_scale"] = layers[name].scales
    config = checkpoints.compressed_tensors_config(layers["up"].bits, BLOCK, ignore=())
    model = checkpoints.save(folder / "q", tensors, {"quantization_config": config})
    if signed:
        (model / "recipe.yaml").write_text("stage:\n  modifiers:\n    QuantizationModifier:\n      targets: Linear\n")
    return model, checkpoints.save(folder / "f", source, {})


WRITERS = {"onnx": as_onnx, "gguf": as_gguf, "safetensors": as_safetensors}


def judge(folder, layers, *, signed):
    """Give each format's `weights` step. A `signed` file bears the marks of a tool that rounds to nearest."""
    steps = {}
    for name, write in WRITERS.items():
        (folder / name).mkdir()
        pair = Pair(*write(folder / name, layers, signed=signed))
        steps[name] = check_pairs([pair], only=["weights"]).models[0].step("weights")
    return steps
