"""Which trained models are quantized in which ways, and the cache that holds the results."""

import contextlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import trained_optimizers as optimizers
import trained_quantizers as tools
import trained_sources as sources
from onnxruntime.quantization import QuantFormat, QuantType
from trained_gptq import gptq, moved_codes

Recipe = Callable[[Path, Path, sources.Samples], None]
CALIBRATION, HELD_OUT = 16, 4
OPTIMIZED = "optimized.onnx"


@dataclass(frozen=True)
class Family:
    export: Callable[[Path], None]
    samples: Callable[[int], sources.Samples]
    variants: dict[str, Recipe]


def _as_published(source: Path, target: Path, samples: sources.Samples) -> None:
    sources.published(sources.MINILM, "onnx/model_quantized.onnx", target)


def _optimized(quantize: Recipe, **optimum: Any) -> dict[str, Recipe]:
    """The variants in which each graph optimizer runs before `quantize`."""

    def recipe(optimize: Callable[[Path, Path], None], source: Path, target: Path, samples: sources.Samples) -> None:
        optimized = target.with_name(OPTIMIZED)
        optimize(source, optimized)
        quantize(optimized, target, samples)

    by_name = {"onnxslim": optimizers.slim, "onnxscript": optimizers.script, "ort_preprocess": optimizers.preprocess}
    for level in (1, 2, 3):
        by_name[f"optimum_o{level}"] = partial(optimizers.optimum, level=level, **optimum)
    return {name: partial(recipe, optimize) for name, optimize in by_name.items()}


# onnx cannot infer the types behind onnxruntime's fused operators, so the quantizer has to be told.
_FLOAT_BY_DEFAULT = {"DefaultTensorType": onnx.TensorProto.FLOAT}
_dynamic = partial(tools.dynamic, per_channel=True, extra_options=_FLOAT_BY_DEFAULT)
# A transformer has no Conv or Gemm pairs joined by Relu for cross-layer equalization; SmoothQuant is its rescaling.
_smoothquant = partial(
    tools.quark,
    preset="INT16_TRANSFORMER_DEFAULT",
    weight_type=QuantType.QInt8,
    include_sq=True,
    extra={"CalibMovingAverage": False},
)
_equalized = partial(tools.quark, include_cle=True)
_static = partial(tools.static, per_channel=True, activation_type=QuantType.QUInt8)
_GPTQ: dict[str, Recipe] = {"gptq4": gptq, "gptq4_actorder": partial(gptq, act_order=True)}
_ADAROUND = {"OptimAlgorithm": "adaround", "NumIterations": 50, "LearningRate": 0.1, "BatchSize": 1, "FixedSeed": 0}

FAMILIES = {
    "resnet18": Family(
        sources.export_resnet,
        sources.photographs,
        {
            "ort_qdq": _static,
            "ort_qoperator_folded": partial(_static, preprocess=True, quant_format=QuantFormat.QOperator),
            "quark_a8w8_cle": partial(_equalized, preset="A8W8", per_channel=True),
            "quark_bfp16_cle": partial(_equalized, preset="BFP16"),
            "quark_adaround_cle": partial(_equalized, preset="A8W8_ADAROUND", extra={"FastFinetune": _ADAROUND}),
            "fp16": tools.float16,
            # The static quantizer fails behind the FusedConv nodes of O2 and O3.
            **_optimized(partial(_dynamic, weight_type=QuantType.QUInt8), model_type="bert"),
        },
    ),
    "minilm": Family(
        sources.export_minilm,
        sources.minilm_text,
        {
            "published": _as_published,
            "ort_dynamic": tools.dynamic,
            "quark_smoothquant": _smoothquant,
            "rtn4": tools.four_bits,
            "hqq4": tools.hqq,
            "ort_gptq4_actorder": tools.rounded_twice,
            **_GPTQ,
            "fp16": tools.float16,
            **_optimized(_dynamic, model_type="bert", heads=12, width=384),
        },
    ),
    "distilgpt2": Family(
        sources.export_gpt2,
        sources.gpt2_text,
        {
            "ort_dynamic": partial(tools.dynamic, per_channel=True),
            "rtn4": tools.four_bits,
            **_GPTQ,
            "quark_int16": partial(tools.quark, preset="INT16_TRANSFORMER_DEFAULT"),
            "fp16": tools.float16,
            **_optimized(_dynamic, model_type="gpt2", heads=12, width=768),
        },
    ),
    "dinov2": Family(
        sources.export_dinov2,
        sources.photographs,
        _optimized(partial(_dynamic, op_types_to_quantize=["MatMul"]), model_type="vit", heads=6, width=384),
    ),
}


def build(folder: Path, family_name: str, variant: str) -> None:
    """Write FOLDER/{source,VARIANT}/model.onnx, and last VARIANT.json, which holds measurements and marks it done."""
    family = FAMILIES[family_name]
    source, target = folder / "source/model.onnx", folder / variant / "model.onnx"
    samples = family.samples(CALIBRATION + HELD_OUT)
    folder.mkdir(parents=True, exist_ok=True)
    # The tools leave files in the working folder and beside their output.
    with tempfile.TemporaryDirectory(dir=folder) as scratch, contextlib.chdir(scratch):
        draft = Path(scratch, "model.onnx")
        if not source.exists():
            family.export(draft)
            source.parent.mkdir(exist_ok=True)
            draft.replace(source)
        family.variants[variant](source, draft, samples[:CALIBRATION])
        target.parent.mkdir(exist_ok=True)
        draft.replace(target)
        if draft.with_name(OPTIMIZED).exists():  # trained_mutants.py starts from it
            draft.with_name(OPTIMIZED).replace(folder / f"{variant}.float.onnx")
    facts = {"output_sqnr_db": tools.output_sqnr(source, target, samples[CALIBRATION:])}
    if variant in _GPTQ:
        facts["moved_codes"] = moved_codes(source, target)
    (folder / f"{variant}.json").write_text(json.dumps(facts))
