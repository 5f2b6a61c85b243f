"""Graph optimizers that people run before a quantizer, behind one signature."""

from pathlib import Path

import onnx


def slim(source: Path, target: Path) -> None:
    import onnxslim

    onnxslim.slim(str(source), str(target))


def script(source: Path, target: Path) -> None:
    from onnxscript import optimizer

    optimized = optimizer.optimize(onnx.load(source))
    # It records the shapes of weights too, and onnxruntime's quantizer trips over one once it has transposed a Gemm's.
    del optimized.graph.value_info[:]
    onnx.save(optimized, target)


def preprocess(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quant_pre_process

    # Told to skip the symbolic shapes, onnxruntime 1.28 throws its optimized graph away.
    quant_pre_process(source, target, auto_merge=True)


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
