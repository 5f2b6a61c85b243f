"""Real quantizers behind one signature, and the measurements that show their output to be sound."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import trained_optimizers
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.quantization.onnx_model import ONNXModel

Samples = list[dict[str, np.ndarray]]
BLOCK = 32


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: Samples) -> None:
        self.samples, self.position = samples, 0

    def get_next(self) -> dict[str, np.ndarray] | None:
        self.position += 1
        return self.samples[self.position - 1] if self.position <= len(self.samples) else None

    def rewind(self) -> None:
        self.position = 0


def static(source: Path, target: Path, samples: Samples, *, preprocess: bool = False, **options: Any) -> None:
    if preprocess:
        trained_optimizers.preprocess(source, target)
    quantization.quantize_static(target if preprocess else source, target, Reader(samples), **options)


def dynamic(source: Path, target: Path, samples: Samples, **options: Any) -> None:
    quantization.quantize_dynamic(source, target, **options)


def float16(source: Path, target: Path, samples: Samples) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(target))


def four_bits(source: Path, target: Path, samples: Samples, **options: Any) -> None:
    # The weight-only quantizer passes over Gemm, which is what all of GPT-2's layers export to.
    model = ONNXModel(onnx.load(source))
    model.replace_gemm_with_matmul()
    quantizer = nbits.MatMulNBitsQuantizer(model.model, block_size=BLOCK, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def hqq(source: Path, target: Path, samples: Samples) -> None:
    four_bits(source, target, samples, algo_config=nbits.HQQWeightOnlyQuantConfig(block_size=BLOCK))


def rounded_twice(source: Path, target: Path, samples: Samples) -> None:
    """onnxruntime's GPTQ with act-order, which rounds in groups of reordered rows and then again in the stored ones."""
    config = nbits.GPTQWeightOnlyQuantConfig(Reader(samples), block_size=BLOCK, actorder=True)
    four_bits(source, target, samples, algo_config=config)


def quark(source: Path, target: Path, samples: Samples, *, preset: str, extra: Any = (), **fields: Any) -> None:
    from quark.onnx import ModelQuantizer
    from quark.onnx.quantization.config import Config, get_default_config

    config = copy.deepcopy(get_default_config(preset))
    config.extra_options.update(extra)
    for name, value in fields.items():
        setattr(config, name, value)
    ModelQuantizer(Config(global_quant_config=config)).quantize_model(str(source), str(target), Reader(samples))


def run(model: Path, samples: Samples) -> list[list[np.ndarray]]:
    """Run the graph as written, without optimizations, and without the int8 kernels that saturate on AVX2."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    if any("quark" in node.domain for node in onnx.load(model).graph.node):
        from quark.onnx import get_library_path

        options.register_custom_ops_library(get_library_path())
    session = onnxruntime.InferenceSession(model, options)
    return [session.run(None, sample) for sample in samples]


def output_sqnr(source: Path, quantized: Path, samples: Samples) -> float:
    """In dB, for the first output less its mean along the last axis: GPT-2's logits share a large, idle offset."""
    expected, found = (np.stack([outputs[0] for outputs in run(model, samples)]) for model in (source, quantized))
    expected, found = (values - values.mean(-1, keepdims=True) for values in (expected, found))
    return float(10 * np.log10(np.square(expected).mean() / np.square(found - expected).mean()))
