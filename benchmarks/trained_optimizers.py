"""Graph optimizers that people run before a quantizer, behind one signature."""

from pathlib import Path

import onnx


def slim(source: Path, target: Path) -> None:
    import onnxslim

    onnxslim.slim(str(source), str(target))


def script(source: Path, target: Path) -> None:
    from onnxscript import optimizer

    onnx.save(optimizer.optimize(onnx.load(source)), target)


def preprocess(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quant_pre_process

    quant_pre_process(source, target, skip_symbolic_shape=True)


def optimum(source: Path, target: Path, *, level: int, model_type: str, heads: int = 0, width: int = 0) -> None:
    """Optimum's levels O1 to O3, which are settings for onnxruntime's transformer optimizer.

    O1 is the basic graph optimizations. O2 adds the extended ones and the transformer fusions. O3 approximates Gelu.
    """
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    fusions = FusionOptions(model_type)
    fusions.enable_embed_layer_norm = False
    fusions.enable_gelu_approximation = level >= 3
    optimized = optimize_model(
        str(source), model_type, heads, width, fusions, opt_level=min(level, 2), only_onnxruntime=level == 1
    )
    optimized.save_model_to_file(str(target))
