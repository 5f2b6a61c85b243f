"""Small seeded models, quantized by onnxruntime's real quantizers, and ways to damage them.

Builders and quantizers are cached and return a fresh copy, so a test may edit what it gets.
"""

import functools
import logging
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from validator.engine import check_pairs
from validator.registry import open_model
from validator.report import Severity
from validator.settings import Override, Pair, Settings

OPENED = ExitStack()


class Builder:
    """Writes a graph node by node. A node named `/a/Conv` writes `/a/Conv_out`."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers = [], []

    def constant(self, name, values):
        self.initializers.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def random(self, name, shape, spread=1.0, mean=0.0):
        return self.constant(name, (mean + spread * self.rng.standard_normal(shape)).astype(np.float32))

    def node(self, op, inputs, scope, **attributes):
        name = f"/{scope}/{op}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def conv(self, x, name, inputs, outputs, group=1):
        weight = self.random(f"{name}.weight", (outputs, inputs // group, 3, 3), (4.5 * inputs / group) ** -0.5)
        bias = self.random(f"{name}.bias", (outputs,), 0.1)
        return self.node("Conv", [x, weight, bias], name, pads=[1] * 4, kernel_shape=[3, 3], group=group)

    def batch_norm(self, x, name, channels):
        parts = [("weight", 0.2, 1), ("bias", 0.1, 0), ("mean", 0.1, 0), ("var", 0.1, 1)]
        stats = [self.random(f"{name}.{part}", (channels,), spread, mean) for part, spread, mean in parts]
        return self.node("BatchNormalization", [x, *stats], name)

    def linear(self, x, name, inputs, outputs):
        x = self.node("MatMul", [x, self.random(f"{name}.weight", (inputs, outputs), inputs**-0.5)], name)
        return self.node("Add", [x, self.random(f"{name}.bias", (outputs,), 0.1)], name)

    def layer_norm(self, x, name, width):
        gain, bias = self.random(f"{name}.weight", (width,), 0.1, 1), self.random(f"{name}.bias", (width,), 0.1)
        return self.node("LayerNormalization", [x, gain, bias], name)

    def model(self, inputs, output, shape, opset=17):
        """`inputs` maps names to (type, shape). The last node writes the output."""
        self.nodes[-1].output[0] = output
        graph = helper.make_graph(
            self.nodes,
            "main",
            [helper.make_tensor_value_info(name, *spec) for name, spec in inputs.items()],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)],
            self.initializers,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def cnn(seed=0, batch_norm=False):
    """image [batch, 3, 8, 8] through conv1, conv2 (square), conv3 and the Gemm fc to logits."""
    b, x = Builder(seed), "image"
    for name, inputs, outputs in (("conv1", 3, 16), ("conv2", 16, 16), ("conv3", 16, 24)):
        x = b.conv(x, name, inputs, outputs)
        x = b.node("Relu", [b.batch_norm(x, f"{name}.bn", outputs) if batch_norm else x], name)
    x = b.node("Flatten", [b.node("GlobalAveragePool", [x], "pool")], "pool")
    b.node("Gemm", [x, b.random("fc.weight", (10, 24), 0.2), b.random("fc.bias", (10,), 0.1)], "fc", transB=1)
    return b.model({"image": (TensorProto.FLOAT, ["batch", 3, 8, 8])}, "logits", ["batch", 10])


def mlp(seed=0, widths=(64, 64, 96, 16)):
    """x [batch, 64] through dense1, dense2 and dense3 (MatMul and Add) to y."""
    b, x = Builder(seed), "x"
    for index in range(1, len(widths)):
        x = b.linear(b.node("Relu", [x], f"act{index}") if index > 1 else x, f"dense{index}", *widths[index - 1 :][:2])
    return b.model({"x": (TensorProto.FLOAT, ["batch", widths[0]])}, "y", ["batch", widths[-1]])


def transformer(seed=0, width=64):
    """ids [batch, tokens] through embed, norm1, query, key, value, out, norm2, up and down to hidden."""
    b = Builder(seed)
    x = b.node("Gather", [b.random("embed.weight", (48, width)), "ids"], "embed")
    h = b.layer_norm(x, "norm1", width)
    q, k, v = (b.linear(h, name, width, width) for name in ("query", "key", "value"))
    scores = b.node("MatMul", [q, b.node("Transpose", [k], "scores", perm=[0, 2, 1])], "scores")
    scores = b.node("Div", [scores, b.constant("scores.divisor", np.float32(width**0.5))], "scores")
    h = b.node("MatMul", [b.node("Softmax", [scores], "scores", axis=-1), v], "mix")
    x = b.node("Add", [x, b.linear(h, "out", width, width)], "residual1")
    h = b.node("Relu", [b.linear(b.layer_norm(x, "norm2", width), "up", width, 96)], "up")
    b.node("Add", [x, b.linear(h, "down", 96, width)], "residual2")
    return b.model({"ids": (TensorProto.INT64, ["batch", "tokens"])}, "hidden", ["batch", "tokens", width])


def samples(model, count=8, seed=1):
    """Seeded inputs. Dynamic axes are 4 long, and integers are below 48."""
    rng = np.random.default_rng(seed)

    def one(info):
        shape = [dim.dim_value or 4 for dim in info.type.tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        return (rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 48, shape)).astype(dtype)

    return [{info.name: one(info) for info in model.graph.input} for _ in range(count)]


def _cached(quantizer):
    results = {}

    @functools.wraps(quantizer)
    def cached(model, **options):
        key = (model.SerializeToString(), repr(sorted(options.items())))
        if key not in results:
            logging.disable(logging.WARNING)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    source, target = save(model, Path(folder) / "in.onnx"), Path(folder) / "out.onnx"
                    results[key] = (quantizer(source, target, **options) or onnx.load(target)).SerializeToString()
            finally:
                logging.disable(logging.NOTSET)
        return onnx.load_from_string(results[key])

    return cached


def _enums(options):
    """Options may name enum members as strings: weight_type="QInt4", quant_format="QOperator"."""
    from onnxruntime import quantization

    kinds = {"quant_format": quantization.QuantFormat, "calibrate_method": quantization.CalibrationMethod}
    kinds |= dict.fromkeys(("weight_type", "activation_type"), quantization.QuantType)
    return {key: kinds[key][value] if key in kinds else value for key, value in options.items()}


@_cached
def static(source, target, **options):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(samples(onnx.load(source)))

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(source, target, Reader(), **_enums(options))


@_cached
def dynamic(source, target, **options):
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, target, **_enums(options))


@_cached
def nbits(source, target, block_size=32, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=block_size, **_enums(options))
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


@_cached
def bnb4(source, target, quant_type=1, block_size=64):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), quant_type, block_size)
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


@_cached
def float16(source, target, keep_io_types=True, **options):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=keep_io_types, **options))
    converted.topological_sort()
    return converted.model


@_cached
def preprocessed(source, target):
    """onnxruntime's pre-processing, which folds BatchNorm."""
    from onnxruntime.quantization.shape_inference import quant_pre_process

    quant_pre_process(source, target, skip_symbolic_shape=True)


def save(model, path, external=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"save_as_external_data": True, "location": f"{path.name}.data"} if external else {}
    onnx.save(onnx.load_from_string(model.SerializeToString()), path, **options)
    return path


def opened(path):
    """The model, open until the test ends."""
    return OPENED.enter_context(closing(open_model(path, path.parent)))


def initializer(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def node(model, name):
    return next(node for node in model.graph.node if node.name == name)


def values(model, name):
    return numpy_helper.to_array(initializer(model, name)).copy()


def replace(model, name, array):
    initializer(model, name).CopyFrom(numpy_helper.from_array(np.asarray(array), name))
    return model


def edit(model, name, change):
    """Replace an initializer with `change(its values)`, keeping its type."""
    old = values(model, name)
    return replace(model, name, np.asarray(change(old)).astype(old.dtype))


def check(folder, quantized, source=None, only=None, **settings):
    """Save the models under `folder`, run the steps, and return the ModelReport."""
    paths = [model and save(model, folder / name / "model.onnx") for model, name in ((quantized, "q"), (source, "f"))]
    return check_pairs([Pair(*paths, settings_of(workspace=folder, **settings))], only=only).models[0]


def settings_of(overrides=(), **settings):
    """Settings under which a model may come without a source, so that a test of one file sees only its own rules."""
    return Settings(overrides=(Override("source_not_found", None), *overrides), **settings)


def rules(report, notes=False):
    """The ids of the errors and warnings of a ModelReport or a StepResult."""
    return {finding.rule for finding in report.findings if notes or finding.severity is not Severity.NOTE}
